"""Aggregate the runs of a comparison into accuracies and paired differences, with confidence intervals."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from hearabouts.data.data_frames import build_data_frame
from hearabouts.data.dataset import Dataset
from hearabouts.errors import UsageError, format_spelling_hint
from hearabouts.evaluation.intervals import Estimate
from hearabouts.evaluation.metrics import ConfusedPair, count_confused_pairs, describe_failures
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.runs import RunResult
from hearabouts.experiments.comparison.scores import ALL as ALL
from hearabouts.experiments.comparison.scores import Scores
from hearabouts.experiments.comparison.splits import ScoredSplit
from hearabouts.experiments.comparison.tables import (
    RESULT_COLUMNS,
    build_comparison_tables,
    build_result_rows,
    describe_comparison,
)
from hearabouts.text import escape_unprintable, format_notebook_html, format_truncated_list
from hearabouts.types import Seconds


@dataclass(frozen=True)
class ComparisonRow:
    """The results of one recipe, over all folds and seeds.

    Attributes
    ----------
    recipe
        The recipe's title in the comparison.
    accuracy
        The accuracy for each key of `Comparison.columns`.
    accuracy_by_seed
        For each column, the accuracy of each seed over all folds.
    difference
        For each column, the difference in accuracy from the reference recipe, paired by clip.
    confused_pairs
        The confused pairs of classes, summed over all runs.
    parameters
        The parameter count of the largest model.
    size_bytes
        Its card's `parameter_bytes`, which DCASE limits.
    macs_per_second
        Its multiply-accumulate operations per second of audio.
    training_seconds
        The mean training time of a run, including its teachers. It is 0 for a saved model.
    selection
        The checkpoint that was scored: "best validation epoch" or "last epoch".
    runs
        The `fold`, `seed`, `model` path, `accuracy`, `validation` and `training_seconds` of each run. A saved model
        has no path.
    settings
        All settings of the recipe.
    """

    recipe: str
    accuracy: dict[str, Estimate]
    accuracy_by_seed: dict[str, list[float]]
    difference: dict[str, Estimate]
    confused_pairs: list[ConfusedPair]
    parameters: int
    size_bytes: int
    macs_per_second: int
    training_seconds: Seconds
    selection: str
    runs: list[dict[str, Any]]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    data
        The name of the data set.
    scored_on
        The split that was scored: "test" or "validation".
    folds
        The names of the folds. Empty if the data set's own split was used.
    seeds
        The number of seeds for each recipe and fold.
    clips
        The number of scored clips.
    groups
        The number of independent groups among them.
    reference
        The recipe that the differences are relative to.
    columns
        The devices in each column. There is a column for each device if there are several, `(unseen)` if some have
        no training clips, and `(all)`.
    rows
        The results of each recipe.
    notes
        Sentences on the clips that were left out or counted as wrong.
    failures
        An error message for each unreadable clip.
    results
        The card and the predictions of each run.
    scores
        Whether each recipe was correct on each clip with each seed.
    """

    data: str
    scored_on: ScoredSplit
    folds: list[str]
    seeds: int
    clips: int
    groups: int
    reference: str
    columns: dict[str, list[str]]
    rows: list[ComparisonRow]
    notes: list[str]
    failures: list[str]
    results: Sequence[RunResult] = field(compare=False)
    scores: Scores = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the results as built-in types, with the keys of `results.json`."""
        excluded_keys = ("results", "scores")
        return msgspec.to_builtins({key: value for key, value in vars(self).items() if key not in excluded_keys})

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return the rows of `results.csv` as a data frame: one for each recipe and each of `columns`.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns of `results.csv`, without its rounding and escaping. A missing number is NaN.

        Raises
        ------
        HearaboutsError
            If `backend` is unknown or not installed.
        """
        rows = ([math.nan if value is None else value for value in row] for row in build_result_rows(self))
        columns = map(list, zip(*rows, strict=True))
        return build_data_frame(dict(zip(RESULT_COLUMNS, columns, strict=True)), backend)

    def __repr__(self) -> str:
        accuracies = (f"{row.recipe} {row.accuracy[ALL].value:.1%}" for row in self.rows)
        return escape_unprintable(f"<Comparison on {self.data}: {format_truncated_list(accuracies)}>")

    def _repr_html_(self) -> str:
        paragraphs = [describe_comparison(self), *describe_failures(self.failures)]
        return format_notebook_html(paragraphs, build_comparison_tables(self))

    def difference(self, recipe: str, other: str, devices: Collection[str] | None = None) -> Estimate:
        """Estimate the accuracy of `recipe` minus that of `other`, paired by clip.

        Parameters
        ----------
        recipe, other
            The titles of any two rows.
        devices
            The names of the devices or columns to include. By default, all.

        Returns
        -------
        Estimate
            The difference in [-1, 1], with its 95 % confidence interval.

        Raises
        ------
        UsageError
            If a recipe or a device is not in the comparison, or `devices` is empty or a string.
        """
        for title in (recipe, other):
            if title not in self.scores.is_correct:
                hint = format_spelling_hint(str(title), self.scores.is_correct)
                raise UsageError(f"the comparison has no recipe '{title}'; {hint}")
        return self.scores.estimate_difference(recipe, other, self.scores.select_devices(devices))


