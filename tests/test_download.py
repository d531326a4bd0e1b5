import csv
import hashlib
import io
import os
import random
import re
import shlex
import shutil
import ssl
import subprocess
import threading
import zipfile
from contextlib import suppress
from copy import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import add_dcase_subsets, build_dcase_dataset, generate_noise, write_audio, write_manifest_rows

import hearabouts
from hearabouts.data import download, transfer
from hearabouts.data.download import Archive, Edition, list_archives

ARCHIVE_PREFIX = "TAU-mini-development"
AUDIO_CONTENT = random.Random(0).randbytes(20_000)
METADATA_PATTERNS = ("evaluation_setup/*", "meta.csv")
MAINTENANCE_PAGE = b"<html>" + b"Down for maintenance. " * 100


class ZenodoHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, injecting one fault from `server.faults` into each response."""

    def do_GET(self):
        content = self.server.files[self.path.removeprefix("/records/7/files/").removesuffix("?download=1")]
        fault = self.server.faults.pop(0) if self.server.faults else ""
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.range_starts.append(start)
        if isinstance(fault, int):
            self.send_response(fault)
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()
            return
        if fault.startswith(("ignore range", "maintenance", "drop from start")):
            start = 0
        start += {"earlier range": -500, "later range": 500}.get(fault, 0)
        content = {"maintenance": MAINTENANCE_PAGE, "wrong total": MAINTENANCE_PAGE}.get(
            fault.removesuffix(" without length"), content
        )
        body = bytes(len(content) - start) if fault == "corrupt" else content[start:]
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if not fault.endswith("without length"):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):  # The client does not read a response that it rejects.
            self.wfile.write(body[:1000] if fault.startswith("drop") else body)

    def log_message(self, *arguments):
        pass


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def archive_files(directory, patterns):
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return create_zip(
        {f"{ARCHIVE_PREFIX}/{path.relative_to(directory).as_posix()}": path.read_bytes() for path in paths}
    )


@pytest.fixture(scope="module")
def dcase_source(scenes_manifest, tmp_path_factory):
    """A directory with a miniature of TAU 2022, and the file names in each of its subset lists."""
    directory = build_dcase_dataset(scenes_manifest, tmp_path_factory.mktemp("source"), ("a", "b", "c", "s4"))
    return directory, add_dcase_subsets(directory)


@pytest.fixture
def server(monkeypatch, run_cli, tmp_path):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    # Loading the CA bundle would take most of each test's time.
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *args, **kwargs: None)
    server = HTTPServer(("127.0.0.1", 0), ZenodoHandler)
    server.faults, server.range_starts, server.retry_delays, server.retry_after = [], [], [], "42"
    server.files = {
        f"{ARCHIVE_PREFIX}.audio.1.zip": create_zip({f"{ARCHIVE_PREFIX}/audio/a.wav": AUDIO_CONTENT}),
        f"{ARCHIVE_PREFIX}.meta.zip": create_zip({f"{ARCHIVE_PREFIX}/meta.csv": "filename,scene_label"}),
    }

    def list_served_archives(name):
        return [Archive("7", file, len(body), hashlib.md5(body).hexdigest()) for file, body in server.files.items()]

    monkeypatch.setattr(download, "list_archives", list_served_archives)
    monkeypatch.setitem(download.EDITIONS, "tau2019", Edition("A miniature", 20_000_000))
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=server.retry_delays.append))
    url = f"http://127.0.0.1:{server.server_port}"
    server.download = lambda *args: run_cli("download", "tau2019", "--out", tmp_path / "tau", "--server", url, *args)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_download_with_transient_faults_gives_loadable_dataset(server, dcase_source, tmp_path):
    directory, _ = dcase_source
    patterns_by_archive = {"audio.1": ["audio/*"], "meta": METADATA_PATTERNS}
    server.files = {
        f"{ARCHIVE_PREFIX}.{name}.zip": archive_files(directory, patterns)
        for name, patterns in patterns_by_archive.items()
    }
    paths = [path for pattern in ("audio/*", *METADATA_PATTERNS) for path in directory.glob(pattern)]
    dataset_files = {path.relative_to(directory): path.read_bytes() for path in paths}
    server.faults += ["drop", 429, "drop", 502, "ignore range"]
    result = server.download()
    assert result.status == 0
    assert result.err.index("non-commercial") < result.err.index("GB to download") < result.err.index("trying again")
    assert server.range_starts == [0, 1000, 1000, 2000, 2000, 0]
    assert server.retry_delays == [1, 42, 1, 2]
    assert all((tmp_path / "tau" / name).read_bytes() == content for name, content in dataset_files.items())
    assert not list(tmp_path.rglob("*.zip*"))
    dataset = hearabouts.load_dataset(tmp_path / "tau")
    assert ({clip.device for clip in dataset.split(1).train}, dataset.problems) == ({"a", "b", "c"}, ())
    assert (server.download().status, len(server.range_starts)) == (0, 6)


def test_download_resumes_after_failed_run(server, tmp_path):
    server.faults += ["drop"] + [503] * 7
    assert "HTTP 503" in server.download().err
    assert not (tmp_path / "tau/meta.csv").exists()
    server.range_starts.clear()
    assert (server.download().status, server.range_starts) == (0, [1000, 0])


def test_download_restores_deleted_files(server, tmp_path):
    assert server.download().status == 0
    shutil.rmtree(tmp_path / "tau/audio")
    assert (server.download().status, server.range_starts) == (0, [0, 0, 0])
    assert (tmp_path / "tau/audio/a.wav").read_bytes() == AUDIO_CONTENT


def test_download_does_not_retry_http_404(server):
    server.faults += [404]
    assert (server.download().status, server.retry_delays) == (1, [])


@pytest.mark.parametrize(("corruption_count", "expected_status"), [(1, 0), (2, 1)])
def test_download_with_wrong_checksum_retries_once_and_extracts_only_valid_archive(
    server, tmp_path, corruption_count, expected_status
):
    server.faults += ["corrupt"] * corruption_count
    assert server.download().status == expected_status
    assert (tmp_path / "tau/audio").exists() == (expected_status == 0)


@pytest.mark.parametrize("name", ["../escaped", f"{ARCHIVE_PREFIX}/../escaped", "ABSOLUTE"])
def test_download_rejects_member_outside_output_directory(server, tmp_path, name):
    server.files = {
        f"{ARCHIVE_PREFIX}.meta.zip": create_zip({name.replace("ABSOLUTE", str(tmp_path / "escaped")): "x"})
    }
    assert "outside" in server.download().err
    assert not list(tmp_path.rglob("escaped"))


def test_download_with_insufficient_disk_space_sends_no_request(server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20_010_000))
    result = server.download()
    assert (result.status, server.range_starts) == (1, [])
    assert "free some disk space" in result.err


def test_download_declined_at_terminal_sends_no_request(server, monkeypatch):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "n\n"))
    assert (server.download().status, server.range_starts) == (1, [])


@pytest.mark.parametrize("year", ["2019", "2020"])
def test_list_archives_equals_published_list(reference_directory, year):
    with (reference_directory / "tau_archives.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["edition"] == year]
    expected_archives = {Archive(row["zenodo_record"], row["file"], int(row["bytes"]), row["md5"]) for row in rows}
    assert set(list_archives(f"tau{year}")) == expected_archives


@pytest.mark.parametrize(
    ("faults", "expected_starts"),
    [
        (["maintenance"], [0, 0, 0]),
        (["maintenance without length"], [0, 0, 0]),
        (["drop", "maintenance"], [0, 1000, 1000, 0]),
        (["drop", "maintenance without length"], [0, 1000, 1000, 0]),
        (["drop", "ignore range without length"], [0, 1000, 0]),
        (["drop", "drop", "drop from start"], [0, 1000, 2000, 2000, 0]),
        (["drop", "earlier range"], [0, 1000, 0]),
        (["drop", "later range"], [0, 1000, 0, 0]),
        (["drop", "wrong total"], [0, 1000, 0, 0]),
        (["drop", 416], [0, 1000, 0, 0]),
        (["corrupt", *["drop"] * 9], [0, *range(0, 10_000, 1000), 0]),
    ],
)
def test_download_keeps_received_bytes_after_a_bad_response(server, tmp_path, faults, expected_starts):
    server.faults += faults
    assert (server.download().status, server.range_starts) == (0, expected_starts)
    assert (tmp_path / "tau/audio/a.wav").read_bytes() == AUDIO_CONTENT


def test_download_resumes_after_lasting_maintenance(server):
    server.faults += ["drop"] + ["maintenance"] * 7
    result = server.download()
    assert (result.status, "maintenance" in result.err) == (1, True)
    server.range_starts.clear()
    assert (server.download().status, server.range_starts) == (0, [1000, 0])


@pytest.mark.parametrize(
    ("retry_after", "expected_delay"),
    [
        ("Sun, 09 Sep 2001 01:48:40 GMT", 120),
        ("Sunday, 09-Sep-01 01:48:40 GMT", 120),
        ("Sun Sep  9 01:48:40 2001", 120),
        ("Sun, 09 Sep 2001 01:00:00 GMT", 1),
        ("Sun, 09 Sep 99999 01:00:00 GMT", 1),
        ("soon", 1),
        ("86400", 3600),
    ],
)
def test_download_waits_until_retry_after(server, monkeypatch, retry_after, expected_delay):
    monkeypatch.setattr(transfer, "time", SimpleNamespace(time=lambda: 1e9))  # 2001-09-09 01:46:40 UTC
    server.faults, server.retry_after = [503], retry_after
    assert (server.download().status, server.retry_delays) == (0, [expected_delay])


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is absent")
def test_download_does_not_retry_an_untrusted_certificate(server, run_cli, tmp_path):
    key_options = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", tmp_path / "key.pem"]
    command = ["openssl", "req", "-x509", "-subj", "/CN=test", *key_options, "-out", tmp_path / "certificate.pem"]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    server.get_request = lambda: (context.wrap_socket(server.socket.accept()[0], server_side=True), None)
    url = f"https://127.0.0.1:{server.server_port}"
    result = run_cli("download", "tau2019", "--out", tmp_path / "tau", "--server", url)
    assert (result.status, server.retry_delays, "TLS certificate is not valid" in result.err) == (1, [], True)


@pytest.mark.parametrize(("greeting", "expected_status"), [(b"\5\0", 0), (b"HTTP/1.1 400 Bad Request\r\n", 1)])
def test_download_uses_a_socks_proxy(server, monkeypatch, greeting, expected_status):
    class SocksHandler(ZenodoHandler):
        """Completes a SOCKS5 handshake (RFC 1928), then serves the request itself."""

        def handle(self):
            self.rfile.read(3)
            self.wfile.write(greeting)
            if expected_status == 0:
                connect_request = self.rfile.read(10)
                self.wfile.write(b"\5\0" + connect_request[2:])
                super().handle()

    server.RequestHandlerClass = SocksHandler
    monkeypatch.setenv("all_proxy", f"socks5://127.0.0.1:{server.server_port}")
    result = server.download()
    assert (result.status, "the proxy failed" in result.err) == (expected_status, bool(expected_status))


@pytest.mark.parametrize("url", ["socks://127.0.0.1:{}", "socks4://user:secret@127.0.0.1:{}", "http://127.0.0.1:{}x"])
def test_download_names_an_invalid_proxy(server, monkeypatch, url):
    monkeypatch.setenv("all_proxy", url.format(server.server_port))
    result = server.download()
    assert (result.status, "ALL_PROXY" in result.err, "secret" in result.err) == (2, True, False)


@pytest.mark.parametrize(("name", "expected_overwrite_status"), [("meta.csv", 0), ("audio/a.wav", 1)])
def test_download_keeps_an_edited_file(server, tmp_path, name, expected_overwrite_status):
    assert server.download().status == 0
    shutil.rmtree(tmp_path / "tau/.download")
    edited_path = tmp_path / "tau" / name
    edited_path.write_bytes(edited_content := edited_path.read_bytes()[::-1])
    result = server.download()
    assert (result.status, f"{edited_path}: differs" in result.err) == (1, True)
    assert edited_path.read_bytes() == edited_content
    assert server.download("--overwrite").status == expected_overwrite_status
    assert (edited_path.read_bytes() == edited_content) == bool(expected_overwrite_status)


SUBSET_PATH = "/CPJKU/dcase2024_task1_baseline/releases/download/files"


@pytest.fixture
def tau_2022_server(server, dcase_source, monkeypatch, request):
    """Serves a miniature of TAU 2022, and the lists of its subsets. The parameter selects the archive's files."""
    directory, server.names_by_list = dcase_source
    content = archive_files(directory, getattr(request, "param", ("audio/*", *METADATA_PATTERNS)))
    archive = Archive("7", f"{ARCHIVE_PREFIX}.zip", len(content), hashlib.md5(content).hexdigest())
    server.files = {f"{SUBSET_PATH}/{path.name}": path.read_bytes() for path in directory.glob("split_setup/*")}
    server.files[archive.file] = content
    monkeypatch.setattr(download, "list_archives", lambda name: [archive])
    monkeypatch.setitem(download.EDITIONS, "tau2022", replace(download.EDITIONS["tau2022"], unpacked_bytes=10**7))
    server.url = f"http://127.0.0.1:{server.server_port}"
    return server


