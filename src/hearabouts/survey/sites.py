"""Which site each recording belongs to, and when it started."""

import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import takewhile
from pathlib import Path

from hearabouts.data.columns import normalize_column_name
from hearabouts.data.dataset import Clip
from hearabouts.retrieval.index import IndexedClip
from hearabouts.text import escape_surrogates, format_count, make_natural_sort_key, map_to_most_common_spellings
from hearabouts.types import Seconds

_log = logging.getLogger(__name__)
_SITE_COLUMNS = ("site", "sitename", "siteid", "location", "station", "place", "plot")
# The directories that recorders make on a card: for each day, or for all files.
_RECORDER_DIRECTORY = re.compile(
    r"(?:19|20)\d\d(?:[-_.]?[01]\d(?:[-_.]?[0-3]\d(?:[-_T ]?\d{2,6})?)?)?|data\d?|audio|wav|folder\d\d|stereo",
    re.IGNORECASE,
)
_MONTH_OR_DAY = re.compile(r"[0-3]?\d")
_FIRST_PLAUSIBLE_YEAR = 2001  # A clock that has lost power restarts at 1970, 1980 or 2000.


@dataclass(frozen=True)
class TimedClip:
    indexed_clip: IndexedClip
    start_time: datetime | None
    """Of the file. None if it is unknown or implausible."""

    @property
    def has_implausible_clock(self) -> bool:
        return self.indexed_clip.facts.start_time is not None and self.start_time is None

    @property
    def clock_range(self) -> tuple[datetime, datetime]:
        start, end = map(self.get_clock_time, self.indexed_clip.time_range)
        return start, end

    def get_clock_time(self, seconds: Seconds) -> datetime:
        """Return the time on a wall clock, `seconds` into the file. A clock that states no zone is given UTC.

        Its offset from UTC is fixed, since arithmetic in a zone with daylight saving time ignores the changes.
        """
        assert self.start_time
        zone = self.start_time.tzinfo or UTC
        time = (self.start_time.replace(tzinfo=zone).astimezone(UTC) + timedelta(seconds=seconds)).astimezone(zone)
        return time.replace(tzinfo=timezone(time.utcoffset() or timedelta()))


def group_by_site(indexed_clips: Sequence[IndexedClip], zone: tzinfo | None) -> dict[str, list[TimedClip]]:
    """Return each site's clips in the order of their times. A start time without a zone is never converted."""
    names = _name_sites([indexed_clip.clip for indexed_clip in indexed_clips])
    clips_by_site, latest_time = defaultdict(list), datetime.now() + timedelta(days=2)
    for name, indexed_clip in zip(names, indexed_clips, strict=True):
        time = indexed_clip.facts.start_time
        if time and not (time.year >= _FIRST_PLAUSIBLE_YEAR and time.replace(tzinfo=None) < latest_time):
            time = None
        clips_by_site[name].append(
            TimedClip(indexed_clip, time.astimezone(zone) if time and time.tzinfo and zone else time)
        )
    times = [clip.start_time for clips in clips_by_site.values() for clip in clips if clip.start_time]
    if zone and (naive_count := sum(not time.tzinfo for time in times)):
        _log.warning(
            "the clock of %s states no time zone, so its hours are not converted to %s",
            format_count(naive_count, "recording"),
            zone,
        )
    return {
        name: sorted(
            clips_by_site[name],
            key=lambda clip: clip.clock_range[0].timestamp() if clip.start_time else math.inf,
        )
        for name in sorted(clips_by_site, key=make_natural_sort_key)
    }


def _name_sites(clips: Sequence[Clip]) -> list[str]:
    """Return each clip's cell in a column such as `site`, or else its directory below the one that all share."""
    paths = {clip.file.parent: _strip_recorder_directories(clip.file.parent) for clip in clips}
    shared_count = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths.values(), strict=False))))
    names = {directory: "/".join(path[min(shared_count, len(path) - 1) :]) for directory, path in paths.items()}
    columns = {normalize_column_name(name): name for name in clips[0].metadata}
    column = next((columns[key] for key in _SITE_COLUMNS if key in columns), "")
    cells = [clip.metadata.get(column, "") for clip in clips]
    spellings = map_to_most_common_spellings(cells)
    return [
        spellings[cell] or escape_surrogates(names[clip.file.parent]) for clip, cell in zip(clips, cells, strict=True)
    ]


def _strip_recorder_directories(directory: Path) -> tuple[str, ...]:
    """Return the parts of `directory` without the last ones that are dates, such as `20260314` or `2026/03/14`."""
    parts = Path(os.path.abspath(directory)).parts  # noqa: PTH100 - a link keeps its own name
    while len(parts) > 1:
        for length in (3, 2, 1):
            first, *others = parts[-length:]
            if (
                len(parts) > length + 1  # The root has no name.
                and _RECORDER_DIRECTORY.fullmatch(first)
                and all(map(_MONTH_OR_DAY.fullmatch, others))
                and (first.isdigit() or not others)
            ):
                parts = parts[:-length]
                break
        else:
            break
    return parts
