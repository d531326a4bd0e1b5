"""Compute classification metrics from labelled predictions, by the DCASE conventions."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from hearabouts.data.data_frames import build_data_frame
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.inference.prediction import SILENCE, UNSURE
from hearabouts.inference.problem_types import MULTI_LABEL
from hearabouts.text import (
    NO_LABELS,
    Table,
    escape_surrogates,
    escape_unprintable,
    format_count,
    format_notebook_html,
    format_truncated_list,
    make_natural_sort_key,
    split_labels,
)
from hearabouts.types import FloatArray

_MIN_PROBABILITY = np.finfo(float).eps  # As in scikit-learn
_MAX_CONFUSED_PAIR_COUNT = 5


@dataclass(frozen=True)
class Score:
    """The metrics on the clips of one device or class.

    Attributes
    ----------
    clips
        The number of clips.
    accuracy
        The fraction of them whose predicted label is correct.
    log_loss
        The mean negative log probability of their true labels, or None if the predictions have no probabilities.
    """

    clips: int
    accuracy: float
    log_loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class LabelScore(Score):
    """The metrics of one class of a multi-label model. `clips` have the class, and `accuracy` is the `recall`.

    Attributes
    ----------
    precision
        The fraction of the clips that were given the class and have it. It is 0 if none was given it.
    recall
        The fraction of the clips with the class that were given it.
    f1
        The harmonic mean of both.
    average_precision
        The area under the curve of precision against recall, over all thresholds.
    """

    precision: float
    recall: float
    f1: float
    average_precision: float


@dataclass(frozen=True)
class ConfusedPair:
    """Two classes that a system confuses.

    Attributes
    ----------
    labels
        The two class names, sorted.
    count
        The number of clips of either class that were predicted as the other.
    """

    labels: tuple[str, str]
    count: int


@dataclass(frozen=True)
class OpenSetMetrics:
    """How often `predict` would give the label `(unknown)`. Clips without sound are not counted.

    Attributes
    ----------
    known_rejection_rate
        The fraction among the clips of the model's own classes, or None if there are none. About 0.1 is expected.
    known_rejection_rates_by_device
        The same for each device.
    unknown_rejection_rate
        The fraction among the clips whose label the model lacks, or None if there are none.
    auroc
        The probability that a clip of the first kind has a higher in-distribution score than one of the second.
    """

    known_rejection_rate: float | None
    known_rejection_rates_by_device: dict[str, float]
    unknown_rejection_rate: float | None
    auroc: float | None


@dataclass(frozen=True)
class Evaluation:
    """The metrics of one system on the test clips of a data set, from `evaluate` or `score`.

    Attributes
    ----------
    clips
        The number of scored clips.
    accuracy
        The fraction of clips whose predicted label is correct.
    macro_accuracy
        The mean of the classes' accuracies.
    log_loss
        The mean negative log probability of the true label, or None if the predictions have no probabilities.
    devices
        The clip count, accuracy and log loss of each device.
    classes
        The clip count, accuracy and log loss of each true label. For a multi-label model each is a `LabelScore`.
    confused_pairs
        The pairs of classes that were confused, the most frequent first.
    unseen_devices
        The devices that have test clips but no training clips.
    unknown_labels
        The clip count of each true label that the system cannot predict. These clips count as wrong.
    notes
        Sentences on the clips and predictions that were left out or counted as wrong.
    failures
        An error message for each unreadable clip. These clips are in no metric.
    outcomes
        The clips, labels and probabilities that the metrics are computed from.
    input_paths
        The model or predictions file and the data set, which `write_report` never replaces.
    is_on_training_clips
        Whether the scored clips are those that the model was trained on, so that the metrics are too high.
    open_set
        How much would be called unknown. None for `score`, and for a model without a detector.
    mean_average_precision
        For a multi-label model, the mean over the classes that have test clips. Otherwise None.
    """

    clips: int
    accuracy: float
    macro_accuracy: float
    log_loss: float | None
    devices: dict[str, Score]
    classes: dict[str, Score]
    confused_pairs: list[ConfusedPair]
    unseen_devices: list[str]
    unknown_labels: dict[str, int]
    notes: list[str]
    failures: list[str]
    outcomes: LabeledPredictions = field(compare=False)
    input_paths: tuple[Path, ...] = field(default=(), compare=False)
    is_on_training_clips: bool = field(default=False, compare=False)
    open_set: OpenSetMetrics | None = field(default=None, compare=False)
    mean_average_precision: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics as built-in types, with the keys that `--json` prints."""
        excluded_keys = ("outcomes", "input_paths", "is_on_training_clips")
        return msgspec.to_builtins({key: value for key, value in vars(self).items() if key not in excluded_keys})

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return a data frame with a row for each scored clip. Unreadable clips are only in `failures`.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns `file`, `start`, `end` (NaN for the end of the file), `device`, `group`, `label` (the true
            one), `predicted`, `is_correct`, `confidence`, and `p_CLASS` for each class. If the predictions have no
            probabilities, `confidence` is NaN and there are no `p_CLASS` columns. A clip of digital silence is
            predicted as `(silence)`, with the uniform probabilities that `log_loss` uses.

        Raises
        ------
        HearaboutsError
            If `backend` is unknown or not installed.
        """
        predictions, clips = self.outcomes, self.outcomes.clips
        columns: dict[str, Any] = {
            # Arrow strings cannot contain the surrogates of a file name that is not UTF-8.
            "file": [escape_surrogates(str(clip.file)) for clip in clips],
            "start": [float(clip.start) for clip in clips],
            "end": [float(clip.end) if clip.end < math.inf else math.nan for clip in clips],
            "device": [clip.device for clip in clips],
            "group": [clip.group or None for clip in clips],
            "label": predictions.true_labels,
            "predicted": predictions.predicted_labels,
            "is_correct": predictions.is_correct.astype(bool),
            "confidence": np.full(len(clips), math.nan) if predictions.confidence is None else predictions.confidence,
        }
        if predictions.probabilities is not None:
            names = (f"p_{label}" for label in predictions.classes)
            columns.update(zip(names, predictions.probabilities.T.copy(), strict=True))
        return build_data_frame(columns, backend)

    def __repr__(self) -> str:
        return escape_unprintable(
            f"<Evaluation of {self.outcomes.system_title} on {self.outcomes.dataset_title}: "
            f"accuracy {self.accuracy:.2%} on "
            f"{format_count(self.clips, 'clip')}{f', {len(self.failures):,} unreadable' if self.failures else ''}>"
        )

    def _repr_html_(self) -> str:
        paragraphs = [
            f"{self.outcomes.system_title} on {self.outcomes.dataset_title}",
            describe_evaluation(self),
            *describe_open_set(self),
            *self.notes,
        ]
        return format_notebook_html([*paragraphs, *describe_failures(self.failures)], build_evaluation_tables(self))


def describe_evaluation(evaluation: Evaluation) -> str:
    """Return the overall metrics as one line."""
    if evaluation.mean_average_precision is not None:
        return (
            f"Mean average precision {evaluation.mean_average_precision:.3f} on "
            f"{format_count(evaluation.clips, 'clip')}; all labels are right for {evaluation.accuracy:.2%}"
        )
    log_loss_text = "" if evaluation.log_loss is None else f", log loss {evaluation.log_loss:.3f}"
    return (
        f"Accuracy {evaluation.accuracy:.2%} on {format_count(evaluation.clips, 'clip')} "
        f"(mean over classes {evaluation.macro_accuracy:.2%}{log_loss_text})"
    )


def describe_open_set(evaluation: Evaluation) -> list[str]:
    """Return a sentence on `evaluation.open_set`, or none if that is None."""
    if not (metrics := evaluation.open_set):
        return []
    rates = {
        "the clips of the model's classes": metrics.known_rejection_rate,
        "the clips of none of them": metrics.unknown_rejection_rate,
    }
    parts = [f"{rate:.1%} of {description}" for description, rate in rates.items() if rate is not None]
    auroc_text = "" if metrics.auroc is None else f" (AUROC {metrics.auroc:.3f})"
    return [f"Without --closed-set, predict would call unknown {', and '.join(parts)}{auroc_text}."] if parts else []


def describe_failures(failures: Sequence[str]) -> list[str]:
    """Return a sentence with the count of `failures`, or none if it is 0."""
    return [f"Unreadable, and listed in `failures`: {format_count(len(failures), 'clip')}."] if failures else []


def build_evaluation_tables(evaluation: Evaluation) -> list[Table]:
    """Return the tables of devices, of classes and of the most confused pairs."""

    def build_score_table(heading: str, scores: dict[str, Score], unseen_names: Collection[str] = ()) -> Table:
        rows = [
            [f"{name} (unseen)" if name in unseen_names else name, f"{score.clips:,}", f"{score.accuracy:.2%}"]
            + ([] if score.log_loss is None else [f"{score.log_loss:.3f}"])
            for name, score in scores.items()
        ]
        return Table("", [heading, "clips", "accuracy"] + ["log loss"] * (evaluation.log_loss is not None), rows)

    pairs = evaluation.confused_pairs[:_MAX_CONFUSED_PAIR_COUNT]
    device_table = build_score_table("device", evaluation.devices, set(evaluation.unseen_devices))
    if evaluation.open_set:
        rates = map(evaluation.open_set.known_rejection_rates_by_device.get, evaluation.devices)
        cells = ["" if rate is None else f"{rate:.1%}" for rate in rates]
        rows = [[*row, cell] for row, cell in zip(device_table.rows, cells, strict=True)]
        device_table = Table("", [*device_table.header, "unknown"], rows)
    if evaluation.outcomes.is_multi_label:
        return [device_table, build_label_table(evaluation)]
    return [
        device_table,
        build_score_table("class", evaluation.classes),
        Table("", ["most confused", "clips"], [[" / ".join(pair.labels), f"{pair.count:,}"] for pair in pairs]),
    ]


def build_label_table(evaluation: Evaluation) -> Table:
    """Return the precision and recall of each class. It has no rows unless the model is multi-label."""
    rows = [
        [
            name,
            f"{score.clips:,}",
            *(f"{value:.3f}" for value in (score.precision, score.recall, score.f1, score.average_precision)),
        ]
        for name, score in evaluation.classes.items()
        if isinstance(score, LabelScore)
    ]
    return Table("", ["class", "clips", "precision", "recall", "F1", "average precision"], rows)


def compute_log_loss(true_label_probabilities: FloatArray) -> float:
    return float(-np.log(np.maximum(true_label_probabilities, _MIN_PROBABILITY)).mean())


def group_indices_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices at which each of `names` occurs, with the names in natural sort order."""
    indices_by_name = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_name[name].append(index)
    return {name: indices_by_name[name] for name in sorted(indices_by_name, key=make_natural_sort_key)}


