"""The sentences and the tables of a survey's page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from hearabouts.inference.prediction import UNKNOWN
from hearabouts.survey.durations import SOUND_INDEX, SiteTotals
from hearabouts.survey.health import UNSTATED_ZONE, RecorderFault, list_zone_names
from hearabouts.survey.sites import TimedClip
from hearabouts.text import format_count, format_rounded_duration, format_truncated_list
from hearabouts.types import FloatArray

MAX_LABEL_COUNT, MAX_SITE_COUNT = 16, 40  # They keep the page under 10 MB.
_MAX_DAY_COLUMN_COUNT = 45
_MIN_HEADLINE_SHARE, _MIN_DAILY_CONTRAST = 0.02, 0.15
_MIN_COMPARED_FRACTION = 0.01  # of the largest site's sound. A stray clip beside the sites is a site of its own.
_PEAK_HOUR_COUNT = 3
_FAULT_NAMES = {
    "no_signal": "time without signal",
    "silence": "digital silence",
    "clipped": "clipping",
    "gap": "gaps",
    "clock": "missing or doubtful start times",
}


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]
    """The full name of each column."""
    ticks: list[tuple[str, int]]
    """The headings, each with the number of columns that it spans."""
    rows: list[tuple[str, list[float | None]]]
    """Each label's share of each column, or None where no sound was recorded."""
    recorded: list[str]
    """The duration of sound in each column."""


@dataclass(frozen=True)
class SiteSection:
    name: str
    description: str
    by_hour: HeatMap | None
    by_day: HeatMap | None


