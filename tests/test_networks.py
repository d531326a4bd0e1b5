import numpy as np
import pytest
import torch
from helpers import build_classifier
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special, stats
from torch import nn

from hearabouts import load_recipe
from hearabouts.nn.attention import CBAM, SqueezeExcitation
from hearabouts.nn.layers import MapDropout, MaxFeatureMap
from hearabouts.nn.texture import TextureStatistics
from hearabouts.training.onnx_export import extract_head
from hearabouts.training.packaging import count_parameters


def build_recipe_classifier(recipe, *settings, frame_count=250):
    return build_classifier(load_recipe(recipe, settings), frame_count, 10)


def generate_feature_maps(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("recipe", "expected_count"), [("baseline", 116_118), ("kd-mcd", 115_926), ("lcnn", 856_693), ("cp-mobile", 61_148)]
)
def test_count_parameters_matches_published_count(recipe, expected_count):
    assert count_parameters(build_recipe_classifier(recipe)) == expected_count


def test_default_model_is_within_dcase_size_and_mac_limits(model):
    ten_class_bytes = model.card.parameter_bytes + 2 * 5 * (build_recipe_classifier("default").embedding_size + 4)
    assert model.card.parameters < model.card.parameter_bytes / 2 < ten_class_bytes / 2 <= 64_000
    assert model.card.macs_per_second < 30e6


