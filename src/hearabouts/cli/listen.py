"""The `listen` command."""

import logging
import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Literal

from cyclopts import Parameter, validators

import hearabouts
from hearabouts.audio.live import Encoding
from hearabouts.cli.options import (
    Channel,
    ClosedSet,
    MinConfidence,
    ModelOrExportPath,
    RecordingDevice,
    select_specialist,
)
from hearabouts.errors import UsageError
from hearabouts.inference.formats import write_predictions
from hearabouts.inference.live_smoothing import DEFAULT_DELAY_SECONDS
from hearabouts.inference.prediction import Prediction
from hearabouts.text import escape_unprintable, format_duration

_log = logging.getLogger(__name__)
_STALL_TIMEOUT_SECONDS = 5.0
_MAX_DISPLAYED_CLASS_COUNT = 8


def listen(
    model: ModelOrExportPath,
    /,
    *,
    device: str | None = None,
    rate: Annotated[int | None, Parameter(name=("--rate", "--sample-rate"), validator=validators.Number(gte=1))] = None,
    encoding: Encoding = "s16le",
    channels: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    channel: Channel = None,
    min_confidence: MinConfidence = 0.0,
    closed_set: ClosedSet = False,
    smoothing: float = DEFAULT_DELAY_SECONDS,
    recording_device: RecordingDevice = None,
    format: Literal["live", "jsonl", "csv"] | None = None,
) -> None:
    """Predict the scene as it happens, from a microphone or from raw samples on stdin. Ctrl-C ends it.

    Parameters
    ----------
    device
        A microphone's index, or a substring of its name. By default stdin if it is piped, else the default microphone.
    rate
        The sample rate in Hz. Required for stdin.
    encoding
        The encoding of the samples on stdin.
    channels
        The number of channels in the input.
    smoothing
        The seconds within which the label follows a clear change of scene. 0 gives each window's own label.
    format
        The output format. By default a live display on a terminal, and JSON lines elsewhere.
    """
    is_piped = device is None and sys.stdin is not None and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    if is_piped and rate is None:
        raise UsageError("raw samples on stdin have no sample rate; add --rate, such as --rate 48000")
    loaded_model = select_specialist(hearabouts.load(model), recording_device)
    predictions = loaded_model.listen(
        sys.stdin.buffer if is_piped else None,
        rate,
        encoding=encoding,
        channels=channels,
        channel=channel,
        device=int(device) if device and device.isdecimal() else device,
        min_confidence=min_confidence,
        closed_set=closed_set,
        smoothing=smoothing,
    )
    format = format or ("live" if sys.stdout.isatty() else "jsonl")
    with suppress(KeyboardInterrupt):
        if format == "live":
            _display_predictions(predictions)
        else:
            write_predictions(_warn_on_stalled_reader(predictions), loaded_model.card, format, sys.stdout, timed=True)


def _warn_on_stalled_reader(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield `predictions`, and warn if the consumer blocks. A write to a full pipe may never return, hence a timer."""
    message = "the program that reads the results has stalled; live audio will be lost until it resumes"
    for prediction in predictions:
        timer = threading.Timer(_STALL_TIMEOUT_SECONDS, _log.warning, [message])
        timer.daemon = True
        timer.start()
        try:
            yield prediction
        finally:
            timer.cancel()


def _display_predictions(predictions: Iterable[Prediction]) -> None:
    from rich.bar import Bar
    from rich.console import Group
    from rich.live import Live
    from rich.table import Table
    from rich.text import Text

    with Live(Text("Listening...", "dim"), auto_refresh=False) as live:
        live.refresh()
        for prediction in predictions:
            probabilities = prediction.probabilities or {}
            top_labels = sorted(probabilities, key=probabilities.__getitem__)[-_MAX_DISPLAYED_CLASS_COUNT:]
            bars = Table.grid(padding=(0, 2))
            for label in sorted(top_labels):  # by name, so that rows keep their positions
                color = "green" if label in prediction.labels else "bright_black"
                bar = Bar(1, 0, probabilities[label], width=30, color=color)
                bars.add_row(Text(escape_unprintable(label)), bar, f"{probabilities[label]:4.0%}")
            title = Text.assemble(
                (format_duration(prediction.end)[:-2], "dim"),
                "  ",
                (escape_unprintable(prediction.display_label), "bold"),
                ("".join(f"  {flag}" for flag in prediction.quality_flags), "yellow"),
            )
            live.update(Group(title, bars), refresh=True)
