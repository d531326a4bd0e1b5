"""Read delimited text in the dialects and encodings that spreadsheets and text editors produce."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from hearabouts.audio.file_discovery import AUDIO_SUFFIXES
from hearabouts.audio.signatures import GIT_LFS_PREFIX
from hearabouts.data.columns import TIME_COLUMNS, count_standard_columns, find_standard_columns, get_seconds_per_unit
from hearabouts.errors import DataError
from hearabouts.storage.files import require_accessible
from hearabouts.text import unescape_csv_cell

MAX_TABLE_BYTES = 250_000_000
MAX_ROW_COUNT = 2_500_000
MAX_CELL_COUNT = 20_000_000
_DELIMITERS = "\t,;|"
_MAX_TITLE_ROW_COUNT = 50
_HEADER_SEARCH_CHARACTERS = 100_000
_MAX_LINE_CHARACTERS = 1_000_000
_DITTO_MARKS = frozenset('"\u201c\u201d\u3003')
# Each further candidate adds misdetections for short tables: a fifth of those in cp1252 were detected as cp1257.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp932", "gb18030", "cp949", "big5hkscs"),
)


class MissingHeaderError(DataError):
    """A table has no header with a `file` column."""


class UnreadableTextError(DataError):
    """A file is not text, or cannot be read as a whole."""


@dataclass(frozen=True, slots=True)
class Schema:
    """The header, column roles and dialect that all rows of one table share."""

    path: Path
    header: tuple[str, ...]
    standard_indices: dict[str, int]
    """The index of each standard column that the table has, by its standard name."""
    other_indices: dict[str, int]
    """The index of each other named column, by its name in the header."""
    seconds_per_unit: dict[str, float]
    """The scale of each time column, by its standard name."""
    decimal_comma: bool
    encoding: str = "utf-8"


@dataclass(frozen=True, slots=True)
class Row:
    schema: Schema
    row_number: int
    """As a spreadsheet, or the data frame, displays it."""
    values: Sequence[str]
    """One cell for each name in `header`."""

    @property
    def header(self) -> tuple[str, ...]:
        return self.schema.header

    @property
    def source_location(self) -> str:
        return f"{self.schema.path} row {self.row_number}"

    def __getitem__(self, column: str) -> str:
        index = self.schema.standard_indices.get(column)
        return "" if index is None else self.values[index]

    def parse_number(self, text: str, column: str) -> float:
        """Parse `text`, a cell of `column`. Raise `DataError` unless it is a finite, non-negative number."""
        text = unicodedata.normalize("NFKC", text)  # full-width digits and points
        if "," in text and not self.schema.decimal_comma and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise DataError(f"{self.source_location}: {column} '{text}' is ambiguous; write it without a comma")
        # A separator before three digits and the decimal mark can only group thousands.
        number_text = (
            re.sub(r"[.,](?=\d{3}[.,])|\s", "", text) if "," in text and "." in text else "".join(text.split())
        )
        try:
            value = float(number_text.replace(",", ".").rstrip("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise DataError(f"{self.source_location}: {column} is '{text}'; write a non-negative number, such as 0.5")
        return value


def read_text(path: Path) -> str:
    """Return the content of `path`, decoded in its detected encoding."""
    return _open_text(path).read()


def read_table(
    path: Path, *, headerless: tuple[str, ...] = (), standard_columns: Collection[str] | None = None
) -> list[Row]:
    """Return the rows below the header.

    `headerless` names the columns of a format that may have no header. `standard_columns` restricts which standard
    columns are recognized; the first of two equal names is then used, and the second is an ordinary column.
    """
    stream = _open_text(path)
    delimiter, header_row_number, header = _find_header(stream) or _assume_header(path, stream, headerless)
    schema = build_schema(path, header, standard_columns, decimal_comma=delimiter == ";", encoding=stream.encoding)
    stream.seek(0)

    def iter_records() -> Iterator[tuple[int, list[str]]]:
        row_number = 0
        try:
            for row_number, cells in enumerate(_split_records(stream, delimiter, len(header)), 1):
                if row_number <= header_row_number and (
                    sum(map(bool, cells)) < 2 or _find_file_index(cells) != schema.standard_indices["file"]
                ):
                    continue  # a title; sorting a spreadsheet can also move data rows above the header
                if any(cells[len(header) :]):
                    raise DataError(
                        f"{path} row {row_number}: has more cells than the header; quote cells that hold {delimiter!r}"
                    )
                yield row_number, cells
        except csv.Error as error:
            raise DataError(f"{path} row {row_number + 1}: {error}; look for a quote that is not closed") from error

    rows = []
    for row in iter_rows(schema, iter_records()):
        if _contains_other_rows(row, delimiter):
            raise DataError(
                f"{path}: row {row.row_number} runs on into the next rows; look for a quote that is not closed"
            )
        rows.append(row)
    return rows


def read_rows_below_header(path: Path, count_columns: Callable[[Sequence[str]], int]) -> list[Row] | None:
    """Read a table that needs no `file` column. Its header is where `count_columns` is highest, or it is None."""
    stream = _open_text(path)
    if not (match := _find_header(stream, count_columns)):
        return None
    delimiter, header_row_number, header = match
    schema = build_schema(path, header, (), decimal_comma=delimiter in ";\t", encoding=stream.encoding)
    stream.seek(0)
    try:
        records = list(islice(enumerate(_split_records(stream, delimiter, len(header)), 1), header_row_number, None))
    except csv.Error as error:
        raise DataError(f"{path}: {error}; look for a quote that is not closed") from error
    return list(iter_rows(schema, records)) if any(any(cells) for _, cells in records) else []


@dataclass(frozen=True)
class EditableTable:
    schema: Schema
    delimiter: str
    records: Sequence[str]
    """The text of each row as the file has it, with its line ending. Title rows and blank rows are included."""
    rows: Sequence[Row]


def read_editable_table(path: Path, new_header: Sequence[str]) -> EditableTable:
    """Read a manifest that may have no rows. A missing or empty file is one with `new_header`."""
    stream = _open_text(path) if path.exists() and path.stat().st_size else io.StringIO(",".join(new_header))
    delimiter, header_row_number, header = _find_header(stream) or _assume_header(path, stream, ())
    schema = build_schema(path, header, decimal_comma=delimiter == ";", encoding=stream.encoding or "utf-8")
    stream.seek(0)
    lines: list[str] = []
    records, numbered_cells = [], []

    def record_line(line: str) -> str:
        lines.append(line)
        return line

    try:
        for row_number, cells in enumerate(_split_records(map(record_line, stream), delimiter, len(header)), 1):
            records.append("".join(lines))
            lines.clear()
            numbered_cells += [(row_number, cells)] * (row_number > header_row_number and any(cells))
    except csv.Error as error:
        raise DataError(f"{path}: {error}; look for a quote that is not closed") from error
    rows = list(iter_rows(schema, numbered_cells)) if numbered_cells else []
    if row := next((row for row in rows if _contains_other_rows(row, delimiter)), None):
        raise DataError(f"{path}: row {row.row_number} runs on into the next rows; look for a quote that is not closed")
    return EditableTable(schema, delimiter, records, rows)


def build_schema(
    path: Path,
    header: Sequence[str],
    standard_columns: Collection[str] | None = None,
    *,
    decimal_comma: bool = False,
    encoding: str = "utf-8",
) -> Schema:
    """Return the schema of a table with `header`. `standard_columns` is as in `read_table`."""
    indices = find_standard_columns(header, path, standard_columns)
    other_indices = {name: index for index, name in enumerate(header) if name and index not in indices.values()}
    seconds_per_unit = {
        column: get_seconds_per_unit(header[indices[column]]) for column in TIME_COLUMNS if column in indices
    }
    return Schema(path, tuple(header), indices, other_indices, seconds_per_unit, decimal_comma, encoding)


def iter_rows(schema: Schema, records: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    """Yield a row for each (row number, cells) in `records`, except blank rows, comments and repeated headers.

    Ditto marks are replaced by the value above. Raise `DataError` if there are no rows, or too many.
    """
    header, row_count = list(schema.header), 0
    max_row_count = min(MAX_ROW_COUNT, MAX_CELL_COUNT // len(header))
    previous_values: list[str] = []
    for row_number, cells in records:
        if not any(cells) or cells == header or (cells[0].startswith(("# ", "```")) and not any(cells[1:])):
            continue
        if row_count == max_row_count:
            raise DataError(
                f"{schema.path}: has more than {max_row_count:,} rows of {len(header):,} columns; split the table "
                f"(the limits are {MAX_ROW_COUNT:,} rows and {MAX_CELL_COUNT:,} cells)"
            )
        values = cells[: len(header)] + [""] * (len(header) - len(cells))
        if row_count and not _DITTO_MARKS.isdisjoint(values):
            values = [
                previous if value in _DITTO_MARKS else value
                for value, previous in zip(values, previous_values, strict=True)
            ]
        row = Row(schema, row_number, tuple(values))
        if not row_count and any(values[index] in _DITTO_MARKS for index in schema.standard_indices.values()):
            raise DataError(f"{row.source_location}: has a ditto mark, but there is no row above it; write the value")
        previous_values, row_count = values, row_count + 1
        yield row
    if not row_count:
        raise DataError(f"{schema.path}: has no rows; list one recording on each row")


def read_header(path: Path) -> list[str]:
    """Return the names in the header, or [] if the table has no header with a `file` column."""
    match = _find_header(_open_text(path))
    return match[2] if match else []


def has_header(path: Path) -> bool:
    return bool(read_header(path))


def _open_text(path: Path) -> TextIO:
    import chardet

    if not path.exists():
        require_accessible(path)
        raise UnreadableTextError(f"{path}: no such file; check the path")
    if not path.is_file():
        raise UnreadableTextError(f"{path}: is a directory, a FIFO or a device, not a regular file; pass a text file")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UnreadableTextError(f"{path}: is over {MAX_TABLE_BYTES // 10**6} MB; pass a smaller text file")
    content = path.read_bytes()
    if content.startswith(GIT_LFS_PREFIX):
        raise DataError(f"{path}: is a Git LFS pointer, not the file itself; run `git lfs pull`")
    detection = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False
    )
    if detection["encoding"] is None:
        is_spreadsheet = re.search("spreadsheet|excel|ole-storage", detection["mime_type"] or "")
        cause = "is a spreadsheet workbook, not text" if is_spreadsheet else f"is not text ({detection['mime_type']})"
        raise UnreadableTextError(f"{path}: {cause}; save it as CSV or plain text in UTF-8")
    stream = io.TextIOWrapper(io.BytesIO(content), detection["encoding"], errors="surrogateescape", newline="")
    try:  # `surrogateescape` cannot escape bytes below 128, which invalid UTF-16 and UTF-32 sequences contain
        while stream.read(_MAX_LINE_CHARACTERS):
            pass
    except UnicodeError as error:
        raise DataError(f"{path}: is truncated or damaged {stream.encoding} text; save it again in UTF-8") from error
    stream.seek(0)
    return stream


def _split_records(lines: Iterator[str], delimiter: str, column_count: int = 0) -> Iterator[list[str]]:
    """Yield the cells of each record. A lone `"` is a cell of its own if the line then fits `column_count`."""
    boundary = re.escape(delimiter)
    quoted_cell = re.compile(rf'(?<![^{boundary}]) *(?:(?P<lone>") *(?![^{boundary}\r\n])|"(?:[^"]|"")*+"?)')

    def parse_record(record_lines: Iterator[str]) -> list[str]:
        return next(csv.reader(record_lines, delimiter=delimiter, skipinitialspace=True), [])

    for raw_line in lines:
        line = raw_line.removeprefix("\ufeff")  # each of several concatenated tables may have a byte order mark
        if len(line) > _MAX_LINE_CHARACTERS:
            raise csv.Error(f"is longer than {_MAX_LINE_CHARACTERS:,} characters")
        escaped_line = (
            quoted_cell.sub(lambda match: '""""' if match["lone"] else match[0], line) if '"' in line else line
        )
        has_lone_quote = escaped_line != line and len(parse_record(iter([escaped_line]))) <= column_count
        cells = parse_record(chain([escaped_line if has_lone_quote else line], lines))
        yield [unescape_csv_cell(cell.strip()) for cell in cells]


