"""Send `serve` 10,000 requests, a tenth of them bad or cut off. Then kill it ten times while it saves labels.

python -m benchmarks.robustness.server_faults
"""

import json
import os
import socket
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import numpy as np
import psutil

import hearabouts
from benchmarks.common.audio import SAMPLE_RATE, write_audio
from benchmarks.common.measurement import HEARABOUTS_COMMAND, print_row
from benchmarks.common.server import open_connection, run_server, send_request
from hearabouts.data.synthetic import generate_ambience

REQUEST_COUNT, ROUND_COUNT, CLIENT_COUNT, KILL_COUNT = 10_000, 5, 8, 10


def send_upload(port: int, clips: list[bytes], index: int) -> int | str:
    rng = np.random.default_rng(index)
    content = clips[-1] if index % 100 < 2 else clips[rng.integers(len(clips) - 1)]  # The last needs a temporary file.
    if index % 20 == 0:  # The client leaves during its upload, or just after it.
        with socket.create_connection(("127.0.0.1", port)) as connection:
            header = f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
            connection.sendall(header.encode() + content[: len(content) - rng.choice([0, 1, len(content) // 2])])
        return "cut off"
    if index % 20 == 10:
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(200, size=8)] = rng.integers(256, size=8)
        content = [damaged.tobytes(), content[: rng.integers(500)], rng.bytes(5000)][rng.integers(3)]
    return send_request(open_connection(port), "POST", f"/v1/predict?timeline={index % 7 == 0}", content)[0]


def measure_requests(directory: Path) -> None:
    samples = generate_ambience("park", 20, SAMPLE_RATE, np.random.default_rng(0)).astype(np.float32)
    lengths = {"a.wav": 1, "a.flac": 1, "a.mp3": 1, "a.m4a": 1, "long.wav": 20}
    clips = [
        write_audio(directory / name, samples[: seconds * SAMPLE_RATE]).read_bytes()
        for name, seconds in lengths.items()
    ]
    (spool_directory := directory / "spool").mkdir()
    environment, statuses = os.environ | {"TMPDIR": str(spool_directory)}, Counter[int | str]()
    print_row("Requests", "Statuses", "Memory, MB", "Open files", "Files left")
    with run_server(*HEARABOUTS_COMMAND, "serve", "starter", environment=environment) as (process, port):
        for indices in np.split(np.arange(REQUEST_COUNT), ROUND_COUNT):
            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                statuses.update(executor.map(lambda index: send_upload(port, clips, index), indices.tolist()))
            time.sleep(0.5)
            server = psutil.Process(process.pid)
            print_row(
                statuses.total(),
                dict(statuses),
                server.memory_info().rss // 10**6,
                server.num_fds(),
                len(list(spool_directory.iterdir())),
            )


def measure_kills(directory: Path) -> None:
    rng, confirmed_count, lost_count = np.random.default_rng(0), 0, 0
    for index in range(100):
        write_audio(directory / f"{index}.wav", generate_ambience("rain", 1, SAMPLE_RATE, rng))
    for kill_index in range(KILL_COUNT):
        with run_server(*HEARABOUTS_COMMAND, "serve", "starter", "--audio-directory", directory) as (process, port):
            connection, confirmed_labels = open_connection(port), {}
            while (response := send_request(connection, "POST", "/v1/labeling/suggestions", b'{"count": 100}'))[
                0
            ] != 200:
                time.sleep(0.1)
            threading.Timer(rng.uniform(0.05, 0.8), process.kill).start()
            with suppress(ConnectionError, HTTPException):
                for segment in json.loads(response[1]):
                    body = json.dumps({"labels": [label := f"label {kill_index}"]}).encode()
                    assert (
                        send_request(connection, "PUT", f"/v1/labeling/segments/{segment['id']}/labels", body)[0] == 200
                    )
                    confirmed_labels[segment["file"]] = label
            process.wait()
        if confirmed_labels:
            labels = {clip.name: clip.label for clip in hearabouts.load_dataset(directory / "labels.csv").clips}
            confirmed_count += len(confirmed_labels)
            lost_count += len(confirmed_labels.items() - labels.items())
        (directory / "labels.csv").unlink(missing_ok=True)
    print(f"{KILL_COUNT} kills: {lost_count} of {confirmed_count} confirmed labels were lost.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["HEARABOUTS_CACHE"] = f"{temporary_directory}/cache"
        measure_requests(Path(temporary_directory, "uploads"))
        measure_kills(Path(temporary_directory, "card"))
