import csv
import io
import json

import numpy as np
import pytest
import soundfile
from helpers import read_manifest_rows, write_audio, write_manifest_rows
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from benchmarks.common.faults import KINDS, SAMPLE_RATES, generate_fault
from hearabouts.data.synthetic import generate_ambience

SAMPLE_RATE = 32_000


def generate_scene(scene, seconds, seed=0):
    return generate_ambience(scene, seconds, SAMPLE_RATE, np.random.default_rng(seed)).astype(np.float32)


def generate_loud_fault(kind, seconds):
    samples = generate_fault(kind, seconds, SAMPLE_RATE, np.random.default_rng(1))
    return samples if "dither" in kind else samples * np.float32(0.2 / samples.std())


@given(st.sampled_from(KINDS), st.sampled_from(SAMPLE_RATES), st.sampled_from([0.4, 1.05, 2.3]), st.integers(0, 10_000))
def test_predict_fault_has_no_signal(model, kind, sample_rate, seconds, seed):
    prediction = model.predict(generate_fault(kind, seconds, sample_rate, np.random.default_rng(seed)), sample_rate)
    assert (prediction.status, prediction.label, prediction.probabilities) == ("no_signal", None, None)


def test_predict_dither_with_starting_click_has_no_signal(model):
    samples = generate_loud_fault("dither", 5)
    samples[3190:3210] = 0.5
    assert model.predict(samples, SAMPLE_RATE).status == "no_signal"
    assert model.predict(0 * samples, SAMPLE_RATE).status == "silence"


def test_predict_tone_with_fades_has_no_signal(model):
    times = np.arange(4 * SAMPLE_RATE) / SAMPLE_RATE
    samples = generate_loud_fault("tone", 4) * np.minimum(2 * np.minimum(times, 4 - times), 1)
    assert model.predict(samples, SAMPLE_RATE).status == "no_signal"


def test_predict_format_1_model_detects_no_signal_but_not_unknown_sound(request):
    model = hearabouts.load(request.path.parent / "fixtures" / "format-1.hear")
    assert model.predict(generate_loud_fault("hum", 2), SAMPLE_RATE).status == "no_signal"
    prediction = model.predict(generate_scene("park", 2), SAMPLE_RATE)
    assert (prediction.status, prediction.in_distribution_score) == ("classified", None)


@pytest.mark.parametrize("gain", [1, 1e-4])
def test_predict_real_quiet_forest_has_signal(model, reference_directory, gain):

    for path in sorted((reference_directory / "forest_day").glob("*.ogg"))[::12]:
        samples, sample_rate = soundfile.read(path)
        prediction = model.predict(gain * samples, sample_rate)
        assert prediction.label
        assert not prediction.quality_flags


@pytest.mark.parametrize("kind", ["dither", "hum", "tone", "timecode"])
def test_fault_within_recording_does_not_sway_it_and_is_own_segment(model, kind):
    scene, fault = generate_scene("park", 8), generate_loud_fault(kind, 12.3)
    samples = np.concatenate([scene[: round(4.45 * SAMPLE_RATE)], fault, scene[round(4.45 * SAMPLE_RATE) :]])
    expected, prediction = (model.predict(audio, SAMPLE_RATE) for audio in (scene, samples))
    assert prediction.probabilities == pytest.approx(expected.probabilities, abs=0.05)
    assert prediction.quality_flags == ("partly_no_signal",)
    first, middle, last = model.timeline(samples, SAMPLE_RATE, closed_set=True)
    assert (first.label, middle.status, last.label) == ("park", "no_signal", "park")
    assert (middle.start, middle.end) == pytest.approx((4.45, 16.75), abs=0.25)
    live_windows = model.listen(io.BytesIO(samples.tobytes()), SAMPLE_RATE, encoding="f32le", smoothing=0)
    for live_window, window in zip(live_windows, model.windows(samples, SAMPLE_RATE), strict=True):
        # A live window cannot wait for the next second, which shows whether the fault has begun or ended.
        if not (4.45 < window.end < 6 or 16 < window.end < 18.5):
            assert (live_window.status, live_window.confidence) == (
                window.status,
                pytest.approx(window.confidence, abs=1e-4),
            )


@pytest.mark.parametrize("kind", ["hum", "tone", "timecode"])
def test_predict_uses_and_names_channel_with_scene(run_cli, model, model_path, tmp_path, kind):
    scene = generate_scene("rain", 4.13)
    samples = np.stack([generate_loud_fault(kind, 4.13), scene], 1)
    path = write_audio(tmp_path / "a.wav", samples, SAMPLE_RATE, subtype="FLOAT")
    line = json.loads(run_cli("predict", model_path, path, "--format", "jsonl").out)
    assert line["channel"] == 2
    assert line["probabilities"] == pytest.approx(model.predict(scene, SAMPLE_RATE).probabilities, abs=1e-4)
    assert run_cli("predict", model_path, path).out.endswith("a.wav  [channel 2]\n")
    assert "(no signal)" in run_cli("predict", model_path, path, "--channel", "1").out


@pytest.mark.parametrize(("bump_seconds", "min_correct_seconds"), [(0.1, 12), (1.5, 7)])
def test_bump_on_weaker_channel_does_not_select_it(model, bump_seconds, min_correct_seconds):
    scene, weaker = generate_scene("rain", 12), generate_scene("tram", 12)
    weaker *= 0.4 * scene.std() / weaker.std()
    weaker[: round(bump_seconds * SAMPLE_RATE)] *= 20
    windows = list(model.windows(np.stack([weaker, scene], 1), SAMPLE_RATE))
    assert {window.channel for window in windows if window.start >= 12 - min_correct_seconds} == {2}


@pytest.mark.parametrize(
    ("gain", "later_gain", "expected"), [(1, 1, ()), (30, 1, ("clipped",)), (30, 0.3, ("clipped",))]
)
def test_predict_flags_clipping(model, gain, later_gain, expected):
    samples = (generate_scene("rain", 3) * gain).clip(-1, 1) * later_gain
    assert model.predict(samples, SAMPLE_RATE).quality_flags == expected


def test_manifest_segments_report_status_and_flags(run_cli, model_path, tmp_path):
    clipped = (generate_scene("rain", 3) * 30).clip(-1, 1)
    write_audio(tmp_path / "a.wav", np.concatenate([generate_loud_fault("hum", 3), clipped]), SAMPLE_RATE)
    manifest = write_manifest_rows(
        tmp_path / "m.csv", [{"file": "a.wav", "start": start, "end": start + 3} for start in (0, 3)]
    )
    rows = csv.DictReader(io.StringIO(run_cli("predict", model_path, manifest, "--closed-set", "--format", "csv").out))
    assert [(row["status"], row["quality_flags"]) for row in rows] == [("no_signal", ""), ("classified", "clipped")]


def test_check_and_train_leave_out_dead_microphone(scenes_manifest, tmp_path, stub_onnx_export, caplog):
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["split"] == "train"][::3]
    dead_path = write_audio(tmp_path / "dead.wav", generate_loud_fault("dither", 2), SAMPLE_RATE)
    manifest = write_manifest_rows(tmp_path / "m.csv", [*rows, rows[0] | {"file": dead_path}])
    (message,) = [problem.message for problem in hearabouts.check(manifest).problems if "dead.wav" in problem.message]
    assert "has no signal" in message
    assert hearabouts.train(manifest, epochs=1).card.training_clips == len(rows)
    assert message in caplog.text
