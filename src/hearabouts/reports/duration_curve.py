"""The report's section on the accuracy after a few seconds of sound."""

from dataclasses import dataclass

import numpy as np

from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.model_evaluation import predict_sound
from hearabouts.evaluation.pieces import count_pieces, has_enough_sound
from hearabouts.execution.job import Job
from hearabouts.reports import charts
from hearabouts.types import Seconds

_DURATIONS: tuple[Seconds, ...] = (0.25, 0.5, 1, 2, 3, 5, 10, 20, 30)
_MAX_CLIP_COUNT = 600
_MIN_CLIP_FRACTION = 0.9  # of the clips that must be long enough for a duration


@dataclass(frozen=True)
class DurationCurve:
    chart: charts.Chart
    rows: list[tuple[Seconds, float]]
    """Each duration and its accuracy."""
    clip_count: int


def measure_duration_curve(predictions: LabeledPredictions, job: Job) -> DurationCurve | None:
    """Score one random piece of each duration from the same clips. Return None without audio, or for one duration."""
    if not predictions.features or not predictions.models:
        return None
    rng, rows = np.random.default_rng(0), []
    features = predictions.uncut_features or predictions.features
    indices = rng.permutation(len(features))[:_MAX_CLIP_COUNT]
    for seconds in _DURATIONS:
        long_indices = [index for index in indices if count_pieces(features[index], seconds)]
        if len(long_indices) < _MIN_CLIP_FRACTION * len(indices):
            break
        starts = {index: seconds * rng.integers(count_pieces(features[index], seconds)) for index in long_indices}
        pieces = {index: features[index].slice_time(start, start + seconds) for index, start in starts.items()}
        items = {
            index: (predictions.models[index], piece) for index, piece in pieces.items() if has_enough_sound(piece)
        }
        outputs = job.map_in_order(predict_sound, list(items.values()), f"Scoring pieces of {seconds:g} s")
        is_correct = [
            bool(output and model.predictor.select_label(output) == predictions.true_labels[index])
            for (index, (model, _)), output in zip(items.items(), outputs, strict=True)
        ]
        if is_correct:
            rows.append((seconds, float(np.mean(is_correct))))
    return DurationCurve(charts.plot_duration_curve(rows), rows, len(indices)) if len(rows) > 1 else None
