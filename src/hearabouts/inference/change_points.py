"""Find where a recording's sound changes, from its spectrum and level alone.

A window across a change gets the label of its louder side, or none, so timelines classify each side by itself.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hearabouts.frontend.settings import FrontEnd
from hearabouts.frontend.windows import iter_windows
from hearabouts.types import Energies, FloatArray, Seconds

_STEP_SECONDS: Seconds = 0.2
_CONTEXT_STEP_COUNT = 15  # on each side of a change
_MIN_DISTANCE_STEP_COUNT = 15
_BATCH_STEP_COUNT = 300
_TRANSITION_SECONDS: Seconds = 1.0
_GROUP_COUNT = 16  # groups of adjacent bands
_DEVIATION_FLOOR_DB = 1.0
MIN_CONTRAST = 1.5


class ChangePoint(NamedTuple):
    frame_index: int
    contrast: float
    """The RMS difference between the band levels on its two sides, in their standard deviations."""


def count_transition_frames(frontend: FrontEnd) -> int:
    """Return the number of frames on each side of a change that may hold some of the other side's sound."""
    return frontend.count_frames(_TRANSITION_SECONDS)


def iter_sections(blocks: Iterable[Energies], frontend: FrontEnd) -> Iterator[tuple[ChangePoint, Energies]]:
    """Yield the frames of `blocks` outside transitions, in chunks, each with the latest change before it.

    The first change is at frame 0, and has no contrast and no transition.
    """
    step_size, transition_size = max(frontend.count_frames(_STEP_SECONDS), 1), count_transition_frames(frontend)
    margin, hop = (_CONTEXT_STEP_COUNT + _MIN_DISTANCE_STEP_COUNT) * step_size, _BATCH_STEP_COUNT * step_size
    change, start = ChangePoint(0, 0.0), 0
    batches = iter_windows(blocks, hop + 2 * margin + transition_size + step_size, hop, 0)
    for batch, next_batch in pairwise(chain(batches, [None])):
        assert batch
        offset, energies = batch
        # A change near the end of a batch lacks context, and is left to the next batch.
        stop = offset + len(energies) - (margin if next_batch else 0)
        for step, contrast in _find_peaks(energies, step_size, frontend):
            if start + step_size <= (end := offset + step * step_size - transition_size) < stop - transition_size:
                yield change, energies[start - offset : end - offset]
                change, start = ChangePoint(end + transition_size, contrast), end + 2 * transition_size
        if start < (end := stop - (transition_size + step_size if next_batch else 0)):
            yield change, energies[start - offset : end - offset]
            start = end


def _find_peaks(energies: Energies, step_size: int, frontend: FrontEnd) -> list[tuple[int, float]]:
    """Return the step and the contrast of each change, which is the largest within `_MIN_DISTANCE_STEP_COUNT`."""
    step_count, group_size = len(energies) // step_size, frontend.bands // _GROUP_COUNT
    if step_count < 2 * _CONTEXT_STEP_COUNT:
        return []
    steps = energies[: step_count * step_size].reshape(step_count, step_size, -1).mean(1)
    groups = steps[:, : frontend.bands // group_size * group_size].reshape(step_count, -1, group_size).mean(2)
    contrasts = _compute_contrasts(
        frontend.to_decibels(np.maximum(groups, 1e-7 * groups.max(1, keepdims=True)) + 1e-20)
    )
    neighborhoods = sliding_window_view(np.pad(contrasts, _MIN_DISTANCE_STEP_COUNT), 2 * _MIN_DISTANCE_STEP_COUNT + 1)
    is_peak = (neighborhoods.argmax(1) == _MIN_DISTANCE_STEP_COUNT) & (contrasts >= MIN_CONTRAST)
    return [(index + _CONTEXT_STEP_COUNT, float(contrasts[index])) for index in np.flatnonzero(is_peak).tolist()]


def _compute_contrasts(levels: FloatArray) -> FloatArray:
    """Return the contrast before each row of `levels`, shaped (steps, groups), that has a full context."""
    contexts = sliding_window_view(levels, _CONTEXT_STEP_COUNT, axis=0)
    means, variances, count = contexts.mean(2), contexts.var(2), _CONTEXT_STEP_COUNT
    pooled_variances = (variances[count:] + variances[:-count]) / 2 + _DEVIATION_FLOOR_DB**2
    return np.sqrt(((means[count:] - means[:-count]) ** 2 / pooled_variances).mean(1))