def count_confused_pairs(true_labels: Sequence[str], predicted_labels: Sequence[str]) -> list[ConfusedPair]:
    """Return the confused pairs of classes, the most frequent first. `SILENCE` and `UNSURE` are not classes."""
    counts = Counter(
        (min(true_label, predicted_label), max(true_label, predicted_label))
        for true_label, predicted_label in zip(true_labels, predicted_labels, strict=True)
        if predicted_label not in (true_label, SILENCE, UNSURE)
    )
    return [ConfusedPair(pair, counts[pair]) for pair in sorted(counts, key=lambda pair: (-counts[pair], pair))]


def compute_metrics(
    predictions: LabeledPredictions,
    notes: Sequence[str] = (),
    failures: Sequence[str] = (),
    input_paths: Sequence[Path] = (),
    *,
    is_empty_label_silence: bool = True,
) -> Evaluation:
    """Return the metrics of `predictions`, with `notes` followed by notes on the clips that count as wrong.

    `is_empty_label_silence` is whether the system omits a label only for digital silence.
    """
    class_indices = {label: index for index, label in enumerate(predictions.classes)}
    likelihoods = None
    label_scores: dict[str, Score] = {}
    if predictions.is_multi_label:
        label_scores, likelihoods = _compute_label_scores(predictions)
    elif predictions.probabilities is not None:
        rows = zip(predictions.probabilities, predictions.true_labels, strict=True)
        likelihoods = np.array([row[class_indices[label]] if label in class_indices else 0.0 for row, label in rows])

    def compute_scores(names: Sequence[str]) -> dict[str, Score]:
        return {
            name: Score(
                len(indices),
                float(predictions.is_correct[indices].mean()),
                None if likelihoods is None else compute_log_loss(likelihoods[indices]),
            )
            for name, indices in group_indices_by_name(names).items()
        }

    classes = label_scores or compute_scores(predictions.true_labels)
    devices = compute_scores([clip.device for clip in predictions.clips])
    # A multi-label model can predict `NO_LABELS`, which is not one of its classes.
    known_labels = {*predictions.classes, NO_LABELS} if predictions.is_multi_label else set(predictions.classes)
    unknown_labels = {label: score.clips for label, score in classes.items() if label not in known_labels}
    average_precisions = [score.average_precision for score in classes.values() if isinstance(score, LabelScore)]
    notes = list(notes)
    if unknown_labels:
        clip_count = sum(
            not known_labels.issuperset(split_labels(label) if predictions.is_multi_label else [label])
            for label in predictions.true_labels
        )
        notes.append(
            f"Counted as wrong: {format_count(clip_count, 'clip')} with a label that the system "
            f"does not know ({format_truncated_list(unknown_labels)})."
        )
    if silent_count := predictions.predicted_labels.count(SILENCE):
        cause = "of digital silence or without signal" if is_empty_label_silence else "without a predicted label"
        notes.append(f"Counted as wrong: {format_count(silent_count, 'clip')} {cause}.")
    return Evaluation(
        clips=len(predictions.clips),
        accuracy=float(predictions.is_correct.mean()),
        macro_accuracy=float(np.mean([score.accuracy for score in classes.values()])),
        log_loss=None if likelihoods is None else compute_log_loss(likelihoods),
        devices=devices,
        classes=classes,
        confused_pairs=count_confused_pairs(predictions.true_labels, predictions.predicted_labels),
        unseen_devices=[device for device in devices if predictions.is_unseen(device)],
        unknown_labels=unknown_labels,
        notes=notes,
        failures=list(failures),
        outcomes=predictions,
        input_paths=tuple(path.absolute() for path in input_paths),
        open_set=_compute_open_set_metrics(predictions),
        mean_average_precision=float(np.mean(average_precisions)) if average_precisions else None,
    )


