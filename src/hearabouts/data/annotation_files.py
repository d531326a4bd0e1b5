"""Read Raven's selection tables and Audacity's label files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hearabouts.data.columns import normalize_column_name
from hearabouts.data.listing import parse_label
from hearabouts.data.tables import Row, read_rows_below_header, read_text
from hearabouts.errors import DataError
from hearabouts.text import unescape_csv_cell
from hearabouts.types import Seconds

_RAVEN_BEGIN, _RAVEN_END, _RAVEN_OFFSET = "begintimes", "endtimes", "fileoffsets"
_RAVEN_FILE_COLUMNS = ("beginpath", "beginfile")
_RAVEN_LABEL_COLUMNS = (
    *("annotation", "annotations", "label", "labels", "class", "commonname", "species", "speciescode", "category"),
    *("scene", "sound", "soundtype", "calltype", "tag", "tags"),
)
_RAVEN_OTHER_COLUMNS = re.compile(r"selection|view|channel|(begin|end)(path|file|date|clock).*|notes?|comments?")
_NUMBER = re.compile(r"[-+]?[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_NUMBER_PREFIX = re.compile(r"[-+]?\.?\d")
_AUDACITY_LINE, _AUDACITY_COMMA_LINE = (
    re.compile(rf'"?(?P<start>{time})"?\s*{separator}\s*"?(?P<end>{time})"?(?:\s*{separator}(?P<label>.*))?')
    for time, separator in ((r"\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?", r"[\s;]"), (r"\d+\.?\d*", ","))
)
_MEASUREMENTS = re.compile(r"|[-+]?\d+[.,\s;][-+\d.,\s;eE]*")  # what follows two columns of a table of numbers
_AUDACITY_IGNORED_LINE = re.compile(r'"?\\.*|[\s,;"]*')  # the frequency range of the label above, or a blank row


@dataclass(frozen=True)
class Annotation:
    start: Seconds
    end: Seconds
    label: str
    """Empty for a selection without a label, or with a placeholder such as `(unsure)`."""
    row: str
    """The file and its row, for messages."""
    recording_name: str = ""
    """The path that a table over several recordings gives, with forward slashes."""


def read_annotations(path: Path) -> list[Annotation] | None:
    """Return the annotations in the text file `path`, or None if it has neither format. Raise if a row is malformed."""
    text = read_text(path)
    if re.search(r"begin\W*time", text[:10_000], re.IGNORECASE):
        return _read_raven_table(path)
    return _parse_audacity_labels(text, path)


def _parse_audacity_labels(text: str, path: Path) -> list[Annotation] | None:
    annotations, texts, invalid_rows = [], [], []
    for line_number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        row = f"{path} row {line_number}"
        if match := _AUDACITY_LINE.fullmatch(line) or _AUDACITY_COMMA_LINE.fullmatch(line):
            start, end = (float(match[name].replace(",", ".")) for name in ("start", "end"))
            label = (match["label"] or "").strip("\t ,;").strip('"').strip()
            texts.append(label)
            annotations.append(Annotation(start, end, parse_label(unescape_csv_cell(label)), row))
        elif not _AUDACITY_IGNORED_LINE.fullmatch(line) and (
            annotations or _NUMBER_PREFIX.match(line) or line_number > 3
        ):
            invalid_rows.append(row)  # A few lines of text before the first label are a title.
    if all(map(_MEASUREMENTS.fullmatch, texts)) or len(invalid_rows) > len(annotations):
        return None if text.strip() else []
    if invalid_rows:
        raise DataError(
            f"{invalid_rows[0]}: is not an Audacity label; write its start, its end and its text, with tabs"
        )
    return annotations


def _count_raven_columns(cells: Sequence[str]) -> int:
    return 2 * ({_RAVEN_BEGIN, _RAVEN_END} <= set(map(normalize_column_name, cells)))


def _read_raven_table(path: Path) -> list[Annotation] | None:
    if not (rows := read_rows_below_header(path, _count_raven_columns)):
        return None if rows is None else []
    indices = {normalize_column_name(name): index for index, name in enumerate(rows[0].header)}
    label_index = _find_label_column(rows, indices)
    file_index = next((indices[name] for name in _RAVEN_FILE_COLUMNS if name in indices), None)
    has_several_files = file_index is not None and len({row.values[file_index] for row in rows}) > 1
    if has_several_files and _RAVEN_OFFSET not in indices:
        raise DataError(
            f"{path}: covers several recordings, but has no times within them; "
            "in Raven, add the measurement File Offset and save the table again"
        )

    def parse_row(row: Row) -> Annotation:
        begin, end, offset = (
            row.parse_number(row.values[indices[name]], row.header[indices[name]])
            for name in (_RAVEN_BEGIN, _RAVEN_END, _RAVEN_OFFSET if _RAVEN_OFFSET in indices else _RAVEN_BEGIN)
        )
        name = "" if file_index is None else row.values[file_index].replace("\\", "/")
        label = parse_label(row.values[label_index])
        return Annotation(offset, round(offset + end - begin, 9), label, row.source_location, name)

    return list(map(parse_row, rows))


def _find_label_column(rows: Sequence[Row], indices: dict[str, int]) -> int:
    """Return the first column with a usual name and any text, or else the only other column with text."""
    for name in _RAVEN_LABEL_COLUMNS:
        if name in indices and any(row.values[indices[name]] for row in rows):
            return indices[name]
    candidates = [
        index
        for name, index in indices.items()
        if not _RAVEN_OTHER_COLUMNS.fullmatch(name) and not all(_NUMBER.fullmatch(row.values[index]) for row in rows)
    ]
    if len(candidates) == 1:
        return candidates[0]
    names = " or ".join(f"'{rows[0].header[index]}'" for index in candidates)
    cause = f"it is unclear whether {names} is the label" if candidates else "has no labels"
    raise DataError(f"{rows[0].schema.path}: {cause}; put them in a column named Annotation")
