"""Measure the accuracy that `adapt` gains on each unseen device, for the models of a comparison.

    python -m benchmarks.accuracy.adaptation DATA RESULTS [--recipe NAME...] [--labeled]

A sample consists of the device's recordings of training groups, so it has no test clip: 40 at random, or up to 12 of
one scene. Each pair of a fold and a device takes the next two scenes in rotation. A declined adaptation counts as the
unchanged model. A case is one sample of one device, for the first seed's model of one fold.
"""

import argparse
import time
from collections import defaultdict
from copy import replace
from itertools import count
from pathlib import Path

import numpy as np

import hearabouts
from benchmarks.common.comparison import find_main_device, read_model_paths
from benchmarks.common.measurement import print_row
from hearabouts.data.dataset import Clip, Dataset, Split

SAMPLE_CLIP_COUNT = 40


def measure_accuracy(model: hearabouts.Model, dataset: Dataset, clips: list[Clip]) -> float:
    """Return the accuracy of `model` on `clips`, in %."""
    return 100 * hearabouts.evaluate(model, replace(dataset, own_split=Split(test=tuple(clips)))).accuracy


def print_adaptation_rows(recipe: str, dataset: Dataset, model_paths: dict[str, Path], is_labeled: bool) -> None:
    """Print a row for each unseen device, with means over the folds. `model_paths` maps each fold to its model file."""
    source_accuracies, cases, max_seconds = [], defaultdict(list), 0.0
    scene_indices, rng = count(), np.random.default_rng(0)
    for fold, path in model_paths.items():
        model, split = hearabouts.load(path), dataset.split(fold)
        source_device, training_groups = find_main_device(split.train), {clip.group for clip in split.train}
        source_clips = [clip for clip in split.test if clip.device == source_device]
        source_accuracies.append(measure_accuracy(model, dataset, source_clips))
        for device in sorted({clip.device for clip in split.test} - set(model.card.devices)):
            test_clips = [clip for clip in split.test if clip.device == device]
            candidates = [clip for clip in dataset.clips if clip.device == device and clip.group in training_groups]
            candidates = [candidates[index] for index in rng.permutation(len(candidates))]
            scenes = [model.classes[next(scene_indices) % len(model.classes)] for _ in range(2)]
            samples = [("all", candidates[:SAMPLE_CLIP_COUNT])]
            samples += [("single", [clip for clip in candidates if clip.label == scene][:12]) for scene in scenes]
            accuracy = measure_accuracy(model, dataset, test_clips)
            for kind, sample in samples:
                start_time = time.perf_counter()
                try:
                    adapted = hearabouts.adapt(model, Dataset(dataset.source, tuple(sample)), unlabelled=not is_labeled)
                except hearabouts.AdaptationError:
                    adapted = None
                max_seconds = max(max_seconds, time.perf_counter() - start_time)
                change = measure_accuracy(adapted, dataset, test_clips) - accuracy if adapted else 0
                cases[device, kind].append((accuracy, change, bool(adapted)))
    for device in sorted({device for device, _ in cases}):
        accuracy = np.mean([case[0] for case in cases[device, "all"]])
        cells = [f"{accuracy:.1f}", f"{np.mean(source_accuracies) - accuracy:.1f}"]
        for kind in ("all", "single"):
            _, changes, is_adapted = zip(*cases[device, kind], strict=True)
            cells += [f"{np.mean(changes):+.1f}", f"{sum(is_adapted)} of {len(changes)}", f"{min(changes):+.1f}"]
        print_row(recipe, device, *cells, f"{max_seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("results", type=Path)
    parser.add_argument("--recipe", nargs="+", default=["baseline", "default"])
    parser.add_argument("--labeled", action="store_true")
    args = parser.parse_args()
    case_titles = ["Adapted", "Worst case"]
    print_row("Recipe", "Device", "Before", "Gap", "All scenes", *case_titles, "One scene", *case_titles, "Longest")
    for recipe in args.recipe:
        model_paths = dict(sorted(dict(reversed(read_model_paths(args.results, recipe))).items()))
        print_adaptation_rows(recipe, hearabouts.load_dataset(args.data), model_paths, args.labeled)


if __name__ == "__main__":
    main()
