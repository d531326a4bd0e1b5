"""The `serve` command."""

import secrets
import signal
import socket
import threading
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

import hearabouts
from hearabouts.cli.options import ModelOrExportPath, log
from hearabouts.errors import HearaboutsError, require_extra
from hearabouts.server.factory import DEFAULT_MAX_PENDING_REQUESTS, DEFAULT_MAX_UPLOAD_MEGABYTES


def serve(
    model: ModelOrExportPath,
    /,
    *,
    audio_directory: Path | None = None,
    labels: Path | None = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65_535))] = 8000,
    token: Annotated[str | None, Parameter(env_var="HEARABOUTS_TOKEN")] = None,
    allowed_host: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    max_upload_megabytes: float = DEFAULT_MAX_UPLOAD_MEGABYTES,
    max_pending_requests: int = DEFAULT_MAX_PENDING_REQUESTS,
) -> None:
    """Serve a model over HTTP, with a page to try it, label recordings and retrain.

    Parameters
    ----------
    audio_directory
        A directory of recordings to label on the page.
    labels
        The manifest that gets the labels. By default labels.csv in that directory.
    host
        The address to listen on. Any but a loopback address needs a token, which is made if none is given.
    port
        The port to listen on. 0 takes a free one.
    token
        The secret that requests must carry.
    allowed_host
        Another name that requests may be addressed to, such as a proxy's. Repeatable.
    max_upload_megabytes
        A larger upload gets the status 413.
    max_pending_requests
        With this many uploads under way, a further one gets the status 503.
    """
    require_extra("serve")
    import uvicorn

    from hearabouts.server.access import is_loopback

    with _open_listening_socket(host, port) as listener:
        address, port = listener.getsockname()[:2]
        new_token = secrets.token_urlsafe(24) if token is None and not is_loopback(address) else None
        app = hearabouts.create_app(
            model,
            audio_directory,
            labels,
            token=new_token or token,
            allowed_hosts=allowed_host,
            max_upload_megabytes=max_upload_megabytes,
            max_pending_requests=max_pending_requests,
        )
        name = "localhost" if address in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        fragment = f"#token={new_token}" if new_token else ""  # A browser sends no fragment, so no log has it.
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has finished the requests, which would give a failure status.
            signal.signal(signal.SIGTERM, lambda *_: None)
        log.info("Serving on http://%s:%d/%s until Ctrl-C.", name, port, fragment)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none")).run([listener])


def _open_listening_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise HearaboutsError(
            f"{host}:{port}: cannot listen there ({cause}); choose another --port or --host"
        ) from error
    # Connections inherit this. asyncio does not set it for this listener, and without it each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
