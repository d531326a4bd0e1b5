"""Changing the sample rate of a stream: with soxr, or with a shorter filter where only lower frequencies are used."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from hearabouts.types import FloatArray, Hertz, Samples

SHORT_FILTER_SOURCE_RATE, SHORT_FILTER_TARGET_RATE, SHORT_FILTER_MAX_HZ = 44_100, 42_000, 16_000
"""Between these rates, only what lies above 26 kHz can alias to below 16 kHz, so a filter of 36 taps attenuates it by
120 dB, as soxr's does. It takes a third of the time."""

_INPUT_STEP, _OUTPUT_STEP = 42, 40  # samples in one row of the matrix product
_HALF_TAP_COUNT, _KAISER_BETA = 18, 12.3
_ROW_SIZE, _BATCH_ROW_COUNT = _INPUT_STEP + 2 * _HALF_TAP_COUNT, 1024


def resample_blocks(
    blocks: Iterable[Samples], source_rate: Hertz, target_rate: Hertz, max_hz: float = np.inf
) -> Iterator[Samples]:
    """Yield the mono `blocks` at `target_rate`. Frequencies above `max_hz` may be attenuated or aliased."""
    rates = (source_rate, target_rate)
    if source_rate == target_rate:
        yield from blocks
    elif rates == (SHORT_FILTER_SOURCE_RATE, SHORT_FILTER_TARGET_RATE) and max_hz <= SHORT_FILTER_MAX_HZ:
        yield from _apply_short_filter(blocks)
    else:
        resampler = soxr.ResampleStream(*rates, 1, "float32")
        yield from map(resampler.resample_chunk, blocks)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _apply_short_filter(blocks: Iterable[Samples]) -> Iterator[Samples]:
    buffer, end_padding = np.zeros(_HALF_TAP_COUNT, np.float32), np.zeros(_ROW_SIZE, np.float32)
    for block in chain(blocks, [end_padding]):
        remaining_count = round((len(buffer) - _HALF_TAP_COUNT) * _OUTPUT_STEP / _INPUT_STEP)
        if len(buffer := np.concatenate([buffer, block])) < _ROW_SIZE:
            continue
        rows = sliding_window_view(buffer, _ROW_SIZE)[::_INPUT_STEP]
        outputs = np.empty((len(rows), _OUTPUT_STEP), np.float32)
        for start in range(0, len(rows), _BATCH_ROW_COUNT):  # BLAS takes no overlapping rows, so they are copied.
            batch = slice(start, start + _BATCH_ROW_COUNT)
            np.matmul(rows[batch].copy(), _build_short_filter(), out=outputs[batch])
        yield outputs.ravel()[: remaining_count if block is end_padding else None]
        buffer = buffer[len(rows) * _INPUT_STEP :]


@cache
def _build_short_filter() -> FloatArray:
    """Return a column of weights for each output of a row: a sinc function under a Kaiser window."""
    ratio = _OUTPUT_STEP / _INPUT_STEP
    offsets = np.arange(_ROW_SIZE)[:, None] - _HALF_TAP_COUNT - np.arange(_OUTPUT_STEP) / ratio
    support = np.maximum(1 - (offsets / _HALF_TAP_COUNT) ** 2, 0)
    weights = np.sinc(ratio * offsets) * np.i0(_KAISER_BETA * np.sqrt(support)) * (support > 0)
    return (weights / weights.sum(0)).astype(np.float32)
