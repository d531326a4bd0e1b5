import os
import shutil
from contextlib import suppress
from copy import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import read_manifest_rows, write_audio, write_manifest_rows

import hearabouts
from hearabouts.data.recorders import Recorder
from hearabouts.data.synthetic import SAMPLE_RATE, SCENES, generate_ambience
from hearabouts.inference.card import Adapted
from hearabouts.training.adaptation.strategy import restore_classifier
from hearabouts.training.folds import NO_FOLD, assign_folds
from hearabouts.training.onnx_export import verify_export

FORMAT_1_MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"
TARGET_RECORDER = Recorder(500, 9000, ((1500, 0.5, 15), (300, 0.6, -10)), -22, -90)


def write_scene_clips(directory, recorder, clip_count, seed=1):
    """Write a subdirectory of `clip_count` clips for each scene, from locations that are not in the training data."""
    rng = np.random.default_rng(seed)
    for scene in SCENES:
        for index in range(clip_count):
            samples = recorder.record_waveform(generate_ambience(scene, 1.5, SAMPLE_RATE, rng), SAMPLE_RATE, rng)
            write_audio(directory / scene / f"{index}.wav", samples, SAMPLE_RATE, subtype="FLOAT")
    return directory


@pytest.fixture(scope="module")
def target_device_data(tmp_path_factory):
    """The directories of adaptation clips and of test clips, both recorded with `TARGET_RECORDER`."""
    directory = tmp_path_factory.mktemp("target")
    adaptation_directory = write_scene_clips(directory / "sample", TARGET_RECORDER, 15)
    return adaptation_directory, write_scene_clips(directory / "test", TARGET_RECORDER, 8, seed=2)


@pytest.fixture(scope="module")
def baseline_model_path(baseline_model, tmp_path_factory):
    baseline_model.save(path := tmp_path_factory.mktemp("other") / "baseline.hear")
    return path


def test_adapt_unlabeled_improves_target_accuracy(
    run_cli, baseline_model_path, target_device_data, scenes_manifest, tmp_path, stub_onnx_export
):
    stub_onnx_export.setattr("hearabouts.training.adaptation.fine_tuning._STEP_COUNT", 24)
    (adaptation_directory, test_directory), adapted_path = target_device_data, tmp_path / "new.hear"
    result = run_cli("adapt", baseline_model_path, adaptation_directory, "--unlabelled", "--out", adapted_path)
    assert result.status == 0
    assert "for the device of sample only, and may have lost most of its accuracy on phone, studio" in result.err
    original_accuracy = hearabouts.evaluate(baseline_model_path, test_directory).accuracy
    assert original_accuracy < 0.6 < 0.85 < hearabouts.evaluate(adapted_path, test_directory).accuracy
    assert "tuned on 75 clips of the device of sample, 0 labelled" in run_cli("info", adapted_path).out
    assert hearabouts.load(adapted_path).info()["devices"] == ["the device of sample"]
    assert "trained on 75 of these 75" in hearabouts.evaluate(adapted_path, adaptation_directory).notes[0]
    assert hearabouts.evaluate(adapted_path, scenes_manifest).unseen_devices == ["camera", "watch"]
    assert "already adapted" in run_cli("adapt", adapted_path, adaptation_directory, "--out", tmp_path / "x.hear").err


def test_adapt_with_one_scene_equalizes_without_lowering_accuracy(baseline_model, target_device_data, stub_onnx_export):
    adaptation_directory, test_directory = target_device_data
    adapted_models = []
    for scene in ("cafe", "park", "tram"):
        with suppress(hearabouts.AdaptationError):
            adapted_models.append(hearabouts.adapt(baseline_model, adaptation_directory / scene))
    assert {model.card.adapted.how for model in adapted_models} == {"equalised"}
    original_accuracy = hearabouts.evaluate(baseline_model, test_directory).accuracy
    assert min(hearabouts.evaluate(model, test_directory).accuracy for model in adapted_models) >= original_accuracy


