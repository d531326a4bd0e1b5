"""For a model without reference embeddings: choosing between fine-tuning, spectrum correction and refusal."""

import logging
from collections.abc import Sequence
from copy import replace
from typing import Literal

import numpy as np
import safetensors.torch
import torch

from hearabouts.data.splits import compute_group_ids
from hearabouts.errors import AdaptationError, ModelError, UsageError
from hearabouts.evaluation.intervals import MIN_SIGNIFICANT_GROUP_COUNT, estimate_accuracy
from hearabouts.execution.job import Job
from hearabouts.inference.card import Calibration
from hearabouts.inference.model import Model
from hearabouts.inference.model_file import ModelArtifacts
from hearabouts.nn.classifier import Classifier
from hearabouts.nn.loading import UnimportedNetworkError, load_module
from hearabouts.text import format_count, format_truncated_list
from hearabouts.training import onnx_export
from hearabouts.training.adaptation.fine_tuning import FineTuner
from hearabouts.training.adaptation.outcome import (
    build_adapted_card,
    check_predictions,
    is_clear_gain,
    refuse_adaptation,
    sample_examples,
    select_labeled_clips,
)
from hearabouts.training.adaptation.pseudo_labeler import TENSOR_PREFIX, PseudoLabeler
from hearabouts.training.cards import count_parameter_bytes
from hearabouts.training.crops import sample_probe_windows
from hearabouts.training.hardware import configure_torch
from hearabouts.training.head_fitting import WindowLogits, encode_one_hot, fit_temperature
from hearabouts.training.methods.base import Supervised
from hearabouts.training.packaging import serialize_weights
from hearabouts.training.recipes.loading import parse_recipe
from hearabouts.training.recipes.settings import Accelerator, Recipe
from hearabouts.training.training_data import TrainingData
from hearabouts.types import IntArray

_log = logging.getLogger(__name__)
_MIN_NORMALIZED_PERPLEXITY = 0.75  # of the examples' classes, divided by the number of classes
_MIN_CLASS_COVERAGE = 0.85
_CORRECTION_SHRINKAGE = 0.5  # With few classes or recordings, the rest of the difference may be the location's.


def adapt_model(model: Model, data: TrainingData, accelerator: Accelerator, job: Job) -> Model:
    """Return `model` adapted to `data`. Raise `AdaptationError` unless that shows a clear gain."""
    with configure_torch(data.seed, torch.device("cpu"), job):
        tuner = _build_fine_tuner(model, data, accelerator, job)
        if remedy := _find_class_shortage(tuner.class_indices, model.classes):
            classifier = _equalize_bands(tuner, "too little of some scenes, and tuning on it would harm those", remedy)
        elif remedy := _find_recording_shortage(tuner, model.classes):
            classifier = _equalize_bands(tuner, "too few separate recordings to test whether tuning helps", remedy)
        else:
            return _build_adapted_model(model, tuner, *_fine_tune_if_better(model, tuner), "tuned")
        return _build_adapted_model(model, tuner, classifier, None, "equalised")


def restore_classifier(model: Model) -> tuple[Recipe, Classifier, PseudoLabeler | None]:
    """Return the recipe with a supervised method, the torch classifier and any pseudo-labeler of `model`.

    No module that the card names is imported, and no encoder is downloaded.
    """
    card = model.card
    try:
        classifier = load_module(model)
    except UnimportedNetworkError as error:
        raise AdaptationError(f"not adapted: {error}") from error
    if not isinstance(classifier, Classifier):
        refuse_adaptation("this pretrained model has no reference embeddings", "train it again with this release")
    try:
        recipe = parse_recipe(card.settings | {"method": {"name": Supervised.get_name()}})
        labeler_tensors = {
            name.removeprefix(TENSOR_PREFIX): tensor
            for name, tensor in safetensors.torch.load(model.artifacts.weights).items()
            if name.startswith(TENSOR_PREFIX)
        }
        return recipe, classifier, PseudoLabeler(**labeler_tensors) if labeler_tensors else None
    except (UsageError, TypeError) as error:
        raise ModelError("the model's weights do not fit its recipe; copy or train it again") from error


def _build_fine_tuner(model: Model, data: TrainingData, accelerator: Accelerator, job: Job) -> FineTuner:
    recipe, classifier, pseudo_labeler = restore_classifier(model)
    recipe = replace(recipe, schedule=replace(recipe.schedule, accelerator=accelerator))
    data = data if pseudo_labeler else select_labeled_clips(data)
    examples = sample_examples(data, model.card)
    targets = torch.from_numpy(encode_one_hot([example.clip.label for example in examples], model.classes))
    if pseudo_labeler and (unlabeled_examples := [example for example in examples if not example.clip.label]):
        targets[~targets.any(1)] = pseudo_labeler.predict_proba(unlabeled_examples, model.card.windowing)
    examples = [
        replace(example, clip=replace(example.clip, label=model.classes[class_index]))
        for example, class_index in zip(examples, targets.argmax(1), strict=True)
    ]
    return FineTuner(classifier, pseudo_labeler, recipe, model.card.windowing, data, examples, targets, job)


def _find_class_shortage(class_indices: IntArray, classes: Sequence[str]) -> str:
    """Return the remedy if `class_indices` cover `classes` too unevenly for fine-tuning, or else an empty string."""
    counts = np.bincount(class_indices, minlength=len(classes))
    fractions = counts / len(class_indices)
    normalized_perplexity = np.exp(-fractions @ np.log(fractions + 1e-9)) / len(classes)
    if (
        normalized_perplexity >= _MIN_NORMALIZED_PERPLEXITY
        and np.mean(counts > 0) >= _MIN_CLASS_COVERAGE
        and len(class_indices) >= 2 * len(classes)
    ):
        return ""
    rare_labels = [label for label, count in zip(classes, counts, strict=True) if count < 2]
    return f"add clips of {format_truncated_list(rare_labels)}" if rare_labels else "give about as much of each scene"


