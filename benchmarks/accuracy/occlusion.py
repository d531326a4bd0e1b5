"""Measure whether occlusion finds a sound that was added to noise at a known time and frequency.

    python -m benchmarks.accuracy.occlusion [RECIPE...]

Each recipe learns classes that differ only by such a sound. It is then explained on new clips.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.signal
import soundfile
import soxr

import hearabouts
from benchmarks.common.measurement import print_row
from hearabouts.execution.job import Job
from hearabouts.frontend.filters import compute_band_centers
from hearabouts.frontend.mel import iter_mel_energies
from hearabouts.inference.occlusion import BAND_PATCH_COUNT, TIME_PATCH_COUNT, compute_evidence

SAMPLE_RATE, SECONDS, CLIP_COUNT = 32_000, 3, 20
FREQUENCIES_HZ = {"chirps": 3300, "thumps": 170, "hiss": 1220, "whine": 5500}
EVENTS = ("chirps", "thumps")  # These fill one patch of time, and the others the whole clip.


def generate_clip(label: str, time_index: int, rng: np.random.Generator) -> np.ndarray:
    times = np.arange(SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    samples = scipy.signal.lfilter([1], [1, -rng.uniform(0.8, 0.98)], rng.normal(size=len(times)))
    samples *= np.interp(times, np.linspace(0, SECONDS, 4), rng.uniform(0.7, 1.3, 4)) / samples.std()
    phase = 2 * np.pi * FREQUENCIES_HZ.get(label, 0) * rng.uniform(0.98, 1.02) * times
    is_active = (times * TIME_PATCH_COUNT // SECONDS == time_index) & (np.sin(rng.uniform(20, 35) * times) > 0.4)
    band_pass = scipy.signal.butter(6, [1100, 1350], "band", fs=SAMPLE_RATE, output="sos")
    sounds = {
        "chirps": is_active * np.sin(phase + 4 * np.sin(40 * times)),
        "thumps": is_active * 3 * np.sin(phase),
        "hiss": 6 * scipy.signal.sosfilt(band_pass, rng.normal(size=len(times))),
        "whine": 0.25 * np.sin(phase),
    }
    return (0.02 * (samples + sounds.get(label, 0))).astype(np.float32)


def measure_label(model: hearabouts.Model, label: str, rng: np.random.Generator) -> str:
    frontend, results = model.card.frontend, []
    band_index = np.abs(compute_band_centers(frontend) - FREQUENCIES_HZ[label]).argmin()
    band_patches = (band_index + np.array([-2, 2])).clip(0, frontend.bands - 1) * BAND_PATCH_COUNT // frontend.bands
    for time_index in np.arange(CLIP_COUNT) % TIME_PATCH_COUNT:
        samples = soxr.resample(generate_clip(label, time_index, rng), SAMPLE_RATE, frontend.sample_rate)
        energies = np.concatenate(list(iter_mel_energies([samples], frontend)))
        evidence = compute_evidence(model.predictor, energies, model.classes.index(label), Job()).clip(0)
        is_true_patch = np.zeros(evidence.shape, bool)
        is_true_patch[time_index if label in EVENTS else slice(None), band_patches] = True
        results.append(is_true_patch.flat[evidence.argmax()])
    return f"{sum(results)} of {CLIP_COUNT}"


def main(recipes: list[str]) -> None:
    rng = np.random.default_rng(0)
    print_row("The strongest patch has the sound", *FREQUENCIES_HZ)
    with tempfile.TemporaryDirectory() as directory:
        for label in (*FREQUENCIES_HZ, "noise"):
            Path(directory, label).mkdir()
            for index in range(CLIP_COUNT):
                samples = generate_clip(label, index % TIME_PATCH_COUNT, rng)
                soundfile.write(Path(directory, label, f"{index}.wav"), samples, SAMPLE_RATE)
        for recipe in recipes or ["default", "pretrained"]:
            model = hearabouts.train(directory, recipe, epochs=100, progress=False)
            print_row(recipe, *(measure_label(model, label, rng) for label in FREQUENCIES_HZ))


if __name__ == "__main__":
    main(sys.argv[1:])
