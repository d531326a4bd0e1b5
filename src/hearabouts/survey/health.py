"""What is wrong with a site's recordings: gaps, dead or clipped segments, and implausible clocks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median
from typing import Literal

import numpy as np

from hearabouts.retrieval.index import Rows
from hearabouts.survey.sites import TimedClip
from hearabouts.text import format_count, format_duration, format_rounded_duration, format_truncated_list
from hearabouts.types import Seconds

type FaultKind = Literal["no_signal", "silence", "clipped", "gap", "clock"]

UNSTATED_ZONE = "no stated zone"
_MIN_FAULT_SECONDS: Seconds = 1.0
_MAX_EXAMPLE_COUNT = 3
_GAP_FACTOR, _GAP_MARGIN_SECONDS = 1.5, 60.0  # over the usual pause between recordings
_MAX_OVERLAP_SECONDS: Seconds = 60.0  # A name may have no seconds.
_MAX_CLOCK_JUMP = timedelta(days=365)
_DESCRIPTIONS: dict[FaultKind, str] = {
    "no_signal": "No signal for {}, as from a dead microphone. That time is in no share.",
    "silence": "Digital silence for {}, as from a dead input or between triggers. That time is in no share.",
    "clipped": "Clipped for {}: the sound was too loud for the recorder, so its labels are less reliable.",
}


@dataclass(frozen=True)
class RecorderFault:
    """A problem with the recordings of a site.

    Attributes
    ----------
    site
        The site's name.
    kind
        `no_signal`, `silence`, `clipped`, `gap` or `clock`.
    message
        What happened, and when.
    """

    site: str
    kind: FaultKind
    message: str


@dataclass
class _Run:
    """Consecutive rows with one kind of fault. They may span files."""

    first_clip: TimedClip
    start: Seconds
    last_clip: TimedClip
    end: Seconds
    seconds: Seconds

    def describe_times(self) -> str:
        if self.first_clip.start_time and self.last_clip.start_time:
            return _format_times(self.first_clip.get_clock_time(self.start), self.last_clip.get_clock_time(self.end))
        return f"{self.first_clip.indexed_clip.clip.file.name} from {format_duration(self.start)}"


@dataclass
class FaultLog:
    """Collects the runs of each kind of fault, from the rows of a site's clips in the order of their times."""

    _runs: dict[FaultKind, list[_Run]] = field(default_factory=lambda: defaultdict(list))
    _open_kinds: set[FaultKind] = field(default_factory=set)

    def add_rows(self, clip: TimedClip, rows: Rows) -> None:
        soundless_fractions = 1 - rows["sound_fraction"]
        fractions: dict[FaultKind, Rows] = {
            "no_signal": soundless_fractions * rows["has_no_signal"],
            "silence": soundless_fractions * ~rows["has_no_signal"],
            "clipped": rows["clipped_fraction"],
        }
        for kind, fraction in fractions.items():
            seconds, runs = fraction * (rows["end"] - rows["start"]), self._runs[kind]
            for first, last in np.flatnonzero(np.diff(fraction > 0, prepend=False, append=False)).reshape(-1, 2):
                if first or kind not in self._open_kinds:
                    runs.append(_Run(clip, float(rows["start"][first]), clip, 0.0, 0.0))
                runs[-1].last_clip, runs[-1].end = clip, float(rows["end"][last - 1])
                runs[-1].seconds += float(seconds[first:last].sum())
        self._open_kinds = {kind for kind, fraction in fractions.items() if fraction[-1] > 0}

    def iter_faults(self, site: str) -> Iterator[RecorderFault]:
        for kind, description in _DESCRIPTIONS.items():
            runs = sorted(self._runs[kind], key=lambda run: -run.seconds)
            if runs and runs[0].seconds >= _MIN_FAULT_SECONDS:
                duration = format_rounded_duration(sum(run.seconds for run in runs))
                times = format_truncated_list(map(_Run.describe_times, runs), _MAX_EXAMPLE_COUNT)
                yield RecorderFault(site, kind, f"{description.format(duration)} When: {times}.")


