"""Random recording devices, applied to mel energies.

The ranges span what microphones, housings and recording apps do in general. None is fitted to a device.
NumPy draws every random number, so a seed gives the same devices for an array and for a tensor on any accelerator.
"""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, device
from numpy.random import Generator
from scipy.interpolate import CubicSpline
from scipy.linalg import toeplitz

from hearabouts.frontend.filters import build_mel_filters, compute_band_centers
from hearabouts.frontend.settings import FrontEnd
from hearabouts.simulation.settings import Simulation
from hearabouts.types import Energies, FloatArray

_EPSILON = 1e-20
_BROAD_KNOT_COUNT, _FINE_KNOT_COUNT = 6, 24


class DeviceSimulator:
    """Gives each example its own frequency response, gain, self-noise, dynamic range compression and bandwidth."""

    def __init__(self, config: Simulation, frontend: FrontEnd) -> None:
        self._config, self._frontend = config, frontend
        self._is_magnitude = frontend.spectrum == "magnitude"
        self._centers_hz, filters = compute_band_centers(frontend), build_mel_filters(frontend)
        self._white_spectrum = filters.sum(0) ** (2 if self._is_magnitude else 1)
        # Noise fluctuates less in a band that averages more FFT bins. The analysis window correlates adjacent bins.
        bin_counts = filters.sum(0) ** 2 / np.maximum((filters**2).sum(0), _EPSILON)
        self._noise_deviation = np.maximum(bin_counts * frontend.window_size / frontend.fft_size / 1.9, 1) ** -0.5
        self._broad_basis, self._fine_basis = (
            CubicSpline(np.linspace(0, 1, count), np.eye(count), bc_type="clamped")(np.linspace(0, 1, frontend.bands)).T
            for count in (_BROAD_KNOT_COUNT, _FINE_KNOT_COUNT)
        )

    def __call__[Array: Any](self, energies: Array, rng: Generator) -> Array:
        """Return `energies`, shaped (examples, frames, bands), as random devices would record them."""
        if not self._config.probability:
            return energies
        namespace, count = array_namespace(energies), len(energies)
        power = energies * energies if self._is_magnitude else energies
        power = self._add_noise(power * _convert_like(self._sample_response(count, rng), power), rng)
        power = power * self._sample_compression_gain(power, rng)
        power *= _convert_like(self._sample_low_pass(count, rng), power)
        is_simulated = _convert_like(_sample_bernoulli(count, self._config.probability, rng), power) > 0
        simulated: Array = namespace.where(
            is_simulated, namespace.sqrt(power) if self._is_magnitude else power, energies
        )
        return simulated

    def _sample_response(self, count: int, rng: Generator) -> FloatArray:
        config, decibels = self._config, _sample_uniform(count, -20, 10, rng)
        for basis, deviation in ((self._broad_basis, config.broad_curve_db), (self._fine_basis, config.fine_curve_db)):
            decibels = decibels + rng.standard_normal((count, 1, len(basis))) @ basis * deviation
        cutoff_hz, exponent = _sample_log_uniform(count, 30, 600, rng), _sample_uniform(count, 2, 6, rng)
        attenuation = 1 + (cutoff_hz / self._centers_hz) ** exponent * _sample_bernoulli(count, config.low_cut, rng)
        return 10 ** (decibels / 10) / attenuation

    def _add_noise(self, power: Any, rng: Generator) -> Any:
        count, deviation = len(power), self._noise_deviation.astype(np.float32)
        spectrum = self._white_spectrum * (self._centers_hz / 1000) ** _sample_uniform(count, -1, 0.2, rng)
        spectrum *= 10 ** (-_sample_uniform(count, 10, 55, rng) / 10) / spectrum.mean(2, keepdims=True)
        spectrum *= _sample_bernoulli(count, self._config.noise, rng)
        # One draw serves the whole batch, since random numbers cost more than all other steps together.
        fluctuation = np.exp(rng.standard_normal(power.shape[1:], np.float32) * deviation - deviation**2 / 2)
        level = array_namespace(power).mean(power, axis=(1, 2), keepdims=True)
        return power + level * _convert_like(spectrum, power) * _convert_like(fluctuation, power)

    def _sample_compression_gain(self, power: Any, rng: Generator) -> Any:
        namespace, (count, frame_count, _) = array_namespace(power), power.shape
        lags = np.arange(frame_count) / (self._frontend.frame_rate * _sample_log_uniform(1, 0.02, 0.5, rng).item())
        decay = np.exp(-lags) * (lags < 10)  # The lags are in units of the release time.
        kernel = toeplitz(np.float32(np.arange(frame_count) == 0), np.float32(decay))
        level = namespace.mean(power, axis=2)
        envelope = (level @ _convert_like(kernel, power) / _convert_like(decay.cumsum(), power))[..., None]
        relative_threshold = _convert_like(10 ** (_sample_uniform(count, -30, 0, rng) / 10), power)
        threshold = namespace.mean(level, axis=1)[:, None, None] * relative_threshold + _EPSILON
        ratio = _sample_log_uniform(count, 1, 8, rng)
        slope = (1 / ratio - 1) * _sample_bernoulli(count, self._config.compression, rng)
        return namespace.clip(envelope / threshold, min=1.0) ** _convert_like(slope, power)

    def _sample_low_pass(self, count: int, rng: Generator) -> FloatArray:
        cutoff_hz, exponent = _sample_log_uniform(count, 3400, 18_000, rng), _sample_log_uniform(count, 4, 80, rng)
        attenuation = np.minimum((self._centers_hz / cutoff_hz) ** exponent, 1e10)
        return 1 / (1 + attenuation * _sample_bernoulli(count, self._config.high_cut, rng))


def limit_bandwidth(energies: Energies, frontend: FrontEnd, rng: Generator) -> Energies:
    """Empty the top bands of half of `energies`, shaped (examples, frames, bands), as a lower sample rate does."""
    cutoff_hz = _sample_log_uniform(len(energies), 3800, 12_000, rng)
    is_removed = (compute_band_centers(frontend) > cutoff_hz) * _sample_bernoulli(len(energies), 0.5, rng)
    return energies * np.where(is_removed, 1e-4 if frontend.spectrum == "magnitude" else 1e-8, 1).astype(np.float32)


def _convert_like(values: FloatArray, reference: Any) -> Any:
    """Return `values` in the array library, type and memory of `reference`."""
    return array_namespace(reference).asarray(values, dtype=reference.dtype, device=device(reference))


def _sample_uniform(count: int, low: float, high: float, rng: Generator) -> FloatArray:
    return rng.uniform(low, high, (count, 1, 1))


def _sample_log_uniform(count: int, low: float, high: float, rng: Generator) -> FloatArray:
    return np.exp(_sample_uniform(count, np.log(low), np.log(high), rng))


def _sample_bernoulli(count: int, probability: float, rng: Generator) -> FloatArray:
    return (rng.random((count, 1, 1)) < probability).astype(float)
