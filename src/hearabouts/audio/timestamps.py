"""Converting frame timestamps into gaps, without mistaking jitter or a corrupt timestamp for one."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

import av

from hearabouts.types import Seconds

_ROUNDING_SECONDS: Seconds = 0.002  # Matroska and FLV round timestamps to milliseconds.
STRICT_TOLERANCE_SECONDS: Seconds = 0.01  # less than one lost packet
_MAX_JITTER_SECONDS: Seconds = 0.1  # the default `min_hard_comp` of FFmpeg's aresample filter
_MAX_OVERLAP_SECONDS: Seconds = 1.0  # A larger backward jump restarts the timestamps.
_LOOKAHEAD_FRAME_COUNT = 64
_MAX_TIMESTAMP_INTERVAL_SECONDS: Seconds = 0.7  # ISO/IEC 13818-1, 2.7.4. FFmpeg extrapolates the timestamps between.


def discard_corrupt_start(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Return MPEG-TS or MPEG-PS `frames`, without the first timestamps if those that follow contradict them."""
    leading_frames, implied_starts, elapsed_seconds = [], [], 0.0
    for frame in frames:
        leading_frames.append(frame)
        if frame.time is not None:
            implied_starts.append((frame, frame.time - elapsed_seconds))
        if elapsed_seconds >= 2 * _MAX_TIMESTAMP_INTERVAL_SECONDS:
            break
        elapsed_seconds += frame.samples / frame.sample_rate
    median_start = statistics.median_low([start for _, start in implied_starts] or [0.0])
    for frame, implied_start in implied_starts:
        if abs(implied_start - median_start) <= _MAX_OVERLAP_SECONDS:
            break
        frame.pts = None
    return chain(leading_frames, frames)


def align_frames(
    frames: Iterator[av.AudioFrame], origin: Seconds | None, max_timestamp: Seconds
) -> Iterator[tuple[av.AudioFrame, Seconds]]:
    """Yield each frame with the duration of the gap before it, and drop frames that overlap earlier ones.

    `origin` is the timestamp of time 0, or None for that of the first frame. Jumps past `max_timestamp` are ignored.
    """
    lookahead: deque[av.AudioFrame] = deque()
    first_timestamp, expected_time, tolerance = None, 0.0, STRICT_TOLERANCE_SECONDS
    while (frame := lookahead.popleft() if lookahead else next(frames, None)) is not None:
        timestamp, duration, gap = frame.time, frame.samples / frame.sample_rate, 0.0
        if timestamp is not None and first_timestamp is None:
            first_timestamp = timestamp
            is_late = origin is not None and origin + expected_time + _MAX_JITTER_SECONDS < timestamp <= max_timestamp
            gap = timestamp - origin - expected_time if origin is not None and is_late else 0.0
            expected_time = timestamp - gap
        elif timestamp is not None and abs(offset := timestamp - expected_time) > tolerance:
            lookahead.extend(islice(frames, _LOOKAHEAD_FRAME_COUNT - len(lookahead)))
            persistent_offset = _compute_persistent_offset(offset, expected_time + duration, lookahead)
            if abs(offset - persistent_offset) > _ROUNDING_SECONDS and abs(offset) < _MAX_JITTER_SECONDS:
                tolerance = _MAX_JITTER_SECONDS
            if abs(persistent_offset) <= tolerance:
                pass
            elif persistent_offset > 0 and timestamp <= max_timestamp:
                gap = persistent_offset
            elif (
                not -_MAX_OVERLAP_SECONDS < persistent_offset < 0
                or timestamp <= (first_timestamp or 0) + STRICT_TOLERANCE_SECONDS
            ):
                expected_time += persistent_offset
            elif persistent_offset < -0.75 * duration:
                continue  # A parser that recovers from damage can return frames twice.
        expected_time += gap + duration
        yield frame, gap


def _compute_persistent_offset(offset: Seconds, expected_time: Seconds, next_frames: deque[av.AudioFrame]) -> Seconds:
    """Return the offset common to `offset` and all `next_frames`. `expected_time` is the first one's nominal time."""
    sign, magnitude = math.copysign(1, offset), abs(offset)
    for frame in next_frames:
        if frame.time is not None:
            magnitude = min(magnitude, sign * (frame.time - expected_time))
        expected_time += frame.samples / frame.sample_rate
    return offset if abs(offset) - magnitude <= _ROUNDING_SECONDS else sign * max(magnitude, 0)
