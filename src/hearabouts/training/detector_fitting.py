"""Fitting a model's detector of unknown sound, and calibrating it on held-out groups. It needs no torch.

The detector reads an encoder output that training did not change, so a group that its fit leaves out is really new.
"""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from hearabouts.data.splits import compute_group_ids
from hearabouts.deployment.quantization import convert_to_float16
from hearabouts.execution.job import Job
from hearabouts.frontend.windows import repeat_pad_frames
from hearabouts.inference.detector import DURATION_RATIO, Detector, DetectorConfig
from hearabouts.inference.model import Model
from hearabouts.inference.runtime import EMBEDDING, STATISTICS
from hearabouts.simulation.device_simulator import DeviceSimulator, limit_bandwidth
from hearabouts.simulation.outliers import OutlierGenerator
from hearabouts.simulation.settings import Simulation
from hearabouts.text import make_name_key
from hearabouts.training.crops import sample_crops
from hearabouts.training.examples import EpochSampler, Example
from hearabouts.training.folds import assign_folds
from hearabouts.training.head_fitting import LOGIT_SCALE, fit_linear_head
from hearabouts.training.recipes.settings import Augmentation
from hearabouts.training.training_data import TrainingData
from hearabouts.types import FloatArray, IntArray

_THRESHOLD = 0.1
_OUTLIER_CLASS_KEYS = ("other", "others", "unknown")
_SIMULATION = Simulation(probability=0.6)
_BATCH_SIZE = 8  # windows
_DURATION_INDICES = np.array([0, 0, 0, 0, 0, 0, 1, 2])  # of the windows in a batch, as rows of `Detector.quantiles`
_MIN_BATCH_COUNT, _MIN_FRAME_COUNT = 24, 4
_CENTER_COUNT, _QUANTILE_COUNT, _FOLD_COUNT = 4, 100, 6
_VARIANCE_FLOOR = 0.01  # relative to the mean variance of the inputs


@dataclass(frozen=True)
class _InputSettings:
    batch_count: int
    """Of known windows. There are half as many outliers."""
    penalty: float
    uses_class_evidence: bool
    """It needs a column of weights for each class, for which DCASE's limit leaves no room."""


# A public encoder is slower, and its wide embedding needs a stronger penalty.
_SETTINGS_BY_INPUT = {STATISTICS: _InputSettings(256, 0.3, False), EMBEDDING: _InputSettings(112, 3.0, True)}


