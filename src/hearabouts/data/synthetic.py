"""Synthesize five scenes on four simulated devices, so that the demo needs no download."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.fft
import soundfile
import soxr

from hearabouts.data.recorders import Recorder
from hearabouts.execution.job import Job
from hearabouts.storage.files import atomic_write
from hearabouts.storage.outputs import open_output, record_output, require_replaceable
from hearabouts.types import FloatArray, Hertz, Seconds

SAMPLE_RATE = 32_000
DEVICES = {
    "studio": Recorder(),
    "phone": Recorder(180, 12_000, ((3000, 0.8, 8),), 2, -68, 2),
    "camera": Recorder(350, 6000, ((900, 0.4, 9), (2500, 0.3, -8)), -6, -62, 3),
    "watch": Recorder(250, 9000, ((500, 0.7, -7), (5500, 0.4, 12)), -12, -66),
}
"""The training split has `studio` and a few clips of `phone`. The other two occur only in the test split."""


class _Synthesizer:
    """Accumulates noise, tones and events in `waveform`."""

    def __init__(self, seconds: Seconds, rng: np.random.Generator) -> None:
        self.rng = rng
        self.times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
        self.waveform = np.zeros_like(self.times)

    def generate_noise(self, center_hz: float, width_octaves: float) -> FloatArray:
        frequencies_hz = np.fft.rfftfreq(len(self.times), 1 / SAMPLE_RATE) + 1
        octaves_from_center = np.log2(frequencies_hz / (center_hz * self.rng.uniform(0.7, 1.4)))
        gains = np.exp(-0.5 * (octaves_from_center / width_octaves) ** 2) / frequencies_hz**0.5
        samples = scipy.fft.irfft(scipy.fft.rfft(self.rng.normal(size=len(self.times))) * gains, len(self.times))
        return samples / samples.std()

    def generate_envelope(self, rate_hz: float) -> FloatArray:
        """Return a random piecewise linear envelope in [0, 1], with about `rate_hz` knots per second."""
        knots = self.rng.random(2 + round(rate_hz * self.times[-1]))
        return np.interp(self.times, np.linspace(0, self.times[-1], len(knots)), knots)

    def generate_tone(self, frequencies_hz: FloatArray, harmonic_count: int) -> FloatArray:
        phase = 2 * np.pi * np.cumsum(frequencies_hz) / SAMPLE_RATE
        return np.sum([np.sin(harmonic * phase) / harmonic for harmonic in range(1, harmonic_count + 1)], axis=0)

    def add_events(self, rate_hz: float, seconds: Seconds, generate_event: Callable[[FloatArray], FloatArray]) -> None:
        times = self.times[: round(seconds * SAMPLE_RATE)]
        for start in self.rng.integers(len(self.times) - len(times), size=1 + round(rate_hz * self.times[-1])):
            self.waveform[start : start + len(times)] += self.rng.uniform(0.3, 1) * generate_event(times)

    def add_park_sounds(self) -> None:
        self.waveform += 0.4 * self.generate_noise(400, 2) * (0.5 + self.generate_envelope(0.5))
        pitch_hz = self.rng.uniform(2200, 4500)

        def generate_chirp(times: FloatArray) -> FloatArray:
            return 2 * np.hanning(len(times)) * self.generate_tone(pitch_hz + self.rng.normal(0, 8000) * times, 1)

        self.add_events(3, 0.12, generate_chirp)

    def add_street_sounds(self) -> None:
        rumble = 0.5 * self.generate_noise(120, 1.5)
        self.waveform += rumble + 3 * self.generate_noise(1000, 1.3) * self.generate_envelope(0.8) ** 2

    def add_tram_sounds(self) -> None:
        rumble = self.generate_noise(200, 2)
        motor_hz = self.rng.uniform(300, 700) * (1 + 0.3 * self.generate_envelope(0.3))
        self.waveform += rumble + 0.4 * self.generate_tone(motor_hz, 4)
        impact_noise = 2 * self.generate_noise(700, 1.5)
        self.waveform += impact_noise * np.exp(-30 * ((self.times + self.rng.random()) % self.rng.uniform(0.5, 0.9)))

    def add_cafe_sounds(self) -> None:
        self.waveform += 0.4 * self.generate_noise(600, 2)
        for _ in range(3):
            voice_hz = self.rng.uniform(100, 240) * (1 + 0.3 * self.generate_envelope(4))
            self.waveform += self.generate_tone(voice_hz, 8) * self.generate_envelope(8) ** 2
        self.add_events(
            1, 0.2, lambda times: 3 * np.exp(-35 * times) * np.sin(2 * np.pi * self.rng.uniform(2500, 5500) * times)
        )

    def add_rain_sounds(self) -> None:
        self.waveform += self.generate_noise(2500, 2)
        self.add_events(30, 0.01, lambda times: 9 * np.exp(-500 * times) * self.rng.normal(size=len(times)))


SCENES = {
    "cafe": _Synthesizer.add_cafe_sounds,
    "park": _Synthesizer.add_park_sounds,
    "rain": _Synthesizer.add_rain_sounds,
    "street": _Synthesizer.add_street_sounds,
    "tram": _Synthesizer.add_tram_sounds,
}


def generate_ambience(scene: str, seconds: Seconds, sample_rate: Hertz, rng: np.random.Generator) -> FloatArray:
    """Return `seconds` of `scene`, a key of `SCENES`, at `sample_rate`."""
    synthesizer = _Synthesizer(seconds, rng)
    SCENES[scene](synthesizer)
    synthesizer.waveform += rng.uniform(0.1, 0.6) * synthesizer.generate_noise(rng.uniform(200, 3000), 2)
    waveform = synthesizer.waveform * rng.uniform(0.01, 0.05) / synthesizer.waveform.std()
    return waveform if sample_rate == SAMPLE_RATE else soxr.resample(waveform, SAMPLE_RATE, sample_rate)


def synthesize_dataset(
    output_directory: Path,
    job: Job,
    *,
    location_count: int = 24,
    seconds: Seconds = 4.0,
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Write `location_count` recordings of each scene, a quarter for testing, and return the manifest's path."""

    def write_location_recordings(indices: tuple[int, int], _: Job) -> list[tuple[str, ...]]:
        scene, location_index = list(SCENES)[indices[0]], indices[1]
        rng = np.random.default_rng([seed, *indices])
        waveform = generate_ambience(scene, seconds, SAMPLE_RATE, rng)
        is_test = location_index % 4 == 3
        rows: list[tuple[str, ...]] = []
        for device in DEVICES if is_test else ["studio", "phone"][: 1 + (location_index % 4 == 0)]:
            name = f"audio/{scene}-{location_index}-{device}.wav"
            if not overwrite:  # `open_output` would refuse any audio file name.
                require_replaceable(output_directory / name)
            with atomic_write(output_directory / name, durable=False, before_rename=record_output) as file:
                soundfile.write(
                    file, DEVICES[device].record_waveform(waveform, SAMPLE_RATE, rng), SAMPLE_RATE, format="WAV"
                )
            rows.append((name, scene, device, f"{scene}-{location_index}", "test" if is_test else "train"))
        return rows

    locations = [
        (scene_index, location_index) for scene_index in range(len(SCENES)) for location_index in range(location_count)
    ]
    manifest = output_directory / "manifest.csv"
    with open_output(manifest, encoding="utf-8-sig", overwrite=overwrite) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["file", "label", "device", "group", "split"])
        for rows in job.map_in_order(write_location_recordings, locations, "Synthesising scenes"):
            writer.writerows(rows)
    return manifest
