import io
import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from itertools import groupby, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from helpers import generate_noise

import hearabouts
from hearabouts.audio import live
from hearabouts.audio.blocks import regroup_chunks
from hearabouts.cli import listen as listen_command
from hearabouts.data.synthetic import generate_ambience
from hearabouts.errors import AudioError

MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"


@pytest.fixture(scope="module")
def small_model():
    return hearabouts.load(MODEL_PATH)


def encode_raw_samples(samples, sample_rate, subtype="PCM_16"):
    soundfile.write(buffer := io.BytesIO(), samples, sample_rate, subtype, "LITTLE", "RAW")
    return buffer.getvalue()


def stack_predictions(predictions):
    return np.array([[prediction.start, prediction.end, prediction.confidence or 0] for prediction in predictions])


class ShortReadStream(io.BytesIO):
    def read1(self, size):
        return super().read1(min(size, 1001))


@pytest.mark.parametrize(
    ("sample_rate", "encoding", "subtype"),
    [(48_000, "s24le", "PCM_24"), (44_100, "s16le", "PCM_16"), (8000, "f32le", "FLOAT")],
)
def test_listen_stream_equals_windows_of_file(small_model, tmp_path, sample_rate, encoding, subtype):
    rng = np.random.default_rng(0)
    stereo = np.stack(
        [
            generate_ambience("park", 14.3, sample_rate, rng) + 0.1,
            generate_ambience("tram", 14.3, sample_rate, rng) / 20,
        ],
        axis=1,
    )
    stereo[round(7.5 * sample_rate) :, 0] = 0
    soundfile.write(tmp_path / "same.wav", stereo, sample_rate, subtype)
    predictions = list(
        small_model.listen(
            ShortReadStream(encode_raw_samples(stereo, sample_rate, subtype) + b"\0"),
            sample_rate,
            encoding=encoding,
            channels=2,
            smoothing=0,
        )
    )
    actual, expected = stack_predictions(predictions), stack_predictions(small_model.windows(tmp_path / "same.wav"))
    np.testing.assert_allclose(actual[:, :2], expected[:, :2])
    # A file changes to the other channel at the start of a second, and live audio at its end.
    is_comparable = (expected[:, 1] <= 7) | (expected[:, 0] > 9)
    np.testing.assert_allclose(actual[is_comparable], expected[is_comparable], atol=1e-5)
    assert predictions[-1].end == pytest.approx(14.3)


@pytest.mark.parametrize(("sample_rate", "max_delay"), [(32_000, 0), (48_000, 0), (44_100, 0.03)])
def test_listen_yields_each_window_with_its_last_sample(small_model, sample_rate, max_delay):
    stream = ShortReadStream(
        encode_raw_samples(generate_ambience("park", 6, sample_rate, np.random.default_rng(0)), sample_rate)
    )
    delays = [stream.tell() / 2 / sample_rate - window.end for window in small_model.listen(stream, sample_rate)]
    assert len(delays) > 5
    assert max(delays) <= max_delay + 1001 / 2 / sample_rate


def test_listen_stream_shorter_than_a_window_gives_one_prediction(small_model):
    samples = generate_ambience("park", 0.4, 32_000, np.random.default_rng(0)).astype("<f4")
    (prediction,) = small_model.listen(ShortReadStream(samples.tobytes()), 32_000, encoding="f32le")
    assert prediction.probabilities == pytest.approx(small_model.predict(samples, 32_000).probabilities, abs=1e-5)


def test_listen_smoothing_ignores_a_burst_and_follows_a_change(model):
    rng = np.random.default_rng(0)
    parts = [
        generate_ambience(scene, seconds, 32_000, rng)
        for scene, seconds in (("park", 8), ("rain", 1.5), ("park", 8.5), ("rain", 9))
    ]
    raw_bytes = encode_raw_samples(np.concatenate(parts), 32_000)
    plain, smoothed = (
        list(model.listen(io.BytesIO(raw_bytes), 32_000, closed_set=True, **options))
        for options in ({"smoothing": 0}, {})
    )
    assert "rain" in {window.label for window in plain if window.end < 18}
    assert [label for label, _ in groupby(window.label for window in smoothed)] == ["park", "rain"]
    assert 18 < next(window.end for window in smoothed if window.label == "rain") <= 23
    assert all(window.confidence == max(window.probabilities.values()) for window in smoothed)


@pytest.mark.parametrize("onset", [6.05, 6.5, 6.95])
def test_listen_gives_no_other_scene_when_the_microphone_dies(model, onset):
    samples = np.concatenate(
        [generate_ambience("park", onset, 32_000, np.random.default_rng(0)), 3e-4 * generate_noise(6, 32_000)]
    )
    windows = list(
        model.listen(ShortReadStream(samples.astype("<f4").tobytes()), 32_000, encoding="f32le", closed_set=True)
    )
    assert [label for label, _ in groupby(window.display_label for window in windows)] == ["park", "(no signal)"]