def build_comparison(
    results: Sequence[RunResult], dataset: Dataset, reference: str, split_name: ScoredSplit, job: Job
) -> Comparison:
    scores = Scores(results, dataset, job)

    def build_row(title: str) -> ComparisonRow:
        recipe_results = [result for result in results if result.run.title == title]
        true_labels = [label for result in recipe_results for label in result.outcomes.true_labels]
        predicted_labels = [label for result in recipe_results for label in result.outcomes.predicted_labels]
        card = max((result.card for result in recipe_results), key=lambda card: card.parameter_bytes)
        columns = scores.columns.items()
        return ComparisonRow(
            recipe=title,
            accuracy={name: scores.estimate_accuracy(title, indices) for name, indices in columns},
            accuracy_by_seed={name: scores.compute_seed_accuracies(title, indices) for name, indices in columns},
            difference={name: scores.estimate_difference(title, reference, indices) for name, indices in columns},
            confused_pairs=count_confused_pairs(true_labels, predicted_labels),
            parameters=card.parameters,
            size_bytes=card.parameter_bytes,
            macs_per_second=card.macs_per_second,
            training_seconds=float(np.mean([result.seconds for result in recipe_results])),
            selection="best validation epoch" if _is_best_epoch_selected(recipe_results[0]) else "last epoch",
            runs=[_summarize_run(result) for result in recipe_results],
            settings=recipe.to_dict() if (recipe := recipe_results[0].run.recipe) else card.settings,
        )

    return Comparison(
        data=dataset.format_title(),
        scored_on=split_name,
        folds=list(dict.fromkeys(result.run.fold for result in results if result.run.fold)),
        seeds=len({result.run.seed for result in results}),
        clips=len(set(scores.clips)),
        groups=len({scores.group_id_by_clip[clip] for clip in scores.clips}),
        reference=reference,
        columns={name: scores.get_devices(indices) for name, indices in scores.columns.items()},
        rows=[build_row(title) for title in scores.is_correct],
        notes=list(dict.fromkeys(note for result in results for note in result.notes)),
        failures=list(dict.fromkeys(failure for result in results for failure in result.failures)),
        results=results,
        scores=scores,
    )


def _is_best_epoch_selected(result: RunResult) -> bool:
    return result.card.validation is not None and result.card.settings["schedule"]["keep"] == "best"


def _summarize_run(result: RunResult) -> dict[str, Any]:
    return {
        "fold": result.run.fold,
        "seed": result.run.seed,
        "model": f"models/{result.run.model_file.name}" if result.run.recipe else None,
        "accuracy": float(result.outcomes.is_correct.mean()),
        "validation": result.card.validation,
        "training_seconds": result.seconds,
    }
