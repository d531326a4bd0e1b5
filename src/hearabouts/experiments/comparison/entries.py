"""The rows of a comparison: recipes from names, files and inline settings, and saved models."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hearabouts.errors import UsageError
from hearabouts.experiments.comparison.runs import SavedModel
from hearabouts.inference.model import Model, load
from hearabouts.nn.config import ComponentConfig
from hearabouts.training.recipes.loading import find_setting, is_model_path, load_recipe, parse_settings
from hearabouts.training.recipes.registry import COMPONENT_SECTIONS
from hearabouts.training.recipes.settings import Recipe
from hearabouts.types import PathLike

type _Entry = PathLike | Recipe | Model
type Recipes = Iterable[_Entry] | Mapping[str, _Entry]
type Settings = Mapping[str, Any] | Iterable[str]

_MAX_ROW_COUNT = 500


def resolve_recipes(recipes: Recipes, settings: Settings, epochs: int | None) -> dict[str, Recipe | SavedModel]:
    """Return each row's recipe by its title. A row's own settings, as in `mcd targets=b`, override `settings`.

    A list of values for one setting gives a row for each, and several lists give every combination.
    """
    common_settings = parse_settings(settings)
    recipes = [recipes] if isinstance(recipes, str | os.PathLike | Recipe | Model) else recipes
    entries = recipes.items() if isinstance(recipes, Mapping) else [("", entry) for entry in recipes]
    recipes_by_title: dict[str, Recipe | SavedModel] = {}
    for explicit_title, entry in entries:
        for title, recipe in _iter_rows(explicit_title, entry, common_settings, epochs):
            if title in recipes_by_title:
                raise UsageError(f"two rows are called '{title}'; add name=OTHER to one, or remove it")
            recipes_by_title[title] = recipe
            if len(recipes_by_title) > _MAX_ROW_COUNT:
                raise UsageError(f"the recipes and lists of values give over {_MAX_ROW_COUNT} rows; sweep fewer")
    if not recipes_by_title:
        raise UsageError("there is nothing to compare; give at least one recipe or model")
    return recipes_by_title


def _iter_rows(
    explicit_title: str, entry: _Entry, common_settings: dict[str, Any], epochs: int | None
) -> Iterator[tuple[str, Recipe | SavedModel]]:
    if isinstance(entry, Model):
        yield explicit_title or f"{entry.card.recipe} {entry.digest[:8]}", SavedModel(entry)
        return
    source, row_texts = _parse_entry(entry)
    if not isinstance(source, Recipe) and not row_texts and is_model_path(os.fspath(source)):
        yield explicit_title or os.fspath(source), SavedModel(load(source), Path(source))
        return
    source_recipe, row_settings = load_recipe(source), parse_settings(row_texts)
    settings = {key: value for key, value in common_settings.items() if key not in row_settings} | row_settings
    # The network and the method come first, since they determine which other settings exist.
    components = {key: value for key, value in settings.items() if key.removesuffix(".name") in COMPONENT_SECTIONS}
    for component_values in _iter_combinations(source_recipe, components):
        base_recipe = load_recipe(source_recipe, component_values)
        # A common list that the row or `epochs` overrides would give equal recipes under different titles.
        fixed_keys = [*row_settings, "schedule.epochs"] if epochs else row_settings
        fixed_settings = [setting for key in fixed_keys if (setting := find_setting(base_recipe, key))]
        other_settings = {
            key: value
            for key, value in settings.items()
            if key not in components and (key in row_settings or find_setting(base_recipe, key) not in fixed_settings)
        }
        for values in _iter_combinations(base_recipe, other_settings):
            common_values = {key: value for key, value in values.items() if key not in row_settings}
            row_values = {key: value for key, value in values.items() if key in row_settings}
            recipe = load_recipe(load_recipe(base_recipe, common_values, epochs=epochs), row_values)
            values |= component_values
            name = explicit_title or (recipe.name if recipe.name != base_recipe.name else "")
            title_keys = [
                key
                for key in settings
                if key in values and (values[key] != settings[key] or (key in row_settings and not name))
            ]
            yield (
                " ".join([name or base_recipe.name, *(f"{key}={_format_value(values[key])}" for key in title_keys)]),
                recipe,
            )


def _iter_combinations(recipe: Recipe, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for values in product(*(_list_values(recipe, key, value) for key, value in settings.items())):
        yield dict(zip(settings, values, strict=True))


def _list_values(recipe: Recipe, key: str, value: Any) -> Sequence[Any]:
    """Return the values to sweep. A setting that is a list itself needs a list of lists, as in `[b],[c]`."""
    full_key, current_value = find_setting(recipe, key) or ("", None)
    if full_key in ("", "name"):
        return [value]
    is_list_setting = isinstance(current_value, list)
    if isinstance(value, str) and is_list_setting:
        lists = re.findall(r"\[([^][]*)]", value)
        return lists if len(lists) > 1 else [value]
    if isinstance(value, str):
        is_sweep = "," in value and not Path(value).exists()
        if is_sweep and re.fullmatch(r"[+-]?0,\d\d+|[1-9]\d{0,2}(,000)+", value):  # `0,001` or `1,000`
            raise UsageError(f"setting {key}: '{value}' may be one number or a list; write it with a point, or in [ ]")
        return [item.strip() for item in value.strip("[]{}").split(",")] if is_sweep else [value]
    items = value.tolist() if isinstance(value, np.ndarray) else value
    is_sweep = isinstance(items, list | tuple | range) and len(items) > 0
    if is_sweep and (not is_list_setting or all(isinstance(item, list | tuple) for item in items)):
        return list(items)
    return [value]


def _format_value(value: Any) -> str:
    if isinstance(value, type) and issubclass(value, ComponentConfig):
        return value.get_name()
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _parse_entry(entry: PathLike | Recipe) -> tuple[PathLike | Recipe, list[str]]:
    """Return the recipe that `entry` names, and the settings after it."""
    if not isinstance(entry, str) or Path(entry).exists():
        return entry, []
    try:
        name, *settings = shlex.split(entry.replace("\\", "/")) or [""]
    except ValueError as error:
        raise UsageError(f"the recipe {entry} has an open quote; close it") from error
    return name, settings
