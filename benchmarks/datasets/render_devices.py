"""Render a labelled set of real recordings through seven simulated devices.

    python -m benchmarks.datasets.render_devices SOURCE_DIRECTORY IMPULSE_RESPONSE_DIRECTORY OUTPUT_DIRECTORY

SOURCE_DIRECTORY/meta.csv has the columns filename, label, fold and group. The output has the DCASE layout: audio/,
meta.csv and evaluation_setup/foldK_{train,evaluate}.csv.

As in the TAU sets, device a has most training clips, b and c each re-record a tenth of them, and s1 to s4 occur only in
evaluation. The script requires only numpy, scipy, soundfile and av, so changes to hearabouts cannot alter the data.
"""

import csv
import io
import sys
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import soundfile
from scipy import signal

SAMPLE_RATE = 44_100
SEEN_DEVICES = ("b", "c")
SEEN_CLIP_STRIDE = 10


@dataclass(frozen=True)
class Device:
    """A recording chain; the stages apply in the order of the fields."""

    microphone: str | None = None  # file name of a measured impulse response
    curve: Sequence[tuple[float, float]] = ()  # (Hz, dB) points
    gain_db: float = 0.0
    noise_db: float | None = None  # white self-noise, dBFS
    compression: float = 1.0  # ratio above -35 dBFS
    codec: tuple[str, str, int, int] | None = None  # container, encoder, Hz, bit/s


DEVICES = {
    "a": Device(),
    # phone
    "b": Device(
        curve=[(40, -30), (200, 0), (1000, 2), (4000, 9), (9000, -2), (16000, -20)],
        gain_db=3, noise_db=-66, compression=2, codec=("adts", "aac", 44_100, 48_000),
    ),
    # dynamic microphone
    "c": Device(microphone="Beyer_M360.wav", gain_db=-8, noise_db=-62),
    # security camera
    "s1": Device(
        curve=[(80, -35), (400, -3), (1800, 10), (2600, -6), (5000, 4), (8000, -10)],
        noise_db=-56, compression=3, codec=("wav", "pcm_mulaw", 16_000, 128_000),
    ),
    # video call
    "s2": Device(
        curve=[(50, -25), (250, 0), (3000, 4), (8000, 0)],
        gain_db=-4, noise_db=-70, compression=4, codec=("ogg", "libopus", 16_000, 16_000),
    ),
    # ribbon microphone
    "s3": Device(microphone="Reslo_RV.wav", gain_db=2, noise_db=-72, compression=2),
    # quiet MEMS microphone in a housing
    "s4": Device(
        curve=[(30, -12), (150, 0), (1200, -4), (3500, -12), (9000, 14), (14000, -8)],
        gain_db=-18, noise_db=-68,
    ),
}  # fmt: skip


def read_mono(source: Path | io.BytesIO) -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    with av.open(source if isinstance(source, io.BytesIO) else str(source)) as container:
        frames = [*container.decode(audio=0), None]
        blocks = [block.to_ndarray()[0] for frame in frames for block in resampler.resample(frame)]
    return np.concatenate(blocks)


def apply_codec(samples: np.ndarray, container: str, encoder: str, sample_rate: int, bit_rate: int) -> np.ndarray:
    """Encode and decode `samples`, and return the result at the original length and sample rate."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as output:
        stream = output.add_stream(encoder, rate=sample_rate, layout="mono")
        stream.codec_context.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples[None].astype("f4"), format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    buffer.seek(0)
    return np.pad(read_mono(buffer), (0, len(samples)))[: len(samples)]


def simulate_device(samples: np.ndarray, device: Device, response_directory: Path, seed: int) -> np.ndarray:
    if device.microphone:
        response = read_mono(response_directory / device.microphone)
        samples = signal.fftconvolve(samples, response / np.linalg.norm(response) / 2)[: len(samples)]
    if device.curve:
        curve_hz, curve_db = np.transpose(device.curve)
        frequencies = np.linspace(0, SAMPLE_RATE / 2, 2049)
        gains = 10 ** (np.interp(np.log(frequencies + 1), np.log(curve_hz), curve_db) / 20)
        samples = signal.fftconvolve(samples, signal.firwin2(2049, frequencies, gains, fs=SAMPLE_RATE), mode="same")
    samples = samples * 10 ** (device.gain_db / 20)
    if device.noise_db is not None:
        samples = samples + np.random.default_rng(seed).normal(0, 10 ** (device.noise_db / 20), len(samples))
    if device.compression > 1:
        decay = np.exp(-1 / (0.05 * SAMPLE_RATE))
        level = np.sqrt(signal.lfilter([1 - decay], [1, -decay], samples**2))
        threshold_ratio = np.maximum(level / 10 ** (-35 / 20), 1)
        samples = 2 * samples * threshold_ratio ** (1 / device.compression - 1)
    samples = np.clip(samples, -1, 1)
    return apply_codec(samples, *device.codec) if device.codec else samples


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows([header, *rows])


def render_dataset(source_directory: Path, response_directory: Path, output_directory: Path) -> None:
    with (source_directory / "meta.csv").open(newline="", encoding="utf-8") as file:
        clips = sorted(csv.DictReader(file), key=lambda clip: (clip["label"], clip["filename"]))
    (output_directory / "audio").mkdir(parents=True, exist_ok=True)
    (output_directory / "evaluation_setup").mkdir(exist_ok=True)

    def build_row(index: int, device: str) -> tuple[str, str]:
        clip = clips[index]
        return f"audio/{clip['label']}-site-{clip['group']}-{index}-{device}.wav", clip["label"]

    for index, clip in enumerate(clips):
        samples = read_mono(source_directory / clip["filename"])
        for name, device in DEVICES.items():
            path = build_row(index, name)[0]
            recording = simulate_device(samples, device, response_directory, zlib.crc32(path.encode()))
            soundfile.write(output_directory / path, np.clip(recording, -1, 1), SAMPLE_RATE, subtype="PCM_16")

    write_table(
        output_directory / "meta.csv",
        ["filename", "scene_label", "identifier", "source_label"],
        [
            (*build_row(index, name), f"site-{clip['group']}", name)
            for index, clip in enumerate(clips)
            for name in DEVICES
        ],
    )
    for fold in sorted({clip["fold"] for clip in clips}):
        training_indices = [index for index, clip in enumerate(clips) if clip["fold"] != fold]
        test_indices = [index for index, clip in enumerate(clips) if clip["fold"] == fold]
        rows = [build_row(index, "a") for index in training_indices]
        for offset, name in enumerate(SEEN_DEVICES):
            rows += [
                build_row(index, name) for index in training_indices[offset * SEEN_CLIP_STRIDE // 2 :: SEEN_CLIP_STRIDE]
            ]
        setup_directory, header = output_directory / "evaluation_setup", ["filename", "scene_label"]
        write_table(setup_directory / f"fold{fold}_train.csv", header, rows)
        write_table(
            setup_directory / f"fold{fold}_evaluate.csv",
            header,
            [build_row(index, name) for index in test_indices for name in DEVICES],
        )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    render_dataset(*map(Path, sys.argv[1:]))
