import json
from copy import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.signal
import soundfile
from helpers import read_manifest_rows, write_audio, write_manifest_rows
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.data.synthetic import generate_ambience
from hearabouts.deployment import standalone_graph
from hearabouts.deployment.graph_text import append_constants
from hearabouts.deployment.spectrum_graph import append_power_spectra
from hearabouts.errors import HearaboutsError, ModelError
from hearabouts.frontend.settings import FrontEnd


def export_and_start_session(model, path, **options):
    hearabouts.export(model, path, **options)
    return onnxruntime.InferenceSession(path)


@pytest.fixture(scope="module")
def export_path(model, tmp_path_factory):
    hearabouts.export(model, path := tmp_path_factory.mktemp("export") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def exported_models(model, export_path, baseline_model, tmp_path_factory):
    """Pairs of a model and the session of its export, which cover every branch of the front end and the windowing."""
    card = model.card
    modified_card = replace(
        card,
        frontend=replace(card.frontend, pre_emphasis=0.97, window_size=901, padding="reflect"),
        windowing=replace(card.windowing, hop=30, keep_silence=True),
    )
    models = [baseline_model, hearabouts.Model(replace(model.artifacts, card=modified_card))]
    return [(model, onnxruntime.InferenceSession(export_path))] + [
        (variant, export_and_start_session(variant, tmp_path_factory.mktemp("export") / "model.onnx"))
        for variant in models
    ]


@given(st.integers(0, 2), st.floats(0.3, 6), st.floats(0, 1), st.floats(0, 3))
def test_export_gives_same_probabilities_as_model(exported_models, model_index, seconds, gap_position, gap_seconds):
    model, session = exported_models[model_index]
    sample_rate = int(session.get_modelmeta().custom_metadata_map["sample_rate"])
    samples = generate_ambience("cafe", seconds, sample_rate, np.random.default_rng(0)).astype(np.float32)
    samples = np.insert(samples, int(gap_position * len(samples)), np.zeros(int(gap_seconds * sample_rate)))
    expected = model.predict(samples, sample_rate).probabilities
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(expected)
    np.testing.assert_allclose(session.run(None, {"samples": samples})[0], list(expected.values()), atol=2e-3)


@given(st.lists(st.sampled_from([32, 45, 64, 96, 127, 400, 512, 1023]), min_size=3, max_size=3), st.integers(1, 3000))
def test_power_spectra_graph_equals_numpy_fft(sizes, length):
    hop_size, window_size, fft_size = sorted(sizes)
    graph = onnx.parser.parse_graph("spectra (float[n] padded) => (float[frame_count, column_count] power) {}")
    append_constants(graph, {"zero": 0, "axis_0": [0], "axis_1": [1], "window_size": window_size, "length": length})
    bins = append_power_spectra(graph, FrontEnd(fft_size=fft_size, window_size=window_size, hop_size=hop_size))
    proto = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10)
    samples = np.random.default_rng(length).standard_normal(length + window_size, np.float32)
    (power,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"padded": samples})
    frames = np.lib.stride_tricks.sliding_window_view(samples, window_size)[:length:hop_size]
    expected = np.abs(np.fft.fft(frames * scipy.signal.get_window("hann", window_size), fft_size)) ** 2
    assert set(bins) >= set(range(fft_size // 2 + 1))
    np.testing.assert_allclose(power, expected[:, bins], rtol=1e-4, atol=1e-6 * window_size)


def test_export_with_int8_is_smaller_and_gives_same_labels(model, export_path, scenes_manifest, tmp_path):
    session = export_and_start_session(model, tmp_path / "int8.onnx", int8=True)
    tensors = onnx.load(tmp_path / "int8.onnx").graph.initializer
    int8_weight_count = sum(np.prod(tensor.dims) for tensor in tensors if tensor.data_type == onnx.TensorProto.INT8)
    assert int8_weight_count > 0.95 * model.card.parameters
    int8_bytes, default_bytes = (path.stat().st_size for path in (tmp_path / "int8.onnx", export_path))
    assert int8_bytes < default_bytes - 0.8 * int8_weight_count
    for row in read_manifest_rows(scenes_manifest)[::6]:
        (probabilities,) = session.run(["probabilities"], {"samples": soundfile.read(row["file"], dtype="float32")[0]})
        assert model.classes[probabilities.argmax()] == model.predict(row["file"]).label


def test_export_uses_only_standard_operators_and_gives_zeros_for_silence(exported_models, export_path):
    assert not exported_models[0][1].run(None, {"samples": np.zeros(50_000, np.float32)})[0].any()
    assert {node.domain for node in onnx.load(export_path).graph.node} == {""}


def test_export_that_fails_verification_writes_no_file(model, tmp_path, monkeypatch):
    build_mel_filters = standalone_graph.build_mel_filters
    monkeypatch.setattr(standalone_graph, "build_mel_filters", lambda frontend: build_mel_filters(frontend)[:, ::-1])
    with pytest.raises(ModelError, match="disagrees"):
        hearabouts.export(model, tmp_path / "wrong.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_calibration", [False, True])
def test_loaded_export_gives_the_results_of_its_own_graph(
    model, export_path, scenes_manifest, tmp_path, has_calibration
):
    path = export_path
    if has_calibration:
        hearabouts.export(model, path := tmp_path / "model.onnx", calibration_data=scenes_manifest)
    session = onnxruntime.InferenceSession(path)
    assert ("QLinearConv" in {node.op_type for node in onnx.load(path).graph.node}) == has_calibration
    assert session.get_modelmeta().custom_metadata_map["model_digest"] == hearabouts.load(path).digest == model.digest
    outcomes = hearabouts.evaluate(path, scenes_manifest).outcomes
    expected = [
        session.run(None, {"samples": soundfile.read(clip.file, dtype="float32")[0]})[0] for clip in outcomes.clips
    ]
    np.testing.assert_allclose(outcomes.probabilities, expected, atol=0.02 if has_calibration else 1e-3)


@pytest.mark.parametrize("tensor_name", ["window/head_bias", "analysis_window"])
def test_altered_export_is_not_scored_as_the_original(export_path, scenes_manifest, tmp_path, tensor_name):
    graph, path = onnx.load(export_path), tmp_path / "model.onnx"
    tensor = next(tensor for tensor in graph.graph.initializer if tensor.name == tensor_name)
    values = np.random.default_rng(0).normal(0, 50, tensor.dims).astype(np.float32)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor_name))
    onnx.save(graph, path)
    if tensor_name == "analysis_window":
        with pytest.raises(ModelError, match="front end differs"):
            hearabouts.load(path)
    else:
        assert hearabouts.evaluate(path, scenes_manifest).accuracy < 0.5


