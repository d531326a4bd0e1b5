"""Adapting a device-robust model by a correction of its linear head. It needs no torch.

A ridge regression predicts how far each new example's logits are from those of its class in training. The model's
reference embeddings get no correction, which protects the classes that the new examples lack.
"""

import logging
from copy import replace
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from hearabouts.deployment.quantization import convert_to_float16
from hearabouts.errors import ModelError
from hearabouts.execution.job import Job
from hearabouts.inference.head import Head
from hearabouts.inference.model import Model
from hearabouts.inference.predictor import ClipOutput
from hearabouts.text import format_count, format_truncated_list
from hearabouts.training.adaptation.outcome import (
    build_adapted_card,
    check_predictions,
    is_clear_gain,
    refuse_adaptation,
    sample_examples,
    select_labeled_clips,
)
from hearabouts.training.adaptation.references import REFERENCE_KEY
from hearabouts.training.detector_fitting import widen_detector
from hearabouts.training.examples import Example
from hearabouts.training.folds import NO_FOLD, assign_folds, infer_recording_ids
from hearabouts.training.training_data import TrainingData
from hearabouts.types import FloatArray, IntArray

_log = logging.getLogger(__name__)
_PENALTY, _WEAK_PENALTY = 5.0, 0.5  # in examples
_BIAS_VARIANCE = 0.1  # The prior of the bias, relative to that of all weights together.
_SAMPLED_CLASS_REFERENCE_WEIGHT = 0.3  # relative to the references of a class that the examples lack
_MAX_ABSENT_CLASS_LOSS = 0.005  # The references were trained on, so new recordings would lose several times as much.
_MIN_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class _Correction:
    head: Head
    held_out_logits: FloatArray
    """For each example, from the correction that was fitted without its recording."""
    gains: FloatArray
    """For each example, by how much `held_out_logits` reduce the squared distance to its class's logits."""
    absent_class_loss: float
    """The mean probability that the references of unsampled classes lose, each held out in turn."""


def load_reference_embeddings(model: Model) -> FloatArray | None:
    """Return the reference embeddings of `model`, shaped (classes, windows, embedding size), if it has them."""
    if REFERENCE_KEY.encode() not in model.artifacts.weights:
        return None
    try:
        references = safetensors.numpy.load(model.artifacts.weights)[REFERENCE_KEY].astype(np.float64)
        embedding_size, class_count = model.predictor.head.tensors["weight"].shape
        if references.size and references.shape[::2] == (class_count, embedding_size) and np.isfinite(references).all():
            return references
    except safetensors.SafetensorError, KeyError, TypeError:
        pass
    raise ModelError("the model's weights do not fit its head; copy or train it again")


def tune_head(model: Model, references: FloatArray, data: TrainingData, job: Job) -> Model:
    """Return `model` with its head corrected for `data`. Raise `AdaptationError` unless that shows a clear gain."""
    data, head = select_labeled_clips(data), model.predictor.head
    examples, outputs = _predict_examples(model, sample_examples(data, model.card), job)
    embeddings = np.array([output.embedding for output in outputs])
    class_indices = np.array([model.classes.index(example.clip.label) for example in examples])
    if len(examples) < _MIN_EXAMPLE_COUNT:
        refuse_adaptation(f"{format_count(len(examples), 'segment')} of sound cannot be tested", "give a few minutes")
    group_ids = infer_recording_ids(examples, data.links)
    # A recording's segments are not independent, so they count by the square root of their number.
    effective_count = float(np.sqrt(np.bincount(group_ids)).sum())
    is_tested = assign_folds(group_ids, class_indices) != NO_FOLD
    if not (has_several_recordings := is_tested.any()):  # A new place can only be tested on its own other segments.
        group_ids, is_tested = np.arange(len(examples)), ~is_tested
    tested_ids = group_ids[is_tested]

    def fit_correction(penalty: float) -> tuple[_Correction, FloatArray]:
        penalty *= len(examples) / effective_count
        correction = _fit_correction(head, embeddings, class_indices, group_ids, references, penalty)
        return correction, check_predictions(correction.held_out_logits, class_indices)[is_tested]

    was_correct = check_predictions(head.compute_logits(embeddings), class_indices)[is_tested]
    correction, is_correct = fit_correction(_PENALTY)
    if absent_labels := [label for index, label in enumerate(model.classes) if index not in class_indices]:
        if correction.absent_class_loss > _MAX_ABSENT_CLASS_LOSS:
            remedy = f"check the labels, or add clips of {format_truncated_list(absent_labels)}"
            refuse_adaptation("tuning on these scenes alone would harm the others", remedy)
    elif has_several_recordings:  # Only these can show that a larger correction is safe.
        larger_correction, is_larger_correct = fit_correction(_WEAK_PENALTY)
        if is_clear_gain(is_larger_correct - is_correct, tested_ids):
            correction, is_correct = larger_correction, is_larger_correct
    summary = (
        f"on {format_count(len(set(tested_ids)), 'recording')} held out in turn, "
        f"accuracy went from {was_correct.mean():.0%} to {is_correct.mean():.0%}"
        if has_several_recordings
        else "with one recording of each scene, the change could not be tested on other recordings"
    )
    # With every class, a systematic shift is reason enough, since it also changes decisions outside the sample.
    min_gain_count = 1 if absent_labels or not has_several_recordings else 0
    if is_correct.sum() - was_correct.sum() < min_gain_count or not is_clear_gain(
        correction.gains[is_tested], tested_ids
    ):
        refuse_adaptation(f"no clear gain: {summary}", "use the model as it is, or give more recordings")
    _log.info("%s.", summary[0].upper() + summary[1:])
    # The torch weights of the original head would contradict the new one.
    tensors = safetensors.numpy.load(model.artifacts.weights)
    weights = safetensors.numpy.save(
        {key: tensors[key] for key in tensors if not key.startswith(("heads.", REFERENCE_KEY))}
    )
    card = build_adapted_card(model.card, data, "tuned", job)
    artifacts = replace(
        model.artifacts, card=card, head=correction.head.to_safetensors(), weights=weights, specialists=()
    )
    if card.detector and (detector := model.predictor.detector):  # The user has said that this sound is known.
        detector = widen_detector(
            detector, np.array([output.outlier_score for output in outputs]), card.detector.threshold
        )
        artifacts = replace(artifacts, detector=detector.to_safetensors())
    return Model(artifacts)


