"""Run `hearabouts.compare` from a benchmark's command line, and read its output directory."""

import argparse
import json
import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.experiments.comparison.results import Comparison

PEER = "cp-mobile"
PEER_RECIPE = f"{PEER} keep_silence=true"  # as published


def build_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the options that `run_comparison` reads."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--fold", nargs="+", default=[])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def run_comparison(args: argparse.Namespace, recipes: dict[str, str], reference: str) -> Comparison:
    """Compare `recipes`, which maps row titles to recipes, with the row titled `reference`."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hearabouts").setLevel(logging.INFO)
    return hearabouts.compare(
        args.data,
        recipes,
        args.out,
        folds=args.fold,
        seeds=args.seeds,
        epochs=args.epochs,
        settings=args.set,
        reference=reference,
    )


def read_model_paths(results_directory: Path, recipe: str) -> list[tuple[str, Path]]:
    """Return the fold and the model file of each run of `recipe` in a comparison's output directory."""
    rows = json.loads((results_directory / "results.json").read_bytes())["rows"]
    runs_by_recipe = {row["recipe"]: row["runs"] for row in rows}
    return [(run["fold"], results_directory / run["model"]) for run in runs_by_recipe.get(recipe, ())]


def find_main_device(clips: Iterable[Clip]) -> str:
    """Return the device that recorded the most `clips`."""
    return Counter(clip.device for clip in clips).most_common(1)[0][0]
