"""Measure the accuracy of a recipe's models and of each kind of export, on pieces of one second.

    python -m benchmarks.accuracy.exports DATA RESULTS RECIPE [--peer RESULTS RECIPE]

RESULTS is the output directory of a comparison that includes RECIPE. With a peer, its models replace the exports.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import hearabouts
from benchmarks.common.comparison import read_model_paths
from benchmarks.common.measurement import print_row
from hearabouts.data.splits import compute_group_ids
from hearabouts.evaluation.intervals import estimate_accuracy, estimate_difference
from hearabouts.experiments.comparison.tables import format_estimate

TARGETS = {"int8 ONNX": ("onnx", "int8.onnx"), "int8 C": ("embedded", "c"), "int8 LiteRT": ("litert", "int8.tflite")}


def main(directory: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("results", type=Path)
    parser.add_argument("recipe")
    parser.add_argument("--peer", nargs=2, metavar=("RESULTS", "RECIPE"))
    args = parser.parse_args()
    dataset, outcomes, is_unseen = hearabouts.load_dataset(args.data), defaultdict(dict), {}
    if not (model_paths := read_model_paths(args.results, args.recipe)):
        parser.error(f"{args.results}: has no recipe {args.recipe!r}; pass one that its results.md lists")

    def score_system(title: str, path: Path, fold: str) -> None:
        predictions = hearabouts.evaluate(path, dataset, fold=fold, clip_seconds=1, progress=False).outcomes
        for clip, is_correct in zip(predictions.clips, predictions.is_correct, strict=True):
            outcomes[title][clip], is_unseen[clip] = is_correct, predictions.is_unseen(clip.device)

    for fold, model_path in model_paths:
        score_system(args.recipe, model_path, fold)
        for title, (target, name) in TARGETS.items() if not args.peer else ():
            hearabouts.export(model_path, directory / name, target=target, calibration_data=dataset, fold=fold)
            score_system(title, directory / name, fold)
    for fold, model_path in read_model_paths(Path(args.peer[0]), args.peer[1]) if args.peer else ():
        score_system(args.peer[1], model_path, fold)

    clips = [clip for clip in outcomes[args.recipe] if all(clip in scores for scores in outcomes.values())]
    mask, groups = np.array([is_unseen[clip] for clip in clips]), np.array(compute_group_ids(clips))
    is_correct = {title: np.array([[scores[clip] for clip in clips]]) for title, scores in outcomes.items()}
    reference = is_correct[args.recipe][:, mask]
    print_row("System", f"All {len(clips):,} pieces", "Unseen devices", "Difference", f"Errors of {args.recipe} / its")
    for title, values in is_correct.items():
        print_row(
            title,
            f"{100 * values.mean():.1f}",
            format_estimate(estimate_accuracy(values[:, mask], groups[mask])),
            format_estimate(estimate_difference(values[:, mask] - reference, groups[mask]), signed=True),
            f"{(1 - reference.mean()) / (1 - values[:, mask].mean()):.2f}",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
