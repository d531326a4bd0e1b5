"""Build the sections of the report that need probabilities, embeddings or audio.

Each public function returns the content of its section, or a string with the reason for omitting it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hearabouts.audio.excerpts import encode_excerpt, read_excerpt
from hearabouts.data.dataset import Clip
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.metrics import compute_calibration_bins, compute_coverage_curve, group_indices_by_name
from hearabouts.execution.job import Job
from hearabouts.frontend.filters import compute_band_centers
from hearabouts.inference.prediction import SILENCE
from hearabouts.reports import charts
from hearabouts.reports.charts import Chart
from hearabouts.reports.evidence import compute_evidence_map
from hearabouts.reports.spectrograms import compute_density_db, draw_spectrogram
from hearabouts.text import encode_data_uri
from hearabouts.types import FloatArray, Seconds

_CONFIDENCE_THRESHOLDS = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_MIN_CLIP_COUNT = 20
_MAX_POINT_COUNT = 1200
_MAX_LEGEND_ENTRY_COUNT = 56
_MAX_SPECTRUM_COUNT, _MAX_CLIPS_PER_SPECTRUM = 14, 300
_MAX_MISCLASSIFICATION_COUNT = 12
_MAX_EXPLAINED_MAC_RATE = 1e9  # per second of audio, summed over the explained clips
_EXCERPT_SECONDS: Seconds = 10.0


@dataclass(frozen=True)
class EmbeddingMaps:
    by_scene: Chart
    by_device: Chart | None
    clip_count: int


@dataclass(frozen=True)
class Coverage:
    chart: Chart
    rows: Sequence[tuple[float, float, float]]
    """Each has a minimum confidence, the fraction of clips that reach it, and their accuracy."""


@dataclass(frozen=True)
class Calibration:
    chart: Chart
    expected_error: float
    mean_confidence: float


@dataclass(frozen=True)
class Misclassification:
    clip: Clip
    true_label: str
    predicted_label: str
    confidence: float
    spectrogram_uri: str | None
    audio_uri: str | None
    evidence_uri: str | None = None
    evidence_peak: str = ""
    """The bands and times that most support `predicted_label`."""


def project_embeddings(predictions: LabeledPredictions) -> tuple[list[int], FloatArray] | str:
    """Return the indices of a sample of the clips, and the t-SNE coordinates of their embeddings."""
    if predictions.embeddings is None:
        return "an export or a table of predictions has no embeddings"
    nonsilent_indices = [index for index, label in enumerate(predictions.predicted_labels) if label != SILENCE]
    indices = _sample_indices(nonsilent_indices, _MAX_POINT_COUNT)
    embeddings = predictions.embeddings[indices]
    if len(np.unique(embeddings, axis=0)) < _MIN_CLIP_COUNT:
        return f"a map needs at least {_MIN_CLIP_COUNT} different clips"
    from sklearn.manifold import TSNE

    return indices, TSNE(perplexity=min(30, len(indices) / 4), max_iter=500, random_state=0).fit_transform(embeddings)


def plot_embedding_maps(predictions: LabeledPredictions) -> EmbeddingMaps | str:
    if isinstance(projection := project_embeddings(predictions), str):
        return projection
    indices, points = projection
    scenes = _group_most_frequent_names([predictions.true_labels[index] for index in indices], _MAX_LEGEND_ENTRY_COUNT)
    devices = _group_most_frequent_names(
        [predictions.clips[index].device for index in indices], _MAX_LEGEND_ENTRY_COUNT
    )
    device_chart = charts.plot_points(points, devices) if len(devices) > 1 else None
    return EmbeddingMaps(charts.plot_points(points, scenes), device_chart, len(indices))


def measure_calibration(predictions: LabeledPredictions) -> Calibration | str:
    if predictions.confidence is None:
        return "the predictions have no probabilities"
    if len(predictions.clips) < _MIN_CLIP_COUNT:
        return f"it needs at least {_MIN_CLIP_COUNT} clips"
    confidence, accuracy, clip_fractions = compute_calibration_bins(predictions.confidence, predictions.is_correct)
    return Calibration(
        chart=charts.plot_reliability(confidence, accuracy, clip_fractions),
        expected_error=float(clip_fractions @ np.abs(confidence - accuracy)),
        mean_confidence=float(predictions.confidence.mean()),
    )


def measure_coverage(predictions: LabeledPredictions) -> Coverage | None:
    """Return the accuracy against the fraction of clips answered, or None where `measure_calibration` gives a cause."""
    confidence, is_correct = predictions.confidence, predictions.is_correct
    if confidence is None or len(confidence) < _MIN_CLIP_COUNT:
        return None
    rows = [
        (threshold, float(is_answered.mean()), float(is_correct[is_answered].mean()))
        for threshold in _CONFIDENCE_THRESHOLDS
        if (is_answered := confidence >= threshold).any()
    ]
    clip_fractions, accuracy = compute_coverage_curve(confidence.round(3), is_correct)
    return Coverage(charts.plot_coverage(clip_fractions, accuracy), rows)


def plot_device_spectra(predictions: LabeledPredictions) -> Chart | str:
    if not (features := predictions.features):
        return "scoring predictions reads no audio"
    frontend, decibels_by_device = features[0].frontend, {}
    devices = _group_most_frequent_names([clip.device for clip in predictions.clips], _MAX_SPECTRUM_COUNT)
    for device, indices in devices.items():
        sampled_indices = _sample_indices(indices, _MAX_CLIPS_PER_SPECTRUM)
        means = np.array([features[index].read(0, frontend.count_frames(60)).mean(axis=0) for index in sampled_indices])
        if means.any():
            decibels_by_device[device] = compute_density_db(means[means.any(axis=1)], frontend).mean(axis=0)
    if not decibels_by_device:
        return "all clips are silent"
    max_db = np.max(list(decibels_by_device.values()))
    return charts.plot_spectra(
        compute_band_centers(frontend), {device: decibels - max_db for device, decibels in decibels_by_device.items()}
    )


def select_misclassifications(
    predictions: LabeledPredictions, include_audio: bool, job: Job
) -> list[Misclassification] | str:
    """Return the misclassified clips with the highest confidence."""
    if predictions.confidence is None:
        return "the predictions have no probabilities"
    misclassifications: dict[object, Misclassification] = {}
    for index in np.argsort(-predictions.confidence, kind="stable"):
        clip, predicted_label = predictions.clips[index], predictions.predicted_labels[index]
        # One for each group and pair of labels, or parallel recordings of one clip would fill the list.
        key = (clip.group or clip.file, clip.label, predicted_label)
        if predictions.is_correct[index] or predicted_label == SILENCE or key in misclassifications:
            continue
        spectrogram_uri = audio_uri = evidence_uri = None
        evidence_peak = ""
        if predictions.features:
            features = predictions.features[index].slice_time(0, _EXCERPT_SECONDS)
            energies = features.read()
            spectrogram_uri = encode_data_uri("image/jpeg", draw_spectrogram(energies, features.frontend))
            audio_uri = _encode_excerpt(clip) if include_audio else None
            # A large encoder explains only the first few, since it runs 66 times for each window.
            if (
                predictions.models
                and predicted_label in predictions.classes
                and len(misclassifications) * predictions.models[index].card.macs_per_second < _MAX_EXPLAINED_MAC_RATE
            ):
                predictor = predictions.models[index].predictor
                evidence = compute_evidence_map(predictor, [energies], features.seconds, [(0, predicted_label)], job)
                evidence_uri = charts.render_evidence(evidence.values, evidence.limit)
                evidence_peak = evidence.describe_peak() if evidence.values.max() > 0 else ""
        true_label, confidence = predictions.true_labels[index], float(predictions.confidence[index])
        misclassifications[key] = Misclassification(
            clip, true_label, predicted_label, confidence, spectrogram_uri, audio_uri, evidence_uri, evidence_peak
        )
        if len(misclassifications) == _MAX_MISCLASSIFICATION_COUNT:
            break
    return list(misclassifications.values()) or "there are none"


def _sample_indices(indices: list[int], max_count: int) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(indices)[:max_count].tolist())


def _group_most_frequent_names(names: list[str], max_count: int) -> dict[str, list[int]]:
    """Return the result of `group_indices_by_name` for the `max_count` most frequent of `names`."""
    indices_by_name = group_indices_by_name(names)
    frequent_names = set(sorted(indices_by_name, key=lambda name: -len(indices_by_name[name]))[:max_count])
    return {name: indices for name, indices in indices_by_name.items() if name in frequent_names}


def _encode_excerpt(clip: Clip) -> str:
    """Return the first `_EXCERPT_SECONDS` of `clip` as the data URI of an MP3 file."""
    excerpt = read_excerpt(clip.file, clip.start, min(clip.end, clip.start + _EXCERPT_SECONDS))
    return encode_data_uri("audio/mpeg", encode_excerpt(excerpt, "MP3"))
