"""The channel and the faults of each second of a recording."""

from array import array
from collections import Counter
from dataclasses import dataclass
from math import ceil

import numpy as np

from hearabouts.audio.blocks import split_seconds
from hearabouts.types import Hertz, Samples, Seconds

CLIPPED, PARTLY_NO_SIGNAL = "clipped", "partly_no_signal"
SILENT_BIT, NO_SIGNAL_BIT, CLIPPED_BIT = 1 << 13, 1 << 14, 1 << 15
"""The flags of a second in a `QualityLog`. The lower bits hold the index of its channel."""

MIN_SOUND_SECONDS_BESIDE_FAULT: Seconds = 0.3  # A click, such as a dead input makes as it starts, spares two steps.
_SUBSAMPLING_STRIDE = 23
_MIN_CLIPPED_SECOND_FRACTION = 0.05
_MIN_CLIPPED_SAMPLE_FRACTION, _MIN_CLIPPED_SAMPLE_COUNT = 0.002, 4
_MIN_CLIPPING_LEVEL = 0.05  # Below it, equal peaks are due to quantization.


@dataclass(frozen=True)
class Quality:
    """A summary of a time range. `channel` counts from 1, and is the one used for most of its sound."""

    channel: int
    has_no_signal: bool
    clipped_fraction: float
    """Of its seconds."""

    @property
    def flags(self) -> tuple[str, ...]:
        """The `quality_flags` of a prediction that has a label."""
        return (CLIPPED,) * (self.clipped_fraction >= _MIN_CLIPPED_SECOND_FRACTION) + (
            PARTLY_NO_SIGNAL,
        ) * self.has_no_signal

    def is_only_fault(self, sound_seconds: Seconds) -> bool:
        """Return whether the range has no signal, given how much of it is neither muted nor digital silence."""
        return self.has_no_signal and sound_seconds < MIN_SOUND_SECONDS_BESIDE_FAULT


class QualityLog:
    """Two bytes for each second. One thread may read it while another appends."""

    def __init__(self, content: bytes = b"") -> None:
        self._codes = array("H", content)

    def append_second(self, start: Seconds, code: int) -> None:
        """Record `code`, unless a section of the recording that ended within this second has already done so."""
        if self._codes and (code | self._codes[-1]) & NO_SIGNAL_BIT:  # The edge of timecode would read as clipping.
            self._codes[-1] &= ~CLIPPED_BIT
            code &= ~CLIPPED_BIT
        self._codes.extend([code] * (round(start) + 1 - len(self._codes)))

    def to_bytes(self, seconds: Seconds) -> bytes:
        """Return the codes of exactly `ceil(seconds)` seconds."""
        return (self._codes + self._codes[-1:])[: ceil(seconds)].tobytes()

    def summarize_range(self, start: Seconds, end: Seconds) -> Quality:
        """Summarize the seconds whose centers lie from `start` to `end`, or else the nearest one."""
        nearest_index = min(int((start + end) / 2), len(self._codes) - 1)
        counts = Counter(self._codes[round(start) : round(end)] or self._codes[nearest_index : nearest_index + 1])
        channel_counts: Counter[int] = Counter()
        for code, count in counts.items():
            channel_counts[code % SILENT_BIT] += 0 if code & (SILENT_BIT | NO_SIGNAL_BIT) else count
        clipped_count = sum(count for code, count in counts.items() if code & CLIPPED_BIT)
        return Quality(
            max(channel_counts, key=channel_counts.__getitem__) + 1,
            any(code & NO_SIGNAL_BIT for code in counts),
            clipped_count / counts.total(),
        )


def find_clipped_seconds(samples: Samples, dc_offset: np.float32, sample_rate: Hertz) -> list[bool]:
    """Return whether each second of `samples + dc_offset` has many samples at its own peak, or at full scale."""
    results = []
    for seconds in split_seconds(samples, sample_rate):
        magnitudes = seconds[:, ::_SUBSAMPLING_STRIDE] + dc_offset
        min_count = max(_MIN_CLIPPED_SAMPLE_FRACTION * magnitudes.shape[1], _MIN_CLIPPED_SAMPLE_COUNT)
        for row, peak in zip(magnitudes, np.abs(magnitudes, out=magnitudes).max(1).tolist(), strict=True):
            # A lossy codec adds ripple to a plateau at full scale. A far larger peak means another scale.
            limit = 0.99 if 0.99 < peak < 2 else 0.9999 * peak
            results.append(peak >= _MIN_CLIPPING_LEVEL and bool(np.count_nonzero(row >= limit) >= min_count))
    return results
