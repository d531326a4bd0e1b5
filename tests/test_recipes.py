import tomllib

import pytest

from hearabouts import load_recipe
from hearabouts.errors import UsageError
from hearabouts.nn.networks.lcnn import Lcnn
from hearabouts.training.methods.mcd import Mcd
from hearabouts.training.recipes.builtin import RECIPES


@pytest.mark.parametrize("name", RECIPES)
def test_recipes_command_prints_toml_that_loads_to_same_recipe(run_cli, tmp_path, name):
    (tmp_path / "mine.toml").write_text(run_cli("recipes", name).out, encoding="utf-16")
    assert load_recipe(tmp_path / "mine.toml") == RECIPES[name]


def test_recipes_command_without_name_lists_recipes_as_toml(run_cli):
    assert list(tomllib.loads(run_cli("recipes").out)) == list(RECIPES)


def test_load_recipe_from_file_overrides_base_recipe(tmp_path):
    (tmp_path / "mine.toml").write_text('base = "mcd"\n[method]\ntargets = ["b"]\n')
    recipe = load_recipe(tmp_path / "mine.toml")
    assert (recipe.name, recipe.method, recipe.frontend) == ("mine", Mcd(targets=("b",)), RECIPES["mcd"].frontend)


def test_load_recipe_treats_string_and_mapping_settings_equally():
    recipe = load_recipe("mcd", ["attention=se", "network=lcnn", "targets=007, b", "learning_rate=1e-2", "log=False"])
    settings = {"network": {"name": "lcnn", "attention": "se"}, "method.targets": ["007", "b"]}
    assert recipe == load_recipe("mcd", settings | {"schedule.learning_rate": 0.01, "scaling.log": False})
    assert (recipe.network, recipe.method.targets) == (Lcnn(attention="se"), ("007", "b"))


@pytest.mark.parametrize(
    ("recipe", "setting", "expected_message"),
    [
        ("default", "schedule.batchsize=8", "did you mean 'schedule.batch_size'"),
        ("default", "lerning_rate=1", "did you mean 'schedule.learning_rate'"),
        ("default", "network=lcn", "did you mean 'lcnn'"),
        ("default", "batch_size=many", "schedule.batch_size: expected `int`"),
        ("default", "batch_size=0", ">= 2"),
        ("default", "learning_rate=nan", "schedule.learning_rate"),
        ("default", "optimiser=lion", "choose from adam, adamw, sgd"),
        ("default", "hop_size=4096", "hop_size <= window_size"),
        ("default", "epochs", "KEY=VALUE"),
        ("defualt", "epochs=1", "did you mean 'default'"),
    ],
)
def test_load_recipe_invalid_setting_raises_error_with_remedy(recipe, setting, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        load_recipe(recipe, [setting])


@pytest.mark.parametrize(
    ("name", "settings", "expected_sizes"),
    [
        ("default", ["sample_rate=16000"], (320, 512, 512)),
        ("default", ["sample_rate=44100"], (882, 1411, 2048)),
        ("default", ["sample_rate=16000", "hop_size=160"], (160, 512, 512)),
        ("default", ["window_size=1024", "sample_rate=16000"], (320, 1024, 1024)),
        ("default", ["sample_rate=48000", "fft_size=1024"], (960, 1024, 1024)),
        ("baseline", ["sample_rate=44100"], (882, 1764, 2048)),
    ],
)
def test_sample_rate_scales_the_sizes_that_are_not_set(name, settings, expected_sizes):
    frontend = load_recipe(name, settings).frontend
    assert (frontend.hop_size, frontend.window_size, frontend.fft_size) == expected_sizes
