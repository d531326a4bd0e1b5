"""Compare the speed of `train` with that of a librosa and PyTorch script, on the same clips and epochs.

    python -m benchmarks.speed.training DATA [--recipe NAME...] [--epochs N] [--seed N] [--fold K]

Both are timed as whole processes, including feature extraction.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

import hearabouts
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row
from hearabouts.data.splits import compute_group_ids
from hearabouts.evaluation.intervals import estimate_difference
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.tables import format_estimate
from hearabouts.training.training_data import prepare_training_data

PEER_COMMAND = (sys.executable, "-m", "benchmarks.peers.plain_training")


def write_manifest(data: str, fold: str, recipe: str, path: Path) -> None:
    """Write `fold` with an explicit validation split, so that both programs validate on the same clips."""
    dataset = hearabouts.load_dataset(data)
    with Job() as job:
        training_data = prepare_training_data(dataset, fold, hearabouts.load_recipe(recipe), 0, job)
    splits = {"train": training_data.train, "validation": training_data.validation, "test": dataset.split(fold).test}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "label", "device", "group", "split"])
        for split_name, clips in splits.items():
            writer.writerows((clip.file.absolute(), clip.label, clip.device, clip.group, split_name) for clip in clips)


def compare_training_times(recipe: str, args: argparse.Namespace, directory: Path) -> None:
    manifest, model_path = directory / "clips.csv", directory / "model.hear"
    weights_path, submission_path = directory / "peer.pt", directory / "peer.tsv"
    write_manifest(args.data, args.fold, recipe, manifest)
    peer_seconds = measure_process(
        *PEER_COMMAND, "train", manifest, recipe, args.epochs, weights_path, args.seed, cache_directory=directory
    ).seconds
    peer_test = measure_process(*PEER_COMMAND, "test", manifest, recipe, 0, weights_path, cache_directory=directory)
    submission_path.write_text(peer_test.stdout, "utf-8")
    peer_evaluation = hearabouts.score(submission_path, manifest)
    print_row(
        recipe, args.epochs, "plain script", f"{peer_seconds:.0f} s", "", f"{100 * peer_evaluation.accuracy:.1f}", ""
    )
    for precision in ("auto", "float32"):
        command = [*HEARABOUTS_COMMAND, "train", manifest, "--recipe", recipe, "--epochs", args.epochs]
        command += ["--seed", args.seed, "--set", f"precision={precision}", "--out", model_path]
        seconds = measure_process(*command, cache_directory=directory / precision).seconds
        evaluation = hearabouts.evaluate(model_path, manifest)
        difference = estimate_difference(
            evaluation.outcomes.is_correct - peer_evaluation.outcomes.is_correct,
            compute_group_ids(evaluation.outcomes.clips),
        )
        cells = [f"{seconds:.0f} s", f"{peer_seconds / seconds:.1f}", f"{100 * evaluation.accuracy:.1f}"]
        print_row("", "", f"hearabouts, {precision}", *cells, format_estimate(difference, signed=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--recipe", nargs="+", choices=["baseline", "mcd", "lcnn"], default=["baseline", "mcd"])
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fold", default="1")
    args = parser.parse_args()
    print("| Recipe | Epochs | Program | Time | Ratio | Test accuracy | Difference |\n|---|--:|---|--:|--:|--:|--:|")
    for recipe in args.recipe:
        with tempfile.TemporaryDirectory() as directory:
            compare_training_times(recipe, args, Path(directory))


if __name__ == "__main__":
    main()
