"""The analysis window and the mel filters."""

import numpy as np

from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import FloatArray

# Slaney's scale is linear up to 1 kHz, which is mel 15, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


def compute_band_edges(frontend: FrontEnd) -> FloatArray:
    """Return the edges in hertz. Band `i` starts at edge `i`, peaks at `i + 1` and ends at `i + 2`."""
    limits_hz, edge_count = np.array([frontend.lowest_hz, frontend.effective_highest_hz]), frontend.bands + 2
    if frontend.mel_scale == "htk":
        return np.geomspace(700 + limits_hz[0], 700 + limits_hz[1], edge_count) - 700
    linear_mels = np.minimum(limits_hz, _KNEE_HZ) * _KNEE_MEL / _KNEE_HZ
    lowest_mel, highest_mel = linear_mels + np.log(np.maximum(limits_hz / _KNEE_HZ, 1)) / _LOG_STEP
    mels = np.linspace(lowest_mel, highest_mel, edge_count)
    logarithmic_hz = _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MEL))
    return np.where(mels < _KNEE_MEL, mels * _KNEE_HZ / _KNEE_MEL, logarithmic_hz)


def compute_band_centers(frontend: FrontEnd) -> FloatArray:
    return compute_band_edges(frontend)[1:-1]


def build_mel_filters(frontend: FrontEnd) -> FloatArray:
    """Return the triangular filters' weights, shaped (FFT bins, bands)."""
    edges = compute_band_edges(frontend)
    bin_hz = np.fft.rfftfreq(frontend.fft_size, 1 / frontend.sample_rate)[:, None]
    start, peak, end = edges[:-2], edges[1:-1], edges[2:]
    triangles = np.minimum((bin_hz - start) / (peak - start), (end - bin_hz) / (end - peak)).clip(min=0)
    return triangles * (2 / (end - start) if frontend.equal_area else 1)


def build_analysis_window(frontend: FrontEnd, size: int) -> FloatArray:
    """Return the periodic form of `frontend.window`, with `size` samples."""
    window_function = np.hanning if frontend.window == "hann" else np.hamming
    return window_function(size + 1)[:-1].astype(np.float32)
