"""A training's state, kept in the cache until its model has been saved."""

import io
import logging
import math
import pickle
import time
import zipfile
from contextlib import suppress
from typing import Any

import torch

from hearabouts.errors import HearaboutsError
from hearabouts.storage.cache import Cache, compute_digest
from hearabouts.storage.files import atomic_write
from hearabouts.training.distributed import get_rank, run_on_rank_zero

_log = logging.getLogger(__name__)
_MIN_INTERVAL_SECONDS = 3.0
_INTERVAL_PER_SAVE_DURATION = 100  # so that saving takes about 1 % of the time


class Checkpoint:
    """The checkpoint for one `training_digest`. A marker for `data_source` detects one with another digest."""

    def __init__(self, cache: Cache, training_digest: str, data_source: str) -> None:
        self._cache, self._path = cache, cache.get_entry_path("checkpoints", f"{training_digest}.pt")
        self._marker_path = self._path.with_name(f"{compute_digest(ascii(data_source))}.unfinished")
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def load_state(self) -> dict[str, Any] | None:
        """Return the saved state on every rank, or None if there is no intact one."""
        return run_on_rank_zero(self._read_state)

    def save_state(self, state: dict[str, Any]) -> None:
        """Write `state` at rank zero. A failure to write ends the checkpoints, but not the training."""
        if get_rank() or self._next_save_time == math.inf:
            return
        start_time, buffer = time.monotonic(), io.BytesIO()
        torch.save(state, buffer)  # not directly to the file, where a full disk would raise RuntimeError
        try:
            with self._cache.translate_errors():
                self._cache.require_writable(self._path)
                with atomic_write(self._path) as file:
                    file.write(buffer.getbuffer())
                self._marker_path.touch()
        except HearaboutsError as error:
            _log.warning("Training continues without checkpoints. %s", error)
            self._next_save_time = math.inf
            return
        interval = max(_MIN_INTERVAL_SECONDS, _INTERVAL_PER_SAVE_DURATION * (time.monotonic() - start_time))
        self._next_save_time = time.monotonic() + interval

    def discard(self) -> None:
        for path in (self._marker_path, self._path):
            with suppress(OSError):
                path.unlink()

    def _read_state(self) -> dict[str, Any] | None:
        if self._path.exists():
            with suppress(zipfile.BadZipFile, RuntimeError, pickle.UnpicklingError, OSError, ValueError, EOFError):
                with zipfile.ZipFile(self._path) as archive:
                    is_intact = archive.testzip() is None  # torch itself ignores a wrong checksum
                if is_intact:
                    return torch.load(self._path, map_location="cpu", weights_only=True)
            _log.info("The checkpoint of an interrupted training is damaged, so this one starts afresh.")
        elif self._marker_path.exists():
            self.discard()
            _log.info("An interrupted training had other data, settings or software, so this one starts afresh.")
        return None
