"""Render the sections of the report as one HTML file."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from itertools import chain

import numpy as np

from hearabouts.data.features import load_features
from hearabouts.data.layouts import iter_protected_paths
from hearabouts.data.splits import compute_group_ids
from hearabouts.evaluation.intervals import estimate_accuracy
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.metrics import Evaluation, build_label_table, describe_open_set
from hearabouts.execution.job import Job
from hearabouts.reports import accuracy, diagnostics
from hearabouts.reports.duration_curve import measure_duration_curve
from hearabouts.reports.learning_curves import plot_learning_curves
from hearabouts.reports.templating import render_template
from hearabouts.storage.outputs import open_output
from hearabouts.text import Table
from hearabouts.types import PathLike


@dataclass(frozen=True)
class Preface:
    """The results of a comparison, which precede the report on one of its recipes."""

    summary: Sequence[str]
    description: str
    bars: Sequence[accuracy.AccuracyBar]
    tables: Sequence[Table]
    embedded_predictions: LabeledPredictions
    """One run only, since the embeddings of different models are in different spaces."""


def write_report(
    evaluation: Evaluation,
    path: PathLike,
    *,
    audio: bool = False,
    preface: Preface | None = None,
    overwrite: bool = False,
) -> None:
    """Write an evaluation as one HTML file that works offline.

    Parameters
    ----------
    evaluation
        The result of `evaluate` or `score`. The latter's report has no embedding maps, spectra or spectrograms.
    path
        The file to write.
    audio
        Whether to embed up to ten seconds of each of the most confidently misclassified clips.
    preface
        The results that `compare` puts before the report.
    overwrite
        Whether to replace a file that hearabouts did not write, or that was edited.

    Raises
    ------
    HearaboutsError
        If `path` is a recording, a model or an input of `evaluation`, or needs `overwrite`.
    """
    inputs = chain(iter_protected_paths(evaluation.input_paths), (clip.file for clip in evaluation.outcomes.clips))
    with Job() as job, open_output(path, encoding="utf-8", inputs=inputs, overwrite=overwrite) as file:
        file.write(_render_page(_restore_features(evaluation, job), audio, preface, job))


def _restore_features(evaluation: Evaluation, job: Job) -> Evaluation:
    """Recompute the features evicted since `evaluation` ended, or drop all features if a clip is now unreadable."""
    predictions = evaluation.outcomes
    if not predictions.features:
        return evaluation
    job.acquire_cache_lease()
    if all(features.mark_used() for features in predictions.features):
        return evaluation
    features_by_clip, problems = load_features(predictions.clips, predictions.features[0].frontend, job)
    features = None if problems else [features_by_clip[clip] for clip in predictions.clips]
    return replace(evaluation, outcomes=replace(predictions, features=features, uncut_features=None))


def _render_page(evaluation: Evaluation, include_audio: bool, preface: Preface | None, job: Job) -> str:
    predictions = evaluation.outcomes
    groups = np.array(compute_group_ids(predictions.clips))
    devices = [clip.device for clip in predictions.clips]
    return render_template(
        "report.html",
        preface=preface,
        evaluation=evaluation,
        predictions=predictions,
        group_count=len(set(groups)),
        summary=accuracy.summarize_accuracy(evaluation, estimate_accuracy(predictions.is_correct, groups)),
        device_bars=accuracy.build_accuracy_bars(predictions, devices, groups, evaluation.unseen_devices),
        class_bars=accuracy.build_accuracy_bars(predictions, predictions.true_labels, groups),
        matrix=accuracy.build_confusion_matrix(predictions),
        label_table=build_label_table(evaluation),
        maps=diagnostics.plot_embedding_maps(preface.embedded_predictions if preface else predictions),
        calibration=diagnostics.measure_calibration(predictions),
        coverage=diagnostics.measure_coverage(predictions),
        durations=measure_duration_curve(predictions, job),
        open_set_sentences=describe_open_set(evaluation),
        curves=plot_learning_curves(predictions.learning_curve) if predictions.models else None,
        spectra=diagnostics.plot_device_spectra(predictions),
        misclassifications=diagnostics.select_misclassifications(predictions, include_audio, job),
    )
