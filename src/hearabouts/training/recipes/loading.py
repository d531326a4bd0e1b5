"""From a name or a TOML file, and overrides of its settings, to a validated recipe."""

import os
import re
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from copy import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAliasType, get_args

import msgspec

from hearabouts.data.tables import read_text
from hearabouts.errors import UsageError, format_spelling_hint
from hearabouts.inference.card import Card
from hearabouts.inference.model_file import find_export_file
from hearabouts.nn.config import ComponentConfig
from hearabouts.training.methods.distillation import Distil
from hearabouts.training.recipes.builtin import RECIPES
from hearabouts.training.recipes.registry import COMPONENT_SECTIONS, resolve_component
from hearabouts.training.recipes.settings import Recipe
from hearabouts.types import PathLike

_SIZE_NAMES = ("hop", "window", "fft")


class UnusableRecipeError(UsageError):
    """A model's settings name a module that has not been imported, or are not valid in this release."""


def load_recipe(
    recipe: PathLike | Recipe = "default",
    settings: Mapping[str, Any] | Iterable[str] = (),
    *,
    epochs: int | None = None,
    teachers: Iterable[PathLike] = (),
) -> Recipe:
    """Return a recipe with `settings` applied.

    Parameters
    ----------
    recipe
        A built-in recipe's name, a TOML file that overrides the settings of its `base` recipe, a `Recipe`, or a model
        file, for the recipe that made it.
    settings
        Overrides, as `{"schedule.batch_size": 16}` or `["schedule.batch_size=16"]`. A unique suffix of a key suffices.
        A `network` or `method` may be a class, or a name of the form `module:Class`, which imports that module.
    epochs
        Overrides `schedule.epochs`.
    teachers
        Model files to distill. They select the method `distil`.

    Raises
    ------
    HearaboutsError
        If a name, key or value is invalid.
    """
    base_recipe, file_overrides = (recipe, {}) if isinstance(recipe, Recipe) else _find_recipe(os.fspath(recipe))
    sections = base_recipe.to_dict()
    _apply_overrides(sections, file_overrides)
    overrides = parse_settings(settings)
    if epochs is not None:
        overrides["schedule.epochs"] = epochs
    teachers = [teachers] if isinstance(teachers, str | os.PathLike) else teachers
    if teacher_paths := [os.fspath(teacher) for teacher in teachers]:
        overrides |= {"method": Distil.get_name(), "method.teachers": teacher_paths}
    _apply_overrides(sections, overrides)
    return parse_recipe(sections)


def parse_recipe(sections: Mapping[str, Any]) -> Recipe:
    """Return the recipe for a result of `Recipe.to_dict`. Raise `UsageError` for an invalid setting."""
    components = {}
    for section in COMPONENT_SECTIONS:
        values = dict(sections[section])
        components[section] = _convert_values(values, resolve_component(section, values.pop("name")), section)
    other_sections = {key: values for key, values in sections.items() if key not in components}
    recipe = replace(_convert_values(other_sections, Recipe, ""), **components)
    recipe.method.validate_network(recipe.network)
    return recipe


def _convert_values(values: dict[str, Any], struct_type: type[msgspec.Struct], section: str) -> Any:
    try:
        return msgspec.convert(values, struct_type, strict=False)
    except msgspec.ValidationError as error:
        cause, _, location = str(error).partition(" - at ")
        key = f"{section}{location.strip('`$')}".strip(".") or "recipe"
        remedy = _describe_valid_values(struct_type, re.findall(r"\w+", location))
        raise UsageError(f"setting {key}: {cause[0].lower()}{cause[1:]}; {remedy}") from error


def _find_recipe(name: str) -> tuple[Recipe, dict[str, Any]]:
    """Return the built-in recipe `name` and no overrides, or the base recipe and the overrides of the file `name`."""
    if name in RECIPES:
        return RECIPES[name], {}
    path = Path(name)
    if is_model_path(name):
        return _read_model_recipe(name), {}
    if not path.is_file() and path.suffix != ".toml":
        raise UsageError(f"there is no recipe or file '{name}'; {format_spelling_hint(name, RECIPES)}")
    try:
        overrides = dict(_iter_leaves(tomllib.loads(read_text(path))))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}; `hearabouts recipes default` prints a valid file") from error
    if (base_name := str(overrides.pop("base", "default"))) not in RECIPES:
        raise UsageError(f"{path}: there is no base recipe '{base_name}'; {format_spelling_hint(base_name, RECIPES)}")
    return RECIPES[base_name], {"name": path.stem, **overrides}


def is_model_path(name: str) -> bool:
    """Return whether `name`, which is no built-in recipe, denotes a model and not a recipe file."""
    has_model_name = name in ("starter", "sounds") or name.lower().endswith((".hear", ".onnx", ".tflite"))
    return name not in RECIPES and (has_model_name or zipfile.is_zipfile(name) or bool(find_export_file(name)))


def _read_model_recipe(path: str) -> Recipe:
    from hearabouts.inference.model import load

    return parse_model_recipe(load(path).card, path)


