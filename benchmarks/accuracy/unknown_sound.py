"""Measure how much unknown sound the default threshold rejects, and how much known sound it keeps.

    python -m benchmarks.accuracy.unknown_sound SCENES VEHICLES EVENTS --recipe NAME [--set KEY=VALUE...]

Every clip is resampled to 16 kHz and cut to its middle five seconds, and clips that are shorter or that are padded with
digital silence are left out, so that neither bandwidth nor length gives one side away.
"""

import argparse
from collections.abc import Iterable
from copy import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import hearabouts
from benchmarks.common.audio import read_mono
from benchmarks.common.measurement import print_row
from hearabouts.data.dataset import Clip, Dataset
from hearabouts.evaluation.labeled_predictions import is_unseen

SAMPLE_RATE, SECONDS = 16_000, 5
FRAME_SIZE, MAX_SILENT_FRACTION = 320, 0.02
EVENTS_WITHIN_SCENES = {
    *("chirping_birds", "crow", "crickets", "frog", "insects", "wind", "thunderstorm"),
    *("pouring_water", "water_drops", "airplane", "train", "engine", "car_horn", "siren"),
}
VEHICLE_SCENES = {"street_traffic", "transport_interior"}


def load_excerpts(clips: Iterable[Clip]) -> list[np.ndarray]:
    excerpts = []
    for clip in clips:
        samples = read_mono(clip.file, SAMPLE_RATE)
        excerpt = samples[max(len(samples) - SECONDS * SAMPLE_RATE, 0) // 2 :][: SECONDS * SAMPLE_RATE]
        frames = excerpt[: len(excerpt) // FRAME_SIZE * FRAME_SIZE].reshape(-1, FRAME_SIZE)
        sound_seconds = (np.ptp(frames, axis=1) > 1e-4 * np.ptp(excerpt)).sum() * FRAME_SIZE / SAMPLE_RATE
        if sound_seconds >= (1 - MAX_SILENT_FRACTION) * SECONDS:
            excerpts.append(excerpt)
    return excerpts


def score_excerpts(model: hearabouts.Model, excerpts: list[np.ndarray]) -> np.ndarray:
    """Return the in-distribution scores. A clip without signal gets no scene, so it counts as rejected."""
    return np.array(
        [prediction.in_distribution_score or 0 for prediction in model.predict_batch(excerpts, SAMPLE_RATE)]
    )


def print_rates(title: str, pairs: list[tuple[np.ndarray, np.ndarray]], threshold: float) -> None:
    """`pairs` has the scores of the known and the unknown clips in each fold."""
    known, unknown = (np.concatenate(scores) for scores in zip(*pairs, strict=True))
    auroc = roc_auc_score(np.arange(len(known) + len(unknown)) < len(known), np.concatenate([known, unknown]))
    kept_by_fold = [np.mean(scores >= threshold) for scores, _ in pairs]
    rates = (np.mean(known >= threshold), min(kept_by_fold), np.mean(unknown < threshold))
    print_row(title, len(known), len(unknown), *(f"{100 * rate:.1f}" for rate in rates), f"{auroc:.3f}")


def measure_folds(
    title: str, dataset: Dataset, unknown_sets: dict[str, list[np.ndarray]], args: argparse.Namespace
) -> None:
    pairs = {name: [] for name in unknown_sets}
    for fold, split in dataset.folds.items():
        model = hearabouts.train(dataset, args.recipe, fold=fold, settings=args.set, progress=False)
        known = score_excerpts(model, load_excerpts(c for c in split.test if is_unseen(c.device, model.card.devices)))
        for name, excerpts in unknown_sets.items():
            pairs[name].append((known, score_excerpts(model, excerpts)))
    for name in unknown_sets:
        print_rates(f"{title} against {name}", pairs[name], model.card.detector.threshold)
    if len(unknown_sets) > 1:
        fold_pairs = zip(*pairs.values(), strict=True)
        pooled = [(entries[0][0], np.concatenate([unknown for _, unknown in entries])) for entries in fold_pairs]
        print_rates(f"{title} against both", pooled, model.card.detector.threshold)


def measure_left_out_scenes(dataset: Dataset, args: argparse.Namespace) -> None:
    """Leave each scene out of the training of one fold, in rotation. Its test clips in that fold are unknown."""
    pairs, folds = [], list(dataset.folds.items())
    for index, label in enumerate(sorted({clip.label for clip in dataset.clips})):
        fold, split = folds[index % len(folds)]
        split = replace(split, train=tuple(clip for clip in split.train if clip.label != label))
        model = hearabouts.train(
            replace(dataset, folds={fold: split}), args.recipe, fold=fold, settings=args.set, progress=False
        )
        clips = [clip for clip in split.test if is_unseen(clip.device, model.card.devices)]
        subsets = ([clip for clip in clips if (clip.label == label) == is_left_out] for is_left_out in (False, True))
        pairs.append(tuple(score_excerpts(model, load_excerpts(subset)) for subset in subsets))
    print_rates("scenes against a scene left out", pairs, model.card.detector.threshold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("scenes", "vehicles", "events"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--recipe", required=True)
    parser.add_argument("--set", nargs="*", default=[])
    args = parser.parse_args()
    scenes, vehicles, events = map(hearabouts.load_dataset, (args.scenes, args.vehicles, args.events))
    event_excerpts = load_excerpts(clip for clip in events.clips if clip.label not in EVENTS_WITHIN_SCENES)
    scene_excerpts = load_excerpts(c for c in scenes.clips if c.device == "a" and c.label not in VEHICLE_SCENES)
    print_row("Sound", "Known", "Unknown", "Kept", "Kept in the worst fold", "Rejected", "AUROC")
    measure_folds("scenes", scenes, {"events": event_excerpts}, args)
    measure_folds("vehicles", vehicles, {"events": event_excerpts, "scenes": scene_excerpts}, args)
    measure_left_out_scenes(scenes, args)


if __name__ == "__main__":
    main()
