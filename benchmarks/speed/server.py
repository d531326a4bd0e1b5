"""Compare the throughput and the latency of `serve` with those of a FastAPI script on the same network.

    python -m benchmarks.speed.server DATA MODEL [SECONDS]

Each request is a 24-bit WAV clip of 10 s at 48 kHz. The clients share the machine with the server. The servers run in
alternation twice, and the faster run of each is reported.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.common.audio import SAMPLE_RATE, concatenate_clips, write_audio
from benchmarks.common.measurement import HEARABOUTS_COMMAND, print_row
from benchmarks.common.server import open_connection, run_server, send_request


def measure_load(port: int, clips: list[bytes], client_count: int, seconds: float) -> tuple[float, ...]:
    """Return the requests per second, their median and 99th percentile in ms, and the latter for /health."""
    start_time = time.perf_counter()

    def run_client(is_health_check: bool) -> list[float]:
        connection, latencies = open_connection(port), []
        for clip in cycle(clips):
            if (request_time := time.perf_counter()) > start_time + seconds:
                break
            request = ("GET", "/health") if is_health_check else ("POST", "/v1/predict", clip)
            assert send_request(connection, *request)[0] == 200
            latencies.append(1000 * (time.perf_counter() - request_time))
            time.sleep(0.1 * is_health_check)
        return latencies

    with ThreadPoolExecutor(client_count + 1) as executor:
        health_latencies, *client_latencies = executor.map(run_client, [True] + [False] * client_count)
    latencies = np.concatenate(client_latencies)
    rate = len(latencies) / (time.perf_counter() - start_time)
    return rate, *np.percentile(latencies, [50, 99]), np.percentile(health_latencies, 99)


def main(data: str, model_path: str, seconds: str = "8") -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The peer inherits this, and is faster with it.
    with tempfile.TemporaryDirectory() as directory:
        arrays = np.resize(concatenate_clips(data), (20, 10 * SAMPLE_RATE))
        clips = [write_audio(Path(directory, "clip.wav"), samples).read_bytes() for samples in arrays]
    print_row("Clients", "Server", "Requests/s", "Median, ms", "99th percentile", "That of /health", "Ratio")
    with (
        run_server(*HEARABOUTS_COMMAND, "serve", model_path) as (_, port),
        run_server(sys.executable, "-m", "benchmarks.peers.plain_server", model_path) as (_, peer_port),
    ):
        for warm_up_port in (port, peer_port):
            measure_load(warm_up_port, clips, 2, 1)
        for client_count in (1, 16):
            runs = [
                [measure_load(number, clips, client_count, float(seconds)) for number in (port, peer_port)]
                for _ in range(2)
            ]
            results = list(map(max, zip(*runs, strict=True)))
            for title, values in zip(("hearabouts", "Script"), results, strict=True):
                print_row(
                    client_count, title, *(f"{value:.1f}" for value in values), f"{values[0] / results[1][0]:.2f}"
                )


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