def _compute_label_scores(predictions: LabeledPredictions) -> tuple[dict[str, Score], FloatArray]:
    """Return the score of each true label, and the probability of each outcome, shaped (clips, classes)."""
    from sklearn.metrics import average_precision_score, precision_recall_fscore_support

    assert predictions.probabilities is not None
    label_sets = [set(split_labels(label)) for label in predictions.true_labels]
    targets = np.array([[name in labels for name in predictions.classes] for labels in label_sets])
    likelihoods = MULTI_LABEL.compute_likelihoods(predictions.probabilities, targets.astype(float))
    counts = Counter(name for labels in label_sets for name in labels)
    scores = {
        name: Score(counts[name], 0.0, compute_log_loss(np.zeros(1)))
        for name in sorted(counts, key=make_natural_sort_key)
    }
    for index in np.flatnonzero(targets.any(0)):
        is_true, probabilities = targets[:, index], predictions.probabilities[:, index]
        precision, recall, f1, _ = precision_recall_fscore_support(
            is_true, MULTI_LABEL.decide_targets(probabilities), average="binary", zero_division=0
        )
        scores[predictions.classes[index]] = LabelScore(
            int(is_true.sum()),
            float(recall),
            compute_log_loss(likelihoods[:, index]),
            precision=float(precision),
            recall=float(recall),
            f1=float(f1),
            average_precision=float(average_precision_score(is_true, probabilities)),
        )
    return scores, likelihoods


