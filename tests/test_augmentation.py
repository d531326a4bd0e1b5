from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.frontend.filters import build_mel_filters, compute_band_centers
from hearabouts.frontend.settings import FrontEnd
from hearabouts.inference.card import Windowing
from hearabouts.nn.augmentation import apply_freq_mixstyle, apply_mixup, apply_spec_augment
from hearabouts.nn.scaling import InputScaling
from hearabouts.simulation.device_simulator import DeviceSimulator
from hearabouts.simulation.settings import Simulation
from hearabouts.training.batches import BatchLoader, ExampleDataset
from hearabouts.training.examples import Example
from hearabouts.training.learner import compute_learning_rate
from hearabouts.training.recipes.builtin import RECIPES


def test_mixup_blends_inputs_and_labels_with_same_weights():
    inputs = torch.randn(6, 1, 4, 5)
    mixed, labels = apply_mixup((inputs, torch.eye(6)), 1.0, np.random.default_rng(0))
    assert not torch.equal(labels, torch.eye(6))
    torch.testing.assert_close(labels.sum(1), torch.ones(6))
    torch.testing.assert_close(mixed, torch.einsum("ij,j...->i...", labels, inputs))


def test_freq_mixstyle_blends_band_statistics_and_keeps_normalized_values():
    torch.manual_seed(0)
    inputs = torch.randn(2, 1, 6, 50) * torch.rand(2, 1, 6, 1).add(0.5) + 5 * torch.randn(2, 1, 6, 1)
    mixed = apply_freq_mixstyle(inputs, 1.0, 5.0, np.random.default_rng(1))
    mean_weights, deviation_weights = (
        (reduce(mixed, 3) - reduce(inputs, 3)) / (reduce(inputs.flip(0), 3) - reduce(inputs, 3))
        for reduce in (torch.mean, torch.std)
    )
    assert ((mean_weights > 0.05) & (mean_weights < 0.95)).all()
    torch.testing.assert_close(deviation_weights, mean_weights[:, :, :1].expand_as(mean_weights), atol=0.01, rtol=0)
    torch.testing.assert_close(*(torch.layer_norm(values, [50]) for values in (mixed, inputs)), atol=1e-3, rtol=0)


def test_freq_mixstyle_uses_unbiased_variance():
    inputs = torch.tensor([[0.0, 2e-3], [0.0, 8.0]]).view(2, 1, 1, 2)
    rng = SimpleNamespace(
        random=lambda: 0.0, beta=lambda *args: np.zeros(args[2]), permutation=lambda _: np.array([1, 0])
    )
    deviations = (inputs.var(3, correction=1, keepdim=True) + 1e-6).sqrt()
    means = inputs.mean(3, keepdim=True)
    expected = (inputs - means) / deviations * deviations.flip(0) + means.flip(0)
    torch.testing.assert_close(apply_freq_mixstyle(inputs, 1.0, 0.3, rng), expected)


def test_cp_mobile_masks_one_band_run_before_logarithm():
    recipe = hearabouts.load_recipe("cp-mobile", ["mixstyle=0", "batch_size=600"])
    features = SimpleNamespace(read=lambda: np.ones((8, 256), np.float32), frontend=recipe.frontend)
    dataset = ExampleDataset([Example(Clip(Path(), ""), 0, 1, features)], 600, *torch.ones(3, 1, 2))
    loader = BatchLoader(dataset, recipe, Windowing(8, 8, False), InputScaling(recipe.scaling, 256), [0], 1)
    torch.manual_seed(0)
    inputs = loader.load_batch(0, np.random.default_rng(0)).inputs[:, 0]
    is_masked = inputs.abs() > 1e-3
    torch.testing.assert_close(inputs[is_masked].unique(), torch.tensor([1e-5]).log())
    assert torch.equal(is_masked.all(2), is_masked.any(2))
    assert set(is_masked.all(2).sum(1).tolist()) == set(range(49))


def test_spec_augment_masks_one_run_on_each_axis_up_to_max_width():
    torch.manual_seed(0)
    is_masked = apply_spec_augment(torch.ones(400, 1, 128, 250), 27, 100)[:, 0] == 0
    for axis_masks, max_width in ((is_masked.all(2), 27), (is_masked.all(1), 100)):
        assert (axis_masks.sum(1).min(), axis_masks.sum(1).max()) == (0, max_width)
        assert (np.diff(axis_masks.numpy(), prepend=False, append=False).sum(1) <= 2).all()
    assert torch.equal(is_masked, is_masked.all(2)[:, :, None] | is_masked.all(1)[:, None, :])


@given(st.integers(0, 999), st.sampled_from([1e-12, 1.0, 1e20]), st.sampled_from(["default", "baseline"]))
def test_simulator_gives_distinct_finite_nonnegative_energies(seed, level, recipe):
    torch.manual_seed(seed)
    frontend = RECIPES[recipe].frontend
    energies = torch.rand(1, 40, frontend.bands) * (level if frontend.spectrum == "power" else level**0.5)
    energies[:, 20:] = 0
    simulated = DeviceSimulator(Simulation(probability=1.0), frontend)(
        energies.repeat(4, 1, 1), np.random.default_rng(seed)
    )
    assert simulated.isfinite().all()
    assert (simulated >= 0).all()
    assert len(simulated.flatten(1).unique(dim=0)) == 4


