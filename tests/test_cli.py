import csv
import errno
import io
import json
import logging
import os
import pkgutil
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from helpers import write_audio

import hearabouts.cli
from hearabouts.cli import build_app, main
from hearabouts.experiments import demo


def test_json_output_has_documented_keys(run_cli, model_path, scenes_manifest, park_audio_path):
    line = json.loads(run_cli("predict", model_path, park_audio_path, "--format", "jsonl").out)
    assert list(line) == [
        *("file", "start", "end", "label", "confidence", "probabilities"),
        *("labels", "status", "in_distribution_score", "quality_flags", "channel"),
    ]
    evaluation = json.loads(run_cli("evaluate", model_path, scenes_manifest, "--json").out)
    assert {"clips", "accuracy", "macro_accuracy", "log_loss", "devices", "confused_pairs"} <= set(evaluation)
    assert list(evaluation["devices"]["watch"]) == ["clips", "accuracy", "log_loss"]
    assert {"clips", "classes", "devices", "problems"} <= set(
        json.loads(run_cli("check", scenes_manifest, "--json").out)
    )
    card = json.loads(run_cli("info", model_path, "--json").out)
    assert {"format_version", "recipe", "classes", "devices", "parameters", "macs_per_second"} <= set(card)
    assert (card["recipe"], card["devices"]) == ("default", ["phone", "studio"])


