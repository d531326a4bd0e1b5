"""Executors, progress callbacks, cancellation, and what a call leaves behind in its host process."""

import gc
import logging
import os
import threading
import warnings
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from helpers import SMALL_SETTINGS, write_audio
from threadpoolctl import threadpool_info, threadpool_limits

import hearabouts
from hearabouts.execution.environment import CORES_VARIABLE, get_cpu_count
from hearabouts.execution.job import Job
from hearabouts.execution.threads import limit_blas_threads, prefetch_items
from hearabouts.inference.runtime import OnnxEncoder

SMALL_MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"


@pytest.fixture(scope="module")
def small_model():
    return hearabouts.load(SMALL_MODEL_PATH)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(CORES_VARIABLE, "2")
    return tmp_path / "cache"


@pytest.fixture
def dataset_directory(tmp_path):
    for seed, label in enumerate(["park", "park", "tram", "tram"]):
        write_audio(tmp_path / "set" / label / f"{seed}.wav", seed=seed)
    return tmp_path / "set"


def get_blas_thread_counts():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


@contextmanager
def set_blas_thread_count(count):
    """As a host's default would be. Only the first living thread to set a limit can change it, so that thread ends."""
    with ThreadPoolExecutor(1) as executor:
        limits = executor.submit(threadpool_limits, count, "blas").result()
    yield
    with ThreadPoolExecutor(1) as executor:
        executor.submit(limits.restore_original_limits)


def get_host_state(cache_directory):
    return {
        "threads": set(threading.enumerate()),
        "file_descriptor_count": psutil.Process().num_fds(),
        "leases": list(cache_directory.glob("leases/*")),
        "blas_thread_counts": get_blas_thread_counts(),
        "environment": dict(os.environ),
        "warning_filters": list(warnings.filters),
        "numpy_errors": np.geterr(),
        "log_configuration": [(log.level, list(log.handlers)) for log in map(logging.getLogger, ("", "hearabouts"))],
    }


def test_get_cpu_count_respects_cpu_quota_unless_overridden(monkeypatch):
    monkeypatch.delenv(CORES_VARIABLE)
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda cpu_count: 1)
    assert get_cpu_count() == 1
    monkeypatch.setenv(CORES_VARIABLE, "3")
    assert get_cpu_count() == 3


def test_map_in_order_single_item_does_not_count_cores(monkeypatch):
    monkeypatch.delenv(CORES_VARIABLE)
    monkeypatch.setattr("joblib.cpu_count", cpu_count := Mock(return_value=2))
    with Job() as job:
        assert (list(job.map_in_order(lambda item, _: -item, [-1], "Test")), cpu_count.called) == ([1], False)
        assert (list(job.map_in_order(lambda item, _: -item, [-1, -2], "Test")), cpu_count.called) == ([1, 2], True)


@pytest.mark.parametrize("item_count", [1, 2])
def test_map_in_order_reuses_threads_within_job(item_count):
    with Job() as job:
        threads = {
            thread
            for _ in range(20)
            for thread in job.map_in_order(lambda *_: threading.current_thread(), range(item_count), "Test")
        }
    assert len(threads) <= item_count


def test_map_in_order_cancels_tasks_on_close():
    started, cancelled = threading.Event(), threading.Event()

    def run_task(index, job):
        if not index:
            return started.wait(10)
        started.set()
        with pytest.raises(CancelledError):
            while True:
                job.raise_if_cancelled()
        return cancelled.set()

    with Job() as job:
        results = job.map_in_order(run_task, [0, 1], "Test")
        assert next(results)
        results.close()
    assert cancelled.is_set()


def test_prefetch_items_preserves_order_and_error():
    def iter_items():
        yield from range(10)
        raise ValueError("at the end")

    items = prefetch_items(iter_items())
    assert list(islice(items, 10)) == list(range(10))
    with pytest.raises(ValueError, match="at the end"):
        next(items)


