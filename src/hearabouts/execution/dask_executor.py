"""A Dask cluster as a `concurrent.futures.Executor`."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

from hearabouts import __version__
from hearabouts.errors import HearaboutsError, require_extra
from hearabouts.execution.job import default_executor

_CONNECT_TIMEOUT_SECONDS = 10  # for the scheduler, and again for the first worker


@contextmanager
def cluster(address: str) -> Iterator[Executor]:
    """Connect to a Dask scheduler for the duration of a `with` block.

    Predictions of many files, features and the runs of a comparison then go to its workers.

    Parameters
    ----------
    address
        The scheduler's address, such as `tcp://HOST:8786`.

    Yields
    ------
    Executor
        The default `executor` of calls in the block. Pass it explicitly to calls on other threads.
    """
    require_extra("cluster")
    import distributed

    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise HearaboutsError(f"{address}: no Dask scheduler answers; check the address, as tcp://HOST:8786") from error
    with client:
        try:
            client.wait_for_workers(1, _CONNECT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise HearaboutsError(f"{address}: has no workers; start some with `dask worker {address}`") from error
        _require_same_version(client, address)
        executor = _DaskExecutor(client)
        try:
            with default_executor.set(executor):
                yield executor
        except distributed.KilledWorker as error:
            raise HearaboutsError(f"{address}: one task killed several workers; give them more memory") from error
        except Exception as error:
            if client.status == "running" or isinstance(error, HearaboutsError):
                raise
            raise HearaboutsError(f"{address}: the scheduler has gone; run the command again to continue") from error


def _require_same_version(client: Any, address: str) -> None:
    def get_installed_version() -> str:  # pickled by value, so that it also runs where hearabouts is missing
        return __import__("hearabouts").__version__

    if any(version != __version__ for version in client.run(get_installed_version, on_error="return").values()):
        raise HearaboutsError(f"{address}: a worker lacks hearabouts {__version__}; install it on every worker")


class _DaskExecutor(Executor):
    """Sends each function, and so the model in it, to a worker once. Dask retries a lost worker's tasks."""

    def __init__(self, client: Any) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)
        self._max_workers = sum(client.nthreads().values())
        self._last_sent: tuple[object, object] = (None, None)
        """The last function, and the Dask future that holds it."""

    def submit[Result](self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        function, function_future = self._last_sent
        if fn is not function:
            # As a task's result and not scattered, so that it outlives the workers that hold it.
            function_future = self._client.submit(_OpaqueValue(fn).unwrap_value, pure=False)
            self._last_sent = fn, function_future
        return self._executor.submit(_call_function, function_future, _OpaqueValue((args, kwargs)))


class _OpaqueValue:
    """Keeps Dask from searching a value for its own tasks."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def unwrap_value(self) -> Any:
        return self._value


def _call_function[Result](function: Callable[..., Result], arguments: _OpaqueValue) -> Result:
    args, kwargs = arguments.unwrap_value()
    return function(*args, **kwargs)