def format_share(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def compute_shares(seconds: FloatArray) -> FloatArray:
    """Return the share of each label in a value of `SiteTotals.seconds_by_hour`."""
    return seconds[:SOUND_INDEX] / (seconds[SOUND_INDEX] or 1)


def select_label_indices(seconds: FloatArray) -> list[int]:
    """Return the commonest classes that were heard at all, and then unknown sound if there is any."""
    *class_seconds, unknown_seconds = seconds[:SOUND_INDEX]
    indices = [
        index for index in np.argsort(np.negative(class_seconds), kind="stable").tolist() if class_seconds[index]
    ]
    return indices[: MAX_LABEL_COUNT - 1] + [len(class_seconds)] * bool(unknown_seconds)


def summarize_totals(
    totals_by_site: Mapping[str, SiteTotals],
    zone_names: Sequence[str],
    faults: Sequence[RecorderFault],
    error_count: int,
) -> list[str]:
    """Return the sentences that open the page: the commonest classes, when and where the first is heard, and faults."""
    all_totals = list(totals_by_site.values())
    seconds, labels = np.sum([totals.sum_seconds() for totals in all_totals], axis=0), all_totals[0].labels
    location = next(iter(totals_by_site)) if len(all_totals) == 1 else format_count(len(all_totals), "site")
    shares, prefix = (
        compute_shares(seconds),
        f"In {format_rounded_duration(seconds[SOUND_INDEX])} of sound from {location}",
    )
    indices = [index for index in select_label_indices(seconds) if labels[index] != UNKNOWN]
    indices = indices[:1] + [index for index in indices[1:3] if shares[index] >= _MIN_HEADLINE_SHARE]
    if not seconds[SOUND_INDEX]:
        sentences = [f"The recordings from {location} have no sound."]
    elif not indices:
        sentences = [f"{prefix}, the model recognised nothing."]
    else:
        first, *others = indices
        rest = " and ".join(f"{labels[index]} ({format_share(shares[index])})" for index in others)
        sentences = [
            f"{prefix}, the commonest was {labels[first]}, heard {format_share(shares[first])} of the time"
            f"{rest and f', then {rest}'}.",
            *_describe_rhythm(all_totals, first, zone_names),
            *_describe_sites(totals_by_site, first),
        ]
        sentences += [
            f"{format_share(shares[-1]).capitalize()} of the time was sound that the model does not know."
        ] * bool(shares[-1])
    problems = [_FAULT_NAMES[kind] for kind in _FAULT_NAMES if any(fault.kind == kind for fault in faults)]
    problems += [format_count(error_count, "unreadable file")] * bool(error_count)
    return [
        *sentences,
        f"Problems with the recordings: {', '.join(problems)}." if problems else "The recorders show no fault.",
    ]


def _describe_rhythm(all_totals: Sequence[SiteTotals], index: int, zone_names: Sequence[str]) -> list[str]:
    seconds = np.sum([_sum_columns(totals, range(24), lambda hour: hour.hour) for totals in all_totals], axis=0)
    shifted_seconds = np.array([np.roll(seconds, -shift, axis=0) for shift in range(_PEAK_HOUR_COUNT)])
    sums = shifted_seconds.sum(0)
    hours = np.flatnonzero(shifted_seconds[..., SOUND_INDEX].all(0))
    if not len(hours) or np.ptp(shares := sums[hours, index] / sums[hours, SOUND_INDEX]) < _MIN_DAILY_CONTRAST:
        return []
    if min((distance := hours[shares.argmax()] - hours[shares.argmin()]) % 24, -distance % 24) < _PEAK_HOUR_COUNT:
        return []
    most, least = (
        f"from {hours[row]:02}:00 to {(hours[row] + _PEAK_HOUR_COUNT) % 24:02}:00 ({format_share(shares[row])})"
        for row in (shares.argmax(), shares.argmin())
    )
    return [f"It was heard most {most}, and least {least}.{_describe_zones(zone_names)}"]


def _describe_zones(zone_names: Sequence[str]) -> str:
    """Return the sentence that keeps a reader from taking the hours for local ones, with a leading space."""
    if len(zone_names) > 1:
        return f" These hours mix clocks in different time zones ({', '.join(zone_names)})."
    if zone_names[0] == UNSTATED_ZONE:
        return ""
    return f" These hours are in {zone_names[0]}{'; --time-zone gives local ones' * (zone_names[0] == 'UTC')}."


def _describe_sites(totals_by_site: Mapping[str, SiteTotals], index: int) -> list[str]:
    sums = {site: totals.sum_seconds() for site, totals in totals_by_site.items()}
    min_seconds = _MIN_COMPARED_FRACTION * max(seconds[SOUND_INDEX] for seconds in sums.values())
    shares = {
        site: compute_shares(seconds)[index] for site, seconds in sums.items() if seconds[SOUND_INDEX] >= min_seconds
    }
    if np.ptp(list(shares.values())) < _MIN_HEADLINE_SHARE:
        return []
    most, least = (
        f"{site} ({format_share(shares[site])})"
        for site in (select(shares, key=shares.__getitem__) for select in (max, min))
    )
    return [f"Its share was highest at {most}, and lowest at {least}."]


def build_site_section(
    name: str, clips: Sequence[TimedClip], totals: SiteTotals, label_indices: Sequence[int]
) -> SiteSection:
    seconds, facts = totals.sum_seconds(), [clip.indexed_clip.facts for clip in clips]
    file_count = len({clip.indexed_clip.clip.file for clip in clips})
    sentences = [f"{format_rounded_duration(seconds[SOUND_INDEX])} of sound in {format_count(file_count, 'recording')}"]
    days = sorted({hour.date() for hour in totals.seconds_by_hour if hour})
    if days:
        sentences[0] += f", from {days[0]} to {days[-1]}" if len(days) > 1 else f", on {days[0]}"
        sentences.append(f"Times are by the recorder's clock ({', '.join(list_zone_names(clips))})")
    if devices := sorted({fact.device for fact in facts} - {""}):
        sentences.append(f"Recorded by {format_truncated_list(devices, 3)}")
    if position := next((fact.position for fact in facts if fact.position), None):
        sentences.append("At latitude {:.4f} and longitude {:.4f}".format(*position))
    description = " ".join(f"{sentence}." for sentence in sentences)
    if not days or not seconds[SOUND_INDEX]:
        return SiteSection(name, description, None, None)

    def build_heat_map(columns: list[str], ticks: list[str], column_seconds: FloatArray) -> HeatMap:
        span = -(-len(columns) // (8 if len(ticks[0]) < 3 else 5))
        rows = [
            (
                totals.labels[index],
                [compute_shares(values)[index] if values[SOUND_INDEX] else None for values in column_seconds],
            )
            for index in label_indices
            if seconds[index]
        ]
        headings = [(ticks[index], min(span, len(columns) - index)) for index in range(0, len(columns), span)]
        return HeatMap(columns, headings, rows, list(map(format_rounded_duration, column_seconds[:, SOUND_INDEX])))

    hours = range(24)
    by_hour = build_heat_map(
        [f"{hour:02}:00 to {hour + 1:02}:00" for hour in hours],
        list(map(str, hours)),
        _sum_columns(totals, hours, lambda hour: hour.hour),
    )
    step = (days[-1] - days[0]).days // _MAX_DAY_COLUMN_COUNT + 1
    first_days = [days[0] + timedelta(days=offset) for offset in range(0, (days[-1] - days[0]).days + 1, step)]
    by_day = build_heat_map(
        [f"{step} days from {day}" if step > 1 else str(day) for day in first_days],
        [f"{day.day} {day:%b}" for day in first_days],
        _sum_columns(totals, range(len(first_days)), lambda hour: (hour.date() - days[0]).days // step),
    )
    return SiteSection(name, description, by_hour, by_day if len(days) > 1 else None)


def _sum_columns(totals: SiteTotals, columns: range, get_column: Callable[[datetime], int]) -> FloatArray:
    sums = np.zeros((len(columns), len(totals.labels) - SOUND_INDEX))
    for hour, seconds in totals.seconds_by_hour.items():
        if hour:
            sums[get_column(hour)] += seconds
    return sums
