"""Convert the tables of ESC-50, UrbanSound8K and FSD50K, whose file names are not relative to the table."""

import os
from copy import replace
from dataclasses import dataclass
from pathlib import Path

from hearabouts.data.tables import Row

PUBLISHED_TABLE_PATHS = (
    "meta/esc50.csv",
    "esc50.csv",
    "metadata/UrbanSound8K.csv",
    "UrbanSound8K.csv",
    "FSD50K.ground_truth/dev.csv",
    "FSD50K.ground_truth/eval.csv",
)
"""Relative to a data set's root directory."""


@dataclass(frozen=True)
class _TableFormat:
    columns: frozenset[str]
    """The header names that identify it."""
    audio_directory: str
    file_template: str = "{file}"
    group_column: str = ""
    times_refer_to_source: bool = False
    split_name: str = ""


_FORMATS = (  # the first match applies
    _TableFormat(frozenset(("filename", "category", "src_file")), "audio", group_column="src_file"),
    _TableFormat(
        frozenset(("slice_file_name", "fsID", "fold")),
        "audio",
        file_template="fold{fold}/{file}",
        group_column="fsID",
        times_refer_to_source=True,
    ),
    _TableFormat(frozenset(("fname", "labels", "mids", "split")), "FSD50K.dev_audio", "{file}.wav"),
    _TableFormat(frozenset(("fname", "labels", "mids")), "FSD50K.eval_audio", "{file}.wav", split_name="test"),
)


def convert_published_table(rows: list[Row]) -> tuple[list[Row], Path, str]:
    """Return the rows as a plain manifest, the directory that their files are relative to, and their default split.

    Rows of any other table are returned unchanged.
    """
    schema = rows[0].schema
    table_directory = schema.path.parent
    table_format = next((candidate for candidate in _FORMATS if candidate.columns.issubset(schema.header)), None)
    if table_format is None:
        return rows, table_directory, ""

    indices = dict(schema.standard_indices)
    if table_format.group_column:
        indices.setdefault("group", schema.header.index(table_format.group_column))
    if table_format.times_refer_to_source:
        indices = {column: index for column, index in indices.items() if column not in schema.seconds_per_unit}
    schema = replace(schema, standard_indices=indices)

    # As published; with the table moved to the root directory; with the table moved to the audio directory;
    # with the audio directory unpacked into another of the same name.
    directories = (
        Path(os.path.normpath(table_directory / ".." / table_format.audio_directory)),
        table_directory / table_format.audio_directory,
        table_directory,
        table_directory / table_format.audio_directory / table_format.audio_directory,
    )
    locations = [
        (directory, template) for template in (table_format.file_template, "{file}") for directory in directories
    ]
    directory, template = next(
        (
            (directory, template)
            for row in rows[:100]
            for directory, template in locations
            if (directory / template.format_map(row)).is_file()
        ),
        locations[0],
    )

    def convert_row(row: Row) -> Row:
        values = list(row.values)
        values[indices["file"]] = row["file"] and template.format_map(row)
        return Row(schema, row.row_number, values)

    return list(map(convert_row, rows)), directory, table_format.split_name