@given(st.integers(0, 999), st.sampled_from(["default", "baseline"]))
def test_simulator_gives_same_devices_for_array_and_tensor(seed, recipe):
    frontend = RECIPES[recipe].frontend
    energies = np.random.default_rng(seed).lognormal(size=(4, 30, frontend.bands)).astype(np.float32)
    simulator = DeviceSimulator(Simulation(probability=0.8), frontend)
    array, tensor = (simulator(values, np.random.default_rng(seed)) for values in (energies, torch.tensor(energies)))
    assert array.dtype == np.float32
    np.testing.assert_allclose(array, tensor.numpy(), rtol=1e-4)


def simulate_one_stage(power, **settings):
    """Return the gain in decibels that 400 devices with only the stages in `settings` apply to `power`."""
    stage_settings = ["broad_curve_db", "fine_curve_db", "low_cut", "high_cut", "noise", "compression"]
    disabled_stages = dict.fromkeys(stage_settings, 0)
    simulator = DeviceSimulator(Simulation(**{"probability": 1} | disabled_stages | settings), FrontEnd())
    return 10 * np.log10((simulator(power.expand(400, -1, -1), np.random.default_rng(0)) / power).double().numpy())


def test_simulator_without_stages_applies_flat_gain_with_given_probability():
    gains = simulate_one_stage(torch.ones(2, 64), probability=0.5)
    assert np.ptp(gains, axis=(1, 2)).max() < 1e-4
    assert (gains.min(), gains.max(), 30 * np.mean(gains == 0)) == pytest.approx((-20, 10, 15), abs=2)


@pytest.mark.parametrize(
    ("setting", "min_correlation", "max_correlation"), [("broad_curve_db", 0.8, 1), ("fine_curve_db", -0.3, 0.3)]
)
def test_simulator_curve_has_given_deviation_and_smoothness(setting, min_correlation, max_correlation):
    curves = (simulate_one_stage(torch.ones(1, 64), **{setting: 5}) - simulate_one_stage(torch.ones(1, 64)))[:, 0]
    assert curves.std() == pytest.approx(5, rel=0.15)
    assert min_correlation < np.corrcoef(curves[:, :-4].ravel(), curves[:, 4:].ravel())[0, 1] < max_correlation


@pytest.mark.parametrize(
    ("setting", "filter_type", "min_hz", "max_hz"),
    [("low_cut", "highpass", 30, 600), ("high_cut", "lowpass", 3400, 18_000)],
)
def test_simulator_filter_lies_between_butterworth_responses(setting, filter_type, min_hz, max_hz):
    """Each response is at most 3 dB down where scipy's first-order filter with the extreme cutoff still is."""
    centers_hz = compute_band_centers(FrontEnd())
    responses = (simulate_one_stage(torch.ones(1, 64), **{setting: 1}) - simulate_one_stage(torch.ones(1, 64)))[:, 0]
    narrowest, widest = (
        20 * np.log10(abs(signal.freqs(*signal.butter(1, cutoff_hz, filter_type, analog=True), centers_hz)[1]))
        for cutoff_hz in ((max_hz, min_hz) if filter_type == "highpass" else (min_hz, max_hz))
    )
    assert (responses[:, narrowest > -3] > narrowest[narrowest > -3] - 1e-3).all()
    assert (responses[:, widest > -3] < 1e-3).all()
    assert (np.diff(responses) * (1 if filter_type == "highpass" else -1) > -1e-3).all()
    assert np.mean(responses[:, narrowest.argmin()] < -3) > 0.6


def test_simulator_noise_fills_pauses_at_10_to_55_db_below_signal():
    white_noise_power = torch.from_numpy(build_mel_filters(FrontEnd()).sum(0)).float()
    power = white_noise_power * torch.tensor([1] * 50 + [1e-12] * 50)[:, None]
    noisy = 10 ** ((simulate_one_stage(power, noise=1) - simulate_one_stage(power)) / 10) * power.numpy()
    signal_to_noise_db = 10 * np.log10(power.mean().item() / noisy[:, 50:].mean((1, 2)))
    assert np.percentile(signal_to_noise_db, [0, 50, 100]) == pytest.approx([10, 32.5, 55], abs=3)


def test_simulator_compression_reduces_level_step_by_ratio_up_to_8():
    power = torch.tensor([1.0] * 300 + [1e3] * 300)[:, None].expand(-1, 64)
    gains = simulate_one_stage(power, compression=1)[:, :, 0]
    output_steps_db = 30 + gains[:, -1] - gains[:, 299]
    assert 30 / 8 <= output_steps_db.min() < 10
    assert 29 < output_steps_db.max() <= 30.001


def test_learning_rate_with_restarts_matches_torch_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 80)
    optimizer.step()
    for epoch in (0, 0.5, 40, 79.9, 80, 205.25):
        scheduler.step(epoch)
        assert compute_learning_rate(RECIPES["lcnn"].schedule, epoch, 800) == pytest.approx(scheduler.get_last_lr()[0])
