"""`adapt` on models with reference embeddings. These need only the plain install."""

from copy import replace

import numpy as np
import pytest
import safetensors.numpy
from helpers import read_manifest_rows, write_audio, write_manifest_rows
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import hearabouts
from hearabouts.data.recorders import Recorder
from hearabouts.data.synthetic import SAMPLE_RATE, SCENES, generate_ambience
from hearabouts.errors import ModelError
from hearabouts.inference.head import Head, HeadConfig
from hearabouts.training.adaptation.head_tuning import _fit_correction
from hearabouts.training.adaptation.references import REFERENCE_KEY


@pytest.fixture(scope="module")
def pretrained_model(yamnet_directory, scenes_manifest):
    return hearabouts.train(scenes_manifest, "pretrained", epochs=96)


def write_clips(directory, labels, clip_count, seed, transform):
    """Write `clip_count` clips for each of `labels`. `transform` receives samples of that scene and a generator."""
    rng = np.random.default_rng(seed)
    for label in labels:
        for index in range(clip_count):
            samples = transform(generate_ambience(label, 3, SAMPLE_RATE, rng), rng)
            write_audio(directory / label / f"{index}.wav", samples, SAMPLE_RATE, subtype="FLOAT")
    return directory


def test_adapt_pretrained_improves_accuracy_on_device_with_own_sound(pretrained_model, tmp_path):
    def add_rain(samples, rng):
        rain = generate_ambience("rain", 3, SAMPLE_RATE, rng)
        return Recorder(300).record_waveform(samples + 0.5 * rain * samples.std() / rain.std(), SAMPLE_RATE, rng)

    sample, test = (write_clips(tmp_path / str(seed), SCENES, 6, seed, add_rain) for seed in (1, 2))
    hearabouts.adapt(pretrained_model, sample, device="roof").save(tmp_path / "roof.hear")
    original_accuracy = hearabouts.evaluate(pretrained_model, test).accuracy
    assert hearabouts.evaluate(tmp_path / "roof.hear", test).accuracy > (1 + original_accuracy) / 2
    adapted_model = hearabouts.load(tmp_path / "roof.hear")
    assert adapted_model.artifacts.license_text == pretrained_model.artifacts.license_text
    with pytest.raises(hearabouts.AdaptationError, match="already adapted"):
        hearabouts.adapt(adapted_model, sample)


def test_adapt_to_new_place_of_one_scene_keeps_other_scenes(pretrained_model, scenes_manifest, tmp_path):
    def add_siren(samples, rng):
        time = np.arange(len(samples)) / SAMPLE_RATE
        return 0.05 * samples + samples.std() * np.sin(5000 * time + 300 * np.sin(rng.uniform(8, 12) * time))

    sample, test = (write_clips(tmp_path / str(seed), ["cafe"], 8, seed, add_siren) for seed in (1, 2))
    adapted_model = hearabouts.adapt(pretrained_model, sample)
    original_counts, adapted_counts = (
        sum(model.predict(path).label == "cafe" for path in test.rglob("*.wav"))
        for model in (pretrained_model, adapted_model)
    )
    assert original_counts < 4 < 7 <= adapted_counts
    accuracies = [hearabouts.evaluate(model, scenes_manifest).accuracy for model in (pretrained_model, adapted_model)]
    assert accuracies[1] >= accuracies[0] - 0.02


def test_adapt_refuses_clips_of_other_scene_under_one_label(pretrained_model, scenes_manifest, tmp_path):
    rows = [{**row, "label": "cafe", "device": "x", "split": "train"} for row in read_manifest_rows(scenes_manifest)]
    with pytest.raises(
        hearabouts.AdaptationError, match="would harm the others; check the labels, or add clips of park"
    ):
        hearabouts.adapt(pretrained_model, write_manifest_rows(tmp_path / "m.csv", rows))


@pytest.mark.parametrize("references", [np.ones((5, 2, 7)), np.ones(3), np.full((5, 2, 3198), np.nan)], ids=np.shape)
def test_adapt_refuses_damaged_references(pretrained_model, scenes_manifest, references):
    weights = safetensors.numpy.save({REFERENCE_KEY: references})
    with pytest.raises(ModelError, match="do not fit its head"):
        hearabouts.adapt(hearabouts.Model(replace(pretrained_model.artifacts, weights=weights)), scenes_manifest)


@given(st.integers(0, 999), st.floats(0.5, 3))
def test_correction_and_held_out_logits_match_scikit_learn(seed, temperature):
    rng = np.random.default_rng(seed)
    head = Head(HeadConfig(temperature=temperature), rng.normal(size=(6, 3)), rng.normal(size=3))
    embeddings, references, class_indices = rng.normal(1, 1, (12, 6)), rng.normal(size=(3, 4, 6)), np.arange(12) % 3
    correction = _fit_correction(head, embeddings, class_indices, np.arange(12) // 3, references, 2.0)

    logits, rows = head.compute_logits(embeddings), references.reshape(12, 6)
    inputs = (np.r_[embeddings, rows] - rows.mean(0)) / np.sqrt(6 * (rows.var(0) + 0.1 * rows.var(0).mean()))
    inputs = np.c_[inputs, np.full(24, 0.1**0.5)]  # The last column stands for the bias.
    residuals = np.r_[head.compute_logits(references).mean(1)[class_indices] - logits, np.zeros((12, 3))]
    for held_out_count, actual in ((0, correction.head.compute_logits(embeddings)), (3, correction.held_out_logits)):
        weights = np.repeat([0, 1, 0.3], [held_out_count, 12 - held_out_count, 12])
        expected = logits + Ridge(2.0, fit_intercept=False).fit(inputs, residuals, weights).predict(inputs[:12])
        np.testing.assert_allclose(actual[:3], expected[:3], atol=1e-4)
