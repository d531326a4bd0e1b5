"""Regrouping decoded chunks of any length into blocks of whole seconds."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hearabouts.audio.recorder_header import RecorderHeader
from hearabouts.types import Hertz, Samples, Seconds

_BLOCK_SAMPLE_COUNT = 1 << 19
_MAX_BLOCK_SECONDS = 16


class DecodedChunk(NamedTuple):
    samples: Samples
    """Shaped (frames, channels)."""
    sample_rate: Hertz
    stated_seconds: Seconds
    """The duration in the header, or 0."""
    header: RecorderHeader = RecorderHeader()


def compute_block_frame_count(sample_rate: Hertz, channel_count: int) -> int:
    """Return a whole number of seconds, in frames, that amortizes Python's overhead and fits the CPU cache."""
    return sample_rate * min(max(_BLOCK_SAMPLE_COUNT // (sample_rate * channel_count), 1), _MAX_BLOCK_SECONDS)


def regroup_chunks(chunks: Iterable[Samples], block_frame_count: int) -> Iterator[Samples]:
    """Yield blocks of `block_frame_count` frames, and a shorter last one."""
    pending_chunks: list[Samples] = []
    missing_count = block_frame_count
    for chunk in chunks:
        while len(chunk) >= missing_count:
            yield np.concatenate([*pending_chunks, chunk[:missing_count]]) if pending_chunks else chunk[:missing_count]
            pending_chunks, chunk, missing_count = [], chunk[missing_count:], block_frame_count
        if len(chunk):
            pending_chunks.append(chunk)
            missing_count -= len(chunk)
    if pending_chunks:
        yield np.concatenate(pending_chunks) if len(pending_chunks) > 1 else pending_chunks[0]


def iter_growing_seconds(chunks: Iterable[Samples], sample_rate: Hertz) -> Iterator[tuple[Samples, bool]]:
    """After each chunk, yield all that has arrived of the current second, and whether that second is complete."""
    second = None
    for chunk in chunks:
        while len(chunk):
            missing_count = sample_rate - (0 if second is None else len(second))
            second = chunk[:missing_count] if second is None else np.concatenate([second, chunk[:missing_count]])
            chunk, is_complete = chunk[missing_count:], len(second) == sample_rate
            yield second, is_complete
            second = None if is_complete else second
    if second is not None:
        yield second, True


def split_seconds(samples: Samples, sample_rate: Hertz) -> list[Samples]:
    """Return views with a row for each second of `samples`: one of the whole seconds, and one of a shorter last one."""
    whole_size = len(samples) // sample_rate * sample_rate
    views = (samples[:whole_size].reshape(-1, sample_rate, *samples.shape[1:]), samples[None, whole_size:])
    return [view for view in views if view.size]


def create_silence(frame_count: int, channel_count: int) -> Samples:
    """Return a read-only view of zeros, whose memory does not depend on `frame_count`."""
    return np.broadcast_to(np.float32(0), (frame_count, channel_count))
