"""Heads, problem types and window averaging. These need only the plain install."""

import subprocess
import sys
from copy import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import generate_noise
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hearabouts
from hearabouts.errors import ModelError
from hearabouts.inference.head import Head, HeadConfig
from hearabouts.inference.problem_types import MULTI_LABEL, SINGLE_LABEL
from hearabouts.training.head_fitting import WindowLogits, fit_linear_head, fit_temperature

SMALL_MODEL = hearabouts.load(Path(__file__).parent / "fixtures/format-1/compact-supervised.hear")


def replace_head(model, head):
    card = replace(model.card, head=head.config)
    return hearabouts.Model(replace(model.artifacts, card=card, head=head.to_safetensors()))


@given(st.integers(4, 30), st.integers(2, 30), st.floats(0.01, 2))
def test_fit_linear_head_with_penalty_for_each_column_matches_scikit_learn(row_count, column_count, penalty):
    rng = np.random.default_rng(row_count)
    embeddings, targets = rng.normal(3, 2, (row_count, column_count)), np.eye(3)[np.arange(row_count) % 3]
    factors = rng.uniform(0.1, 2, column_count)
    inputs = StandardScaler().fit_transform(embeddings) / np.sqrt(factors)  # This scales each column's penalty.
    expected = Ridge(penalty * row_count).fit(inputs, targets).predict(inputs)
    actual = fit_linear_head(embeddings, targets, penalty * factors).compute_logits(embeddings)
    np.testing.assert_allclose(actual, 8 * (expected - targets.mean(0)), atol=5e-3)


@given(st.integers(4, 30), st.integers(2, 30), st.floats(0.01, 2))
def test_fit_linear_head_matches_scikit_learn(row_count, column_count, penalty):
    rng = np.random.default_rng(row_count)
    embeddings, targets = rng.normal(3, 2, (row_count, column_count)), np.eye(3)[np.arange(row_count) % 3]
    expected = make_pipeline(StandardScaler(), Ridge(penalty * row_count)).fit(embeddings, targets).predict(embeddings)
    actual = fit_linear_head(embeddings, targets, penalty).compute_logits(embeddings)
    np.testing.assert_allclose(actual, 8 * (expected - targets.mean(0)), atol=5e-3)


@pytest.mark.parametrize("problem", [SINGLE_LABEL, MULTI_LABEL])
def test_fit_temperature_undoes_overconfidence(problem):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (2000, 5))
    if problem is SINGLE_LABEL:  # Both branches sample from the probabilities of `logits`.
        targets = np.eye(5)[(logits + rng.gumbel(size=logits.shape)).argmax(1)]
    else:
        targets = (logits + rng.logistic(size=logits.shape) > 0).astype(float)
    window_logits = WindowLogits(3 * logits, csr_array(np.eye(2000)), problem)
    assert fit_temperature(window_logits, targets, 2000) == pytest.approx(3, rel=0.08)


def test_fit_temperature_stays_near_one_for_few_correct_groups():
    logits = np.random.default_rng(0).normal(0, 2, (4, 5))
    assert 0.6 < fit_temperature(WindowLogits(logits, np.eye(4)), np.eye(5)[logits.argmax(1)], 4) < 1


@pytest.mark.parametrize("problem", [SINGLE_LABEL, MULTI_LABEL])
def test_problem_type_loss_and_activations_agree_with_scikit_learn(problem):
    torch = pytest.importorskip("torch")
    logits, targets = np.random.default_rng(0).normal(0, 2, (9, 3)), np.eye(3)[np.arange(9) % 3]
    probabilities = problem.activate_array(logits)
    expected = (
        log_loss(targets, probabilities)
        if problem is SINGLE_LABEL
        else log_loss(targets.ravel(), probabilities.ravel())
    )
    np.testing.assert_allclose(problem.activate_tensor(torch.tensor(logits)), probabilities)
    assert problem.compute_loss(torch.tensor(logits), torch.tensor(targets)).item() == pytest.approx(expected)
    assert -np.log(problem.compute_likelihoods(probabilities, targets)).mean() == pytest.approx(expected)


def test_clip_probabilities_are_weighted_means_of_windows():
    logits, weights = np.log([[0.9, 0.1], [0.3, 0.7], [0.5, 0.5]]), csr_array([[1, 0.5, 0], [0, 0, 0.2]])
    np.testing.assert_allclose(WindowLogits(logits, weights).compute_clip_probabilities(), [[0.7, 0.3], [0.5, 0.5]])


@pytest.mark.parametrize("problem_name", ["single_label", "multi_label"])
@pytest.mark.usefixtures("unmuted_tones")
def test_fitted_head_on_format_1_encoder_saves_predicts_and_exports(problem_name, tmp_path):
    time = np.arange(16_000) / 16_000
    signals = [
        generate_noise() * (1 + np.sin(10 * 2**index * time)) + np.sin(900 * 2**index * time) for index in range(5)
    ]
    head = fit_linear_head(np.array([SMALL_MODEL.embed(samples, 16_000) for samples in signals]), np.eye(5), 1e-3)
    replace_head(SMALL_MODEL, replace(head, config=HeadConfig(problem_name, temperature=2))).save(tmp_path / "m.hear")
    model = hearabouts.load(tmp_path / "m.hear")
    predictions = model.predict_batch(signals, 16_000)
    assert tuple(prediction.label for prediction in predictions) == model.classes
    assert (sum(predictions[0].probabilities.values()) == pytest.approx(1)) == (problem_name == "single_label")
    hearabouts.export(model, tmp_path / "m.onnx")  # raises unless the graph gives the model's probabilities


def test_sliding_windows_keep_their_embeddings():
    energies = np.random.default_rng(0).exponential(size=(200, SMALL_MODEL.card.frontend.bands)).astype(np.float32)
    for span in SMALL_MODEL.predictor.predict_windows([energies]):
        expected = SMALL_MODEL.predictor.predict_clip([energies[span.start : span.end]]).embedding
        np.testing.assert_allclose(span.output.embedding, expected)


@pytest.mark.parametrize(("weight_shape", "value"), [((23, 5), 1), ((24, 4), 1), ((24, 5), np.nan)])
def test_head_that_contradicts_encoder_or_card_is_refused(weight_shape, value):
    replace_head(SMALL_MODEL, Head(HeadConfig(), np.ones((24, 5)), np.zeros(5)))
    with pytest.raises(ModelError, match="do not match"):
        replace_head(SMALL_MODEL, Head(HeadConfig(), np.full(weight_shape, value, float), np.zeros(weight_shape[1])))


def test_recipes_and_head_fitting_do_not_import_torch():
    code = (
        "import sys, hearabouts, hearabouts.training.head_fitting; hearabouts.train, hearabouts.compare; "
        "hearabouts.load_recipe('kd-mcd', ['network=lcnn']).to_toml(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
