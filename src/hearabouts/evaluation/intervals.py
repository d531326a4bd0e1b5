"""95 % confidence intervals that sample groups, since clips of one location or parallel recordings are correlated.

Both estimators take one value for each clip, or a (seeds, clips) array. With several seeds, the interval also
includes the variance between training runs. `benchmarks/accuracy/interval_error_rates.py` measures the error rates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hearabouts.types import FloatArray, IntArray

_TAIL_PROBABILITY = 0.025
MIN_SIGNIFICANT_GROUP_COUNT = 6
"""Fewer groups all favour one of two equal systems more than 5 % of the time: five do so with probability 2 / 2**5."""
_MAX_SIGN_FLIP_GROUP_COUNT = 500  # Above this count, the t distribution is as accurate.
_SIGN_FLIP_RESOLUTION = 60  # The integer weight of the largest group sum


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95 % confidence interval.

    Attributes
    ----------
    value
        The mean over clips.
    low, high
        The bounds of the interval. Both are None if all clips are in one group.
    """

    value: float
    low: float | None
    high: float | None

    @property
    def sign(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below zero, and otherwise 0."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)


def estimate_difference(values: FloatArray, groups: IntArray | Sequence[int]) -> Estimate:
    """Return the mean of `values`, which are paired differences in [-1, 1], with a cluster-robust t interval.

    The interval excludes 0 only if an exact sign-flip test of `groups` rejects 0 too. The t interval alone rejects
    too often where the groups are few or most of them tie.
    """
    mean, sums, sizes = _sum_by_group(values, groups)
    if len(sums) < 2:
        return Estimate(mean, None, None)
    clip_count = sizes.sum()
    discordant_sums = sums[np.abs(sums) > 1e-9]
    # Half a discordant clip is added each way (Agresti and Min 2005), so that ties give no interval of zero width.
    # Too few discordant groups cannot show how large a group's difference may be, so there it is half a group.
    padding = 1 if len(discordant_sums) >= MIN_SIGNIFICANT_GROUP_COUNT else _compute_typical_size(sizes)
    # CR2 (Bell and McCaffrey 2002)
    variance = (np.sum((sums - mean * sizes) ** 2 / (1 - sizes / clip_count)) + padding**2) / clip_count**2
    group_margin = _compute_t_quantile(_compute_degrees_of_freedom(sizes / clip_count)) * math.sqrt(variance)
    margin = math.hypot(group_margin, _compute_seed_margin(values))
    low, high = max(mean - margin, -1.0), min(mean + margin, 1.0)
    if (low > 0 or high < 0) and not _is_significant_by_sign_flip(discordant_sums):
        low, high = min(low, 0.0), max(high, 0.0)
    return Estimate(mean, low, high)


def estimate_accuracy(is_correct: FloatArray, groups: IntArray | Sequence[int]) -> Estimate:
    """Return the mean of `is_correct`, whose values are in [0, 1], with an interval over `groups`.

    For groups of equal size that are each all 0 or all 1, this is the Clopper-Pearson interval.
    """
    mean, sums, sizes = _sum_by_group(is_correct, groups)
    if len(sums) < 2:
        return Estimate(mean, None, None)
    seed_margin = _compute_seed_margin(is_correct)
    low = mean - math.hypot(mean - _compute_lower_bound(sums, sizes), seed_margin)
    high = mean + math.hypot(1 - mean - _compute_lower_bound(sizes - sums, sizes), seed_margin)
    return Estimate(mean, max(low, 0.0), min(high, 1.0))


def _sum_by_group(values: FloatArray, groups: IntArray | Sequence[int]) -> tuple[float, FloatArray, FloatArray]:
    """Return the overall mean, and each group's sum and clip count, with the seeds averaged."""
    clip_values = np.atleast_2d(values).mean(axis=0)
    _, group_indices = np.unique(groups, return_inverse=True)
    return float(clip_values.mean()), np.bincount(group_indices, clip_values), np.bincount(group_indices).astype(float)


def _compute_typical_size(sizes: FloatArray) -> float:
    """Return the expected size of a random clip's group, given the `sizes` of all groups."""
    return float(np.sum(sizes**2) / sizes.sum())


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # Slow to import

    return float(stdtrit(degrees_of_freedom, 1 - _TAIL_PROBABILITY))


def _compute_degrees_of_freedom(weights: FloatArray) -> float:
    """Return Satterthwaite's approximation for CR2, or count - 1 for equal `weights` (the groups' clip fractions)."""
    ratios = weights**2 / (1 - weights)
    return float(1 / (np.sum(weights**2) + np.sum(ratios * (ratios.sum() - ratios))))


def _compute_seed_margin(values: FloatArray) -> float:
    """Return half the width of the t interval over each seed's mean of `values`, or 0 for one seed.

    Margins are added in quadrature, each with its own t quantile (Banerjee 1960). Pooled degrees of freedom would
    reject too often with two or three seeds.
    """
    seed_means = np.atleast_2d(values).mean(axis=1)
    if (seed_count := len(seed_means)) < 2:
        return 0.0
    return _compute_t_quantile(seed_count - 1) * float(seed_means.std(ddof=1)) / math.sqrt(seed_count)


def _is_significant_by_sign_flip(sums: FloatArray) -> bool:
    """Return whether the total of `sums`, or one further from 0, has probability <= 5 % under random signs."""
    if len(sums) > _MAX_SIGN_FLIP_GROUP_COUNT:
        return True
    # The test is exact for any weights that ignore the signs, and integer weights give a distribution of few values.
    weights = np.maximum(np.rint(np.abs(sums) / np.abs(sums).max() * _SIGN_FLIP_RESOLUTION), 1).astype(int)
    subset_counts = np.zeros(min(weights[sums > 0].sum(), weights[sums < 0].sum()) + 1)
    subset_counts[0] = 1
    for weight in weights:
        subset_counts[weight:] += subset_counts[:-weight]
    return bool(subset_counts.sum() / 2.0 ** len(weights) <= _TAIL_PROBABILITY)


def _compute_lower_bound(sums: FloatArray, sizes: FloatArray) -> float:
    """Return Gaffke's (2005) lower bound on a mean in [0, 1], from a beta distribution with the same two moments.

    It is a Bayesian bootstrap of the groups and of one more group of all zeros, as an unsampled group may be.
    """
    from scipy.special import betaincinv  # Slow to import

    if sums.sum() < 1e-9:
        return 0.0
    sums, sizes = np.append(sums, 0), np.append(sizes, _compute_typical_size(sizes))
    clip_count = sizes.sum()
    mean = sums.sum() / clip_count
    variance = np.sum((sums - mean * sizes) ** 2) / (clip_count**2 + np.sum(sizes**2))
    concentration = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * concentration, (1 - mean) * concentration, _TAIL_PROBABILITY))
