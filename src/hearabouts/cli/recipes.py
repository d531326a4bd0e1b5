"""The `recipes` command."""

import msgspec

import hearabouts
from hearabouts.cli.options import Settings
from hearabouts.errors import ModelError, UsageError
from hearabouts.training.recipes.builtin import DESCRIPTIONS
from hearabouts.training.recipes.loading import UnusableRecipeError, is_model_path, parse_model_recipe


def recipes(name: str | None = None, /, *, settings: Settings = ()) -> None:
    """List the recipes, or print one as TOML.

    Parameters
    ----------
    name
        A recipe's name, a TOML file, or a model file, for the recipe that made it.
    """
    if name and is_model_path(name) and not settings:
        _print_model_recipe(name)
    elif name:
        print(hearabouts.load_recipe(name, settings).to_toml(), end="")
    elif settings:
        raise UsageError("--set applies to one recipe; pass its name")
    else:
        print("# `hearabouts recipes NAME` prints a recipe's settings.")
        print("\n".join(f'{recipe:10} = "{description}"' for recipe, description in DESCRIPTIONS.items()))


def _print_model_recipe(path: str) -> None:
    """Settings that are newer than the model get the values that equal their absence."""
    card = hearabouts.load(path).card
    if "sounds" in card.settings:  # As a file, this is the model.
        print(msgspec.toml.encode(card.settings["sounds"]).decode(), end="")
        return
    try:
        text = parse_model_recipe(card, path).to_toml()
    except UnusableRecipeError:
        try:
            text = msgspec.toml.encode(card.settings).decode()
        except TypeError as error:
            raise ModelError(f"{path}: has damaged settings; copy or train the model again") from error
    adaptation = ", and then adapted" if card.adapted else ""
    print(f"# Trained with --seed {card.seed} for {card.epochs} epochs{adaptation}.\n{text}", end="")
