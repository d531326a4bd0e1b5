"""Trained models in the cache, so that teachers and comparisons never train the same one twice, and their keys."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from hearabouts.data.splits import compute_group_ids
from hearabouts.errors import ModelError
from hearabouts.execution.environment import is_rank_zero
from hearabouts.execution.job import POLL_INTERVAL_SECONDS, Job
from hearabouts.inference.model import Model, load
from hearabouts.nn.config import ComponentConfig
from hearabouts.storage.cache import Cache, compute_digest, compute_file_digests
from hearabouts.storage.files import atomic_write
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData
from hearabouts.types import Seconds

_LIBRARIES = ("numpy", "scipy", "onnx", "onnxruntime")
# Exclusions, so that a new module counts until it is listed here.
_UNRELATED_SOURCES = ("cli/", "experiments/", "reports/")


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    seconds: Seconds
    """The duration of the training when it ran, with its teachers' but without the features."""
    is_cached: bool = False


class ModelCacheEntry:
    """The cached result for one `compute_training_digest`."""

    def __init__(self, cache: Cache, digest: str) -> None:
        self._cache, self._path = cache, cache.get_entry_path("models", f"{digest}.hear")
        cache.require_writable(self._path)
        self._path.parent.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def acquire_lock(self, job: Job) -> Iterator[None]:
        """Wait for any other job that is training this entry. Under torchrun, rank zero holds the lock for all."""
        lock = FileLock(self._path.with_suffix(".lock"))
        while is_rank_zero() and not lock.is_locked:
            job.raise_if_cancelled()
            with suppress(Timeout):
                lock.acquire(POLL_INTERVAL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def exists(self) -> bool:
        return self._path.exists()

    def read_result(self, recipe_name: str) -> TrainingResult | None:
        """Return the result under `recipe_name`, which is not part of the key, or None if it is missing or damaged."""
        with suppress(ModelError, OSError, ValueError):
            artifacts, seconds = load(self._path).artifacts, float(self._path.with_suffix(".seconds").read_text())
            self._path.touch()
            card = replace(artifacts.card, recipe=recipe_name, settings=artifacts.card.settings | {"name": recipe_name})
            return TrainingResult(Model(replace(artifacts, card=card)), seconds, is_cached=True)
        return None

    def write_result(self, result: TrainingResult) -> None:
        with self._cache.translate_errors():
            with atomic_write(self._path.with_suffix(".seconds"), encoding="utf-8") as file:
                file.write(str(result.seconds))
            result.model.save(self._path, overwrite=True)  # A damaged entry may exist.


def compute_source_digest(package_directory: Path) -> str:
    """Return a digest of the modules in `package_directory` that can affect a trained model."""
    paths = (
        path
        for path in package_directory.rglob("*.py")
        if not path.relative_to(package_directory).as_posix().startswith(_UNRELATED_SOURCES)
    )
    return compute_digest(compute_file_digests(package_directory, paths))


# At import, because a later edit does not change the code that this process runs.
_SOURCE_DIGEST = compute_source_digest(Path(__file__).parents[1])


def describe_code(*, uses_torch: bool) -> list[str]:
    """Return the digest of this package's source and the versions of its libraries, as part of a cache key."""
    versions = [_SOURCE_DIGEST, *map(_get_library_version, _LIBRARIES)]
    if uses_torch:
        import torch

        versions += [str(torch.__version__), _get_library_version("onnxscript")]
    return versions


def compute_training_digest(data: TrainingData, recipe: Recipe) -> str:
    """Return a digest of every input that determines a training's weights. It also keys the checkpoint."""
    world_size, uses_torch = 1, not recipe.network.has_frozen_encoder
    if uses_torch:
        from hearabouts.training.distributed import get_world_size

        world_size = get_world_size()
    subsets, components = (data.train, data.validation, data.calibration), (recipe.network, recipe.method)
    return compute_digest(
        {
            "code": describe_code(uses_torch=uses_torch),
            "external_sources": [_describe_external_source(type(component)) for component in components],
            "recipe": replace(recipe, name="").to_dict(),
            "component_inputs": [component.describe_inputs() for component in components],
            "seed": data.seed,
            "initial_model": data.initial_model and data.initial_model.digest,
            "world_size": world_size,
            "clips": [
                [(data.features[clip].content_digest, clip.label, clip.device) for clip in clips] for clips in subsets
            ],
            "groups": compute_group_ids([clip for clips in subsets for clip in clips], data.links),
            "classes": data.classes,
            "unreadable_count": data.unreadable_count,
        }
    )


@cache
def _get_library_version(name: str) -> str:
    return version(name)


@cache
def _describe_external_source(component_class: type[ComponentConfig]) -> object:
    """Return a key for the code of a user's class: its package's modules, or else the modules in its directory."""
    if component_class.is_builtin():
        return None
    module = sys.modules.get(component_class.__module__.partition(".")[0])
    if package_paths := getattr(module, "__path__", None):
        return [compute_file_digests(path, path.rglob("*.py")) for path in map(Path, package_paths)]
    if module and module.__name__ != "__main__" and module.__file__:
        directory = Path(module.__file__).parent
        return compute_file_digests(directory, directory.glob("*.py"))
    return uuid.uuid4().hex  # A script's or notebook's class matches no entry of another process or definition.
