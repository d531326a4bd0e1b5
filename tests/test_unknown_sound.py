import json
from copy import replace

import numpy as np
import onnxruntime
import pytest
import soundfile
from helpers import read_manifest_rows, write_audio, write_manifest_rows
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import hearabouts
from benchmarks.common.faults import generate_fault
from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd
from hearabouts.inference.detector import Detector, compute_p_value
from hearabouts.simulation.outliers import OutlierGenerator
from hearabouts.training.detector_fitting import add_detector, widen_detector
from hearabouts.training.examples import split_into_examples
from hearabouts.training.training_data import prepare_training_data

SAMPLE_RATE = 32_000


def generate_alarm(seconds=1.5, seed=0):
    """Beeps of a square wave in a quiet room, which no training signal resembles in detail."""
    rng, times = np.random.default_rng(seed), np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    beeps = np.sign(np.sin(2 * np.pi * rng.uniform(500, 1500) * times)) * (times * rng.uniform(2, 4) % 1 < 0.5)
    return (0.1 * beeps + rng.normal(0, 0.002, len(times))).astype(np.float32)


@pytest.fixture(scope="module")
def rows(scenes_manifest, tmp_path_factory):
    """The test rows of the synthetic scenes, and six of alarms."""
    directory = tmp_path_factory.mktemp("alarms")
    scene_rows = [row for row in read_manifest_rows(scenes_manifest) if row["split"] == "test"]
    paths = [write_audio(directory / f"{seed}.wav", generate_alarm(seed=seed), SAMPLE_RATE) for seed in range(6)]
    return scene_rows + [scene_rows[0] | {"file": str(path), "label": "alarm", "group": path.stem} for path in paths]


def test_predict_unknown_sound_keeps_probabilities_and_closed_set_gives_class(run_cli, model, model_path, rows):
    path = rows[-1]["file"]
    prediction, closed = model.predict(path, min_confidence=1), model.predict(path, closed_set=True)
    assert (prediction.label, prediction.status, prediction.labels) == ("(unknown)", "out_of_distribution", [])
    assert closed == replace(
        prediction, label=max(closed.probabilities, key=closed.probabilities.get), status="classified"
    )
    assert json.loads(run_cli("predict", model_path, path, "--format", "jsonl").out) == prediction.to_dict()
    for options in (["--closed-set"], ["--format", "dcase"], ["--closed-set", "--timeline"]):
        assert closed.label in run_cli("predict", model_path, path, *options).out.splitlines()[-1]


def test_timeline_gives_unknown_sound_its_own_segment(model, park_audio_path):
    park = np.tile(soundfile.read(park_audio_path)[0], 6)
    samples = np.concatenate([park, generate_alarm(9), park])
    segments = list(model.timeline(samples, SAMPLE_RATE))
    assert [segment.label for segment in segments] == ["park", "(unknown)", "park"]
    assert (segments[1].start, segments[1].end) == pytest.approx((9, 18), abs=1)
    assert "(unknown)" not in [segment.label for segment in model.timeline(samples, SAMPLE_RATE, closed_set=True)]


def test_evaluate_and_score_are_closed_set_and_rates_equal_those_of_predict(run_cli, model, model_path, rows, tmp_path):
    manifest = write_manifest_rows(tmp_path / "m.csv", rows)
    predictions = model.predict_batch([row["file"] for row in rows])
    is_unknown = np.array([prediction.label == "(unknown)" for prediction in predictions])
    scores = np.array([prediction.in_distribution_score for prediction in predictions])
    evaluation = hearabouts.evaluate(model, manifest)
    metrics, is_watch = evaluation.open_set, [row["device"] == "watch" for row in rows]
    assert metrics.known_rejection_rate == is_unknown[:-6].mean() < 0.2
    assert metrics.known_rejection_rates_by_device["watch"] == is_unknown[is_watch].mean()
    assert metrics.unknown_rejection_rate == is_unknown[-6:].mean() == 1
    assert metrics.auroc == pytest.approx(np.mean(np.sign(scores[:-6, None] - scores[-6:]) + 1) / 2)
    assert "100.0% of the clips of none of them" in run_cli("evaluate", model_path, manifest).out
    run_cli("predict", model_path, manifest, "--out", tmp_path / "p.csv")
    assert hearabouts.score(tmp_path / "p.csv", manifest).accuracy == evaluation.accuracy


