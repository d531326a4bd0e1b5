"""Convert the rows of a manifest to clips."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from copy import replace
from functools import cache
from pathlib import Path

from hearabouts.data.columns import TIME_COLUMNS, is_missing_value, normalize_column_name, split_column_name
from hearabouts.data.corrected_predictions import find_working_directory, is_prediction_table, merge_corrected_labels
from hearabouts.data.dataset import NO_METADATA, Clip, Metadata
from hearabouts.data.listing import Entry, Listing, parse_label
from hearabouts.data.overlaps import resolve_manifest_overlaps
from hearabouts.data.partitions import combine_partitions, parse_fold_name, parse_split_name
from hearabouts.data.published import convert_published_table
from hearabouts.data.split_columns import SPLIT_WORDS, find_split_columns
from hearabouts.data.tables import Row
from hearabouts.errors import DataError
from hearabouts.text import LABEL_SEPARATOR, NO_LABELS, unescape_unprintable
from hearabouts.types import Seconds

_TOTAL_ROW = re.compile(r"(?:grand )?total:?|sum:?", re.IGNORECASE)
_QUOTED_ITEM = r"""'[^']*'|"[^"]*\""""
_QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED_ITEM})[\s,]*)*\]")  # as Python, NumPy and JSON write one
_FOLD_WORDS = frozenset(("fold", "folds", "cv"))
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?!\d)")
_TIME_VALUE = re.compile(r"\d[\d.,]*(?::\d\d(?:[.,]\d+)?)?")  # not H:MM:SS, which may be the time of day
# Names that may denote a segment's bounds but are not standard columns, matched against their words.
_TIME_SUFFIX = r"(?: ?(?:time|offset|pos|position|point|s|secs?|seconds|ms|us|mm ss))*"
_START_NAME = re.compile(rf"(?:(?:.* )?(?:start|begin|onset)|(?:t|x|time) ?min|in|from|t [01]|time){_TIME_SUFFIX}")
_END_NAME = re.compile(
    rf"(?:(?:.* )?end|(?:call |sound )?(?:stop|offset)|(?:t|x|time) ?max|out|to|t [12]){_TIME_SUFFIX}"
)
_SAMPLE_BOUND_NAME = re.compile(
    r"(?=.*(?:\b|sample|frame)(?:start|begin|onset|end|stop|offset|finish)(?:\b|sample|frame)).*(?:sample|frame|index|idx).*"
)


