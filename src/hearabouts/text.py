"""Normalizing user-supplied names, and escaping and formatting text and tables for output."""

import base64
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

LABEL_SEPARATOR = ";"
NO_LABELS = "(none)"
"""The label of a clip to which no class applies. An unlabeled clip has None."""
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{4}|x[0-9a-f]{2}|[nrt])")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_INVISIBLE = re.compile("[\0\u200b\ufeff]")

_MAX_HTML_TEXT_LENGTH = 300  # characters


def split_labels(label: str | None) -> list[str]:
    """Return the classes in a clip's `label`, which joins several with `LABEL_SEPARATOR`."""
    return [] if not label or label == NO_LABELS else label.split(LABEL_SEPARATOR)


def join_labels(labels: Iterable[str]) -> str:
    """Return the inverse of `split_labels`, in a canonical order."""
    return LABEL_SEPARATOR.join(sorted(set(labels))) or NO_LABELS


def normalize_name(name: str) -> str:
    """Return `name` in NFC, without invisible characters and with its whitespace collapsed."""
    name = escape_surrogates(name)  # A directory name need not be valid Unicode.
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).split())


def make_name_key(name: str) -> str:
    """Return a key that ignores case, whitespace and full-width forms: `Park` and `park ` have the same key."""
    return unicodedata.normalize("NFKC", normalize_name(name)).casefold()


def map_to_most_common_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to the most frequent normalized spelling with the same `make_name_key`."""
    counts = Counter(names)
    normalized_counts: Counter[str] = Counter()
    for name, count in counts.items():
        normalized_counts[normalize_name(name)] += count
    # Sorting makes the result independent of row order. In a tie, lower case sorts last and is selected.
    sorted_names = sorted(normalized_counts, key=lambda name: (normalized_counts[name], name))
    spellings_by_key = {make_name_key(name): name for name in sorted_names}
    return {name: spellings_by_key[make_name_key(name)] for name in counts}


def make_natural_sort_key(name: str) -> list[str]:
    """Return a sort key that orders `s2` before `s10`."""
    return [token.zfill(20) if token.isdigit() else token for token in re.split(r"(\d+)", name)]


def escape_surrogates(text: str) -> str:
    """Escape the surrogates that stand for the bytes of a file name that is not UTF-8, since they cannot be encoded."""
    return text.encode(errors="backslashreplace").decode()


def escape_unprintable(text: str) -> str:
    """Escape control characters, which a terminal would interpret, and surrogates, which cannot be encoded."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def unescape_unprintable(text: str) -> str:
    """Undo `escape_unprintable`. A backslash that `text` had before it can be mistaken for an escape."""
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


def escape_csv_cell(text: str | None) -> str:
    """Escape `text`, and prefix an apostrophe if a spreadsheet would evaluate it as a formula."""
    cell = escape_unprintable(text or "")
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def unescape_csv_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun.endswith('s') else 's'}"


def format_truncated_list(names: Iterable[str], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, and append the number of those omitted."""
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_duration(seconds: float) -> str:
    """Format `seconds` like 9:59:59.9. The hours can exceed 24."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def format_rounded_duration(seconds: float) -> str:
    """Format `seconds` like 45 s, 16 min or 3.5 h."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.{int(seconds < 36_000)}f} h"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def to_markdown(self) -> str:
        separator = ["---", *["--:"] * (len(self.header) - 1)]
        lines = [list(map(escape_markdown, self.header)), separator, *(map(escape_markdown, row) for row in self.rows)]
        return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)

    def to_html(self) -> str:
        def format_row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(_format_element(tag, cell) for cell in cells)}</tr>"

        caption = _format_element("caption", self.title) if self.title else ""
        header = f"<thead>{format_row('th', self.header)}</thead>" if self.header else ""
        body = "".join(format_row("td", row) for row in self.rows)
        return f"<table>{caption}{header}<tbody>{body}</tbody></table>"


def format_notebook_html(paragraphs: Iterable[str], tables: Iterable[Table]) -> str:
    """Return `paragraphs` and the non-empty `tables` as an HTML fragment, with all text escaped."""
    elements = [_format_element("p", paragraph) for paragraph in paragraphs]
    elements += [table.to_html() for table in tables if table.rows]
    # The classes keep MathJax from typesetting the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(elements)}</div>'


def _format_element(tag: str, text: str) -> str:
    import html  # Every command imports this module, and none needs `html`.

    text = text if len(text) <= _MAX_HTML_TEXT_LENGTH else f"{text[:_MAX_HTML_TEXT_LENGTH]}…"
    return f"<{tag}>{html.escape(escape_unprintable(text))}</{tag}>"


def encode_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*|<>&]|(?<!\w)_|\](?=\()", r"\\\g<0>", escape_unprintable(text))
