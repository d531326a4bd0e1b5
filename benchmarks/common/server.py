"""Start a server process on loopback, and send it requests."""

import http.client
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress


def send_request(
    connection: http.client.HTTPConnection, method: str, path: str, body: bytes | None = None
) -> tuple[int, bytes]:
    content_type = "application/json" if "labeling" in path else "application/octet-stream"
    connection.request(method, path, body, {"Content-Type": content_type})
    response = connection.getresponse()
    return response.status, response.read()


def open_connection(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port)


@contextmanager
def run_server(
    *command: object, environment: Mapping[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """Yield the process of `command --port PORT` and its port, once /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen(
        [*map(str, command), "--port", str(port)], env=environment, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    send_request(open_connection(port), "GET", "/health")
                    break
                time.sleep(0.1)
            yield process, port
        finally:
            process.terminate()
