"""Print results on the terminal."""

import json
import logging
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from hearabouts.text import Table, escape_unprintable

if TYPE_CHECKING:
    from hearabouts.evaluation.metrics import Evaluation

log = logging.getLogger("hearabouts.cli")


def print_lines(*lines: str) -> None:
    print("\n".join(map(escape_unprintable, lines)))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_tables(tables: Iterable[Table]) -> None:
    """Print aligned tables. A rich `Table` would take a millisecond and kilobytes for each row."""
    console = Console(soft_wrap=True)
    for table in (table for table in tables if table.rows):
        rows = [list(map(escape_unprintable, row)) for row in (table.header, *table.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        header, *lines = (_format_row(row, widths) for row in rows)
        with console.capture() as heading:
            console.print(Text(f"{escape_unprintable(table.title)}\n{header}" if table.title else header, "bold"))
        rule = "─" * cell_len(header)
        sys.stdout.write(f"\n{heading.get()}{rule}\n" + "".join(f"{line}\n" for line in lines))


def _format_row(cells: Sequence[str], widths: Sequence[int]) -> str:
    """Align the first cell left and the others right."""
    paddings = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
    aligned_cells = [padding + cell for padding, cell in zip(paddings[1:], cells[1:], strict=True)]
    return "  ".join([cells[0] + paddings[0], *aligned_cells])


def print_evaluation(
    evaluation: Evaluation,
    json: bool = False,
    html: Path | None = None,
    audio: bool = False,
    *,
    overwrite: bool = False,
) -> None:
    """Print `evaluation` as tables, or as JSON with `json`, and write its report to `html` if that is given."""
    for failure in evaluation.failures:
        log.error("%s", failure)
    if html:
        from hearabouts.reports.page import write_report

        write_report(evaluation, html, audio=audio, overwrite=overwrite)
        log.info("Wrote %s", html)
    if json:
        for note in evaluation.notes:
            log.info("%s", note)
        print_json(evaluation.to_dict())
        return
    from hearabouts.evaluation.metrics import build_evaluation_tables, describe_evaluation, describe_open_set

    print_lines(describe_evaluation(evaluation), *describe_open_set(evaluation), *evaluation.notes)
    print_tables(build_evaluation_tables(evaluation))
