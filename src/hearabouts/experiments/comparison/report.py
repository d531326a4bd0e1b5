"""Write a comparison's HTML report: its tables, then the details of the most accurate recipe."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from typing import override

import numpy as np

from hearabouts.evaluation.labeled_predictions import Detections, LabeledPredictions
from hearabouts.evaluation.metrics import compute_metrics
from hearabouts.experiments.comparison.results import Comparison, ComparisonRow
from hearabouts.experiments.comparison.runs import RunResult, SavedModel
from hearabouts.experiments.comparison.scores import ALL
from hearabouts.experiments.comparison.tables import build_comparison_tables, describe_comparison, format_estimate
from hearabouts.inference.model import load
from hearabouts.reports.accuracy import AccuracyBar
from hearabouts.reports.page import Preface, write_report
from hearabouts.text import Table, format_truncated_list


def write_comparison_report(comparison: Comparison, path: Path) -> None:
    best_row = max(comparison.rows, key=lambda row: row.accuracy[ALL].value)
    fold_predictions = [
        _attach_models(result)
        for result in comparison.results
        if (result.run.title, result.run.seed) == (best_row.recipe, 0)
    ]
    notes = ["This section shows the first seed."] if comparison.seeds > 1 else []
    bars = [AccuracyBar(row.recipe, comparison.clips, row.accuracy[ALL]) for row in comparison.rows]
    tables = build_comparison_tables(comparison)
    if (pairs_table := build_confused_pairs_table(comparison.rows, comparison.reference)).rows:
        tables.append(pairs_table)
    summary = _summarize_ranking(comparison, best_row)
    preface = Preface(summary, describe_comparison(comparison), bars, tables, fold_predictions[0])
    evaluation = compute_metrics(_pool_folds(fold_predictions, comparison), notes, comparison.failures)
    write_report(evaluation, path, preface=preface)


def build_confused_pairs_table(rows: Sequence[ComparisonRow], reference: str) -> Table:
    """Tabulate the count in each of `rows` for the five pairs of classes that `reference` confuses most."""
    counts = {row.recipe: {pair.labels: pair.count for pair in row.confused_pairs} for row in rows}
    top_pairs = list(counts[reference])[:5]
    cells = [[recipe, *(f"{counts[recipe].get(pair, 0):,}" for pair in top_pairs)] for recipe in counts if top_pairs]
    return Table(
        f"Mistakes on the pairs that {reference} confuses most", ["recipe", *map(" / ".join, top_pairs)], cells
    )


def _attach_models(result: RunResult) -> LabeledPredictions:
    system = result.run.system
    model = system.model if isinstance(system, SavedModel) else load(result.run.model_file)
    return replace(result.outcomes, models=[model.select_specialist(clip.device) for clip in result.outcomes.clips])


def _summarize_ranking(comparison: Comparison, best_row: ComparisonRow) -> list[str]:
    sentences = [f"The most accurate recipe is {best_row.recipe}, at {best_row.accuracy[ALL].value:.1%}."]
    if best_row.recipe != comparison.reference:
        difference = format_estimate(best_row.difference[ALL], signed=True).replace("*", "")
        sentences.append(f"Against {comparison.reference} that is {difference} points.")
    other_rows = [row for row in comparison.rows if row.recipe != comparison.reference]
    for sign, prefix in ((1, "Clearly better than"), (-1, "Clearly worse than"), (0, "Not shown to differ from")):
        if names := [row.recipe for row in other_rows if row.difference[ALL].sign == sign]:
            sentences.append(f"{prefix} {comparison.reference}: {format_truncated_list(names)}.")
    return sentences


@dataclass(frozen=True, eq=False)
class _PooledPredictions(LabeledPredictions):
    """The predictions of several folds, whose models were trained on different devices."""

    unseen_devices: frozenset[str] = frozenset()

    @override
    def is_unseen(self, device: str) -> bool:
        return device in self.unseen_devices


def _pool_folds(runs: Sequence[LabeledPredictions], comparison: Comparison) -> LabeledPredictions:
    """Concatenate the predictions of those `runs` whose classes equal the first one's."""
    runs = [run for run in runs if run.classes == runs[0].classes]
    detections = [run.detections for run in runs if run.detections]
    pooled_detections = None
    if len(detections) == len(runs):
        pooled_detections = Detections(
            np.concatenate([item.in_distribution_scores for item in detections]),
            np.concatenate([item.is_unknown for item in detections]),
        )
    return _PooledPredictions(
        system_title=runs[0].system_title,
        dataset_title=comparison.data,
        classes=runs[0].classes,
        clips=[clip for run in runs for clip in run.clips],
        predicted_labels=[label for run in runs for label in run.predicted_labels],
        probabilities=np.concatenate([run.probabilities for run in runs if run.probabilities is not None]),
        features=[features for run in runs for features in run.features or ()],
        models=[model for run in runs for model in run.models or ()],
        detections=pooled_detections,
        learning_curve=runs[0].learning_curve,
        is_multi_label=runs[0].is_multi_label,
        unseen_devices=comparison.scores.always_unseen_devices,
    )
