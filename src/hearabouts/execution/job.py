"""The execution state of one public call. It is passed down explicitly, and released when the call ends."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Self

from hearabouts.errors import UsageError
from hearabouts.execution.environment import get_cpu_count
from hearabouts.execution.progress import Progress, ProgressOption, display_progress, is_progress_enabled
from hearabouts.execution.threads import limit_blas_threads
from hearabouts.storage.cache import Cache, CacheLease, get_default_cache

_QUEUED_TASKS_PER_WORKER = 8
POLL_INTERVAL_SECONDS = 0.1

default_executor: ContextVar[Executor | None] = ContextVar("default_executor", default=None)
"""The `executor` of calls that pass none. Only a `with hearabouts.cluster(...)` block sets it."""


class CancellationToken:
    """Stops the calls that receive it as `cancellation`. They raise `concurrent.futures.CancelledError`.

    Parameters
    ----------
    parent
        A token whose cancellation also cancels this one.
    """

    def __init__(self, parent: CancellationToken | None = None) -> None:
        self._parent, self._event = parent, threading.Event()

    def cancel(self) -> None:
        """Request cancellation. Any thread may call this."""
        self._event.set()

    @property
    def is_cancelled(self) -> bool:
        """Whether `cancel` has been called on this token or on its parent."""
        return self._event.is_set() or (self._parent is not None and self._parent.is_cancelled)


class Job:
    """A call's executor, progress option, cancellation token and cache. Use it as a context manager.

    It creates threads and takes a cache lease only on first need. Leaving the `with` block joins the
    threads and releases the lease; the caller's own `executor` stays open.
    """

    def __init__(
        self,
        executor: Executor | None = None,
        progress: ProgressOption = False,
        cancellation: CancellationToken | None = None,
    ) -> None:
        if not isinstance(executor, Executor | None):
            raise UsageError(
                f"executor must be a concurrent.futures.Executor, got {type(executor).__name__}; "
                "pass a ThreadPoolExecutor, or the result of hearabouts.cluster(address)"
            )
        if not isinstance(cancellation, CancellationToken | None):
            raise UsageError(
                f"cancellation must be a CancellationToken, got {type(cancellation).__name__}; "
                "pass hearabouts.CancellationToken()"
            )
        self.executor = executor or default_executor.get()
        self.progress, self.cancellation = progress, cancellation
        self.fraction_done = 0.0
        """Set by the long-running step of a task, and read for its parent's progress."""
        self._resources = ExitStack()
        self._lease: CacheLease | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._resources.close()

    @cached_property
    def cpu_count(self) -> int:
        return get_cpu_count()

    @cached_property
    def cache(self) -> Cache:
        return get_default_cache()

    @property
    def is_remote(self) -> bool:
        """Whether `executor` runs tasks in other processes, possibly on other machines."""
        return not isinstance(self.executor, ThreadPoolExecutor | None)

    def acquire_cache_lease(self) -> None:
        """Protect the cache entries that this job uses from now on against eviction, until the job ends."""
        if self._lease:
            self._lease.evict_periodically()
        else:
            self._lease = self._resources.enter_context(CacheLease(self.cache))

    def raise_if_cancelled(self) -> None:
        if self.cancellation and self.cancellation.is_cancelled:
            raise CancelledError("the call was cancelled")

    def iter_until_cancelled[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, and check for cancellation before each."""
        for item in items:
            self.raise_if_cancelled()
            yield item

    @contextmanager
    def track_progress(self, stage: str, total: int, initial: int = 0) -> Iterator[Callable[[float], None]]:
        """Yield a function that reports the work completed out of `total`, and raises once the job is cancelled.

        `initial` is the work that an earlier run completed.
        """
        self.raise_if_cancelled()
        max_completed: float = initial
        update_display = None

        def report_progress(completed: float) -> None:
            nonlocal max_completed
            max_completed = max(max_completed, completed)
            if callable(self.progress):
                self.progress(Progress(stage, max_completed, total))
            elif update_display:
                update_display(max_completed)
            self.raise_if_cancelled()

        with ExitStack() as stack:
            if self.progress and not callable(self.progress) and is_progress_enabled():
                update_display = stack.enter_context(display_progress(stage, total, initial))
            yield report_progress

    def map_in_order[Item, Result](
        self,
        function: Callable[[Item, Job], Result],
        items: Sequence[Item],
        stage: str,
        *,
        executor: Executor | None = None,
        on_result: Callable[[Item, Result], None] | None = None,
    ) -> Generator[Result]:
        """Yield `function(item, task_job)` for each of `items`, in parallel and with few results held at a time.

        Tasks run on this process's threads, unless `executor` is given for a `function` that can be pickled.
        `on_result` receives each result as soon as it exists. Closing the generator cancels the remaining tasks.
        """
        pending: deque[tuple[Future[Result], Job]] = deque()
        with (
            self.open_task_group(function, executor, len(items)) as tasks,
            self.track_progress(stage, len(items)) as report_progress,
        ):
            for count, item in enumerate(items, 1):
                pending.append(tasks.submit_item(item))
                if on_result:
                    pending[-1][0].add_done_callback(partial(_forward_result, on_result, item))
                while pending and (len(pending) > _QUEUED_TASKS_PER_WORKER * tasks.worker_count or count == len(items)):
                    while not pending[0][0].done() and not wait([pending[0][0]], POLL_INTERVAL_SECONDS).done:
                        remaining = sum(1 - job.fraction_done for future, job in pending if not future.done())
                        report_progress(count - remaining)
                    yield pending.popleft()[0].result()
                    report_progress(count - len(pending))

    @contextmanager
    def open_task_group[Item, Result](
        self, function: Callable[[Item, Job], Result], executor: Executor | None, task_count: int
    ) -> Iterator[TaskGroup[Item, Result]]:
        """Yield a group that runs `function` on `executor`, or else on threads. Exit cancels its unfinished tasks."""
        executor = executor or (None if self.is_remote else self.executor)
        if executor is None:
            # Counting cores imports joblib, which would slow the prediction of a single file.
            executor = self._thread_pool if task_count > 1 else self._single_thread_pool
        tasks = TaskGroup(function, executor, self)
        try:
            yield tasks
        finally:
            tasks.cancel_tasks()

    @cached_property
    def _thread_pool(self) -> Executor:
        return self._resources.enter_context(ThreadPoolExecutor(self.cpu_count))

    @cached_property
    def _single_thread_pool(self) -> Executor:
        return self._resources.enter_context(ThreadPoolExecutor(1))


class TaskGroup[Item, Result]:
    """Calls of one function on one executor. Each call gets a job of its own, under the parent job's cache lease."""

    def __init__(self, function: Callable[[Item, Job], Result], executor: Executor, parent: Job) -> None:
        self._function, self._executor, self._parent = function, executor, parent
        self._cancellation = CancellationToken(parent.cancellation)
        self._futures: set[Future[Result]] = set()
        # The standard executors and loky's have this attribute, but no public one.
        self.worker_count: int = getattr(executor, "_max_workers", None) or parent.cpu_count

    def submit_item(self, item: Item) -> tuple[Future[Result], Job]:
        """Return the task's future, and a job whose `fraction_done` follows it if it runs in this process."""
        task_job = _ThreadJob(self._parent, self._cancellation)
        if isinstance(self._executor, ThreadPoolExecutor):
            future = self._executor.submit(_run_on_thread, self._function, item, task_job)
        else:
            future = self._executor.submit(self._remote_function, item)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future, task_job

    def cancel_tasks(self) -> None:
        self._cancellation.cancel()
        for future in self._futures.copy():
            future.cancel()

    @cached_property
    def _remote_function(self) -> Callable[[Item], Result]:
        """One object for all tasks, so that an executor can send it to each worker once."""
        cpu_count = getattr(self._executor, "cpu_count_per_task", 1)
        return partial(_run_on_worker, self._function, self._parent.cache, cpu_count)


class _TaskJob(Job):
    def __init__(self, cancellation: CancellationToken | None = None) -> None:
        super().__init__(cancellation=cancellation)
        self.executor = None  # A task that waited for its own executor could deadlock.

    def acquire_cache_lease(self) -> None:
        """Do nothing, since the job that submitted the task holds the lease."""


class _ThreadJob(_TaskJob):
    def __init__(self, parent: Job, cancellation: CancellationToken) -> None:
        super().__init__(cancellation)
        self._parent = parent

    @cached_property
    def cpu_count(self) -> int:
        return self._parent.cpu_count

    @cached_property
    def cache(self) -> Cache:
        return self._parent.cache


def _run_on_thread[Item, Result](function: Callable[[Item, Job], Result], item: Item, job: Job) -> Result:
    with job, limit_blas_threads():
        job.raise_if_cancelled()
        return function(item, job)


def _run_on_worker[Item, Result](
    function: Callable[[Item, Job], Result], cache: Cache, cpu_count: int, item: Item
) -> Result:
    with _TaskJob() as job:
        job.cache, job.cpu_count = cache, cpu_count
        return function(item, job)


def _forward_result[Item, Result](callback: Callable[[Item, Result], None], item: Item, future: Future[Result]) -> None:
    if not future.cancelled() and not future.exception():
        callback(item, future.result())