def test_predict_continues_after_unreadable_file(run_cli, model_path, park_audio_path, tmp_path):
    shutil.copy(park_audio_path, tmp_path / "a.wav")
    (tmp_path / "b.wav").write_text("not sound")
    write_audio(tmp_path / "c.wav", np.zeros(16_000))
    result = run_cli("predict", model_path, tmp_path, "--out", tmp_path / "out.jsonl")
    labels = [json.loads(line)["label"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert (result.status, result.out, labels) == (1, "", ["park", None])
    assert result.err.startswith(f"error: {tmp_path / 'b.wav'}: not audio")
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(("name", "expected_prefix"), [("a.CSV", "file,"), ("a.json", '{"file"'), ("a.txt", "label ")])
def test_predict_infers_format_from_output_suffix(
    run_cli, model_path, park_audio_path, tmp_path, name, expected_prefix
):
    assert run_cli("predict", model_path, park_audio_path, "--out", tmp_path / name).status == 0
    assert (tmp_path / name).read_text(encoding="utf-8-sig").startswith(expected_prefix)


def test_predict_expands_wildcards(run_cli, model_path, park_audio_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b[1].wav", "a[1].wav", "a1.wav"):
        shutil.copy(park_audio_path, name)
    rows = csv.DictReader(io.StringIO(run_cli("predict", model_path, "*[1].wav", "--format", "csv").out))
    assert [row["file"] for row in rows] == ["a[1].wav", "b[1].wav"]
    assert "*.mp3: no such file" in run_cli("predict", model_path, "*.mp3").err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids control characters in file names")
def test_cli_escapes_formulas_and_control_characters_in_names(
    run_cli, model_path, park_audio_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    names = [shutil.copy(park_audio_path, name) for name in ("=1+1.wav", "[red]\x1b[2J.wav")]
    rows = list(csv.DictReader(io.StringIO(run_cli("predict", model_path, *names, "--format", "csv").out)))
    assert rows[0]["file"] == "'=1+1.wav"
    assert "[red]\\x1b[2J.wav" in run_cli("predict", model_path, *names).out
    write_audio(tmp_path / "set/[red]x/a.wav")
    assert "[red]x " in run_cli("check", "set").out


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("predict MODEL nowhere.wav", 1, "nowhere.wav: no such file"),
        ("predict CLIP CLIP", 1, "not a hearabouts model"),
        ("predict MODEL CLIP --out CLIP", 1, "would be overwritten"),
        ("predict MODEL CLIP --channel 2", 1, "no channel 2"),
        ("predict MODEL CLIP --out a.xlsx", 2, "end the name in .csv"),
        ("predict MODEL", 2, "nothing to predict"),
        ("predict MODEL CLIP --format xml", 2, "xml"),
        ("predict MODEL CLIP --windows --plot a.png", 2, "omit --windows"),
        ("listen MODEL --rate 0", 2, "--rate"),
        ("listen MODEL --rate 16000 --channels 0", 2, "--channels"),
        ("train DATA", 2, "--out"),
        ("train DATA --out .", 1, "pass a file name"),
        ("train DATA --out m.hear --set epoch=1", 2, "schedule.epochs"),
        ("train DATA --out m.hear --fold 9", 1, "no fold 9"),
        ("evaluate MODEL nowhere", 1, "nowhere: no such file"),
        ("check CLIP", 1, "not text"),
        ("download tau2021", 2, "did you mean"),
        ("trian", 2, "train"),
    ],
)
def test_cli_invalid_input_prints_single_line_error(
    run_cli, model_path, scenes_manifest, park_audio_path, tmp_path, monkeypatch, command, status, cause
):
    monkeypatch.chdir(tmp_path)
    result = run_cli(
        *(
            {"MODEL": model_path, "DATA": scenes_manifest, "CLIP": park_audio_path}.get(argument, argument)
            for argument in command.split()
        )
    )
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert cause in result.err


def test_predict_without_readable_file_keeps_existing_output(run_cli, model_path, tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    assert run_cli("predict", model_path, tmp_path / "typo", "--out", tmp_path / "out.csv").status == 1
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_predict_to_closed_pipe_exits_without_error(model_path, scenes_manifest):
    command = [sys.executable, "-m", "hearabouts", "predict", model_path, scenes_manifest.parent]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_demo_without_data_reports_synthetic_data(run_cli, tmp_path, stub_onnx_export):
    small_synthesis = partial(demo.synthesize_dataset, location_count=4, seconds=1.0)
    stub_onnx_export.setattr(demo, "synthesize_dataset", small_synthesis)
    result = run_cli("demo", "--out", tmp_path, "--epochs", "2")
    assert result.status == 0
    assert "synthetic" in result.out
    assert "watch (unseen)" in result.out
    assert "synthetic" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(os.name == "nt", reason="Windows reports an overlong name with another error")
@pytest.mark.parametrize(
    "command",
    ["predict starter {path}", "info {path}", "check {path}", "score {path} {data}", "train {data} --out {path}"],
)
def test_cli_inaccessible_path_reports_system_error(run_cli, scenes_manifest, tmp_path, command):
    """An overlong name replaces a denied permission, which does not apply to root."""
    result = run_cli(
        *(argument.format(path=tmp_path / ("x" * 300), data=scenes_manifest) for argument in command.split())
    )
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert os.strerror(errno.ENAMETOOLONG) in result.err


@pytest.mark.parametrize(("arguments", "expected"), [("", "True True"), ("['recipes']", "True False")])
def test_main_freezes_objects_only_in_own_process(arguments, expected):
    script = f"""
import gc
from hearabouts.cli import main
initial_count = gc.get_freeze_count()
main({arguments})
print(gc.isenabled(), gc.get_freeze_count() > initial_count)
"""
    assert subprocess.check_output([sys.executable, "-c", script, "recipes"], text=True).splitlines()[-1] == expected


def test_main_with_arguments_restores_host_settings(monkeypatch, caplog):
    main(["recipes"])
    build_app()  # Some dependencies set variables on import.
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1", "replace"))
    caplog.set_level(logging.ERROR, "hearabouts")
    logger, environment = logging.getLogger("hearabouts"), dict(os.environ)
    handlers = list(logger.handlers)
    assert (main(["recipes"]), main(["trian"])) == (0, 2)
    assert (logger.level, logger.handlers, dict(os.environ)) == (logging.ERROR, handlers, environment)
    assert (sys.stdout.encoding, sys.stdout.errors) == ("latin-1", "replace")


def test_build_app_has_command_for_each_module():
    module_names = {module.name for module in pkgutil.iter_modules(hearabouts.cli.__path__)}
    assert {name for name in build_app() if not name.startswith("-")} == module_names - {"display", "options"}
