"""Read a system's predictions, and identify the role of each column."""

import json
import os
import re
from collections.abc import Collection, Sequence
from copy import replace
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hearabouts.data.columns import (
    COLUMN_SPELLINGS,
    TIME_COLUMNS,
    find_standard_columns,
    get_seconds_per_unit,
    normalize_column_name,
)
from hearabouts.data.data_frames import DataFrameLike, is_data_frame, read_data_frame
from hearabouts.data.tables import Row, Schema, has_header, read_table, read_text
from hearabouts.errors import DataError, UsageError
from hearabouts.text import escape_unprintable, make_name_key, unescape_csv_cell
from hearabouts.types import PathLike

_LABEL_WORD_PATTERN = f"(?:{'|'.join(COLUMN_SPELLINGS['label'])})"
_PREDICTION_COLUMN_PATTERN = re.compile(
    f"(?:y|top1?|model|{_LABEL_WORD_PATTERN})?(?:pred(?:s|ict|icted|ictions?)?|estimated|hypothesis){_LABEL_WORD_PATTERN}?|yhat"
)
_PROBABILITY_PREFIXES = ("p_", "prob_", "proba_", "probability_")
_DCASE_HEADER = ["filename", "scenelabel"]
_OWN_HEADER = ("file", "start", "end", "label", "confidence")
_DATA_FRAME_PATH = Path("<predictions>")  # Differs from a data set's placeholder, so that errors tell the two apart.
_SAMPLE_ROW_COUNT = 100
_PROBABILITY_SUM_TOLERANCE = 0.02


@dataclass(frozen=True)
class Submission:
    path: Path
    """The file, or for a data frame a placeholder in the working directory."""
    rows: list[Row]
    """Their standard column `label` holds the prediction."""
    probability_indices: dict[str, int]
    """The column index of each class."""
    is_label_explicit: bool
    """Whether the name of the label column says that it holds predictions, as `y_pred` does and `label` does not."""

    @property
    def label_column(self) -> str:
        schema = self.rows[0].schema
        return schema.header[schema.standard_indices["label"]]

    @property
    def has_own_format(self) -> bool:
        """Whether the columns are those that `predict` writes, where an empty label means digital silence."""
        header = self.rows[0].header
        is_dcase = _has_dcase_header(header) and bool(self.probability_indices)
        return not self.is_label_explicit and (is_dcase or header[:5] == _OWN_HEADER)


def make_label_key(label: str) -> str:
    """Return a key that `label` shares with its spelling in a table, where control characters are escaped."""
    return escape_unprintable(make_name_key(label))


def read_submission(predictions: PathLike | DataFrameLike, class_keys: Collection[str]) -> Submission:
    """Read a data frame, delimited text or JSON lines. `class_keys` are the data set's, from `make_label_key`."""
    rows = _read_rows(predictions)
    path, header = rows[0].schema.path, rows[0].header
    # Class columns are identified first, because a class may be called `start`, `label` or `file`.
    class_names = _find_prefixed_columns(header, class_keys) or _find_distribution_columns(rows, class_keys)
    other_names = ["" if index in class_names else name for index, name in enumerate(header)]
    indices = find_standard_columns(other_names, path, ("file", "label", *TIME_COLUMNS))
    explicit_indices = [
        index
        for index, name in enumerate(other_names)
        if _PREDICTION_COLUMN_PATTERN.fullmatch(normalize_column_name(name))
    ]
    if len(explicit_indices) > 1:
        names = " and ".join(f"'{header[index]}'" for index in explicit_indices)
        raise DataError(f"{path}: has predictions in the columns {names}; keep one")
    used_indices = {*indices.values(), *explicit_indices}
    if explicit_indices:
        indices["label"] = explicit_indices[0]
    for column in ("file", "label"):
        if column not in indices:
            raise DataError(f"{path}: has no '{column}' column; give each row a file and its predicted label")
    if not class_names:  # Scores that do not sum to 1, such as those of only some classes.
        known_keys = {*class_keys, *map(make_label_key, {row.values[indices["label"]] for row in rows})} - {""}
        class_names = {
            index: name
            for index, name in enumerate(header)
            if index not in used_indices
            and make_label_key(name) in known_keys
            and any(_parse_number(row, index) is not None for row in rows)
        }
    used_indices.update(class_names)
    schema = replace(
        rows[0].schema,
        standard_indices=indices,
        other_indices={name: index for index, name in enumerate(header) if name and index not in used_indices},
        seconds_per_unit={
            name: get_seconds_per_unit(header[indices[name]]) for name in TIME_COLUMNS if name in indices
        },
    )
    for index, row in enumerate(rows):  # In place, so that only one copy of the rows is in memory.
        rows[index] = Row(schema, row.row_number, row.values)
    return Submission(path, rows, {name: index for index, name in class_names.items()}, bool(explicit_indices))


