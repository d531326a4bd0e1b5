"""The metrics of each epoch, and the callbacks that receive them. Nothing here imports torch."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np

from hearabouts.errors import UsageError, require_extra
from hearabouts.execution.environment import is_rank_zero
from hearabouts.storage.files import require_writable
from hearabouts.storage.outputs import open_log_output
from hearabouts.types import PathLike

type EpochMetrics = dict[str, int | float]  # With `float` alone, a checkpoint would restore epoch numbers as floats.
type Callback = Callable[[EpochMetrics], object]
type Role = Literal["teacher", "specialist"]

_ROLES = ("teacher", "specialist")
_MAX_CURVE_POINT_COUNT = 100
_COUNTERS = ("epoch", "step")


def ignore_metrics(metrics: EpochMetrics) -> None:
    """The callback of a training that nothing observes."""


@contextmanager
def open_callbacks(
    callbacks: Iterable[Callback], metrics_log: PathLike | None, tensorboard_directory: PathLike | None
) -> Iterator[Callback]:
    """Yield one callback that writes both logs and calls each of `callbacks`. Under torchrun, only rank zero does."""
    is_iterable = isinstance(callbacks, Iterable)
    receivers = list(callbacks) if is_iterable else []
    if not is_iterable or not all(map(callable, receivers)):
        raise UsageError("callbacks must be a list of functions that take a dictionary; pass callbacks=[function]")
    if not is_rank_zero():
        yield ignore_metrics
        return
    with ExitStack() as stack:
        if tensorboard_directory is not None:
            receivers.insert(0, stack.enter_context(_open_tensorboard(Path(tensorboard_directory))))
        if metrics_log is not None:
            write_line = stack.enter_context(open_log_output(metrics_log))
            receivers.insert(0, lambda metrics: write_line(json.dumps(metrics)))

        def report_metrics(metrics: EpochMetrics) -> None:
            for receiver in receivers:
                receiver(dict(metrics))

        yield report_metrics


def tag_metrics(callback: Callback, role: Role, number: int) -> Callback:
    """Return a callback that passes metrics on to `callback`, marked as those of a teacher or a specialist."""
    return lambda metrics: callback({**metrics, role: number})


def summarize_history(history: Sequence[EpochMetrics]) -> tuple[EpochMetrics, ...]:
    """Average runs of consecutive epochs, so that a model's card has a curve of bounded size."""
    edges = np.linspace(0, len(history), min(len(history), _MAX_CURVE_POINT_COUNT) + 1).round().astype(int)
    return tuple(_average_epochs(history[start:end]) for start, end in pairwise(edges))


def _average_epochs(epochs: Sequence[EpochMetrics]) -> EpochMetrics:
    names = dict.fromkeys(name for metrics in epochs for name in metrics)
    means = {name: fmean(metrics[name] for metrics in epochs if name in metrics) for name in names}
    rounded_means = {name: float(f"{mean:.4g}") for name, mean in means.items() if math.isfinite(mean)}
    return rounded_means | {name: epochs[-1][name] for name in _COUNTERS}


@contextmanager
def _open_tensorboard(directory: Path) -> Iterator[Callback]:
    require_extra("tensorboard")
    from tensorboard.summary import Writer

    def write_scalars(writer: Writer, metrics: Mapping[str, float]) -> None:
        prefix = "".join(f"{role} {metrics[role]}/" for role in _ROLES if role in metrics)
        for name in metrics.keys() - {*_COUNTERS, *_ROLES}:
            writer.add_scalar(prefix + name, metrics[name], int(metrics["epoch"]))
        writer.flush()

    require_writable(directory / "events")
    with closing(Writer(str(directory))) as writer:
        yield partial(write_scalars, writer)
