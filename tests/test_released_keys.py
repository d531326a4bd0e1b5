"""The recipe settings, JSON keys, CSV columns and public names of release 0.1.0. Additions are allowed."""

import csv
import inspect
import io
import json
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from test_format_1_models import MODEL_DIRECTORY, flatten_mapping

import hearabouts
from hearabouts.cli import main

RELEASE_DIRECTORY = Path(__file__).parent / "fixtures" / "release-0.1.0"
# The changes of value that CHANGELOG.md lists.
CHANGED_SETTINGS = {"cp-mobile": {"augmentation.mask_bands": 48, "schedule.storage": "float16"}}
REPLACED_RECIPES = {"pretrained"}  # Their keys stay, with other values.
COMPARE_SETTINGS = ["frontend.bands=16", "windows.seconds=0.5", "network=dcase2019", "schedule.calibrate=false"]


def read_fixture(name):
    return json.loads((RELEASE_DIRECTORY / f"{name}.json").read_bytes())


def run_cli(*arguments):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")) as stdout:
        assert main([str(argument) for argument in arguments]) == 0
        stdout.seek(0)
        return stdout.read()


def list_key_paths(value, prefix=""):
    """Return the sorted dotted paths of all keys in the JSON `value`. `[]` stands for any item of a list."""
    paths = set()
    if isinstance(value, dict):
        for key, child in value.items():
            paths |= {f"{prefix}.{key}", *list_key_paths(child, f"{prefix}.{key}")}
    elif isinstance(value, list):
        for child in value:
            paths.update(list_key_paths(child, f"{prefix}[]"))
    return sorted(paths)


def read_csv_header(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file))


def get_recipe_settings(name):
    return flatten_mapping(tomllib.loads(hearabouts.load_recipe(name).to_toml()))


def collect_command_keys(manifest_path, output_directory):
    """Return the JSON key paths or CSV columns of each command except `compare`."""
    model_path, audio_directory = MODEL_DIRECTORY / "compact-supervised.hear", manifest_path.parent / "audio"
    audio_path, csv_path = audio_directory / "park-3-studio.wav", output_directory / "predictions.csv"
    timeline_path = output_directory / "timeline.csv"
    timeline_options = ["--timeline", "--start-time", "2024-05-01T06:00:00"]
    run_cli("predict", model_path, audio_directory, "--out", csv_path)
    run_cli("predict", model_path, audio_path, *timeline_options, "--out", timeline_path)
    outputs = {
        "info": run_cli("info", model_path, "--json"),
        "check": run_cli("check", manifest_path, "--json"),
        "evaluate": run_cli("evaluate", model_path, manifest_path, "--json"),
        "score": run_cli("score", csv_path, manifest_path, "--json"),
        "predict": run_cli("predict", model_path, audio_path, "--format", "jsonl"),
        "timeline": run_cli("predict", model_path, audio_path, *timeline_options, "--format", "jsonl").splitlines()[0],
        "cache": run_cli("cache", "--json"),
    }
    keys = {name: list_key_paths(json.loads(output)) for name, output in outputs.items()}
    return keys | {path.name: read_csv_header(path) for path in (csv_path, timeline_path)}


def collect_compare_keys(manifest_path, output_directory):
    """Return the key paths of results.json and the columns of results.csv, for one recipe and one epoch."""
    hearabouts.compare(manifest_path, ["default"], output_directory, epochs=1, settings=COMPARE_SETTINGS)
    return {
        "results.json": list_key_paths(json.loads((output_directory / "results.json").read_bytes())),
        "results.csv": read_csv_header(output_directory / "results.csv"),
    }


def collect_public_signatures():
    """Return the positional and keyword parameter names of each public name and of its public members."""
    members = {name: getattr(hearabouts, name) for name in hearabouts.__all__}
    for class_name in ("Model", "Prediction", "Evaluation"):
        public_class = members[class_name]
        names = {*dir(public_class), *inspect.get_annotations(public_class)}
        members |= {f"{class_name}.{name}": getattr(public_class, name, None) for name in names if name[0] != "_"}
    signatures = {}
    for name, member in sorted(members.items()):
        parameters = inspect.signature(member).parameters.values() if inspect.isfunction(member) else ()
        signatures[name] = {
            "positional": [parameter.name for parameter in parameters if parameter.kind < parameter.KEYWORD_ONLY],
            "keyword": [parameter.name for parameter in parameters if parameter.kind != parameter.POSITIONAL_ONLY],
        }
    return signatures


def find_missing_keys(keys, expected_keys):
    return [(name, key) for name, expected in expected_keys.items() for key in expected if key not in keys[name]]


def test_recipes_keep_released_settings():
    for name, released_settings in read_fixture("recipes").items():
        settings, expected = get_recipe_settings(name), released_settings | CHANGED_SETTINGS.get(name, {})
        assert expected.keys() <= settings.keys(), name
        assert name in REPLACED_RECIPES or {key: settings[key] for key in expected} == expected, name


def test_commands_keep_released_keys(scenes_manifest, tmp_path):
    assert find_missing_keys(collect_command_keys(scenes_manifest, tmp_path), read_fixture("commands")) == []


def test_compare_keeps_released_keys(scenes_manifest, tmp_path, in_process_workers):
    pytest.importorskip("torch")
    assert find_missing_keys(collect_compare_keys(scenes_manifest, tmp_path), read_fixture("compare")) == []


def test_public_api_keeps_released_names_and_parameters():
    signatures = collect_public_signatures()
    for name, expected in read_fixture("api").items():
        assert signatures[name]["positional"][: len(expected["positional"])] == expected["positional"], name
        assert set(expected["keyword"]) <= set(signatures[name]["keyword"]), name
