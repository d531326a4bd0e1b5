"""A copy of a trained network, fine-tuned for each known device, as in the baseline of DCASE 2025."""

import copy
import logging
import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

from hearabouts.data.dataset import UNKNOWN_DEVICE
from hearabouts.errors import DataError
from hearabouts.execution.job import Job
from hearabouts.inference.card import MAX_SPECIALIST_COUNT, Adapted, Windowing
from hearabouts.inference.model import Model
from hearabouts.inference.runtime import STATISTICS
from hearabouts.simulation.settings import Simulation
from hearabouts.storage.cache import compute_digest
from hearabouts.text import format_truncated_list
from hearabouts.training import onnx_export
from hearabouts.training.batches import build_example_dataset
from hearabouts.training.callbacks import Callback, summarize_history, tag_metrics
from hearabouts.training.checkpoints import Checkpoint
from hearabouts.training.crops import sample_probe_windows
from hearabouts.training.loop import FitResult, fit_classifier
from hearabouts.training.methods.base import Supervised
from hearabouts.training.packaging import serialize_weights
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData
from hearabouts.training.validation import validate_classifier
from hearabouts.types import Energies

_log = logging.getLogger(__name__)
_EPOCH_FRACTION, _LEARNING_RATE_FRACTION = 1 / 3, 0.1  # of the general model's


@dataclass(frozen=True)
class FittedSpecialist:
    data: TrainingData
    """The clips of its device."""
    result: FitResult
    probe_windows: Energies
    checkpoint: Checkpoint


def split_data_by_device(data: TrainingData) -> list[TrainingData]:
    """Return the data of each named device that has every class. A specialist would forget a class that it lacks."""
    device_data, incomplete_devices = [], []
    for device in (device for device in data.devices if device != UNKNOWN_DEVICE):
        train_clips, validation_clips = (
            [clip for clip in clips if clip.device == device and clip.label] for clips in (data.train, data.validation)
        )
        if {clip.label for clip in train_clips} == set(data.classes):
            device_data.append(replace(data, train=train_clips, validation=validation_clips, calibration=[]))
        else:
            incomplete_devices.append(device)
    if not device_data:
        raise DataError(
            "a specialist needs training clips of every class from its device, and no named device has those; "
            "add a 'device' column or clips, or use --set specialists=false"
        )
    if len(device_data) > MAX_SPECIALIST_COUNT:
        raise DataError(f"a model holds at most {MAX_SPECIALIST_COUNT} specialists; give similar devices one name")
    if incomplete_devices:
        _log.warning("no specialist for %s, for lack of some classes", format_truncated_list(incomplete_devices))
    return device_data


def fit_specialists(
    general: FitResult,
    device_data: Sequence[TrainingData],
    recipe: Recipe,
    windowing: Windowing,
    training_digest: str,
    job: Job,
    callback: Callback,
) -> list[FittedSpecialist]:
    """Fine-tune `general` on each of `device_data`, without the augmentations that stand in for other devices."""
    schedule = replace(
        recipe.schedule,
        epochs=math.ceil(_EPOCH_FRACTION * general.epoch_count),
        learning_rate=_LEARNING_RATE_FRACTION * recipe.schedule.learning_rate,
        shape="one_cycle",
    )
    augmentation = replace(recipe.augmentation, simulation=Simulation(), mixstyle=0.0)
    specialists = []
    for number, data in enumerate(device_data, 1):
        (device,) = data.devices
        _log.info("Specialist %d of %d: device %s", number, len(device_data), device)
        device_recipe = replace(
            recipe,
            name=f"specialist {number}",
            method=Supervised(),
            augmentation=augmentation,
            schedule=schedule if data.validation else replace(schedule, keep="last"),
        )
        dataset = build_example_dataset(data.train, schedule.batch_size, data, device_recipe, [], job)
        checkpoint = Checkpoint(job.cache, compute_digest([training_digest, device]), f"{data.source} {device}")
        classifier, device_callback = copy.deepcopy(general.classifier), tag_metrics(callback, "specialist", number)
        classifier.train().temperature.fill_(1)
        result = fit_classifier([dataset], data, device_recipe, windowing, job, checkpoint, classifier, device_callback)
        result.classifier.temperature.copy_(general.classifier.temperature)
        specialists.append(
            FittedSpecialist(data, result, sample_probe_windows(dataset.examples, windowing), checkpoint)
        )
    return specialists


def add_specialists(
    model: Model, general: FitResult, specialists: Sequence[FittedSpecialist], recipe: Recipe, job: Job
) -> Model:
    """Return `model` with each of `specialists` that validation clips do not show to be worse than `general`."""
    artifacts, use_float16 = model.artifacts, recipe.schedule.storage == "float16"
    for specialist in specialists:
        data, classifier, state = specialist.data, specialist.result.classifier, specialist.result.state
        (device,) = data.devices
        if state.validation:
            general_validation, _ = validate_classifier(general.classifier, data, model.card.windowing, 0, job)
            if state.validation.accuracy < general_validation.accuracy:
                _log.info("The specialist for %s is left out: the general model validates better.", device)
                continue
        # The detector reads statistics that no weight affects, so the general model's stays valid.
        has_statistics = STATISTICS in model.predictor.encoder.output_sizes
        statistics_layer = recipe.network.select_statistics_layer(classifier.network) if has_statistics else None
        encoder, head = onnx_export.export_classifier(
            classifier, specialist.probe_windows, use_float16, job, statistics_layer
        )
        card = replace(
            model.card,
            devices=(device,),
            head=head.config,
            validation=state.validation,
            adapted=Adapted(device, len(data.train), len(data.train), "tuned", model.card.devices),
            learning_curve=summarize_history(state.history),
        )
        weights = serialize_weights(classifier, use_float16, {})
        artifacts = artifacts.add_specialist(
            device, replace(model.artifacts, card=card, encoder=encoder, head=head.to_safetensors(), weights=weights)
        )
    return Model(artifacts)
