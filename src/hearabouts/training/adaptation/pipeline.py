"""From a saved model and a new device's clips to an adapted model. Like training, it never reads the test split."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from copy import replace

from hearabouts.data.dataset import UNKNOWN_DEVICE, Clip, Dataset, find_missing_files, list_devices, raise_errors
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.data.splits import find_group_links
from hearabouts.errors import DataError, UsageError, format_spelling_hint, require_extra
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.card import Card
from hearabouts.inference.model import Model, load
from hearabouts.text import format_truncated_list, make_name_key, normalize_name
from hearabouts.training.adaptation.outcome import refuse_adaptation
from hearabouts.training.recipes.loading import load_recipe
from hearabouts.training.recipes.settings import Accelerator
from hearabouts.training.training_data import TrainingData, load_usable_features
from hearabouts.types import PathLike

_log = logging.getLogger(__name__)


def adapt(
    model: Model | PathLike,
    data: DatasetSource,
    *,
    device: str | None = None,
    unlabelled: bool = False,
    fold: int | str | None = None,
    specialist: bool = False,
    accelerator: Accelerator = "auto",
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Model:
    """Fit a copy of a model to a new device or place, from a few minutes of its sound.

    Parameters
    ----------
    model
        A model or its file.
    data
        The new device's clips, in any form that `train` takes.
    device
        The new device: one of several in `data`, or a name for data without devices.
    unlabelled
        Ignore the labels, as when the directories are days and not scenes.
    fold
        Use the training clips of this fold of `data`.
    specialist
        Return `model` with the result added as its specialist for the device, so that no other device is affected.
    accelerator
        The hardware for fine-tuning a network: "auto", "cpu", "cuda" or "mps". A head is always corrected on the CPU.
    executor
        Runs the parallel work. By default the call creates threads of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Model
        A model for the new device only, unless `specialist` is set.

    Raises
    ------
    AdaptationError
        If adapting would not help, or might do harm.
    """
    from hearabouts.training.adaptation.head_tuning import load_reference_embeddings, tune_head

    model, accelerator = load(model), load_recipe(settings={"accelerator": accelerator}).schedule.accelerator
    if model.card.is_multi_label:
        refuse_adaptation("this model gives several labels at once", "train on the new device's clips too")
    if model.card.adapted:
        refuse_adaptation("this model is already adapted", "adapt the original")
    if (references := load_reference_embeddings(model)) is None:
        require_extra("train")
    dataset = load_dataset(data)
    if (
        specialist
        and make_name_key(device or UNKNOWN_DEVICE) == UNKNOWN_DEVICE
        and list_devices(dataset.clips) == [UNKNOWN_DEVICE]
    ):
        raise UsageError("a specialist is selected by its device's name, and the data has none; give one with --device")
    with Job(executor, progress, cancellation) as job:
        adaptation_data = prepare_adaptation_data(dataset, model.card, fold, device, unlabelled, job)
        if references is not None:
            adapted_model = tune_head(model, references, adaptation_data, job)
        else:
            from hearabouts.training.adaptation.strategy import adapt_model  # imports torch

            adapted_model = adapt_model(model, adaptation_data, accelerator, job)
    (device_name,), adapted_card = adapted_model.card.devices, adapted_model.card
    if specialist:
        _log.info("The specialist is used for clips whose device is %s, and with --recording-device.", device_name)
        card = replace(
            model.card,
            training_checksums=adapted_card.training_checksums,
            training_fingerprints=adapted_card.training_fingerprints,
        )
        return Model(replace(model.artifacts, card=card).add_specialist(device_name, adapted_model.artifacts))
    other_devices = [
        name for name in model.card.devices if make_name_key(name) not in (make_name_key(device_name), UNKNOWN_DEVICE)
    ]
    _log.warning(
        "the adapted model is for %s only, and may have lost most of its accuracy on %s; keep the original for those, "
        "or add --specialist",
        device_name,
        f"{format_truncated_list(other_devices)} and other devices" if other_devices else "other devices",
    )
    return adapted_model


def prepare_adaptation_data(
    dataset: Dataset, card: Card, fold: int | str | None, device: str | None, ignore_labels: bool, job: Job
) -> TrainingData:
    """Return the usable training clips of `device`, with their labels spelled as in `card`."""
    clips = list(dataset.split(fold).train)
    raise_errors(dataset.problems)
    clips = _select_device_clips(clips, device, dataset)
    labels_by_key = {make_name_key(label): label for label in card.classes}
    if ignore_labels:
        clips = [replace(clip, label=None) for clip in clips]
    elif unknown_labels := {
        clip.label for clip in clips if clip.label and make_name_key(clip.label) not in labels_by_key
    }:
        raise DataError(
            f"{dataset.source}: the model does not know {format_truncated_list(sorted(unknown_labels))}; use its own "
            f"labels ({format_truncated_list(card.classes)}), or add --unlabelled if these are not scenes"
        )
    clips = [replace(clip, label=labels_by_key.get(make_name_key(clip.label or ""))) for clip in clips]
    raise_errors(find_missing_files(clips).values())
    features, unreadable_count = load_usable_features(clips, card.frontend, job)
    source, links = str(dataset.source), find_group_links(features, job)
    return TrainingData(list(features), [], [], features, card.classes, unreadable_count, card.seed, source, links)


def _select_device_clips(clips: Sequence[Clip], device: str | None, dataset: Dataset) -> list[Clip]:
    devices, device_key = list_devices(clips), make_name_key(device or "")
    if devices == [UNKNOWN_DEVICE]:  # The data names no device, so `device` names it and selects nothing.
        name = (
            device if device and device_key not in ("", UNKNOWN_DEVICE) else f"the device of {dataset.format_title()}"
        )
        return [replace(clip, device=normalize_name(name)) for clip in clips]
    if device_key == UNKNOWN_DEVICE:
        raise DataError(f"{dataset.source}: '{device}' stands for rows without a device; fill in their device column")
    if device is None and len(devices) > 1:
        raise DataError(
            f"{dataset.source}: has clips of {format_truncated_list(devices)}; name the new one with --device"
        )
    if not (clips := [clip for clip in clips if device is None or make_name_key(clip.device) == device_key]):
        remedy = format_spelling_hint(device, devices) if device and devices else "list some outside the test split"
        raise DataError(f"{dataset.source}: has no training clips of this device; {remedy}")
    return clips