def _predict_examples(model: Model, examples: list[Example], job: Job) -> tuple[list[Example], list[ClipOutput]]:
    """Return those of `examples` that are not silence, and their outputs."""
    outputs = job.map_in_order(model.predictor.predict_features, [example.features for example in examples], "Encoding")
    pairs = [(example, output) for example, output in zip(examples, outputs, strict=True) if output]
    return [example for example, _ in pairs], [output for _, output in pairs]


def _fit_correction(
    head: Head,
    embeddings: FloatArray,
    class_indices: IntArray,
    group_ids: IntArray,
    references: FloatArray,
    penalty: float,
) -> _Correction:
    (class_count, window_count, size), example_count = references.shape, len(embeddings)
    reference_rows = references.reshape(-1, size)
    mean, variance = reference_rows.mean(0), reference_rows.var(0)
    # The floor limits the weight of a unit that the few references happen not to activate.
    scale = np.sqrt(size * (variance + 0.1 * variance.mean() + 1e-12))
    rows = np.concatenate([embeddings, reference_rows])
    inputs, all_logits = (rows - mean) / scale, head.compute_logits(rows)
    residuals = np.zeros_like(all_logits)
    residuals[:example_count] = head.compute_logits(references.mean(1))[class_indices] - all_logits[:example_count]

    # Every sampled class has the same weight, so that the correction does not learn the sample's class frequencies.
    example_counts = np.bincount(class_indices, minlength=class_count)
    class_weight = example_count / np.count_nonzero(example_counts)
    reference_weights = np.where(example_counts, _SAMPLED_CLASS_REFERENCE_WEIGHT, 1).repeat(window_count) / window_count
    weights = class_weight * np.concatenate([1 / example_counts[class_indices], reference_weights])
    inverse = np.linalg.inv(inputs @ inputs.T + _BIAS_VARIANCE + np.diag(penalty / weights))
    coefficients = inverse @ residuals

    # A kernel ridge regression's error on a held-out block of rows follows from the inverse, without another fit.
    errors = coefficients / inverse.diagonal()[:, None]
    for indices in (np.flatnonzero(group_ids == group_id) for group_id in np.unique(group_ids)):
        errors[indices] = np.linalg.solve(inverse[np.ix_(indices, indices)], coefficients[indices])
    held_out_logits, reference_logits = np.split(all_logits + residuals - errors, [example_count])
    gains = (residuals.var(1) - errors.var(1))[:example_count]
    changes = head.problem.activate_array(all_logits[example_count:]) - head.problem.activate_array(reference_logits)
    class_losses = np.einsum("cwc->c", changes.reshape(class_count, window_count, -1)) / window_count
    absent_class_loss = float(class_losses[example_counts == 0].sum()) / class_count

    original_weight, coefficients = head.tensors["weight"], coefficients * head.config.temperature
    weight = (original_weight + inputs.T @ coefficients / scale[:, None]).astype(np.float32)
    weight = convert_to_float16(weight) if original_weight.dtype == np.float16 else weight
    bias = head.tensors["bias"] + _BIAS_VARIANCE * coefficients.sum(0) - mean @ (weight - original_weight.astype(float))
    return _Correction(
        replace(head, weight=weight, bias=bias.astype(np.float32)), held_out_logits, gains, absent_class_loss
    )
