import json
import subprocess
import sys
import zipfile
from copy import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import soxr
from helpers import encode_audio, generate_noise
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.errors import AudioError, ModelError, UsageError


@pytest.fixture(scope="module")
def park_audio(park_audio_path):
    return soundfile.read(park_audio_path, dtype="float32")


def get_probabilities(prediction):
    return np.array(list(prediction.probabilities.values()))


def test_load_saved_model_gives_same_prediction(model, model_path, park_audio_path, park_audio):
    prediction = hearabouts.load(model_path).predict(park_audio_path)
    assert prediction == model.predict(park_audio_path)
    assert (prediction.label, prediction.start, prediction.end) == ("park", 0, 1.5)
    assert get_probabilities(prediction).sum() == pytest.approx(1)
    assert model.predict(park_audio[0], sample_rate=park_audio[1]).probabilities == prediction.probabilities


def test_embed_same_scene_is_closer_than_other_scene(model, park_audio_path):
    embedding, same_scene_embedding, other_scene_embedding = (
        model.embed(park_audio_path.with_name(f"{name}-studio.wav")) for name in ("park-3", "park-7", "tram-3")
    )
    assert np.linalg.norm(embedding - same_scene_embedding) < np.linalg.norm(embedding - other_scene_embedding)


@pytest.mark.parametrize(("gain", "offset"), [(1e-4, 0), (1e3, 0), (0.1, 0.4), (2**31, 0)])
@pytest.mark.parametrize("sample_rate", [32_000, 48_000])
def test_predict_is_invariant_to_gain_and_offset(model, park_audio, gain, offset, sample_rate):
    samples = soxr.resample(park_audio[0], park_audio[1], sample_rate)
    actual, expected = model.predict(samples * gain + offset, sample_rate), model.predict(samples, sample_rate)
    np.testing.assert_allclose(get_probabilities(actual), get_probabilities(expected), atol=1e-3)


def test_predict_lossy_copy_keeps_label(model, park_audio, tmp_path):
    assert model.predict(encode_audio(tmp_path / "walk.m4a", *park_audio, "ipod", "aac")).label == "park"


@pytest.mark.parametrize("level", [0, 0.25])
def test_predict_silence_has_no_label(model, level):
    assert model.predict(np.full(96_000, level, float), 48_000) == hearabouts.Prediction(
        None, 0, 2, None, None, None, status="silence"
    )


@pytest.mark.parametrize("sample_rate", [32_000, 44_100])
def test_predict_offset_step_in_silence_has_no_label(model, sample_rate):
    assert model.predict(np.repeat([0.0, 0.4], 3 * sample_rate), sample_rate).label is None


@pytest.mark.parametrize("scene", ["cafe", "park", "rain", "street", "tram"])
def test_predict_partly_silent_audio_labels_nonsilent_frames(model, park_audio_path, scene):
    samples, sample_rate = soundfile.read(park_audio_path.with_name(f"{scene}-1-studio.wav"))
    assert model.predict(np.pad(samples, (round(7.3 * sample_rate), 20 * sample_rate)), sample_rate).label == scene


