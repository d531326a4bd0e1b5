"""Recognize and mute a recorder's faults: seconds with nothing but dither, mains hum, a steady tone or timecode."""

from functools import lru_cache

import numpy as np
import scipy.fft

from hearabouts.audio.blocks import split_seconds
from hearabouts.types import FloatArray, Hertz, IntArray, Samples

STEPS_PER_SECOND = 10  # A step holds whole cycles of both 50 and 60 Hz, so that hum has the same power in each.

_MIN_STEP_COUNT = 2
_STEADY_POWER_RATIO, _NOISE_DEVIATION_COUNT = 1.08, 7
_FLOOR_BIN_COUNT = 100  # The median of this many FFT bins is their noise floor.
_MIN_LINE_RATIO, _MIN_LINE_RATIO_OVER_WHITE_NOISE = 10**2.5, 10**1.5  # of the total power to that of the floor
MAX_WHITE_NOISE_POWER, MAX_SHAPED_DITHER_POWER = 10**-4.5, 1e-7  # -45 and -70 dBFS
_MAX_DITHER_VALUE_COUNT = 8
_WHITE_BAND_COUNT, _WHITE_RANGE_HZ, MAX_WHITE_BAND_RATIO = 6, (100, 7000), 2.0
_TIMECODE_HALF_PERIOD_SECONDS = (0.2e-3, 0.53e-3)  # half a bit at 30 frames per second, and a whole one at 24
_MIN_TIMECODE_SQUARENESS = 0.75  # the squared mean magnitude over the power: 0.64 for noise, 1 for a square wave