def parse_manifest(table: list[Row], listing: Listing, *, allow_unlabeled: bool = False) -> list[Entry]:
    """Return an entry for each valid row of `table`, which may be emptied. Report other rows and unused columns."""
    path = table[0].schema.path
    recognized_indices = set(table[0].schema.standard_indices.values())
    table, directory, default_split = convert_published_table(table)
    schema = table[0].schema
    indices = schema.standard_indices
    if any(_DATE.match(row["start"]) for row in table[:100]) and schema.header[indices["start"]].lower() != "start":
        for column in TIME_COLUMNS:  # they give the time of recording, and select no segment
            indices.pop(column, None)
        schema.seconds_per_unit.clear()
    split_indices, parse_split = find_split_columns(table)
    metadata_indices = {
        name if name and schema.header.index(name) == index else f"{name} (column {index + 1})".lstrip(): index
        for index, name in enumerate(schema.header)
        if index not in (*indices.values(), *split_indices) and (name or any(row.values[index] for row in table))
    }
    if listing.require_label_column and not allow_unlabeled and "label" not in indices and metadata_indices:
        column_names = ", ".join(metadata_indices)
        raise DataError(f"{path}: has no 'label' column, only {column_names}; rename one, or add an empty one")
    listing.metadata_columns += metadata_indices
    # UrbanSound8K's times are known to be metadata.
    unused_indices = {name: index for name, index in metadata_indices.items() if index not in recognized_indices}
    _report_unused_time_columns(table, unused_indices, listing)
    _report_unused_split_columns(table, unused_indices, listing)
    if "split" not in indices:
        listing.notes += [f"The column '{schema.header[index]}' of {path} gives the split." for index in split_indices]
    missing_groups = {group for group in {row["group"] for row in table} if group and is_missing_value(group)}
    if missing_groups:
        listing.notes.append(f"In {path}, the group '{min(missing_groups)}' means none; rename it if it is a group.")
    encoding_message = f"{path}: was decoded as {schema.encoding}; if a label is garbled, save it as UTF-8"
    if schema.encoding == "cp1250":  # chardet also reports this encoding for about a tenth of short tables in cp1252
        listing.add_warning(encoding_message)
    elif not schema.encoding.startswith(("ascii", "utf")):
        listing.notes.append(encoding_message)

    _report_ambiguous_times(table, listing)
    has_label_lists = "label" in indices and normalize_column_name(schema.header[indices["label"]]) == "labels"

    @cache
    def parse_fold_cell(text: str) -> tuple[str, str]:
        return (split_name, "") if (split_name := parse_split_name(text)) else ("", parse_fold_name(text))

    is_prediction = is_prediction_table(table)
    directory = find_working_directory(table, directory) if is_prediction else directory
    entries = []
    table.reverse()
    while table:  # releases each row once it is converted, which lowers the peak memory
        row = table.pop()
        label = row["label"]
        if not label and _TOTAL_ROW.fullmatch(row["file"]):
            continue
        label = _parse_label_list(label, has_label_lists)
        try:
            if is_prediction and "labels" in schema.other_indices:
                label = merge_corrected_labels(row)
            split_name, fold = combine_partitions(
                [(parse_split(row) or default_split, ""), parse_fold_cell(row["fold"])]
            )
            clip = build_clip(
                row, directory, label, Metadata(metadata_indices, row.values) if metadata_indices else None
            )
            entries.append(Entry(replace(clip, group="") if clip.group in missing_groups else clip, split_name, fold))
        except DataError as error:
            listing.add_error(str(error))
    return resolve_manifest_overlaps(entries, listing.has_complete_annotations)


def get_file_name(row: Row) -> str:
    """Return the `file` cell of `row` with forward slashes. Raise `DataError` if it is empty or invalid."""
    if not row["file"] or "\0" in row["file"]:
        raise DataError(f"{row.source_location}: names no file; fill in the 'file' cell or remove the row")
    return row["file"].replace("\\", "/")


def build_clip(row: Row, directory: Path, label: str | None = None, metadata: Metadata | None = None) -> Clip:
    """Return the clip of `row`, whose file is relative to `directory`. `label` overrides the row's label."""
    name = get_file_name(row)
    start, end = parse_time_range(row)
    label = parse_label(row["label"] if label is None else label)
    file = _resolve_file_path(directory, name)
    # Our own tables escape a file name that is not UTF-8. Otherwise a backslash is Windows' separator.
    if "\\" in row["file"] and (path := directory / unescape_unprintable(row["file"])).is_file():
        file = path
    return Clip(
        file, name, label, row["device"], row["group"], start, end, row.source_location, metadata or NO_METADATA
    )


def parse_time_range(row: Row) -> tuple[Seconds, Seconds]:
    """Return the row's start and end in seconds, from any of the time columns; (0, inf) is the whole file."""
    start = _parse_time(row, "start", 0.0)
    end = _parse_time(row, "end", math.inf)
    if row["duration"] and not row["end"]:
        end = round(start + _parse_time(row, "duration", 0.0), 9)  # so that 0.1 + 0.2 equals an `end` of 0.3 elsewhere
    if end <= start:
        raise DataError(f"{row.source_location}: end ({end:g} s) is not after start ({start:g} s); correct the times")
    return start, end


def _parse_label_list(text: str, is_list_column: bool) -> str:
    """Join the classes of a list such as `['owl', 'rain']` with `LABEL_SEPARATOR`. A list column needs no quotes."""
    if _QUOTED_LIST.fullmatch(text):
        return LABEL_SEPARATOR.join(item[1:-1] for item in re.findall(_QUOTED_ITEM, text)) or NO_LABELS
    if is_list_column:
        return LABEL_SEPARATOR.join(name.strip(" '\"") for name in re.split(r"[,;|]", text.strip("[]")))
    return text


