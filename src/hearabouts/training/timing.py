"""Estimate the duration of a training by running a few of its steps."""

import time
from copy import replace
from itertools import islice

import numpy as np

from hearabouts.execution.job import Job
from hearabouts.training.batches import build_example_dataset
from hearabouts.training.hardware import configure_torch, select_torch_device
from hearabouts.training.loop import build_trainer
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData, partition_training_data, select_windowing
from hearabouts.training.validation import compute_window_logits
from hearabouts.types import Seconds

_TIMED_SECONDS: Seconds = 1.0
_MAX_TIMED_STEP_COUNT = 64
_TIMED_CLIP_COUNT = 4
_EXPORT_SECONDS: Seconds = 6.0


def estimate_training_seconds(data: TrainingData, recipe: Recipe, test_clip_count: int, job: Job) -> Seconds:
    """Return the time to train a network without its teachers, to validate and export it, and to score it."""
    data, partitions = partition_training_data(data, recipe)
    windowing, device = select_windowing(data, recipe), select_torch_device(recipe.schedule)
    datasets = [build_example_dataset(*partition, data, recipe, [], job) for partition in partitions]
    # A student's step costs the same with any teacher's logits.
    datasets = [replace(dataset, teacher_logits=dataset.labels) for dataset in datasets]
    with configure_torch(data.seed, device, job):
        trainer = build_trainer(datasets, replace(data, validation=[], calibration=[]), recipe, windowing, device, job)
        step_times = [time.perf_counter()]
        for _ in job.iter_until_cancelled(islice(trainer.run_remaining_steps(), _MAX_TIMED_STEP_COUNT)):
            step_times.append(time.perf_counter())
            if len(step_times) > 2 and step_times[-1] - step_times[0] > _TIMED_SECONDS:
                break
        durations = np.diff(step_times)
        step_seconds = float(durations[len(durations) // 2 :].mean())  # The first steps select the kernels.
        features = [data.features[clip] for clip in data.train[:_TIMED_CLIP_COUNT]]
        for _ in range(2):  # The first pass selects the kernels.
            start_time = time.perf_counter()
            compute_window_logits(trainer.learner.classifier, features, windowing, job)
            clip_seconds = (time.perf_counter() - start_time) / len(features)
    validated_clip_count = len(data.validation) * (trainer.epoch_count // trainer.validation_interval)
    return (
        step_seconds * trainer.total_step_count
        + clip_seconds * (validated_clip_count + test_clip_count)
        + _EXPORT_SECONDS
    )