def _compute_open_set_metrics(predictions: LabeledPredictions) -> OpenSetMetrics | None:
    if not (detections := predictions.detections):
        return None
    scores, is_unknown = detections.in_distribution_scores, detections.is_unknown
    has_class = np.isin(predictions.true_labels, predictions.classes)
    if predictions.is_multi_label:
        has_class = np.array(
            [not set(split_labels(label)).isdisjoint(predictions.classes) for label in predictions.true_labels]
        )
    is_known, is_novel = has_class & ~np.isnan(scores), ~has_class & ~np.isnan(scores)
    rates_by_device = {
        device: float(is_unknown[indices][is_known[indices]].mean())
        for device, indices in group_indices_by_name([clip.device for clip in predictions.clips]).items()
        if is_known[indices].any()
    }
    known_rate, novel_rate = (float(is_unknown[mask].mean()) if mask.any() else None for mask in (is_known, is_novel))
    auroc = None
    if is_known.any() and is_novel.any():
        from sklearn.metrics import roc_auc_score

        auroc = float(roc_auc_score(is_known[is_known | is_novel], scores[is_known | is_novel]))
    return OpenSetMetrics(known_rate, rates_by_device, novel_rate, auroc)


def compute_coverage_curve(confidence: FloatArray, is_correct: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the fraction of clips that reach each distinct confidence, from the highest down, and their accuracy."""
    _, indices = np.unique(-confidence, return_inverse=True)
    counts = np.bincount(indices).cumsum()
    return counts / len(confidence), np.bincount(indices, is_correct).cumsum() / counts


def compute_calibration_bins(
    confidence: FloatArray, is_correct: FloatArray, bin_count: int = 10
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the mean confidence, accuracy and clip fraction of each non-empty bin, of `bin_count` equal ones."""
    _, bin_indices = np.unique(np.minimum((confidence * bin_count).astype(int), bin_count - 1), return_inverse=True)
    sizes = np.bincount(bin_indices)
    mean_confidence, accuracy = (np.bincount(bin_indices, values) / sizes for values in (confidence, is_correct))
    return mean_confidence, accuracy, sizes / len(is_correct)
