"""Worker processes, for tasks that would contend for the GIL: whole trainings, and FFmpeg's many small packets."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from hearabouts.errors import HearaboutsError
from hearabouts.execution.environment import CORES_VARIABLE
from hearabouts.execution.job import Job
from hearabouts.execution.progress import QUIET_VARIABLE, StderrLogHandler


@contextmanager
def open_process_executor(job: Job, task_count: int) -> Iterator[Executor]:
    """Yield the executor of `job` if it has one, or else up to `task_count` processes that are killed on exit."""
    if job.executor:
        yield job.executor
        return
    from filelock import FileLock
    from joblib.externals.loky import ProcessPoolExecutor  # unlike the standard one, it needs no `__main__` guard

    worker_count = min(job.cpu_count, task_count)
    cpu_count_per_task = job.cpu_count // worker_count
    environment = {"OMP_NUM_THREADS": str(cpu_count_per_task), "OPENBLAS_NUM_THREADS": "1", QUIET_VARIABLE: "1"}
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory, FileLock(Path(directory, "parent")) as lock:
        executor = ProcessPoolExecutor(
            worker_count, initializer=_initialize_worker, initargs=(lock.lock_file,), env=environment
        )
        executor.cpu_count_per_task = cpu_count_per_task
        try:
            yield executor
        except BrokenExecutor as error:
            raise HearaboutsError(
                "a worker process was killed, probably for lack of memory; "
                f"run the command again with a lower {CORES_VARIABLE}"
            ) from error
        finally:
            executor.shutdown(kill_workers=True)


def _initialize_worker(parent_lock_path: str) -> None:
    from filelock import FileLock
    from joblib.externals.loky import process_executor

    # The parent has logged the data set's problems. Only the worker that decodes a file can report lost audio.
    logging.getLogger().setLevel(logging.CRITICAL)
    logging.getLogger("hearabouts.audio").setLevel(logging.WARNING)
    logging.getLogger("hearabouts").addHandler(StderrLogHandler())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    # Otherwise loky takes a training's memory for a leak, replaces the worker and issues a warning in the parent.
    process_executor._MAX_MEMORY_LEAK_SIZE = float("inf")
    with suppress(ImportError):  # torch's exporter uses tqdm, whose own lock would be reported as leaked at exit
        import_module("tqdm").tqdm.set_lock(threading.RLock())

    def exit_with_parent() -> None:
        """Every operating system releases a dead process's locks, but not every one signals its children."""
        with FileLock(parent_lock_path).acquire(poll_interval=0.5):
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