def add_detector(model: Model, examples: Sequence[Example], data: TrainingData, job: Job) -> Model:
    """Return `model` with a detector for the labeled `examples`, or unchanged if they come from a single group."""
    outlier_classes = tuple(label for label in model.classes if make_name_key(label) in _OUTLIER_CLASS_KEYS)
    known_examples = [example for example in examples if example.clip.label not in (None, *outlier_classes)]
    group_ids = np.array(compute_group_ids([example.clip for example in known_examples], data.links))
    if len(set(group_ids)) < 2:
        return model
    has_statistics = STATISTICS in model.predictor.encoder.output_sizes
    config = DetectorConfig("statistics" if has_statistics else "embedding", _THRESHOLD, outlier_classes)
    settings = _SETTINGS_BY_INPUT[config.input]
    # Like the training, a short schedule sees fewer windows.
    batch_count = min(max(model.card.epochs * len(known_examples) // 80, _MIN_BATCH_COUNT), settings.batch_count)

    # A group counts by the square root of its size, since the threshold must hold for new groups.
    sampler = EpochSampler(known_examples, True, [data.seed, 3], np.bincount(group_ids)[group_ids] ** -0.5)
    indices = sampler.get_indices(0, batch_count * _BATCH_SIZE)
    sampled_examples, encoder = [known_examples[index] for index in indices], _WindowEncoder(model, config, data.seed)
    known_inputs = encoder.encode_examples(sampled_examples, False, job)
    outlier_inputs = encoder.encode_examples(sampled_examples[: batch_count // 2 * _BATCH_SIZE], True, job)
    if other_examples := [example for example in examples if example.clip.label in outlier_classes]:
        other_indices = EpochSampler(other_examples, True, [data.seed, 4]).get_indices(0, len(outlier_inputs))
        other_inputs = encoder.encode_examples([other_examples[index] for index in other_indices], False, job)
        outlier_inputs = np.concatenate([outlier_inputs, other_inputs])

    # Several classes may apply at once in a multi-label model, so sound between them is not unknown.
    labels = [model.classes[0] if model.card.is_multi_label else example.clip.label for example in known_examples]
    class_indices = np.array([model.classes.index(label) for label in labels])
    # A class with a single group has no other evidence of how much a new location differs, so it is held out too.
    folds = assign_folds(group_ids, class_indices, _FOLD_COUNT, holds_out_sole_groups=True)[indices]
    window_classes, held_out_scores = class_indices[indices], np.zeros(len(indices))
    for fold in job.iter_until_cancelled(np.unique(folds)):
        # The first outliers were made from the first known windows, in order.
        is_outlier_used = np.resize(folds[: batch_count // 2 * _BATCH_SIZE], len(outlier_inputs)) != fold
        detector = _fit_detector(
            known_inputs[folds != fold], window_classes[folds != fold], outlier_inputs[is_outlier_used], settings
        )
        held_out_scores[folds == fold] = detector.compute_outlier_scores(known_inputs[folds == fold])
    quantiles = _compute_quantiles(held_out_scores, np.tile(_DURATION_INDICES, batch_count))
    detector = replace(_fit_detector(known_inputs, window_classes, outlier_inputs, settings), quantiles=quantiles)
    byte_count = model.card.parameter_bytes + sum(tensor.nbytes for tensor in detector.tensors.values())
    card = replace(model.card, detector=config, parameter_bytes=byte_count)
    return Model(replace(model.artifacts, card=card, detector=detector.to_safetensors()))


def widen_detector(detector: Detector, outlier_scores: FloatArray, threshold: float) -> Detector:
    """Return `detector` with its quantiles raised, if they would reject over `threshold` of these known scores."""
    shift = np.quantile(outlier_scores, 1 - threshold) - np.quantile(detector.quantiles[0], 1 - threshold)
    return replace(detector, quantiles=(detector.quantiles + max(shift, 0)).astype(detector.quantiles.dtype))


@dataclass(frozen=True)
class _WindowEncoder:
    model: Model
    config: DetectorConfig
    seed: int

    def encode_examples(self, examples: Sequence[Example], makes_outliers: bool, job: Job) -> FloatArray:
        """Return the detector's input for a random window of each of `examples`, through a simulated device."""
        frontend, windowing = self.model.card.frontend, self.model.card.windowing
        simulator = DeviceSimulator(_SIMULATION, frontend)
        frame_counts = np.maximum(windowing.frames / DURATION_RATIO**_DURATION_INDICES, _MIN_FRAME_COUNT).astype(int)

        def encode_batch(start: int, _: Job) -> FloatArray:
            rng = np.random.default_rng([self.seed, start, makes_outliers, 5])
            crops = sample_crops(examples[start : start + _BATCH_SIZE], windowing, Augmentation(), rng)
            if makes_outliers:
                crops = np.array(list(map(OutlierGenerator(frontend, rng).generate_outlier, crops)))
            # Prediction repeats a short recording to fill a window, which must not make it unknown.
            windows = [
                repeat_pad_frames(crop[:frame_count], windowing.frames)
                for crop, frame_count in zip(
                    limit_bandwidth(simulator(crops, rng), frontend, rng), frame_counts, strict=True
                )
            ]
            return self.model.predictor.encoder.encode_windows(np.array(windows))[self.config.input]

        starts = range(0, len(examples), _BATCH_SIZE)
        return np.concatenate(list(job.map_in_order(encode_batch, starts, "Fitting the detector")))


def _fit_detector(
    known_inputs: FloatArray, class_indices: IntArray, outlier_inputs: FloatArray, settings: _InputSettings
) -> Detector:
    """Add up terms that each have unit deviation on `known_inputs`.

    A linear discriminant finds the kinds of sound that were simulated, and the distance from the known windows any
    other kind. Optionally, the lack of evidence for any one class finds sound that lies between the classes.
    """
    variance = known_inputs.var(0)
    scale = convert_to_float16((variance + _VARIANCE_FLOOR * variance.mean() + 1e-8) ** -0.5)
    scaled_inputs = np.concatenate([known_inputs, outlier_inputs]) * scale
    scaled_known, labels = scaled_inputs[: len(known_inputs)], np.append(class_indices, [-1] * len(outlier_inputs))
    targets = (labels[:, None] == np.unique(labels)).astype(float)  # The first column marks the outliers.
    tensors = fit_linear_head(scaled_inputs, targets, settings.penalty).tensors
    weight, bias = tensors["weight"], tensors["bias"] + LOGIT_SCALE * targets.mean(0)
    logits = scaled_known @ weight + bias
    weight, class_weights = weight[:, :1] / (logits[:, 0].std() + 1e-6), weight[:, 1:]
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    centers = convert_to_float16(_find_centers(scaled_known))
    log_distances = Detector(scale, centers, 0 * weight, zero, one, zero[None]).compute_outlier_scores(known_inputs)
    # Between only two classes lies known sound, so there the term would do harm.
    if class_weight := settings.uses_class_evidence * max(1 - 2 / class_weights.shape[1], 0):
        factor = class_weight / (logits[:, 1:].max(1).std() + 1e-6)
        weight, bias = weight - factor * class_weights, -factor * bias[1:]
    else:
        bias = zero
    distance_weight = one / np.float32(log_distances.std() + 1e-3)
    detector = Detector(scale, centers, convert_to_float16(weight), bias, distance_weight, zero[None])
    return replace(detector, bias=(bias - detector.compute_outlier_scores(known_inputs).mean()).astype(np.float32))


def _find_centers(points: FloatArray) -> FloatArray:
    from scipy.cluster.vq import kmeans

    centers: FloatArray = kmeans(points, min(_CENTER_COUNT, len(points)), iter=1, thresh=0.01, rng=0)[0]
    return centers


def _compute_quantiles(scores: FloatArray, duration_indices: IntArray) -> FloatArray:
    levels = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    rows = [np.quantile(scores[duration_indices == index], levels) for index in np.unique(duration_indices)]
    return convert_to_float16(np.array(rows))
