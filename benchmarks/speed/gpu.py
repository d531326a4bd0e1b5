"""Compare the training steps per second on a CUDA device with those of eager PyTorch on the same device.

    python -m benchmarks.speed.gpu DATA [--recipe NAME...] [--steps N] [--fold K]

"Eager" is our own loop without its CUDA graph. The plain script keeps its features on the GPU, and exists for
`baseline`, `mcd` and `lcnn`. No time includes validation or start-up. A small data set is repeated, so that an epoch
has many steps, as that of the plain script does.
"""

import argparse
import time
from collections.abc import Callable
from itertools import islice
from unittest.mock import patch

import torch

import hearabouts
from benchmarks.common.measurement import print_row
from benchmarks.peers import plain_training
from hearabouts.execution.job import Job
from hearabouts.training.batches import build_example_dataset
from hearabouts.training.hardware import configure_torch
from hearabouts.training.loop import Trainer, build_trainer
from hearabouts.training.training_data import partition_training_data, prepare_training_data, select_windowing

MIN_CLIP_COUNT = 3000
DEVICE = torch.device("cuda", 0)


def measure_rate(run_steps: Callable[[int], object], step_count: int) -> float:
    run_steps(10)
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    run_steps(step_count)
    torch.cuda.synchronize()
    return step_count / (time.perf_counter() - start_time)


def measure_own_rate(name: str, args: argparse.Namespace) -> float:
    settings = ["validation=0", "keep=last", "calibrate=false", "accelerator=cuda"]
    recipe = hearabouts.load_recipe(name, settings, epochs=100 * args.steps)
    with Job() as job, configure_torch(0, DEVICE, job):
        data = prepare_training_data(hearabouts.load_dataset(args.data), args.fold, recipe, 0, job)
        data, partitions = partition_training_data(data, recipe)
        datasets = [
            build_example_dataset(clips * -(-MIN_CLIP_COUNT // len(clips)), size, data, recipe, [], job)
            for clips, size in partitions
        ]
        steps = build_trainer(datasets, data, recipe, select_windowing(data, recipe), DEVICE, job).run_remaining_steps()
        return measure_rate(lambda count: list(islice(steps, count)), args.steps)


def measure_plain_rate(name: str, step_count: int) -> float:
    """Time one epoch on random features of ten seconds."""
    model = plain_training.Model(name, 500, 10).to(DEVICE)
    band_count, batch_size, target_count = (128, 24, 0) if name == "lcnn" else (40, 64, 64 * (name == "mcd"))
    x = torch.rand(step_count * batch_size + target_count, 1, band_count, 500, device=DEVICE)
    y = torch.randint(10, (len(x),), device=DEVICE)

    def run_steps(count: int) -> None:
        rows = slice(count * batch_size + target_count)
        if name == "lcnn":
            plain_training.train_lcnn(model, x[rows], y[rows], 1)
        else:
            is_source = torch.arange(rows.stop, device=DEVICE) >= target_count
            plain_training.train_cnn(model, x[rows], y[rows], is_source, (x[:2], y[:2]), 1)

    return measure_rate(run_steps, step_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--recipe", nargs="+", default=["default", "cp-mobile", "baseline", "mcd", "lcnn"])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--fold")
    args = parser.parse_args()
    print(torch.cuda.get_device_name(DEVICE), "with PyTorch", torch.__version__)
    print_row("Recipe", "Steps per second", "Eager", "Ratio", "Plain script", "Ratio")
    for name in args.recipe:
        rate = measure_own_rate(name, args)
        with patch.object(Trainer, "_is_capturable", False):
            other_rates = [measure_own_rate(name, args)]
        other_rates += [measure_plain_rate(name, args.steps)] if name in ("baseline", "mcd", "lcnn") else []
        print_row(name, f"{rate:.0f}", *(f"{other:.0f} | {rate / other:.1f}" for other in other_rates))


if __name__ == "__main__":
    main()
