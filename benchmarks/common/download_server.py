"""Serve a directory of recordings on loopback, with the URLs and archives of a Zenodo record."""

import functools
import hashlib
import http.server
import sys
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_ARCHIVE_COUNT = 4
# Source text, so that a measured process does not import this module and http.server.
_SETUP_TEMPLATE = """
from hearabouts.data import download
download.list_archives = lambda name: [download.Archive(*row) for row in {!r}]
download.EDITIONS["tau2020"] = download.Edition("A miniature", 10**8)
"""
_CLI_CODE = "import sys, hearabouts.cli; sys.exit(hearabouts.cli.main())"


@dataclass(frozen=True)
class Mirror:
    url: str
    setup_code: str
    """Python code that makes `download tau2020` request this mirror's archives."""

    def build_download_command(self, output_directory: Path) -> list[object]:
        options = ["--yes", "--server", self.url, "--out", output_directory]
        return [sys.executable, "-c", self.setup_code + _CLI_CODE, "download", "tau2020", *options]


class _QuietRequestHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args: object) -> None:
        pass


@contextmanager
def serve_archives(audio_directory: Path, server_root: Path) -> Iterator[Mirror]:
    """Pack the files of `audio_directory` into archives under `server_root`, and serve them until the block ends."""
    (archive_directory := server_root / "records/7/files").mkdir(parents=True)
    archive_rows = []
    for index in range(_ARCHIVE_COUNT):
        path = archive_directory / f"mini.audio.{index}.zip"
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for file in sorted(audio_directory.iterdir())[index::_ARCHIVE_COUNT]:
                archive.write(file, f"mini/audio/{file.name}")
        archive_rows.append(("7", path.name, path.stat().st_size, hashlib.md5(path.read_bytes()).hexdigest()))
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(_QuietRequestHandler, directory=server_root)
    ) as server:
        server.handle_error = lambda request, address: None  # A killed client resets the connection.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Mirror(f"http://127.0.0.1:{server.server_port}", _SETUP_TEMPLATE.format(archive_rows))
        finally:
            server.shutdown()
