"""The public torch modules."""

import subprocess
import sys
from copy import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import generate_noise, write_audio, write_manifest_rows
from torch.utils.data import DataLoader

import hearabouts
from hearabouts import nn
from hearabouts.errors import HearaboutsError


def assert_module_matches_prediction(model, scenes_manifest):
    module = nn.load_module(model)
    dataset = nn.WindowDataset(scenes_manifest, module, split="test", devices=["camera"])
    energies, _, _ = next(iter(DataLoader(dataset, 4)))
    expected_probabilities, _, expected_embeddings, _ = model.predictor.compute_outputs(energies.numpy())
    logits, embeddings = module(energies)
    np.testing.assert_allclose(logits.softmax(1).detach(), expected_probabilities, atol=0.02)
    np.testing.assert_allclose(embeddings.detach(), expected_embeddings, atol=0.03 * np.abs(expected_embeddings).max())
    return module, logits


def test_load_module_matches_onnx_and_leaves_generator_unchanged(model, baseline_model, scenes_manifest):
    for saved_model in (model, baseline_model):
        state = torch.get_rng_state()
        nn.load_module(saved_model)
        assert torch.equal(state, torch.get_rng_state())
        module, logits = assert_module_matches_prediction(saved_model, scenes_manifest)
        logits.sum().backward()
        assert all(weight.grad is not None for weight in module.parameters())


def test_load_module_uses_head_that_adapt_corrected(model, scenes_manifest):
    tensors, head = safetensors.numpy.load(model.artifacts.weights), model.predictor.head
    weights = safetensors.numpy.save({key: tensors[key] for key in tensors if not key.startswith("heads.")})
    artifacts = replace(model.artifacts, weights=weights, head=replace(head, weight=-head.weight).to_safetensors())
    assert_module_matches_prediction(hearabouts.Model(artifacts), scenes_manifest)


def test_load_module_of_frozen_encoder_trains_only_head(model, scenes_manifest):
    card = replace(model.card, settings=model.card.settings | {"network": {"name": "pretrained"}})
    module, _ = assert_module_matches_prediction(
        hearabouts.Model(replace(model.artifacts, card=card, weights=b"")), scenes_manifest
    )
    assert [name for name, _ in module.named_parameters()] == ["heads.0.weight", "heads.0.bias"]


@pytest.mark.parametrize(
    ("network_type", "expected_count"), [(nn.LCNN, 856_693), (nn.CPMobile, 61_148), (nn.DCASE2019CNN, 116_118)]
)
def test_network_has_published_parameter_count(network_type, expected_count):
    assert sum(weight.numel() for weight in network_type(10).parameters()) == expected_count


def test_network_with_unknown_setting_names_its_settings():
    with pytest.raises(HearaboutsError, match=r"atention.*attention, dropout"):
        nn.LCNN(10, atention="se")


def test_window_dataset_covers_long_clips_and_skips_silence(tmp_path):
    recordings = {
        "long": generate_noise(3),
        "short": generate_noise(0.5),
        "gap": np.r_[generate_noise(0.9, seed=1), np.zeros(17_600)],
    }
    rows = [
        {"file": write_audio(tmp_path / f"{name}.wav", samples), "label": label, "device": device}
        for (name, samples), label, device in zip(recordings.items(), ("y", "x", ""), "abb", strict=True)
    ]
    manifest, network = write_manifest_rows(tmp_path / "clips.csv", rows), nn.CompactCNN(2, seconds=1)
    dataset = nn.WindowDataset(manifest, network)
    assert [item[1:] for item in dataset] == [(1, 0)] * 3 + [(0, 1), (-100, 1)]
    assert all(energies.shape == (50, 64) and energies.any(1).all() for energies, _, _ in dataset)
    assert len({dataset[1][0].sum().item() for _ in range(9)}) > 1
    for options, message in [
        ({"split": "test"}, "no test split"),
        ({"devices": ["c"]}, "no device 'c'"),
        ({"split": "validation"}, "no validation clips"),
    ]:
        with pytest.raises(HearaboutsError, match=message):
            nn.WindowDataset(manifest, network, **options)
    with pytest.raises(HearaboutsError, match="class_count=2"):
        nn.WindowDataset(manifest, nn.CompactCNN(3))
    rows[0]["label"] = "x;y"
    with pytest.raises(HearaboutsError, match="several labels"):
        nn.WindowDataset(write_manifest_rows(manifest, rows), network)


def test_random_device_follows_torch_seed_and_mode():
    layer, energies = nn.RandomDevice(nn.CompactCNN(2).frontend, probability=1), torch.rand(3, 20, 64)
    outputs = [(torch.manual_seed(seed), layer(energies))[1] for seed in (0, 0, 1)]
    assert (torch.equal(*outputs[:2]), torch.equal(*outputs[1:]), layer.eval()(energies) is energies) == (
        True,
        False,
        True,
    )


def test_importing_nn_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys; from hearabouts.nn import Network; assert 'torch' not in sys.modules"],
        check=True,
    )


def test_docs_example_trains_lcnn_with_mcd_in_under_30_lines(scenes_manifest, monkeypatch):
    code = (
        (Path(__file__).parents[1] / "docs/pytorch.md").read_text(encoding="utf-8").split("```py\n")[1].split("```")[0]
    )
    assert len(code.splitlines()) < 30
    namespace = {}
    torch.manual_seed(0)
    exec(code.replace('"clips.csv"', repr(str(scenes_manifest))), namespace)
    energies, labels, _ = next(iter(DataLoader(namespace["source"], 200)))
    with torch.no_grad():  # A network that ignores its input has a loss of at least log 5.
        assert torch.nn.functional.cross_entropy(namespace["network"](energies).logits, labels) < 0.95 * np.log(5)
