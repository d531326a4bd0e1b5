"""Decoding headerless PCM, and distinguishing it from other data."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import soundfile

from hearabouts.audio.byte_range import ByteRange
from hearabouts.types import FloatArray, Hertz, Samples

_SAMPLE_BYTES = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_SAMPLE_BYTES |= dict.fromkeys(("PCM_U8", "PCM_S8", "ULAW", "ALAW"), 1)
_WINDOW_BYTES = 1 << 15
_WINDOW_COUNT = 5
_MAX_ROUGHNESS_RATIO = 0.9
_MAX_FLOAT_GAIN = 100.0  # over full scale, or over the peak before the stated end if that is higher
_MIN_FLOAT_PEAK = 2.0**-32  # below one step of 32-bit PCM
_LOUD_LEVEL, _MAX_REPEATED_FRACTION = 0.1, 0.95
_MIN_PADDING_RUN_BYTES = 256
_MAX_DC_OFFSET, _MAX_SKEWNESS = 0.05, 1.0
_CLIPPING_LEVEL, _MIN_CLIPPED_FRACTION = 0.97, 0.15  # Random bytes have a fraction of 0.03.
_CONTROL_BYTES, _MAX_NON_TEXT_FRACTION = bytes({*range(32), 127} - {*b"\t\n\r"}), 0.05
# In noise of any level, under 2 % of 16-bit samples are zeros followed by more than 16 steps.
_MIN_JUMP, _MAX_JUMP_FRACTION = 16 / 2**15, 0.03
# Total variation distances between byte histograms, beyond what sampling explains.
_SAME_DISTRIBUTION_DISTANCE, _MAX_SIMILAR_DISTANCE = 0.02, 0.45


@dataclass(frozen=True)
class PcmFormat:
    """The layout of headerless samples. `subtype` and `endian` take soundfile's values."""

    sample_rate: Hertz
    channel_count: int
    subtype: str
    endian: str = "LITTLE"

    @property
    def frame_bytes(self) -> int:
        return self.channel_count * _SAMPLE_BYTES[self.subtype]

    def open_raw(self, source: IO[bytes] | ByteRange) -> soundfile.SoundFile:
        return soundfile.SoundFile(source, "r", self.sample_rate, self.channel_count, self.subtype, self.endian, "RAW")

    def decode_bytes(self, raw_bytes: bytes) -> Samples:
        with self.open_raw(io.BytesIO(raw_bytes)) as file:
            return file.read(dtype="float32", always_2d=True)


def read_pcm_format(content: ByteRange) -> PcmFormat | None:
    """Return the format in the header of `content`, or None if it is compressed or libsndfile cannot read it."""
    try:
        with soundfile.SoundFile(content.slice_bytes()) as file:
            is_big_endian = file.format in ("AIFF", "CAF", "AU")
            endian = file.endian if file.endian != "FILE" else "BIG" if is_big_endian else "LITTLE"
            is_pcm = file.format != "FLAC" and file.subtype in _SAMPLE_BYTES
            return PcmFormat(file.samplerate, file.channels, file.subtype, endian) if is_pcm else None
    except soundfile.SoundFileError:
        return None


def iter_wav_integers(
    content: ByteRange, offsets: range, pcm_format: PcmFormat, block_frame_count: int
) -> Iterator[Samples]:
    """Yield the 16 or 24-bit little-endian samples at `offsets`, as libsndfile would but several times as fast."""
    sample_bytes, frame_bytes = _SAMPLE_BYTES[pcm_format.subtype], pcm_format.frame_bytes
    lead_bytes = sample_bytes % 2  # A 24-bit sample is the top of a 32-bit word that starts a byte earlier.
    for start in offsets[:: block_frame_count * frame_bytes]:
        raw_bytes = content.read_at(
            start - lead_bytes, min(block_frame_count * frame_bytes, offsets.stop - start) + lead_bytes
        )
        sample_count = max(len(raw_bytes) - lead_bytes, 0) // frame_bytes * pcm_format.channel_count
        words = np.ndarray(sample_count, f"<i{sample_bytes + lead_bytes}", raw_bytes, strides=sample_bytes)
        samples = np.empty(sample_count, np.float32)
        np.right_shift(words, 8 * lead_bytes, out=samples, casting="unsafe")
        samples *= np.float32(2.0 ** (1 - 8 * sample_bytes))
        yield samples.reshape(-1, pcm_format.channel_count)


