"""Reject a table whose column `label` may hold the true labels instead of the predictions."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from hearabouts.data.columns import COLUMN_SPELLINGS, normalize_column_name, split_column_name
from hearabouts.data.partitions import parse_split_name
from hearabouts.data.tables import Row
from hearabouts.errors import DataError
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.submission import Submission, make_label_key

_MAX_MISMATCH_FRACTION = 0.1  # A copy of the true labels may have typos, or predate corrections.
_IGNORED_COLUMNS = {
    *(name for column, names in COLUMN_SPELLINGS.items() if column != "label" for name in names),
    *("confidence", "clockstart", "clockend", "labels", "status", "indistributionscore", "qualityflags", "channel"),
}
_TRUTH_WORDS = {"true", "truth", "actual", "expected", "reference"}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?%?", re.IGNORECASE)


def validate_label_column(
    submission: Submission, rows: Sequence[Row], predictions: LabeledPredictions, manifest_columns: Collection[str]
) -> None:
    """Raise `DataError` if the label column is not named as predictions, and other columns could hold them."""
    if submission.is_label_explicit:
        return
    is_correct = predictions.is_correct.astype(bool)
    mismatch_count = len(rows) - is_correct.sum()
    resembles_truth = is_correct.mean() > 0.5 and mismatch_count <= max(1, _MAX_MISMATCH_FRACTION * len(rows))
    cause = f"{submission.path}: column '{submission.label_column}' may hold the true labels"
    if (probabilities := predictions.probabilities) is None:
        if name := next(_iter_candidate_columns(rows, predictions, manifest_columns, resembles_truth), None):
            raise DataError(
                f"{cause}, and column '{name}' the predictions; put the predicted class names in a column 'predicted'"
            )
    elif resembles_truth:
        class_indices = {label: index for index, label in enumerate(predictions.classes)}
        for index in np.flatnonzero(is_correct).tolist():
            if probabilities[index, class_indices[predictions.true_labels[index]]] < probabilities[index].max():
                raise DataError(
                    f"{cause}, since row {rows[index].row_number} contradicts the probabilities; "
                    "put the predicted class names in a column 'predicted'"
                )


def _iter_candidate_columns(
    rows: Sequence[Row], predictions: LabeledPredictions, manifest_columns: Collection[str], resembles_truth: bool
) -> Iterator[str]:
    """Yield the unused columns that could hold predictions: as class names, or else as text, indices or scores."""
    class_keys = set(map(make_label_key, predictions.classes))
    numeric_columns: list[str] = []
    for name, index in rows[0].schema.other_indices.items():
        words = split_column_name(name)
        if normalize_column_name(name) in _IGNORED_COLUMNS or _TRUTH_WORDS.intersection(words):
            continue
        cell_label_pairs = {
            (row.values[index], label) for row, label in zip(rows, predictions.true_labels, strict=True)
        }
        cells = {cell for cell, label in cell_label_pairs if cell and make_label_key(cell) != make_label_key(label)}
        if not cells or (all(map(parse_split_name, cells)) and class_keys.isdisjoint(map(make_label_key, cells))):
            continue  # Empty, a copy of the true labels, or the splits
        is_numeric = all(map(_NUMBER_PATTERN.fullmatch, cells))
        has_class_names = not is_numeric and not class_keys.isdisjoint(map(make_label_key, cells))
        could_identify_classes = not is_numeric or _could_identify_classes(cells, len(class_keys))
        if has_class_names or (could_identify_classes and any(word.startswith("pred") for word in words)):
            yield name
        elif resembles_truth and name not in manifest_columns:
            if could_identify_classes or numeric_columns:
                yield name
            numeric_columns.append(name)


def _could_identify_classes(cells: Collection[str], class_count: int) -> bool:
    """Return whether one column of numbers could hold class indices, or the probability of one of two classes."""
    values = np.array([float(cell.replace(",", ".").rstrip("%")) for cell in cells])
    is_index = len(values) <= class_count and (values % 1 == 0).all()
    return bool(is_index or (class_count == 2 and values.max() <= 1))
