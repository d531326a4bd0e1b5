"""Training a model on a frozen public encoder: a ridge regression on augmented windows. It needs no torch."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from scipy.sparse import eye_array

from hearabouts.data.dataset import Clip
from hearabouts.data.splits import compute_group_ids
from hearabouts.encoders.base import EncoderGraph
from hearabouts.evaluation.metrics import compute_log_loss
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.inference.card import Calibration, Windowing
from hearabouts.inference.head import Head, HeadConfig
from hearabouts.inference.model import Model
from hearabouts.inference.model_file import ModelArtifacts
from hearabouts.inference.problem_types import ProblemType
from hearabouts.inference.runtime import EMBEDDING, OnnxEncoder
from hearabouts.training.adaptation.references import compute_references
from hearabouts.training.callbacks import Callback, EpochMetrics
from hearabouts.training.cards import TrainedNetwork, build_card, compute_validation
from hearabouts.training.detector_fitting import add_detector
from hearabouts.training.embedding import WindowEmbedder
from hearabouts.training.examples import EpochSampler, Example, count_epochs, split_into_examples
from hearabouts.training.folds import NO_FOLD, assign_folds
from hearabouts.training.head_fitting import (
    WindowLogits,
    encode_one_hot,
    fit_temperature,
    iter_linear_heads,
)
from hearabouts.training.methods.probe import Probe
from hearabouts.training.model_cache import TrainingResult, compute_training_digest
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData, select_windowing
from hearabouts.types import FloatArray, IntArray

_log = logging.getLogger(__name__)
_MAX_STORED_VALUE_COUNT = 100_000_000  # of two bytes each, and four more during a regression
_MAX_CALIBRATION_WINDOW_COUNT = 3000
_MAX_GROUP_DISCOUNT = 4  # examples
_PENALTY_FACTORS = (1, 0.5, 0.25)
_NETWORK_AUGMENTATIONS = ("mixstyle", "mixup_alpha", "mask_bands", "mask_frames")


def train_probe(
    data: TrainingData, recipe: Recipe, save_result: Callable[[TrainingResult], None], job: Job, callback: Callback
) -> TrainingResult:
    """Fit a head on the encoder of `recipe.network`. The checkpoints are deleted after `save_result` has returned."""
    start_time = time.perf_counter()
    if ignored_keys := [key for key in _NETWORK_AUGMENTATIONS if getattr(recipe.augmentation, key)]:
        _log.warning("a frozen encoder does not use the augmentation %s; set it to 0", ", ".join(ignored_keys))
    windowing = select_windowing(data, recipe)  # A student's data also has unlabeled clips, and it needs equal windows.
    data = replace(data, train=[clip for clip in data.train if clip.label])
    encoder_graph = recipe.network.load_public_encoder().build_graph(windowing.frames, job)
    probe = fit_probe(data, recipe, encoder_graph, windowing, job, compute_training_digest(data, recipe))
    callback(probe.metrics)
    save_result(result := TrainingResult(probe.model, time.perf_counter() - start_time))
    probe.discard_checkpoints()
    return result


@dataclass(frozen=True)
class ProbeResult:
    model: Model
    metrics: EpochMetrics
    held_out_probabilities: dict[Clip, FloatArray]
    """The mean over each clip's augmented windows, from a head that was fitted without its group."""
    discard_checkpoints: Callable[[], None]


