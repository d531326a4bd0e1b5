import re
import runpy
import shutil
import subprocess
import sys
from copy import replace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from conftest import load_or_train_shared_model
from helpers import HAS_C_TOOLS, generate_noise, read_manifest_rows, write_audio, write_manifest_rows
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import hearabouts
from hearabouts.audio.mono import MonoStream
from hearabouts.audio.recording import open_file
from hearabouts.data.synthetic import generate_ambience
from hearabouts.deployment import calibration, litert_conversion, targets
from hearabouts.deployment.c_network import lower_convolutions
from hearabouts.deployment.c_project import render_c_project
from hearabouts.errors import DataError, ModelError, UsageError
from hearabouts.inference.graph_shapes import plan_arena
from hearabouts.inference.runtime import start_session

EMBEDDED_RECIPE = hearabouts.load_recipe("embedded", epochs=60)
SANITIZER_FLAGS = "CFLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
needs_compiler = pytest.mark.skipif(not HAS_C_TOOLS, reason="make or libkissfft-dev is absent")


def load_embedded_model(tmp_path_factory, scenes_manifest):
    """test_docs uses the same model."""
    return load_or_train_shared_model(tmp_path_factory, "embedded", scenes_manifest, EMBEDDED_RECIPE)


@pytest.fixture(scope="module")
def embedded_model(scenes_manifest, tmp_path_factory):
    """Its class names would break C that did not escape them."""
    artifacts = load_embedded_model(tmp_path_factory, scenes_manifest).artifacts
    classes = ('cafe "é" ??/', *artifacts.card.classes[1:])
    return hearabouts.Model(replace(artifacts, card=replace(artifacts.card, classes=classes)))


@pytest.fixture(scope="module")
def project(embedded_model, scenes_manifest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("embedded") / "c"
    hearabouts.export(embedded_model, directory, target="embedded", calibration_data=scenes_manifest)
    return directory


@pytest.fixture(scope="module")
def built_project(project):
    """The project, built with warnings as errors and with both sanitizers."""
    subprocess.run(["make", "-j2", "classify", "test_vectors", SANITIZER_FLAGS], cwd=project, check=True)
    return project


def classify_in_c(directory, samples):
    pcm = np.round(samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()
    output = subprocess.run(directory / "classify", input=pcm, capture_output=True, check=True).stdout
    return [line.split("\t") for line in output.decode().splitlines()], pcm


def assert_c_equals_listen(directory, samples):
    rows, pcm = classify_in_c(directory, samples)
    with (directory / "samples.bin").open("w+b") as stream:
        stream.write(pcm)
        stream.seek(0)
        predictions = list(hearabouts.load(directory).listen(stream, 16_000))
    assert len(predictions) - len(rows) in (0, 1)  # `listen` also ends a stream with a last window.
    for (end, label, *confidence), prediction in zip(rows, predictions, strict=False):
        assert (float(end), label) == (pytest.approx(prediction.end), prediction.display_label)
        assert all(float(value) == pytest.approx(prediction.confidence, abs=0.02) for value in confidence)
    return [label for _, label, *_ in rows]


@needs_compiler
def test_make_test_passes_and_fails_with_a_wrong_vector(built_project, tmp_path):
    assert subprocess.run(["make", "-C", built_project, "test"], check=False).returncode == 0
    for name, stage in (("energies", "front end"), ("network", "network"), ("smoother_output", "smoother")):
        shutil.copytree(built_project / "vectors", tmp_path / "vectors", dirs_exist_ok=True)
        (1.2 * np.fromfile(path := tmp_path / f"vectors/{name}.f32", "<f4")).tofile(path)
        process = subprocess.run(
            built_project / "test_vectors", cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert (process.returncode, f"FAILED {stage}" in process.stdout) == (1, True)


@needs_compiler
def test_c_program_equals_listen_across_scenes_and_silence(built_project, embedded_model):
    rng = np.random.default_rng(1)
    cafe, rain = (generate_ambience(scene, 7, 16_000, rng) for scene in ("cafe", "rain"))
    labels = assert_c_equals_listen(built_project, np.concatenate([cafe, rain, np.zeros(40_000), cafe]) + 1 / 64)
    assert {embedded_model.classes[0], "rain", "(silence)"} <= set(labels)


@needs_compiler
def test_c_program_equals_listen_on_real_clips(built_project, reference_directory):
    paths = sorted(
        path
        for path in (reference_directory / "scenes").rglob("*")
        if path.suffix in (".ogg", ".opus", ".flac", ".wav")
    )
    assert paths
    for path in paths[::40]:
        assert_c_equals_listen(built_project, np.concatenate(list(MonoStream(open_file(path), 16_000))))


@needs_compiler
@pytest.mark.parametrize("amplitude", [0.5 / 32768, 2e-3], ids=["dither", "input_noise"])
def test_c_program_gives_no_scene_for_a_dead_microphone(built_project, amplitude):
    rows, _ = classify_in_c(built_project, 10 * amplitude * generate_noise(4))
    assert {label for _, label, *_ in rows} == {"(unknown)"}


@needs_compiler
def test_c_program_refuses_a_wav_header_and_library_needs_no_heap(built_project, park_audio_path):
    process = subprocess.run(
        built_project / "classify", input=park_audio_path.read_bytes(), capture_output=True, check=False
    )
    assert (process.returncode, process.stdout, b"no file header" in process.stderr) == (1, b"", True)
    symbols = subprocess.check_output(["nm", "-u", built_project / "libhearabouts.a"], text=True)
    assert "kiss_fftr" in symbols
    assert not re.search(r"\b(malloc|calloc|realloc)\b", symbols)


@needs_compiler
def test_c_front_end_matches_vectors_with_other_settings(project, tmp_path):
    exported_model = hearabouts.load(project)
    card = exported_model.card
    options = {
        "window_size": 401,
        "window": "hamming",
        "pre_emphasis": 0.9,
        "padding": "reflect",
        "spectrum": "magnitude",
    }
    card = replace(
        card, frontend=replace(card.frontend, **options), windowing=replace(card.windowing, keep_silence=True)
    )
    exported_model.card = exported_model.predictor.card = card
    (tmp_path / "vectors").mkdir()
    for name, content in render_c_project(exported_model).items():
        (tmp_path / name).write_bytes(content)
    shutil.copy(project / "network.c", tmp_path)
    subprocess.run(["make", "test", "CFLAGS=-O0"], cwd=tmp_path, check=True)


def test_embedded_network_has_fixed_shapes_and_int8_layers_within_memory_limits(project, embedded_model):
    graph = onnx.shape_inference.infer_shapes(onnx.load(project / "network.onnx")).graph
    assert all(
        axis.dim_value for value in (*graph.input, *graph.value_info) for axis in value.type.tensor_type.shape.dim
    )
    operators = [node.op_type for node in graph.node]
    assert (operators.count("QLinearConv"), "Conv" in operators) == (5, False)
    info = hearabouts.load(project).info()
    assert (info["digest"], info["settings"]) == (embedded_model.digest, embedded_model.card.settings)
    arena_bytes = 4 * int(re.search(r"float arena\[(\d+)]", (project / "network.c").read_text())[1])
    assert arena_bytes < info["footprint"]["ram_bytes"] < min(arena_bytes + 50_000, 110_000)
    assert embedded_model.digest in (project / "model.h").read_text()


def test_lowered_convolutions_equal_onnx_reference(project):
    graph = onnx.load(project / "network.onnx")
    inputs = {"energies": np.random.default_rng(0).exponential(size=(1, 50, 64)).astype(np.float32)}
    actual, _ = start_session(lower_convolutions(graph).SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(actual, ReferenceEvaluator(graph).run(None, inputs)[0], atol=1e-3)


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 9), st.integers(0, 9)), max_size=12))
def test_plan_arena_never_overlaps_live_buffers(buffers):
    byte_counts = {str(index): size for index, (size, _, _) in enumerate(buffers)}
    steps = [[str(index) for index, (_, *uses) in enumerate(buffers) if step in uses] for step in range(10)]
    offsets, size = plan_arena(byte_counts, steps)
    for step in range(10):
        owner_counts = np.zeros(size, int)
        for index, (byte_count, *uses) in enumerate(buffers):
            if min(uses) <= step <= max(uses):
                owner_counts[offsets[str(index)] + np.arange(byte_count)] += 1
        assert (owner_counts <= 1).all()


