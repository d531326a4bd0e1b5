"""Simulate recording devices on waveforms, for synthetic data and for validation."""

from dataclasses import dataclass

import numpy as np
import scipy.fft

from hearabouts.types import FloatArray, Hertz


@dataclass(frozen=True)
class Recorder:
    """A simulated recording device. Its processing stages apply in the order of the fields."""

    low_cut_hz: float = 10.0
    high_cut_hz: float = 1e5
    resonances: tuple[tuple[float, float, float], ...] = ()
    """Each as (center in hertz, width in octaves, gain in decibels)."""
    gain_db: float = 0.0
    noise_dbfs: float = -100.0
    compression: float = 1.0
    """The dynamic range compression ratio."""

    @classmethod
    def create_random(cls, rng: np.random.Generator) -> Recorder:
        def sample_log_uniform(low: float, high: float) -> float:
            return float(np.exp(rng.uniform(np.log(low), np.log(high))))

        resonances = tuple(
            (sample_log_uniform(100, 12_000), sample_log_uniform(0.15, 1.5), rng.normal(0, 7)) for _ in range(5)
        )
        return cls(
            sample_log_uniform(30, 500),
            sample_log_uniform(3500, 20_000),
            resonances,
            rng.uniform(-15, 5),
            rng.uniform(-80, -55),
            sample_log_uniform(1, 4),
        )

    def record_waveform(self, samples: FloatArray, sample_rate: Hertz, rng: np.random.Generator) -> FloatArray:
        """Return `samples` as this device would record them, with its noise drawn from `rng`."""
        fft_size = scipy.fft.next_fast_len(len(samples), real=True)
        frequencies_hz = np.maximum(np.fft.rfftfreq(fft_size, 1 / sample_rate), 1)
        response_db = self.gain_db - 10 * np.log10(
            (1 + (self.low_cut_hz / frequencies_hz) ** 4) * (1 + (frequencies_hz / self.high_cut_hz) ** 16)
        )
        for center_hz, width_octaves, gain_db in self.resonances:
            response_db += gain_db * np.exp(-0.5 * (np.log2(frequencies_hz / center_hz) / width_octaves) ** 2)
        waveform = scipy.fft.irfft(scipy.fft.rfft(samples, fft_size) * 10 ** (response_db / 20), fft_size)[
            : len(samples)
        ]
        waveform += rng.normal(0, 10 ** (self.noise_dbfs / 20), len(waveform))
        block_starts = np.arange(0, len(waveform), sample_rate // 10)
        block_rms = np.sqrt(np.add.reduceat(waveform**2, block_starts) / np.diff(block_starts, append=len(waveform)))
        gain = np.maximum(block_rms / np.median(block_rms), 1) ** (1 / self.compression - 1)
        return np.clip(waveform * np.interp(np.arange(len(waveform)), block_starts + sample_rate // 20, gain), -1, 1)
