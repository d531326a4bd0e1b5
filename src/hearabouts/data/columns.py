"""Map the names in a table's header to the standard columns."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from hearabouts.errors import DataError
from hearabouts.text import make_name_key

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# Where a header has several spellings of one column, the earliest here is used and the others are metadata.
COLUMN_SPELLINGS = {
    "file": (
        *("file", "filename", "filepath", "path", "audio", "audiofile", "audiofilename", "audiofilepath", "audiopath"),
        *("fname", "slicefilename", "relativepath", "soundfile", "wav", "wavfile", "wavfilename", "wavpath"),
    ),
    "label": ("label", "scenelabel", "scene", "class", "category", "labels", "classname", "classlabel", "eventlabel"),
    "device": ("device", "sourcelabel", "deviceid"),
    "group": ("group", "identifier"),
    "split": ("split",),
    "fold": ("fold", "kfold", "cvfold", "foldid", "foldindex", "foldnumber"),
    "start": ("start", "onset", "begin", "from"),
    "end": ("end", "stop", "offset", "finish", "to"),
    "duration": ("duration", "dur", "length", "len"),
}
SELECTION_COLUMNS = ("file", "start", "end", "label")
"""Of the manifests that `suggest` and `serve` write."""
TIME_COLUMNS = ("start", "end", "duration")
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds", "hmmss", "hhmmss"), 1.0),
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
}
_TIME_NAME = re.compile(
    r"(?:segment|seg|clip|event|time|t)?"
    f"(?P<spelling>{'|'.join(spelling for column in TIME_COLUMNS for spelling in COLUMN_SPELLINGS[column])})"
    f"(?:time)?(?:in)?(?P<unit>{'|'.join(_SECONDS_PER_UNIT)})"
)
_MISSING_VALUE = re.compile(r"[#<]?n[/.]?a[.>]?|nan|none|null|-+|\?|")


def is_missing_value(text: str) -> bool:
    """Return whether `text` is empty, or a placeholder such as `NA`. Do not use it for labels: `NA` is valid."""
    return bool(_MISSING_VALUE.fullmatch(make_name_key(text)))


def normalize_column_name(name: str) -> str:
    """Return `name` without case, spaces and punctuation: `File Name` becomes `filename`."""
    return re.sub(r"[\W_]", "", make_name_key(name))


def split_column_name(name: str) -> list[str]:
    """Return the lower-case words and numbers of a name such as `segStart (ms)` or `test1`."""
    return re.findall(r"\d+|[^\W\d_]+", make_name_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def get_seconds_per_unit(name: str) -> float:
    """Return the scale of a time column: 0.001 for `start (ms)`, 1 for `start`."""
    match = _TIME_NAME.fullmatch(normalize_column_name(name))
    return _SECONDS_PER_UNIT[match["unit"]] if match else 1.0


def count_standard_columns(header: Sequence[str]) -> int:
    """Return how many standard columns `header` names, or 0 if `file` is not among them."""
    names = set(map(normalize_column_name, header))
    if names.isdisjoint(COLUMN_SPELLINGS["file"]):
        return 0
    return sum(not names.isdisjoint(spellings) for spellings in COLUMN_SPELLINGS.values())


def find_standard_columns(header: Sequence[str], path: Path, columns: Collection[str] | None = None) -> dict[str, int]:
    """Return the index of each standard column in `header`.

    With `columns`, only those are recognized, and the first of two equal names is used instead of raising.
    """
    names = list(map(normalize_column_name, header))
    spellings = [match["spelling"] if (match := _TIME_NAME.fullmatch(name)) else name for name in names]
    indices = {}
    for column in COLUMN_SPELLINGS if columns is None else dict.fromkeys(("file", *columns)):
        if spelling := next((spelling for spelling in COLUMN_SPELLINGS[column] if spelling in spellings), None):
            candidates = [index for index, candidate in enumerate(spellings) if candidate == spelling]
            indices[column] = min(candidates, key=lambda index: names[index] != spelling)  # `start` before `start_ms`
            if columns is None and names.count(names[indices[column]]) > 1:
                raise DataError(f"{path}: has two '{column}' columns; rename or remove one")

    def get_spelling(column: str) -> str:
        return spellings[indices[column]] if column in indices else ""

    # These words have other meanings too (a bus stop, the origin of a file), so they count only in pairs.
    if get_spelling("start") == "from" and get_spelling("end") != "to":
        del indices["start"]
    if "start" not in indices and get_spelling("end") == "offset" and "duration" in indices:
        indices["start"] = indices.pop("end")
    if "start" not in indices and get_spelling("end") not in ("", "end"):
        del indices["end"]
    if "start" not in indices:  # a duration alone describes the file
        indices.pop("duration", None)
    return indices
