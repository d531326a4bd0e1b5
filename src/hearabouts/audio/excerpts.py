"""A few seconds of a recording, for a person to hear."""

import io
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile

from hearabouts.audio.mono import MonoStream
from hearabouts.audio.recording import Recording, open_file
from hearabouts.types import Samples, Seconds

EXCERPT_SAMPLE_RATE = 32_000
_DURATION_TOLERANCE_SECONDS = 0.1
_PEAK_AMPLITUDE = 0.7


def read_excerpt(
    file: Path, start: Seconds, end: Seconds, total_seconds: Seconds = 0.0, channel: int | None = None
) -> Samples:
    """Return one channel of `file` from `start` to `end`, at `EXCERPT_SAMPLE_RATE`.

    If `total_seconds`, the duration of all its decoded audio, equals that in the header, the file has no gap or
    appended part, and is read from `start` directly.
    """
    if total_seconds:
        with (
            suppress(soundfile.SoundFileError, OSError),
            file.open("rb") as stream,
            soundfile.SoundFile(stream) as sound,
        ):
            if abs(sound.frames / sound.samplerate - total_seconds) < _DURATION_TOLERANCE_SECONDS:
                sound.seek(min(round(start * sound.samplerate), sound.frames))
                block = sound.read(round((end - start) * sound.samplerate), "float32", always_2d=True)
                return _convert_block(str(file), block, sound.samplerate, channel)
    return stream_excerpt(open_file(file), start, end, channel)


def stream_excerpt(
    recording: Recording, start: Seconds, end: Seconds, channel: int | None, on_block: Callable[[], None] = lambda: None
) -> Samples:
    """Return what `read_excerpt` does, by decoding `recording` from its beginning. `on_block` may raise to stop it."""
    offset, parts = 0.0, []
    for section in chain([recording], recording.continuations):
        blocks, sample_rate = [np.zeros((0, section.channel_count), np.float32)], section.sample_rate
        for block in section.blocks:
            on_block()
            first, last = (max(round((time - offset) * sample_rate), 0) for time in (start, end))
            blocks += [block[first:last].copy()] * (first < len(block))
            if (offset := offset + len(block) / sample_rate) >= end:
                break
        parts.append(_convert_block(recording.name, np.concatenate(blocks), sample_rate, channel))
        if offset >= end:
            break
    return np.concatenate(parts)


def _convert_block(name: str, block: Samples, sample_rate: int, channel: int | None) -> Samples:
    recording = Recording(name, sample_rate, block.shape[1], iter([block] if len(block) else []))
    return np.concatenate([np.zeros(0, np.float32), *MonoStream(recording, EXCERPT_SAMPLE_RATE, channel)])


def encode_excerpt(samples: Samples, format: Literal["MP3", "WAV"]) -> bytes:
    """Return the result of `read_excerpt` as a file that browsers play, with its peak normalized."""
    buffer = io.BytesIO()
    gain = _PEAK_AMPLITUDE / max(np.abs(samples).max(initial=0), 1e-9)
    soundfile.write(buffer, samples * gain, EXCERPT_SAMPLE_RATE, format=format)
    return buffer.getvalue()
