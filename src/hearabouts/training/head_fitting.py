"""Fitting a linear head in closed form, and calibrating any head's temperature. Neither needs torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hearabouts.evaluation.metrics import compute_log_loss
from hearabouts.inference.head import Head, HeadConfig
from hearabouts.inference.predictor import WindowSums
from hearabouts.inference.problem_types import LABEL_THRESHOLD, MULTI_LABEL, SINGLE_LABEL, ProblemType
from hearabouts.text import split_labels
from hearabouts.types import FloatArray

type Penalty = float | FloatArray
"""Of a ridge regression on standardized embeddings: one number, or one for each column."""

_MAX_DUAL_ASPECT_RATIO = 0.8  # rows per column
_MIN_VARIANCE = 1e-5
LOGIT_SCALE = 8.0  # A regression's scores span about 1. This makes them about as confident as a trained head's logits.
_TEMPERATURES = np.geomspace(0.2, 8, 121)
_LOG_TEMPERATURE_PRIOR_DEVIATION = 0.5


@dataclass(frozen=True)
class WindowLogits:
    """The `logits` of the windows of several clips, shaped (windows, classes)."""

    logits: FloatArray
    weights: Any
    """Each window's weight in each clip, as a dense or sparse matrix shaped (clips, windows)."""
    problem: ProblemType = SINGLE_LABEL

    def compute_clip_probabilities(self, temperature: float = 1.0) -> FloatArray:
        probabilities = self.problem.activate_array(self.logits / temperature)
        return WindowSums().add_windows(self.weights, probabilities).compute_means()

    def compute_log_loss(self, targets: FloatArray, temperature: float) -> float:
        """Return the mean over the clips, for `targets` shaped (clips, classes)."""
        return compute_log_loss(self.problem.compute_likelihoods(self.compute_clip_probabilities(temperature), targets))


def encode_one_hot(values: Sequence[str | None], names: Sequence[str]) -> FloatArray:
    """Return an array shaped (values, names), with a 1 for each of `names` that a value is or lists."""
    indices_by_name, targets = (
        {name: index for index, name in enumerate(names)},
        np.zeros((len(values), len(names)), np.float32),
    )
    for row, value in zip(targets, values, strict=True):
        listed_names = [value] if value in indices_by_name else split_labels(value)
        row[[indices_by_name[name] for name in listed_names if name in indices_by_name]] = 1
    return targets


def fit_linear_head(
    embeddings: FloatArray, targets: FloatArray, penalty: Penalty, problem: ProblemType = SINGLE_LABEL
) -> Head:
    """Return a head on `embeddings`, fitted to `targets` shaped (examples, classes) by ridge regression."""
    return next(iter_linear_heads(embeddings, targets, [penalty], problem))


def iter_linear_heads(
    embeddings: FloatArray, targets: FloatArray, penalties: Iterable[Penalty], problem: ProblemType = SINGLE_LABEL
) -> Iterator[Head]:
    """Yield the result of `fit_linear_head` for each of `penalties`, which share most of the work."""
    inputs, mean = embeddings.astype(np.float32), embeddings.mean(0, np.float64)
    inputs -= mean.astype(np.float32)
    deviation = np.sqrt(np.einsum("ij,ij->j", inputs, inputs) / len(inputs) + _MIN_VARIANCE)
    inputs /= deviation
    # Independent classes apply where the regression reaches a half. Otherwise only their differences count.
    offsets = LOGIT_SCALE * (targets.mean(0) - LABEL_THRESHOLD) if problem is MULTI_LABEL else 0
    for solution in _iter_ridge_solutions(inputs, (targets - targets.mean(0)).astype(np.float32), penalties):
        weight = LOGIT_SCALE * solution / deviation[:, None]
        yield Head(HeadConfig(problem.name), weight, (offsets - mean @ weight).astype(np.float32))


def _iter_ridge_solutions(
    inputs: FloatArray, targets: FloatArray, penalties: Iterable[Penalty]
) -> Iterator[FloatArray]:
    """Yield the weights that minimize the mean squared error plus the sum of each penalty times a squared weight."""
    from scipy.linalg import solve

    row_count, column_count = inputs.shape
    uses_dual_form = row_count < _MAX_DUAL_ASPECT_RATIO * column_count
    gram_matrix = None if uses_dual_form else inputs.T @ inputs
    for penalty in penalties:
        diagonal = np.broadcast_to(np.asarray(penalty, np.float32) * row_count, column_count)
        if gram_matrix is None:
            scaled_inputs = inputs / np.sqrt(diagonal)
            kernel = scaled_inputs @ scaled_inputs.T + np.eye(row_count, dtype=np.float32)
            yield inputs.T @ solve(kernel, targets, overwrite_a=True) / diagonal[:, None]
        else:
            yield solve(gram_matrix + np.diag(diagonal), inputs.T @ targets, overwrite_a=True)


def fit_temperature(window_logits: WindowLogits, targets: FloatArray, group_count: int) -> float:
    """Return the temperature (Guo et al. 2017) that best predicts `targets`, shaped (clips, classes).

    The clips count as `group_count` independent observations against a prior at 1. Without the prior, a few groups that
    are all correct would give a temperature of 0.
    """
    losses = [window_logits.compute_log_loss(targets, temperature) for temperature in _TEMPERATURES]
    prior_costs = (np.log(_TEMPERATURES) / _LOG_TEMPERATURE_PRIOR_DEVIATION) ** 2 / 2
    return float(_TEMPERATURES[np.argmin(group_count * np.array(losses) + prior_costs)])