def parse_model_recipe(card: Card, model_name: str) -> Recipe:
    """Return the recipe in `card`. Raise `UnusableRecipeError` if that would import a module."""
    sections = card.settings
    if "sounds" in sections:
        raise UnusableRecipeError(f"{model_name}: is ready-made, and has no recipe; train with --recipe pretrained")
    try:
        for section in COMPONENT_SECTIONS:
            module_name, is_external, _ = sections[section]["name"].partition(":")
            if is_external and module_name not in sys.modules:
                raise UsageError(f"its {section} is from the module '{module_name}', and a model file may not run code")
        return parse_recipe(sections)
    except (UsageError, KeyError, TypeError, ValueError, AttributeError) as error:
        cause = str(error).partition("; ")[0]
        raise UnusableRecipeError(
            f"{model_name}: its recipe cannot be used as it is ({cause}); "
            "save the output of `hearabouts recipes MODEL`, check it, and pass that file"
        ) from error


def find_setting(recipe: Recipe, key: str) -> tuple[str, Any] | None:
    """Return the full key and the value of a setting of `recipe` that `key` may abbreviate, or None."""
    full_key = f"{key}.name" if key in COMPONENT_SECTIONS else key
    leaves = dict(_iter_leaves(recipe.to_dict()))
    if not any(leaf_key == full_key or leaf_key.endswith(f".{full_key}") for leaf_key in leaves):
        return None
    return (full_key := _expand_key(full_key, list(leaves))), leaves[full_key]


def parse_settings(settings: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    """Return the values of either form of `load_recipe`'s `settings` by their keys."""
    settings = [settings] if isinstance(settings, str) else settings
    return dict(_iter_leaves(settings) if isinstance(settings, Mapping) else map(_parse_setting, settings))


def _iter_leaves(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested mappings."""
    for key, value in mapping.items():
        yield from (_iter_leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)])


def _parse_setting(setting: str) -> tuple[str, str]:
    key, separator, value = setting.partition("=")
    if not separator:
        raise UsageError(f"the setting '{setting}' has no value; write KEY=VALUE")
    return key.strip(), value.strip()


def _apply_overrides(sections: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    overrides = dict(overrides)
    # The network and the method come first, since they determine the other keys.
    for section in COMPONENT_SECTIONS:
        current_name = sections[section]["name"]
        value = overrides.pop(f"{section}.name", overrides.pop(section, current_name))
        is_class = isinstance(value, type) and issubclass(value, ComponentConfig)
        name = value.get_name() if is_class else str(value).strip("'\"")
        if name != current_name:
            sections[section] = msgspec.to_builtins(resolve_component(section, name)()) | {"name": name}
    full_keys = [key for key, _ in _iter_leaves(sections)]
    overrides = {_expand_key(key, full_keys): value for key, value in overrides.items()}
    for key, value in (_scale_frame_sizes(sections["frontend"], overrides) | overrides).items():
        *parent_keys, leaf_key = key.split(".")
        parent = sections
        for parent_key in parent_keys:
            parent = parent[parent_key]
        parent[leaf_key] = _parse_value(value, parent[leaf_key]) if isinstance(value, str) else value


def _scale_frame_sizes(frontend: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes, in samples, that keep the frames' duration at a `frontend.sample_rate` in `overrides`."""
    try:
        ratio = float(overrides["frontend.sample_rate"]) / float(frontend["sample_rate"])
        hop_size, window_size, fft_size = (round(ratio * float(frontend[f"{name}_size"])) for name in _SIZE_NAMES)
        window_size = int(overrides.get("frontend.window_size", window_size))
        fft_size = int(overrides.get("frontend.fft_size", 1 << (max(fft_size, window_size) - 1).bit_length()))
    except KeyError, TypeError, ValueError, OverflowError:  # `parse_recipe` reports an invalid value.
        return {}
    window_size = min(window_size, fft_size)
    sizes = zip(_SIZE_NAMES, (min(hop_size, window_size), window_size, fft_size), strict=True)
    return {} if ratio == 1 else {f"frontend.{name}_size": size for name, size in sizes}


def _expand_key(key: str, full_keys: list[str]) -> str:
    """Return the one of `full_keys` that equals `key` or ends with it."""
    matches = [key] if key in full_keys else [full_key for full_key in full_keys if full_key.endswith(f".{key}")]
    if len(matches) > 1:
        raise UsageError(f"the setting '{key}' is ambiguous; write {' or '.join(matches)}")
    if matches:
        return matches[0]
    keys_by_spelling = {full_key.rpartition(".")[2]: full_key for full_key in full_keys}
    keys_by_spelling |= {full_key: full_key for full_key in full_keys}
    closest_key = keys_by_spelling[get_close_matches(key, keys_by_spelling, n=1, cutoff=0)[0]]
    raise UsageError(f"there is no setting '{key}'; did you mean '{closest_key}'? `hearabouts recipes NAME` lists all")


def _parse_value(text: str, current_value: Any) -> Any:
    """Lists need no brackets and strings no quotes. msgspec converts numbers and booleans later."""
    if isinstance(current_value, list | tuple):
        return [item.strip(" '\"") for item in text.strip("[]").split(",") if item.strip()]
    return text.strip("'\"")


def _describe_valid_values(value_type: Any, field_names: Iterable[str]) -> str:
    """Return the remedy for an invalid value of the field that `field_names` lead to from `value_type`."""
    for name in field_names:
        if hasattr(value_type, "__struct_fields__"):
            value_type = next((field.type for field in msgspec.structs.fields(value_type) if field.name == name), None)
    value_type = value_type.__value__ if isinstance(value_type, TypeAliasType) else value_type
    choices = [choice for choice in get_args(value_type) if isinstance(choice, str)]
    return f"choose from {', '.join(choices)}" if choices else "`hearabouts recipes NAME` shows valid values"
