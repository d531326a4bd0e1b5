"""Spectrograms as JPEG images, without axes."""

import io

import numpy as np
from matplotlib import colormaps
from PIL import Image

from hearabouts.audio.excerpts import EXCERPT_SAMPLE_RATE
from hearabouts.audio.recording import Recording
from hearabouts.execution.job import Job
from hearabouts.frontend.filters import build_mel_filters
from hearabouts.frontend.mel import MelStream, iter_mel_energies
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import FloatArray, Samples

_MIN_RANGE_DB, _MAX_RANGE_DB = 40, 70
_MAX_COLUMN_COUNT = 2048
# The pre-emphasis keeps rumble from taking the whole range of colors.
_DISPLAY_FRONTEND = FrontEnd(EXCERPT_SAMPLE_RATE, 1024, 1024, 400, pre_emphasis=0.9, bands=128, highest_hz=12_000.0)


def draw_spectrogram(energies: FloatArray, frontend: FrontEnd) -> bytes:
    decibels, buffer = compute_density_db(energies, frontend), io.BytesIO()
    min_db, max_db = np.percentile(decibels, [1, 99.9]) if energies.any() else (-np.inf, 0)
    range_db = np.clip(max_db - min_db + 10, _MIN_RANGE_DB, _MAX_RANGE_DB)
    colors = colormaps["magma"](1 + (decibels.T[::-1] - max_db) / range_db, bytes=True)
    Image.fromarray(colors[..., :3]).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def draw_excerpt(samples: Samples) -> bytes:
    """Draw the result of `read_excerpt`."""
    blocks = list(iter_mel_energies([samples if len(samples) else np.zeros(1, np.float32)], _DISPLAY_FRONTEND))
    return draw_spectrogram(np.concatenate(blocks), _DISPLAY_FRONTEND)


def draw_recording(recording: Recording, job: Job) -> bytes:
    """Draw all of `recording` in constant memory. Whenever there are too many columns, each two become one."""
    sums, frame_count, stride = np.zeros((_MAX_COLUMN_COUNT, _DISPLAY_FRONTEND.bands)), 0, 1
    for block in MelStream(recording, _DISPLAY_FRONTEND, job):
        while frame_count + len(block) > stride * _MAX_COLUMN_COUNT:
            sums, stride = np.concatenate([sums[::2] + sums[1::2], 0 * sums[::2]]), 2 * stride
        columns, starts = np.unique((frame_count + np.arange(len(block))) // stride, return_index=True)
        sums[columns] += np.add.reduceat(block, starts)
        frame_count += len(block)
    return draw_spectrogram(sums[: max(frame_count // stride, 1)], _DISPLAY_FRONTEND)


def compute_density_db(energies: FloatArray, frontend: FrontEnd) -> FloatArray:
    """Return `energies` in decibels per FFT bin, so that white noise is flat whatever the filters' widths."""
    density = energies / np.maximum(build_mel_filters(frontend).sum(axis=0), 1e-9)
    return frontend.to_decibels(np.maximum(density, max(density.max() * 1e-12, 1e-30)))
