"""A recording's start time, and parsing it from the file's name."""

import re
from datetime import UTC, datetime, timedelta, timezone
from pathlib import PurePath
from typing import Literal, NamedTuple

type ClockSource = Literal["guano", "bwf", "audiomoth_comment", "file_name", "start_time", "system_clock"]

_DATE_PATTERN = r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)(?:[-_T $]|[-_ ]at[-_ ])?"
_OFFSET_PATTERN = r"(?:0\d|1[0-4])[:_-]?(?:00|15|30|45)(?!\d)"
# As in 20260314_053000, 20260314053000123, SMA0123_20260314_0530, 2026-03-14T05-30-00+0100 or 2026-03-14 05.30.00.250.
# A minus sign counts only after seconds, since 0530-0600 is a range of times.
_TIME_24_HOUR = re.compile(
    _DATE_PATTERN
    + r"(\d\d)[-_.:h]?(\d\d)(?:[-_.:m]?(\d\d)(?:[-_.,]?(\d{3})(?![^\W_ZU])|[.,](\d{1,6}))?)?(?!\d)"
    + r"(Z(?![a-z])|[ _(]?(?:UTC|GMT)(?:[+-]\d\d?(?::?\d\d)?)?(?![^\W_])"
    + rf"|\+{_OFFSET_PATTERN}|(?(6)-{_OFFSET_PATTERN}|(?!)))?"
)
# As in 2026-03-14 05h30m00s PM, 2026-03-14 at 5.30 p.m. or 20260314_053000_123_PM, but not the site code in ..._PM01.
_TIME_12_HOUR = re.compile(
    _DATE_PATTERN
    + r"(1[0-2]|0?[1-9])[-_.:h]?([0-5]\d)(?:[-_.:m]?(\d\d)(?:[-_.,:s ]?(\d{3})|[-_.,:s ]\d+())?)?(?:ms?|s)?"
    + r"[\W_]*([AaPp])(?:\.\s?)?[Mm](?![^\W_])"
)
# AudioMoth's first firmware named a file by its Unix time. A name of only digits is more likely a number.
_HEXADECIMAL_NAME = re.compile(r"(?!\d{8})([56][0-9A-F]{7})(?:\.WAV|\.wav)?")
_FIRST_AUDIOMOTH_YEAR = 2017


class StartTime(NamedTuple):
    time: datetime
    source: ClockSource


def parse_start_time_from_name(file: str | None) -> datetime | None:
    """Return the timestamp in the name of `file`, or None. It is naive unless the name has a zone."""
    timestamp = find_timestamp(PurePath(file or "").name)
    return timestamp[1] if timestamp else None


def parse_utc_offset(text: str) -> timezone | None:
    """Return the zone of `Z`, `UTC`, `UTC+1`, `-0330` and the like, or None for empty text."""
    if not (match := re.search(r"([+-])(\d\d?)[:_-]?(\d\d)?$", text)):
        return UTC if text else None
    return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))


def find_timestamp(name: str) -> tuple[str, datetime] | None:
    """Return the text before the timestamp in `name`, which identifies the recorder, and the time."""
    if match := _HEXADECIMAL_NAME.fullmatch(name):
        time = datetime.fromtimestamp(int(match[1], 16), UTC)
        return ("", time) if time.year >= _FIRST_AUDIOMOTH_YEAR and time < datetime.now(UTC) else None
    if not (match := _TIME_12_HOUR.search(name) or _TIME_24_HOUR.search(name)):
        return None
    *fields, milliseconds, decimals, suffix = match.groups("")
    year, month, day, hour, minute, second = (int(field or 0) for field in fields)
    microsecond = int((milliseconds or decimals).ljust(6, "0"))
    if match.re is _TIME_12_HOUR:
        hour, suffix = hour % 12 + (12 if suffix in "Pp" else 0), ""
    try:
        time = datetime(year, month, day, hour, minute, second, microsecond, parse_utc_offset(suffix))
    except ValueError:  # A serial number can match the pattern without being a valid date.
        return None
    return name[: match.start()], time
