"""Score any system's predictions on the test split of a data set."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Executor

import numpy as np

from hearabouts.data.columns import normalize_column_name
from hearabouts.data.data_frames import DataFrameLike, is_data_frame
from hearabouts.data.dataset import is_multi_label
from hearabouts.data.layouts import DatasetSource
from hearabouts.data.tables import Row
from hearabouts.errors import DataError
from hearabouts.evaluation.label_column import validate_label_column
from hearabouts.evaluation.labeled_predictions import LabeledPredictions, load_test_dataset, select_labeled_test_clips
from hearabouts.evaluation.metrics import Evaluation, compute_metrics
from hearabouts.evaluation.row_matching import match_rows
from hearabouts.evaluation.submission import Submission, make_label_key, read_submission
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.prediction import NO_SIGNAL, SILENCE, UNKNOWN, UNSURE
from hearabouts.inference.problem_types import select_class_indices
from hearabouts.text import format_count, format_truncated_list, map_to_most_common_spellings
from hearabouts.types import FloatArray, PathLike

_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d*)?")
_SUM_TOLERANCE = 0.05  # Ten probabilities, each rounded to two decimal places


def score(
    predictions: PathLike | DataFrameLike,
    data: DatasetSource,
    *,
    fold: int | str | None = None,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Evaluation:
    """Compute the metrics of `evaluate` from any system's predictions.

    Audio is not required. It is read only to verify time ranges, and to check clips that have no prediction.

    Parameters
    ----------
    predictions
        A CSV, DCASE or JSON lines file, or a pandas, polars or pyarrow data frame. Each row has a file, its
        predicted label and, optionally, `start`, `end` and a probability for each class.
    data
        The true labels: a data set in any form that `load_dataset` accepts.
    fold
        The fold whose test split is scored. By default the data set's own test split, or else all clips.
    executor
        Runs the parallel work. By default the call creates threads or processes of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Evaluation
        The metrics. A clip that has no prediction and whose audio is unreadable is listed in `failures`.

    Raises
    ------
    DataError
        If `data` is invalid, if `predictions` is malformed or ambiguous, or if any other test clip has no prediction.
    UsageError
        If `predictions` is neither a path nor a data frame.
    """
    dataset = load_test_dataset(data)
    test_clips, notes = select_labeled_test_clips(dataset, fold)
    if is_multi_label(test_clips):
        raise DataError(f"{dataset.source}: has clips with several labels or none; use `evaluate` with the model")
    dataset_labels = dict.fromkeys(clip.label for clip in dataset.clips)
    data_labels = {make_label_key(label): label for label in dataset_labels if label}
    submission = read_submission(predictions, data_labels)
    path = submission.path
    with Job(executor, progress, cancellation) as job:
        matches = match_rows(submission, dataset, test_clips, job)
    if matches.unused_row_count:
        notes.append(f"Left out: {format_count(matches.unused_row_count, 'prediction')} outside the test split.")
    if matches.unverified_end_count:
        row_count = format_count(matches.unverified_end_count, "row")
        notes.append(f"Assumed to reach the end of the file, for lack of readable audio: {row_count} with an 'end'.")
    if not submission.has_own_format and not any(row["label"] for row in matches.rows):
        raise DataError(f"{path}: column '{submission.label_column}' is empty; fill in the predicted class names")

    # The data set's spelling takes precedence over the submission's.
    spellings = map_to_most_common_spellings(row["label"] for row in matches.rows)
    labels = {make_label_key(name): name for name in (*spellings.values(), *submission.probability_indices)}
    labels |= data_labels | dict.fromkeys(("", SILENCE, NO_SIGNAL), SILENCE) | dict.fromkeys((UNSURE, UNKNOWN), UNSURE)
    labels_by_cell = {cell: labels[make_label_key(cell)] for cell in spellings}
    predicted_labels = [labels_by_cell[row["label"]] for row in matches.rows]
    _validate_labels(submission, set(predicted_labels) - {SILENCE, UNSURE}, set(data_labels.values()))

    probabilities, unsure_count = None, predicted_labels.count(UNSURE)
    if submission.probability_indices:
        classes = tuple(labels[make_label_key(name)] for name in submission.probability_indices)
        probabilities = _read_probabilities(submission, matches.rows, predicted_labels, classes)
        notes += _normalize_probabilities(probabilities, matches.rows, predicted_labels)
        predicted_labels = _resolve_unsure_labels(predicted_labels, probabilities, classes)
    else:
        classes = tuple(label for label in labels.values() if label not in (SILENCE, UNSURE))
        notes += _describe_unknown_labels(predicted_labels, data_labels.values())
    notes += _describe_unsure_labels(unsure_count, predicted_labels.count(UNSURE))

    training_clips = dataset.split(fold).train if dataset.own_split or fold is not None else ()
    trained_devices = tuple({clip.device for clip in training_clips})
    labeled_predictions = LabeledPredictions(
        path.name, dataset.format_title(fold), classes, matches.clips, predicted_labels, probabilities, trained_devices
    )
    is_manifest = predictions is data or path.resolve() == dataset.source.resolve()
    manifest_columns = submission.rows[0].header if is_manifest else dataset.metadata_columns
    validate_label_column(submission, matches.rows, labeled_predictions, manifest_columns)
    return compute_metrics(
        labeled_predictions,
        notes,
        matches.failures,
        [dataset.source] if is_data_frame(predictions) else [path, dataset.source],
        is_empty_label_silence=submission.has_own_format,
    )


def _validate_labels(submission: Submission, predicted_labels: set[str], data_labels: set[str]) -> None:
    """Raise `DataError` if `predicted_labels` are in another vocabulary than `data_labels`, such as indices."""
    unknown_labels = sorted(predicted_labels - data_labels)
    location = f"{submission.path}: column '{submission.label_column}'"
    has_probabilities = bool(submission.probability_indices)
    if unknown_labels and predicted_labels.isdisjoint(data_labels):
        is_numeric = any(all(map(_NUMBER_PATTERN.fullmatch, labels)) for labels in (unknown_labels, data_labels))
        if is_numeric or (len(unknown_labels) > 1 and not has_probabilities):
            raise DataError(
                f"{location} holds {format_truncated_list(unknown_labels)}, but the classes are "
                f"{format_truncated_list(sorted(data_labels))}; "
                "write the predictions as those class names"
            )
    unpredicted_labels = {_simplify_label(label): label for label in data_labels - predicted_labels}
    for label in () if has_probabilities else unknown_labels:
        if similar_label := unpredicted_labels.get(_simplify_label(label)):
            raise DataError(f"{location} holds '{label}', but the class is spelt '{similar_label}'; use one spelling")


def _simplify_label(label: str) -> str | float:
    """Return a key that equates `Street Traffic` to `street_traffic`, and `7.0` to `007`."""
    return float(label) if _NUMBER_PATTERN.fullmatch(label) else normalize_column_name(label) or label


def _read_probabilities(
    submission: Submission, rows: Sequence[Row], predicted_labels: Sequence[str], classes: Sequence[str]
) -> FloatArray:
    if missing_labels := sorted(set(predicted_labels) - {*classes, SILENCE, UNSURE}):
        raise DataError(
            f"{submission.path}: has no probability column for '{missing_labels[0]}'; add one, or remove them all"
        )
    probabilities = np.full((len(rows), len(classes)), 1 / len(classes))
    indices = submission.probability_indices.values()
    for row_index, (row, label) in enumerate(zip(rows, predicted_labels, strict=True)):
        if not row["label"] and any(row.values[index] for index in indices):
            raise DataError(f"{row.source_location}: has probabilities but no '{submission.label_column}'; fill it in")
        if label != SILENCE:
            probabilities[row_index] = [row.parse_number(row.values[index], row.header[index]) for index in indices]
    return probabilities


def _normalize_probabilities(
    probabilities: FloatArray, rows: Sequence[Row], predicted_labels: Sequence[str]
) -> list[str]:
    """Scale each row of `probabilities` in place to a sum <= 1, and return notes. Raise `DataError` for logits."""
    sums, has_scores = probabilities.sum(axis=1), np.array(predicted_labels) != SILENCE
    is_percentage = (abs(sums[has_scores] / 100 - 1) <= _SUM_TOLERANCE).all()
    if not is_percentage and (max_score := probabilities.max()) > 1 + _SUM_TOLERANCE:
        row_index = int(probabilities.max(axis=1).argmax())
        raise DataError(
            f"{rows[row_index].source_location}: has the class score {max_score:g}, which is not a "
            "probability; apply softmax to logits, or remove the class columns"
        )
    # Never scaled up: the remainder may belong to classes that this data set does not have.
    probabilities /= np.maximum(sums, 1)[:, None]
    scaled_count = 0 if is_percentage else int((sums > 1 + _SUM_TOLERANCE).sum())
    note = (
        f"Scaled down for the log loss: {format_count(scaled_count, 'row')} of probabilities that sum to more than 1."
    )
    return [note] if scaled_count else []


def _resolve_unsure_labels(
    predicted_labels: Sequence[str], probabilities: FloatArray, classes: Sequence[str]
) -> list[str]:
    """Replace `UNSURE` with the most probable class, unless a class without a column could be more probable."""
    class_indices = select_class_indices(probabilities).tolist()
    is_resolvable = probabilities.max(axis=1) > 1 - probabilities.sum(axis=1)
    return [
        classes[class_indices[index]] if label == UNSURE and is_resolvable[index] else label
        for index, label in enumerate(predicted_labels)
    ]


def _describe_unsure_labels(unsure_count: int, unresolved_count: int) -> list[str]:
    counts = {
        "Scored by their likeliest class, as in `evaluate`: {}.": unsure_count - unresolved_count,
        "Counted as wrong, for lack of probabilities: {}.": unresolved_count,
    }
    return [text.format(format_count(count, f"{UNSURE} or {UNKNOWN} row")) for text, count in counts.items() if count]


def _describe_unknown_labels(predicted_labels: Sequence[str], data_labels: Collection[str]) -> list[str]:
    known_labels = {*data_labels, SILENCE, UNSURE}
    counts = Counter(label for label in predicted_labels if label not in known_labels)
    note = (
        f"Counted as wrong: {format_count(counts.total(), 'prediction')} of a class that the data does not have "
        f"({format_truncated_list(counts)})."
    )
    return [note] if counts else []