def test_litert_export_computes_in_int8_and_agrees_with_model(embedded_model, scenes_manifest, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    hearabouts.export(embedded_model, path := tmp_path / "model.tflite", calibration_data=scenes_manifest)
    interpreter = Interpreter(str(path))
    types = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    convolutions = [operator for operator in interpreter._get_ops_details() if operator["op_name"] == "CONV_2D"]
    assert [types[operator["inputs"][0]] for operator in convolutions] == [np.int8] * 5
    expected, actual = (hearabouts.evaluate(each, scenes_manifest) for each in (embedded_model, path))
    np.testing.assert_allclose(actual.outcomes.probabilities, expected.outcomes.probabilities, atol=0.06)
    assert hearabouts.load(path).info()["digest"] == embedded_model.digest
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(ModelError, match="damaged"):
        hearabouts.load(path)


def test_litert_metadata_keeps_weights_stored_after_the_flatbuffer(monkeypatch):
    """The quantizer stores a large network's weights that way. Converting one would take too long for a test."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    for name in ("onnx2tf", "litert_quantizer", "litert_quantizer.utils"):
        monkeypatch.setitem(sys.modules, name, Mock())
    add_metadata = runpy.run_path(litert_conversion._SCRIPT_PATH)["add_metadata"]
    network = schema.ModelT(buffers=[schema.BufferT(offset=1024, size=7)])
    content = bytes(flatbuffer_utils.convert_object_to_bytearray(network)).ljust(1024, b"\0") + b"weights"
    buffers = flatbuffer_utils.convert_bytearray_to_object(add_metadata(content, {"key": "text"})).buffers
    assert [(bytes(buffer.data), buffer.offset) for buffer in buffers] == [(b"weights", 0), (b"text", 0)]


def test_embedded_export_refuses_a_large_model_before_reading_data(yamnet_directory, tmp_path):
    with pytest.raises(ModelError, match=r"3,304,000 parameters.* at most 1,000,000; export it as \.tflite"):
        hearabouts.export("sounds", tmp_path / "c", target="embedded", calibration_data=tmp_path / "absent.csv")


@pytest.mark.parametrize("name", ["starter", "sounds"])
def test_load_prefers_an_export_directory_to_the_built_in_name(project, embedded_model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).symlink_to(project)
    assert hearabouts.load(name).digest == embedded_model.digest


def test_export_with_broken_int8_is_refused_with_figures(embedded_model, scenes_manifest, tmp_path, monkeypatch):
    quantize_arithmetic = targets.quantize_arithmetic

    def quantize_coarsely(graph, windows):
        graph = quantize_arithmetic(graph, windows[:8])
        scale_names = {node.input[1] for node in graph.graph.node if node.op_type == "QuantizeLinear"}
        for tensor in (tensor for tensor in graph.graph.initializer if tensor.name in scale_names):
            tensor.CopyFrom(onnx.numpy_helper.from_array(100 * onnx.numpy_helper.to_array(tensor), tensor.name))
        return graph

    monkeypatch.setattr(targets, "quantize_arithmetic", quantize_coarsely)
    with pytest.raises(ModelError, match=r"changes the label of \d+ of 400 held-out windows \(\d+\.\d%\)"):
        hearabouts.export(embedded_model, tmp_path / "c", target="embedded", calibration_data=scenes_manifest)
    assert not list(tmp_path.iterdir())


def test_calibration_refuses_too_little_sound_and_too_few_classes(
    embedded_model, scenes_manifest, tmp_path, monkeypatch
):
    rows = read_manifest_rows(scenes_manifest)  # The new manifest has another column, but no labels.
    rows = [{"file": row["file"], "notes": "wet"} for row in rows if (row["label"], row["split"]) == ("rain", "train")]
    manifest = write_manifest_rows(tmp_path / "rain.csv", rows)
    with pytest.raises(DataError, match="calibration needs 30 s"):
        hearabouts.export(embedded_model, tmp_path / "model.onnx", calibration_data=manifest)
    monkeypatch.setattr(calibration, "_MIN_SOUND_SECONDS", 1)
    with pytest.raises(DataError, match="pass recordings of every class"):
        hearabouts.export(embedded_model, tmp_path / "model.onnx", calibration_data=manifest)


def test_export_keeps_edited_project_files(scenes_manifest, tmp_path, monkeypatch):
    files = {"main.c": b"new", "vectors/samples.f32": b"new"}
    monkeypatch.setattr(targets, "build_embedded_files", lambda *_: files)
    monkeypatch.setattr(calibration, "sample_calibration_windows", Mock())
    (tmp_path / "vectors").mkdir()
    (tmp_path / "vectors/samples.f32").write_text("edited")
    with pytest.raises(hearabouts.HearaboutsError, match="--overwrite"):
        hearabouts.export("starter", tmp_path, target="embedded", calibration_data=scenes_manifest)
    assert not (tmp_path / "main.c").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "embedded", "--out", "c"], "add --calibration-data"),
        (["--out", "m.tflite", "--int8"], "add --calibration-data"),
        (["--out", "m.onnx", "--fold", "1"], "add --calibration-data"),
        (["--target", "embedded", "--out", "m.onnx"], "writes a directory"),
        (["--target", "litert", "--out", "m.onnx"], "end the name in"),
        (["--out", "."], "--target embedded"),
    ],
)
def test_export_invalid_options_are_usage_errors(run_cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = run_cli("export", "starter", *arguments)
    assert (result.status, message in result.err, list(tmp_path.iterdir())) == (2, True, [])


def test_commands_take_an_export_or_say_that_they_need_the_model(run_cli, project, scenes_manifest, tmp_path):
    audio_path = write_audio(tmp_path / "park.wav", generate_ambience("park", 3, 16_000, np.random.default_rng(0)))
    assert "park" in run_cli("predict", project, audio_path, "--closed-set", "--format", "csv").out.split(",")
    assert "export      embedded, int8" in run_cli("info", project).out
    assert run_cli("evaluate", project, scenes_manifest, "--html", tmp_path / "report.html").status == 0
    for arguments in (["predict", project, audio_path, "--out"], ["evaluate", project, scenes_manifest, "--html"]):
        assert "is also an input" in run_cli(*arguments, project / "network.onnx").err
    for arguments in (
        ["adapt", project, scenes_manifest, "--out", tmp_path / "m.hear"],
        ["export", project, "--out", tmp_path / "m.onnx"],
        ["train", scenes_manifest, "--init-from", project, "--out", tmp_path / "m.hear"],
    ):
        result = run_cli(*arguments)
        assert (result.status, "pass the .hear file" in result.err) == (2, True)
    with pytest.raises(UsageError, match="is an export"):
        hearabouts.load(project).embed(audio_path)