def _has_dcase_header(header: Sequence[str]) -> bool:
    return list(map(normalize_column_name, header[:2])) == _DCASE_HEADER


def _find_prefixed_columns(header: Sequence[str], class_keys: Collection[str]) -> dict[int, str]:
    """Return the class of each column such as `p_park`, unless the prefix is part of the classes' names."""
    for prefix in _PROBABILITY_PREFIXES:
        class_names = {
            index: unescape_csv_cell(name[len(prefix) :])
            for index, name in enumerate(header)
            if name[: len(prefix)].lower().replace(" ", "_") == prefix
        }
        match_gain = sum(
            (make_label_key(name) in class_keys) - (make_label_key(header[index]) in class_keys)
            for index, name in class_names.items()
        )
        is_own_format = len(class_names) > 1 and "confidence" in header and not _has_dcase_header(header)
        if match_gain > 0 or is_own_format:
            return class_names
    return {}


def _find_distribution_columns(rows: Sequence[Row], class_keys: Collection[str]) -> dict[int, str]:
    """Return the last columns if they sum to 1. They may include classes that the data set does not have."""
    header = rows[0].header
    while header and not header[-1]:  # A delimiter at the end of each line
        header = header[:-1]
    is_dcase = _has_dcase_header(header)
    sample_rows = list(islice((row for row in rows if row.values[len(header) - 1]), _SAMPLE_ROW_COUNT))
    if not sample_rows and not is_dcase:
        return {}
    sums, first_index = np.zeros(len(sample_rows)), len(header)
    for index in reversed(range(2, len(header))):
        values = np.array([_parse_number(row, index) for row in sample_rows], float)  # None becomes NaN.
        if not (sums + values <= 1 + _PROBABILITY_SUM_TOLERANCE).all():
            break
        sums += values
        if values.any() or not sample_rows or make_label_key(header[index]) in class_keys:
            first_index = index
    class_names = dict(enumerate(header[first_index:], first_index))
    has_class_names = is_dcase or any(make_label_key(name) in class_keys for name in class_names.values())
    is_distribution = len(class_names) > 1 and (sums >= 1 - _PROBABILITY_SUM_TOLERANCE).all()
    return class_names if has_class_names and is_distribution else {}


def _parse_number(row: Row, index: int) -> float | None:
    try:
        return row.parse_number(row.values[index], row.header[index])
    except DataError:
        return None


def _read_rows(predictions: PathLike | DataFrameLike) -> list[Row]:
    if is_data_frame(predictions):
        return read_data_frame(predictions, _DATA_FRAME_PATH, standard_columns=("file",))
    if not isinstance(predictions, str | os.PathLike):
        raise UsageError(
            f"predictions must be a path or a data frame, got {type(predictions).__name__}; "
            "pass a CSV file, or a data frame with the columns file and label"
        )
    return _read_json_lines(Path(predictions)) or _read_delimited_text(Path(predictions))


def _read_delimited_text(path: Path) -> list[Row]:
    try:
        return read_table(path, headerless=("file", "label"), standard_columns=("file",))
    except DataError as error:
        if has_header(path) or not read_text(path).strip():
            raise
        raise DataError(
            f"{path}: has neither a header with a 'file' column nor just the two columns file and label; "
            "add a header, or write the predictions with --format csv, dcase or jsonl"
        ) from error


def _read_json_lines(path: Path) -> list[Row]:
    """Return a row for each object, with `probabilities` as columns `p_CLASS`; none if the file is not JSON lines."""
    text = read_text(path)
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return []
    column_indices: dict[str, int] = {}
    records = []
    for row_number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            cells = _parse_json_line(line, f"{path} row {row_number}")
            for name in cells:
                column_indices.setdefault(name, len(column_indices))
            records.append((row_number, tuple(cells.get(name, "") for name in column_indices)))
    schema = Schema(path, tuple(column_indices), {}, column_indices, {}, decimal_comma=False, encoding="utf-8")
    return [
        Row(schema, row_number, values + ("",) * (len(column_indices) - len(values))) for row_number, values in records
    ]


def _parse_json_line(line: str, location: str) -> dict[str, str]:
    try:
        record: Any = json.loads(line)  # msgspec rejects the lone surrogates of names that are not UTF-8.
    except ValueError:
        record = None
    if not isinstance(record, dict):
        raise DataError(f"{location}: is not a JSON object; write one complete object on each line")
    if isinstance(probabilities := record.pop("probabilities", None), dict):
        record |= {f"p_{name}": value for name, value in probabilities.items()}
    return {name: "" if value is None else str(value) for name, value in record.items()}
