"""Model files that release 0.1.0 wrote, of every network and method. Never regenerate these fixtures."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import hearabouts

MODEL_DIRECTORY = Path(__file__).parent / "fixtures" / "format-1"
MODEL_NAMES = [
    "compact-supervised",
    "compact-dann",
    "compact-dann-adapted",
    "compact-kd-mcd",
    "cp-mobile-distil",
    "dcase2019-mcd",
    "lcnn-mmd",
    "pretrained-probe",
    "resnet-kd-mmd",
]
SAMPLE_RATE = 16_000
TOLERANCE = 1e-4


def generate_probes():
    """Return one signal shorter than the models' windows and one several windows long, without random numbers."""
    time = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
    chirp = 0.1 * np.sin(40_000 * time**3) * (1.1 + np.sin(19 * time)) + 0.05 * np.sin(2500 * time)
    hum = sum(0.03 / harmonic * np.sin(500 * harmonic * time) for harmonic in range(1, 30))
    hum += 0.003 * np.sin(9e6 * time**2)
    return {"short": hum[: SAMPLE_RATE * 2 // 5].astype(np.float32), "long": chirp.astype(np.float32)}


def compute_outputs(model):
    return {
        name: {
            "probabilities": model.predict(samples, SAMPLE_RATE).probabilities,
            "embedding": model.embed(samples, SAMPLE_RATE).ravel().tolist(),
        }
        for name, samples in generate_probes().items()
    }


def read_tensor_types(path):
    """Return `{name: "dtype shape"}` from the safetensors header of the format-1 file `path`."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read("weights.safetensors")
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return {name: f"{entry['dtype']} {entry['shape']}" for name, entry in sorted(header.items()) if "dtype" in entry}


def flatten_mapping(mapping, prefix=""):
    """Return the leaves of nested dictionaries by dotted key."""
    leaves = {}
    for key, value in mapping.items():
        leaves |= flatten_mapping(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return leaves


def write_device_manifest(manifest_path, device, output_path, *, labeled=True):
    """Write the rows of `device` to `output_path`, without a split, and without labels unless `labeled`."""
    with manifest_path.open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["device"] == device]
    with output_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "label", "device", "group"])
        for row in rows:
            writer.writerow([manifest_path.parent / row["file"], row["label"] if labeled else "", device, row["group"]])
    return output_path


def load_fixture(name):
    path = MODEL_DIRECTORY / f"{name}.hear"
    return hearabouts.load(path), json.loads(path.with_suffix(".json").read_bytes())


def assert_model_matches(model, expected, ignored_keys=()):
    for name, outputs in compute_outputs(model).items():
        expected_outputs = expected["outputs"][name]
        assert outputs["probabilities"] == pytest.approx(expected_outputs["probabilities"], abs=TOLERANCE)
        embedding_tolerance = TOLERANCE * np.abs(expected_outputs["embedding"]).max()
        assert outputs["embedding"] == pytest.approx(expected_outputs["embedding"], abs=embedding_tolerance)
    info = flatten_mapping(model.info())
    expected_info = {key: value for key, value in flatten_mapping(expected["info"]).items() if key not in ignored_keys}
    assert {key: info[key] for key in expected_info} == expected_info


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.usefixtures("unmuted_tones")
def test_load_returns_released_outputs_and_info(name):
    model, expected = load_fixture(name)
    assert read_tensor_types(MODEL_DIRECTORY / f"{name}.hear") == expected["tensors"]
    assert_model_matches(model, expected)


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.usefixtures("unmuted_tones")
def test_save_and_load_preserve_released_outputs_and_info(name, tmp_path):
    model, expected = load_fixture(name)
    model.save(tmp_path / "copy.hear")
    assert_model_matches(hearabouts.load(tmp_path / "copy.hear"), expected, ignored_keys={"format_version"})


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_export_returns_released_probabilities(name, tmp_path):
    model, expected = load_fixture(name)
    hearabouts.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    for probe_name, samples in generate_probes().items():
        (probabilities,) = session.run(None, {"samples": samples})
        expected_probabilities = expected["outputs"][probe_name]["probabilities"]
        assert dict(zip(classes, probabilities, strict=True)) == pytest.approx(expected_probabilities, abs=1e-3)


@pytest.mark.parametrize(("name", "labeled"), [("compact-dann", False)])
def test_adapt_returns_model_for_target_device(name, labeled, scenes_manifest, tmp_path):
    """Without labels, `adapt` depends on the `witness.*` tensors as well as the network's."""
    pytest.importorskip("torch")
    model, _ = load_fixture(name)
    sample_path = write_device_manifest(scenes_manifest, "watch", tmp_path / "sample.csv", labeled=labeled)
    adapted_model = hearabouts.adapt(model, sample_path, unlabelled=not labeled)
    assert adapted_model.info()["adapted"]["device"] == "watch"
    labeled_path = write_device_manifest(scenes_manifest, "watch", tmp_path / "labeled.csv")
    assert count_correct(adapted_model, labeled_path) > count_correct(model, labeled_path)


def count_correct(model, manifest_path):
    with manifest_path.open(encoding="utf-8") as file:
        return sum(model.predict(row["file"]).label == row["label"] for row in csv.DictReader(file))
