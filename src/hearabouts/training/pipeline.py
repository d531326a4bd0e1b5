"""From a manifest to a model, step by step. torch is imported only to train a network on validated data."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack
from copy import replace
from itertools import chain
from pathlib import Path
from typing import Any

from hearabouts.data.features import load_features
from hearabouts.data.layouts import DatasetSource, iter_protected_paths, load_dataset
from hearabouts.errors import UsageError, require_extra
from hearabouts.execution.environment import is_distributed
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.model import Model, load
from hearabouts.storage.outputs import validate_output_path
from hearabouts.training.callbacks import Callback, ignore_metrics, open_callbacks, tag_metrics
from hearabouts.training.continuation import attach_initial_model, build_continuation_recipe, require_compatible_recipe
from hearabouts.training.model_cache import ModelCacheEntry, TrainingResult, compute_training_digest
from hearabouts.training.recipes.loading import load_recipe
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import (
    TrainingData,
    partition_training_data,
    prepare_training_data,
    select_windowing,
)
from hearabouts.types import PathLike

_log = logging.getLogger(__name__)


def train(
    data: DatasetSource,
    recipe: PathLike | Recipe | None = None,
    *,
    init_from: Model | PathLike | None = None,
    fold: int | str | None = None,
    seed: int = 0,
    epochs: int | None = None,
    settings: Mapping[str, Any] | Iterable[str] = (),
    teachers: Iterable[PathLike] = (),
    out: PathLike | None = None,
    overwrite: bool = False,
    callbacks: Iterable[Callback] = (),
    metrics_log: PathLike | None = None,
    tensorboard_directory: PathLike | None = None,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Model:
    """Train a model on a data set's training split. After an interruption, the same call resumes.

    Parameters
    ----------
    data
        A directory of `LABEL/*.wav`, a manifest, a DCASE directory, a data frame or the result of `load_dataset`.
    recipe
        A built-in recipe's name, a TOML file or the result of `load_recipe`. By default "default", or with `init_from`
        that model's recipe on a shorter schedule.
    init_from
        A model whose weights the training starts from. The new model has the classes of `data`.
    fold
        One of the data set's folds. Its test clips are not read.
    seed
        The same seed gives the same model.
    epochs
        Overrides the recipe's number of epochs.
    settings
        Overrides of the recipe, as `{"schedule.batch_size": 16}` or `["schedule.batch_size=16"]`.
    teachers
        Model files to distill.
    out
        A file to which the model is saved before its checkpoint is deleted.
    overwrite
        Let `out` replace a file that is not a model. It never replaces an input or a recording.
    callbacks
        Functions that receive a dictionary of numbers for each epoch: `epoch`, `step`, `loss`, `learning_rate`, the
        method's loss terms and any validation metrics. A resumed training passes on its earlier epochs again.
    metrics_log
        A file that gets each of those dictionaries as a line of JSON, as soon as its epoch ends.
    tensorboard_directory
        A directory that gets them as TensorBoard's events. It needs the extra `tensorboard`.
    executor
        Runs the parallel work. By default the call creates threads of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Model
        The trained model.

    Raises
    ------
    HearaboutsError
        If the data, the recipe or `out` cannot be used.
    """
    recipe_paths = [path for path in (recipe, init_from) if isinstance(path, str | os.PathLike)]
    initial_model = None if init_from is None else load(init_from)
    if recipe is None:
        recipe = build_continuation_recipe(initial_model) if initial_model else "default"
    recipe = resolve_recipe(load_recipe(recipe, settings, epochs=epochs, teachers=teachers))
    if initial_model:
        require_compatible_recipe(initial_model, recipe)
    dataset = load_dataset(data)
    for path, is_model in ((out, True), (metrics_log, False)):
        if path is not None:
            input_paths = chain(iter_protected_paths([dataset.source]), recipe.list_input_paths(), recipe_paths)
            validate_output_path(path, inputs=input_paths, overwrite=overwrite, is_model=is_model)
    if out is not None and metrics_log is not None and Path(out).resolve() == Path(metrics_log).resolve():
        raise UsageError(f"{out}: is both the model and the metrics log; choose another name for one")

    def save_result(result: TrainingResult) -> None:
        if out is not None:
            result.model.save(out, overwrite=overwrite)

    with (
        Job(executor, progress, cancellation) as job,
        open_callbacks(callbacks, metrics_log, tensorboard_directory) as callback,
        ExitStack() as stack,
    ):
        if is_distributed():
            from hearabouts.training import distributed

            stack.enter_context(distributed.init_process_group())
            # Rank zero computes the features, and the other ranks then find them in the cache.
            distributed.run_on_rank_zero(lambda: bool(load_features(dataset.split(fold).train, recipe.frontend, job)))
        training_data = prepare_training_data(dataset, fold, recipe, seed, job)
        if initial_model:
            training_data = attach_initial_model(training_data, initial_model, job)
        return train_model(training_data, recipe, save_result, job, callback).model


def resolve_recipe(recipe: Recipe) -> Recipe:
    """Require the libraries that `recipe` needs, and return it with the settings of its network and method."""
    if not recipe.network.has_frozen_encoder:
        require_extra("train", "use --recipe pretrained, which needs no extra")
    elif recipe.schedule.specialists:
        raise UsageError("a frozen encoder cannot be fine-tuned; omit --specialists, and use `adapt --specialist`")
    return recipe.method.resolve_recipe(replace(recipe, frontend=recipe.network.select_frontend(recipe.frontend)))


def train_model(
    data: TrainingData, recipe: Recipe, save_result: Callable[[TrainingResult], None], job: Job, callback: Callback
) -> TrainingResult:
    """Train on `data`. The checkpoint is deleted only after `save_result` has returned."""
    if recipe.network.has_frozen_encoder:
        from hearabouts.training.probing import train_probe

        return _run_on_rank_zero(lambda: train_probe(data, recipe, save_result, job, callback))
    from hearabouts.training.batches import build_example_dataset
    from hearabouts.training.checkpoints import Checkpoint
    from hearabouts.training.loop import fit_classifier
    from hearabouts.training.packaging import build_model
    from hearabouts.training.specialists import add_specialists, fit_specialists, split_data_by_device

    device_data = split_data_by_device(data) if recipe.schedule.specialists else []
    teacher_results = _load_or_train_teachers(data, recipe, job, callback)
    teachers = [result.model for result in teacher_results]
    training_digest = compute_training_digest(data, recipe)
    checkpoint = Checkpoint(job.cache, training_digest, data.source)
    start_time = time.perf_counter()
    data, partitions = partition_training_data(data, recipe)
    windowing = select_windowing(data, recipe)
    datasets = [build_example_dataset(*partition, data, recipe, teachers, job) for partition in partitions]
    preparation_seconds = time.perf_counter() - start_time + sum(result.seconds for result in teacher_results)
    fit_result = fit_classifier(datasets, data, recipe, windowing, job, checkpoint, callback=callback)
    specialists = fit_specialists(fit_result, device_data, recipe, windowing, training_digest, job, callback)

    def export_and_save() -> TrainingResult:
        start_time = time.perf_counter()
        model = build_model(fit_result, data, recipe, windowing, datasets[0].examples, job)
        model = add_specialists(model, fit_result, specialists, recipe, job) if specialists else model
        fit_seconds = fit_result.state.seconds + sum(specialist.result.state.seconds for specialist in specialists)
        save_result(
            result := TrainingResult(model, preparation_seconds + fit_seconds + time.perf_counter() - start_time)
        )
        for saved_checkpoint in (checkpoint, *(specialist.checkpoint for specialist in specialists)):
            saved_checkpoint.discard()
        return result

    return _run_on_rank_zero(export_and_save)


def load_or_train_model(
    data: TrainingData, recipe: Recipe, job: Job, callback: Callback = ignore_metrics
) -> TrainingResult:
    """Return the cached model for `data` and `recipe`, or else train and cache it. A concurrent call waits for it."""
    entry = ModelCacheEntry(job.cache, compute_training_digest(data, recipe))
    with entry.acquire_lock(job):
        cached_result = _run_on_rank_zero(lambda: entry.read_result(recipe.name))
        return cached_result or train_model(data, recipe, entry.write_result, job, callback)


def list_teacher_recipes(data: TrainingData, recipe: Recipe) -> dict[str, Recipe]:
    """Return, by a description, the recipes that are trained before `recipe`."""
    general_recipe = replace(recipe, schedule=replace(recipe.schedule, specialists=False))
    return recipe.method.build_teacher_recipes(general_recipe, data.train)


def _load_or_train_teachers(data: TrainingData, recipe: Recipe, job: Job, callback: Callback) -> list[TrainingResult]:
    results = [TrainingResult(model, 0.0) for model in recipe.method.load_teachers(data.classes)]
    teacher_recipes = list_teacher_recipes(data, recipe)
    for number, (description, teacher_recipe) in enumerate(teacher_recipes.items(), 1):
        _log.info("Teacher %d of %d: %s for %s", number, len(teacher_recipes), teacher_recipe.name, description)
        # A frozen encoder takes only its windowing from `initial_model`, and an online teacher needs the student's.
        teacher_data = data if teacher_recipe.network.has_frozen_encoder else replace(data, initial_model=None)
        results.append(load_or_train_model(teacher_data, teacher_recipe, job, tag_metrics(callback, "teacher", number)))
    return results


def _run_on_rank_zero[Result](function: Callable[[], Result]) -> Result:
    """Outside torchrun, call `function` without importing torch."""
    if not is_distributed():
        return function()
    from hearabouts.training.distributed import run_on_rank_zero

    return run_on_rank_zero(function)
