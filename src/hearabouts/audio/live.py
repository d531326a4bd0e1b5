"""Live audio as it arrives, from a microphone or a stream of raw samples."""

import logging
import queue
from collections.abc import Iterator
from itertools import count
from time import monotonic
from typing import IO, Any, Literal, NamedTuple

from hearabouts.audio.blocks import create_silence
from hearabouts.audio.pcm import PcmFormat
from hearabouts.audio.recording import Recording
from hearabouts.audio.signatures import has_container_signature
from hearabouts.errors import AudioError, require_extra
from hearabouts.types import Hertz, Samples, Seconds

type Encoding = Literal["s16le", "s24le", "s32le", "f32le", "u8"]

_log = logging.getLogger(__name__)
_SUBTYPES = {"s16le": "PCM_16", "s24le": "PCM_24", "s32le": "PCM_32", "f32le": "FLOAT", "u8": "PCM_U8"}
_SIGNATURE_BYTE_COUNT = 12
_BLOCKS_PER_SECOND = 50  # of a microphone
_MAX_QUEUED_SECONDS = 30  # Audio beyond this is dropped if the consumer is too slow.
_READ_TIMEOUT_SECONDS: Seconds = 4.0


def open_raw_stream(stream: IO[bytes], sample_rate: Hertz, channel_count: int, encoding: Encoding) -> Recording:
    """Open `stream` as interleaved, headerless samples in `encoding`."""
    if encoding not in _SUBTYPES:
        raise AudioError("the stream", f"unknown encoding '{encoding}'; choose from {', '.join(_SUBTYPES)}")
    pcm_format = PcmFormat(sample_rate, channel_count, _SUBTYPES[encoding])

    def iter_blocks() -> Iterator[Samples]:
        raw_bytes = _read_exactly(stream, _SIGNATURE_BYTE_COUNT)
        if has_container_signature(raw_bytes):
            raise AudioError("the stream", "has a file header; send raw samples, as `arecord -t raw` does")
        read_available = getattr(stream, "read1", stream.read)  # A buffered `read` would wait for all of its size.
        while chunk := read_available(sample_rate * pcm_format.frame_bytes):
            raw_bytes += chunk
            if whole_size := len(raw_bytes) // pcm_format.frame_bytes * pcm_format.frame_bytes:
                yield pcm_format.decode_bytes(raw_bytes[:whole_size])
                raw_bytes = raw_bytes[whole_size:]

    return Recording("the stream", sample_rate, channel_count, iter_blocks(), is_live=True)


def _read_exactly(stream: IO[bytes], byte_count: int) -> bytes:
    """Return `byte_count` bytes, or fewer at the end. An unbuffered pipe or a socket can return short reads."""
    raw_bytes = bytearray()
    while len(raw_bytes) < byte_count and (chunk := stream.read(byte_count - len(raw_bytes))):
        raw_bytes += chunk
    return bytes(raw_bytes)


def open_microphone(device: int | str | None, sample_rate: Hertz | None, channel_count: int) -> Recording:
    """Open the input `device`, by index or name. None selects the default device, or its default sample rate."""
    require_extra("listen")
    try:
        import sounddevice
    except OSError as error:
        raise AudioError("the microphone", "PortAudio is missing; install it (libportaudio2 on Debian)") from error
    try:
        device_info = sounddevice.query_devices(device, "input")
    except (ValueError, sounddevice.PortAudioError) as error:
        input_devices = [candidate for candidate in sounddevice.query_devices() if candidate["max_input_channels"]]
        choices = ", ".join(f"{candidate['index']} ({candidate['name']})" for candidate in input_devices)
        remedy = f"choose a device from {choices}" if choices else "connect a microphone, or pipe raw samples to stdin"
        cause = f"device={device!r} matches no input device, or several; {remedy}"
        raise AudioError("the microphone", cause) from error
    name, sample_rate = f"microphone {device_info['name']}", sample_rate or round(device_info["default_samplerate"])

    def iter_blocks() -> Iterator[Samples]:
        block_queue: queue.Queue[_CapturedBlock] = queue.Queue(_MAX_QUEUED_SECONDS * _BLOCKS_PER_SECOND)
        overflow_counter, block_indices = _OverflowCounter(sample_rate), count()

        def enqueue_block(samples: Samples, frame_count: int, time: Any, status: Any) -> None:
            # Some of PortAudio's host APIs report no capture time.
            capture_time = getattr(time, "inputBufferAdcTime", 0) or monotonic()
            overflow_counter.add_block(capture_time, frame_count, bool(status.input_overflow))
            block_index = next(block_indices)
            if not block_queue.full():
                block_queue.put(_CapturedBlock(block_index, overflow_counter.lost_frame_count, samples.copy()))

        try:
            with sounddevice.InputStream(
                sample_rate, sample_rate // _BLOCKS_PER_SECOND, device, channel_count, "float32", callback=enqueue_block
            ):
                yield from _fill_lost_frames(block_queue, name, sample_rate)
        except sounddevice.PortAudioError as error:
            cause = f"{error.args[0]}; check sample_rate, channels and the microphone permission"
            raise AudioError(name, cause) from error

    return Recording(name, sample_rate, channel_count, iter_blocks(), is_live=True)


class _CapturedBlock(NamedTuple):
    block_index: int
    total_overflow_frame_count: int
    samples: Samples


class _OverflowCounter:
    """Counts the frames lost to input overflows from capture times, since PortAudio reports only a flag."""

    def __init__(self, sample_rate: Hertz) -> None:
        self.lost_frame_count = 0
        self._sample_rate, self._follows_overflow = sample_rate, False
        self._expected_time: Seconds | None = None

    def add_block(self, capture_time: Seconds, frame_count: int, has_overflow: bool) -> None:
        # A loss within a block may show only in the next block's time. Elsewhere a difference is clock drift.
        if self._expected_time is not None and (has_overflow or self._follows_overflow):
            self.lost_frame_count += max(round((capture_time - self._expected_time) * self._sample_rate), 0)
            capture_time = max(capture_time, self._expected_time)
        self._expected_time, self._follows_overflow = capture_time + frame_count / self._sample_rate, has_overflow


def _fill_lost_frames(block_queue: queue.Queue[_CapturedBlock], name: str, sample_rate: Hertz) -> Iterator[Samples]:
    """Yield the captured samples, with silence for dropped blocks and overflows so that later times are correct."""
    expected_index = filled_overflow_count = 0
    while True:
        try:
            block_index, total_overflow_count, samples = block_queue.get(timeout=_READ_TIMEOUT_SECONDS)
        except queue.Empty:
            raise AudioError(name, "has stopped sending audio; check that it is still connected") from None
        if overflow_count := total_overflow_count - filled_overflow_count:
            message = "%s: lost %.2f s to an input overflow, now filled with silence; reduce the CPU load"
            _log.warning(message, name, overflow_count / sample_rate)
        if dropped_count := (block_index - expected_index) * len(samples):
            message = "%s: lost %.2f s to a full queue, now filled with silence; read the results faster"
            _log.warning(message, name, dropped_count / sample_rate)
        yield create_silence(dropped_count + overflow_count, samples.shape[1])
        yield samples
        expected_index, filled_overflow_count = block_index + 1, total_overflow_count