def compute_step_powers(samples: Samples, sample_rate: Hertz) -> list[list[float]]:
    """Return the variance of each whole step, for each second of `samples`. The last second may have fewer steps."""
    step_size, powers = sample_rate // STEPS_PER_SECOND, []
    for seconds in split_seconds(samples, sample_rate):
        step_count = min(seconds.shape[1] // step_size, STEPS_PER_SECOND)
        steps = seconds[:, : step_count * step_size].reshape(len(seconds), step_count, step_size)
        means = steps @ np.full(step_size, 1 / step_size, np.float32)
        powers += (np.vecdot(steps, steps) / step_size - means * means).tolist()
    return powers


def measure_fault_power(samples: Samples, step_powers: list[float], sample_rate: Hertz) -> float:
    """Return the power of `samples`, of up to a second, if they are a fault, and else 0. Digital silence is none."""
    # Almost all real sound fails this test, which avoids the Fourier transform.
    if len(step_powers) < _MIN_STEP_COUNT or max(step_powers) >= min(step_powers) * _compute_tolerance(sample_rate):
        return 0.0
    power = sum(step_powers) / len(step_powers)
    return power if _is_fault(samples, power, sample_rate) else 0.0


class FaultMuter:
    """Zeroes, in place, each second with a fault, and the steps of its neighbors into which the fault extends."""

    def __init__(self, sample_rate: Hertz) -> None:
        self._step_size, self._tolerance = sample_rate // STEPS_PER_SECOND, _compute_tolerance(sample_rate)
        self._samples: Samples = np.zeros(0, np.float32)
        self._step_powers: list[float] = []
        self._fault_power = 0.0

    def mute_previous_second(self, fault_power: float) -> int:
        """Mute the end of the latest second, given its channel's `fault_power` in the next. Return the sample count."""
        powers = self._step_powers[::-1]
        if not fault_power or not (step_count := self._count_affected_steps(powers, fault_power)):
            return 0
        step_count = min(step_count, self._count_affected_steps(powers, powers[0]) + 1)
        muted_samples = self._samples[(len(powers) - step_count) * self._step_size :]
        muted_samples[:] = 0
        return len(muted_samples)

    def mute_next_second(self, samples: Samples, step_powers: list[float], fault_power: float) -> None:
        if fault_power:
            samples[:] = 0
        elif self._fault_power:
            step_count = self._count_affected_steps(step_powers, self._fault_power)
            samples[: step_count * self._step_size if step_count < len(step_powers) else None] = 0
        self._samples, self._step_powers, self._fault_power = samples, step_powers, fault_power

    def _count_affected_steps(self, powers: list[float], fault_power: float) -> int:
        """Count the leading steps of the fault, and those in which it ends or fades unless other sound dominates."""
        count, max_power = self._count_matching_steps(powers, fault_power), fault_power
        while count < len(powers) and powers[count] < max_power:
            count, max_power = count + 1, powers[count] / self._tolerance
        return count

    def _count_matching_steps(self, powers: list[float], reference_power: float) -> int:
        low, high = reference_power / self._tolerance, reference_power * self._tolerance
        return next((index for index, power in enumerate(powers) if not low < power < high), len(powers))


def _compute_tolerance(sample_rate: Hertz) -> float:
    """Return the largest ratio between the powers of two steps of a steady signal, white noise included."""
    return float(_STEADY_POWER_RATIO + _NOISE_DEVIATION_COUNT * (2 * STEPS_PER_SECOND / sample_rate) ** 0.5)


def _is_fault(samples: Samples, power: float, sample_rate: Hertz) -> bool:
    centered = samples - samples.mean()
    if not np.ptp(centered):
        return False
    if _is_timecode(centered, sample_rate):
        return True
    floor, floor_fraction = _estimate_noise_floor(centered)
    if floor_fraction * _MIN_LINE_RATIO <= 1:
        return True
    if not _is_white(floor, sample_rate):
        # Noise shaping moves dither to the highest frequencies, where every real scene is weakest.
        return power < MAX_SHAPED_DITHER_POWER and bool(floor[-len(floor) // 3 :].sum() > floor.sum() / 2)
    return (
        power * floor_fraction < MAX_WHITE_NOISE_POWER
        or floor_fraction * _MIN_LINE_RATIO_OVER_WHITE_NOISE <= 1
        or len(np.unique(samples[:1000])) <= _MAX_DITHER_VALUE_COUNT
    )


def _is_timecode(samples: Samples, sample_rate: Hertz) -> bool:
    """Return whether `samples` are a square wave with the bit rate of linear timecode (SMPTE 12M)."""
    if np.abs(samples).mean() ** 2 < _MIN_TIMECODE_SQUARENESS * np.square(samples).mean():
        return False
    intervals = np.diff(np.flatnonzero(np.diff(samples > 0)))
    shortest, longest = (seconds * sample_rate for seconds in _TIMECODE_HALF_PERIOD_SECONDS)
    return bool(intervals[(intervals >= shortest - 1) & (intervals <= longest + 1)].sum() > 0.98 * len(samples))


def _estimate_noise_floor(samples: Samples) -> tuple[FloatArray, float]:
    """Return the spectrum of `samples` without its narrow lines, in equal bands, and its fraction of their power."""
    spectrum = np.abs(scipy.fft.rfft(samples * _build_hann_window(len(samples)) / np.abs(samples).max())) ** 2
    band_size = min(_FLOOR_BIN_COUNT, len(spectrum) // (4 * _WHITE_BAND_COUNT))
    bands = spectrum[: len(spectrum) // band_size * band_size].reshape(-1, band_size)
    # The power of a bin of noise is exponentially distributed, so its median is ln 2 times its mean.
    floor = np.sort(bands)[:, band_size // 2] / np.log(2)
    return floor, float(floor.sum() * band_size / spectrum.sum())


@lru_cache(4)
def _build_hann_window(size: int) -> FloatArray:
    return np.sin(np.linspace(0, np.pi, size, dtype=np.float32)) ** 2


def compute_white_band_edges(bin_count: int, sample_rate: Hertz) -> IntArray:
    """Return the bins that bound the bands in which white noise stays flat through resamplers and codecs."""
    lowest_hz, highest_hz = _WHITE_RANGE_HZ
    edges_hz = np.linspace(lowest_hz**0.5, min(highest_hz, 0.4 * sample_rate) ** 0.5, _WHITE_BAND_COUNT + 1) ** 2
    return (edges_hz * 2 / sample_rate * bin_count).astype(int)


def _is_white(floor: FloatArray, sample_rate: Hertz) -> bool:
    edges = compute_white_band_edges(len(floor), sample_rate)
    levels = np.add.reduceat(floor, edges)[:-1] / np.maximum(np.diff(edges), 1)
    return bool(levels.max() < MAX_WHITE_BAND_RATIO * levels.min())
