"""Build the sections of the report that need only true and predicted labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hearabouts.evaluation.intervals import Estimate, estimate_accuracy
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.metrics import Evaluation, group_indices_by_name
from hearabouts.text import format_count, make_natural_sort_key
from hearabouts.types import IntArray

_MAX_ROW_COUNT = 60


@dataclass(frozen=True)
class AccuracyBar:
    name: str
    clip_count: int
    accuracy: Estimate
    is_unseen: bool = False


@dataclass(frozen=True)
class ConfusionMatrix:
    labels: list[str]
    rows: list[tuple[int, str, list[tuple[int, float]]]]
    """For each true label: its column number from 1, the label, and the count and row fraction of each cell."""
    omitted_label_count: int


def build_accuracy_bars(
    predictions: LabeledPredictions, names: Sequence[str], groups: IntArray, unseen_names: Sequence[str] = ()
) -> list[AccuracyBar]:
    """Return a bar for each distinct value in `names`, sorted; or for the `_MAX_ROW_COUNT` least accurate ones."""
    is_correct, subsets = predictions.is_correct, list(group_indices_by_name(names).items())
    if len(subsets) > _MAX_ROW_COUNT:
        subsets = sorted(subsets, key=lambda subset: is_correct[subset[1]].mean())[:_MAX_ROW_COUNT]
    return [
        AccuracyBar(name, len(indices), estimate_accuracy(is_correct[indices], groups[indices]), name in unseen_names)
        for name, indices in subsets
    ]


def build_confusion_matrix(predictions: LabeledPredictions) -> ConfusionMatrix:
    """Return the matrix of the `_MAX_ROW_COUNT` labels that occur in the most misclassifications."""
    counts = Counter(zip(predictions.true_labels, predictions.predicted_labels, strict=True))
    totals = Counter(predictions.true_labels)
    error_counts: Counter[str] = Counter()
    for (true_label, predicted_label), count in counts.items():
        for label in (true_label, predicted_label):
            error_counts[label] += count * (true_label != predicted_label)
    labels = sorted((label for label, _ in error_counts.most_common(_MAX_ROW_COUNT)), key=make_natural_sort_key)
    rows = [
        (number, label, [(counts[label, column], counts[label, column] / totals[label]) for column in labels])
        for number, label in enumerate(labels, 1)
        if totals[label]
    ]
    return ConfusionMatrix(labels, rows, len(error_counts) - len(labels))


def summarize_accuracy(evaluation: Evaluation, accuracy: Estimate) -> list[str]:
    """Return sentences on the overall `accuracy`, the least and most accurate devices, and the most confused pair."""
    predictions, devices = evaluation.outcomes, evaluation.devices
    interval = f" (95% interval: {accuracy.low:.0%} to {accuracy.high:.0%})" if accuracy.low is not None else ""
    sentences = [f"The scene is right for {accuracy.value:.1%} of {format_count(evaluation.clips, 'clip')}{interval}."]
    if len(devices) > 1:
        accuracies = {device: score.accuracy for device, score in devices.items()}
        worst_device, best_device = (select(accuracies, key=accuracies.__getitem__) for select in (min, max))
        unseen_clause = ", which has no training clips" if predictions.is_unseen(worst_device) else ""
        sentences.append(
            "All devices score the same."
            if accuracies[worst_device] == accuracies[best_device]
            else f"The worst device is {worst_device}{unseen_clause}, at {accuracies[worst_device]:.1%}; "
            f"the best is {best_device}, at {accuracies[best_device]:.1%}."
        )
    if evaluation.confused_pairs:
        pair = evaluation.confused_pairs[0]
        error_count = evaluation.clips - round(predictions.is_correct.sum())
        sentences.append(
            f"The most confused scenes are {' and '.join(pair.labels)}: "
            f"{pair.count:,} of the {format_count(error_count, 'mistake')}."
        )
    else:
        sentences.append("No scene is mistaken for another.")
    return sentences
