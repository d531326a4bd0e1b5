"""A Sphinx extension that writes docs/reference/ from the docstrings, the commands' help and the recipe settings."""

import ast
import inspect
import json
import re
import typing
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect as schema
from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer

import hearabouts
from hearabouts.cli import build_app
from hearabouts.nn.networks import NETWORKS
from hearabouts.training.recipes.registry import METHODS

_OUTPUT_DIRECTORY = Path(__file__).with_name("reference")
_REGISTRIES = {"network": NETWORKS, "method": METHODS}
_SCALAR_TYPE_NAMES = {
    schema.BoolType: "boolean",
    schema.IntType: "integer",
    schema.FloatType: "number",
    schema.StrType: "string",
    schema.NoneType: "none",
}
_BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def render_api_page() -> str:
    """Return reStructuredText for the public names and for the classes that they return."""
    public_objects = {name: getattr(hearabouts, name) for name in hearabouts.__all__}
    functions = [name for name, value in public_objects.items() if not inspect.isclass(value)]
    classes = [name for name, value in public_objects.items() if inspect.isclass(value)]
    text = "Python API\n==========\n\n.. module:: hearabouts\n\nFunctions\n---------\n\n"
    text += "".join(f".. autofunction:: {name}\n" for name in functions)
    text += "\nClasses\n-------\n\n" + "".join(f".. autoclass:: {name}\n   :members:\n" for name in classes)
    text += "\nReturned classes\n----------------\n\nThe calls above return these. Their modules are not public.\n\n"
    for result_class in _find_returned_classes(list(public_objects.values())):
        text += f".. currentmodule:: {result_class.__module__}\n"
        text += f".. autoclass:: {result_class.__name__}()\n   :members:\n"
    return text


def render_nn_page() -> str:
    """Return reStructuredText for `hearabouts.nn`. Its names are read from its stub, since torch may be absent."""
    text = "PyTorch modules\n===============\n\nThese are imported from ``hearabouts.nn``.\n\n"
    stub = ast.parse((Path(hearabouts.__file__).parent / "nn/__init__.pyi").read_text(encoding="utf-8"))
    for statement in stub.body:
        name = statement.names[0].name
        directive = "autoclass" if name[0].isupper() else "autofunction"
        text += f".. {directive}:: hearabouts.nn.{statement.module}.{name}\n" + "   :members:\n" * name[0].isupper()
    return text


def _find_returned_classes(public_objects: list[Any]) -> list[type]:
    """Return the other classes of hearabouts that are reachable through return values and documented attributes."""
    reachable_objects = list(public_objects)
    for value in reachable_objects:  # grows during the loop
        for annotation in _iter_result_annotations(value):
            reachable_objects += [item for item in set(_iter_own_classes(annotation)) if item not in reachable_objects]
    return sorted(reachable_objects[len(public_objects) :], key=lambda result_class: result_class.__name__)


def _iter_result_annotations(value: Any) -> Iterator[Any]:
    if isinstance(value, property | cached_property):
        value = value.fget if isinstance(value, property) else value.func
    if inspect.isfunction(value) and value.__doc__:
        yield get_annotations(value, format=Format.FORWARDREF).get("return")
    elif inspect.isclass(value):
        attribute_lines = re.findall(r"^\w+(?:, \w+)*(?=$| :)", inspect.getdoc(value) or "", re.MULTILINE)
        documented_names = ", ".join(attribute_lines).split(", ")
        annotations = get_annotations(value, format=Format.FORWARDREF)
        yield from (annotation for name, annotation in annotations.items() if name in documented_names)
        for name, member in vars(value).items():
            if not name.startswith("_"):
                yield from _iter_result_annotations(member)


def _iter_own_classes(annotation: Any) -> Iterator[type]:
    annotation_class = typing.get_origin(annotation) or annotation
    if inspect.isclass(annotation_class) and annotation_class.__module__.startswith("hearabouts."):
        yield annotation_class
    for argument in typing.get_args(annotation):
        yield from _iter_own_classes(argument)


