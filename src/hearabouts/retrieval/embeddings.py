"""The embedding of every window of an archive."""

import zipfile
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hearabouts.errors import AudioError
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.inputs import InputPaths, resolve_inputs
from hearabouts.inference.model import Model, load
from hearabouts.retrieval.index import index_recordings, require_embeddings
from hearabouts.retrieval.outputs import require_output_suffix, validate_archive_output
from hearabouts.storage.outputs import open_output
from hearabouts.types import FloatArray, PathLike


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The result of `extract_embeddings`. Each array has a row for each window that has sound.

    Attributes
    ----------
    file
        The recording's path.
    start, end
        The window's bounds in seconds. Windows are consecutive, but the last one ends with its recording.
    embedding
        Shaped (windows, embedding size), in float32.
    errors
        An `AudioError` for each unreadable file.
    """

    file: NDArray[np.str_]
    start: FloatArray
    end: FloatArray
    embedding: FloatArray = field(repr=False)
    errors: list[AudioError]


def extract_embeddings(
    model: Model | PathLike,
    audio: InputPaths,
    out: PathLike | None = None,
    *,
    channel: int | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Embeddings:
    """Compute the embedding of every window of recordings. They stay in the cache for later calls.

    Parameters
    ----------
    model
        A model, the path of a model file, "sounds" or "starter".
    audio
        Audio files and directories to search, or one data set, as for `Model.predict_files`.
    out
        An .npz file that gets the four arrays.
    channel
        The channel to use, counted from 1. By default the strongest that has a signal.
    overwrite
        Let `out` replace a file that hearabouts did not write, or that was edited.
    executor
        Runs the parallel work. By default the call creates threads of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Embeddings
        The arrays, in the order of `audio`.

    Raises
    ------
    HearaboutsError
        If an argument is invalid, or no recording can be read or has sound.
    """
    inputs = resolve_inputs(audio)
    require_output_suffix(out, ".npz")
    validate_archive_output(out, inputs, [model], overwrite)
    require_embeddings(model := load(model))
    with Job(executor, progress, cancellation) as job:
        archive = index_recordings(model, inputs, channel, job)
        row_type, max_row_count = archive.clips[0].row_type, sum(len(clip.find_row_range()) for clip in archive.clips)
        arrays: dict[str, Any] = {
            name: np.empty(max_row_count, row_type[name]) for name in ("start", "end", "embedding")
        }
        files: list[str] = []
        for indexed_clip in archive.clips:
            for block in job.iter_until_cancelled(indexed_clip.iter_window_blocks()):
                rows = block[block["sound_fraction"] > 0]
                for name, array in arrays.items():
                    array[len(files) : len(files) + len(rows)] = rows[name]
                files += [str(indexed_clip.clip.file)] * len(rows)
    if not files:
        raise archive.build_no_sound_error()
    arrays = {"file": np.array(files, str)} | {name: array[: len(files)] for name, array in arrays.items()}
    if out is not None:
        # Not `np.savez`, whose own parameter is named `file`.
        with open_output(out, overwrite=overwrite) as file, zipfile.ZipFile(file, "w") as archive_file:
            for name, array in arrays.items():
                with archive_file.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, array)
    return Embeddings(**arrays, errors=archive.errors)