def _report_unused_time_columns(table: Sequence[Row], unused_indices: Mapping[str, int], listing: Listing) -> None:
    """Report metadata columns that may bound a segment. Ignoring a pair would give a label the whole file."""
    schema = table[0].schema
    standard_names = {column: schema.header[index] for column, index in schema.standard_indices.items()}
    if "start" in standard_names and not {"end", "duration"}.isdisjoint(standard_names):
        return

    def find_columns(pattern: re.Pattern[str]) -> list[str]:
        return [
            name
            for name, index in unused_indices.items()
            if pattern.fullmatch(" ".join(split_column_name(name)))
            and any(_TIME_VALUE.fullmatch(row.values[index]) for row in table)
        ]

    prefix = f"{schema.path}: the column"
    for name in find_columns(_SAMPLE_BOUND_NAME):
        listing.add_error(f"{prefix} '{name}' counts samples or frames; convert it to seconds, as 'start' or 'end'")
    starts, ends = find_columns(_START_NAME), find_columns(_END_NAME)
    start = standard_names.get("start") or next(iter(starts), None)
    end = standard_names.get("end") or next((name for name in ends if name != start), None)
    if start and end:
        listing.add_error(
            f"{prefix}s '{start}' and '{end}' may bound a segment; if so, name them 'start' and 'end', in seconds, "
            "and otherwise rename or remove them"
        )
    else:
        for name in dict.fromkeys(starts + ends):
            listing.add_warning(
                f"{prefix} '{name}' is only metadata; if it selects a segment, name it 'start' or 'end'"
            )


def _report_unused_split_columns(table: Sequence[Row], unused_indices: Mapping[str, int], listing: Listing) -> None:
    """Report metadata columns that may have been meant as a split or a fold."""
    for name, index in unused_indices.items():
        words = split_column_name(name)
        is_flag = parse_split_name("".join(words).removeprefix("is"))
        if (is_flag or (SPLIT_WORDS | _FOLD_WORDS).intersection(words)) and any(row.values[index] for row in table):
            listing.add_warning(
                f"{table[0].schema.path}: the column '{name}' is only metadata; if it divides the data, name it "
                "'fold', or 'split' with the values train, validation and test"
            )


def _report_ambiguous_times(table: Sequence[Row], listing: Listing) -> None:
    """Report times such as `1.200` in a table with decimal commas, where the point may be a thousands separator."""
    columns = table[0].schema.seconds_per_unit
    if any(re.fullmatch(r"[\d.]+,\d+", row[column]) for column in columns for row in table if "," in row[column]):
        for row in table:
            for column in columns:
                if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", row[column]):
                    listing.add_error(
                        f"{row.source_location}: {column} '{row[column]}' is ambiguous; write it without a point"
                    )


def _resolve_file_path(directory: Path, name: str) -> Path:
    """Return the path of `name` in `directory`, in the Unicode normal form that exists. macOS stores names in NFD."""
    if not name.isascii():
        forms = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
        name = next((form for form in forms if (directory / form).exists()), name)
    return (directory / name).resolve() if ".." in name.split("/") else directory / name


def _parse_time(row: Row, column: str, default: Seconds) -> Seconds:
    text = row[column]
    if not text:
        return default
    if ":" in text:
        if re.fullmatch(r"\d{1,9}:\d\d:\d\d([.,]\d+)?|\d{1,9}:\d\d[.,]\d+", text):
            components = [float(component) for component in text.replace(",", ".").split(":")]
            return round(sum(component * 60**power for power, component in enumerate(reversed(components))), 9)
        if re.fullmatch(r"\d+:\d\d", text):
            raise DataError(
                f"{row.source_location}: {column} '{text}' may be minutes or hours; write seconds, or H:MM:SS"
            )
    return round(row.parse_number(text, column) * row.schema.seconds_per_unit[column], 9)
