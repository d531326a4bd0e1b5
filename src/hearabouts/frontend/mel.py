"""Computing mel energies from a stream of samples."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import as_strided

from hearabouts.audio.mono import MonoStream
from hearabouts.audio.recording import Recording
from hearabouts.execution.job import Job
from hearabouts.execution.threads import prefetch_items
from hearabouts.frontend.analysis import Analysis, prepare_analysis, select_analysis_rate
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import Energies, Hertz, Samples, Seconds

_FFT_BATCH_SAMPLE_COUNT = 1 << 17  # The FFT's input and output then fit the CPU cache.
MAX_SILENT_PEAK_TO_PEAK = 2e-7  # Rounding error: two steps of 24-bit audio.
RESAMPLER_RIPPLE = 1e-5  # The resampler's error on a constant signal, as a fraction of that constant.
_MIN_PREFETCH_SECONDS: Seconds = 60.0


class MelStream:
    """Iterates over the mel energies of `recording`. Training and prediction both compute features through it."""

    def __init__(self, recording: Recording, frontend: FrontEnd, job: Job, channel: int | None = None) -> None:
        self._recording, self._frontend, self._job = recording, frontend, job
        self._sample_rate = select_analysis_rate(frontend, recording.sample_rate)
        self._samples = MonoStream(recording, self._sample_rate, channel, frontend.sample_rate / 2)
        self.quality_log = self._samples.quality_log
        self._has_ended = False

    @property
    def seconds(self) -> Seconds:
        """The duration read so far."""
        return self._samples.seconds

    def get_frame_time(self, frame_index: int) -> Seconds:
        """Return the time of a frame that has been read, or of the one after it, but at most the recording's end."""
        seconds = frame_index * self._frontend.hop_size / self._frontend.sample_rate
        return seconds if self._recording.is_live and not self._has_ended else min(seconds, self.seconds)

    def mute_late_faults(self, start_frame: int, frames: Energies) -> Energies:
        """Return `frames`, which begin at `start_frame`, with zeros where live audio turned out to have no signal."""
        frontend = self._frontend
        for start, end in self._samples.late_faults:
            if end * frontend.frame_rate > start_frame:
                centers = (start_frame + np.arange(len(frames))[:, None]) * frontend.hop_size
                start_times = (centers - frontend.window_size // 2) / frontend.sample_rate
                frames = frames * ((start_times < start) | (start_times >= end))
        return frames

    def __iter__(self) -> Iterator[Energies]:
        if self._recording.stated_seconds <= _MIN_PREFETCH_SECONDS or self._job.cpu_count == 1:
            yield from iter_mel_energies(self._iter_samples(), self._frontend, self._sample_rate)
            return
        # Decoding, the front end and the caller run concurrently.
        with (
            closing(prefetch_items(self._iter_samples())) as samples,
            closing(prefetch_items(iter_mel_energies(samples, self._frontend, self._sample_rate))) as energies,
        ):
            yield from energies

    def _iter_samples(self) -> Iterator[Samples]:
        for block in self._job.iter_until_cancelled(self._samples):
            self._job.fraction_done = min(self.seconds / (self._recording.stated_seconds or np.inf), 1)
            yield block
        self._has_ended = True


def iter_mel_energies(
    blocks: Iterable[Samples], frontend: FrontEnd, sample_rate: Hertz | None = None
) -> Iterator[Energies]:
    """Yield the mel energies of `blocks`, which are at `sample_rate`, or by default at `frontend.sample_rate`.

    Frame `t` is centered on sample `t * hop_size`, and `n` samples give `ceil(n / hop_size)` frames. The result does
    not depend on the block boundaries.
    """
    analysis = prepare_analysis(frontend, sample_rate or frontend.sample_rate)
    window_size, hop_size = len(analysis.window), analysis.hop_size
    pad_blocks = _pad_by_reflection if frontend.padding == "reflect" else _pad_with_zeros
    buffer = np.zeros(0, np.float32)
    emphasized_blocks = _apply_pre_emphasis(blocks, frontend.pre_emphasis)
    for block in pad_blocks(emphasized_blocks, (window_size + 1) // 2, window_size // 2 - 1):
        buffer = np.concatenate([buffer, block])
        if (frame_count := (len(buffer) - window_size) // hop_size + 1) > 0:
            yield _compute_energies(buffer, frame_count, frontend, analysis)
            buffer = buffer[frame_count * hop_size :]


def _pad_with_zeros(blocks: Iterable[Samples], start_count: int, end_count: int) -> Iterator[Samples]:
    yield np.zeros(start_count, np.float32)
    yield from blocks
    yield np.zeros(end_count, np.float32)


def _pad_by_reflection(blocks: Iterable[Samples], start_count: int, end_count: int) -> Iterator[Samples]:
    """Stream `np.pad(samples, (start_count, end_count), "reflect")`. Requires `end_count <= start_count`."""
    iterator, tail = iter(blocks), np.zeros(0, np.float32)
    while len(tail) <= start_count and (block := next(iterator, None)) is not None:
        tail = np.concatenate([tail, block])
    if not len(tail):
        return
    yield np.pad(tail, (start_count, 0), "reflect")
    for block in iterator:
        yield block
        tail = np.concatenate([tail[-end_count - 1 :], block[-end_count - 1 :]])
    yield np.pad(tail, (0, end_count), "reflect")[len(tail) :]


def _apply_pre_emphasis(blocks: Iterable[Samples], coefficient: float) -> Iterator[Samples]:
    if not coefficient:
        yield from blocks
        return
    previous_sample = np.zeros(1, np.float32)
    for block in blocks:
        extended_block = np.concatenate([previous_sample, block])
        previous_sample = extended_block[-1:]
        yield block - np.float32(coefficient) * extended_block[:-1]


def _compute_energies(samples: Samples, frame_count: int, frontend: FrontEnd, analysis: Analysis) -> Energies:
    window_size, hop_size = len(analysis.window), analysis.hop_size
    frames = as_strided(samples, (frame_count, window_size), (hop_size * samples.itemsize, samples.itemsize))
    energies = np.empty((frame_count, frontend.bands), np.float32)
    batch_size = max(_FFT_BATCH_SAMPLE_COUNT // analysis.fft_size, 1)
    padded_frames = np.zeros((min(batch_size, frame_count), analysis.fft_size), np.float32)
    for start in range(0, frame_count, batch_size):
        batch = frames[start : start + batch_size]
        np.multiply(batch, analysis.window, out=padded_frames[: len(batch), :window_size])
        spectrum = scipy.fft.rfft(padded_frames[: len(batch)])
        if frontend.spectrum == "power":  # The filters add the squared real and imaginary parts.
            spectrum = np.square(spectrum.view(np.float32), out=spectrum.view(np.float32))
        else:
            spectrum = np.abs(spectrum[:, : analysis.bin_count])
        for bins, bands, weights in analysis.filter_blocks:
            np.matmul(spectrum[:, bins], weights, out=energies[start : start + batch_size, bands])
    _zero_silent_frames(energies, frames)
    return energies


def _zero_silent_frames(energies: Energies, frames: Samples) -> None:
    tolerances = MAX_SILENT_PEAK_TO_PEAK + RESAMPLER_RIPPLE * np.abs(frames[:, 0])
    # Comparing two samples excludes nearly every frame, which avoids a pass over all samples.
    candidate_indices = np.flatnonzero(np.abs(frames[:, 0] - frames[:, -1]) <= tolerances)
    is_constant = np.ptp(frames[candidate_indices], axis=1) <= tolerances[candidate_indices]
    energies[candidate_indices[is_constant]] = 0
