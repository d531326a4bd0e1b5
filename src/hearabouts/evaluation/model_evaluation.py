"""Evaluate a model on the test split of a data set."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from copy import replace
from pathlib import Path

import numpy as np

from hearabouts.data.dataset import Clip, Dataset
from hearabouts.data.features import load_features
from hearabouts.data.fingerprints import find_fingerprinted_clips
from hearabouts.data.layouts import DatasetSource
from hearabouts.errors import DataError
from hearabouts.evaluation.labeled_predictions import (
    Detections,
    LabeledPredictions,
    load_test_dataset,
    select_labeled_test_clips,
)
from hearabouts.evaluation.metrics import Evaluation, compute_metrics
from hearabouts.evaluation.pieces import count_pieces, cut_clip, validate_clip_seconds
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.frontend.cache import Features
from hearabouts.inference.card import Card
from hearabouts.inference.model import Model, load
from hearabouts.inference.model_file import find_export_file
from hearabouts.inference.prediction import SILENCE
from hearabouts.inference.predictor import ClipOutput
from hearabouts.text import format_count
from hearabouts.types import PathLike, Seconds

_MIN_TRAINING_SET_FRACTION = 0.95  # Above this, the other clips are more likely unmatched training clips than held out.


def evaluate(
    model: Model | PathLike,
    data: DatasetSource,
    *,
    fold: int | str | None = None,
    clip_seconds: Seconds | None = None,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Evaluation:
    """Measure a model's accuracy on the labelled test clips of a data set: overall, by device and by class.

    Accuracy is that of the most probable class, also for sound that `predict` calls unknown; see `Evaluation.open_set`.
    For a multi-label model, it is the fraction of clips whose labels are all right; `classes` then has each class's
    precision, recall and average precision.
    A clip goes to the specialist for its device, if the model has one.

    Clips that the model was trained on are left out, with a note. If they are 95 % or more of the clips, all are
    scored, `is_on_training_clips` is set, and a note says that the metrics are too high.

    Parameters
    ----------
    model
        A model, the path of a model file or of an export, or "starter".
    data
        A data set in any form that `load_dataset` accepts.
    fold
        The fold whose test split is scored. By default the data set's own test split, or else all clips.
    clip_seconds
        Cut the clips into consecutive pieces of this length, and score each piece by itself.
    executor
        Runs the parallel work. By default the call creates threads or processes of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Evaluation
        The metrics. Unreadable clips are in none of them, and are listed in `failures`.

    Raises
    ------
    ModelError
        If `model` cannot be loaded.
    DataError
        If `data` is invalid, has no fold `fold`, or has no readable labelled test clip.
    """
    model_paths = [] if isinstance(model, Model) else [find_export_file(model) or Path(model)]
    validate_clip_seconds(clip_seconds)
    with Job(executor, progress, cancellation) as job:
        return evaluate_model(load(model), load_test_dataset(data), fold, job, model_paths, clip_seconds)


def evaluate_model(
    model: Model,
    dataset: Dataset,
    fold: int | str | None,
    job: Job,
    model_paths: Sequence[Path] = (),
    clip_seconds: Seconds | None = None,
) -> Evaluation:
    """Run `evaluate` within `job`. A report of the result must not replace `model_paths`."""
    test_clips, notes = select_labeled_test_clips(dataset, fold)
    features_by_clip, problems = load_features(test_clips, model.card.frontend, job)
    if not features_by_clip:
        raise DataError(f"no test clip can be read; the first error: {problems[0]}")

    is_on_training_clips = False
    if training_clips := find_training_clips(model.card, features_by_clip, job):
        clip_count = len(features_by_clip)
        note = f"The model was trained on {len(training_clips):,} of these {format_count(clip_count, 'clip')}"
        nonsilent_count = sum(features.has_sound() for features in features_by_clip.values())
        is_on_training_clips = len(training_clips) >= _MIN_TRAINING_SET_FRACTION * nonsilent_count
        if is_on_training_clips:
            notes.append(f"{note}, so the figures are too high; evaluate on held-out clips.")
        else:
            features_by_clip = {
                clip: features for clip, features in features_by_clip.items() if clip not in training_clips
            }
            notes.append(f"{note}, which are left out; the figures are for the other {len(features_by_clip):,}.")
    elif not model.card.training_fingerprints and not model.card.training_checksums:
        notes.append("The model has no record of its training clips, so none of them is left out.")

    uncut_features = {}
    if clip_seconds:
        pieces_by_clip = {clip: cut_clip(clip, features, clip_seconds) for clip, features in features_by_clip.items()}
        uncut_features = {piece: features_by_clip[clip] for clip, pieces in pieces_by_clip.items() for piece in pieces}
        notes.append(_describe_pieces(features_by_clip.values(), clip_seconds))
        features_by_clip = {piece: features for pieces in pieces_by_clip.values() for piece, features in pieces.items()}

    specialists = {device: model.select_specialist(device) for device in {clip.device for clip in features_by_clip}}
    models = [specialists[clip.device] for clip in features_by_clip]
    outputs = list(
        job.map_in_order(predict_sound, list(zip(models, features_by_clip.values(), strict=True)), "Evaluating")
    )
    card = model.card
    uniform_probabilities = np.full(len(model.classes), 0 if card.is_multi_label else 1 / len(model.classes), float)
    zero_embedding = next((output.embedding * 0 for output in outputs if output), np.zeros(1))
    embeddings = np.array([output.embedding if output else zero_embedding for output in outputs], np.float32)
    predictions = LabeledPredictions(
        system_title=model.card.recipe,
        dataset_title=dataset.format_title(fold) + (" (training clips)" if is_on_training_clips else ""),
        classes=model.classes,
        clips=list(features_by_clip),
        predicted_labels=[model.predictor.select_label(output) if output else SILENCE for output in outputs],
        probabilities=np.array([output.probabilities if output else uniform_probabilities for output in outputs]),
        trained_devices=(*card.devices, *card.specialists, *(card.adapted.original_devices if card.adapted else ())),
        embeddings=embeddings if embeddings.size else None,
        features=list(features_by_clip.values()),
        uncut_features=list(uncut_features.values()),
        detections=_collect_detections(models, outputs) if card.detector else None,
        models=models,
        learning_curve=card.learning_curve,
        is_multi_label=card.is_multi_label,
    )
    failures = [problem.message for problem in problems]
    evaluation = compute_metrics(predictions, notes, failures, [*model_paths, dataset.source])
    return replace(evaluation, is_on_training_clips=is_on_training_clips)


def _describe_pieces(clip_features: Collection[Features], clip_seconds: Seconds) -> str:
    note = f"Each scored clip is a piece of {clip_seconds:g} s, cut from {format_count(len(clip_features), 'clip')}."
    short_count = sum(not count_pieces(features, clip_seconds) for features in clip_features)
    return note + (f" Shorter than that, and scored whole: {format_count(short_count, 'clip')}." if short_count else "")


def predict_sound(item: tuple[Model, Features], job: Job) -> ClipOutput | None:
    """Return the model's output for the features, or None where `predict` gives no label."""
    model, features = item
    output = model.predictor.predict_features(features, job)
    is_fault = output and features.is_only_fault(output.frame_count / features.frontend.frame_rate)
    return None if is_fault else output


def _collect_detections(models: Sequence[Model], outputs: Sequence[ClipOutput | None]) -> Detections:
    return Detections(
        np.array([output and output.in_distribution_score for output in outputs], float),
        np.array(
            [bool(output and model.predictor.is_unknown(output)) for model, output in zip(models, outputs, strict=True)]
        ),
    )


def find_training_clips(card: Card, features_by_clip: Mapping[Clip, Features], job: Job) -> set[Clip]:
    """Return the clips that share audio with those that the model with `card` was trained on."""
    checksums = set(card.training_checksums)
    identical_clips = {clip for clip, features in features_by_clip.items() if features.content_digest in checksums}
    return identical_clips | find_fingerprinted_clips(features_by_clip, card.training_fingerprints, job)
