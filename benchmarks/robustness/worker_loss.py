"""Compare `predict`, `check` and `compare` on a Dask cluster that loses a worker with local runs. Requires Unix.

    python -m benchmarks.robustness.worker_loss DATA

Each command gets an empty cache, and a new scheduler and two workers on loopback. One worker is killed halfway, and is
not restarted.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import distributed

import hearabouts
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row


@contextmanager
def start_failing_cluster(kill_after_seconds: float) -> Iterator[str]:
    """Yield the scheduler address of a cluster of two workers, and kill one after `kill_after_seconds`."""
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None, silence_logs=50) as cluster:
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--host", "127.0.0.1"]
        command += ["--nthreads", "1", "--no-nanny", "--no-dashboard"]
        killed_worker, surviving_worker = (subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2))
        kill_timer = threading.Timer(kill_after_seconds, killed_worker.kill)
        try:
            cluster.wait_for_workers(2)
            kill_timer.start()
            yield cluster.scheduler_address
            assert killed_worker.poll() is not None, "the command ended before the worker was killed"
        finally:
            kill_timer.cancel()
            for worker in (killed_worker, surviving_worker):
                worker.kill()
                worker.wait()


def run_command(command: list[object], *cluster_options: str) -> tuple[object, float]:
    """Return the output of `command` and its seconds. For `compare`, whose tables vary, the output is the models."""
    with tempfile.TemporaryDirectory() as directory:
        output_options = ["--out", Path(directory, "out")] * (command[0] == "compare")
        process = measure_process(
            *HEARABOUTS_COMMAND, *command, *output_options, *cluster_options, cache_directory=Path(directory, "cache")
        )
        models = [path.read_bytes() for path in sorted(Path(directory).glob("out/models/*.hear"))]
    return models or process.stdout, process.seconds


def main(data: str) -> None:
    # One thread, as on a worker, because the thread count changes floating-point rounding.
    os.environ |= {"HEARABOUTS_CORES": "1", "OMP_NUM_THREADS": "1"}
    audio_directory = hearabouts.load_dataset(data).clips[0].file.parent
    commands: list[list[object]] = [
        ["predict", "starter", audio_directory, "--timeline", "--format", "jsonl"],
        ["check", data, "--json"],
        ["compare", data, "--recipe", "default", "mcd", "--fold", 1, "--seeds", 2, "--epochs", 40],
    ]
    print_row("Command", "Local, one core", "Worker killed at", "Cluster", "Results")
    for command in commands:
        local_output, local_seconds = run_command(command)
        kill_after_seconds = local_seconds / 4  # half of the time that two workers would need
        with start_failing_cluster(kill_after_seconds) as address:
            cluster_output, cluster_seconds = run_command(command, "--cluster", address)
        durations = (f"{seconds:.0f} s" for seconds in (local_seconds, kill_after_seconds, cluster_seconds))
        print_row(f"`{command[0]}`", *durations, "equal" if cluster_output == local_output else "DIFFERENT")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
