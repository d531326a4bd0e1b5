"""A fitted classifier to a model: its card, encoder, head and torch weights."""

from collections.abc import Mapping, Sequence
from copy import replace

import safetensors.torch
import torch
from torch import Tensor

from hearabouts.execution.job import Job
from hearabouts.inference.card import Windowing
from hearabouts.inference.model import Model
from hearabouts.inference.model_file import ModelArtifacts
from hearabouts.inference.runtime import STATISTICS, OnnxEncoder
from hearabouts.nn.classifier import Classifier
from hearabouts.nn.onnx_conversion import count_macs, count_parameters
from hearabouts.training import onnx_export
from hearabouts.training.adaptation.pseudo_labeler import fit_pseudo_labeler
from hearabouts.training.adaptation.references import compute_references
from hearabouts.training.callbacks import summarize_history
from hearabouts.training.cards import TrainedNetwork, build_card
from hearabouts.training.continuation import inherit_card
from hearabouts.training.crops import sample_probe_windows
from hearabouts.training.detector_fitting import add_detector
from hearabouts.training.embedding import WindowEmbedder
from hearabouts.training.examples import Example
from hearabouts.training.loop import FitResult
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData


def build_model(
    result: FitResult, data: TrainingData, recipe: Recipe, windowing: Windowing, examples: Sequence[Example], job: Job
) -> Model:
    """Export `result.classifier`, verify the export on windows of `examples`, and describe it in a card."""
    classifier, use_float16 = result.classifier, recipe.schedule.storage == "float16"
    windows = sample_probe_windows(examples, windowing)
    # Without simulated devices, `adapt` rescales the network's input, which would invalidate a detector.
    is_device_robust = bool(recipe.augmentation.simulation.probability)
    statistics_layer = recipe.network.select_statistics_layer(classifier.network) if is_device_robust else None
    encoder, head = onnx_export.export_classifier(classifier, windows, use_float16, job, statistics_layer)
    sizes, state = (count_parameters(classifier), count_macs(classifier, windows[0])), result.state
    network = TrainedNetwork(encoder, head, windowing, *sizes, result.epoch_count, state.validation, state.calibration)
    card = replace(build_card(network, data, recipe, job), learning_curve=summarize_history(state.history))
    card = inherit_card(card, data.initial_model) if data.initial_model else card
    extra_tensors = {}
    if not is_device_robust and not card.is_multi_label:
        extra_tensors = fit_pseudo_labeler(examples, data.classes, windowing, classifier.scaling, job).to_tensors()
    elif head.tensors:
        embedder = WindowEmbedder(OnnxEncoder(encoder), windowing, recipe.augmentation, data.seed)
        extra_tensors = {
            name: torch.tensor(array) for name, array in compute_references(examples, data, embedder, job).items()
        }
    weights = serialize_weights(classifier, use_float16, extra_tensors)
    model = Model(ModelArtifacts(card, encoder, head.to_safetensors(), weights))
    return add_detector(model, examples, data, job) if STATISTICS in model.predictor.encoder.output_sizes else model


def serialize_weights(classifier: Classifier, use_float16: bool, extra_tensors: Mapping[str, Tensor]) -> bytes:
    """Return the state as safetensors. Running statistics keep float32, since a variance can overflow float16."""
    tensors = {**classifier.state_dict(), **extra_tensors}
    if use_float16:
        tensors |= {name: parameter.detach().half() for name, parameter in classifier.named_parameters()}
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
