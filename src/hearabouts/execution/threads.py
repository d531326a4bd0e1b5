"""Helpers for work on threads, which suffice where libsndfile, the FFT and onnxruntime release the GIL."""

import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import repeat
from typing import Any

_PREFETCH_DEPTH = 3  # items


def prefetch_items[Item](items: Iterable[Item]) -> Generator[Item]:
    """Yield `items`, which another thread computes in advance. Closing the generator joins that thread."""
    iterator, executor = iter(items), ThreadPoolExecutor(1)
    try:
        for item in executor.map(next, repeat(iterator), repeat(None), buffersize=_PREFETCH_DEPTH):
            if item is None:
                return
            yield item
    finally:
        executor.shutdown(cancel_futures=True)


class _BlasLimiter:
    """The BLAS thread count is process-wide, so overlapping tasks share one limit and the last restores the count."""

    def __init__(self) -> None:
        self._lock, self._task_count = threading.Lock(), 0
        self._limit: Any = None

    @cached_property
    def _controller(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas")

    def _release_control(self) -> None:
        """Once a thread has set a limit, threadpoolctl ignores other threads until a `with` block ends on that one."""
        with self._controller.limit():
            pass

    @contextmanager
    def limit_threads(self) -> Iterator[None]:
        """Run BLAS on one thread within the block, since its threads would compete with parallel tasks for cores."""
        with self._lock:
            if not self._task_count:
                self._limit = self._controller.limit(limits=1)
                self._release_control()
            self._task_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._task_count -= 1
                if not self._task_count:
                    self._limit.restore_original_limits()
                    self._release_control()


limit_blas_threads = _BlasLimiter().limit_threads
