"""Downloads over HTTP. That of a zip archive resumes after dropped connections and rate limits."""

import hashlib
import logging
import re
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path

import httpx
from socksio import SOCKSError
from tenacity import RetryCallState, Retrying, retry_if_exception

from hearabouts import __version__
from hearabouts.errors import DataError, UsageError
from hearabouts.storage.files import attach_error_filename

_log = logging.getLogger(__name__)
_TRANSIENT_STATUS_CODES = {408, 429, 500, 502, 503, 504}
_MAX_STALLED_ATTEMPT_COUNT = 8
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1.0, 3600.0  # Zenodo's longest rate limit is hourly.
_TIMEOUT_SECONDS, _CONNECT_TIMEOUT_SECONDS = 60, 10
_ZIP_SIGNATURE = b"PK\x03\x04"
_REQUEST_ERRORS = (httpx.HTTPError, httpx.InvalidURL, SOCKSError)
_PROXY_VARIABLES = "HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"


class _UnexpectedBodyError(httpx.TransportError):
    """A successful response, such as a maintenance page, whose body is not the requested archive."""


def download_file(url: str, path: Path, size_bytes: int, md5: str, report_progress: Callable[[int], None]) -> None:
    """Download `url` to `path`, which appears only once its checksum equals `md5`. A partial file is resumed."""
    if path.exists() and _compute_md5(path) == md5:
        report_progress(size_bytes)
        return
    partial_path = get_partial_path(path)
    with _create_client() as client:
        for _ in range(2):  # The damaged bytes may be those of an earlier run.
            try:
                _Transfer(client, url, partial_path, size_bytes, report_progress).download_with_retries()
            except _REQUEST_ERRORS as error:
                raise DataError(f"{url}: {_describe_failure(error)}") from error
            if _compute_md5(partial_path) == md5:
                partial_path.replace(path)
                return
            partial_path.unlink()
    raise DataError(f"{url}: its MD5 checksum was wrong twice; the server's copy may be damaged, so try again later")


def download_content(url: str, size_bytes: int) -> bytes:
    """Return the body of `url`, cut off soon after `size_bytes`. Raise `DataError` with the cause of a failure.

    It is for small files and has no backoff, so that a machine without a connection fails at once.
    """
    content, timeout = bytearray(), httpx.Timeout(_TIMEOUT_SECONDS, connect=_CONNECT_TIMEOUT_SECONDS)
    try:
        with _create_client() as client, client.stream("GET", url, timeout=timeout) as response:
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > size_bytes:
                    break
    except _REQUEST_ERRORS as error:
        raise DataError(_describe_failure(error).rpartition("; ")[0]) from error
    return bytes(content)


