"""Compare the accuracy and calibration of our recipes with two peers', on devices that are absent from training.

    python -m benchmarks.accuracy.headline DATA... --out DIRECTORY [--recipe NAME...] [--seeds N] [--clips-per-class N]

The peers are CP-Mobile, with one seed, and the usual YAMNet script. Each system's predictions are saved in DIRECTORY as
SYSTEM-DATA.csv. A system that has such a file there or in benchmarks/predictions is not trained again; CP-Mobile would
take hours on a CPU. `--clips-per-class` trains on that many clips of each class, from one device where it has them.
"""

import argparse
import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hearabouts
from benchmarks.common.comparison import PEER, PEER_RECIPE, find_main_device
from benchmarks.common.measurement import print_row
from benchmarks.peers.plain_yamnet import PlainYamnet, fit_classifier
from hearabouts.data.dataset import Dataset, Split
from hearabouts.data.splits import compute_group_ids
from hearabouts.encoders import yamnet
from hearabouts.evaluation.intervals import estimate_accuracy, estimate_difference
from hearabouts.evaluation.labeled_predictions import LabeledPredictions, is_unseen
from hearabouts.evaluation.metrics import compute_calibration_bins
from hearabouts.experiments.comparison.tables import format_estimate
from hearabouts.storage.outputs import open_output

YAMNET_PEER = "yamnet-script"
SAVED_DIRECTORY = Path(__file__).parents[1] / "predictions"


class PredictionRow(NamedTuple):
    file: str
    fold: str
    seed: int
    label: str
    confidence: float


def build_rows(predictions: LabeledPredictions, fold: str, seed: int) -> list[PredictionRow]:
    columns = zip(predictions.clips, predictions.predicted_labels, predictions.confidence.tolist(), strict=True)
    return [PredictionRow(clip.name, fold, seed, label, round(confidence, 3)) for clip, label, confidence in columns]


