"""Load the features of clips, through the cache."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hearabouts.data.dataset import Clip, Problem
from hearabouts.errors import AudioError
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features, load_or_compute_features
from hearabouts.frontend.settings import MIN_CLIP_SECONDS, FrontEnd

_END_TOLERANCE_SECONDS = 1.0  # A manifest's `end` may be rounded up beyond the end of the file.


def load_features(clips: Sequence[Clip], frontend: FrontEnd, job: Job) -> tuple[dict[Clip, Features], list[Problem]]:
    """Return the features of each usable clip in `clips`, and an error for each other one. Decode each file once."""
    job.acquire_cache_lease()
    files = list(dict.fromkeys(clip.file for clip in clips))
    absolute_files = [file.absolute() for file in files]  # Remote workers have other working directories.
    results = job.map_in_order(
        partial(_try_load_features, frontend), absolute_files, "Reading audio", executor=job.executor
    )
    results_by_file = dict(zip(files, results, strict=True))
    features_by_clip, problems = {}, []
    for clip in clips:
        file_features = results_by_file[clip.file]
        if isinstance(file_features, str):
            cause = file_features
        elif (
            clip.start >= file_features.seconds or file_features.seconds + _END_TOLERANCE_SECONDS < clip.end < math.inf
        ):
            cause = f"the file ends at {file_features.seconds:.2f} s; give start and end in seconds within it"
        elif (features := file_features.slice_time(clip.start, clip.end)).seconds < MIN_CLIP_SECONDS:
            cause = f"lasts only {features.seconds:.3f} s; use at least {MIN_CLIP_SECONDS} s"
        else:
            features_by_clip[clip] = features
            continue
        problems.append(Problem("error", f"{clip.source_location}: {cause}"))
    return features_by_clip, problems


def _try_load_features(frontend: FrontEnd, file: Path, job: Job) -> Features | str:
    """Return the features of `file`, or the cause of its `AudioError`."""
    try:
        return load_or_compute_features(file, frontend, job)
    except AudioError as error:
        return error.cause