def test_dcase_page_commands_go_from_download_to_submission(
    tau_2022_server, run_cli, tmp_path, monkeypatch, stub_onnx_export
):
    page = (Path(__file__).parents[1] / "docs/dcase.md").read_text(encoding="utf-8")
    commands = [shlex.split(line)[1:] for line in re.findall(r"^hearabouts .*", page, re.MULTILINE)]
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "evaluation/audio/0.wav", generate_noise(1))
    write_audio(tmp_path / "evaluation/audio/1.wav", 0 * generate_noise(1))
    rows = [{"filename": "audio/0.wav", "device_id": "a"}, {"filename": "audio/1.wav", "device_id": "unknown"}]
    write_manifest_rows(tmp_path / "evaluation/evaluation_setup/fold1_test.csv", rows, "\t")
    extra_arguments = {"download": ["--server", tau_2022_server.url], "train": ["--epochs", 1]}
    results = {
        command[0]: run_cli(*command, *extra_arguments.get(command[0], []))
        for command in commands
        if command[0] not in ("compare", "adapt")
    }
    assert {name: result.status for name, result in results.items()} == dict.fromkeys(results, 0)
    assert {"download", "train", "info", "evaluate", "predict"} <= results.keys()
    card = hearabouts.load("task1.hear").card
    assert (card.training_clips, card.specialists) == (len(tau_2022_server.names_by_list["split25"]), ("a", "b"))
    assert f"on {len(tau_2022_server.names_by_list['test'])} clips" in results["evaluate"].out
    (submission_path,) = tmp_path.glob("*.output.csv")
    header, *lines = (line.split("\t") for line in submission_path.read_text(encoding="ascii").splitlines())
    assert (header, [line[0] for line in lines]) == (
        ["filename", "scene_label", *card.classes],
        ["audio/0.wav", "audio/1.wav"],
    )
    assert all(line[1] in card.classes and sum(map(float, line[2:])) == pytest.approx(1) for line in lines)


@pytest.mark.parametrize("tau_2022_server", [METADATA_PATTERNS], indirect=True)
@pytest.mark.parametrize("content", [MAINTENANCE_PAGE, b"filename\naudio/other.wav\n", b""])
def test_download_rejects_subset_list_of_other_clips_and_resumes(tau_2022_server, tmp_path, content):
    path, files = f"{SUBSET_PATH}/split25.csv", tau_2022_server.files
    original_content, files[path] = files[path], content
    with pytest.raises(hearabouts.HearaboutsError, match=r"split25\.csv: is not a list"):
        hearabouts.download("tau2022", tmp_path / "tau", server=tau_2022_server.url)
    assert "split25" not in hearabouts.load_dataset(tmp_path / "tau").folds
    files[path] = original_content
    hearabouts.download("tau2022", tmp_path / "tau", server=tau_2022_server.url)
    assert len(hearabouts.load_dataset(tmp_path / "tau").folds) == 6
