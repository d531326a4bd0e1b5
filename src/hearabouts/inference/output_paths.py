"""Choose and validate the output paths of predictions: one file for all, or one for each recording."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path

from hearabouts.errors import HearaboutsError, UsageError
from hearabouts.inference.formats import Format
from hearabouts.inference.inputs import PredictionInputs
from hearabouts.inference.prediction import Prediction
from hearabouts.storage.files import shorten_file_name
from hearabouts.storage.outputs import validate_output_path

_FORMATS_BY_SUFFIX: dict[str, Format] = {
    ".csv": "csv",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".tsv": "dcase",
    ".selections.txt": "raven",
}
_SUBMISSION_NAME = re.compile(r"\.output(\.split_?\d+)?\.csv$")  # as the DCASE challenge requires


def infer_output_format(out: Path | None) -> Format:
    """Return the format for the suffix of `out`, by default `table`. Raise `UsageError` for a spreadsheet's."""
    name = out.name.lower() if out else ""
    if name.endswith((".xls", ".xlsx", ".ods")):
        raise UsageError(f"{out}: spreadsheet formats are not supported; end the name in .csv, which spreadsheets open")
    if _SUBMISSION_NAME.search(name):
        return "dcase"
    return next((format for suffix, format in _FORMATS_BY_SUFFIX.items() if name.endswith(suffix)), "table")


def group_by_recording[Result: Prediction | HearaboutsError](
    results: Iterable[Result],
) -> Iterator[tuple[str | None, Iterator[Result]]]:
    """Group timelines by file, and errors under None. A file that is listed twice in a row gives two groups."""
    recording_index = 0

    def get_key(result: Result) -> tuple[int, str | None]:
        nonlocal recording_index
        if not isinstance(result, Prediction):
            return recording_index, None
        recording_index += result.start == 0
        return recording_index, result.file

    return ((file, group) for (_, file), group in groupby(results, get_key))


def validate_prediction_output(path: Path, inputs: PredictionInputs, model_path: Path, overwrite: bool) -> None:
    """Apply `validate_output_path`, and also refuse the tables that describe an input directory as a data set."""
    for directory in (Path(input_path).resolve() for input_path in inputs.paths if Path(input_path).is_dir()):
        for candidate in (path.parent.resolve() / path.name, path.resolve()):  # either end of a symbolic link
            if not candidate.is_relative_to(directory):
                continue
            from hearabouts.data.layouts import is_dataset_table  # It would slow the start-up of prediction.

            if is_dataset_table(candidate):  # Even if it is absent: `train` would read the predictions as true labels.
                raise HearaboutsError(f"{path}: names a manifest of an input directory; choose another name")
    validate_output_path(path, inputs=[model_path, *inputs.paths, *inputs.files], overwrite=overwrite)


class OutputPathResolver:
    """Names an output for each recording: `out` itself for a single file, and else a mirrored path below `out`."""

    def __init__(self, out: Path, inputs: PredictionInputs, suffix: str) -> None:
        self.out, self._suffix = out, suffix
        self._recordings_by_file_id: dict[tuple[int, int], str] = {}
        paths = [_normalize_path(path) for path in (inputs.files if inputs.clips else inputs.paths)]
        self.is_directory = len(paths) > 1 or paths[0].is_dir() or out.is_dir()
        if self.is_directory and out.is_file():
            raise UsageError(f"{out}: is a file, but each recording needs its own output file; pass a directory")
        directories = [path if path.is_dir() else path.parent for path in paths]
        self._root = Path(os.path.commonpath(directories)) if len({path.anchor for path in paths}) == 1 else None

    def get_path(self, recording: str) -> Path:
        if not self.is_directory:
            return self.out
        path = _normalize_path(recording)
        relative_path = path.relative_to(self._root) if self._root else Path(path.drive.strip(":\\"), *path.parts[1:])
        return self.out / relative_path.parent / shorten_file_name(relative_path.name, self._suffix)

    @contextmanager
    def claim_path(self, recording: str) -> Iterator[Path]:
        """Yield the path to write for `recording`. Raise `HearaboutsError` if it holds another recording's output.

        Files are compared by inode, because links and case-insensitive file systems give one file several names.
        """
        path, owner = self.get_path(recording), recording
        with suppress(OSError):
            owner = self._recordings_by_file_id.get(_get_file_id(path), recording)
        if _get_file_id(owner) != _get_file_id(recording):
            raise HearaboutsError(f"{path}: would hold the results of both {owner} and {recording}; rename one")
        yield path
        self._recordings_by_file_id[_get_file_id(path)] = recording


def _get_file_id(path: Path | str) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino


def _normalize_path(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - links keep their own names