def test_exported_specialist_recognizes_its_training_clips(model, scenes_manifest, tmp_path):
    specialist = hearabouts.Model(model.artifacts.add_specialist("phone", model.artifacts)).select_specialist("phone")
    hearabouts.export(specialist, path := tmp_path / "phone.onnx")
    rows = [row | {"split": "test"} for row in read_manifest_rows(scenes_manifest) if row["split"] == "train"]
    assert hearabouts.evaluate(path, write_manifest_rows(tmp_path / "train.csv", rows[::12])).is_on_training_clips


@pytest.mark.parametrize("name", ["m.pt", "m.ort", "m.hear", "m.onnx.gz"])
def test_export_refuses_the_suffix_of_another_format(run_cli, tmp_path, name):
    result = run_cli("export", "starter", "--out", tmp_path / name)
    assert (result.status, "end the name in .onnx" in result.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("output_name", ["model.onnx", "model-link.onnx", "recording-link.onnx"])
def test_export_never_replaces_its_model_or_a_recording(tmp_path, output_name):
    hearabouts.load("starter").save(tmp_path / "model.onnx")
    (tmp_path / "model-link.onnx").symlink_to(tmp_path / "model.onnx")
    (tmp_path / "recording-link.onnx").symlink_to(write_audio(tmp_path / "recording.wav"))
    expected = (tmp_path / output_name).read_bytes()
    with pytest.raises(HearaboutsError, match=r"is a (model|recording)"):
        hearabouts.export(hearabouts.load(tmp_path / "model.onnx"), tmp_path / output_name, overwrite=True)
    assert (tmp_path / output_name).read_bytes() == expected


def test_export_replaces_a_foreign_file_only_with_overwrite(run_cli, tmp_path):
    output_path = tmp_path / "m.ONNX"
    output_path.write_text("foreign")
    arguments = ("export", Path(__file__).with_name("fixtures") / "format-1.hear", "--out", output_path)
    assert (run_cli(*arguments).status, output_path.read_text()) == (1, "foreign")
    assert (run_cli(*arguments, "--overwrite").status, run_cli(*arguments).status) == (0, 0)
    assert onnx.load_from_string(output_path.read_bytes()).producer_name == "hearabouts"