def render_cli_page() -> str:
    """Return Markdown with each command's `--help`."""
    _, commands = re.split(r"^(?=## hearabouts \w)", build_app().generate_docs(), maxsplit=1, flags=re.MULTILINE)
    return f"# Command line\n\nEach command's `--help`. [Commands](../commands.md) has examples.\n\n{commands}"


def render_settings_page() -> str:
    """Return Markdown with a table for each section of a recipe, and for each network and method."""
    recipe = hearabouts.load_recipe("default")
    text = (
        "# Recipe settings\n\nChange a setting with `--set KEY=VALUE`, with `settings=` in Python, or in a "
        "[recipe file](../commands.md#recipes). The defaults shown are those of the `default` recipe, and for a network"
        " or a method its own. `hearabouts recipes NAME` prints another recipe's values.\n"
    )
    for field in msgspec.structs.fields(recipe):
        section = getattr(recipe, field.name)
        if registry := _REGISTRIES.get(field.name):
            text += f"\n## {field.name}\n\n`--set {field.name}=NAME` selects one of these.\n"
            for name, config_class in registry.items():
                text += _render_section(f"### {name}", field.name, config_class())
        elif isinstance(section, msgspec.Struct):
            text += _render_section(f"## {field.name}", field.name, section)
    return text


def _render_section(heading: str, key_prefix: str, section: msgspec.Struct) -> str:
    rows = "".join(f"| {' | '.join(row)} |\n" for row in _iter_setting_rows(key_prefix, section))
    table = f"| Key | Type and range | Default | Description |\n|---|---|---|---|\n{rows}" if rows else "No settings.\n"
    return f"\n{heading}\n\n{inspect.cleandoc(section.__doc__ or '')}\n\n{table}"


def _iter_setting_rows(key_prefix: str, section: msgspec.Struct) -> Iterator[tuple[str, ...]]:
    for field in msgspec.structs.fields(section):
        key, value = f"{key_prefix}.{field.encode_name}", getattr(section, field.name)
        description = _get_attribute_docstring(type(section), field.name)
        if isinstance(value, msgspec.Struct):
            yield f"`{key}`", "section", "", description or (value.__doc__ or "").partition("\n")[0]
            yield from _iter_setting_rows(key, value)
        else:
            yield f"`{key}`", _format_type(schema.type_info(field.type)), f"`{json.dumps(value)}`", description


def _get_attribute_docstring(section_class: type, attribute_name: str) -> str:
    """Return the string below the attribute's definition, in `section_class` or its nearest base, as one table cell."""
    for base in section_class.__mro__:
        if base.__module__.startswith("hearabouts."):
            docstrings = ModuleAnalyzer.for_module(base.__module__).find_attr_docs()
            if lines := docstrings.get((base.__qualname__, attribute_name)):
                return " ".join(lines).strip().replace("|", r"\|")
    return ""


def _format_type(value_type: schema.Type) -> str:
    match value_type:
        case schema.Metadata(type=inner_type):
            return _format_type(inner_type)
        case schema.UnionType(types=member_types):
            return " or ".join(map(_format_type, member_types))
        case schema.LiteralType(values=values):
            return " or ".join(f"`{value}`" for value in values)
        case schema.TupleType(item_types=item_types):
            return f"list of {len(item_types)}, each {_format_type(item_types[0])}"
        case schema.CollectionType(item_type=item_type):
            return f"list, each {_format_type(item_type)}"
    bounds = [
        f"{symbol} {bound:,.10g}"
        for name, symbol in _BOUND_SYMBOLS.items()
        if (bound := getattr(value_type, name, None)) is not None
    ]
    return f"{_SCALAR_TYPE_NAMES[type(value_type)]} {' and '.join(bounds)}".strip()


def write_reference_pages(app: Sphinx) -> None:
    _OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    pages = {
        "api.rst": render_api_page(),
        "nn.rst": render_nn_page(),
        "cli.md": render_cli_page(),
        "settings.md": render_settings_page(),
    }
    for file_name, text in pages.items():
        (_OUTPUT_DIRECTORY / file_name).write_text(text, encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_reference_pages)
