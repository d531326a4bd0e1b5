"""Opening an audio file or an array as a stream of multichannel blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hearabouts.audio.blocks import DecodedChunk, compute_block_frame_count, regroup_chunks
from hearabouts.audio.decoding import decode_source, validate_duration
from hearabouts.audio.recorder_header import RecorderHeader
from hearabouts.audio.sources import AudioSource, get_source_name
from hearabouts.errors import AudioError
from hearabouts.types import Hertz, Samples, Seconds

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000
MAX_CHANNEL_COUNT = 64
_MAX_LEADING_CHANNEL_COUNT = 2

# Freeing a block this large raises glibc's mmap threshold, so that smaller blocks are reused. Otherwise each file's
# memory would be unmapped and faulted in again, which takes a third of the time. The pages are never touched.
np.empty(30 << 20, np.uint8)


@dataclass
class Recording:
    """Audio that can be iterated over once. Unless it is live, every block but the last is whole seconds long."""

    name: str
    sample_rate: Hertz
    channel_count: int
    blocks: Iterator[Samples]
    stated_seconds: Seconds = 0.0
    """The duration in the header, which may be wrong, or 0 if the header has none."""
    continuations: Iterable[Recording] = ()
    """The audio after `blocks`: one recording per change of sample rate or channel count. Read them in order."""
    is_live: bool = False
    """Whether `blocks` yields samples as they arrive, in any number."""
    header: RecorderHeader = field(default_factory=RecorderHeader)

    def __post_init__(self) -> None:
        if not MIN_SAMPLE_RATE <= self.sample_rate <= MAX_SAMPLE_RATE:
            raise AudioError(
                self.name,
                f"a sample rate of {self.sample_rate} Hz is outside "
                f"{MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,} Hz; check the sample rate, or resample",
            )
        if not 1 <= self.channel_count <= MAX_CHANNEL_COUNT:
            raise AudioError(
                self.name, f"has {self.channel_count} channels; reduce them to between 1 and {MAX_CHANNEL_COUNT}"
            )


def open_file(source: AudioSource) -> Recording:
    """Open an audio file of any supported format from its path, its bytes or a binary file object.

    A file object is read from its current position to its end, and is never closed. It must stay open until the
    blocks have been read. One without fast seeking, such as a pipe or a zip member, is copied to a temporary file.
    """
    name = get_source_name(source)

    def iter_recordings() -> Iterator[Recording]:
        seconds = 0.0

        def iter_samples(chunks: Iterable[DecodedChunk]) -> Iterator[Samples]:
            nonlocal seconds
            for chunk in chunks:
                seconds += len(chunk.samples) / chunk.sample_rate
                validate_duration(name, seconds)  # A gap is one chunk, so it is refused before it is processed.
                yield chunk.samples

        for (sample_rate, channel_count), chunks in groupby(decode_source(source), _get_chunk_format):
            first_chunk = next(chunks)
            samples = iter_samples(chain([first_chunk], chunks))  # noqa: B031 - continues after the first
            blocks = regroup_chunks(samples, compute_block_frame_count(sample_rate, channel_count))
            yield Recording(
                name, sample_rate, channel_count, blocks, first_chunk.stated_seconds, header=first_chunk.header
            )

    recordings = iter_recordings()
    if (recording := next(recordings, None)) is None:
        raise AudioError(name, "contains no samples; check that it plays")
    return replace(recording, continuations=recordings)


def _get_chunk_format(chunk: DecodedChunk) -> tuple[Hertz, int]:
    return chunk.sample_rate, chunk.samples.shape[1]


def open_array(array: ArrayLike, sample_rate: Hertz, *, is_channel_selected: bool = False) -> Recording:
    """Open `array`, which has floats with full scale 1 or PCM integers.

    Its shape is (frames,), (frames, channels), (1, frames) or (2, frames). More than two rows are more likely to be
    clips than channels, and are accepted only if `is_channel_selected`.
    """
    samples = _validate_samples(array)
    kind, sample_bytes = samples.dtype.kind, samples.dtype.itemsize
    samples = samples.reshape(len(samples), -1)
    if samples.shape[0] < samples.shape[1]:
        if len(samples) > _MAX_LEADING_CHANNEL_COUNT and not is_channel_selected:
            raise AudioError(
                "samples",
                f"shape {samples.shape} may be {len(samples)} clips or {len(samples)} channels; pass clips to "
                f"Model.predict_batch, or multichannel audio as samples.T, shaped (frames, channels)",
            )
        samples = samples.T

    def scale_block(block: Samples) -> Samples:
        block = block.astype(np.float32, copy=False)
        return block if kind == "f" else block / np.float32(2 ** (8 * sample_bytes - 1)) - np.float32(kind == "u")

    if not (isinstance(sample_rate, Real) and sample_rate >= 1 and sample_rate % 1 == 0):
        raise AudioError(
            "samples", f"sample_rate must be a positive integer, got {sample_rate!r}; pass one such as 48_000"
        )
    sample_rate, (frame_count, channel_count) = int(sample_rate), samples.shape
    validate_duration("samples", seconds := frame_count / sample_rate)
    blocks = regroup_chunks([samples], compute_block_frame_count(sample_rate, channel_count))
    return Recording("samples", sample_rate, channel_count, map(scale_block, blocks), seconds)


def _validate_samples(array: ArrayLike) -> NDArray[Any]:
    batch_remedy = "pass several clips to Model.predict_batch"
    try:
        samples = np.asarray(array)
    except ValueError as error:
        raise AudioError("samples", f"got sequences of unequal length; {batch_remedy}") from error
    except (TypeError, RuntimeError) as error:  # a tensor on a GPU, or one that requires a gradient
        raise AudioError("samples", f"cannot convert {type(array).__name__} to a NumPy array: {error}") from error
    kind = samples.dtype.kind
    if kind in "OSUT":
        raise AudioError(
            "samples",
            f"expected one path or a numeric array, got a non-numeric {type(array).__name__}; "
            "pass several paths to Model.predict_files",
        )
    is_supported_type = kind == "f" or (kind in "iu" and samples.dtype.itemsize <= 4)
    if samples.ndim not in (1, 2) or not samples.size or not is_supported_type:
        remedy = "pass floats or 8 to 32-bit PCM, shaped (frames,) or (frames, channels)"
        remedy += f", or {batch_remedy}" if samples.ndim > 2 else ""
        raise AudioError("samples", f"got {samples.dtype} shaped {samples.shape}; {remedy}")
    return samples