def _find_file_index(cells: Sequence[str]) -> int | None:
    """Return the index of the first cell that names a recording."""
    return next((index for index, cell in enumerate(cells) if Path(cell).suffix.lower() in AUDIO_SUFFIXES), None)


def _contains_other_rows(row: Row, delimiter: str) -> bool:
    """Return whether an unclosed quote extended a cell of `row` over later rows. A multi-line note does not count."""
    for index, cell in enumerate(row.values):
        if ("\n" in cell or "\r" in cell) and delimiter in cell:
            suffix = Path(row["file"]).suffix
            if (
                index in row.schema.standard_indices.values()
                or re.search(rf"\w\.[A-Za-z]\w{{1,3}}\"? *{re.escape(delimiter)}", cell)  # a file name as a cell
                or (not suffix and cell.count(delimiter) >= len(row.values) - 1)
                or (suffix and re.search(rf"{re.escape(delimiter)}.*{re.escape(suffix)}\s*$", cell, re.MULTILINE))
            ):
                return True
    return False


def _find_header(
    stream: TextIO, count_columns: Callable[[Sequence[str]], int] = count_standard_columns
) -> tuple[str, int, list[str]] | None:
    """Return the delimiter, row number and cells that show the most standard columns, `file` among them."""
    text = stream.read(_HEADER_SEARCH_CHARACTERS) + stream.readline(_MAX_LINE_CHARACTERS)
    candidates = []
    for delimiter in _DELIMITERS:
        records = _split_records(io.StringIO(text, newline=""), delimiter)
        with suppress(csv.Error):  # with the wrong delimiter, a whole line is one oversized cell
            for row_number, cells in enumerate(islice(records, _MAX_TITLE_ROW_COUNT), 1):
                candidates.append((delimiter, row_number, cells))
    best_candidate = max(candidates, key=lambda candidate: count_columns(candidate[2]), default=None)
    return best_candidate if best_candidate and count_columns(best_candidate[2]) else None


def _assume_header(path: Path, stream: TextIO, columns: tuple[str, ...]) -> tuple[str, int, list[str]]:
    """Return the result of `_find_header` for a headerless table. Rows above the first audio file name are titles."""
    if not columns:
        raise MissingHeaderError(f"{path}: has no header with a 'file' column; begin with the row: file,label")
    stream.seek(0)
    lines = list(islice(stream, _MAX_TITLE_ROW_COUNT))
    for title_row_count, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            file_index = _find_file_index([cell.strip('"\r\n ') for cell in line.split(delimiter, len(columns))])
            if file_index is not None and (delimiter in line or not set(line) & set(_DELIMITERS)):
                header = [column for column in columns if column != "file"]
                header.insert(file_index, "file")
                return delimiter, title_row_count, header
    first_line = next((line for line in lines if line.strip()), "")
    return next((delimiter for delimiter in _DELIMITERS if delimiter in first_line), "\t"), 0, list(columns)