def fit_probe(
    data: TrainingData,
    recipe: Recipe,
    encoder_graph: EncoderGraph,
    windowing: Windowing,
    job: Job,
    checkpoint_digest: str = "",
) -> ProbeResult:
    """Fit a head and a detector on `encoder_graph`. With `checkpoint_digest`, an interrupted fit can resume."""
    probe = recipe.method if isinstance(recipe.method, Probe) else Probe()
    examples = split_into_examples(data.train, data, recipe.windows.seconds)
    encoder, epoch_count = OnnxEncoder(encoder_graph.graph), count_epochs(recipe.schedule, len(examples))

    window_count = max(epoch_count // probe.encode_every, 1) * len(examples)
    window_count = min(window_count, _MAX_STORED_VALUE_COUNT // encoder.output_sizes[EMBEDDING])
    group_ids = np.array(compute_group_ids([example.clip for example in examples], data.links))
    # The head must generalize over locations, so a short recording counts as much as a longer one, within a limit.
    example_weights = 1 / np.minimum(np.bincount(group_ids), _MAX_GROUP_DISCOUNT)[group_ids]
    sampler = EpochSampler(examples, recipe.schedule.balance_classes, [data.seed], example_weights)
    indices = sampler.get_indices(0, window_count)
    embedder = WindowEmbedder(encoder, windowing, recipe.augmentation, data.seed, checkpoint_digest)
    embeddings = embedder.embed_examples([examples[index] for index in indices], job)
    targets = encode_one_hot([example.clip.label for example in examples], data.classes)
    ensemble = _LayerEnsemble(encoder_graph, probe.ridge, data.problem)
    factor, calibration, held_out_probabilities = _cross_fit_heads(
        ensemble, embeddings, indices, examples, targets, group_ids, job
    )
    (head,) = ensemble.fit_heads(embeddings, targets[indices], [factor], job)
    calibration = calibration if recipe.schedule.calibrate else None
    references = compute_references(examples, data, replace(embedder, checkpoint_digest=""), job)

    weight_count = sum(tensor.size for tensor in head.tensors.values())
    network = TrainedNetwork(
        encoder_graph.graph,
        head,
        windowing,
        encoder_graph.parameter_count + weight_count,
        encoder_graph.mac_count + head.tensors["weight"].size,
        epoch_count,
        None,
        calibration,
    )
    card = replace(
        build_card(network, data, recipe, job), encoder_credit=encoder_graph.license_text.partition("\n")[0] or None
    )
    artifacts = ModelArtifacts(
        card,
        network.encoder,
        head.to_safetensors(),
        safetensors.numpy.save(references),
        encoder_graph.license_text.encode(),
    )
    temperature = calibration.temperature if calibration else 1.0
    rows = slice(_MAX_CALIBRATION_WINDOW_COUNT)
    training_probabilities = head.problem.activate_array(head.compute_logits(embeddings[rows]) / temperature)
    likelihoods = head.problem.compute_likelihoods(training_probabilities, targets[indices[rows]])
    metrics: EpochMetrics = {"epoch": 1, "step": 1, "loss": compute_log_loss(likelihoods)}  # The fit is one step.
    if data.validation:  # before calibration, as for a trained network
        probabilities = _predict_clips(Model(artifacts), [data.features[clip] for clip in data.validation], job)
        validation, validation_metrics = compute_validation(probabilities, data, head.problem, epoch_count)
        card, metrics = replace(card, validation=validation), metrics | validation_metrics
    if calibration:
        card = replace(card, head=replace(head.config, temperature=temperature))
    model = add_detector(Model(replace(artifacts, card=card)), examples, data, job)
    return ProbeResult(model, metrics, held_out_probabilities, lambda: embedder.discard_checkpoints(window_count, job))


@dataclass(frozen=True)
class _LayerEnsemble:
    """The mean of one ridge regression for each of the encoder's layers, which is more accurate than one on all."""

    encoder_graph: EncoderGraph
    max_penalty: float
    problem: ProblemType

    def fit_heads(self, embeddings: FloatArray, targets: FloatArray, factors: Sequence[float], job: Job) -> list[Head]:
        """Return a head for each of `factors` of the penalty. A lower one relies more on the spectrum."""
        layer_count, size = self.encoder_graph.layer_count, embeddings.shape[1]
        layer_columns, spectrum_columns = np.split(np.arange(size), [size - self.encoder_graph.spectrum_size])
        weights = np.zeros((len(factors), size, targets.shape[1]), np.float32)
        biases = np.zeros((len(factors), targets.shape[1]), np.float32)
        for columns in job.iter_until_cancelled(np.split(layer_columns, layer_count)):
            counts, columns = [len(columns), len(spectrum_columns)], np.concatenate([columns, spectrum_columns])
            penalties = [self.max_penalty * np.repeat([factor, (2 * factor) ** 2], counts) for factor in factors]
            for index, head in enumerate(
                iter_linear_heads(embeddings.take(columns, 1), targets, penalties, self.problem)
            ):
                weights[index, columns] += head.tensors["weight"] / layer_count
                biases[index] += head.tensors["bias"] / layer_count
        return [Head(HeadConfig(self.problem.name), weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def _cross_fit_heads(
    ensemble: _LayerEnsemble,
    embeddings: FloatArray,
    indices: IntArray,
    examples: Sequence[Example],
    targets: FloatArray,
    group_ids: IntArray,
    job: Job,
) -> tuple[float, Calibration | None, dict[Clip, FloatArray]]:
    """Return the penalty's factor and the temperature with the least log loss on groups that are held out in turn.

    The last value is `ProbeResult.held_out_probabilities`.
    Row `i` of `embeddings` is a window of `examples[indices[i]]`. `targets` and `group_ids` describe `examples`.
    """
    folds = assign_folds(group_ids, np.where(targets.any(1), targets.argmax(1), -1))[indices]  # `(none)` is a stratum.
    tested_rows = np.flatnonzero(folds != NO_FOLD)[:_MAX_CALIBRATION_WINDOW_COUNT]
    tested_indices, tested_folds = indices[tested_rows], folds[tested_rows]
    if len(set(tested_folds)) < 2:
        return _PENALTY_FACTORS[0], None, {}
    logits = np.zeros((len(_PENALTY_FACTORS), len(tested_rows), targets.shape[1]))
    for fold in np.unique(tested_folds):
        heads = ensemble.fit_heads(embeddings[folds != fold], targets[indices[folds != fold]], _PENALTY_FACTORS, job)
        for penalty_logits, head in zip(logits, heads, strict=True):
            penalty_logits[tested_folds == fold] = head.compute_logits(embeddings[tested_rows[tested_folds == fold]])
    results = []
    for penalty_logits in logits:
        window_logits = WindowLogits(penalty_logits, eye_array(len(tested_rows)), ensemble.problem)
        temperature = fit_temperature(window_logits, targets[tested_indices], len(set(group_ids[tested_indices])))
        results.append((window_logits.compute_log_loss(targets[tested_indices], temperature), temperature))
    best_index = results.index(min(results))
    temperature, rows_by_clip = results[best_index][1], defaultdict(list)
    for index, row in zip(
        tested_indices, ensemble.problem.activate_array(logits[best_index] / temperature), strict=True
    ):
        rows_by_clip[examples[index].clip].append(row)
    probabilities = {clip: np.mean(rows, axis=0) for clip, rows in rows_by_clip.items()}
    return _PENALTY_FACTORS[best_index], Calibration(len(probabilities), temperature), probabilities


def _predict_clips(model: Model, clip_features: Sequence[Features], job: Job) -> FloatArray:
    outputs = job.map_in_order(model.predictor.predict_features, clip_features, "Validating")
    return np.array([output.probabilities if output else np.zeros(len(model.classes)) for output in outputs])
