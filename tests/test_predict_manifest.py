import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import generate_noise, write_audio, write_manifest_rows

import hearabouts
from hearabouts.errors import AudioError, UsageError
from hearabouts.frontend import cache as feature_cache

SEGMENT_ROWS = [
    {"file": "audio/a.wav", "start": "0", "end": "1.23456789", "label": "rain", "fold": "1"},
    {"file": "audio/b.wav", "start": "", "end": "", "label": "traffic", "fold": "1"},
    {"file": "audio/a.wav", "start": "1.23456789", "end": "4.5", "label": "rain", "fold": "1"},
    {"file": "audio/a.wav", "start": "2", "end": "", "label": "traffic", "fold": "2"},
]


@pytest.fixture(scope="module")
def starter_model():
    return hearabouts.load("starter")


@pytest.fixture
def manifest_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "set/audio/a.wav", generate_noise(4) * np.linspace(0.1, 1, 64_000) ** 3)
    write_audio(tmp_path / "set/audio/b.wav", np.cumsum(generate_noise(2, seed=1)) / 100)
    return write_manifest_rows(Path("set/meta.csv"), SEGMENT_ROWS)


@pytest.mark.parametrize(("data", "fold"), [("set/meta.csv", None), ("set/meta.csv", 1), ("set", 2)])
def test_predict_manifest_equals_evaluate(run_cli, starter_model, manifest_path, data, fold):
    outcomes = hearabouts.evaluate(starter_model, data, fold=fold).outcomes
    result = run_cli("predict", "starter", data, "--format", "csv", *(["--fold", fold] if fold else []))
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [[float(row[f"p_{name}"]) for name in outcomes.classes] for row in rows] == outcomes.probabilities.tolist()
    assert [(row["file"], float(row["start"])) for row in rows] == [
        (str(clip.file), clip.start) for clip in outcomes.clips
    ]
    assert all(Path(row["file"]).is_file() for row in rows)


def test_predict_files_unlabeled_manifest_decodes_once_and_reports_bad_rows(starter_model, manifest_path, monkeypatch):
    rows = [{key: row[key] for key in ("file", "start", "end")} for row in SEGMENT_ROWS]
    rows.insert(1, {"file": "audio/a.wav", "start": "9", "end": "10"})
    opened_names, open_file = [], feature_cache.open_file
    monkeypatch.setattr(feature_cache, "open_file", lambda file: opened_names.append(file.name) or open_file(file))
    first, error, *other_predictions = starter_model.predict_files(write_manifest_rows(manifest_path, rows))
    assert [(prediction.start, prediction.end) for prediction in (first, *other_predictions)] == [
        (0, 1.23456789),
        (0, 2),
        (1.23456789, 4.5),
        (2, 4),
    ]
    assert isinstance(error, AudioError)
    assert "audio/a.wav" in error.place
    assert error.cause.startswith("the file ends at 4.00 s")
    assert sorted(opened_names) == ["a.wav", "b.wav"]


def test_predict_directory_without_fold_ignores_manifest(starter_model, manifest_path):
    assert [(prediction.start, prediction.end) for prediction in starter_model.predict_files("set")] == [(0, 4), (0, 2)]


def test_predict_manifest_timeline_uses_file_times(run_cli, manifest_path):
    result = run_cli(
        "predict", "starter", "set", "--fold", 2, "--start-time", "2026-03-14T05:30:00", "--format", "jsonl"
    )
    (row,) = map(json.loads, result.out.splitlines())
    assert (row["start"], row["end"], row["clock_start"]) == (2, 4, "2026-03-14T05:30:02.000")


def test_predict_manifest_dcase_uses_manifest_names(run_cli, manifest_path):
    write_manifest_rows(manifest_path, [{"file": f"audio/{name}.wav", "site": "north"} for name in "ab"])
    lines = run_cli("predict", "starter", manifest_path, "--format", "dcase", "--channel", 1).out.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["filename", "audio/a.wav", "audio/b.wav"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format dcase", "has no times"),
        ("--format raven", "needs whole recordings"),
        ("--plot plots", "needs whole recordings"),
        ("--channel 1", "omit --channel"),
        ("set/audio --fold 1", "--fold needs one manifest"),
    ],
)
def test_predict_manifest_refuses_inapplicable_option(run_cli, manifest_path, options, message):
    result = run_cli("predict", "starter", manifest_path, *options.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_predict_files_manifest_among_recordings_yields_error(starter_model, manifest_path):
    error, prediction = starter_model.predict_files([manifest_path, "set/audio/b.wav"])
    assert "only input" in error.cause
    assert prediction.file == "set/audio/b.wav"
    with pytest.raises(UsageError, match="predict_batch"):
        starter_model.predict_files(np.zeros((2, 16_000)))