def test_sequential_and_concurrent_calls_leave_host_state_unchanged(
    small_model, dataset_directory, cache_directory, tmp_path
):
    long_path = write_audio(tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 61 * 8000), 8000)

    def run_call(index):
        if index % 100 == 2:  # long enough for prefetching threads, and closed before its end
            return next(small_model.windows(long_path)).label
        if index % 2:
            return hearabouts.evaluate(small_model, dataset_directory).log_loss
        return [result.confidence for result in small_model.predict_files(dataset_directory)]

    expected_results = [run_call(index) for index in range(3)]  # These also import the libraries.
    gc.collect()
    with set_blas_thread_count(3):
        expected_state = get_host_state(cache_directory)
        results = [run_call(index) for index in range(200)]
        with ThreadPoolExecutor(4) as executor:
            assert list(executor.map(run_call, range(16))) == results[:16]
        assert get_host_state(cache_directory) == expected_state
    assert (results[:3], expected_state["leases"]) == (expected_results, [])


def test_blas_thread_count_is_restored_by_another_thread_than_the_one_that_limited_it():
    first_task, second_task = limit_blas_threads(), limit_blas_threads()
    with set_blas_thread_count(3), ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first_thread.submit(first_task.__enter__).result()
        second_thread.submit(second_task.__enter__).result()
        first_thread.submit(first_task.__exit__, None, None, None).result()
        assert set(get_blas_thread_counts()) == {1}
        second_thread.submit(second_task.__exit__, None, None, None).result()
        assert set(get_blas_thread_counts()) == {3}


def test_interleaved_jobs_restore_blas_thread_count(small_model, dataset_directory):
    with set_blas_thread_count(3):
        first, second = (small_model.predict_files(dataset_directory) for _ in range(2))
        assert next(first) == next(second)
        assert list(first) == list(second)
        assert set(get_blas_thread_counts()) == {3}


def test_evaluate_runs_tasks_on_given_executor_and_leaves_it_open(small_model, dataset_directory, monkeypatch):
    thread_names, encode_windows = set(), OnnxEncoder.encode_windows
    monkeypatch.setattr(
        OnnxEncoder,
        "encode_windows",
        lambda *args: thread_names.add(threading.current_thread().name) or encode_windows(*args),
    )
    with ThreadPoolExecutor(1, "host") as executor:
        hearabouts.evaluate(small_model, dataset_directory, executor=executor)
        assert executor.submit(abs, -1).result() == 1
    assert thread_names == {"host_0"}


def test_progress_callback_counts_each_stage_to_its_total(small_model, dataset_directory):
    reports = []
    hearabouts.evaluate(small_model, dataset_directory, progress=reports.append)
    assert {report.stage: (report.completed, report.total) for report in reports} == {
        "Reading audio": (4, 4),
        "Evaluating": (4, 4),
    }
    assert all(
        first.completed <= second.completed for first, second in pairwise(reports) if first.stage == second.stage
    )


def test_cancelled_training_stops_within_one_step_and_releases_lease(dataset_directory, cache_directory):
    token, steps = hearabouts.CancellationToken(), []

    def cancel_at_third_step(report):
        if report.stage.startswith("Training"):
            steps.append(report.completed)
            if report.completed == 3:
                token.cancel()

    with pytest.raises(CancelledError):
        hearabouts.train(dataset_directory, settings=SMALL_SETTINGS, progress=cancel_at_third_step, cancellation=token)
    assert (steps, list(cache_directory.glob("leases/*"))) == ([1, 2, 3], [])


def test_cancelled_prediction_stops_within_recording(small_model):
    token, samples = hearabouts.CancellationToken(), np.random.default_rng(0).normal(0, 0.1, 600 * 8000)
    predictions = [next(windows := small_model.windows(samples, 8000, cancellation=token))]
    token.cancel()
    with pytest.raises(CancelledError):
        predictions.extend(windows)
    assert predictions[-1].end < 60


def test_write_report_after_eviction_recomputes_features(small_model, dataset_directory, tmp_path):
    evaluation = hearabouts.evaluate(small_model, dataset_directory)
    hearabouts.write_report(evaluation, tmp_path / "expected.html")
    hearabouts.clear_cache()
    hearabouts.write_report(evaluation, tmp_path / "actual.html")
    assert (tmp_path / "actual.html").read_bytes() == (tmp_path / "expected.html").read_bytes()


@pytest.mark.parametrize("name", ["executor", "cancellation"])
def test_invalid_execution_argument_names_parameter(dataset_directory, name):
    with pytest.raises(hearabouts.HearaboutsError, match=f"{name} must be a"):
        hearabouts.check(dataset_directory, **{name: 4})
