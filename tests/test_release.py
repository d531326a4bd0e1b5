"""Compatibility and packaging checks for every release. They need no optional dependency."""

import inspect
import json
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import soxr
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import hearabouts
from hearabouts.inference.card import Card

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
REPOSITORY_ROOT = Path(__file__).parents[1]


def generate_probe_signal(sample_rate):
    """Return a 3 s signal that uses no random numbers, since a library update may change their sequence."""
    times = np.arange(3 * sample_rate) / sample_rate
    return 0.1 * np.sin(40_000 * times**3) * (1.1 + np.sin(19 * times)) + 0.05 * np.sin(2500 * times)


def test_load_format_1_preserves_probabilities_card_and_weights(tmp_path):
    """Never change this fixture."""
    path = FIXTURE_DIRECTORY / "format-1.hear"
    model, expected = hearabouts.load(path), json.loads(path.with_suffix(".json").read_bytes())
    for sample_rate, probabilities in expected["probabilities"].items():
        prediction = model.predict(generate_probe_signal(int(sample_rate)), int(sample_rate))
        assert prediction.probabilities == pytest.approx(probabilities, abs=1e-3)
    info = model.info()
    added_settings = {key: info["frontend"].pop(key) for key in ("padding", "short_resampler")}
    assert added_settings == {"padding": "zeros", "short_resampler": False}
    assert expected["info"].items() <= info.items()
    model.save(tmp_path / "again.hear")
    with zipfile.ZipFile(path) as original_archive, zipfile.ZipFile(tmp_path / "again.hear") as saved_archive:
        assert original_archive.read("weights.safetensors") == saved_archive.read("weights.safetensors")


def test_format_1_model_resamples_44100_hz_with_soxr_as_its_release_did():
    model = hearabouts.load(FIXTURE_DIRECTORY / "format-1.hear")
    samples = np.pad(generate_probe_signal(44_100), (44_100, 30_000)).astype(np.float32)
    expected = model.predict(soxr.resample(samples, 44_100, 32_000), 32_000).probabilities
    assert model.predict(samples, 44_100).probabilities == pytest.approx(expected, abs=1e-6)


def test_model_format_page_documents_every_card_key():
    page = (REPOSITORY_ROOT / "docs/model-format.md").read_text(encoding="utf-8")
    frontend = hearabouts.load_recipe().frontend
    assert [key for key in (*Card.__struct_fields__, *frontend.__struct_fields__) if f"`{key}`" not in page] == []


def test_starter_is_under_1_mb_and_loads_by_name_unless_file_exists(run_cli, park_audio_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_cli("predict", "starter", park_audio_path, "--format", "jsonl")
    assert {"rain", "forest_birds", "cafe_restaurant"} < set(json.loads(result.out)["probabilities"])
    hearabouts.load("starter").save("copy.hear")
    assert Path("copy.hear").stat().st_size < 1_000_000
    Path("starter").write_bytes((FIXTURE_DIRECTORY / "format-1.hear").read_bytes())
    assert "park" in hearabouts.load("starter").classes


def test_changelog_has_section_for_current_version():
    assert f"## {hearabouts.__version__}\n" in (REPOSITORY_ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_lower_bounds_equal_tested_versions():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["requires-python"] == f"=={(REPOSITORY_ROOT / '.python-version').read_text().strip()}.*"
    lines = (line.partition("#")[0].strip() for line in (REPOSITORY_ROOT / "constraints.txt").read_text().splitlines())
    pinned_versions = dict(line.split("==") for line in lines if line)
    requirements = map(Requirement, sum(project["optional-dependencies"].values(), project["dependencies"]))
    lower_bounds = {
        requirement.name: next((clause.version for clause in requirement.specifier if clause.operator == ">="), None)
        for requirement in requirements
        if requirement.name != "hearabouts"
    }
    assert lower_bounds == {name: pinned_versions.get(name, "unpinned") for name in lower_bounds}


def test_plain_install_does_not_require_torch():
    required_names, pending_names = set(), {"hearabouts"}
    while pending_names:
        required_names.add(name := pending_names.pop())
        for requirement in map(Requirement, metadata.requires(name) or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                pending_names |= {canonicalize_name(requirement.name)} - required_names
    assert {"onnxruntime", "torch"} & required_names == {"onnxruntime"}


def test_public_function_signatures_can_be_inspected():
    """`inspect.signature` evaluates annotations, so it raises NameError for a type that only a type checker imports."""
    members = {name: getattr(hearabouts, name) for name in hearabouts.__all__} | vars(hearabouts.Model)
    signatures = {name: inspect.signature(member) for name, member in members.items() if inspect.isfunction(member)}
    assert "epochs" in signatures["train"].parameters


def test_starter_recognizes_segments_of_its_training_clips(reference_directory, tmp_path):
    path = next((reference_directory / "scenes/audio/rain").glob("*.ogg"))
    (tmp_path / "clips.csv").write_text(f"file,label,start,end\n{path},rain,1,4\n")
    assert "trained on 1 of these 1" in hearabouts.evaluate("starter", tmp_path / "clips.csv").notes[0]
