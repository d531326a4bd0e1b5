"""Run the examples in the docs on short schedules, and compare their output with the output shown.

A `console` block holds commands after `$ `, and a `pycon` block is a doctest. A `toml` block is saved under the name in
its first line, and a `text` block is not run. In any output, `...` matches any text and whitespace is normalized.
"""

import doctest
import io
import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from copy import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import HAS_C_TOOLS, read_manifest_rows, write_audio
from test_embedded import load_embedded_model

import hearabouts
from hearabouts.cli import main
from hearabouts.data.synthetic import generate_ambience
from hearabouts.training.recipes.builtin import RECIPES

ROOT = Path(__file__).parents[1]
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def read_code_blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


EXAMPLE_PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "extending.md" and {"console", "pycon", "sh", "python"} & dict(read_code_blocks(page)).keys()
]


@pytest.fixture
def docs_directory(scenes_manifest, tmp_path, monkeypatch):
    """A working directory with the files that the examples name. Every recipe trains briefly."""
    shutil.copytree(scenes_manifest.parent / "audio", tmp_path / "audio")
    shutil.copy(scenes_manifest, tmp_path / "clips.csv")
    for row in read_manifest_rows(scenes_manifest):
        (tmp_path / "recordings" / row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(row["file"], tmp_path / "recordings" / row["label"])
    sample_rate, rng = 32_000, np.random.default_rng(0)
    segments = [generate_ambience(scene, 12, sample_rate, rng) for scene in ("park", "rain")]
    soundfile.write(tmp_path / "walk.wav", np.concatenate([*segments, np.zeros(2 * sample_rate)]), sample_rate)
    monkeypatch.chdir(tmp_path)
    for name in RECIPES:
        epoch_count = 2 if name == "default" else 1  # Its calibration needs a second.
        monkeypatch.setitem(RECIPES, name, hearabouts.load_recipe(name, ["windows.seconds=0.4"], epochs=epoch_count))
    return tmp_path


def write_card(directory, monkeypatch):
    """Write the tutorial's recordings, and stand in for the person who labels the suggestions."""
    rng = np.random.default_rng(0)
    for site, scene in (("meadow", "park"), ("pond", "rain")):
        for hour in range(6):
            write_audio(directory / f"card/{site}/20260501_{hour:02}0000.WAV", generate_ambience(scene, 3, 16_000, rng))
    shutil.copy(directory / "card/pond/20260501_000000.WAV", directory / "call.wav")

    def write_labeled_segments(segments, file, *_):
        file.write("file,start,end,label\n")
        file.writelines(f"{item.file},{item.start},{item.end},{Path(item.file).parent.name}\n" for item in segments)

    monkeypatch.setattr("hearabouts.retrieval.selection.write_segments", write_labeled_segments)


def reuse_embedded_model(model, monkeypatch):
    """Make `train --recipe embedded` save `model`, which that recipe has trained on the same clips."""

    def save_model(data, recipe, *, out, **_):
        assert (data, recipe) == (Path("clips.csv"), "embedded")
        model.save(out)
        return model

    monkeypatch.setattr(hearabouts, "train", save_model)


def run_command(command):
    """Return what a terminal would show: stdout and stderr, interleaved."""
    program, *arguments = shlex.split(command, comments=True)
    if program != "hearabouts":
        return subprocess.check_output(command, shell=True, encoding="utf-8-sig")
    if arguments == ["demo"]:  # On synthetic data it would override the recipe's epoch count.
        arguments += ["--epochs", "1"]
    with io.StringIO() as output, redirect_stdout(output), redirect_stderr(output):
        assert main(arguments) == 0, (command, output.getvalue())
        return output.getvalue()


def iter_console_mismatches(code):
    for example in re.split(r"^\$ ", code, flags=re.MULTILINE)[1:]:
        command, _, expected_output = example.partition("\n")
        output = run_command(command)
        if not doctest.OutputChecker().check_output(expected_output, output, DOCTEST_FLAGS):
            yield f"$ {command}\nExpected:\n{expected_output}Got:\n{output}"


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_page_examples_print_documented_output(page, docs_directory, in_process_workers, monkeypatch, request):
    # Converting a network to ONNX takes seconds, so only pages that export a model do it.
    if page.name != "first-days.md" and not any("$ hearabouts export" in code for _, code in read_code_blocks(page)):
        request.getfixturevalue("stub_onnx_export")
    if page.name == "embedded.md":  # Its output names the right scenes.
        if not (shutil.which("sox") and HAS_C_TOOLS):
            pytest.skip("SoX, make or libkissfft-dev is absent")
        sources = map(request.getfixturevalue, ("tmp_path_factory", "scenes_manifest"))
        reuse_embedded_model(load_embedded_model(*sources), monkeypatch)
        monkeypatch.setenv("CFLAGS", "-O0")
    if page.name == "tutorial.md":  # It shows nothing of its two reports. test_cli and test_report check those.
        for module_name in ("experiments.demo", "reports.page"):
            monkeypatch.setattr(f"hearabouts.{module_name}.write_report", lambda *_, **__: None)
    if page.name == "first-days.md":
        request.getfixturevalue("yamnet_directory")
        write_card(docs_directory, monkeypatch)
    namespace, mismatches = {}, []
    for language, code in read_code_blocks(page):
        assert language not in ("sh", "python"), "show the output in a console or pycon block, or use a text block"
        if language == "console":
            mismatches += iter_console_mismatches(code)
        elif language == "pycon":
            examples = doctest.DocTestParser().get_doctest(code, namespace, page.name, str(page), 0)
            runner = doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS)
            runner.run(examples, out=mismatches.append, clear_globs=False)
            namespace = examples.globs
        elif language == "toml":
            Path(code.split()[1]).write_text(code)
    assert not mismatches, "\n".join(mismatches)


@pytest.fixture
def javascript_example(tmp_path):
    """The example of export.md, in a directory whose only package is onnxruntime-web."""
    node_modules = ROOT / "tests/javascript/node_modules"
    if not (shutil.which("node") and node_modules.is_dir()) and not os.environ.get("CI"):
        pytest.skip("Node.js or onnxruntime-web is not installed")
    (tmp_path / "node_modules").mkdir()
    (tmp_path / "node_modules/onnxruntime-web").symlink_to(node_modules / "onnxruntime-web")
    (tmp_path / "predict.mjs").write_text(dict(read_code_blocks(ROOT / "docs/export.md"))["js"], encoding="utf-8")
    return tmp_path / "predict.mjs"


def test_javascript_example_matches_python_prediction(javascript_example):
    artifacts, directory = hearabouts.load("starter").artifacts, javascript_example.parent
    classes = tuple(f'{name} "café" 東京' for name in artifacts.card.classes)
    model = hearabouts.Model(replace(artifacts, card=replace(artifacts.card, classes=classes)))
    hearabouts.export(model, directory / "scenes.onnx")
    sample_rate, labels = model.card.frontend.sample_rate, set()
    recordings = [generate_ambience(scene, 7, sample_rate, np.random.default_rng(0)) for scene in ("rain", "tram")]
    for samples in [*recordings, np.zeros(sample_rate)]:
        samples.astype("<f4").tofile(directory / "walk.f32")
        output = subprocess.check_output(["node", "--throw-deprecation", javascript_example], cwd=directory)
        expected = model.predict(samples, sample_rate)
        assert json.loads(output) == {
            "label": expected.label,
            "confidence": pytest.approx(expected.confidence or 0, abs=2e-3),
        }
        labels.add(expected.label)
    assert len(labels) == 3
