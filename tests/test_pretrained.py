"""The `pretrained` recipe on YAMNet. These need only the plain install, and skip without YAMNet's file."""

import hashlib
import logging
import socket
import subprocess
import sys
import threading
import zipfile
from copy import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import onnx
import pytest
from helpers import read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.data.synthetic import generate_ambience
from hearabouts.encoders import yamnet
from hearabouts.encoders.files import DIRECTORY_VARIABLE, EncoderFile
from hearabouts.errors import ModelError, UsageError
from hearabouts.execution.job import Job
from hearabouts.frontend.mel import iter_mel_energies
from hearabouts.inference.runtime import OnnxEncoder, start_session

CONTENT = bytes(range(256)) * 40
TFLITE_LOG_MEL_INDEX, TFLITE_FIRST_CONVOLUTION_OUTPUT_INDEX = 25, 35  # Each later output is three tensors further.


@pytest.fixture
def published_file(tmp_path, monkeypatch):
    """An encoder file whose first address is missing from a loopback server, and whose second one is served."""
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "encoders"))
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "served.bin").write_bytes(CONTENT)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{name}" for name in ("moved.bin", "served.bin"))
        yield EncoderFile("encoder.bin", len(CONTENT), hashlib.sha256(CONTENT).hexdigest(), urls)
        server.shutdown()


def test_encoder_file_is_downloaded_once(published_file, tmp_path):
    assert published_file.read_content() == CONTENT
    (tmp_path / "served.bin").unlink()
    assert published_file.read_content() == (tmp_path / "encoders/encoder.bin").read_bytes() == CONTENT


@pytest.mark.parametrize("content", [b"<html>Log in</html>", CONTENT + b"x", CONTENT[::-1]], ids=len)
def test_encoder_file_with_wrong_checksum_is_neither_saved_nor_used(published_file, tmp_path, content):
    (tmp_path / "served.bin").write_bytes(content)
    with pytest.raises(ModelError, match="the server sent another file"):
        replace(published_file, urls=published_file.urls[1:]).read_content()
    assert not (tmp_path / "encoders").exists()
    (tmp_path / "encoders").mkdir()
    (tmp_path / "encoders/encoder.bin").write_bytes(content)
    with pytest.raises(ModelError, match="is damaged or another version"):
        published_file.read_content()


def test_train_offline_without_encoder_names_both_remedies(
    run_cli, published_file, scenes_manifest, tmp_path, monkeypatch
):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/yamnet.tflite"
        monkeypatch.setattr(yamnet, "FILE", replace(yamnet.FILE, urls=(url,)))
        result = run_cli("train", scenes_manifest, "--recipe", "pretrained", "--out", tmp_path / "m.hear")
    assert result.status == 1
    assert all(remedy in result.err.splitlines()[-1] for remedy in ("with a connection", url, DIRECTORY_VARIABLE))


@pytest.mark.parametrize("scene", ["park", "tram"])
def test_yamnet_frontend_and_layers_match_litert(yamnet_directory, scene):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    samples = generate_ambience(scene, 1, 16_000, np.random.default_rng(0)).astype(np.float32)[:15_600]
    interpreter = litert.Interpreter(
        str(yamnet_directory / yamnet.FILE.name),
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, samples)
    interpreter.invoke()
    # YAMNet's frames start at the first sample, whereas the front end's are centered on it.
    energies = np.concatenate(list(iter_mel_energies([np.pad(samples, (120, 0))], yamnet.FRONTEND)))[2:98]
    # Its triangles are straight in mels and not in hertz. The tolerance is a third of its own input's rounding step.
    np.testing.assert_allclose(np.log(energies + 1e-3), interpreter.get_tensor(TFLITE_LOG_MEL_INDEX), atol=0.016)

    graph = onnx.load_from_string(yamnet.Yamnet(yamnet.FRONTEND).build_graph(96, Job()).graph)
    output_names = [f"maps_{index + 1}" for index in yamnet.POOLED_LAYER_INDICES]
    layers = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(graph)).extract_model(["normalized"], output_names)
    outputs = start_session(layers.SerializeToString()).run(None, {"normalized": energies[None]})
    for layer_index, maps in zip(yamnet.POOLED_LAYER_INDICES, outputs, strict=True):
        tensor_index = TFLITE_FIRST_CONVOLUTION_OUTPUT_INDEX + 3 * layer_index
        scale, zero_point = interpreter.get_tensor_details()[tensor_index]["quantization"]
        expected = (interpreter.get_tensor(tensor_index).astype(float) - zero_point).transpose(0, 3, 1, 2) * scale
        # LiteRT rounds every layer's output to 8 bits.
        assert np.linalg.norm(maps - expected) < 0.06 * np.linalg.norm(expected), layer_index


