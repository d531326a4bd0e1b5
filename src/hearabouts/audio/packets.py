"""Decoding a container's packets into frames, with a gap for each corrupt or missing packet."""

import logging
import math
import statistics
from collections.abc import Iterator
from itertools import starmap
from typing import Any

import av
from av.container import Flags, InputContainer

from hearabouts.audio.byte_range import ByteRange
from hearabouts.audio.signatures import has_tag
from hearabouts.audio.timestamps import align_frames, discard_corrupt_start
from hearabouts.types import Seconds

# These formats have no timestamps. FFmpeg counts their packets, and miscounts damaged ones.
_FORMATS_WITHOUT_TIMESTAMPS = ("aac", "ac3", "eac3", "mp3")
_DURATION_TOLERANCE_SECONDS: Seconds = 600.0  # A timestamp further past the container's stated end is corrupt.
_MAX_DEMUX_FAILURE_COUNT = 1000
_RESYNC_BYTES = 1 << 16  # FFmpeg's MPEG-TS demuxer fails with EAGAIN after so many bytes without a packet.
_LEADING_PACKET_COUNT = 5
_MAX_LEADING_SPREAD_SECONDS: Seconds = 5.0
_MAX_UNREPORTED_LOSS_SECONDS: Seconds = 0.25

_log = logging.getLogger(__name__)


class _PacketReader:
    """Iterates over the decodable packets of `stream` with their frames, and records the times of all streams."""

    def __init__(self, container: InputContainer, stream: av.AudioStream, byte_count: int) -> None:
        self._container, self._stream = container, stream
        self._max_failure_count = _MAX_DEMUX_FAILURE_COUNT + byte_count // _RESYNC_BYTES
        self.leading_times: list[Seconds] = []
        """The timestamps of the first packets of other streams."""
        self._last_packets: dict[int, av.Packet[Any]] = {}

    def __iter__(self) -> Iterator[tuple[av.Packet[Any], list[av.AudioFrame]]]:
        audio_index = self._stream.index
        for _ in range(self._max_failure_count):
            try:
                for packet in self._container.demux():
                    if (index := packet.stream_index) == audio_index:
                        try:
                            frames = self._stream.decode(packet)
                        except av.FFmpegError:
                            continue
                        yield packet, frames
                    if packet.pts is not None:
                        self._last_packets[index] = packet
                        if index != audio_index and len(self.leading_times) < _LEADING_PACKET_COUNT:
                            self.leading_times.append(_convert_to_seconds(packet, packet.pts))
            # PyAV raises IndexError for a corrupt packet whose stream index is new.
            except av.InvalidDataError, av.EOFError, av.BlockingIOError, IndexError:
                continue
            return

    def compute_end_time(self) -> Seconds:
        """Return the time at which the packets read so far end."""
        end_ticks = ((packet, (packet.pts or 0) + (packet.duration or 0)) for packet in self._last_packets.values())
        return max(starmap(_convert_to_seconds, end_ticks), default=0.0)


def _convert_to_seconds(packet: av.Packet[Any], tick_count: int) -> Seconds:
    return float(tick_count * packet.time_base)


def iter_frames_with_gaps(
    container: InputContainer, stream: av.AudioStream, content: ByteRange, name: str
) -> Iterator[tuple[av.AudioFrame, Seconds]]:
    """Yield each decodable frame of `stream`, with the duration of the gap before it."""
    reader, format_name = _PacketReader(container, stream, content.size), container.format.name
    if format_name in _FORMATS_WITHOUT_TIMESTAMPS:
        yield from _iter_frames_with_byte_gaps(container, reader, content)
        return
    start_time, duration = (container.start_time or 0) / av.time_base, (container.duration or 0) / av.time_base
    max_timestamp = max(start_time, 0) + duration + _DURATION_TOLERANCE_SECONDS if duration else math.inf
    frames: Iterator[av.AudioFrame] = (frame for _, packet_frames in reader for frame in packet_frames)
    origin = start_time if len(container.streams) > 1 else None
    if format_name in ("mpeg", "mpegts"):  # `start_time` comes from the first timestamps, which no checksum protects.
        frames = discard_corrupt_start(frames)
        video_times = [
            float(video.start_time * video.time_base)
            for video in container.streams.video
            if video.start_time is not None and video.time_base
        ]
        median_time = statistics.median_low(reader.leading_times or video_times or [math.inf])
        if abs(median_time - start_time) > _MAX_LEADING_SPREAD_SECONDS:
            origin = median_time
    yield from align_frames(frames, origin, max_timestamp)

    # Matroska states no duration per stream. If there is one, FFmpeg estimated it from the bit rate.
    has_stated_duration = format_name.startswith("mov") or (format_name.startswith("matroska") and not stream.duration)
    if has_stated_duration and (end_time := reader.compute_end_time()) < duration - _MAX_UNREPORTED_LOSS_SECONDS:
        message = "%s: the last %.2f s of the stated %.2f s are damaged or missing; copy the file again"
        _log.warning(message, name, duration - end_time, duration)


def _iter_frames_with_byte_gaps(
    container: InputContainer, reader: _PacketReader, content: ByteRange
) -> Iterator[tuple[av.AudioFrame, Seconds]]:
    """Yield each frame and its gap, estimated from the bytes skipped before its packet and the mean packet size."""
    if container.format.name == "aac":  # The parser would not report the skipped bytes.
        container.flags |= Flags.no_parse.value
        container.seek(0, unsupported_byte_offset=True)
    previous_end = packet_count = total_bytes = 0
    for packet, frames in reader:
        start, gap_seconds = packet.pos or previous_end, 0.0
        if start > previous_end and total_bytes and frames and not has_tag(content, previous_end):
            lost_packet_count = max(round((start - previous_end) * packet_count / total_bytes), 1)
            gap_seconds = lost_packet_count * frames[0].samples / frames[0].sample_rate
        previous_end, packet_count, total_bytes = start + packet.size, packet_count + 1, total_bytes + packet.size
        for frame in frames:
            yield frame, gap_seconds
            gap_seconds = 0.0
