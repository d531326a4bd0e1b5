"""Estimate how long the runs of a comparison will take, from a few timed steps of each recipe."""

from collections.abc import Sequence
from copy import replace
from heapq import heapreplace

from hearabouts.data.dataset import Dataset
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.runs import Run
from hearabouts.training.model_cache import ModelCacheEntry, compute_training_digest
from hearabouts.training.pipeline import list_teacher_recipes
from hearabouts.training.training_data import prepare_training_data
from hearabouts.types import Seconds


def estimate_remaining_seconds(runs: Sequence[Run], dataset: Dataset, job: Job) -> tuple[Seconds, int]:
    """Return the wall time of `runs` on this machine, and the number of them that run at a time.

    The first run of each row is timed, and stands for its other folds and seeds. A cached model takes no time.
    """
    from hearabouts.training.hardware import select_torch_device  # imports torch
    from hearabouts.training.timing import estimate_training_seconds

    worker_count = 1 if job.is_remote else min(job.cpu_count, len(runs))
    shares_gpu = any(select_torch_device(run.recipe.schedule).type != "cpu" for run in runs if run.recipe)
    # The kernels of runs that share a GPU run in turn.
    finish_times, counted_digests = [0.0] * (1 if shares_gpu else worker_count), set[str]()
    seconds_by_recipe: dict[str, Seconds] = {}
    with Job(cancellation=job.cancellation) as worker_job:
        worker_job.cpu_count = 1 if job.is_remote else job.cpu_count // worker_count
        for run in sorted(runs, key=lambda run: run.priority):
            if not run.recipe:
                continue
            data = prepare_training_data(dataset, run.fold, run.recipe, run.seed, job)
            seconds = 0.0
            for recipe in (run.recipe, *list_teacher_recipes(data, run.recipe).values()):
                digest, key = compute_training_digest(data, recipe), replace(recipe, name="").to_toml()
                if ModelCacheEntry(job.cache, digest).exists() or digest in counted_digests:
                    if recipe is run.recipe:  # Its teachers are not needed.
                        break
                    continue
                if key not in seconds_by_recipe:
                    test_clip_count = len(dataset.split(run.fold).test)
                    seconds_by_recipe[key] = estimate_training_seconds(data, recipe, test_clip_count, worker_job)
                seconds += seconds_by_recipe[key]
                counted_digests.add(digest)
            heapreplace(finish_times, finish_times[0] + seconds)
    return max(finish_times), worker_count
