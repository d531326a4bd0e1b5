"""The HTTP API, on loopback servers that the tests start."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import schemathesis
import soundfile
from helpers import encode_audio, generate_noise, wait_until, write_audio
from hypothesis import given, settings
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.specs.openapi.checks import positive_data_acceptance
from starlette.testclient import TestClient

import hearabouts

TOKEN = "a-long-secret"
CUT_FORM = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\nRIFF and no more'


@pytest.fixture(scope="module")
def url(start_server):
    return start_server("starter", max_upload_megabytes=4, max_pending_requests=2)


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, trust_env=False) as client:
        yield client


def read_metric(client, name, **labels):
    samples = (
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


@contextmanager
def open_upload(url, content, missing_count=0):
    """Send a request but for its last `missing_count` bytes, and yield the socket."""
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        header = f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(header.encode() + content[: len(content) - missing_count])
        yield connection


@pytest.mark.parametrize("name", ["20260314_053000.wav", "20260314_053000.m4a"])
@pytest.mark.parametrize("timeline", [False, True])
def test_predict_equals_the_command(client, run_cli, tmp_path, monkeypatch, name, timeline):
    monkeypatch.chdir(tmp_path)
    samples = generate_noise(35)  # As floats, it is too large for the buffer in memory.
    if name.endswith("wav"):
        write_audio(tmp_path / name, samples, subtype="FLOAT")
    else:
        encode_audio(tmp_path / name, samples[:40_000], 16_000, "ipod", "aac", 32_000)
    output = run_cli("predict", "starter", name, "--format", "jsonl", "--closed-set", *["--timeline"] * timeline).out
    rows = list(map(json.loads, output.splitlines()))
    parameters, content = {"timeline": timeline, "closed_set": True}, (tmp_path / name).read_bytes()
    for response in (
        client.post("/v1/predict", params=parameters | {"name": name}, content=content),
        client.post("/v1/predict", params=parameters, files={"file": (name, content)}),
    ):
        assert response.json() == ({"segments": rows} if timeline else rows[0])


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"content": b""}, 422, "is empty"),
        ({"content": b"#EXTM3U\nother.wav\n"}, 422, "upload: "),
        ({"content": b"x", "params": {"timelime": 1}}, 422, "timelime"),
        ({"content": b"x", "params": {"min_confidence": "nan"}}, 422, "min_confidence"),
        ({"files": {"audio": b"x"}}, 400, "field 'file'"),
        ({"files": [("file", b"x"), ("file", b"y")]}, 400, "one file"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": CUT_FORM, "headers": {"content-type": "multipart/form-data; boundary=b"}}, 400, "no complete"),
        ({"content": bytes(4_000_001)}, 413, "over 4 MB"),
        ({"content": [bytes(1_000_000)] * 5}, 413, "over 4 MB"),
    ],
)
def test_predict_bad_request_gets_its_cause(client, options, status, cause):
    response = client.post("/v1/predict", **options)
    assert response.status_code == status and cause in response.json()["detail"]


def test_overload_gets_503_until_clients_leave(client, url, park_audio_path):
    content = park_audio_path.read_bytes()
    with open_upload(url, content, 1), open_upload(url, content, 1):
        wait_until(lambda: read_metric(client, "hearabouts_pending_uploads") == 2)
        response = client.post("/v1/predict", content=content)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert client.get("/health").json() == {"status": "ok"}
    wait_until(lambda: read_metric(client, "hearabouts_requests_total", route="/v1/predict", status="499") >= 2)
    assert client.post("/v1/predict", content=content).status_code == 200


def test_client_that_leaves_cancels_its_prediction(client, url, monkeypatch):
    has_started, was_cancelled = threading.Event(), threading.Event()

    def wait_for_cancellation(_model, _file, *, cancellation, **_options):
        has_started.set()
        wait_until(lambda: cancellation.is_cancelled)
        was_cancelled.set()
        raise CancelledError

    monkeypatch.setattr(hearabouts.Model, "predict", wait_for_cancellation)
    with open_upload(url, b"x"):
        assert has_started.wait(30)
    assert was_cancelled.wait(30)
    wait_until(lambda: not read_metric(client, "hearabouts_pending_uploads"))
    assert not read_metric(client, "hearabouts_requests_total", status="500")


def test_excerpt_converts_a_range_to_16_bit_wav(client, tmp_path):
    content = write_audio(tmp_path / "a.wav", generate_noise(2, 192_000), 192_000, subtype="PCM_24").read_bytes()
    info = soundfile.info(io.BytesIO(client.post("/v1/excerpt?start=0.5&seconds=1", content=content).content))
    assert (info.subtype, info.samplerate, info.duration) == ("PCM_16", 32_000, 1)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "other.example"}, 403),
        ({"host": "localhost.other.example"}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_foreign_host_or_origin_is_refused(client, headers, status):
    assert client.get("/v1/model", headers=headers).status_code == status


def test_other_address_needs_a_token():
    """The test client opens no socket. It only tells the application that this is its address."""
    base_url, model = "http://192.0.2.1", hearabouts.load("starter")
    assert TestClient(hearabouts.create_app(model), base_url).get("/v1/model").status_code == 403
    client = TestClient(hearabouts.create_app(model, token=TOKEN), base_url)
    for header, status in (("", 401), ("Bearer wrong", 401), (f"Bearer {TOKEN}", 200)):
        for path in ("/v1/model", "/metrics", "/openapi.json"):
            assert client.get(path, headers={"authorization": header}).status_code == status
    assert client.get("/health").status_code == 200


def test_serve_finishes_its_request_on_sigterm(park_audio_path):
    command = [sys.executable, "-m", "hearabouts", "serve", "starter", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        url, content = re.search(r"http://\S+", process.stderr.readline())[0], park_audio_path.read_bytes()
        with open_upload(url, content, 1) as connection, httpx.Client(base_url=url, trust_env=False) as client:
            wait_until(lambda: read_metric(client, "hearabouts_pending_uploads"))
            process.send_signal(signal.SIGTERM)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            connection.sendall(content[-1:])
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert (process.wait(), process.stderr.read()) == (0, "")


def test_labeling_routes_save_concurrent_labels_and_hide_outside_files(start_server, unlabeled_directory, tmp_path):
    (unlabeled_directory / "link.wav").symlink_to(write_audio(tmp_path / "private.wav"))
    with httpx.Client(base_url=start_server("starter", unlabeled_directory), trust_env=False) as client:
        wait_until(lambda: client.get("/v1/labeling").json()["analysis"]["state"] == "done")
        segments = client.post("/v1/labeling/suggestions", json={"count": 100}).json()
        assert len(segments) == 30 and "link.wav" not in {segment["file"] for segment in segments}

        def put_label(segment):
            return client.put(f"/v1/labeling/segments/{segment['id']}/labels", json={"labels": [segment["file"][:4]]})

        assert all(response.is_success for response in ThreadPoolExecutor(8).map(put_label, segments))
        assert hearabouts.check(unlabeled_directory / "labels.csv").classes == {"park": 10, "rain": 10, "tram": 10}
        (path := unlabeled_directory / segments[0]["file"]).unlink()
        path.symlink_to(tmp_path / "private.wav")
        for route in (f"v1/labeling/segments/{segments[0]['id']}/audio", "static/%2e%2e/app.py"):
            assert client.get(route).status_code == 404


def test_responses_conform_to_the_schema(start_server, unlabeled_directory):
    url = start_server("starter", unlabeled_directory)
    wait_until(lambda: httpx.get(f"{url}/v1/labeling", trust_env=False).json()["analysis"]["state"] == "done")
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")

    @settings(max_examples=40)
    @given(schema.as_strategy())
    def check_case(case):
        case.call_and_validate(
            excluded_checks=[positive_data_acceptance]
        )  # Random bytes fit the schema, but are no audio.

    check_case()
