"""The cache directory: its keys, its size limit, and the leases that protect running jobs' entries."""

import hashlib
import math
import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from hearabouts.errors import HearaboutsError, UsageError
from hearabouts.storage.files import require_writable

_LIMIT_VARIABLE = "HEARABOUTS_CACHE_GB"
_DEFAULT_LIMIT_GB = 20.0
# Only names with these suffixes are deleted, in case the cache directory also holds other files.
_SUFFIX_PATTERNS = {
    "features": "mel",
    "embeddings": "rows",
    "models": "hear|seconds|lock",
    "graphs": "gz",
    "checkpoints": "pt|npz|unfinished",
    "journals": "jsonl",
}
_EVICTION_INTERVAL_SECONDS = 600.0
_MAX_PARTIAL_AGE_SECONDS = 3600  # An older partial file has no writer.
_TIMESTAMP_RESOLUTION_SECONDS = 2.0  # of the coarsest file systems


@dataclass(frozen=True)
class CacheUsage:
    """The number of `files` of one kind, and their size in `bytes`."""

    files: int
    bytes: int


@dataclass(frozen=True)
class CacheInfo:
    """The cache's directory (`folder`), its `limit_bytes`, and its usage by each of the `kinds` of entry."""

    folder: str
    limit_bytes: int
    kinds: dict[str, CacheUsage]


@dataclass(frozen=True, order=True)
class _Entry:
    last_use_time: float
    size: int
    path: str


@dataclass(frozen=True)
class Cache:
    """A cache directory, with a subdirectory for each kind of entry. It can be pickled."""

    directory: Path

    def get_entry_path(self, kind: str, name: str) -> Path:
        return self.directory / kind / name

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn an `OSError` from an access to the cache into an error that names `HEARABOUTS_CACHE`."""
        try:
            yield
        except OSError as error:
            raise self._build_error(error.strerror or str(error)) from error

    def require_writable(self, path: Path) -> None:
        """Raise an error that names `HEARABOUTS_CACHE` unless the entry `path` can be created."""
        try:
            require_writable(path)
        except HearaboutsError as error:
            raise self._build_error(f"{path.parent.name}/ is not writable") from error

    def evict_entries(self) -> None:
        """Delete the least recently used entries, until the rest fit the limit or belong to running jobs."""
        features = self.list_entries("features")
        other_entries = [entry for kind in _SUFFIX_PATTERNS.keys() - {"features"} for entry in self.list_entries(kind)]
        protected_time = min(self.list_lease_times(), default=math.inf) - _TIMESTAMP_RESOLUTION_SECONDS
        stale_time = min(time.time() - _MAX_PARTIAL_AGE_SECONDS, protected_time)
        free_bytes = _get_limit_bytes()
        for entries in (other_entries, features):  # Features are the cheapest to recompute, so they get what is left.
            free_bytes -= sum(entry.size for entry in entries)
            for entry in sorted(entries):
                is_stale = entry.path.endswith(".partial") and entry.last_use_time < stale_time
                if is_stale or (free_bytes < 0 and entry.last_use_time < protected_time):
                    with suppress(OSError):
                        Path(entry.path).unlink()
                        free_bytes += entry.size

    def list_entries(self, kind: str) -> list[_Entry]:
        pattern, entries = re.compile(rf"\.?[0-9a-f]{{32}}\.({_SUFFIX_PATTERNS[kind]}|partial)"), []
        with suppress(FileNotFoundError), os.scandir(self.directory / kind) as files:
            for file in (file for file in files if pattern.fullmatch(file.name)):
                with suppress(FileNotFoundError):  # Another job has just evicted or renamed it.
                    entries.append(_Entry(file.stat().st_mtime, file.stat().st_size, file.path))
        return entries

    def list_lease_times(self) -> list[int]:
        """Return the start time of each running job's lease, and delete the lease files of killed jobs."""
        from filelock import FileLock

        start_times = []
        for path in self.directory.glob("leases/[0-9]*-*.lease"):
            try:
                FileLock(path).acquire(blocking=False).lock.release()
                path.unlink(missing_ok=True)
            except OSError:  # such as a timeout, which means that the job is running
                start_times.append(int(path.name.split("-")[0]))
        return start_times

    def _build_error(self, cause: str) -> HearaboutsError:
        remedy = "set HEARABOUTS_CACHE to a writable directory with free space"
        return HearaboutsError(f"{self.directory}: the cache cannot be used ({cause}); {remedy}")


