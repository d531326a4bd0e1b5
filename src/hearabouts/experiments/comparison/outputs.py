"""Write a comparison's results as JSON, CSV, Markdown and HTML."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from hearabouts.data.dataset import Dataset
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.report import write_comparison_report
from hearabouts.experiments.comparison.results import Comparison
from hearabouts.experiments.comparison.runs import Run
from hearabouts.experiments.comparison.tables import (
    RESULT_COLUMNS,
    build_comparison_tables,
    build_result_rows,
    describe_comparison,
)
from hearabouts.text import escape_csv_cell, escape_markdown
from hearabouts.training.training_data import prepare_training_data


class ResultWriter:
    """Writes the files of a comparison. A subclass can add its own."""

    file_names: tuple[str, ...] = ("results.csv", "results.md", "report.html", "results.json")

    def prepare_runs(self, runs: Sequence[Run], dataset: Dataset, job: Job) -> None:
        """Raise any run's data error before the first training starts, and cache the features."""
        for run in runs:
            if run.recipe and run.seed == 0:
                prepare_training_data(dataset, run.fold, run.recipe, run.seed, job)

    def write_files(self, comparison: Comparison, directory: Path) -> None:
        """Write each of `file_names` to `directory`, the staging directory."""
        write_result_tables(comparison, directory)
        write_comparison_report(comparison, directory / "report.html")


def write_result_tables(comparison: Comparison, directory: Path) -> None:
    with (directory / "results.json").open("w", encoding="utf-8", newline="") as file:
        json.dump(comparison.to_dict(), file, indent=2)
    rows = (map(_format_csv_cell, row) for row in build_result_rows(comparison))
    write_csv_rows([RESULT_COLUMNS, *rows], directory / "results.csv")
    with (directory / "results.md").open("w", encoding="utf-8", newline="") as file:
        file.write(escape_markdown(describe_comparison(comparison)) + "\n")
        file.writelines(
            f"\n## {escape_markdown(table.title)}\n\n{table.to_markdown()}"
            for table in build_comparison_tables(comparison)
        )


def write_csv_rows(rows: Iterable[Iterable[object]], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _format_csv_cell(value: str | float | None) -> str | float | None:
    return escape_csv_cell(value) if isinstance(value, str) else value and round(value, 5)