@given(st.integers(16, 140), st.integers(8, 300))
def test_texture_statistics_match_scipy_and_ignore_frequency_response(band_count, frame_count):
    levels, group_width = generate_feature_maps(1, 1, band_count, frame_count), band_count // 16
    group_count, statistics = band_count // group_width, TextureStatistics(band_count)
    actual = statistics(levels)[0, band_count // 2 + group_count :]
    filtered = statistics(levels + generate_feature_maps(band_count, 1))[0, band_count // 2 + group_count :]
    torch.testing.assert_close(filtered, actual, atol=2e-3, rtol=0)
    grouped_bands = levels[0, 0, : group_count * group_width].reshape(group_count, group_width, frame_count)
    group_levels = 4 * grouped_bands.mean(1).numpy()
    expected = [
        np.log(group_levels.var(1)),
        np.arcsinh(stats.skew(group_levels, 1)),
        np.log(stats.kurtosis(group_levels, 1) + 3.5),
    ]
    np.testing.assert_allclose(actual[: 3 * group_count], np.concatenate(expected), atol=0.02)


def test_baseline_encoder_matches_paper_layer_order():
    classifier = build_recipe_classifier("baseline", frame_count=500).eval()
    conv1, conv2 = (layer for layer in classifier.network if isinstance(layer, nn.Conv2d))
    norm1, norm2 = (layer for layer in classifier.network if isinstance(layer, nn.BatchNorm2d))
    nn.init.normal_(norm1.weight)
    paper_encoder = nn.Sequential(
        conv1, norm1, nn.ReLU(), nn.MaxPool2d(5), conv2, norm2, nn.ReLU(), nn.MaxPool2d((4, 100))
    )
    inputs = generate_feature_maps(2, 1, 40, 500)
    torch.testing.assert_close(classifier.network(inputs), paper_encoder(inputs).flatten(1))


# Shim et al., table 1, as (layer, channels, bands, downsampling factor in time).
LCNN_TABLE = """Conv 64 124 1, MFM 32 124 1, Pool 32 62 2, Conv 64 62 2, MFM 32 62 2, Norm 32 62 2, Conv 96 62 2,
MFM 48 62 2, CBAM 48 62 2, Pool 48 31 4, Norm 48 31 4, Conv 96 31 4, MFM 48 31 4, Norm 48 31 4, Conv 128 31 4,
MFM 64 31 4, CBAM 64 31 4, Pool 64 16 8, Conv 128 16 8, MFM 64 16 8, Norm 64 16 8, Conv 64 16 8, MFM 32 16 8,
CBAM 32 16 8, Norm 32 16 8, Conv 64 16 8, MFM 32 16 8, Norm 32 16 8, Conv 64 16 8, MFM 32 16 8, CBAM 32 16 8,
Pool 32 8 16"""


def test_lcnn_layer_shapes_match_paper_table():
    names_by_type = {nn.Conv2d: "Conv", nn.BatchNorm2d: "Norm", nn.MaxPool2d: "Pool", nn.Linear: "FC"}
    names_by_type |= {MaxFeatureMap: "MFM", CBAM: "CBAM"}
    lcnn, values, actual = build_recipe_classifier("lcnn"), generate_feature_maps(2, 1, 128, 250), []
    for layer in [*lcnn.network, *lcnn.heads]:
        name = names_by_type.get(type(layer))
        if getattr(layer, "pool_size", 1) > 1:  # two rows of the table in one layer
            actual.append((name, *MaxFeatureMap()(values).shape[1:]))
            name = "Pool"
        values = layer(values)
        actual += [(name, *values.shape[1:])] if name else []
    rows = [row.split() for row in LCNN_TABLE.split(",")]
    expected = [
        (name, int(channel_count), int(band_count), -(-262 // int(time_factor)))
        for name, channel_count, band_count, time_factor in rows
    ]
    assert actual == [*expected, ("FC", 160), ("MFM", 80), ("FC", 10)]


@given(st.integers(1, 5), st.integers(1, 7), st.integers(1, 7), st.sampled_from([1, 2]), st.booleans())
def test_max_feature_map_output_and_gradient_match_numpy(
    channel_count, band_count, frame_count, pool_size, is_training
):
    values = generate_feature_maps(2, 2 * channel_count, band_count, frame_count).requires_grad_()
    maxima = np.maximum(*np.split(values.detach().numpy(), 2, axis=1))
    padded = np.pad(
        maxima, [(0, 0), (0, 0), (0, -band_count % pool_size), (0, -frame_count % pool_size)], constant_values=-np.inf
    )
    expected = padded.reshape(2, channel_count, -(-band_count // pool_size), pool_size, -1, pool_size).max(axis=(3, 5))
    actual = MaxFeatureMap(pool_size).train(is_training)(values)
    np.testing.assert_array_equal(actual.detach(), expected)
    actual.sum().backward()
    np.testing.assert_array_equal(values.grad, np.isin(values.detach(), expected))


def apply_bottleneck(layer, pooled):
    hidden_weight, hidden_bias, output_weight, output_bias = (
        parameter.detach().numpy() for parameter in layer.gate.parameters()
    )
    return np.maximum(pooled @ hidden_weight.T + hidden_bias, 0) @ output_weight.T + output_bias


def test_squeeze_excitation_matches_numpy():
    layer, inputs = SqueezeExcitation(64), generate_feature_maps(3, 64, 5, 6).numpy() + 1
    expected = inputs * special.expit(apply_bottleneck(layer, inputs.mean((2, 3))))[..., None, None]
    np.testing.assert_allclose(layer(torch.tensor(inputs)).detach(), expected, atol=1e-5)


def test_block_attention_matches_scipy():
    layer, inputs = CBAM(64), generate_feature_maps(3, 64, 9, 11).numpy()
    gains = special.expit(apply_bottleneck(layer, inputs.mean((2, 3))) + apply_bottleneck(layer, inputs.max((2, 3))))
    gated, kernel = inputs * gains[..., None, None], layer.spatial[0].weight.detach().numpy()[0]
    max_kernel, mean_kernel = kernel
    spatial_logits = np.array(
        [
            signal.correlate2d(maps.max(0), max_kernel, "same") + signal.correlate2d(maps.mean(0), mean_kernel, "same")
            for maps in gated
        ]
    )
    normalized_logits = (spatial_logits - spatial_logits.mean()) / np.sqrt(spatial_logits.var() + 1e-5)
    expected = gated * special.expit(normalized_logits)[:, None]
    np.testing.assert_allclose(layer(torch.tensor(inputs)).detach(), expected, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_map_dropout_drops_given_fraction_of_each_channel_and_keeps_mean(layout):
    torch.manual_seed(0)
    outputs = MapDropout(0.3)(torch.ones(400, 8, 5, 21).contiguous(memory_format=layout))
    np.testing.assert_allclose((outputs == 0).float().mean((0, 2, 3)), 0.3, atol=0.01)
    assert outputs.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("recipe", "expected_input"), [("default", "embedding"), ("cp-mobile", "embedding"), ("mcd", "logits")]
)
def test_extract_head_gives_logits_of_torch_heads(recipe, expected_input):
    classifier = build_recipe_classifier(recipe, "bands=32", frame_count=40)
    energies = generate_feature_maps(4, 40, 32).exp()
    classifier(energies)  # updates the running statistics of batch normalization
    classifier.eval().temperature.fill_(1.5)
    logits, embeddings = (output.detach().numpy() for output in classifier(energies))
    head = extract_head(classifier)
    assert head.config.input == expected_input
    inputs = embeddings if expected_input == "embedding" else 1.5 * logits
    np.testing.assert_allclose(head.compute_logits(inputs), logits, atol=1e-5)