def has_samples_after(data: ByteRange, stated_size: int, pcm_format: PcmFormat | None) -> bool:
    """Return whether the bytes of `data` past `stated_size` are samples, and not padding or appended data.

    A recorder that updates its header periodically and loses power leaves a valid file followed by samples, so only
    the bytes themselves can decide.
    """
    if not stated_size:
        return True
    frame_bytes = pcm_format.frame_bytes if pcm_format else 1
    window_size = _WINDOW_BYTES - _WINDOW_BYTES % frame_bytes
    reference = data.read_at(max(stated_size - window_size, 0), min(stated_size, window_size))
    start = skip_padding(data, stated_size - stated_size % frame_bytes, window_size)  # Also skips silence.
    step = max((data.size - start) // (_WINDOW_COUNT * window_size), 1) * window_size
    windows = [data.read_at(offset, window_size) for offset in range(start, data.size, step)[:_WINDOW_COUNT]]
    windows = [window for window in windows if not _is_padding(window)]
    is_similar = [_has_similar_bytes(window, reference) for window in windows]
    if any(is_similar[:1]):  # The recording continues, whatever follows it.
        return True
    # The histogram of compressed silence does not predict that of other compressed audio.
    is_reference_silent = bool(_compute_histogram(reference).max() > 0.9)
    audio_count = sum(
        is_window_similar or (_is_pcm(window, reference, pcm_format) if pcm_format else is_reference_silent)
        for window, is_window_similar in zip(windows, is_similar, strict=True)
    )
    return 2 * audio_count > len(windows)


def skip_padding(content: ByteRange, offset: int, window_size: int = _WINDOW_BYTES) -> int:
    """Return the offset of the first window from `offset` that is neither padding nor digital silence."""
    while (window := content.read_at(offset, window_size)) and _is_padding(window):
        offset += window_size
    return offset


def _is_padding(window: bytes) -> bool:
    """Return whether `window` consists of long runs of equal bytes."""
    return bool(np.count_nonzero(np.diff(np.frombuffer(window, np.uint8))) <= len(window) // _MIN_PADDING_RUN_BYTES)


def _has_similar_bytes(window: bytes, reference: bytes) -> bool:
    """Return whether the histogram of `window` is nearer to that of `reference` than to that of random bytes."""

    def compute_distance(other_histogram: FloatArray, other_size: float) -> float:
        # A bin's sampling error is about normal, with a variance of its probability over the byte count.
        error = np.sqrt((histogram + other_histogram) / np.pi * (1 / len(window) + 1 / other_size))
        return float((np.abs(histogram - other_histogram) - error).sum() / 2)

    histogram = _compute_histogram(window)
    uniform_distance = compute_distance(np.full(256, 1 / 256), np.inf)
    max_distance = np.clip(uniform_distance / 2, _SAME_DISTRIBUTION_DISTANCE, _MAX_SIMILAR_DISTANCE)
    return bool(compute_distance(_compute_histogram(reference), len(reference)) < max_distance)


def _compute_histogram(raw_bytes: bytes) -> FloatArray:
    return np.bincount(np.frombuffer(raw_bytes, np.uint8), minlength=256) / len(raw_bytes)


def _is_text(window: bytes) -> bool:
    """Return whether the nonzero bytes of `window` are UTF-8, as are those of UTF-16 in Latin script."""
    nonzero_bytes = window.replace(b"\0", b"")
    text_bytes = nonzero_bytes.decode(errors="ignore").encode().translate(None, _CONTROL_BYTES)
    return len(text_bytes) >= (1 - _MAX_NON_TEXT_FRACTION) * len(nonzero_bytes)


def _is_centered(samples: Samples, reference: Samples) -> bool:
    """Return whether `samples` oscillate around zero or the mean of `reference`, unlike images and machine code."""
    values = samples.astype(np.float64)
    mean, standard_deviation = values.mean(axis=0), values.std(axis=0)
    offset = np.minimum(np.abs(mean), np.abs(mean - reference.sum(axis=0) / max(len(reference), 1)))
    is_symmetric = np.abs(((values - mean) ** 3).mean(axis=0)) <= _MAX_SKEWNESS * standard_deviation**3
    return bool(((offset <= standard_deviation / 4) | (is_symmetric & (offset < _MAX_DC_OFFSET))).all())


def _is_pcm(window: bytes, reference: bytes, pcm_format: PcmFormat) -> bool:
    """Return whether `window` is smoother than its bytes misaligned, as PCM is and compressed data is not."""

    def compute_roughness(raw_bytes: bytes) -> float:
        return float(np.abs(np.diff(pcm_format.decode_bytes(raw_bytes), axis=0)).mean())

    if _is_text(window) or len(window) < 4 * pcm_format.frame_bytes:
        return False
    samples, reference_samples = pcm_format.decode_bytes(window), np.nan_to_num(pcm_format.decode_bytes(reference))
    magnitudes = np.abs(samples)
    is_in_range = magnitudes.max() / _MAX_FLOAT_GAIN < np.abs(reference_samples).max(initial=1)
    if not (is_in_range and _is_centered(samples, reference_samples)):
        return False
    if pcm_format.subtype in ("FLOAT", "DOUBLE"):
        return bool(magnitudes.max() > _MIN_FLOAT_PEAK)
    if (magnitudes > _CLIPPING_LEVEL).mean() > _MIN_CLIPPED_FRACTION:
        return True
    if misaligned_windows := [window[shift:] for shift in range(1, _SAMPLE_BYTES[pcm_format.subtype])]:
        # Tables of integers, as in databases and executables, alternate between zero and large values.
        if ((magnitudes[:-1] == 0) & (magnitudes[1:] > _MIN_JUMP)).mean() > _MAX_JUMP_FRACTION:
            return False
    else:  # 8-bit samples are rotated by half a byte instead.
        values = np.frombuffer(window, np.uint8)
        # An image's gradient repeats each value many times, unlike loud audio.
        if samples.std() > _LOUD_LEVEL and (values[1:] == values[:-1]).mean() > _MAX_REPEATED_FRACTION:
            return False
        misaligned_windows = [(values << 4 | values >> 4).tobytes()]
    max_ratio = min(_MAX_ROUGHNESS_RATIO, 1 - 4 / magnitudes.size**0.5)  # The ratio is noisy in a short window.
    return compute_roughness(window) < max_ratio * max(map(compute_roughness, misaligned_windows))