@pytest.mark.parametrize("frame_count", [16, 51, 250])
def test_yamnet_embedding_does_not_depend_on_level(yamnet_directory, frame_count):
    encoder = OnnxEncoder(yamnet.Yamnet(yamnet.FAST_FRONTEND).build_graph(frame_count, Job()).graph)
    windows = np.random.default_rng(0).lognormal(size=(2, frame_count, 64)).astype(np.float32)
    expected = encoder.encode_windows(windows)["embedding"]
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    for gain in (1e-12, 1e25):
        np.testing.assert_allclose(encoder.encode_windows(windows * np.float32(gain))["embedding"], expected, atol=0.02)


@pytest.fixture(scope="module")
def pretrained_model_path(yamnet_directory, scenes_manifest, tmp_path_factory):
    """Trained and exported by a process in which importing torch fails."""
    path = tmp_path_factory.mktemp("pretrained") / "scenes.hear"
    code = (
        "import sys; sys.modules['torch'] = None; import hearabouts; data, path = sys.argv[1:]; "
        "model = hearabouts.train(data, 'pretrained', epochs=96, out=path); hearabouts.export(model, path + '.onnx')"
    )
    subprocess.run([sys.executable, "-c", code, scenes_manifest, path], check=True)
    return path


def test_train_pretrained_without_torch_is_accurate_on_unseen_devices(
    pretrained_model_path, scenes_manifest, monkeypatch, tmp_path
):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))  # The saved model needs no encoder file.
    evaluation = hearabouts.evaluate(pretrained_model_path, scenes_manifest)
    assert min(evaluation.devices[device].accuracy for device in evaluation.unseen_devices) > 0.85
    assert hearabouts.load(pretrained_model_path).card.calibration.clips == 60


def test_pretrained_model_and_export_hold_encoder_license(run_cli, pretrained_model_path):
    with zipfile.ZipFile(pretrained_model_path) as archive:
        license_text = archive.read("LICENSE.txt").decode()
    assert "TERMS AND CONDITIONS FOR USE, REPRODUCTION, AND DISTRIBUTION" in license_text
    assert "Google" in run_cli("info", pretrained_model_path).out
    metadata = onnx.load(f"{pretrained_model_path}.onnx").metadata_props
    assert {entry.key: entry.value for entry in metadata}["license"] == license_text


def test_train_pretrained_resumes_and_gives_same_model(yamnet_directory, scenes_manifest, tmp_path, monkeypatch):
    encode_windows, window_counts = OnnxEncoder.encode_windows, []

    def count_windows(encoder, windows):
        window_counts.append(len(windows))
        return encode_windows(encoder, windows)

    def interrupt_encoding(progress):
        if progress.stage == "Encoding" and progress.completed >= 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(OnnxEncoder, "encode_windows", count_windows)
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path))
    train = partial(hearabouts.train, scenes_manifest, "pretrained", epochs=48, settings=["seconds=0.4"])
    expected, total_window_count = train(), sum(window_counts)
    with pytest.raises(KeyboardInterrupt):
        train(progress=interrupt_encoding)
    first_path, *other_paths = sorted(tmp_path.glob("checkpoints/*.npz"))
    for path in other_paths:
        path.write_bytes(path.read_bytes()[:-100])
    window_counts.clear()
    assert train().digest == expected.digest
    assert total_window_count - 64 <= sum(window_counts) < total_window_count
    assert not first_path.exists()


def test_train_pretrained_validates_like_evaluate_and_skips_unlabeled_clips(
    yamnet_directory, scenes_manifest, tmp_path, caplog
):
    rows = [
        {**row, "split": row["split"].replace("test", "validation"), "label": row["label"] * (index % 7 > 0)}
        for index, row in enumerate(read_manifest_rows(scenes_manifest))
    ]
    settings = ["network=pretrained", "seconds=0.4", "calibrate=false", "mixup_alpha=1"]
    with caplog.at_level(logging.WARNING, "hearabouts"):
        model = hearabouts.train(write_manifest_rows(tmp_path / "m.csv", rows), epochs=1, settings=settings)
    assert "does not use the augmentation mixup_alpha" in caplog.text
    validation_rows = [{**row, "split": "test"} for row in rows if row["split"] == "validation" and row["label"]]
    evaluation = hearabouts.evaluate(model, write_manifest_rows(tmp_path / "test.csv", validation_rows))
    assert (model.card.validation.accuracy, model.card.validation.log_loss) == pytest.approx(
        (evaluation.accuracy, evaluation.log_loss)
    )
    assert model.card.training_clips == sum(row["split"] == "train" and bool(row["label"]) for row in rows)


def test_load_recipe_refuses_method_that_trains_frozen_encoder():
    with pytest.raises(UsageError, match="frozen; set method=probe"):
        hearabouts.load_recipe("mcd", ["network=pretrained"])
