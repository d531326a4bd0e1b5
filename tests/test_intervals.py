import importlib
import tracemalloc
from copy import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from hearabouts.evaluation.intervals import estimate_accuracy, estimate_difference


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.accuracy.interval_error_rates")


@pytest.mark.parametrize(
    ("scenario_name", "group_count"),
    [
        ("Group effects", 2),
        ("Groups all right or all wrong", 3),
        ("Group effects", 8),
        ("Very unequal groups, strong effects", 16),
        ("Accuracy 98 %", 30),
        ("3 seeds", 100),
    ],
)
def test_estimate_difference_false_positive_rate_is_at_most_5_percent(simulation, scenario_name, group_count):
    scenario = simulation.SCENARIOS[scenario_name]
    assert (
        simulation.measure_event_rate(simulation.is_significant, estimate_difference, scenario, group_count, 300)
        <= 0.05
    )


def test_estimate_difference_detects_real_gain(simulation):
    scenario = replace(simulation.SCENARIOS["Group effects"], true_difference=0.15)
    assert simulation.measure_event_rate(simulation.is_significant, estimate_difference, scenario, 30, 100) > 0.8


@pytest.mark.parametrize(
    "scenario_name", ["Very unequal groups, strong effects", "Accuracy 98 %, very unequal, strong effects"]
)
def test_estimate_accuracy_covers_true_accuracy(simulation, scenario_name):
    scenario = simulation.SCENARIOS[scenario_name]
    assert simulation.measure_event_rate(simulation.is_accuracy_covered, estimate_accuracy, scenario, 12, 300) >= 0.95


def test_estimate_difference_of_equal_groups_matches_t_interval():
    group_means = np.random.default_rng(0).normal(0.2, 0.2, 12)
    interval = estimate_difference(np.repeat(group_means, 100), np.repeat(range(12), 100))
    assert (interval.low, interval.high) == pytest.approx(stats.ttest_1samp(group_means, 0).confidence_interval(), 1e-3)


def test_estimate_difference_significance_matches_exact_sign_test():
    for win_count in range(1, 16):
        for loss_count in range(win_count):
            differences = np.repeat([1.0, -1.0, 0.0], [win_count, loss_count, 100])
            is_significant = stats.binomtest(win_count, win_count + loss_count).pvalue <= 0.05
            assert estimate_difference(differences, range(len(differences))).sign == is_significant


def test_estimate_difference_includes_variance_between_seeds():
    seed_means = np.array([0.02, 0.2, 0.11])
    differences = np.repeat(seed_means[:, None], 1000, axis=1)
    interval = estimate_difference(differences, range(1000))
    expected = stats.ttest_1samp(seed_means, 0).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx(expected, abs=1e-4)
    assert estimate_difference(differences.mean(axis=0), range(1000)).sign == 1


@pytest.mark.parametrize(("correct_count", "group_count"), [(2, 4), (4, 4), (0, 30), (199, 200)])
def test_estimate_accuracy_matches_clopper_pearson_for_parallel_recordings(correct_count, group_count):
    is_correct = np.repeat(np.arange(group_count) < correct_count, 7).astype(float)
    interval = estimate_accuracy(is_correct, np.repeat(range(group_count), 7))
    assert (interval.low, interval.high) == pytest.approx(stats.binomtest(correct_count, group_count).proportion_ci())


def test_estimators_use_memory_linear_in_group_count():
    values, groups = np.random.default_rng(0).random(50_000), np.arange(50_000)
    estimate_accuracy(values[:2], groups[:2])  # Imports scipy.special outside the measurement.
    tracemalloc.start()
    estimate_difference(values, groups), estimate_accuracy(values, groups)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert values.nbytes < peak_bytes < 20 * values.nbytes