def test_export_detects_unknown_sound_as_predict_does(model, rows, tmp_path):
    hearabouts.export(model, tmp_path / "open.onnx")
    hearabouts.export(model, tmp_path / "closed.onnx", closed_set=True)
    session, closed_session = (onnxruntime.InferenceSession(tmp_path / f"{name}.onnx") for name in ("open", "closed"))
    for index, row in enumerate(rows[::5]):
        samples = soundfile.read(row["file"], dtype="float32")[0][: 9000 + 4000 * index]
        expected = model.predict(samples, SAMPLE_RATE)
        probabilities, score, is_unknown = session.run(None, {"samples": samples})
        assert (score, is_unknown) == (
            pytest.approx(expected.in_distribution_score, abs=1e-6),
            expected.label == "(unknown)",
        )
        np.testing.assert_array_equal(closed_session.run(None, {"samples": samples}), [probabilities])
    for kind in ("dither", "shaped_dither", "input_noise"):
        samples = generate_fault(kind, 2, SAMPLE_RATE, np.random.default_rng(0))
        assert session.run(["in_distribution_score", "is_unknown"], {"samples": samples}) == [0, True]


def test_class_of_other_sound_is_used_as_outliers_and_keeps_its_label(model, scenes_manifest, rows, tmp_path):
    def fit_with_rain_as(label):
        renamed_rows = [
            row | {"label": row["label"].replace("rain", label)} for row in read_manifest_rows(scenes_manifest)
        ]
        dataset = hearabouts.load_dataset(write_manifest_rows(tmp_path / "m.csv", renamed_rows))
        data = prepare_training_data(dataset, None, hearabouts.load_recipe("default"), 0, Job())
        card = replace(model.card, classes=tuple(name.replace("rain", label) for name in model.classes), epochs=1)
        return add_detector(
            hearabouts.Model(replace(model.artifacts, card=card)), split_into_examples(data.train, data, 5), data, Job()
        )

    predictions = fit_with_rain_as("Other").predict_batch([row["file"] for row in rows if row["label"] == "rain"])
    assert np.median([prediction.in_distribution_score for prediction in predictions]) < 0.1
    assert {prediction.label for prediction in predictions} == {"Other"}


def test_default_with_detector_counts_its_bytes(model):
    tensors = [*model.predictor.detector.tensors.values(), *model.predictor.head.tensors.values()]
    assert sum(tensor.nbytes for tensor in tensors) + 2 * 50_000 < model.card.parameter_bytes <= 128_000


@given(st.integers(0, 10_000))
def test_detector_equals_its_definition(seed):
    rng = np.random.default_rng(seed)
    scale, weight, centers, inputs = (
        rng.random(7),
        rng.normal(size=(7, 2)),
        rng.normal(size=(3, 7)),
        rng.normal(size=(20, 7)),
    )
    quantiles = np.array([[0], [1], [3]]) + np.linspace(-5, 5, 100)
    detector = Detector(scale, centers, weight, np.array([0.5, 1]), np.array([2.0]), quantiles)
    expected = (inputs * scale @ weight + [0.5, 1]).min(1) + 2 * np.log(
        cdist(inputs * scale, centers, "sqeuclidean").min(1) / 7
    )
    np.testing.assert_allclose(detector.compute_outlier_scores(inputs), expected, atol=1e-9)
    for fraction, shift in ((3, 0), (1, 0), (1 / 2, 0.5), (1 / 8, 2), (1 / 100, 3)):
        assert compute_p_value(quantiles, expected[0], fraction) == np.mean(quantiles[0] + shift > expected[0])
    widened = widen_detector(detector, expected + 8, 0.1)
    assert np.mean([compute_p_value(widened.quantiles, score, 1) < 0.1 for score in expected + 8]) <= 0.15
    np.testing.assert_array_equal(widen_detector(detector, expected - 100, 0.1).quantiles, quantiles)


@given(st.integers(0, 10_000), st.integers(16, 120), st.sampled_from(["power", "magnitude"]))
def test_generate_outlier_is_finite_and_differs_from_scene(seed, frame_count, spectrum):
    rng = np.random.default_rng(seed)
    scene = rng.exponential(size=(frame_count, 20)).astype(np.float32)
    outlier = OutlierGenerator(FrontEnd(8000, 256, 256, 160, spectrum=spectrum, bands=20), rng).generate_outlier(scene)
    assert (outlier.shape, outlier.dtype) == (scene.shape, scene.dtype)
    assert np.isfinite(outlier).all()
    assert outlier.min() >= 0 < outlier.max()
    assert not np.allclose(outlier / outlier.mean(), scene / scene.mean())
