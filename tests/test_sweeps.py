"""Lists of values in `compare`, fractions of the training data, and the recipe of a saved model."""

import math
import tomllib
from collections import Counter
from copy import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.data.splits import subsample_clips
from hearabouts.errors import UsageError
from hearabouts.experiments.comparison.entries import resolve_recipes


@pytest.mark.parametrize(
    ("recipes", "settings", "expected_titles"),
    [
        (["kd-mcd temperature=1,2"], [], ["kd-mcd temperature=1", "kd-mcd temperature=2"]),
        (["default"], ["batch_size=[8, 16]", "effort=2"], ["default batch_size=8", "default batch_size=16"]),
        (["default"], {"schedule": {"effort": [0.5, 1]}}, ["default schedule.effort=0.5", "default schedule.effort=1"]),
        (["mcd targets=b,c"], [], ["mcd targets=b,c"]),
        (["mcd targets=[b],[b,c]"], [], ["mcd targets=b", "mcd targets=b,c"]),
        (["mcd"], {"targets": ["b", "c"]}, ["mcd"]),
        ({"mine": "lcnn network=lcnn,resnet attention=se"}, [], ["mine network=lcnn", "mine network=resnet"]),
        (["default effort=3"], ["schedule.effort=1,2"], ["default effort=3"]),
        (["default"], "effort=1,2", ["default effort=1", "default effort=2"]),
        (["default effort=3", "lcnn name=a,b"], ["effort=1,2"], ["default effort=3", "a,b effort=1", "a,b effort=2"]),
    ],
)
def test_resolve_recipes_gives_row_for_each_value(recipes, settings, expected_titles):
    assert list(resolve_recipes(recipes, settings, None)) == expected_titles


def test_resolve_recipes_does_not_sweep_epochs_that_argument_overrides():
    assert list(resolve_recipes(["default"], ["epochs=1,2"], 3)) == ["default"]


def test_resolve_recipes_combines_lists():
    recipes = resolve_recipes(["mcd generator_steps=1,3"], ["learning_rate=1e-3,0.01"], 5).values()
    values = {
        (recipe.method.generator_steps, recipe.schedule.learning_rate, recipe.schedule.epochs) for recipe in recipes
    }
    assert values == {(1, 1e-3, 5), (1, 0.01, 5), (3, 1e-3, 5), (3, 0.01, 5)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["weight_decay=0,05"], "one number or a list"),
        (["effort=1,1"], "two rows"),
        ({"epochs": range(1, 999)}, "over 500"),
    ],
)
def test_resolve_recipes_rejects_ambiguous_or_excessive_sweep(settings, message):
    with pytest.raises(UsageError, match=message):
        resolve_recipes(["default"], settings, None)


@given(
    st.lists(st.tuples(st.sampled_from("xy"), st.sampled_from("ab"), st.integers(0, 5)), min_size=1, max_size=60),
    st.integers(0, 9),
)
def test_subsample_clips_is_stratified_nested_and_prefers_whole_groups(rows, seed):
    clips = [
        Clip(Path(str(index)), "", label, device, f"g{group}") for index, (label, device, group) in enumerate(rows)
    ]
    small, large = (subsample_clips(clips, fraction, seed) for fraction in (0.25, 0.5))
    assert set(small) <= set(large)
    counts = Counter((clip.label, clip.device) for clip in clips)
    assert Counter((clip.label, clip.device) for clip in large) == {
        key: math.ceil(count / 2) for key, count in counts.items()
    }
    kept, dropped = (
        {(clip.label, clip.device, clip.group) for clip in part} for part in (large, set(clips) - set(large))
    )
    assert max(Counter(key[:2] for key in kept & dropped).values(), default=0) <= 1


def test_compare_train_fraction_trains_on_fewer_clips(
    run_cli, scenes_manifest, tmp_path, in_process_workers, stub_onnx_export
):
    options = ["--train-fraction", 0.3, 1, "--epochs", 1, "--accelerator", "cpu", "--out", tmp_path]
    assert "default train_fraction=0.3" in run_cli("compare", scenes_manifest, "--recipe", "default", *options).out
    cards = [hearabouts.load(path).card for path in sorted(tmp_path.glob("models/*"))]
    assert [(card.training_clips, card.settings["schedule"]["accelerator"]) for card in cards] == [
        (20, "cpu"),
        (60, "cpu"),
    ]


def test_recipes_of_model_prints_file_that_gives_same_recipe(run_cli, baseline_model, tmp_path):
    baseline_model.save(model_path := tmp_path / "model")
    (recipe_path := tmp_path / "again.toml").write_text(run_cli("recipes", model_path).out)
    assert hearabouts.load_recipe(recipe_path).to_dict() == baseline_model.card.settings
    assert tomllib.loads(run_cli("recipes", model_path, "--set", "epochs=7").out)["schedule"]["epochs"] == 7


def test_recipes_of_released_model_does_not_gain_newer_augmentations(run_cli, tmp_path):
    (path := tmp_path / "old.toml").write_text(
        run_cli("recipes", Path(__file__).with_name("fixtures") / "format-1.hear").out
    )
    assert not hearabouts.load_recipe(path).augmentation.swap_silence


def test_recipe_of_model_never_imports_a_module(run_cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("strangers_network.py").write_text("raise SystemExit('imported')")
    card = replace(model.card, settings=model.card.settings | {"network": {"name": "strangers_network:Net"}})
    hearabouts.Model(replace(model.artifacts, card=card)).save("model.hear")
    assert tomllib.loads(run_cli("recipes", "model.hear").out)["network"]["name"] == "strangers_network:Net"
    with pytest.raises(UsageError, match="may not run code"):
        hearabouts.load_recipe("model.hear")
