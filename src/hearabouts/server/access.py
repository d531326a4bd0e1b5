"""Who may use the server: the checks of `Host`, `Origin` and the token, and the headers that confine the page."""

import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hearabouts.server.schemas import build_error_response

_PUBLIC_PATH = re.compile(r"/|/health|/static/[\w.-]+")  # They hold no data.
_MAX_JSON_BYTES = 1_000_000
_RESPONSE_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' blob: data:; media-src blob:; frame-ancestors 'none'; base-uri 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),  # Another site's <audio> or <img> sends no Origin.
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
]


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


class AccessMiddleware:
    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Collection[str]) -> None:
        self._app, self._token = app, token
        self._allowed_hosts = set(map(_parse_host_name, allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_RESPONSE_HEADERS]
            await send(message)

        refusal = self._find_refusal(scope) or _find_oversized_json(scope)
        return await (build_error_response(*refusal) if refusal else self._app)(scope, receive, send_with_headers)

    def _find_refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers, (server_address, _) = Headers(scope=scope), scope.get("server") or ("", None)
        host = headers.get("host", "")
        if (origin := headers.get("origin")) is not None:
            scheme, _, origin_host = origin.lower().partition("://")
            is_own = origin_host == host.lower() or _parse_host_name(origin_host) in self._allowed_hosts
            if scheme not in ("http", "https") or not is_own:
                return (
                    403,
                    "the request's Origin is another site; use this server's own page, or call it from a program",
                )
        if self._token:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_valid = scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), self._token.encode())
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if not is_valid and not _PUBLIC_PATH.fullmatch(path):
                return 401, "this server needs a token; send the header Authorization: Bearer TOKEN"
            return None
        with suppress(ValueError):  # A socket file and a test client have no IP address.
            if not ip_address(server_address).is_loopback:
                return 403, "without a token, this server answers only on a loopback address; start it with a token"
        # A foreign name that resolves to this machine would let that site's pages read the responses.
        if not (
            is_loopback(name := _parse_host_name(host)) or (name and name in (server_address, *self._allowed_hosts))
        ):
            return 403, "the request's Host is not this server's; use localhost, or start it with --allowed-host NAME"
        return None


def _find_oversized_json(scope: Scope) -> tuple[int, str] | None:
    """Refuse a body that FastAPI would read into memory, unless it states a small size."""
    if "/v1/labeling" in scope["path"]:
        headers = Headers(scope=scope)
        if "transfer-encoding" in headers or int(headers.get("content-length") or 0) > _MAX_JSON_BYTES:
            return 413, f"this route takes up to {_MAX_JSON_BYTES:,} bytes, with a Content-Length; send less"
    return None


def _parse_host_name(host: str) -> str:
    with suppress(ValueError):
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    return ""
