"""Survey a generated card whose hourly shares are known, and print the error of each label.

    python -m benchmarks.accuracy.survey_shares MODEL SCENES [--fold K] [--out DIRECTORY]

The card has two sites and two days, with a minute of sound every 20 minutes. Each minute is six random clips of SCENES,
from the test clips of the fold if one is given. One site loses five hours, and the other's microphone dies for six.
With `sounds`, a class's true share is that of the scenes that `sound_sources` lists as its examples.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import soundfile

import hearabouts
from benchmarks.accuracy.sound_sources import SOURCES
from benchmarks.common.audio import read_mono
from benchmarks.common.measurement import print_row

SAMPLE_RATE, CLIP_SECONDS = 32_000, 10
SCENES = ("forest_birds", "rain", "cafe_restaurant")


def write_card(directory: Path, clips: dict[str, list[np.ndarray]]) -> dict[tuple[str, datetime], Counter[str]]:
    """Write the recordings, and return the seconds of each scene in each hour of each site."""
    rng, seconds_by_hour = np.random.default_rng(0), defaultdict(Counter)
    for site, step in ((site, step) for site in ("meadow", "pond") for step in range(2 * 24 * 3)):
        time, hours = datetime(2026, 5, 1) + timedelta(minutes=20 * step), step / 3
        if site == "meadow" and 30 <= hours < 35:
            continue
        weights = np.array([0.05 + 2 * np.exp(-(((time.hour - 6) / 3) ** 2)), 0.5, 0.1 + (12 <= time.hour < 18)])
        scenes = rng.choice(SCENES, 6, p=weights / weights.sum()).tolist()
        samples = np.concatenate([clips[scene][rng.integers(len(clips[scene]))] for scene in scenes])
        if site == "pond" and 10 <= hours < 16:
            samples = rng.integers(-1, 2, len(samples)) / 32_768
        else:
            seconds_by_hour[site, time.replace(minute=0)].update(scenes * CLIP_SECONDS)
        (directory / site).mkdir(parents=True, exist_ok=True)
        soundfile.write(directory / site / f"{time:%Y%m%d_%H%M%S}.WAV", samples, SAMPLE_RATE)
    return seconds_by_hour


def main(directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--fold")
    parser.add_argument("--out", type=Path, default=directory)
    args, clips = parser.parse_args(), defaultdict(list)
    for clip in hearabouts.load_dataset(args.data).split(args.fold).test:
        if clip.label in SCENES:
            samples = read_mono(clip.file, SAMPLE_RATE)
            clips[clip.label].append(np.resize(samples, CLIP_SECONDS * SAMPLE_RATE))
    true_seconds, model = write_card(args.out / "card", clips), hearabouts.load(args.model)
    survey = hearabouts.summarize_recordings(model, args.out / "card", args.out / "survey")
    classes = {
        scene: next(name for name, (labels, _) in SOURCES.items() if scene in labels.split()) for scene in SCENES
    }
    shares = {(row.site, row.date, row.hour, row.label): row.time_fraction for row in survey.durations}
    print_row("Label", "Mean error in points", "Mean absolute", "Largest", "Hours within 5 points")
    for scene in SCENES:
        label = scene if scene in model.classes else classes[scene]
        errors = [
            100 * (shares[site, hour.date(), hour.hour, label] - seconds[scene] / seconds.total())
            for (site, hour), seconds in true_seconds.items()
        ]
        sizes = np.abs(errors)
        print_row(
            label,
            f"{np.mean(errors):+.1f}",
            f"{sizes.mean():.1f}",
            f"{sizes.max():.1f}",
            f"{np.sum(sizes <= 5)} of {len(sizes)}",
        )
    print(*(f"{fault.site}: {fault.message}" for fault in survey.faults), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
