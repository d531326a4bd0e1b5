"""Measure how steady the label of `listen` is, and how soon it follows a change of scene.

    python -m benchmarks.accuracy.live_smoothing DATA FOLD=MODEL... [--device NAME...] [--smoothing SECONDS...]

A steady scene is the test clips of one recording on one device, joined. A change joins two such scenes of different
classes, each of which the model classifies correctly as a whole. Its delay ends at the first window with the new label.
"""

import argparse
import io
from collections import defaultdict
from itertools import pairwise

import numpy as np

import hearabouts
from benchmarks.common.audio import read_mono
from benchmarks.common.measurement import print_row
from hearabouts.data.dataset import Dataset
from hearabouts.inference.live_smoothing import DEFAULT_DELAY_SECONDS

SCENE_SECONDS = 20


def read_scenes(dataset: Dataset, fold: str, devices: list[str], sample_rate: int) -> list[tuple[str, str, np.ndarray]]:
    """Return the device, the label and the samples of each steady scene that lasts `SCENE_SECONDS` or more."""
    parts = defaultdict(list)
    for clip in (clip for clip in dataset.split(fold).test if clip.device in devices):
        parts[clip.device, clip.label, clip.group].append(read_mono(clip.file, sample_rate))
    scenes = [(device, label, np.concatenate(samples)) for (device, label, _), samples in parts.items()]
    return [scene for scene in scenes if len(scene[2]) >= SCENE_SECONDS * sample_rate]


def list_changes(model: hearabouts.Model, scenes: list[tuple[str, str, np.ndarray]]) -> list[tuple[str, np.ndarray]]:
    """Return the second label and the samples of each change, which is at `SCENE_SECONDS`."""
    sample_rate, rng = model.card.frontend.sample_rate, np.random.default_rng(0)
    size = SCENE_SECONDS * sample_rate
    excerpts = [(device, label, samples[:size]) for device, label, samples in scenes]
    excerpts = [excerpt for excerpt in excerpts if model.predict(excerpt[2], sample_rate).label == excerpt[1]]
    excerpts.sort(key=lambda excerpt: (excerpt[0], rng.random()))
    return [
        (second[1], np.concatenate([first[2], second[2]]))
        for first, second in pairwise(excerpts)
        if first[0] == second[0] and first[1] != second[1]
    ]


def listen_to_samples(model: hearabouts.Model, samples: np.ndarray, smoothing: float) -> list[hearabouts.Prediction]:
    stream, sample_rate = io.BytesIO(samples.astype("<f4").tobytes()), model.card.frontend.sample_rate
    return list(model.listen(stream, sample_rate, encoding="f32le", smoothing=smoothing))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+", metavar="FOLD=MODEL")
    parser.add_argument("--device", nargs="+", default=["s1", "s2", "s3", "s4"])
    parser.add_argument("--smoothing", nargs="+", type=float, default=[0, DEFAULT_DELAY_SECONDS])
    args = parser.parse_args()
    dataset = hearabouts.load_dataset(args.data)
    is_changed, is_correct, delays = (defaultdict(list) for _ in range(3))
    for fold, path in (entry.split("=", 1) for entry in args.models):
        model = hearabouts.load(path)
        scenes = read_scenes(dataset, fold, args.device, model.card.frontend.sample_rate)
        changes = list_changes(model, scenes)
        for smoothing in args.smoothing:
            for _, label, samples in scenes:
                labels = [prediction.label for prediction in listen_to_samples(model, samples, smoothing)]
                is_changed[smoothing] += [first != second for first, second in pairwise(labels)]
                is_correct[smoothing] += [window_label == label for window_label in labels]
            for label, samples in changes:
                ends = (window.end for window in listen_to_samples(model, samples, smoothing) if window.label == label)
                delays[smoothing].append(next((end for end in ends if end > SCENE_SECONDS), np.inf) - SCENE_SECONDS)
    print_row("Smoothing", "Windows", "Label changes", "Correct windows", "Changes", "Median delay", "Within 5 s")
    for smoothing in args.smoothing:
        print_row(
            f"{smoothing:g}",
            len(is_correct[smoothing]),
            f"{np.mean(is_changed[smoothing]):.1%}",
            f"{np.mean(is_correct[smoothing]):.1%}",
            len(delays[smoothing]),
            f"{np.median(delays[smoothing]):.1f} s",
            f"{np.mean(np.array(delays[smoothing]) <= 5):.0%}",
        )


if __name__ == "__main__":
    main()
