"""Planning and running a comparison."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from contextlib import contextmanager
from copy import replace
from functools import partial
from pathlib import Path

from hearabouts.data.dataset import Dataset
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.errors import UsageError, format_spelling_hint
from hearabouts.evaluation.labeled_predictions import select_labeled_test_clips
from hearabouts.execution.job import POLL_INTERVAL_SECONDS, CancellationToken, Job
from hearabouts.execution.process_executor import open_process_executor
from hearabouts.execution.progress import ProgressOption
from hearabouts.experiments.comparison.entries import Recipes, Settings, resolve_recipes
from hearabouts.experiments.comparison.output_directory import OutputFiles, format_model_path, get_staging_directory
from hearabouts.experiments.comparison.outputs import ResultWriter
from hearabouts.experiments.comparison.results import Comparison, build_comparison
from hearabouts.experiments.comparison.runs import Run, RunResult, SavedModel, execute_run
from hearabouts.experiments.comparison.splits import SCORED_SPLITS, ScoredSplit, assign_scored_clips, select_folds
from hearabouts.text import format_count
from hearabouts.training.pipeline import resolve_recipe
from hearabouts.training.recipes.settings import Recipe
from hearabouts.types import PathLike

_log = logging.getLogger(__name__)


def compare(
    data: DatasetSource,
    recipes: Recipes,
    out: PathLike,
    *,
    folds: int | str | Iterable[int | str] = (),
    seeds: int = 1,
    epochs: int | None = None,
    settings: Settings = (),
    reference: str | None = None,
    on: ScoredSplit = "test",
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Comparison:
    """Train each recipe on each fold with each seed, and compare their accuracy by device, with intervals.

    After an interruption, the same call resumes.

    Parameters
    ----------
    data
        A data set, in any form that `train` takes.
    recipes
        Names, TOML files or recipes, as a list or by title. A string may have settings, as in `"mcd targets=b"`.
        A model, or the path of a model file or an export, is scored as it is, without training.
    out
        The directory for the tables, the report and the models.
    folds
        The folds to run. By default, all.
    seeds
        The number of runs for each recipe and fold. With several, the intervals include the variance between trainings.
    epochs
        Overrides every recipe's number of epochs.
    settings
        Overrides for every recipe, as in `train`. Here and in a row's string, a list of values gives a row for each:
        `{"learning_rate": [1e-3, 4e-3]}` or `"train_fraction=0.1,0.5,1"`.
    reference
        The title of the row that the others are compared with. By default, the first.
    on
        The split to score. `"validation"` reads no test clip, so use it to choose settings.
    overwrite
        Replace files in `out` that hearabouts did not write, or that were edited.
    executor
        Runs the parallel work. By default the call creates threads and processes of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Comparison
        The content of `results.json`.
    """
    recipes_by_title = resolve_recipes(recipes, settings, epochs)
    with Job(executor, progress, cancellation) as job:
        return run_comparison(data, recipes_by_title, out, folds, seeds, reference, on, overwrite, ResultWriter(), job)


def run_comparison(
    data: DatasetSource,
    recipes_by_title: Mapping[str, Recipe | SavedModel],
    out: PathLike,
    folds: int | str | Iterable[int | str],
    seeds: int,
    reference: str | None,
    on: ScoredSplit,
    overwrite: bool,
    writer: ResultWriter,
    job: Job,
) -> Comparison:
    """Run `compare` within `job`, with the output files of `writer`."""
    output_directory = Path(out).absolute()
    reference = reference or next(iter(recipes_by_title))
    if reference not in recipes_by_title:
        remedy = format_spelling_hint(reference, recipes_by_title)
        raise UsageError(f"the reference '{reference}' is not among the recipes; {remedy}")
    if seeds < 1:
        raise UsageError(f"--seeds must be at least 1, got {seeds}; pass the number of runs for each recipe and fold")
    if on not in SCORED_SPLITS:
        raise UsageError(f"on must be 'test' or 'validation', got {on!r}")
    systems = {title: _resolve_system(system) for title, system in recipes_by_title.items()}
    recipes = [system for system in systems.values() if isinstance(system, Recipe)]
    dataset = load_dataset(data).absolute() if job.is_remote else load_dataset(data)
    fold_names, staging_directory = select_folds(dataset, folds), get_staging_directory(output_directory)
    runs = [
        Run(title, system, fold, seed, staging_directory / format_model_path(row_number, title, fold, seed))
        for row_number, (title, system) in enumerate(systems.items(), 1)
        for fold in fold_names
        for seed in range(seeds)
    ]
    input_paths: list[PathLike] = [path for recipe in recipes for path in recipe.list_input_paths()]
    input_paths += [system.path for system in systems.values() if isinstance(system, SavedModel) and system.path]
    model_paths = [run.model_file for run in runs if run.recipe]
    outputs = OutputFiles(output_directory, model_paths, writer.file_names, dataset.source, input_paths, overwrite)
    outputs.validate_paths()
    dataset = assign_scored_clips(dataset, fold_names, on, recipes, job)
    for fold in fold_names:
        select_labeled_test_clips(dataset, fold)
    with _deduplicate_data_warnings():
        writer.prepare_runs(runs, dataset, job)
    with outputs.stage_files():
        comparison = build_comparison(_execute_runs(runs, dataset, job), dataset, reference, on, job)
        job.raise_if_cancelled()
        writer.write_files(comparison, staging_directory)
    return comparison


def _resolve_system(system: Recipe | SavedModel) -> Recipe | SavedModel:
    if isinstance(system, SavedModel):
        return system
    recipe = resolve_recipe(system)
    return replace(recipe, network=recipe.network.resolve_paths(), method=recipe.method.resolve_paths())


@contextmanager
def _deduplicate_data_warnings() -> Iterator[None]:
    """Within the block, log each message about the data once, although every run would repeat it."""
    logged_messages: set[str] = set()
    thread_id = threading.get_ident()

    def is_new_message(record: logging.LogRecord) -> bool:
        if record.thread != thread_id:  # another call's
            return True
        is_new = record.getMessage() not in logged_messages
        logged_messages.add(record.getMessage())
        return is_new

    loggers = [logging.getLogger(f"hearabouts.{name}") for name in ("training.training_data", "data.dataset")]
    for logger in loggers:
        logger.addFilter(is_new_message)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_new_message)


def _execute_runs(runs: list[Run], dataset: Dataset, job: Job) -> list[RunResult]:
    _log.info("%s. If they are interrupted, the same command continues.", format_count(len(runs), "run"))
    with (
        open_process_executor(job, len(runs)) as executor,
        job.open_task_group(partial(execute_run, dataset), executor, len(runs)) as tasks,
        job.track_progress("Comparing", len(runs)) as report_progress,
    ):
        run_order = sorted(range(len(runs)), key=lambda index: runs[index].priority)
        futures = {index: tasks.submit_item(runs[index])[0] for index in run_order}
        pending, trained_count = set(futures.values()), 0
        while pending:
            done, pending = wait(pending, timeout=POLL_INTERVAL_SECONDS, return_when=FIRST_COMPLETED)
            # Cached runs take no time, so they must not count towards the estimate of the time left.
            trained_count += sum(not future.result().is_cached for future in done)
            report_progress(len(runs) * trained_count / max(trained_count + len(pending), 1))
    return [futures[index].result() for index in range(len(runs))]
