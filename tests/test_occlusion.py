from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

import hearabouts
from hearabouts.data.synthetic import generate_ambience
from hearabouts.execution.job import Job
from hearabouts.frontend.mel import iter_mel_energies
from hearabouts.inference.occlusion import compute_evidence
from hearabouts.reports.evidence import compute_evidence_map

CARD = hearabouts.load("starter").card


def build_predictor(frames, bands):
    """Return a predictor whose first class depends only on the level of one patch."""

    def compute_outputs(windows):
        logits = np.zeros((len(windows), len(CARD.classes)))
        logits[:, 0] = np.log10(windows[:, frames, bands].mean((1, 2)))
        return None, logits, None, None

    return SimpleNamespace(card=CARD, compute_outputs=compute_outputs)


@given(st.integers(0, 3), st.integers(0, 7))
def test_compute_evidence_finds_the_only_patch_that_matters(time_index, band_index):
    predictor = build_predictor(
        slice(63 * time_index + 2, 63 * time_index + 50), slice(8 * band_index, 8 * band_index + 8)
    )
    expected, energies = np.zeros((4, 8)), np.ones((250, 64), np.float32)
    energies[63 * time_index + 2 : 63 * time_index + 50] *= 100  # an event in all bands
    expected[time_index, band_index] = 2
    np.testing.assert_allclose(compute_evidence(predictor, energies, 0, Job()), expected, rtol=0.1, atol=1e-6)
    assert compute_evidence(predictor, energies, 1, Job())[time_index, band_index] < 0


@pytest.mark.parametrize("seconds", [20, 3000])
def test_evidence_map_follows_labels_and_bounds_its_work(seconds):
    predictor, call_counts = build_predictor(slice(0, 50), slice(0, 8)), []
    compute_outputs = predictor.compute_outputs
    predictor.compute_outputs = lambda windows: (call_counts.append(len(windows)), compute_outputs(windows))[1]
    labels = [(0, "(unknown)"), (seconds / 2, CARD.classes[0])]
    blocks = [np.full((50, 64), level, np.float32) for level in (100, 1, 1, 1, 1)] * (seconds // 5)
    with Job() as job:
        evidence = compute_evidence_map(predictor, blocks, seconds, labels, job)
    first_half, second_half = np.split(evidence.values, 2)
    assert (first_half.any(), second_half.max(), sum(call_counts) <= 120 * 18) == (
        False,
        pytest.approx(2, rel=0.1),
        True,
    )
    assert evidence.describe_peak().startswith("0.076 to 0.39 kHz")


def test_evidence_for_park_is_in_the_bands_of_its_birds(model):
    samples = generate_ambience("park", 6, 32_000, np.random.default_rng(3)).astype(np.float32)
    evidence = compute_evidence_map(
        model.predictor, iter_mel_energies([samples], model.card.frontend), 6, [(0, "park")], Job()
    )
    assert evidence.values.mean(0).argmax() in (3, 4, 5)  # 1.7 to 7 kHz


def test_predict_explain_adds_panel_to_plot(run_cli, model_path, park_audio_path, tmp_path):
    for name, options in (("plain", []), ("explained", ["--explain"])):
        assert run_cli("predict", model_path, park_audio_path, "--plot", tmp_path / f"{name}.png", *options).status == 0
    assert len(imread(tmp_path / "explained.png")) > 1.4 * len(imread(tmp_path / "plain.png"))
    assert run_cli("predict", model_path, park_audio_path, "--explain").status == 2