def test_predict_short_clip_raises_only_below_min_duration(model, park_audio_path):
    samples, sample_rate = soundfile.read(park_audio_path.with_name("rain-1-studio.wav"))
    assert model.predict(samples[: sample_rate // 2], sample_rate).label == "rain"
    with pytest.raises(AudioError, match=r"lasts only 0.100 s; use at least 0.25 s"):
        model.predict(samples[: sample_rate // 10], sample_rate)


def test_predict_samples_without_sample_rate_raises_usage_error(model, park_audio):
    with pytest.raises(UsageError, match="sample_rate"):
        model.predict(park_audio[0])


def test_save_writes_six_members_without_local_paths(model_path):
    with zipfile.ZipFile(model_path) as archive:
        assert archive.namelist() == [
            "card.json",
            "encoder.onnx",
            "head.safetensors",
            "detector.safetensors",
            "weights.safetensors",
            "LICENSE.txt",
        ]
    assert b".py" not in model_path.read_bytes()


def copy_with_card_changes(source, target, **changes):
    with zipfile.ZipFile(source) as source_archive, zipfile.ZipFile(target, "w") as target_archive:
        for name in source_archive.namelist():
            content = source_archive.read(name)
            target_archive.writestr(name, json.dumps(json.loads(content) | changes) if name == "card.json" else content)
    return target


def test_load_newer_format_asks_for_upgrade(model_path, tmp_path):
    with pytest.raises(ModelError, match="newer release; upgrade"):
        hearabouts.load(copy_with_card_changes(model_path, tmp_path / "new.hear", format_version=3, classes=None))


def test_load_card_inconsistent_with_network_raises_model_error(model_path, tmp_path):
    with pytest.raises(ModelError, match="damaged"):
        hearabouts.load(copy_with_card_changes(model_path, tmp_path / "odd.hear", classes=["a", "b"]))


@given(position_fraction=st.floats(0.001, 0.99), is_truncated=st.booleans())
def test_load_damaged_file_raises_model_error(model_path, tmp_path, position_fraction, is_truncated):
    content = bytearray(model_path.read_bytes())
    offset = int(position_fraction * len(content))
    content[offset] ^= 0x55
    (tmp_path / "bad.hear").write_bytes(content[:offset] if is_truncated else content)
    with pytest.raises(ModelError, match=r"bad.hear: .*damaged"):
        hearabouts.load(tmp_path / "bad.hear")


def test_predict_with_failing_encoder_raises_model_error(park_audio_path):
    model = hearabouts.load(Path(__file__).parent / "fixtures" / "format-1.hear")
    frame_count, band_count = model.card.windowing.frames, model.card.frontend.bands
    invalid_graph = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        broken (float[n, {frame_count}, {band_count}] energies) => (float[m, 5] logits, float[m, 7] embedding) {{
            fives = Constant<value_ints = [-1, 5]>()
            sevens = Constant<value_ints = [-1, 7]>()
            logits = Reshape(energies, fives)
            embedding = Reshape(energies, sevens)
        }}""")
    with pytest.raises(ModelError, match="damaged"):
        hearabouts.Model(replace(model.artifacts, encoder=invalid_graph.SerializeToString())).predict(park_audio_path)


def test_save_failure_keeps_existing_file(model, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model.hear").write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"model\.hear"):
        model.save(tmp_path / "model.hear", overwrite=True)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("model.hear", b"earlier")]


def test_predict_opens_no_socket_and_disables_telemetry(model_path, park_audio_path):
    script = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def check_event(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "socket.sendto")
    assert event != "import" or arguments[0] != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.addaudithook(check_event)
import hearabouts
print(hearabouts.load({str(model_path)!r}).predict({str(park_audio_path)!r}).label)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "park\n"


WITHOUT_TORCH_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxscript"]))
from hearabouts.cli import main
model, data, clip, out = sys.argv[1:]
commands = [["predict", model, clip], ["evaluate", model, data], ["check", data], ["recipes", "mcd"]]
commands[0] += ["--timeline"]
print([main(command) for command in [*commands, ["train", data, "--out", out]]])
"""


def test_cli_without_torch_fails_only_for_training(model_path, scenes_manifest, park_audio_path, tmp_path):
    command = [
        sys.executable,
        "-c",
        WITHOUT_TORCH_SCRIPT,
        model_path,
        scenes_manifest,
        park_audio_path,
        tmp_path / "m.hear",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.endswith("[0, 0, 0, 0, 1]\n")
    assert 'pip install ".[train]"' in result.stderr


def test_predict_accepts_channels_first_array_if_channel_is_selected():
    model, channels = hearabouts.load("starter"), np.stack([generate_noise(seed=seed) for seed in range(4)])
    assert model.predict(channels, 16_000, channel=2) == model.predict(channels[1], 16_000)
