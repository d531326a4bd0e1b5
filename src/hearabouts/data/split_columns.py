"""Find and parse the columns of a manifest that give each row's split."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

from hearabouts.data.columns import is_missing_value, normalize_column_name, split_column_name
from hearabouts.data.partitions import SPLIT_PRECEDENCE, find_split_word, parse_split_name
from hearabouts.data.tables import Row
from hearabouts.errors import DataError
from hearabouts.text import make_name_key

SPLIT_WORDS = frozenset(("split", "splits", "subset", "set", "partition", "usage", "phase"))
_MAX_SPLIT_SPELLING_COUNT = 50
_BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False),
}


def find_split_columns(table: Sequence[Row]) -> tuple[list[int], Callable[[Row], str]]:
    """Return the indices of the columns that give the split, by their names or values, and a parser of rows."""
    schema = table[0].schema
    if "split" in schema.standard_indices:
        return [schema.standard_indices["split"]], _create_cell_parser(schema.standard_indices["split"])
    columns = {
        index: values
        for index in range(len(schema.header))
        if index not in schema.standard_indices.values()
        and len(values := {row.values[index] for row in table}) <= _MAX_SPLIT_SPELLING_COUNT
    }
    for index, values in columns.items():
        if SPLIT_WORDS.intersection(split_column_name(schema.header[index])) and any(map(find_split_word, values)):
            return [index], _create_cell_parser(index)
    for index, values in columns.items():  # `train` alone is ambiguous: it is also a vehicle
        split_names = {"" if is_missing_value(value) else parse_split_name(value) for value in values}
        if len(split_names - {None, ""}) > 1 or split_names in ({"", "test"}, {"", "validation"}):
            return [index], _create_cell_parser(index)

    flags, has_unambiguous_flag = {}, False
    for index, values in columns.items():
        name = normalize_column_name(schema.header[index])
        split_name = parse_split_name(bare_name := re.sub(r"^(?:is|in|(?:used?)?for)", "", name))
        if split_name and (bare_name != name or all(make_name_key(value) in _BOOLEANS for value in values)):
            flags[index] = split_name
            # A column `valid` or `dev` may describe the recording's quality or device.
            has_unambiguous_flag |= bare_name != name or split_name in ("train", "test") or "validation" in name
    return (list(flags), partial(_parse_flags, flags)) if has_unambiguous_flag else ([], lambda _: "")


def _create_cell_parser(index: int) -> Callable[[Row], str]:
    @cache
    def parse_cell(text: str) -> str | None:
        return "" if is_missing_value(text) else find_split_word(text)

    def parse_row(row: Row) -> str:
        if (split_name := parse_cell(row.values[index])) is None:
            raise DataError(
                f"{row.source_location}: {row.header[index]} is '{row.values[index]}'; "
                "write train, validation or test, or remove the row or the column"
            )
        return split_name

    return parse_row


def _parse_flags(flags: Mapping[int, str], row: Row) -> str:
    """Return the split of `row`. `flags` maps the index of each boolean column, such as `is_test`, to its split."""
    split_names = []
    for index, split_name in flags.items():
        if (is_set := _BOOLEANS.get(make_name_key(row.values[index]))) is None:
            raise DataError(f"{row.source_location}: {row.header[index]} is '{row.values[index]}'; write 1 or 0")
        split_names += [split_name] * is_set
    split_names = split_names or [name for name in ("train", "test") if name not in flags.values()][:1]
    if not split_names:
        columns = ", ".join(row.header[index] for index in flags)
        raise DataError(f"{row.source_location}: none of {columns} is true; set one, or remove the row")
    return max(split_names, key=SPLIT_PRECEDENCE.index)
