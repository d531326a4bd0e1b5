"""The window, sizes and mel filters of a front end at one sample rate."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import soxr

from hearabouts.audio.resampling import SHORT_FILTER_MAX_HZ, SHORT_FILTER_SOURCE_RATE, SHORT_FILTER_TARGET_RATE
from hearabouts.frontend.filters import build_analysis_window, build_mel_filters
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import FloatArray, Hertz

_BANDS_PER_BLOCK = 16
_MAX_OVERSAMPLING_FACTOR = 3  # Above this factor, the longer FFT costs more than resampling.


@dataclass(frozen=True)
class Analysis:
    window: FloatArray
    hop_size: int
    fft_size: int
    bin_count: int
    """The number of FFT bins that the filters use."""
    filter_blocks: list[tuple[slice, slice, FloatArray]]
    """The filter matrix as (bins, bands, weights) blocks along its diagonal. All other weights are zero.

    For a power spectrum, each bin has a row for its real part and one for its imaginary part.
    """


def select_analysis_rate(frontend: FrontEnd, source_rate: Hertz) -> Hertz:
    """Return the cheapest rate that gives the frame times and bin frequencies of `frontend.sample_rate`.

    Resampling to that rate costs twice as much as the rest of the front end.
    """
    target_rate, candidate_rates = frontend.sample_rate, [source_rate]
    is_short_filter_faster = SHORT_FILTER_TARGET_RATE / 2 < target_rate <= 2 * SHORT_FILTER_MAX_HZ
    if frontend.short_resampler and source_rate == SHORT_FILTER_SOURCE_RATE and is_short_filter_faster:
        candidate_rates.append(SHORT_FILTER_TARGET_RATE)
    sizes = (frontend.window_size / 2, frontend.hop_size, frontend.fft_size)
    for candidate_rate in candidate_rates:
        is_aligned = frontend.window_size % 2 == 0 and all(size * candidate_rate % target_rate == 0 for size in sizes)
        is_cheaper = target_rate < candidate_rate <= _MAX_OVERSAMPLING_FACTOR * target_rate
        if is_aligned and is_cheaper and not frontend.pre_emphasis:
            return candidate_rate
    return target_rate


@cache
def prepare_analysis(frontend: FrontEnd, sample_rate: Hertz) -> Analysis:
    window_size, hop_size, fft_size = (
        size * sample_rate // frontend.sample_rate
        for size in (frontend.window_size, frontend.hop_size, frontend.fft_size)
    )
    filters = build_mel_filters(frontend) * _compute_resampler_response(frontend, sample_rate, fft_size)[:, None]
    bin_count, filter_blocks = len(filters), []
    filters = filters.repeat(2 if frontend.spectrum == "power" else 1, axis=0)
    for first_band in range(0, frontend.bands, _BANDS_PER_BLOCK):
        bands = slice(first_band, first_band + _BANDS_PER_BLOCK)
        nonzero_bins = np.flatnonzero(filters[:, bands].any(axis=1))
        bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1) if len(nonzero_bins) else slice(0, 1)
        filter_blocks.append((bins, bands, filters[bins, bands].astype(np.float32)))
    return Analysis(build_analysis_window(frontend, window_size), hop_size, fft_size, bin_count, filter_blocks)


def _compute_resampler_response(frontend: FrontEnd, sample_rate: Hertz, fft_size: int) -> FloatArray:
    """Return the gain that resampling and its anti-aliasing filter would apply to each bin."""
    if sample_rate == frontend.sample_rate:
        return np.ones(1)
    impulse = (np.arange(16 * fft_size) == 8 * fft_size).astype(float)
    response = np.abs(np.fft.rfft(soxr.resample(impulse, sample_rate, frontend.sample_rate)))[::16]
    return response**2 if frontend.spectrum == "power" else response
