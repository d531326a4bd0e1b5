"""The segments that `search` and `suggest` return, and the files that they write."""

import csv
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from hearabouts.data.columns import SELECTION_COLUMNS
from hearabouts.data.layouts import iter_protected_paths
from hearabouts.errors import AudioError, UsageError
from hearabouts.inference.inputs import PredictionInputs
from hearabouts.storage.outputs import validate_output_path
from hearabouts.text import escape_csv_cell, escape_surrogates, unescape_csv_cell
from hearabouts.types import PathLike, Seconds

_FORMAT_SUFFIXES = frozenset({".csv", ".tsv", ".xls", ".xlsx", ".ods", ".json", ".jsonl", ".parquet", ".npy", ".npz"})


@dataclass(frozen=True)
class Segment:
    """A time range of a recording.

    Attributes
    ----------
    file
        The recording's path.
    start, end
        The bounds in seconds.
    similarity
        From `find_similar_segments`, the cosine between its embedding and the clip's, up to 1. Otherwise None.
    """

    file: str
    start: Seconds
    end: Seconds
    similarity: float | None = None


class SegmentList(list[Segment]):
    """The list that `find_similar_segments` and `select_segments_to_label` return.

    Attributes
    ----------
    errors
        An `AudioError` for each unreadable file.
    """

    def __init__(self, segments: Iterable[Segment] = (), errors: Iterable[AudioError] = ()) -> None:
        super().__init__(segments)
        self.errors = list(errors)

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return a data frame with a row for each segment.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns `file`, `start` and `end`, and `similarity` if the segments have one.
        """
        from hearabouts.data.data_frames import build_data_frame

        names = ["start", "end"] + ["similarity"] * any(segment.similarity is not None for segment in self)
        columns = {name: [getattr(segment, name) for segment in self] for name in names}
        return build_data_frame({"file": [escape_surrogates(segment.file) for segment in self]} | columns, backend)


def require_output_suffix(out: PathLike | None, suffix: str) -> None:
    """Raise `UsageError` if `out` has the extension of a format other than that of `suffix`."""
    if out is not None and (other_suffix := Path(out).suffix.lower()) != suffix and other_suffix in _FORMAT_SUFFIXES:
        raise UsageError(f"{out}: this output cannot be written as {other_suffix}; end the name in {suffix}")


def validate_archive_output(
    out: PathLike | None, inputs: PredictionInputs, other_inputs: Iterable[object], overwrite: bool
) -> None:
    """Raise `HearaboutsError` if `out` is given, and must not be replaced. Only the paths in `other_inputs` count."""
    if out is not None:
        paths = [Path(path) for path in (*inputs.paths, *other_inputs) if isinstance(path, str | os.PathLike)]
        files = [path for path in paths if not path.is_dir()]  # A directory is only searched for recordings.
        validate_output_path(out, inputs=iter_protected_paths(files), overwrite=overwrite)


def format_manifest_path(file: PathLike, directory: Path) -> str:
    """Return how a manifest in `directory` names `file`: relative if it is below, so that both can move together."""
    path, directory = Path(os.path.abspath(file)), Path(os.path.abspath(directory))  # noqa: PTH100 - it keeps links
    name = (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()
    return f"./{name}" if unescape_csv_cell(name.lstrip()) != name else name  # A reader would strip its start.


def write_segments(segments: Iterable[Segment], file: IO[str], directory: Path, last_column: str) -> None:
    """Write a manifest for `directory`, whose `last_column` is `similarity` or an empty `label`."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*SELECTION_COLUMNS[:-1], last_column])
    for segment in segments:
        name = escape_csv_cell(format_manifest_path(segment.file, directory))
        similarity = "" if segment.similarity is None else f"{segment.similarity:.4f}"
        writer.writerow([name, round(segment.start, 3), round(segment.end, 3), similarity])
