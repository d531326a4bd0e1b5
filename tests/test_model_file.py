import json
import struct
import tracemalloc
import zipfile
from copy import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import generate_noise
from onnx import TensorProto, helper, numpy_helper

import hearabouts
from hearabouts.errors import HearaboutsError, ModelError
from hearabouts.inference.graph_validation import find_unsafe_content
from hearabouts.inference.runtime import start_session

FIXTURE_PATH = Path(__file__).with_name("fixtures") / "format-1.hear"
COMPRESSIONS = [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD]


@pytest.fixture(scope="module")
def tiny_model():
    return hearabouts.load(FIXTURE_PATH)


def write_modified_model(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(FIXTURE_PATH) as source_archive, zipfile.ZipFile(path, "w", compression) as target_archive:
        for name in source_archive.namelist():
            target_archive.writestr(name, members.get(name) or source_archive.read(name))
    return path


def iter_field_paths(descriptor, target_name, visited_fields=()):
    """Yield each sequence of distinct fields that leads to a message of type `target_name` in ONNX's own schema."""
    for field in descriptor.fields:
        if field.message_type and field not in visited_fields:
            if field.message_type.name == target_name:
                yield (*visited_fields, field)
            else:
                yield from iter_field_paths(field.message_type, target_name, (*visited_fields, field))


def create_nested_message(root, fields):
    for field in fields:
        root = getattr(root, field.name).add() if field.is_repeated else getattr(root, field.name)
    return root


def test_find_unsafe_content_detects_external_data_wherever_the_schema_allows_a_tensor():
    field_paths = list(iter_field_paths(onnx.ModelProto.DESCRIPTOR, "TensorProto"))
    assert len(field_paths) > 50
    for fields in field_paths:
        graph = onnx.ModelProto()
        tensor = create_nested_message(graph, fields)
        tensor.data_location = TensorProto.DEFAULT
        is_sparse = fields[-1].containing_type.name == "SparseTensorProto"
        assert find_unsafe_content(graph.SerializeToString()) == ("a sparse tensor" if is_sparse else None)
        tensor.data_location = TensorProto.EXTERNAL
        assert find_unsafe_content(graph.SerializeToString())


def test_load_refuses_external_data_that_onnxruntime_would_read(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = onnx.load_from_string(tiny_model.artifacts.encoder)
    onnx.save(graph, "network.onnx", save_as_external_data=True, location="weights.bin", size_threshold=256)
    assert Path("weights.bin").stat().st_size
    write_modified_model("external.hear", {"network.onnx": Path("network.onnx").read_bytes()})
    with pytest.raises(ModelError, match=r"external\.hear: its ONNX graph has external data"):
        hearabouts.load("external.hear")


def test_load_refuses_nonstandard_operators(tiny_model, tmp_path):
    graph = onnx.load_from_string(tiny_model.artifacts.encoder)
    graph.graph.node.append(
        helper.make_node("EPContext", [], ["unused"], domain="com.microsoft", embed_mode=0, ep_cache_context="a.bin")
    )
    with pytest.raises(ModelError, match="outside the ONNX standard"):
        hearabouts.load(write_modified_model(tmp_path / "m.hear", {"network.onnx": graph.SerializeToString()}))


def test_start_session_refuses_the_ort_format(tiny_model, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "network.ort"), 4
    onnxruntime.InferenceSession(tiny_model.artifacts.encoder, options)
    with pytest.raises(Exception, match="protobuf"):
        start_session((tmp_path / "network.ort").read_bytes())


def test_load_refuses_session_options_in_the_graph(tiny_model, tmp_path):
    graph = onnx.load_from_string(tiny_model.artifacts.encoder)
    helper.set_model_props(graph, {"ort_config": json.dumps({"session_options": {"enable_profiling": 1}})})
    with pytest.raises(ModelError, match="options for onnxruntime"):
        hearabouts.load(write_modified_model(tmp_path / "m.hear", {"network.onnx": graph.SerializeToString()}))


@pytest.mark.parametrize("is_size_understated", [False, True])
def test_load_refuses_a_decompression_bomb_without_expanding_it(tmp_path, is_size_understated):
    path = write_modified_model(tmp_path / "m.hear", {"weights.safetensors": bytes(20_000_000)}, zipfile.ZIP_ZSTANDARD)
    if is_size_understated:
        path.write_bytes(path.read_bytes().replace(struct.pack("<I", 20_000_000), struct.pack("<I", 1000)))
    with pytest.raises(ModelError, match="damaged" if is_size_understated else "would expand"):
        tracemalloc.start()
        try:
            hearabouts.load(path)
        finally:
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    assert peak_bytes < 2_000_000


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_load_opens_a_compressed_model_and_reports_damage(tiny_model, tmp_path, compression):
    path = write_modified_model(tmp_path / "m.hear", {}, compression)
    assert hearabouts.load(path).artifacts == tiny_model.artifacts
    content = path.read_bytes()
    for offset in np.linspace(60, len(content) - 300, 8, dtype=int):
        path.write_bytes(content[:offset] + b"\xff" * 40 + content[offset + 40 :])
        with pytest.raises(ModelError, match=r"m\.hear: .*damaged"):
            hearabouts.load(path)


def test_load_git_lfs_pointer_prints_remedy(run_cli, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 280000\n"
    (tmp_path / "m.hear").write_text(pointer)
    result = run_cli("info", tmp_path / "m.hear")
    assert (result.status, result.err.count("\n"), "git lfs pull" in result.err) == (1, 1, True)


@pytest.mark.parametrize("fault", [None, "class_count", "row_count", "logits", "embedding"])
def test_predict_refuses_outputs_that_contradict_the_card(tiny_model, fault):
    """The output shapes depend on the input's values, so they are known only at run time."""
    card, class_count = tiny_model.card, len(tiny_model.classes)
    graph = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        network (float[n, {card.windowing.frames}, {card.frontend.bands}] energies)
            => (float[n, {class_count}] logits, float[n, 4] embedding) {{
            minimum = ReduceMin<keepdims = 0>(energies)
            zero = Sub(minimum, minimum)
            integer_zero = Cast<to = 7>(zero)
            shape = Add(logits_shape, integer_zero)
            logits = Expand(logits_value, shape)
            embedding = Identity(embedding_value)
        }}""")
    constants = {
        "logits_shape": np.array([1 + (fault == "row_count"), class_count + (fault == "class_count")], np.int64),
        "logits_value": np.array(np.nan if fault == "logits" else 1, np.float32),
        "embedding_value": np.full((1, 4), np.inf if fault == "embedding" else 1, np.float32),
    }
    graph.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    model = hearabouts.Model(replace(tiny_model.artifacts, encoder=graph.SerializeToString()))
    if fault is None:
        assert model.predict(generate_noise(0.3), 16_000).confidence == pytest.approx(1 / class_count)
    else:
        with pytest.raises(ModelError, match="shaped" if fault.endswith("count") else "NaN"):
            model.predict(generate_noise(0.3), 16_000)


def test_save_replaces_only_a_model(tiny_model, tmp_path):
    (tmp_path / "notes").write_text("notes")
    with pytest.raises(HearaboutsError, match="--overwrite"):
        tiny_model.save(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "notes"
    hearabouts.load("starter").save(tmp_path / "m.hear")
    tiny_model.save(tmp_path / "m.hear")
    assert hearabouts.load(tmp_path / "m.hear").digest == tiny_model.digest
