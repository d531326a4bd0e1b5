"""The time from `CancellationToken.cancel()` until a call has raised and released its threads and processes.

python -m benchmarks.robustness.cancellation DATA

Each call starts with an empty cache, and is cancelled from another thread after each of several delays.
"""

import argparse
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path

import hearabouts
from benchmarks.common.audio import concatenate_clips, write_long_audio
from benchmarks.common.measurement import print_row

DELAYS_SECONDS = (0.2, 0.7, 1.5, 4.0)


def measure_latency(call: Callable[..., object], delay_seconds: float) -> float | None:
    """Return the seconds that `call` took to end after its cancellation, or None if it had ended before."""
    token = hearabouts.CancellationToken()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["HEARABOUTS_CACHE"] = cache_directory
        timer, cancel_time = threading.Timer(delay_seconds, token.cancel), time.perf_counter() + delay_seconds
        timer.start()
        try:
            call(cancellation=token)
        except CancelledError:
            pass
        finally:
            timer.cancel()
        latency = time.perf_counter() - cancel_time
    return latency if latency > 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, model = parser.parse_args().data, hearabouts.load("starter")
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        long_path = write_long_audio(Path(directory, "long.wav"), concatenate_clips(data), 1)
        few_clips = hearabouts.load_dataset(data).to_dataframe().drop_duplicates("file").groupby("label").head(4)
        train_briefly = partial(hearabouts.train, few_clips[["file", "label"]], epochs=1)
        train_briefly()  # imports torch and its exporter, which cannot be interrupted
        calls = {
            "`predict`, one hour": partial(model.predict, long_path),
            "`timeline`, one hour": lambda **options: list(model.timeline(long_path, **options)),
            "`predict_files`": lambda **options: list(model.predict_files(data, **options)),
            "`check`": partial(hearabouts.check, data),
            "`evaluate`": partial(hearabouts.evaluate, model, data),
            "`train`": partial(hearabouts.train, data, fold=1),
            "`compare`": partial(hearabouts.compare, data, "default", Path(directory, "out"), folds=1),
            "`train`, in its ONNX export": train_briefly,
        }
        print_row("Call", *(f"After {delay:g} s" for delay in DELAYS_SECONDS))
        for title, call in calls.items():
            latencies = [measure_latency(call, delay) for delay in DELAYS_SECONDS]
            print_row(title, *("Finished" if latency is None else f"{latency:.2f}" for latency in latencies))


if __name__ == "__main__":
    main()
