"""AudioMoth's triggered files, in which one block of samples stands for each stretch below the trigger level.

Such a block lies at a multiple of 512 bytes in the file. Its first 32 samples are 1 or -1, for the bits of the number
of blocks that it replaces, lowest first. Its other samples are 0.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from hearabouts.audio.blocks import DecodedChunk, create_silence

_BLOCK_SIZE, _BIT_COUNT, _SAMPLE_BYTES = 256, 32, 2  # The first is in samples.
_TRIGGERED_NAME = re.compile(r"\d{6}T(?![^\W_])")


def may_be_triggered(file_name: str, device: str) -> bool:
    return bool(_TRIGGERED_NAME.search(file_name)) or "AudioMoth" in device


def expand_trigger_gaps(chunks: Iterable[DecodedChunk], data_offset: int) -> Iterator[DecodedChunk]:
    """Yield `chunks`, which start at byte `data_offset` of their file, with digital silence for each encoded block."""
    unaligned_count, remainder = -data_offset // _SAMPLE_BYTES % _BLOCK_SIZE, None
    for chunk in chunks:
        if remainder and (remainder.sample_rate, 1) != (chunk.sample_rate, chunk.samples.shape[1]):
            yield remainder
            remainder = None
        if chunk.samples.shape[1] > 1:
            yield chunk
            continue
        samples = np.concatenate([remainder.samples, chunk.samples]) if remainder else chunk.samples
        end = max(len(samples) - (len(samples) - unaligned_count) % _BLOCK_SIZE, 0)
        blocks, start = samples[unaligned_count:end].reshape(-1, _BLOCK_SIZE), 0
        for index in np.flatnonzero((np.abs(blocks[:, 0]) == 2.0**-15) & (blocks[:, -1] == 0)):
            bits, padding = np.split(blocks[index] * 2**15, [_BIT_COUNT])
            block_count = int(np.packbits(bits > 0, bitorder="little").view("<u4")[0])
            if block_count and (np.abs(bits) == 1).all() and not padding.any():
                block_start = unaligned_count + int(index) * _BLOCK_SIZE
                yield chunk._replace(samples=samples[start:block_start])
                yield chunk._replace(samples=create_silence(block_count * _BLOCK_SIZE, 1))
                start = block_start + _BLOCK_SIZE
        yield chunk._replace(samples=samples[start:end])
        remainder, unaligned_count = chunk._replace(samples=samples[end:]), 0 if end else unaligned_count
    if remainder:
        yield remainder
