"""Simulate the false-positive rate, the power and the coverage of the confidence intervals of `compare`.

    python -m benchmarks.accuracy.interval_error_rates [--trials N]

Each cell has our rate in %, and in parentheses that of a percentile bootstrap over the groups, which ignores seeds.
A system is correct on a clip with probability Phi(skill + group difficulty + its own group effect + training effect).
"""

import argparse
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from benchmarks.common.measurement import print_row
from hearabouts.evaluation.intervals import Estimate, estimate_accuracy, estimate_difference

GROUP_COUNTS = (2, 3, 5, 6, 8, 16, 30, 100)


@dataclass(frozen=True)
class Scenario:
    accuracy: float = 0.75
    group_size: int = 10
    """The median number of clips in a group."""
    size_deviation: float = 0.0
    """The standard deviation of the logarithm of the group sizes."""
    group_deviation: float = 0.5
    """The standard deviation of the group difficulty, and of each system's own group effect, in probits."""
    seed_count: int = 1
    seed_deviation: float = 0.0
    """The standard deviation of the training effect, in probits. 0.15 is about 4 points."""
    true_difference: float = 0.0
    """The first system's accuracy minus `accuracy`."""


SCENARIOS = {
    "Independent clips": Scenario(group_deviation=0),
    "One clip a group": Scenario(group_size=1),
    "Group effects": Scenario(),
    "Groups all right or all wrong": Scenario(accuracy=0.5, group_deviation=30),
    "Very unequal groups": Scenario(size_deviation=1.5),
    "Very unequal groups, strong effects": Scenario(size_deviation=1.5, group_deviation=2),
    "Accuracy 98 %": Scenario(accuracy=0.98),
    "Accuracy 98 %, very unequal, strong effects": Scenario(accuracy=0.98, size_deviation=1.5, group_deviation=2),
    "2 seeds": Scenario(seed_count=2, seed_deviation=0.15),
    "3 seeds": Scenario(seed_count=3, seed_deviation=0.15),
    "2 seeds, unstable training": Scenario(seed_count=2, seed_deviation=0.6, group_deviation=0),
    "5 seeds, unstable training": Scenario(seed_count=5, seed_deviation=0.6, group_deviation=0),
}


def simulate_systems(scenario: Scenario, group_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each prediction is correct, shaped (2 systems, seeds, clips), and each clip's group."""
    sizes = np.ceil(scenario.group_size * np.exp(rng.normal(0, scenario.size_deviation, group_count))).astype(int)
    groups = np.repeat(np.arange(group_count), sizes)
    scale = np.sqrt(1 + 2 * scenario.group_deviation**2 + scenario.seed_deviation**2)
    probits = (
        scale * ndtri([scenario.accuracy + scenario.true_difference, scenario.accuracy])[:, None, None]
        + rng.normal(0, scenario.group_deviation, group_count)
        + rng.normal(0, scenario.group_deviation, (2, 1, group_count))
        + rng.normal(0, scenario.seed_deviation, (2, scenario.seed_count, 1))
    )
    probabilities = ndtr(probits)[..., groups]
    return (rng.random(probabilities.shape) < probabilities).astype(float), groups


def estimate_by_bootstrap(values: np.ndarray, groups: np.ndarray) -> Estimate:
    sums, sizes = np.bincount(groups, values.mean(axis=0)), np.bincount(groups)
    draws = np.random.default_rng(0).integers(len(sums), size=(500, len(sums)))
    low, high = np.percentile(sums[draws].sum(axis=1) / sizes[draws].sum(axis=1), [2.5, 97.5])
    return Estimate(float(values.mean()), float(low), float(high))


type Estimator = Callable[[np.ndarray, np.ndarray], Estimate]
type Event = Callable[[Estimator, np.ndarray, np.ndarray, Scenario], bool]


def is_significant(estimator: Estimator, is_correct: np.ndarray, groups: np.ndarray, scenario: Scenario) -> bool:
    return bool(estimator(is_correct[0] - is_correct[1], groups).sign)


def is_difference_covered(estimator: Estimator, is_correct: np.ndarray, groups: np.ndarray, scenario: Scenario) -> bool:
    interval = estimator(is_correct[0] - is_correct[1], groups)
    return interval.low <= scenario.true_difference <= interval.high


def is_accuracy_covered(estimator: Estimator, is_correct: np.ndarray, groups: np.ndarray, scenario: Scenario) -> bool:
    interval = estimator(is_correct[1], groups)
    return interval.low <= scenario.accuracy <= interval.high


def measure_event_rate(
    event: Event, estimator: Estimator, scenario: Scenario, group_count: int, trial_count: int
) -> float:
    rng = np.random.default_rng(group_count)
    trials = (simulate_systems(scenario, group_count, rng) for _ in range(trial_count))
    return sum(event(estimator, is_correct, groups, scenario) for is_correct, groups in trials) / trial_count


def print_table(title: str, event: Event, estimator: Estimator, true_difference: float, trial_count: int) -> None:
    print()
    print_row(title, *(f"{group_count} groups" for group_count in GROUP_COUNTS))
    print_row("---", *["--:"] * len(GROUP_COUNTS))
    for name, base_scenario in SCENARIOS.items():
        scenario = replace(base_scenario, true_difference=true_difference)
        rates = [
            [
                100 * measure_event_rate(event, method, scenario, group_count, trial_count)
                for method in (estimator, estimate_by_bootstrap)
            ]
            for group_count in GROUP_COUNTS
        ]
        print_row(name, *(f"{rate:.1f} ({bootstrap_rate:.0f})" for rate, bootstrap_rate in rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trial_count = parser.parse_args().trials
    print_table("Significant, equal systems", is_significant, estimate_difference, 0.0, trial_count)
    print_table("Significant, 15 points apart", is_significant, estimate_difference, -0.15, trial_count // 4)
    print_table(
        "Difference covered, 15 points apart", is_difference_covered, estimate_difference, -0.15, trial_count // 4
    )
    print_table("Accuracy covered", is_accuracy_covered, estimate_accuracy, 0.0, trial_count // 4)


if __name__ == "__main__":
    main()