def write_rows(path: Path, rows: Iterable[PredictionRow]) -> None:
    with open_output(path, encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([PredictionRow._fields, *rows])


def read_rows(path: Path) -> list[PredictionRow]:
    with path.open(newline="", encoding="utf-8") as file:
        _, *rows = csv.reader(file)
    return [PredictionRow(name, fold, int(seed), label, float(value)) for name, fold, seed, label, value in rows]


def compute_calibration_errors(confidence: np.ndarray, is_correct: np.ndarray) -> np.ndarray:
    """Return the expected calibration error, and its mean for a perfect model with the same confidences."""

    def compute_error(outcomes: np.ndarray) -> float:
        mean_confidence, accuracy, fraction = compute_calibration_bins(confidence.ravel(), outcomes.ravel())
        return float(np.abs(mean_confidence - accuracy) @ fraction)

    draws = np.random.default_rng(0).random((500, *confidence.shape)) < confidence
    return np.array([compute_error(is_correct), np.mean([compute_error(draw) for draw in draws])])


def subsample_training_clips(split: Split, clips_per_class: int) -> Split:
    """Keep `clips_per_class` clips of each class, from its main device and from as many groups as possible."""
    shuffled_clips = [split.train[index] for index in np.random.default_rng(0).permutation(len(split.train))]
    kept_clips = []
    for label in sorted({clip.label for clip in split.train}):
        device = find_main_device(clip for clip in shuffled_clips if clip.label == label)
        group_counts, ranks = Counter(), {}
        for clip in (clip for clip in shuffled_clips if (clip.label, clip.device) == (label, device)):
            group_counts[clip.group] += 1
            ranks[clip] = group_counts[clip.group]
        kept_clips += sorted(ranks, key=ranks.get)[:clips_per_class]
    return replace(split, train=tuple(kept_clips))


def predict_with_yamnet_script(dataset: Dataset) -> list[PredictionRow]:
    files = sorted({clip.file for split in dataset.folds.values() for clip in split.train + split.test})
    embeddings, rows = dict(zip(files, PlainYamnet(yamnet.FILE.read_content()).embed_files(files), strict=True)), []
    for fold, split in dataset.folds.items():
        inputs, test_inputs = (
            np.array([embeddings[clip.file] for clip in clips]) for clips in (split.train, split.test)
        )
        group_ids = compute_group_ids(split.train)
        if min(Counter(label for label, _ in {(clip.label, clip.group) for clip in split.train}).values()) < 2:
            group_ids = list(range(len(inputs)))  # No group can be held out, so single clips are.
        classifier = fit_classifier(inputs, [clip.label for clip in split.train], group_ids)
        for clip, probabilities in zip(split.test, classifier.predict_proba(test_inputs), strict=True):
            label = classifier.classes_[probabilities.argmax()]
            rows.append(PredictionRow(clip.name, fold, 0, label, round(float(probabilities.max()), 3)))
    return rows


def load_or_predict_rows(system: str, dataset: Dataset, title: str, args: argparse.Namespace) -> list[PredictionRow]:
    path = args.out / f"{system}-{title}.csv"
    if saved_path := next(filter(Path.exists, (path, SAVED_DIRECTORY / path.name)), None):
        return read_rows(saved_path)
    if system == YAMNET_PEER:
        rows = predict_with_yamnet_script(dataset)
    else:
        recipe, seed_count = (PEER_RECIPE, 1) if system == PEER else (system, args.seeds)
        results = hearabouts.compare(dataset, {system: recipe}, path.with_suffix(""), seeds=seed_count).results
        rows = [row for result in results for row in build_rows(result.outcomes, result.run.fold, result.run.seed)]
    write_rows(path, rows)
    return rows


@dataclass(frozen=True)
class Scores:
    """For each system, arrays shaped (seeds, clips of unseen devices). `folds` and `groups` describe those clips."""

    is_correct: dict[str, np.ndarray]
    confidence: dict[str, np.ndarray]
    main_device_accuracy: dict[str, str]
    folds: np.ndarray
    groups: np.ndarray


def compute_scores(dataset: Dataset, rows_by_system: dict[str, list[PredictionRow]]) -> Scores:
    # `evaluate` leaves out a test clip that shares audio with a training clip.
    scored_keys = set.intersection(*({(row.fold, row.file) for row in rows} for rows in rows_by_system.values()))
    splits = dataset.folds
    observations = [(fold, clip) for fold in splits for clip in splits[fold].test if (fold, clip.name) in scored_keys]
    main_devices = {fold: find_main_device(split.train) for fold, split in splits.items()}
    trained_devices = {fold: {clip.device for clip in split.train} for fold, split in splits.items()}
    is_main_device = np.array([clip.device == main_devices[fold] for fold, clip in observations])
    mask = np.array([is_unseen(clip.device, trained_devices[fold]) for fold, clip in observations])
    groups = np.array(compute_group_ids([clip for _, clip in observations]))
    scores = Scores({}, {}, {}, np.array([fold for fold, _ in observations])[mask], groups[mask])
    for system, rows in rows_by_system.items():
        rows_by_key = {(row.seed, row.fold, row.file): row for row in rows}
        seeds = sorted({row.seed for row in rows})
        table = [[rows_by_key[seed, fold, clip.name] for fold, clip in observations] for seed in seeds]
        labels = np.array([[row.label for row in seed_rows] for seed_rows in table])
        is_correct = (labels == [clip.label for _, clip in observations]).astype(float)
        scores.is_correct[system] = is_correct[:, mask]
        scores.confidence[system] = np.array([[row.confidence for row in seed_rows] for seed_rows in table])[:, mask]
        scores.main_device_accuracy[system] = (
            f"{100 * is_correct[:, is_main_device].mean():.1f}" if is_main_device.any() else ""
        )
    return scores


def pool_scores(all_scores: Sequence[Scores]) -> Scores:
    """Return the clips of all data sets together, without confidences, for the seeds that every data set has."""
    is_correct = {}
    for system in all_scores[0].is_correct:
        arrays = [scores.is_correct[system] for scores in all_scores]
        is_correct[system] = np.concatenate([array[: min(map(len, arrays))] for array in arrays], axis=1)
    groups = np.concatenate([scores.groups * len(all_scores) + index for index, scores in enumerate(all_scores)])
    return Scores(is_correct, {}, {}, np.zeros(len(groups)), groups)


def print_accuracy_rows(title: str, scores: Scores) -> None:
    peers = (PEER, YAMNET_PEER)
    better_peer = max(peers, key=lambda peer: scores.is_correct[peer].mean())
    for system, is_correct in scores.is_correct.items():
        difference = estimate_difference(is_correct - scores.is_correct[better_peer], scores.groups)
        error_ratios = [(1 - is_correct.mean()) / (1 - scores.is_correct[peer].mean()) for peer in (better_peer, PEER)]
        print_row(
            title,
            system,
            len(is_correct),
            scores.main_device_accuracy.get(system, ""),
            format_estimate(estimate_accuracy(is_correct, scores.groups)),
            "" if system in peers else format_estimate(difference, signed=True),
            *(f"{ratio:.2f}" for ratio in error_ratios),
        )


def print_calibration_rows(title: str, scores: Scores) -> None:
    masks = [*(scores.folds == fold for fold in np.unique(scores.folds)), slice(None)]
    for system, confidence in scores.confidence.items():
        *fold_errors, pooled_errors = (
            compute_calibration_errors(confidence[:, mask], scores.is_correct[system][:, mask]) for mask in masks
        )
        print_row(title, system, *(f"{error:.3f}" for error in (*np.mean(fold_errors, axis=0), *pooled_errors)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recipe", nargs="*", default=["default", "distilled", "pretrained"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--clips-per-class", type=int)
    args, scores_by_title = parser.parse_args(), {}
    for data in args.data:
        dataset = training_dataset = hearabouts.load_dataset(data)
        title = data.resolve().name
        if args.clips_per_class:
            folds = {
                name: subsample_training_clips(split, args.clips_per_class) for name, split in dataset.folds.items()
            }
            training_dataset, title = replace(dataset, folds=folds, own_split=None), f"{title}-{args.clips_per_class}"
        systems = (PEER, YAMNET_PEER, *args.recipe)
        rows_by_system = {system: load_or_predict_rows(system, training_dataset, title, args) for system in systems}
        scores_by_title[title] = compute_scores(dataset, rows_by_system)
    ratio_titles = ["Errors / the better peer's", "Errors / CP-Mobile's"]
    print_row("Data", "System", "Seeds", "Main device", "Unseen devices", "Against the better peer", *ratio_titles)
    for title, scores in scores_by_title.items():
        print_accuracy_rows(title, scores)
    if len(scores_by_title) > 1:
        print_accuracy_rows("pooled", pool_scores(list(scores_by_title.values())))
    print()
    print_row("Data", "System", "Calibration error, mean of the folds", "If perfect", "Folds pooled", "If perfect")
    for title, scores in scores_by_title.items():
        print_calibration_rows(title, scores)


if __name__ == "__main__":
    main()
