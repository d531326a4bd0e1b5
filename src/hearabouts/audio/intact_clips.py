"""Decoding a short, intact MP3 or M4A file inside FFmpeg, with no Python call for each packet and without the GIL."""

from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.filter import Graph

from hearabouts.audio.timestamps import STRICT_TOLERANCE_SECONDS
from hearabouts.types import Samples

_MAX_SAMPLE_COUNT = 1 << 23  # All are held until the length is known to be right.
_BATCH_FRAME_COUNT = 1 << 15


def decode_intact_clip(path: Path, container: InputContainer, stream: av.AudioStream) -> list[Samples] | None:
    """Return the blocks of `path`, open as `container`, if `stream` decodes without error to its stated length.

    Otherwise return None. Only the packets show where audio is missing, and FFmpeg's filters do not expose them.
    """
    format_name = container.format.name.partition(",")[0]
    is_simple = format_name == "mp3" or (format_name == "mov" and len(container.streams) == 1)
    sample_rate, channel_count = stream.cctx.sample_rate, stream.cctx.channels
    if not (is_simple and stream.duration and stream.time_base):
        return None
    stated_count = stream.duration * stream.time_base * sample_rate
    if not 0 < stated_count * channel_count <= _MAX_SAMPLE_COUNT:
        return None
    graph, blocks, frame_count, tolerance = Graph(), [], 0, STRICT_TOLERANCE_SECONDS * sample_rate
    graph.threads = 1
    try:
        graph.link_nodes(
            graph.add("amovie", filename=f"file:{path}", format_name=format_name, dec_threads="1"),
            graph.add("aformat", "fltp"),
            graph.add("asetnsamples", nb_out_samples=str(_BATCH_FRAME_COUNT // channel_count), pad="0"),
            graph.add("abuffersink"),
        ).configure()
        while frame_count < stated_count + tolerance:
            frame = graph.pull()
            assert isinstance(frame, av.AudioFrame)
            if (frame.sample_rate, frame.layout.nb_channels) != (sample_rate, channel_count):
                return None
            blocks.append(np.asarray(frame.to_ndarray(), np.float32).T)
            frame_count += frame.samples
    except av.EOFError:
        # Apple's encoders count their priming samples in the duration.
        priming_count = (stream.start_time or 0) * stream.time_base * sample_rate * (format_name == "mov")
        if min(abs(stated_count - frame_count - count) for count in (0, priming_count)) < tolerance:
            return blocks
    except av.FFmpegError, ValueError:  # A file name that is not UTF-8 causes the latter.
        pass
    return None
