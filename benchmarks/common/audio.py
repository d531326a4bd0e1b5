"""Build recordings of any length and format from the audio of a data set."""

from pathlib import Path

import av
import numpy as np
import soundfile

import hearabouts
from hearabouts.audio.mono import MonoStream
from hearabouts.audio.recording import open_file

SAMPLE_RATE = 48_000
_CODECS = {".mp3": "libmp3lame", ".m4a": "aac"}
_SOURCE_CLIP_COUNT = 60


def read_mono(path: Path, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """Return the samples of `path` as hearabouts decodes them, resampled to `sample_rate`."""
    return np.concatenate(list(MonoStream(open_file(path), sample_rate)))


def concatenate_clips(data: str | Path, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """Return the samples of about `_SOURCE_CLIP_COUNT` clips, evenly spaced in `data`."""
    clips = hearabouts.load_dataset(data).clips
    stride = max(len(clips) // _SOURCE_CLIP_COUNT, 1)
    return np.concatenate([read_mono(clip.file, sample_rate) for clip in clips[::stride]])


def write_audio(path: Path, samples: np.ndarray, sample_rate: int = SAMPLE_RATE) -> Path:
    """Write `samples` as 24-bit PCM, or at 128 kbit/s if `path` has a lossy format's suffix. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix not in _CODECS:
        soundfile.write(path, samples, sample_rate, "PCM_24")
        return path
    with av.open(str(path), "w") as container:
        stream = container.add_stream(_CODECS[path.suffix], rate=sample_rate, layout="mono", bit_rate=128_000)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = sample_rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_long_audio(path: Path, samples: np.ndarray, hours: float) -> Path:
    """Repeat `samples` for `hours` in a 24-bit RF64 file. Return `path`."""
    with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1, "PCM_24", format="RF64") as file:
        while remaining_frame_count := round(hours * 3600 * SAMPLE_RATE) - file.frames:
            file.write(samples[:remaining_frame_count])
    return path