def get_partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _create_client() -> httpx.Client:
    headers = {"User-Agent": f"hearabouts/{__version__}", "Accept-Encoding": "identity"}
    try:
        return httpx.Client(headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
    except ValueError, httpx.InvalidURL:  # Not chained, because a proxy's URL can hold a password.
        raise UsageError(
            f"the proxy setting is invalid; check NO_PROXY, and set {_PROXY_VARIABLES} to SCHEME://HOST:PORT "
            "with the scheme http, https, socks5 or socks5h"
        ) from None
    except OSError as error:
        raise UsageError(f"the CA certificates cannot be loaded ({error}); check SSL_CERT_FILE") from error


class _Transfer:
    """Extends a partial file to `size_bytes`. It only appends, so no response can discard downloaded data."""

    def __init__(
        self, client: httpx.Client, url: str, path: Path, size_bytes: int, report_progress: Callable[[int], None]
    ) -> None:
        self._client, self._url, self._path, self._size_bytes = client, url, path, size_bytes
        self._report_progress = report_progress
        self._stalled_attempt_count = 0

    def download_with_retries(self) -> None:
        Retrying(
            retry=retry_if_exception(_is_transient),
            wait=self._compute_backoff,
            stop=lambda _: self._stalled_attempt_count >= _MAX_STALLED_ATTEMPT_COUNT,
            before_sleep=lambda state: _log.info("The transfer stopped; trying again in %.0f s.", state.upcoming_sleep),
            reraise=True,
        )(self._append_remainder)

    def _compute_backoff(self, state: RetryCallState) -> float:
        requested_delay = _parse_retry_delay(state.outcome.exception() if state.outcome else None)
        backoff = _INITIAL_BACKOFF_SECONDS * 2 ** (self._stalled_attempt_count - 1)
        return min(max(requested_delay, backoff), _MAX_BACKOFF_SECONDS)

    def _append_remainder(self) -> None:
        self._stalled_attempt_count += 1
        with attach_error_filename(self._path), self._path.open("ab") as file:
            self._report_progress(file.tell())
            if file.tell() >= self._size_bytes:
                return
            for offset, chunk in self._iter_chunks(file.tell()):
                if new_bytes := chunk[file.tell() - offset : self._size_bytes - offset]:
                    file.write(new_bytes)
                    file.flush()
                    self._stalled_attempt_count = 1
                    self._report_progress(file.tell())
                if file.tell() == self._size_bytes:
                    return
        raise httpx.ReadError("the response ended before the end of the archive")

    def _iter_chunks(self, start: int) -> Iterator[tuple[int, bytes]]:
        """Yield consecutive chunks of the archive with their offsets, beginning at or before `start`."""
        with self._client.stream("GET", self._url, headers={"Range": f"bytes={start}-"} if start else {}) as response:
            if response.status_code != httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE or not start:
                offset = _parse_body_offset(response.raise_for_status(), self._size_bytes)
                if offset is not None and offset <= start:
                    yield from _iter_body(response, offset, self._size_bytes)
                    return
        if not start:
            raise _UnexpectedBodyError(f"the server sent the Content-Range '{response.headers.get('Content-Range')}'")
        yield from self._iter_chunks(0)  # The server refused the range, or sent an unusable one.


def _parse_body_offset(response: httpx.Response, size_bytes: int) -> int | None:
    """Return the body's offset in a file of `size_bytes`, or None if Content-Range is invalid for such a file."""
    if response.status_code != httpx.codes.PARTIAL_CONTENT:
        return 0
    match = re.fullmatch(rf"(?i)bytes (\d{{1,20}})-\d+/(?:{size_bytes}|\*)", response.headers.get("Content-Range", ""))
    return int(match[1]) if match else None


def _iter_body(response: httpx.Response, offset: int, size_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, chunk) pairs. Validate a whole file by its Content-Length or, without one, by its signature."""
    is_whole_file = response.status_code != httpx.codes.PARTIAL_CONTENT
    content_length = None if "Content-Encoding" in response.headers else response.headers.get("Content-Length")
    if is_whole_file and content_length and int(content_length) != size_bytes:
        raise _UnexpectedBodyError(
            f"the server sent {int(content_length):,} bytes instead of the archive's {size_bytes:,}"
        )
    for chunk in response.iter_bytes():
        if (
            is_whole_file
            and not content_length
            and not offset
            and not _ZIP_SIGNATURE.startswith(chunk[: len(_ZIP_SIGNATURE)])
        ):
            raise _UnexpectedBodyError("the server's response is not a zip archive")
        yield offset, chunk
        offset += len(chunk)


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _TRANSIENT_STATUS_CODES
    is_permanent = isinstance(error, httpx.UnsupportedProtocol) or _find_certificate_error(error)
    return isinstance(error, httpx.TransportError) and not is_permanent


def _find_certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error


def _describe_failure(error: Exception) -> str:
    if certificate_error := _find_certificate_error(error):
        return (
            f"the TLS certificate is not valid ({certificate_error.verify_message}); "
            "check the system clock, or set SSL_CERT_FILE to the CA certificates of your network"
        )
    if isinstance(error, httpx.ProxyError | SOCKSError):
        return f"the proxy failed ({error}); check {_PROXY_VARIABLES}, then run the command again to continue"
    if isinstance(error, httpx.InvalidURL | httpx.UnsupportedProtocol):
        return "is not a valid URL; pass --server as https://HOST"
    if isinstance(error, _UnexpectedBodyError):
        return f"{error}, as during maintenance or before a network login; run the command again later to continue"
    cause = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else repr(error)
    return f"{cause}; check the connection, then run the command again to continue"


def _parse_retry_delay(error: BaseException | None) -> float:
    """Return the seconds that the server asks to wait. Zenodo always sends these headers; they apply to 429 and 503."""
    if not isinstance(error, httpx.HTTPStatusError) or error.response.status_code not in (429, 503):
        return 0
    retry_after, reset_time = (error.response.headers.get(name, "") for name in ("Retry-After", "X-RateLimit-Reset"))
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        retry_date = parsedate_tz(retry_after)
        return (mktime_tz(retry_date) if retry_date else int(reset_time)) - time.time()
    return 0


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