def test_adapt_labeled_improves_default_model_on_device_outside_simulation(model, tmp_path):
    def reverse_and_slow_clips(directory):
        for path in directory.rglob("*.wav"):
            write_audio(path, soundfile.read(path)[0][::-1], SAMPLE_RATE // 3)
        return directory

    adaptation_directory, test_directory = (
        reverse_and_slow_clips(write_scene_clips(tmp_path / str(clip_count), Recorder(), clip_count, seed=clip_count))
        for clip_count in (6, 5)
    )
    adapted_model = hearabouts.adapt(model, adaptation_directory, device="tape")
    original_accuracy = hearabouts.evaluate(model, test_directory).accuracy
    assert hearabouts.evaluate(adapted_model, test_directory).accuracy > original_accuracy + 0.1
    assert adapted_model.artifacts.encoder == model.artifacts.encoder
    assert adapted_model.predictor.head.weight.dtype == np.float16
    assert (adapted_model.card.devices, adapted_model.card.adapted.device) == (("tape",), "tape")


@pytest.mark.parametrize("segment_count", [1, 12])
def test_adapt_reports_no_accuracy_for_one_recording_of_each_scene(run_cli, model_path, tmp_path, segment_count):
    rng = np.random.default_rng(0)
    for scene in SCENES:
        recording = TARGET_RECORDER.record_waveform(generate_ambience(scene, 20.5, SAMPLE_RATE, rng), SAMPLE_RATE, rng)
        for index, segment in enumerate(np.array_split(recording, segment_count)):
            write_audio(tmp_path / "sample" / scene / f"{index}.wav", segment, SAMPLE_RATE, subtype="FLOAT")
    result = run_cli("adapt", model_path, tmp_path / "sample", "--out", tmp_path / "new.hear")
    assert "%" not in result.err
    assert "could not be tested on other recordings" in result.err


def test_assign_folds_keeps_recordings_whole():
    recording_ids = np.repeat(range(7), [30, 1, 2, 3, 1, 2, 3])
    class_indices = np.random.default_rng(0).integers(3, size=len(recording_ids))
    folds = assign_folds(recording_ids, class_indices)
    assert (len(set(zip(recording_ids, folds, strict=True))), set(folds)) == (7, {0, 1, 2})
    class_indices[-1] = 3
    assert (assign_folds(recording_ids, class_indices) == NO_FOLD).tolist() == (recording_ids == 6).tolist()


def test_adapt_never_replaces_inputs(run_cli, scenes_manifest, tmp_path):
    model_path = shutil.copy(FORMAT_1_MODEL_PATH, tmp_path)
    manifest = write_manifest_rows(tmp_path / "data" / "meta.csv", read_manifest_rows(scenes_manifest))
    for path in (model_path, manifest):
        assert "also an input" in run_cli("adapt", model_path, manifest.parent, "--out", path, "--overwrite").err
    (tmp_path / "notes").write_text("mine")
    assert "--overwrite" in run_cli("adapt", model_path, manifest, "--out", tmp_path / "notes").err
    assert "--device" in run_cli("adapt", model_path, manifest, "--out", tmp_path / "notes", "--overwrite").err


def test_info_shows_only_new_device_of_card_from_first_release(run_cli, tmp_path):
    artifacts = hearabouts.load(FORMAT_1_MODEL_PATH).artifacts
    card = replace(artifacts.card, devices=("studio", "unknown"), adapted=Adapted("unknown", 9, 0, "tuned"))
    hearabouts.Model(replace(artifacts, card=card)).save(tmp_path / "old.hear")
    output = run_cli("info", tmp_path / "old.hear").out
    assert "an unnamed device only" in output
    assert "studio" not in output


@pytest.mark.parametrize(
    ("recipe", "is_selected", "expected_cause"),
    [
        ("baseline", lambda row: row["device"] == "studio", "no clear gain"),
        ("baseline", lambda row: row["device"] == "studio" and row["group"][-2:] == "-1", "8 s of sound"),
        ("baseline", lambda row: row["device"] == "studio" and row["label"] in ("park", "rain"), "add clips of cafe"),
        ("default", lambda row: row["device"] == "studio" and row["label"] in ("park", "rain"), "no clear gain"),
        ("baseline", lambda row: True, "name the new one with --device"),
        ("baseline", lambda row: row["device"] == "watch", "no training clips"),
    ],
)
def test_adapt_refusal_prints_cause_and_writes_no_file(
    run_cli,
    model_path,
    baseline_model_path,
    scenes_manifest,
    tmp_path,
    monkeypatch,
    recipe,
    is_selected,
    expected_cause,
):
    monkeypatch.setattr("hearabouts.training.adaptation.fine_tuning._STEP_COUNT", 16)
    data = write_manifest_rows(tmp_path / "m.csv", list(filter(is_selected, read_manifest_rows(scenes_manifest))))
    original_path = baseline_model_path if recipe == "baseline" else model_path
    result = run_cli("adapt", original_path, data, "--out", tmp_path / "new.hear")
    assert (result.status, result.err.count("\n"), (tmp_path / "new.hear").exists()) == (1, 1, False)
    assert expected_cause in result.err


def test_adapt_default_model_without_known_labels_raises_error(model, target_device_data, tmp_path):
    with pytest.raises(hearabouts.AdaptationError, match="label a few clips"):
        hearabouts.adapt(model, target_device_data[0], unlabelled=True)
    with pytest.raises(hearabouts.HearaboutsError, match=r"does not know monday.*--unlabelled"):
        hearabouts.adapt(model, write_audio(tmp_path / "monday/a.wav").parents[1])


@pytest.mark.parametrize(
    "path",
    [FORMAT_1_MODEL_PATH, *sorted(FORMAT_1_MODEL_PATH.parent.glob("format-1/[!p]*.hear")), "starter"],
    ids=os.path.basename,
)
def test_restore_classifier_of_released_model_matches_its_encoder(path):
    model = hearabouts.load(path)
    _, classifier, _ = restore_classifier(model)
    windows = np.random.default_rng(0).lognormal(size=(2, model.card.windowing.frames, model.card.frontend.bands))
    verify_export(classifier, model.artifacts.encoder, model.predictor.head, windows.astype(np.float32), tolerance=0.05)