class CacheLease:
    """A context manager that protects the entries used after its start against eviction, and evicts on exit.

    It locks a file whose name has the start time. The operating system releases the lock if the process is killed.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._next_eviction_time = time.monotonic() + _EVICTION_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        from filelock import FileLock

        _get_limit_bytes()  # An invalid limit fails before the work.
        with self._cache.translate_errors():
            while True:
                self._path = self._cache.get_entry_path("leases", f"{int(time.time())}-{uuid.uuid4().hex}.lease")
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._lock = FileLock(self._path, thread_local=False).acquire().lock
                if self._path.exists():  # Another job deletes a lease file that it finds unlocked.
                    return self
                self._lock.release()

    def __exit__(self, *exception_info: object) -> None:
        with suppress(OSError, UsageError):
            self._lock.release()
            self._cache.evict_entries()  # also deletes the lease file

    def evict_periodically(self) -> None:
        """Keep the cache within its limit during a long job."""
        if time.monotonic() > self._next_eviction_time:
            self._next_eviction_time = time.monotonic() + _EVICTION_INTERVAL_SECONDS
            with self._cache.translate_errors():
                self._cache.evict_entries()


def get_default_cache() -> Cache:
    """Return the cache at `HEARABOUTS_CACHE`, or else in the user's cache directory."""
    from platformdirs import user_cache_path

    return Cache(Path(os.environ.get("HEARABOUTS_CACHE") or user_cache_path("hearabouts")).expanduser().absolute())


def cache_info() -> CacheInfo:
    """Return the cache's directory, its size limit, and the number and size of its entries by kind."""
    cache = get_default_cache()
    with cache.translate_errors():
        sizes_by_kind = {kind: [entry.size for entry in cache.list_entries(kind)] for kind in _SUFFIX_PATTERNS}
    usage_by_kind = {kind: CacheUsage(len(sizes), sum(sizes)) for kind, sizes in sizes_by_kind.items()}
    return CacheInfo(str(cache.directory), _get_limit_bytes(), usage_by_kind)


def clear_cache() -> None:
    """Delete the cached features, embeddings, models and graphs, and the state of interrupted runs.

    Raises
    ------
    HearaboutsError
        If a running job, in this process or another, uses the cache.
    """
    cache = get_default_cache()
    with cache.translate_errors():
        if cache.list_lease_times():
            raise HearaboutsError(f"{cache.directory}: another run is using it; wait for that to end")
        for entry in (entry for kind in _SUFFIX_PATTERNS for entry in cache.list_entries(kind)):
            Path(entry.path).unlink(missing_ok=True)


def compute_digest(value: object) -> str:
    """Return a cache key of 32 hexadecimal digits for `value`, which msgspec must be able to encode as JSON."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]


def compute_file_digests(directory: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Return the SHA-256 digest of each file in `paths`, by its path relative to `directory`."""
    digests = {}
    for path in sorted(filter(Path.is_file, paths)):
        with path.open("rb") as file:
            digests[ascii(path.relative_to(directory).as_posix())] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def get_file_state(file: Path) -> object:
    """Return a value for `compute_digest` that differs after any change to `file`."""
    try:
        status = file.stat()
        # The change time detects a copy that preserved both size and modification time.
        state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    except OSError, ValueError:
        state = None  # Reading the file will report the cause.
    return ascii(str(file.absolute())), state


def _get_limit_bytes() -> int:
    value = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GB
    with suppress(ValueError, OverflowError):
        if float(value) >= 0:
            return round(float(value) * 1e9)
    raise UsageError(f"{_LIMIT_VARIABLE} must be a number of gigabytes, got '{value}'; set it to 0 or more")
