"""Random sounds that are unlike a scene, as mel energies. They stand in for unknown sound when a detector is fitted."""

import numpy as np
from numpy.random import Generator

from hearabouts.frontend.filters import build_mel_filters
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import Energies, FloatArray

_EPSILON = 1e-9


class OutlierGenerator:
    """Makes synthetic events, scenes that are gated or scrambled, and plain noise. All arrays inside hold power."""

    def __init__(self, frontend: FrontEnd, rng: Generator) -> None:
        self._frontend, self._rng = frontend, rng
        self._filters = filters = build_mel_filters(frontend).astype(np.float32)
        # Noise fluctuates less in a band that averages more FFT bins.
        self._gamma_shapes = np.maximum(filters.sum(0) ** 2 / np.maximum((filters**2).sum(0), _EPSILON) / 2, 1)

    def generate_outlier(self, scene: Energies) -> Energies:
        """Return an outlier shaped like `scene`, (frames, bands), which may be its background or its source signal."""
        is_magnitude = self._frontend.spectrum == "magnitude"
        generators = (self._generate_events, self._gate_scene, self._scramble_scene, self._generate_steady_noise)
        generate = generators[self._rng.choice(len(generators), p=(0.5, 0.25, 0.125, 0.125))]
        power = generate(_normalize_power(scene.astype(np.float64) ** (2 if is_magnitude else 1)))
        return (np.sqrt(power) if is_magnitude else power).astype(np.float32)

    def _generate_events(self, scene: FloatArray) -> FloatArray:
        rng, frame_count, events = self._rng, len(scene), np.zeros_like(scene)
        for _ in range(rng.integers(1, 3)):
            source = self._generate_harmonics(frame_count) if rng.random() < 0.5 else self._generate_noise(frame_count)
            events += _normalize_power(source * self._generate_envelope(frame_count)) * 10 ** -rng.random()
        return self._add_background(events, scene if rng.random() < 0.5 else self._generate_noise(frame_count))

    def _gate_scene(self, scene: FloatArray) -> FloatArray:
        return self._add_background(scene * self._generate_envelope(len(scene)), scene)

    def _scramble_scene(self, scene: FloatArray) -> FloatArray:
        """Keep the mean spectrum, but mirror or rotate the bands' fluctuations, or speed them up."""
        (frame_count, band_count), levels = scene.shape, np.log(scene + _EPSILON)
        deviations = levels - levels.mean(0)
        variants = (
            deviations[:, ::-1],
            np.roll(deviations, self._rng.integers(band_count // 4, 3 * band_count // 4), 1),
            deviations[np.arange(frame_count) * self._rng.integers(3, 8) % frame_count],
        )
        return np.exp(variants[self._rng.integers(len(variants))] + levels.mean(0))

    def _generate_steady_noise(self, scene: FloatArray) -> FloatArray:
        decibels = self._sample_curve(len(scene), self._sample_log_uniform(2, 10)) * self._rng.uniform(0, 3)
        return self._generate_noise(len(scene)) * 10 ** (decibels[:, None] / 10)

    def _add_background(self, foreground: FloatArray, background: FloatArray) -> FloatArray:
        return _normalize_power(foreground) + _normalize_power(background) * 10 ** -self._rng.uniform(1, 4)

    def _generate_noise(self, frame_count: int) -> FloatArray:
        rng, band_count = self._rng, self._frontend.bands
        decibels = self._sample_curve(band_count, self._sample_log_uniform(2, 16)) * rng.uniform(2, 12)
        decibels -= np.linspace(0, rng.uniform(0, 30), band_count)
        fluctuations = rng.standard_gamma(self._gamma_shapes, (frame_count, band_count))
        return fluctuations * (10 ** (decibels / 10) / self._gamma_shapes)

    def _generate_harmonics(self, frame_count: int) -> FloatArray:
        """Return up to 40 harmonics of a pitch that wanders, each as a peak over four FFT bins."""
        frontend, sample, bin_count = self._frontend, self._sample_log_uniform, len(self._filters)
        octaves = self._sample_curve(frame_count, frame_count / frontend.frame_rate * sample(0.3, 10))
        pitches_hz = sample(70, 3000) * 2 ** (octaves * sample(0.003, 0.5))
        numbers = np.arange(1, int(sample(1, 40)) + 1)
        decibels = 8 * self._sample_curve(len(numbers), sample(2, 10)) - self._rng.uniform(0, 20) * np.log10(numbers)
        positions = pitches_hz[:, None] * numbers * frontend.fft_size / frontend.sample_rate
        bins = positions.astype(int) + np.arange(-1, 3)[:, None, None]
        powers = 10 ** (decibels / 10) * np.exp(-1.3 * (bins - positions) ** 2) * (bins < bin_count)
        flat_indices = bins.clip(0, bin_count - 1) + bin_count * np.arange(frame_count)[:, None]
        spectra = np.bincount(flat_indices.ravel(), powers.ravel(), frame_count * bin_count).astype(np.float32)
        return spectra.reshape(frame_count, bin_count) @ self._filters + _EPSILON**2

    def _generate_envelope(self, frame_count: int) -> FloatArray:
        """Return a column of gains: a random drift, or bursts that are regular, irregular or percussive."""
        rng, sample, seconds = self._rng, self._sample_log_uniform, frame_count / self._frontend.frame_rate
        if (kind := rng.choice(("drift", "regular", "irregular", "percussive"))) == "drift":
            return 10 ** (self._sample_curve(frame_count, seconds * sample(0.5, 12))[:, None] * rng.uniform(0, 1.5))
        rate_hz, gamma_shape = sample(0.3, 8), 100 if kind == "regular" else 1.5
        onsets = rng.gamma(gamma_shape, 1 / gamma_shape / rate_hz, int(rate_hz * seconds) + 1).cumsum() % seconds
        delays = np.arange(frame_count)[:, None] / self._frontend.frame_rate - onsets
        sustain_seconds = 0 if kind == "percussive" else rng.uniform(0, 0.7) / rate_hz
        attack = np.minimum(delays, 0) / sample(0.003, 0.08)
        decay = np.maximum(delays - sustain_seconds, 0) / sample(0.005, 0.3)
        gains: FloatArray = np.exp(attack - decay) @ 10 ** rng.normal(0, 0.4, (len(onsets), 1))
        return gains + _EPSILON

    def _sample_curve(self, size: int, knot_count: float) -> FloatArray:
        """Return `size` values that interpolate standard normal knots."""
        knots = self._rng.standard_normal(max(int(knot_count), 2))
        return np.interp(np.linspace(0, len(knots) - 1, size), np.arange(len(knots)), knots)

    def _sample_log_uniform(self, low: float, high: float) -> float:
        return float(np.exp(self._rng.uniform(np.log(low), np.log(high))))


def _normalize_power(power: FloatArray) -> FloatArray:
    return power / (power.mean() or 1)
