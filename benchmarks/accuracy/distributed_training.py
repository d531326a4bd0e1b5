"""Compare the accuracy of training in two processes under torchrun with that of one process.

    python -m benchmarks.accuracy.distributed_training DATA [--recipe NAME...] [--fold K...] [--seeds N] [--epochs N]

Each row pools the folds and the seeds. The last column shows the variation between seeds in one process.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import hearabouts
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row
from hearabouts.data.splits import compute_group_ids
from hearabouts.evaluation.intervals import estimate_difference
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.experiments.comparison.tables import format_estimate

TORCHRUN_COMMAND = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
DISTRIBUTED_COMMAND = (*TORCHRUN_COMMAND, "--nproc-per-node", 2, "-m", "hearabouts")


def train_and_evaluate(
    launcher: Sequence[object], recipe: str, fold: str, seed: int, args: argparse.Namespace
) -> LabeledPredictions:
    """Train a model with the command `launcher`, and return its predictions for the test split of `fold`."""
    with tempfile.TemporaryDirectory() as directory:
        model_path, cache_directory = Path(directory, "model.hear"), Path(hearabouts.cache_info().folder)
        options = ["--recipe", recipe, "--fold", fold, "--seed", seed, "--out", model_path]
        options += ["--epochs", args.epochs] if args.epochs else []
        measure_process(*launcher, "train", args.data, *options, cache_directory=cache_directory)
        return hearabouts.evaluate(model_path, args.data, fold=fold).outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--recipe", nargs="+", default=["default", "mcd"])
    parser.add_argument("--fold", nargs="+")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    folds = args.fold or list(hearabouts.load_dataset(args.data).folds)
    print_row("Recipe", "One process", "Two processes", "Difference", "One process, by seed")
    for recipe in args.recipe:
        runs = [
            [[train_and_evaluate(launcher, recipe, fold, seed, args) for fold in folds] for seed in range(args.seeds)]
            for launcher in (HEARABOUTS_COMMAND, DISTRIBUTED_COMMAND)
        ]
        single_scores, distributed_scores = (  # each shaped (seeds, clips)
            np.array([np.concatenate([run.is_correct for run in seed_runs]) for seed_runs in launcher_runs])
            for launcher_runs in runs
        )
        group_ids = compute_group_ids([clip for run in runs[0][0] for clip in run.clips])
        difference = estimate_difference((distributed_scores - single_scores).mean(0), group_ids)
        print_row(
            f"`{recipe}`",
            *(f"{100 * scores.mean():.1f}" for scores in (single_scores, distributed_scores)),
            format_estimate(difference, signed=True),
            ", ".join(f"{100 * accuracy:.1f}" for accuracy in single_scores.mean(1)),
        )


if __name__ == "__main__":
    main()
