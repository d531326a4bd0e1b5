"""The lock around torch's process-wide state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hearabouts.execution.job import POLL_INTERVAL_SECONDS, Job

_TORCH_GLOBAL_LOCK = threading.RLock()


@contextmanager
def acquire_torch_lock(job: Job) -> Iterator[None]:
    """Exclude other threads' trainings, since torch's random generator and its exporter are process-wide."""
    while not _TORCH_GLOBAL_LOCK.acquire(timeout=POLL_INTERVAL_SECONDS):
        job.raise_if_cancelled()
    try:
        yield
    finally:
        _TORCH_GLOBAL_LOCK.release()
