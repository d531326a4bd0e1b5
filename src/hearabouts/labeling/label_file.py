"""A manifest that gets one label at a time, while a person may also edit it."""

import csv
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from hearabouts.data.columns import SELECTION_COLUMNS
from hearabouts.data.dataset import Clip
from hearabouts.data.manifest import build_clip
from hearabouts.data.tables import EditableTable, Row, read_editable_table
from hearabouts.errors import DataError, HearaboutsError
from hearabouts.retrieval.outputs import format_manifest_path
from hearabouts.storage.cache import get_file_state
from hearabouts.storage.files import atomic_write, require_writable, shorten_file_name
from hearabouts.text import escape_csv_cell, escape_unprintable, unescape_csv_cell
from hearabouts.types import Seconds

type SegmentKey = tuple[str, Seconds, Seconds]


class LabelConflictError(HearaboutsError):
    """A segment has another label than its editor has seen."""


class _ConcurrentEditError(Exception):
    pass


def make_segment_key(file: str | Path, start: Seconds, end: Seconds) -> SegmentKey:
    """Return a key that does not depend on the spelling of `file`, or on a spreadsheet's rounding."""
    return os.path.abspath(file), round(start, 2), round(end, 2)  # noqa: PTH100 - it needs no system call


@dataclass(frozen=True)
class _Content:
    state: object
    table: EditableTable
    entries: dict[SegmentKey, tuple[Row, Clip]]


class LabelFile:
    """Each change reads the file again and replaces it atomically. All other rows keep their text."""

    def __init__(self, path: Path) -> None:
        require_writable(path)
        self.path = path
        self._lock_path = path.with_name(shorten_file_name(f".{path.name}", ".lock"))
        self._content: _Content | None = None

    def read_clips(self) -> dict[SegmentKey, Clip]:
        """Return the labeled rows, as the file has them now."""
        return {key: clip for key, (_, clip) in self._read_content().entries.items() if clip.label}

    def write_label(self, key: SegmentKey, label: str, expected_label: str | None) -> None:
        """Set the label of a segment, or remove it if `label` is empty. It is on disk when this returns.

        Raise `LabelConflictError` if the segment's label is neither `label` nor `expected_label`, unless that is None.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._lock_path):
            while True:
                with suppress(_ConcurrentEditError):
                    return self._replace_row(self._read_content(), key, label, expected_label)

    def _read_content(self) -> _Content:
        state, content = get_file_state(self.path), self._content
        if content and content.state == state:
            return content
        table = read_editable_table(self.path, SELECTION_COLUMNS)
        if missing_columns := [name for name in SELECTION_COLUMNS if name not in table.schema.standard_indices]:
            raise DataError(f"{self.path}: has no column '{missing_columns[0]}'; add it, or choose another labels file")
        entries = ((row, build_clip(row, self.path.parent)) for row in table.rows if row["file"])
        # Of two rows for one segment, the one with a label counts.
        sorted_entries = sorted(entries, key=lambda entry: bool(entry[1].label))
        self._content = _Content(
            state, table, {make_segment_key(*clip.segment): (row, clip) for row, clip in sorted_entries}
        )
        return self._content

    def _replace_row(self, content: _Content, key: SegmentKey, label: str, expected_label: str | None) -> None:
        table, (row, clip) = content.table, content.entries.get(key, (None, None))
        current_label = (clip and clip.label) or ""
        if expected_label is not None and current_label not in (label, expected_label):
            raise LabelConflictError(
                f"this segment is now {f"labelled '{current_label}'" if current_label else 'unlabelled'}, "
                "by another tab or an edit of the file; label it again to replace that"
            )
        indices, records = table.schema.standard_indices, list(table.records)
        cells = _restore_escapes(row, records[row.row_number - 1]) if row else self._format_new_row(table, key)
        cells[indices["label"]] = escape_csv_cell(label)
        has_notes = any(cell for index, cell in enumerate(cells) if index not in map(indices.get, SELECTION_COLUMNS))
        line_ending = "\r\n" if records[0].endswith("\r\n") else "\n"
        text = io.StringIO()
        if label or has_notes:
            csv.writer(text, delimiter=table.delimiter, lineterminator=line_ending).writerow(cells)
        records[-1] += line_ending * (not records[-1].endswith(("\n", "\r")))
        index = row.row_number - 1 if row else len(records)
        records[index : index + 1] = [text.getvalue()]

        def require_unchanged(temporary_path: Path) -> None:
            with suppress(OSError):
                temporary_path.chmod(self.path.stat().st_mode)
            if get_file_state(self.path) != content.state:
                raise _ConcurrentEditError

        # A legacy code page may lack the characters of a new label.
        encoding = "utf-16" if table.schema.encoding.startswith("utf-16") else "utf-8-sig"
        with atomic_write(self.path, encoding=encoding, before_rename=require_unchanged) as file:
            file.write("".join(records))

    def _format_new_row(self, table: EditableTable, key: SegmentKey) -> list[str]:
        schema, (file, start, end) = table.schema, key
        times: Mapping[str, float] = {"start": start, "end": end}
        cells = [""] * len(schema.header)
        cells[schema.standard_indices["file"]] = escape_csv_cell(format_manifest_path(file, self.path.parent))
        for name, seconds in times.items():
            number = f"{seconds / schema.seconds_per_unit[name]:.10g}"
            cells[schema.standard_indices[name]] = number.replace(".", ",") if schema.decimal_comma else number
        clip = build_clip(Row(schema, len(table.records) + 1, list(map(unescape_csv_cell, cells))), self.path.parent)
        if make_segment_key(*clip.segment) != key:
            raise DataError(f"{escape_unprintable(file)}: a manifest cannot hold this path; rename it, or skip it")
        return cells


def _restore_escapes(row: Row, record: str) -> list[str]:
    """Return the cells of `row` with the apostrophes that `record`, its text, has. A number such as -3 gains none."""
    return [
        f"'{cell}" if unescape_csv_cell(f"'{cell}") == cell and f"'{cell}".replace('"', '""') in record else cell
        for cell in row.values
    ]
