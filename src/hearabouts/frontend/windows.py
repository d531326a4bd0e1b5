"""Splitting a sequence of frames into the fixed-length windows that a network takes."""

from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from hearabouts.types import Energies, FloatArray

MAX_IGNORED_TAIL_FRACTION = 0.1  # of a window


def compute_nonsilent_mask(energies: Energies) -> NDArray[np.bool_]:
    """Return True for each frame that is not digital silence."""
    return np.asarray(energies.any(axis=-1))


def drop_silent_frames(energies: Energies) -> Energies:
    is_nonsilent = compute_nonsilent_mask(energies)
    return energies if is_nonsilent.all() else energies[is_nonsilent]


def repeat_pad_frames(energies: Energies, frame_count: int) -> Energies:
    """Repeat `energies` up to `frame_count` frames. Zero padding would resemble a quiet scene."""
    return energies if len(energies) == frame_count else np.resize(energies, (frame_count, energies.shape[1]))


def iter_windows(
    blocks: Iterable[Energies], frame_count: int, hop: int, max_ignored_fraction: float = MAX_IGNORED_TAIL_FRACTION
) -> Iterator[tuple[int, Energies]]:
    """Yield the start frame and the energies of a window of `frame_count` frames every `hop` frames.

    If more than `max_ignored_fraction` of a window remains, a last window ends with the clip. A clip shorter than
    `frame_count` is yielded whole, without padding.
    """
    buffer: Energies | None = None
    next_start = previous_end = 0  # Both are indices into `buffer`.
    buffer_start = 0
    for block in blocks:
        buffer = block if buffer is None else np.concatenate([buffer, block])
        while next_start + frame_count <= len(buffer):
            yield buffer_start + next_start, buffer[next_start : next_start + frame_count]
            next_start, previous_end = next_start + hop, next_start + frame_count
        dropped_count = max(previous_end - frame_count, 0)
        buffer, buffer_start = buffer[dropped_count:], buffer_start + dropped_count
        next_start, previous_end = next_start - dropped_count, previous_end - dropped_count
    if (
        buffer is not None
        and len(buffer)
        and (not previous_end or len(buffer) - previous_end > max_ignored_fraction * frame_count)
    ):
        yield buffer_start + max(len(buffer) - frame_count, 0), buffer[-frame_count:]


def iter_weighted_batches(
    blocks: Iterable[Energies], frame_count: int, hop: int, *, keep_silence: bool, batch_size: int = 8
) -> Iterator[tuple[Energies, FloatArray]]:
    """Yield batches of up to `batch_size` windows, and each window's weight: its fraction of non-silent frames."""
    windows = iter_windows(blocks if keep_silence else map(drop_silent_frames, blocks), frame_count, hop)
    nonsilent_windows = (repeat_pad_frames(window, frame_count) for _, window in windows if window.any())
    for batch in map(np.stack, batched(nonsilent_windows, batch_size, strict=False)):
        yield batch, compute_nonsilent_mask(batch).mean(axis=1)
