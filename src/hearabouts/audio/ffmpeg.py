"""Decoding with FFmpeg, through PyAV, the formats that libsndfile cannot read."""

from collections.abc import Iterable, Iterator
from itertools import groupby, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from hearabouts.audio.blocks import DecodedChunk, create_silence
from hearabouts.audio.intact_clips import decode_intact_clip
from hearabouts.audio.packets import iter_frames_with_gaps
from hearabouts.audio.segments import Segment
from hearabouts.errors import AudioError
from hearabouts.types import Hertz, Samples, Seconds

# Containers that embed their audio. Playlists (hls, concat, dash) would open other files or URLs.
_ALLOWED_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
_BATCH_FRAME_COUNT = 1 << 16


def decode_segment(segment: Segment, name: str, path: Path | None) -> Iterator[DecodedChunk]:
    """Yield the default audio stream, with silence for its gaps. `path` is set if `segment` is a whole file on disk."""
    options = {"format_whitelist": _ALLOWED_FORMATS, "protocol_whitelist": "none"}
    source: Any = segment.content.slice_bytes()
    if segment.exceeds_stated_size:
        if segment.content.read_at(8, 4) != b"WAVE":  # Only the WAV demuxer has `ignore_length`.
            raise AudioError(name, "has compressed audio past the size in its header; repair it in an audio editor")
        options |= {"ignore_length": "1", "max_size": str(1 << 20)}
        # With a seekable source, FFmpeg would search the samples past the stated end for metadata.
        source = SimpleNamespace(read=source.read)
    try:
        with av.open(source, "r", container_options=options) as container:
            stream = _select_audio_stream(container, name)
            stated_seconds = max(container.duration or 0, 0) / av.time_base
            batches: Iterable[tuple[Samples, Hertz]]
            if path and (blocks := decode_intact_clip(path, container, stream)):
                batches = zip(blocks, repeat(stream.cctx.sample_rate))
            else:
                batches = _convert_to_float(iter_frames_with_gaps(container, stream, segment.content, name))
            for samples, sample_rate in batches:
                yield DecodedChunk(samples, sample_rate, stated_seconds)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise AudioError(name, "not audio, or too damaged to read; check that it plays") from error


def _select_audio_stream(container: InputContainer, name: str) -> av.AudioStream:
    """Return the first audio stream with the default disposition, or else the first."""
    if not (streams := container.streams.audio):
        raise AudioError(name, "has no audio track; use a file that has one")
    stream = next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])
    if stream.codec_context is None:
        raise AudioError(name, "its encoding is not supported; convert it to 16 or 24-bit WAV")
    return stream


def _convert_to_float(frames: Iterator[tuple[av.AudioFrame, Seconds]]) -> Iterator[tuple[Samples, Hertz]]:
    def convert_batch() -> Iterator[tuple[Samples, Hertz]]:
        for converted_frame in converter.resample(batch.read()) if batch.samples else ():
            yield np.asarray(converted_frame.to_ndarray(), np.float32).reshape(channel_count, -1).T, sample_rate

    # A stream can change its format, and a converter accepts only the format of its first frame.
    for (sample_rate, layout, _), same_format_frames in groupby(frames, _get_frame_format):
        converter, batch, channel_count = av.AudioResampler("fltp"), av.AudioFifo(), layout.nb_channels
        for frame, gap_seconds in same_format_frames:
            # Converting each small frame by itself would cost as much as decoding it.
            if gap_seconds or batch.samples >= _BATCH_FRAME_COUNT:
                yield from convert_batch()
            if gap_seconds:
                yield create_silence(round(gap_seconds * sample_rate), channel_count), sample_rate
            frame.pts = None
            batch.write(frame)
        yield from convert_batch()


def _get_frame_format(frame_with_gap: tuple[av.AudioFrame, Seconds]) -> tuple[Hertz, av.AudioLayout, str]:
    frame = frame_with_gap[0]
    return frame.sample_rate, frame.layout, frame.format.name