def _find_recording_shortage(tuner: FineTuner, classes: Sequence[str]) -> str:
    """Return the remedy if cross-validation cannot hold out recordings of most classes, or else an empty string."""
    labels = _find_untested_labels(tuner, classes)
    if 2 * len(labels) >= len(classes):
        return (
            f"add recordings of {format_truncated_list(labels)} from other places, "
            "or a 'group' column if they are separate"
        )
    if len(set(tuner.recording_ids[tuner.tested_indices])) < MIN_SIGNIFICANT_GROUP_COUNT:
        return f"give {MIN_SIGNIFICANT_GROUP_COUNT} or more, from different places"
    return ""


def _find_untested_labels(tuner: FineTuner, classes: Sequence[str]) -> list[str]:
    tested_class_indices = set(tuner.class_indices[tuner.tested_indices].tolist())
    return [label for index, label in enumerate(classes) if index not in tested_class_indices]


def _fine_tune_if_better(model: Model, tuner: FineTuner) -> tuple[Classifier, Calibration | None]:
    all_indices, tested_indices = np.arange(len(tuner.examples)), tuner.tested_indices
    class_indices, recording_ids = tuner.class_indices[tested_indices], tuner.recording_ids[tested_indices]
    uses_pseudo_labels = not all(clip.label for clip in tuner.data.train)
    was_correct = check_predictions(tuner.predict_proba(tuner.original_classifier, tested_indices), class_indices)
    probabilities = tuner.cross_val_predict()
    is_correct = check_predictions(probabilities, class_indices)
    accuracy = estimate_accuracy(is_correct, recording_ids)
    summary = (
        f"on {format_count(len(set(recording_ids)), 'recording')} held out in cross-validation, "
        f"{'agreement with the pseudo-labels' if uses_pseudo_labels else 'accuracy'} went from "
        f"{was_correct.mean():.0%} to {accuracy.value:.0%} (95% interval: {accuracy.low:.0%} to {accuracy.high:.0%})"
    )
    if untested_labels := _find_untested_labels(tuner, model.classes):
        summary += f", with too few recordings to test {format_truncated_list(untested_labels)}"
    if not is_clear_gain(is_correct - was_correct, recording_ids):
        refuse_adaptation(f"no clear gain: {summary}", "use the model as it is, or give more recordings")
    _log.info("%s.", summary[0].upper() + summary[1:])
    if uses_pseudo_labels:  # After spectrum correction, the network's own predictions correct some pseudo-labels.
        predicted_probabilities = tuner.predict_proba(tuner.correct_spectrum(all_indices), all_indices)
        targets = tuner.targets * (torch.from_numpy(predicted_probabilities).float() + 1e-3).sqrt()
        tuner = replace(tuner, targets=targets / targets.sum(1, keepdim=True))
    classifier = tuner.fine_tune_classifier(all_indices)
    if not model.card.calibration or uses_pseudo_labels:
        return classifier, None
    clips = [tuner.examples[index].clip for index in tested_indices]
    logits = WindowLogits(np.log(probabilities + 1e-12), np.eye(len(clips)))
    group_count = len(set(compute_group_ids(clips, tuner.data.links)))
    temperature = fit_temperature(logits, tuner.targets[tested_indices].numpy(), group_count)
    classifier.temperature.fill_(temperature)
    return classifier, Calibration(len(clips), temperature)


def _equalize_bands(tuner: FineTuner, shortage: str, remedy: str) -> Classifier:
    """Correct only the bands' levels, where fine-tuning would be harmful or untested because of `shortage`."""
    indices, cause = np.arange(len(tuner.examples)), f"the sample has {shortage}"
    if not tuner.pseudo_labeler:
        refuse_adaptation(cause, remedy)
    moments, reference_moments = tuner.compute_moments(indices)
    if not (moments[0] - reference_moments[0]).square().mean().sqrt() > tuner.pseudo_labeler.spread:
        refuse_adaptation(f"{cause}; its spectrum differs from the training clips no more than places do", remedy)
    classifier = tuner.correct_spectrum(indices, _CORRECTION_SHRINKAGE, match_deviation=False)
    was_correct, is_correct = (
        check_predictions(tuner.predict_proba(candidate, indices), tuner.class_indices)
        for candidate in (tuner.original_classifier, classifier)
    )
    if not is_clear_gain(is_correct - was_correct, indices):
        refuse_adaptation(f"{cause}; correcting its spectrum brings no clear gain", remedy)
    _log.info("The sample has %s. Only the spectrum is corrected; for more, %s.", shortage, remedy)
    return classifier


def _build_adapted_model(
    model: Model,
    tuner: FineTuner,
    classifier: Classifier,
    calibration: Calibration | None,
    strategy: Literal["tuned", "equalised"],
) -> Model:
    use_float16 = tuner.recipe.schedule.storage == "float16"
    windows = sample_probe_windows(tuner.examples, tuner.windowing)
    encoder, head = onnx_export.export_classifier(classifier, windows, use_float16, tuner.job)
    card = replace(
        build_adapted_card(model.card, tuner.data, strategy, tuner.job),
        parameter_bytes=count_parameter_bytes(encoder, head),
        head=head.config,
        calibration=calibration,
        detector=None,  # The correction of the input would invalidate it.
    )
    return Model(ModelArtifacts(card, encoder, head.to_safetensors(), serialize_weights(classifier, use_float16, {})))
