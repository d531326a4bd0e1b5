"""Arguments and options that several commands share, and their effects."""

import glob
import logging
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

import hearabouts

if TYPE_CHECKING:
    from hearabouts.data.layouts import DatasetSource

log = logging.getLogger(__name__)

DataPath = Annotated[
    Path, Parameter(help="A directory of `LABEL/*.wav` or of annotated recordings, a manifest, or a DCASE directory.")
]
ModelPath = Annotated[Path, Parameter(help="A model file, `starter` or `sounds`.")]
ModelOrExportPath = Annotated[
    Path, Parameter(help="A model file, `starter`, `sounds`, or the file or directory of an export.")
]
Fold = Annotated[
    str | None, Parameter(help="The name of one of the data set's folds, or of a DCASE subset, such as split25.")
]
CompleteAnnotations = Annotated[
    bool,
    Parameter(help="No class applies to the time that an annotated recording has no label for.", show_default=False),
]
Json = Annotated[bool, Parameter(help="Print JSON.", show_default=False)]
Html = Annotated[Path | None, Parameter(help="Also write a report to this file.")]
Epochs = Annotated[int | None, Parameter(help="The number of epochs, which overrides the recipe's.")]
Settings = Annotated[
    tuple[str, ...],
    Parameter(name="--set", help="Change a setting of the recipe: KEY=VALUE. Repeatable.", show_default=False),
]
MultipleValues = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]
Flag = Annotated[bool, Parameter(show_default=False)]
Overwrite = Annotated[
    bool,
    Parameter(
        help="Replace a file that hearabouts did not write, or that was edited. Never an input or a recording.",
        show_default=False,
    ),
]
Channel = Annotated[
    int | None,
    Parameter(
        help="The channel to use, counted from 1. By default the strongest that has a signal.",
        validator=validators.Number(gte=1),
    ),
]
MinConfidence = Annotated[float, Parameter(help="Report a scene below this probability as unsure.", show_default=False)]
ClosedSet = Annotated[
    bool, Parameter(help="Always give the most probable class, and never (unknown).", show_default=False)
]
Cluster = Annotated[str | None, Parameter(help="The address of a Dask scheduler that runs the parallel work.")]
AcceleratorOption = Annotated[
    Literal["auto", "cpu", "cuda", "mps"] | None,
    Parameter(help="The hardware to train on. By default a GPU, if there is one that works."),
]
RecordingDevice = Annotated[
    str | None, Parameter(help="The device that records. Its specialist is used, if the model has one.")
]


def add_accelerator_setting(settings: tuple[str, ...], accelerator: str | None) -> tuple[str, ...]:
    return (*settings, f"schedule.accelerator={accelerator}") if accelerator else settings


def select_specialist(
    model: hearabouts.Model, recording_device: str | None, has_devices: bool = False
) -> hearabouts.Model:
    """Return the model for `recording_device`, and log when that is the general one although it may not be meant.

    `has_devices` is whether the input names the device of each clip.
    """
    specialist, names = model.select_specialist(recording_device), ", ".join(model.card.specialists)
    if recording_device and specialist is model:
        log.warning(
            "the model has no specialist for '%s'%s, so the general model is used",
            recording_device,
            names and f", only for {names}",
        )
    elif names and not (recording_device or has_devices):
        log.info("The general model is used. --recording-device selects the specialist for %s.", names)
    return specialist


def expand_wildcards(patterns: Iterable[str]) -> tuple[str, ...]:
    """Return the paths that match each pattern, or else itself. Shells on Windows do not expand wildcards."""

    def find_matches(pattern: str) -> list[str]:
        # Path.glob takes no absolute pattern.
        return [] if os.path.lexists(pattern) else sorted(glob.glob(pattern.replace("[", "[[]")))  # noqa: PTH207

    return tuple(path for pattern in patterns for path in find_matches(pattern) or [pattern])


def log_errors(errors: Iterable[Exception]) -> None:
    """Report the files that a command has skipped, which makes its exit status 1."""
    for error in errors:
        log.error("%s", error)


def load_data(data: Path, complete_annotations: bool) -> DatasetSource:
    return hearabouts.load_dataset(data, complete_annotations=True) if complete_annotations else data


def open_cluster(address: str | None) -> AbstractContextManager[object]:
    """Return a context in which calls run on the Dask cluster at `address`, or locally if it is None."""
    return nullcontext() if address is None else hearabouts.cluster(address)
