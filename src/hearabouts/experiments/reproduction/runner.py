"""Run a paper's experiments as one comparison."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Literal

from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.errors import UsageError, format_spelling_hint
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.experiments.comparison.entries import Settings
from hearabouts.experiments.comparison.runner import run_comparison
from hearabouts.experiments.comparison.splits import ScoredSplit, select_folds
from hearabouts.experiments.reproduction.experiment import Experiment, Row
from hearabouts.experiments.reproduction.results import Reproduction
from hearabouts.experiments.reproduction.shim import Shim
from hearabouts.experiments.reproduction.takeyama import Takeyama
from hearabouts.experiments.reproduction.writer import ReproductionWriter
from hearabouts.training.recipes.loading import find_setting, load_recipe, parse_settings
from hearabouts.training.recipes.settings import Recipe
from hearabouts.types import PathLike

_PAPERS = ("takeyama", "shim")
_HARDWARE_KEYS = ("schedule.accelerator", "schedule.precision")


def reproduce_paper(
    paper: Literal["takeyama", "shim"],
    data: DatasetSource,
    out: PathLike,
    *,
    folds: int | str | Iterable[int | str] = (),
    seeds: int = 1,
    epochs: int | None = None,
    settings: Settings = (),
    source: str = "",
    targets: Iterable[str] = (),
    reference: str | None = None,
    on: ScoredSplit = "test",
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Reproduction:
    """Run a paper's experiments on a data set, draw its figures, and test each of its claims.

    It first logs an estimate of its duration. After an interruption, the same call resumes.

    Parameters
    ----------
    paper
        "takeyama", for MCD with distillation, which needs a device column; or "shim", for the light CNN.
    data
        A data set, in any form that `train` takes.
    out
        The directory for `report.html`, a file for each figure and table, and the results and models of `compare`.
    folds
        The folds to run. By default, all.
    seeds
        The number of runs for each row and fold.
    epochs
        Overrides the paper's number of epochs. A cosine cycle that is longer is shortened to it.
    settings
        Overrides as in `train`. Each applies to the rows that have it, unless it is what distinguishes a row.
    source, targets
        The devices for "takeyama". By default the source has the most labeled clips, and the targets are the up to five
        other devices with the most training clips.
    reference
        The row that the tables of `compare` are relative to. By default, the paper's baseline.
    on
        The split to score: "test" or "validation".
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
    Reproduction
        The claims with their verdicts, and the comparison.

    Raises
    ------
    HearaboutsError
        If an argument is invalid, or the data lacks the devices that the paper needs.
    """
    if paper not in _PAPERS:
        raise UsageError(f"there is no paper {paper!r}; {format_spelling_hint(str(paper), _PAPERS)}")
    overrides = parse_settings(settings) | ({} if epochs is None else {"schedule.epochs": epochs})
    targets = [targets] if isinstance(targets, str) else list(targets)
    if paper == "shim" and (source or targets):
        raise UsageError("source and targets apply only to takeyama, since shim pools all devices; omit them")
    dataset = load_dataset(data)
    fold_names = select_folds(dataset, folds)
    experiment: Experiment = Shim() if paper == "shim" else Takeyama(dataset, fold_names, source, targets)
    recipes, departures = _resolve_rows(experiment.list_rows(), overrides)
    writer = ReproductionWriter(paper, experiment, departures)
    with Job(executor, progress, cancellation) as job:
        run_comparison(
            experiment.select_clips(dataset), recipes, out, list(filter(None, fold_names)), seeds,
            reference or experiment.reference, on, overwrite, writer, job,
        )  # fmt: skip
    return writer.reproduction


def _resolve_rows(rows: Mapping[str, Row], overrides: Mapping[str, Any]) -> tuple[dict[str, Recipe], list[str]]:
    """Return each row's recipe with `overrides`, and a description of each value that differs from the paper's."""
    recipes, departures, unused_keys = {}, [], dict.fromkeys(overrides)
    for title, (name, row_settings) in rows.items():
        paper_recipe = load_recipe(name, row_settings)
        fixed_keys = {setting[0] for key in (*row_settings, "method") if (setting := find_setting(paper_recipe, key))}
        values = {}
        for key, value in overrides.items():
            if (setting := find_setting(paper_recipe, key)) and setting[0] not in fixed_keys:
                values[setting[0]] = value
                unused_keys.pop(key, None)
        schedule = load_recipe(paper_recipe, values).schedule
        if (
            schedule.shape == "restarts"
            and isinstance(schedule.epochs, int)
            and schedule.epochs < schedule.restart_epochs
        ):
            values.setdefault("schedule.restart_epochs", schedule.epochs)  # Otherwise the learning rate never decays.
        recipes[title] = load_recipe(paper_recipe, values)
        for key in (key for key in values if key not in _HARDWARE_KEYS):
            (_, value), (_, paper_value) = (
                find_setting(recipe, key) or ("", None) for recipe in (recipes[title], paper_recipe)
            )
            if value != paper_value:
                departures.append(f"{key.rpartition('.')[2]} {value} in place of {paper_value}")
    for key in unused_keys:
        load_recipe(list(recipes.values())[-1], {key: overrides[key]})  # raises for a key that does not exist
        raise UsageError(
            f"the paper's experiments fix the setting '{key}'; use `compare` to vary it, or --source and --target"
        )
    return recipes, list(dict.fromkeys(departures))