def iter_schedule_faults(site: str, clips: Sequence[TimedClip]) -> Iterator[RecorderFault]:
    """Yield the gaps and the clock problems in `clips`, which are in the order of their times."""

    def list_files(clips: Sequence[TimedClip]) -> str:
        names = dict.fromkeys(clip.indexed_clip.clip.file.name for clip in clips)
        return f"{format_count(len(names), 'recording')} ({format_truncated_list(names, _MAX_EXAMPLE_COUNT)})"

    outcome = "It counts in the totals, but in no hour or day."
    if reset_clips := [clip for clip in clips if clip.has_implausible_clock]:
        day = f"{reset_clips[0].indexed_clip.facts.start_time:%Y-%m-%d}"
        yield RecorderFault(
            site, "clock", f"An implausible date, such as {day}, in {list_files(reset_clips)}. {outcome}"
        )
    if untimed_clips := [clip for clip in clips if not clip.indexed_clip.facts.start_time]:
        yield RecorderFault(
            site, "clock", f"No start time in the header or name of {list_files(untimed_clips)}. {outcome}"
        )
    timed_clips = [clip for clip in clips if clip.start_time]
    if len(zones := list_zone_names(timed_clips)) > 1:
        message = (
            f"The clocks are in different time zones ({', '.join(zones)}); --time-zone converts those that state one."
        )
        yield RecorderFault(site, "clock", message)

    ranges = [(clip, *clip.clock_range) for clip in timed_clips]
    device_ends: dict[str, datetime] = {}
    pauses, overlapping_clips = [], []
    for clip, start, end in ranges:
        if device_ends and start >= (latest_end := max(device_ends.values())) - timedelta(seconds=_MAX_OVERLAP_SECONDS):
            pauses.append((latest_end, max(start, latest_end)))
        device_end = device_ends.get(device := clip.indexed_clip.facts.device, start)
        if (device_end - start).total_seconds() > min(_MAX_OVERLAP_SECONDS, (end - start).total_seconds() - 0.01):
            overlapping_clips.append(clip)
        device_ends[device] = max(end, device_end)
    if overlapping_clips:
        cause = "They are copies or from several recorders, or the clock was set back. All are counted."
        yield RecorderFault(site, "clock", f"The times of {list_files(overlapping_clips)} overlap others. {cause}")
    if jumps := [
        _format_times(first[2], second[1])
        for first, second in pairwise(ranges)
        if second[1] - first[2] > _MAX_CLOCK_JUMP
    ]:
        yield RecorderFault(site, "clock", f"The clock jumps by over a year ({jumps[0]}); check that it was set.")
    if gaps := sorted(_find_gaps(pauses), key=lambda gap: gap[0] - gap[1]):
        duration = format_rounded_duration(sum((end - start).total_seconds() for start, end in gaps))
        times = format_truncated_list((_format_times(*gap) for gap in gaps), _MAX_EXAMPLE_COUNT)
        yield RecorderFault(
            site, "gap", f"Nothing was recorded for {duration}, besides the usual pauses. When: {times}."
        )


def list_zone_names(clips: Sequence[TimedClip]) -> list[str]:
    return sorted({str(clip.start_time.tzinfo or UNSTATED_ZONE) for clip in clips if clip.start_time})


def _find_gaps(pauses: Sequence[tuple[datetime, datetime]]) -> list[tuple[datetime, datetime]]:
    """Return the `pauses` that are longer than a duty cycle's, and that do not recur at the same time of other days."""
    if not pauses:
        return []
    lengths = sorted((end - start).total_seconds() for start, end in pauses)
    max_seconds = _GAP_FACTOR * median(lengths[: len(lengths) - 1] or lengths) + _GAP_MARGIN_SECONDS
    long_pauses = [(start, end) for start, end in pauses if (end - start).total_seconds() > max_seconds]

    def make_key(start: datetime, end: datetime) -> tuple[int, int]:
        return start.hour, round(4 * math.log((end - start).total_seconds()))

    counts = Counter(
        make_key(*pause)
        for pause in {(start.date(), make_key(start, end)): (start, end) for start, end in long_pauses}.values()
    )
    min_count = min(max((pauses[-1][1].date() - pauses[0][0].date()).days, 2), 3)
    return [
        (start, end)
        for start, end in long_pauses
        if counts[make_key(start, end)] < min_count or end - start > timedelta(days=1)
    ]


def _format_times(start: datetime, end: datetime) -> str:
    time_format = "%H:%M:%S" if end - start < timedelta(minutes=2) else "%H:%M"
    end_day = "" if end.date() == start.date() else f"{end:%Y-%m-%d} "
    return f"{start:%Y-%m-%d} {start:{time_format}} to {end_day}{end:{time_format}}"
