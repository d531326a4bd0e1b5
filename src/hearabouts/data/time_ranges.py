"""Testing many time ranges for overlap, without comparing each pair."""

import numpy as np
from numpy.typing import ArrayLike

from hearabouts.types import FloatArray


def find_latest_ends(ranges: ArrayLike, times: ArrayLike) -> FloatArray:
    """Return, for each of `times`, the latest end of the (start, end) `ranges` that start before it, or else -inf."""
    rows = np.asarray(ranges, np.float64).reshape(-1, 2)
    starts, ends = rows[rows[:, 0].argsort()].T
    return np.maximum.accumulate(np.append(-np.inf, ends))[starts.searchsorted(np.asarray(times, np.float64))]
