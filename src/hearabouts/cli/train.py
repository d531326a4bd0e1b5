"""The `train` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import hearabouts
from hearabouts.cli.display import log
from hearabouts.cli.options import (
    AcceleratorOption,
    Cluster,
    CompleteAnnotations,
    DataPath,
    Epochs,
    Flag,
    Fold,
    Overwrite,
    Settings,
    add_accelerator_setting,
    load_data,
    open_cluster,
)
from hearabouts.text import format_count


def train(
    data: DataPath,
    /,
    *,
    out: Path,
    recipe: str | None = None,
    init_from: Path | None = None,
    fold: Fold = None,
    complete_annotations: CompleteAnnotations = False,
    seed: int = 0,
    epochs: Epochs = None,
    settings: Settings = (),
    teacher: Annotated[tuple[Path, ...], Parameter(show_default=False)] = (),
    specialists: Flag = False,
    metrics_log: Path | None = None,
    tensorboard: Path | None = None,
    accelerator: AcceleratorOption = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a model on labelled recordings. After an interruption, the same command resumes.

    Parameters
    ----------
    out
        The model file to write.
    recipe
        A name from `hearabouts recipes`, or a TOML file. By default `default`, which is small and needs no download.
    init_from
        Continue from this model's weights, with its recipe. The new model has the classes of DATA.
    seed
        The random seed. The same seed gives the same model.
    teacher
        A saved model to distil. Repeatable.
    specialists
        Also fine-tune a copy for each training device, and keep them all in the model file.
    metrics_log
        Write a line of JSON for each epoch to this file, with the losses, the learning rate and any validation.
    tensorboard
        Write the same metrics to this directory, for TensorBoard.
    cluster
        The address of a Dask scheduler that computes the features.
    """
    has_chosen_network = bool(recipe or init_from or teacher or settings or specialists)
    settings = add_accelerator_setting(settings, accelerator) + ("schedule.specialists=true",) * specialists
    with open_cluster(cluster):
        model = hearabouts.train(
            load_data(data, complete_annotations),
            recipe,
            init_from=init_from,
            fold=fold,
            seed=seed,
            epochs=epochs,
            settings=settings,
            teachers=teacher,
            out=out,
            overwrite=overwrite,
            metrics_log=metrics_log,
            tensorboard_directory=tensorboard,
        )
    card = model.card
    log.info(
        "Saved %s: %s from %s.",
        out,
        format_count(len(card.classes), "class"),
        format_count(card.training_clips, "clip"),
    )
    if validation := card.validation:
        log.info(
            "Validation accuracy %.1f%% on %s, at epoch %d.",
            100 * validation.accuracy,
            format_count(validation.clips, "clip"),
            validation.epoch,
        )
    if card.specialists:
        log.info("It has specialists for %s.", ", ".join(card.specialists))
    if card.unreadable_clips:
        log.warning("left out the %s listed above", format_count(card.unreadable_clips, "unreadable clip"))
    if not has_chosen_network:
        log.info("If a model of 3 MB is acceptable, --recipe pretrained is usually more accurate, and trains faster.")
