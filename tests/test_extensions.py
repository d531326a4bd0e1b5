"""A network and a method from a module outside hearabouts, as docs/extending.md shows them."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import safetensors.numpy
from helpers import read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.errors import UsageError
from hearabouts.training.adaptation.strategy import restore_classifier
from hearabouts.training.model_cache import _describe_external_source

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text(encoding="utf-8")
CODE_BY_LANGUAGE = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(autouse=True)
def module_path(scenes_manifest, tmp_path, monkeypatch):
    """The page's module, in a working directory that is not on `sys.path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    write_manifest_rows(tmp_path / "clips.csv", read_manifest_rows(scenes_manifest))
    (path := tmp_path / "my_components.py").write_text(CODE_BY_LANGUAGE["python"])
    yield path
    sys.modules.pop("my_components", None)


def test_external_components_train_compare_and_predict_without_their_module(
    run_cli, module_path, park_audio_path, monkeypatch
):
    monkeypatch.setenv("HEARABOUTS_CORES", "1")  # one worker process, which must import the module
    for line in CODE_BY_LANGUAGE["sh"].splitlines():
        result = run_cli(*shlex.split(line)[1:])
        assert result.status == 0, result.err
    coral_row, plain_row = json.loads(Path("results/results.json").read_bytes())["rows"]
    assert (coral_row["recipe"], plain_row["recipe"]) == ("coral", "plain")
    assert coral_row["parameters"] == 16 * (2 * 3 * 3 + 1) + 5 * (16 + 1)
    assert coral_row["settings"]["method"]["name"] == "my_components:Coral"

    del sys.modules["my_components"]
    module_path.write_text("raise SystemExit('a model file imported code')")
    model = hearabouts.load("coral.hear")
    assert model.info()["settings"]["network"] == {"name": "my_components:Tiny", "width": 8}
    assert model.embed(park_audio_path).shape == (8,)
    with pytest.raises(hearabouts.AdaptationError, match="import it in Python"):
        restore_classifier(model)


def test_external_method_setting_changes_weights(stub_onnx_export):
    settings = ["network=my_components:Tiny", "method=my_components:Coral"]
    models = [hearabouts.train("clips.csv", epochs=2, settings=[*settings, f"weight={value}"]) for value in (0, 1e4)]
    first, second = (safetensors.numpy.load(model.artifacts.weights)["network.0.weight"] for model in models)
    assert (first != second).any()


def test_external_recipe_round_trips_through_toml():
    recipe = hearabouts.load_recipe("mmd", ["network=my_components:Tiny", "width=3", "method=my_components:Coral"])
    Path("mine.toml").write_text(recipe.to_toml())
    assert (hearabouts.load_recipe("mine.toml"), recipe.network.width) == (recipe, 3)
    assert hearabouts.load_recipe(settings={"network": type(recipe.network), "width": 3}).network == recipe.network


def test_cache_key_follows_external_source(module_path):
    def compute_key():
        sys.modules.pop("my_components", None)
        return _describe_external_source(type(hearabouts.load_recipe(settings=["network=my_components:Tiny"]).network))

    original_key = compute_key()
    assert compute_key() == original_key
    module_path.write_text(module_path.read_text().replace("nn.ReLU()", "nn.Sigmoid()"))
    assert compute_key() != original_key


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["network=my_component:Tiny"], "No module named 'my_component'"),
        (["network=my_components:Tini"], "no attribute 'Tini'"),
        (["network=my_components:Coral"], "subclass of hearabouts.nn.Network"),
        (["network=my_components:Tiny", "width=wide"], "network.width: expected `int`"),
    ],
)
def test_invalid_external_component_names_cause(settings, message):
    with pytest.raises(UsageError, match=message):
        hearabouts.load_recipe(settings=settings)
