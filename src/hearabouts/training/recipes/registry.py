"""Networks and methods by name. A user's own is named as `module:Class`."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from hearabouts.errors import UsageError, format_spelling_hint
from hearabouts.nn.config import ComponentConfig, Network
from hearabouts.nn.networks import NETWORKS
from hearabouts.training.methods.base import Method, Supervised
from hearabouts.training.methods.dann import Dann
from hearabouts.training.methods.distillation import Distil, KdMcd, KdMmd, KdPretrained
from hearabouts.training.methods.mcd import Mcd
from hearabouts.training.methods.mmd import Mmd
from hearabouts.training.methods.probe import Probe

METHODS: dict[str, type[Method]] = {
    method.get_name(): method for method in (Supervised, Probe, Dann, Mmd, Mcd, Distil, KdPretrained, KdMcd, KdMmd)
}
COMPONENT_SECTIONS = ("network", "method")


def resolve_component(section: str, name: str) -> type[ComponentConfig]:
    """Return the class that `name` selects in `section`, which is `network` or `method`.

    A name of the form `module:Class` imports that module, so it must come from the user and never from a model file.
    """
    registry, base_class = (NETWORKS, Network) if section == "network" else (METHODS, Method)
    if name in registry:
        return registry[name]
    if ":" not in name:
        raise UsageError(f"there is no {section} '{name}'; {format_spelling_hint(name, registry)}")
    try:
        _make_importable(name.partition(":")[0].partition(".")[0])
        component_class = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"the {section} '{name}' cannot be imported ({error}); name a top-level class as module:Class, "
            "with the module in the working directory or on PYTHONPATH"
        ) from error
    if not (isinstance(component_class, type) and issubclass(component_class, base_class)):
        package = "hearabouts.nn" if section == "network" else "hearabouts.training.methods"
        raise UsageError(f"the {section} '{name}' must be a subclass of {package}.{base_class.__name__}; derive it")
    try:
        component_class()
    except TypeError as error:
        raise UsageError(f"the {section} '{name}' has a setting without a default ({error}); give it one") from error
    return component_class


def _make_importable(package: str) -> None:
    """Add the working directory to `sys.path` if only it has `package`, since a console script's path lacks it."""
    if package not in sys.modules and not find_spec(package) and PathFinder.find_spec(package, [str(Path.cwd())]):
        sys.path.append(str(Path.cwd()))
