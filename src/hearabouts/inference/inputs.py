"""Resolve the arguments of a prediction job to recordings, or to the clips of a data set."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, TypeIs

from hearabouts.audio.file_discovery import find_audio_files
from hearabouts.audio.signatures import has_audio_signature, read_signature
from hearabouts.data.columns import TABLE_SUFFIXES
from hearabouts.data.dataset import Clip, Dataset, raise_errors
from hearabouts.errors import AudioError, DataError, UsageError
from hearabouts.text import format_truncated_list
from hearabouts.types import PathLike

if TYPE_CHECKING:
    from hearabouts.data.data_frames import DataFrameLike


@dataclass(frozen=True)
class PredictionInputs:
    paths: Sequence[str]
    """The files, directories or manifest that the caller passed."""
    files: Sequence[str]
    """The recordings, as paths that are valid in the working directory."""
    clips: Sequence[Clip] = ()
    """For a data set, the clip that corresponds to each of `files`."""
    errors: Sequence[AudioError] = ()
    """One for each of `paths` that gives no recording."""

    @property
    def has_segments(self) -> bool:
        return any(clip.start or clip.end < inf for clip in self.clips)


type InputPaths = PathLike | Iterable[PathLike] | Dataset | DataFrameLike | PredictionInputs


def resolve_inputs(source: InputPaths, fold: int | str | None = None) -> PredictionInputs:
    """List the recordings or clips of `source`.

    A data frame, a single manifest, or a directory with `fold` is a data set. Any other directory is searched.
    """
    if isinstance(source, PredictionInputs):
        return source
    if isinstance(source, Dataset) or _is_data_frame(source):
        return _list_dataset_clips(source, fold)
    paths = _decode_paths(source)
    if len(paths) == 1 and (_is_manifest(paths[0]) or (fold is not None and Path(paths[0]).is_dir())):
        return _list_dataset_clips(paths[0], fold)
    if fold is not None:
        raise UsageError(
            f"--fold needs one manifest or data set directory, got {format_truncated_list(paths)}; check the path"
        )

    files: list[str] = []
    errors = []
    for path in paths:
        if _is_manifest(path):
            errors.append(AudioError(path, "is not audio; to predict a manifest's clips, pass it as the only input"))
        elif not os.path.isdir(path):  # noqa: PTH112 - Path("") is a directory
            files.append(path)
        elif recordings := list(find_audio_files(Path(path))):
            files += map(str, recordings)
        else:
            errors.append(AudioError(path, "contains no recordings; check the directory"))
    return PredictionInputs(paths, files, errors=errors)


def _is_data_frame(source: object) -> TypeIs[DataFrameLike]:
    if not hasattr(type(source), "columns"):  # Paths do not need the table readers, whose import would slow start-up.
        return False
    from hearabouts.data.data_frames import is_data_frame

    return is_data_frame(source)


def _decode_paths(source: PathLike | Iterable[PathLike]) -> list[str]:
    try:
        return [os.fsdecode(path) for path in ([source] if isinstance(source, str | bytes | os.PathLike) else source)]
    except TypeError as error:
        raise UsageError(f"paths must be a path or a list of paths ({error}); for arrays, call predict_batch") from None


def _is_manifest(path: str) -> bool:
    with suppress(OSError):  # Opening it as a recording reports the cause.
        if path.lower().endswith(TABLE_SUFFIXES) and Path(path).is_file():
            return not has_audio_signature(read_signature(Path(path)))
    return False


def _list_dataset_clips(source: PathLike | Dataset | DataFrameLike, fold: int | str | None) -> PredictionInputs:
    from hearabouts.data.layouts import load_dataset

    dataset = load_dataset(source, require_label_column=False)
    raise_errors(dataset.problems)
    if not (clips := dataset.clips if fold is None else dataset.split(fold).test):
        raise DataError(f"{dataset.format_title(fold)}: has no clips to predict; check the manifest and --fold")
    return PredictionInputs([str(dataset.source)], [str(clip.file) for clip in clips], clips)
