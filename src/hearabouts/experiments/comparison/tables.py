"""Tabulate a comparison: as values for CSV and data frames, and as text for the terminal, Markdown and HTML."""

from collections.abc import Sequence
from dataclasses import astuple
from statistics import stdev
from typing import TYPE_CHECKING

from hearabouts.evaluation.intervals import MIN_SIGNIFICANT_GROUP_COUNT, Estimate
from hearabouts.experiments.comparison.scores import ALL, UNSEEN
from hearabouts.text import Table, format_count, format_truncated_list

if TYPE_CHECKING:
    from hearabouts.experiments.comparison.results import Comparison

_MAX_DEVICE_COLUMN_COUNT = 9  # As in the TAU data sets
_COST_COLUMNS = ("parameters", "size_bytes", "macs_per_second", "training_seconds", "selection")
RESULT_COLUMNS = (
    *("recipe", "device", "accuracy", "accuracy_low", "accuracy_high"),
    *("difference", "difference_low", "difference_high", *_COST_COLUMNS, "seed_min", "seed_max", "seed_deviation"),
)


def format_estimate(estimate: Estimate, *, signed: bool = False) -> str:
    """Return `estimate` in percent. With `signed`, add its sign, and `*` if its interval excludes 0."""
    format_spec = "+.1f" if signed else ".1f"
    value = f"{100 * estimate.value:{format_spec}}"
    if estimate.low is None or estimate.high is None:
        return value
    marker = "*" if signed and estimate.sign else ""
    return f"{value}{marker} [{100 * estimate.low:{format_spec}}, {100 * estimate.high:{format_spec}}]"


def _compute_seed_statistics(accuracies: Sequence[float]) -> tuple[float, float, float | None]:
    """Return the minimum, the maximum and the standard deviation of `accuracies`; the last is None for one seed."""
    return min(accuracies), max(accuracies), stdev(accuracies) if len(accuracies) > 1 else None


def build_result_rows(comparison: Comparison) -> list[list[str | float | None]]:
    """Return the values of `RESULT_COLUMNS` for each recipe and each of `comparison.columns`."""
    return [
        [
            *(row.recipe, column, *astuple(row.accuracy[column]), *astuple(row.difference[column])),
            *(getattr(row, name) for name in _COST_COLUMNS),
            *_compute_seed_statistics(row.accuracy_by_seed[column]),
        ]
        for row in comparison.rows
        for column in comparison.columns
    ]


def describe_comparison(comparison: Comparison) -> str:
    """Return a paragraph on the scored clips and the meaning of the intervals, followed by the notes."""
    folds = f", fold{'s' * (len(comparison.folds) > 1)} {', '.join(comparison.folds)}" if comparison.folds else ""
    sentences = [
        f"{comparison.data}{folds}, {format_count(comparison.seeds, 'seed')}: "
        f"{format_count(comparison.clips, comparison.scored_on + ' clip')} in "
        f"{format_count(comparison.groups, 'group')}."
    ]
    if unseen_devices := comparison.columns.get(UNSEEN):
        scope = "the training of their fold" if folds else "training"
        sentences.append(f"Unseen in {scope}: {format_truncated_list(unseen_devices, 10)}.")
    sentences.append(
        f"Brackets are 95 % intervals over the groups{' and the seeds' * (comparison.seeds > 1)}; * marks a difference "
        f"whose interval excludes 0, which takes {MIN_SIGNIFICANT_GROUP_COUNT} groups or more."
    )
    if comparison.seeds == 1:
        sentences.append("With one seed, they leave out the variance between trainings; --seeds 3 includes it.")
    if comparison.scored_on == "validation" and not all(result.run.recipe for result in comparison.results):
        sentences.append("No scored clip trained its model, but a saved model may have been chosen on these clips.")
    else:
        sentences.append("No scored clip has a part in training, calibrating or choosing its model.")
    return " ".join([*sentences, *comparison.notes])


def _build_estimate_tables(
    title: str, comparison: Comparison, estimates: dict[str, dict[str, Estimate]], *, signed: bool, brief: bool
) -> list[Table]:
    """Tabulate `estimates`, by recipe and then by column. Many devices get a second table, with a row for each."""

    def format_cell(recipe: str, column: str) -> str:
        text = format_estimate(estimates[recipe][column], signed=signed)
        return text.partition(" ")[0] if brief and column not in (UNSEEN, ALL) else text

    devices = [column for column in comparison.columns if column not in (UNSEEN, ALL)]
    is_wide = len(devices) > max(_MAX_DEVICE_COLUMN_COUNT, len(estimates))
    columns = [column for column in comparison.columns if not is_wide or column in (UNSEEN, ALL)]
    rows = [[recipe, *(format_cell(recipe, column) for column in columns)] for recipe in estimates]
    if not (is_wide and estimates):
        return [Table(f"{title}{', by device' * bool(devices)}", ["recipe", *columns], rows)]
    device_rows = [[device, *(format_cell(recipe, device) for recipe in estimates)] for device in devices]
    return [Table(title, ["recipe", *columns], rows), Table(f"{title}, by device", ["device", *estimates], device_rows)]


def _build_seed_table(comparison: Comparison) -> Table:
    columns = [column for column in comparison.columns if column in (UNSEEN, ALL)]

    def format_cell(accuracies: Sequence[float]) -> str:
        minimum, maximum, deviation = _compute_seed_statistics(accuracies)
        return f"{100 * minimum:.1f} to {100 * maximum:.1f}, SD {100 * (deviation or 0):.1f}"

    rows = [[row.recipe, *(format_cell(row.accuracy_by_seed[name]) for name in columns)] for row in comparison.rows]
    return Table("Spread of accuracy over seeds, in %", ["recipe", *columns], rows if comparison.seeds > 1 else [])


def build_comparison_tables(comparison: Comparison, *, brief: bool = False) -> list[Table]:
    """Return the non-empty tables. With `brief`, only the summary columns have intervals, to fit a terminal."""
    accuracies = {row.recipe: row.accuracy for row in comparison.rows}
    differences = {row.recipe: row.difference for row in comparison.rows if row.recipe != comparison.reference}
    difference_title = f"Paired difference from {comparison.reference}, in points"
    cost_rows = [
        [
            row.recipe,
            f"{row.parameters:,}",
            f"{row.size_bytes:,}",
            f"{row.macs_per_second / 1e6:.1f} M",
            f"{row.training_seconds:,.0f} s" if row.training_seconds else "saved",
            row.selection,
        ]
        for row in comparison.rows
    ]
    tables = [
        *_build_estimate_tables("Accuracy in %", comparison, accuracies, signed=False, brief=brief),
        *_build_estimate_tables(difference_title, comparison, differences, signed=True, brief=brief),
        _build_seed_table(comparison),
        Table("Cost and model selection", ["recipe", "parameters", "bytes", "MACs/s", "training", "kept"], cost_rows),
    ]
    return [table for table in tables if table.rows]
