"""Model files that release 0.2.0 wrote, of every kind. Never regenerate these fixtures."""

import hashlib
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from test_format_1_models import SAMPLE_RATE, flatten_mapping, generate_probes, write_device_manifest

import hearabouts
from hearabouts.nn import load_module

pytestmark = pytest.mark.usefixtures("unmuted_tones")

MODEL_DIRECTORY = Path(__file__).parent / "fixtures" / "format-2"
MODEL_NAMES = [
    "default",
    "default-adapted",
    "default-continued",
    "default-multi-label",
    "default-new-head",
    "default-specialists",
    "distilled",
    "embedded",
    "pretrained",
    "pretrained-adapted",
    "pretrained-multi-label",
    "compact-dann-adapted",
    "cp-mobile",
    "dcase2019-mcd",
    "lcnn-mmd",
    "resnet-kd-mmd",
]


def describe_model(model):
    """Return the info of `model`, and the outputs of it and of each specialist, as flat JSON data."""
    outputs = {}
    for device in (None, *model.card.specialists):
        specialist = model.select_specialist(device)
        for name, samples in generate_probes().items():
            prediction = specialist.predict(samples, SAMPLE_RATE)
            outputs[f"{device or 'general'}.{name}"] = {
                "probabilities": prediction.probabilities,
                "status": prediction.status,
                "labels": ";".join(prediction.labels),
                "in_distribution_score": prediction.in_distribution_score,
                "embedding": dict(enumerate(specialist.embed(samples, SAMPLE_RATE).ravel()[:16].tolist())),
            }
    description = json.loads(json.dumps({"info": model.info(), "outputs": outputs}))
    return {key: flatten_mapping(value) for key, value in description.items()}


def compute_member_digests(path):
    with zipfile.ZipFile(path) as archive:
        names = (name for name in archive.namelist() if not name.endswith("card.json"))
        return {name: hashlib.sha256(archive.read(name)).hexdigest() for name in names}


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_load_and_save_preserve_released_outputs_info_and_tensors(name, tmp_path):
    path, copy_path = MODEL_DIRECTORY / f"{name}.hear", tmp_path / "copy.hear"
    expected = json.loads(path.with_suffix(".json").read_bytes())
    hearabouts.load(path).save(copy_path)
    assert compute_member_digests(copy_path) == compute_member_digests(path)
    for actual in (describe_model(hearabouts.load(model_path)) for model_path in (path, copy_path)):
        assert actual["outputs"] == pytest.approx(expected["outputs"], abs=1e-3)
        assert expected["info"].items() <= actual["info"].items()


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_load_module_restores_released_weights(name):
    model = hearabouts.load(MODEL_DIRECTORY / f"{name}.hear")
    windows = np.random.default_rng(0).random((2, *model.predictor.encoder.window_shape), np.float32)
    expected_logits = model.predictor.compute_outputs(windows)[1]
    with torch.no_grad():
        logits = load_module(model)(torch.from_numpy(windows)).logits
    np.testing.assert_allclose(logits, expected_logits, atol=0.02 * np.abs(expected_logits).max())  # float16 storage


@pytest.mark.parametrize("name", ["default", "pretrained"])
def test_adapt_reads_released_references(name, scenes_manifest, tmp_path):
    sample_path = write_device_manifest(scenes_manifest, "watch", tmp_path / "sample.csv")
    assert hearabouts.adapt(MODEL_DIRECTORY / f"{name}.hear", sample_path).card.adapted.device == "watch"
