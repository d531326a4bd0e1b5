"""The files of a reproduction: its page, and each of its figures and tables."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import override

from hearabouts.data.dataset import Dataset
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.duration import estimate_remaining_seconds
from hearabouts.experiments.comparison.outputs import ResultWriter, write_csv_rows, write_result_tables
from hearabouts.experiments.comparison.results import Comparison
from hearabouts.experiments.comparison.runs import Run
from hearabouts.experiments.comparison.tables import build_comparison_tables, describe_comparison
from hearabouts.experiments.reproduction.experiment import Experiment
from hearabouts.experiments.reproduction.results import (
    Reproduction,
    build_claim_table,
    count_verdicts,
    describe_schedule,
)
from hearabouts.reports.figures import render_png
from hearabouts.reports.learning_curves import plot_learning_curves
from hearabouts.reports.templating import render_template
from hearabouts.text import Table, encode_data_uri, escape_csv_cell, format_count

_log = logging.getLogger(__name__)
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


class ReproductionWriter(ResultWriter):
    reproduction: Reproduction
    """Set by `write_files`."""

    def __init__(self, paper: str, experiment: Experiment, departures: list[str]) -> None:
        self._paper, self._experiment, self._departures = paper, experiment, departures
        self.file_names += tuple(f"{name}.csv" for name in ("claims", *experiment.table_names))
        self.file_names += tuple(f"{name}.png" for name in experiment.figure_names)

    @override
    def prepare_runs(self, runs: Sequence[Run], dataset: Dataset, job: Job) -> None:
        """The estimate prepares the data of every run, so it also does the work of the base method."""
        self._experiment.validate_scored_clips(dataset, list(dict.fromkeys(run.fold for run in runs)))
        seconds, worker_count = estimate_remaining_seconds(runs, dataset, job)
        scope = "on one core; the cluster's workers share that" if job.is_remote else f"with {worker_count} at a time"
        _log.info(
            "The %s will take about %s, %s.", format_count(len(runs), "run"), _format_approximate_time(seconds), scope
        )

    @override
    def write_files(self, comparison: Comparison, directory: Path) -> None:
        experiment = self._experiment
        self.reproduction = Reproduction(
            self._paper, experiment.assess_claims(comparison), self._departures, comparison
        )
        exhibits, claim_table = experiment.build_exhibits(comparison), build_claim_table(self.reproduction)
        write_result_tables(comparison, directory)
        _write_table(claim_table, directory / "claims.csv")
        image_uris = {}
        for name, exhibit in exhibits.items():
            if exhibit.table:
                _write_table(exhibit.table, directory / f"{name}.csv")
            if exhibit.figure:
                (directory / f"{name}.png").write_bytes(image := render_png(exhibit.figure))
                image_uris[name] = encode_data_uri("image/png", image)
        first_cards = {result.run.title: result.card for result in reversed(comparison.results)}
        page = render_template(
            "reproduction.html",
            experiment=experiment,
            comparison=comparison,
            verdict_counts=count_verdicts(self.reproduction),
            schedule=describe_schedule(self.reproduction),
            has_departures=bool(self._departures),
            description=describe_comparison(comparison),
            claim_rows=claim_table.rows,
            exhibits=exhibits,
            image_uris=image_uris,
            curves={
                title: plot_learning_curves(first_cards[title].learning_curve) for title in experiment.list_curve_rows()
            },
            tables=build_comparison_tables(comparison),
        )
        (directory / "report.html").write_text(page, encoding="utf-8", newline="")


def _write_table(table: Table, path: Path) -> None:
    """Write `table`, with the ends of each interval in columns of their own."""
    has_intervals = [any(" [" in row[index] for row in table.rows) for index in range(len(table.header))]
    has_intervals[0] = False  # It has names.

    def split_cells(cells: Sequence[str], is_header: bool = False) -> list[str]:
        values = []
        for cell, has_interval in zip(cells, has_intervals, strict=True):
            value, _, interval = cell.removesuffix("]").partition(" [")
            if not has_interval:
                values.append(cell)
            elif is_header:
                values += [cell, f"{cell} low", f"{cell} high"]
            else:
                values += [value.rstrip("*"), *(interval.split(", ") if interval else ["", ""])]
        return [value.removeprefix("+") if _NUMBER.fullmatch(value) else escape_csv_cell(value) for value in values]

    write_csv_rows([split_cells(table.header, True), *map(split_cells, table.rows)], path)


def _format_approximate_time(seconds: float) -> str:
    for unit, unit_seconds in (("day", 86_400), ("hour", 3600)):
        if seconds >= 2 * unit_seconds:
            return format_count(round(seconds / unit_seconds), unit)
    return format_count(max(round(seconds / 60), 1), "minute")
