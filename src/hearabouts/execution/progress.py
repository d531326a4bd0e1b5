"""Progress reports, and the display of progress and log messages on stderr."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta

from hearabouts.execution.environment import is_rank_zero
from hearabouts.text import escape_unprintable

QUIET_VARIABLE = "HEARABOUTS_QUIET"
_BAR_DELAY_SECONDS = 0.7
_LINE_INTERVAL_SECONDS = 15.0


@dataclass(frozen=True)
class Progress:
    """One report to a `progress` callback.

    Attributes
    ----------
    stage
        What is running, such as `Reading audio`. A call may have several stages, one after another.
    completed
        The work done in this stage, from 0 to `total`. It never decreases.
    total
        The size of the stage, in files, clips, steps, runs or bytes.
    """

    stage: str
    completed: float
    total: int


type ProgressOption = bool | Callable[[Progress], None]
"""True displays progress on stderr, False hides it, and a callback receives it on the calling thread."""


class StderrLogHandler(logging.Handler):
    """Prints log records on stderr. `has_errors` tells whether any had the level ERROR or above."""

    has_errors = False

    def emit(self, record: logging.LogRecord) -> None:
        self.has_errors |= record.levelno >= logging.ERROR
        prefix = "error: " if record.levelno >= logging.ERROR else "warning: " * (record.levelno > logging.INFO)
        print(prefix + escape_unprintable(record.getMessage()), file=sys.stderr, flush=True)


def is_progress_enabled() -> bool:
    """Return whether this process may display progress: at rank zero, and without `HEARABOUTS_QUIET`."""
    return is_rank_zero() and not os.environ.get(QUIET_VARIABLE)


@contextmanager
def display_progress(stage: str, total: int, initial: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that displays the completed work: as a bar on a terminal, and else as an occasional line.

    `initial` is the work that an earlier run completed, which does not count towards the estimate of the time left.
    """
    stage, is_terminal = escape_unprintable(stage), sys.stderr.isatty()
    start_time = last_line_time = time.monotonic()
    update_bar: Callable[[float], None] | None = None

    def update_display(completed: float) -> None:
        nonlocal update_bar, last_line_time
        now = time.monotonic()
        if is_terminal and now - start_time > _BAR_DELAY_SECONDS:
            update_bar = update_bar or _create_bar(stage, total, completed, stack)
            update_bar(completed)
        elif now - last_line_time > _LINE_INTERVAL_SECONDS and initial < completed < total:
            last_line_time = now
            time_left = timedelta(seconds=round((now - start_time) * (total - completed) / (completed - initial)))
            print(f"{stage}: {completed / total:.0%}, {time_left} left", file=sys.stderr, flush=True)

    with ExitStack() as stack:
        yield update_display


def _create_bar(stage: str, total: int, initial: float, stack: ExitStack) -> Callable[[float], None]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        "left",
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=3600,
    )
    task_id = stack.enter_context(bar).add_task(stage, total=total, completed=int(initial))
    return lambda completed: bar.update(task_id, completed=completed)
