"""Find the segments of an archive that sound most like a clip."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from heapq import nlargest
from itertools import chain, islice
from numbers import Integral
from pathlib import Path

import numpy as np

from hearabouts.audio.sources import AudioSource
from hearabouts.errors import UsageError
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.inputs import InputPaths
from hearabouts.inference.model import Model, load
from hearabouts.retrieval.index import IndexedClip, index_recordings
from hearabouts.retrieval.outputs import Segment, SegmentList
from hearabouts.types import FloatArray, PathLike, Seconds

_MIN_SEPARATION_SECONDS: Seconds = 10.0  # between the starts of two results in one recording


def find_similar_segments(
    model: Model | PathLike,
    clip: AudioSource,
    audio: InputPaths,
    top_k: int = 10,
    *,
    channel: int | None = None,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> SegmentList:
    """Find the windows of recordings whose embeddings are closest to that of a clip.

    The embeddings stay in the cache, so only the first search of an archive reads its audio.

    Parameters
    ----------
    model
        A model, the path of a model file, "sounds" or "starter".
    clip
        An example of the sound, as a path, as bytes or as a binary file object. All of it counts, so trim it first.
    audio
        Audio files and directories to search, or one data set, as for `Model.predict_files`.
    top_k
        The number of segments to return. Two in one recording start at least 10 s apart.
    channel
        The channel of `audio` to use, counted from 1. By default the strongest that has a signal.
    executor
        Runs the parallel work. By default the call creates threads of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    SegmentList
        The most similar first. They are the closest that there are, even if the archive has no such sound.

    Raises
    ------
    HearaboutsError
        If an argument is invalid, if `clip` has no sound, or if no recording can be read or has sound.
    """
    require_positive_count(top_k, "top_k")
    if isinstance(clip, str | os.PathLike) and Path(clip).is_dir():
        raise UsageError(
            f"{clip}: is a directory; pass one clip of the sound to find, and then the recordings to search"
        )
    query = (model := load(model)).embed(clip, cancellation=cancellation)
    with Job(executor, progress, cancellation) as job:
        archive = index_recordings(model, audio, channel, job)
        candidates = (islice(_iter_matches(clip, query), top_k) for clip in job.iter_until_cancelled(archive.clips))
        segments = nlargest(top_k, chain.from_iterable(candidates), lambda segment: segment.similarity or 0)
    if not segments:
        raise archive.build_no_sound_error()
    return SegmentList(segments, archive.errors)


def require_positive_count(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"{name} must be a positive integer, got {value!r}; pass a number such as 10")


def compute_cosines(embeddings: FloatArray, query: FloatArray) -> FloatArray:
    norms = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings)) * np.linalg.norm(query)
    return (np.einsum("ij,j->i", embeddings, query) / np.maximum(norms, 1e-30)).clip(-1, 1)


def _iter_matches(indexed_clip: IndexedClip, query: FloatArray) -> Iterator[Segment]:
    """Yield the windows with sound, the most similar first, except those close to an earlier result."""
    blocks = [np.zeros((0, 3))] + [
        np.column_stack([rows["start"], rows["end"], compute_cosines(rows["embedding"], query)])[
            rows["sound_fraction"] > 0
        ]
        for rows in indexed_clip.iter_window_blocks()
    ]
    starts, ends, similarities = np.concatenate(blocks).T
    is_available = np.ones(len(starts), bool)
    for index in np.argsort(-similarities, kind="stable"):
        if is_available[index]:
            yield Segment(str(indexed_clip.clip.file), *(float(array[index]) for array in (starts, ends, similarities)))
            first, last = starts.searchsorted(starts[index] + np.array([-1, 1]) * (_MIN_SEPARATION_SECONDS - 1e-6))
            is_available[first:last] = False
