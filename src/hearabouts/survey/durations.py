"""Add up the seconds of each label, for each hour of a site."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hearabouts.inference.model import Model
from hearabouts.inference.prediction import NO_SIGNAL, SILENCE, UNKNOWN
from hearabouts.inference.problem_types import PROBLEM_TYPES
from hearabouts.retrieval.index import Rows
from hearabouts.survey.sites import TimedClip
from hearabouts.types import FloatArray, Seconds

_HOUR_SECONDS = 3600


@dataclass(frozen=True)
class LabelDuration:
    """A row of `label_durations.csv`.

    Attributes
    ----------
    site
        The directory, or the manifest's `site`.
    date, hour
        The clock's day and hour, from 0 to 23. Both are None for recordings without a plausible start time.
    label
        A class, `(unknown)`, `(silence)` or `(no signal)`.
    seconds
        The time for which the label applies.
    time_fraction
        `seconds` over the seconds of sound recorded in that hour. For `(silence)` and `(no signal)`, which are not
        sound, it is over all seconds in the files.
    """

    site: str
    date: date | None
    hour: int | None
    label: str
    seconds: Seconds
    time_fraction: float


@dataclass
class SiteTotals:
    """The seconds of `labels`, then those of sound, of silence and without signal, by the hour's start."""

    labels: Sequence[str]
    """The classes, and `UNKNOWN`."""
    seconds_by_hour: dict[datetime | None, FloatArray] = field(default_factory=dict)

    def add_rows(self, clip: TimedClip, rows: Rows, label_mask: NDArray[np.bool_]) -> None:
        """Add `rows`, which must not overlap."""
        sound, has_no_signal = rows["sound_fraction"].astype(float), rows["has_no_signal"]
        fractions = np.column_stack(
            [label_mask * sound[:, None], sound, (1 - sound) * ~has_no_signal, (1 - sound) * has_no_signal]
        )
        for hour, start, end in _iter_hours(clip, rows["start"][0], rows["end"][-1]):
            seconds = (np.minimum(rows["end"], end) - np.maximum(rows["start"], start)).clip(min=0) @ fractions
            self.seconds_by_hour[hour] = self.seconds_by_hour.get(hour, 0) + seconds

    def sum_seconds(self) -> FloatArray:
        return np.sum(list(self.seconds_by_hour.values()), axis=0)

    def iter_durations(self, site: str) -> Iterator[LabelDuration]:
        """Yield every label of each hour with sound, also at 0 s, so that means over the rows are unbiased."""
        for hour in sorted(self.seconds_by_hour, key=lambda hour: hour or datetime.max):
            *label_seconds, sound, silence, no_signal = self.seconds_by_hour[hour].tolist()
            entries = [(*entry, sound) for entry in zip(self.labels, label_seconds, strict=True) if sound]
            faults = ((SILENCE, silence), (NO_SIGNAL, no_signal))
            entries += [(label, seconds, sound + silence + no_signal) for label, seconds in faults if seconds >= 0.001]
            for label, seconds, total in entries:
                day, hour_number = (hour.date(), hour.hour) if hour else (None, None)
                yield LabelDuration(site, day, hour_number, label, round(seconds, 3), round(seconds / total, 6))


SOUND_INDEX, SILENCE_INDEX, NO_SIGNAL_INDEX = -3, -2, -1
"""Of the values of `SiteTotals.seconds_by_hour`."""


def list_labels(model: Model) -> list[str]:
    return [*model.classes, UNKNOWN]


def compute_label_mask(model: Model, rows: Rows) -> NDArray[np.bool_]:
    """Return whether each of `list_labels` applies to each of `rows`."""
    applies = (
        PROBLEM_TYPES[model.card.head.problem].decide_targets(rows["probabilities"]) & rows["is_classified"][:, None]
    )
    return np.column_stack([applies, ~applies.any(1) & (rows["sound_fraction"] > 0)])


def remove_overlaps(blocks: Iterable[Rows]) -> Iterator[Rows]:
    """Start each row at the previous one's end, which shortens the last window of a recording."""
    previous_end = 0.0
    for rows in blocks:
        rows["start"] = np.maximum(rows["start"], np.append(previous_end, rows["end"][:-1]))
        previous_end = rows["end"][-1]
        yield rows


def _iter_hours(clip: TimedClip, start: Seconds, end: Seconds) -> Iterator[tuple[datetime | None, Seconds, Seconds]]:
    """Yield each hour of the clock from `start` to `end`, with its bounds in the file."""
    if not clip.start_time:
        yield None, start, end
        return

    def get_hour(seconds: Seconds) -> datetime:
        return clip.get_clock_time(seconds).replace(minute=0, second=0, microsecond=0)

    first_bound = start - (clip.get_clock_time(start) - get_hour(start)).total_seconds()
    bounds = [start, *np.arange(first_bound + _HOUR_SECONDS, end - 0.001, _HOUR_SECONDS).tolist(), end]
    for first, last in pairwise(bounds):
        yield get_hour((first + last) / 2).replace(tzinfo=None), first, last
