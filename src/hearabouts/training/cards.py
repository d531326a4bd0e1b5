"""The card of a newly trained model."""

from copy import replace
from dataclasses import dataclass

import onnx

from hearabouts import __version__
from hearabouts.data.dataset import UNKNOWN_DEVICE
from hearabouts.data.fingerprints import compute_training_fingerprints
from hearabouts.evaluation.metrics import compute_log_loss, group_indices_by_name
from hearabouts.execution.job import Job
from hearabouts.inference.card import Calibration, Card, Validation, Windowing
from hearabouts.inference.head import Head
from hearabouts.inference.problem_types import ProblemType
from hearabouts.training.callbacks import EpochMetrics
from hearabouts.training.head_fitting import encode_one_hot
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData
from hearabouts.types import FloatArray


@dataclass(frozen=True)
class TrainedNetwork:
    encoder: bytes
    head: Head
    windowing: Windowing
    parameter_count: int
    mac_count: int
    """For one window."""
    epoch_count: int
    validation: Validation | None
    calibration: Calibration | None


def build_card(network: TrainedNetwork, data: TrainingData, recipe: Recipe, job: Job) -> Card:
    fingerprints, checksums = compute_training_fingerprints({clip: data.features[clip] for clip in data.train}, job)
    return Card(
        hearabouts_version=__version__,
        recipe=recipe.name,
        classes=data.classes,
        devices=tuple(data.devices),
        parameters=network.parameter_count,
        parameter_bytes=count_parameter_bytes(network.encoder, network.head),
        macs_per_second=round(network.mac_count * recipe.frontend.frame_rate / network.windowing.hop),
        macs_per_window=network.mac_count,
        frontend=recipe.frontend,
        windowing=network.windowing,
        head=network.head.config,
        seed=data.seed,
        epochs=network.epoch_count,
        training_clips=len(data.train),
        unreadable_clips=data.unreadable_count,
        validation=network.validation,
        calibration=network.calibration,
        settings=replace(recipe, network=recipe.network.strip_paths(), method=recipe.method.strip_paths()).to_dict(),
        training_checksums=tuple(sorted(checksums)),
        training_fingerprints=fingerprints,
    )


def count_parameter_bytes(encoder: bytes, head: Head) -> int:
    encoder_tensors = map(onnx.numpy_helper.to_array, onnx.load_from_string(encoder).graph.initializer)
    return sum(tensor.nbytes for tensor in (*encoder_tensors, *head.tensors.values()))


def compute_validation(
    probabilities: FloatArray, data: TrainingData, problem: ProblemType, epoch: int
) -> tuple[Validation, EpochMetrics]:
    """Score `probabilities`, which has a row for each of `data.validation`, for the card and for the learning curve."""
    targets = encode_one_hot([clip.label for clip in data.validation], data.classes)
    is_correct = (problem.decide_targets(probabilities) == targets).all(1)
    accuracy, log_loss = float(is_correct.mean()), compute_log_loss(problem.compute_likelihoods(probabilities, targets))
    metrics = {"validation_loss": log_loss, "validation_accuracy": accuracy}
    for device, indices in group_indices_by_name([clip.device for clip in data.validation]).items():
        if device != UNKNOWN_DEVICE:
            metrics[f"validation_accuracy/{device}"] = float(is_correct[indices].mean())
    return Validation(len(targets), accuracy, log_loss, epoch), metrics