def test_listen_command_writes_lines_before_stdin_closes(small_model, park_audio_path):
    samples, sample_rate = soundfile.read(park_audio_path)
    arguments = [sys.executable, "-m", "hearabouts", "listen", MODEL_PATH, "--rate", str(sample_rate)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(encode_raw_samples(np.resize(samples, 2 * sample_rate), sample_rate))
        process.stdin.flush()
        first_prediction = json.loads(process.stdout.readline())
        process.stdin.close()
        assert process.wait() == 0
    assert first_prediction["probabilities"] == pytest.approx(
        next(small_model.windows(park_audio_path)).probabilities, abs=5e-3
    )


def test_listen_stream_with_file_header_raises_audio_error(small_model, park_audio_path):
    with park_audio_path.open("rb") as file, pytest.raises(AudioError, match="file header"):
        next(small_model.listen(file, 32_000))


@pytest.fixture
def microphone(monkeypatch):
    """A fake `sounddevice` module. `send_audio(seconds)` calls the callback as its thread would."""
    state = SimpleNamespace()

    @contextmanager
    def open_input_stream(sample_rate, block_size, device, channels, dtype, callback):
        def send_audio(seconds):
            for block in generate_noise(seconds, sample_rate).reshape(-1, block_size, 1):
                callback(block, block_size, None, SimpleNamespace(input_overflow=False))

        state.send_audio, state.callback = send_audio, callback
        send_audio(3)
        yield

    def query_devices(device=None, kind=None):
        if device == "absent":
            raise ValueError(device)
        device_info = {"name": "USB", "index": 0, "default_samplerate": 16_000.0, "max_input_channels": 1}
        return device_info if kind else [device_info]

    fake_module = SimpleNamespace(
        InputStream=open_input_stream, query_devices=query_devices, PortAudioError=OSError, __spec__=True
    )
    monkeypatch.setitem(sys.modules, "sounddevice", fake_module)
    monkeypatch.setattr(live, "_READ_TIMEOUT_SECONDS", 0.05)
    return state


def test_listen_command_stopped_or_unknown_microphone_names_device(run_cli, microphone):
    result = run_cli("listen", MODEL_PATH, "--device", "0")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "microphone USB: has stopped" in result.err
    assert "clock_start" in json.loads(result.out.splitlines()[0])
    assert "choose a device from 0 (USB)" in run_cli("listen", MODEL_PATH, "--device", "absent").err


def test_listen_command_live_format_lists_classes(run_cli, microphone):
    output = run_cli("listen", MODEL_PATH, "--device", "0", "--format", "live").out
    assert [line.split()[0] for line in output.splitlines()[1:]] == ["cafe", "park", "rain", "street", "tram"]


def open_microphone_seconds():
    return regroup_chunks(live.open_microphone(None, None, 1).blocks, 16_000)


def test_open_microphone_slow_reader_gets_silence_for_dropped_blocks(microphone, caplog):
    blocks = open_microphone_seconds()
    assert len(list(islice(blocks, 3))) == 3
    microphone.send_audio(35)
    assert all(block.any() for block in islice(blocks, 30))
    microphone.send_audio(1)
    assert [block.any() for block in islice(blocks, 6)] == [False] * 5 + [True]
    assert "lost 5.00 s" in caplog.text


@pytest.mark.parametrize("has_adc_time", [True, False])
@pytest.mark.parametrize(
    ("capture_times", "expected_gap"),
    [((11.001, 14.251, 15.251), 2.25), ((11, 12, 13.5), 0.5), ((11, 11.9, 13), 0)],
    ids=["in_flagged_block", "in_next_block", "jitter"],
)
def test_open_microphone_input_overflow_becomes_silence(
    microphone, monkeypatch, has_adc_time, capture_times, expected_gap
):
    blocks = open_microphone_seconds()
    assert len(list(islice(blocks, 3))) == 3
    for index, capture_time in enumerate([*capture_times, 100]):  # A jump without the flag is not a loss.
        monkeypatch.setattr(live, "monotonic", lambda value=capture_time: 1 if has_adc_time else value)
        time = SimpleNamespace(inputBufferAdcTime=capture_time * has_adc_time)
        microphone.callback(np.ones((16_000, 1), np.float32), 16_000, time, SimpleNamespace(input_overflow=index == 1))
    received = list(islice(blocks, 4 + int(expected_gap)))
    assert {len(block) for block in received} == {16_000}
    assert np.count_nonzero(np.concatenate(received) == 0) == expected_gap * 16_000


def test_listen_command_warns_while_reader_is_stalled(monkeypatch):
    warned = threading.Event()
    monkeypatch.setattr(listen_command, "_STALL_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(listen_command._log, "warning", lambda message: warned.set())
    lines = listen_command._warn_on_stalled_reader(["a line"])
    next(lines)
    assert warned.wait(10)
