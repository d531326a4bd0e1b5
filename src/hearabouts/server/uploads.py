"""Receive an audio file, and process it on a thread for as long as its client waits."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import PureWindowsPath
from tempfile import SpooledTemporaryFile
from typing import IO, Any, cast

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from hearabouts.execution.environment import get_cpu_count
from hearabouts.execution.job import CancellationToken
from hearabouts.execution.threads import limit_blas_threads
from hearabouts.server.factory import ServerSettings

UNNAMED_UPLOAD = "upload"
_READ_TIMEOUT_SECONDS = 30.0
_SPOOL_BUFFER_BYTES = (
    2 << 20
)  # A larger upload goes to a temporary file that has no name, and so cannot be left behind.
_MAX_NAME_LENGTH = 255
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
UPLOAD_BODY = {
    "requestBody": {
        "required": True,
        "description": "An audio file of any supported format.",
        "content": {
            "application/octet-stream": {"schema": _BINARY_SCHEMA},
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"file": _BINARY_SCHEMA}, "required": ["file"]}
            },
        },
    }
}


class _NamedFile:
    """A file object under the client's name, which may have its start time."""

    def __init__(self, raw: IO[bytes], name: str) -> None:
        self.raw, self.name = raw, name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.raw, attribute)


class UploadProcessor:
    """Limits the uploads under way, and runs about one on each core. Only the event loop's thread may call it."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self.pending_count = settings, 0
        self._executor = ThreadPoolExecutor(get_cpu_count() + 1)  # One is usually waiting for the GIL.

    async def process_upload[Result](
        self, request: Request, function: Callable[[IO[bytes], CancellationToken], Result], name: str | None = None
    ) -> Result:
        """Return `function` of the body of `request`, or of its multipart field `file`."""
        self._require_size(int(request.headers.get("content-length") or 0))
        if self.pending_count >= self._settings.max_pending_requests:
            raise HTTPException(503, f"{self.pending_count} uploads are under way; retry shortly", {"Retry-After": "1"})
        self.pending_count += 1
        try:
            with ExitStack() as stack:
                upload = await self._receive_file(request, stack)
                name = PureWindowsPath(name or upload.filename or "").name[-_MAX_NAME_LENGTH:] or UNNAMED_UPLOAD
                return await self._run_until_disconnect(
                    request, function, cast("IO[bytes]", _NamedFile(upload.file, name))
                )
        finally:
            self.pending_count -= 1

    def _require_size(self, byte_count: int) -> None:
        if byte_count > (limit := self._settings.max_upload_megabytes) * 1e6:
            raise HTTPException(413, f"the upload is over {limit:,g} MB; send less, or raise --max-upload-megabytes")

    async def _iter_body(self, request: Request) -> AsyncGenerator[bytes]:
        byte_count, chunks = 0, request.stream()
        while True:
            try:
                async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                raise HTTPException(408, f"no data arrived for {_READ_TIMEOUT_SECONDS:g} s; send it again") from None
            if chunk is None:
                return
            self._require_size(byte_count := byte_count + len(chunk))
            yield chunk

    async def _receive_file(self, request: Request, stack: ExitStack) -> UploadFile:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            upload = UploadFile(stack.enter_context(cast("Any", SpooledTemporaryFile(_SPOOL_BUFFER_BYTES))))  # noqa: SIM115
            async for chunk in self._iter_body(request):
                await upload.write(chunk)
            upload.file.seek(0)
            return upload
        parser = MultiPartParser(request.headers, self._iter_body(request), max_files=1, max_fields=0)
        parser.spool_max_size, remedy = _SPOOL_BUFFER_BYTES, "send one file as the field 'file', and options in the URL"
        try:
            fields = await parser.parse()
        except MultiPartException as error:
            raise HTTPException(400, f"{error.message.rstrip('.')}; {remedy}") from error
        for value in fields.values():
            stack.callback(cast("UploadFile", value).file.close)
        if not isinstance(field := fields.get("file"), UploadFile) or field.file.tell():  # The parser rewinds it.
            raise HTTPException(400, f"the form has no complete field 'file'; {remedy}")
        return field

    async def _run_until_disconnect[Result](
        self, request: Request, function: Callable[[IO[bytes], CancellationToken], Result], file: IO[bytes]
    ) -> Result:
        cancellation = CancellationToken()

        def run_function() -> Result:
            with limit_blas_threads():
                return function(file, cancellation)

        future = self._executor.submit(run_function)
        work, disconnection = asyncio.wrap_future(future), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait((work, disconnection), return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnection.cancel()
            if is_abandoned := not work.done():
                cancellation.cancel()
                future.cancel()
                await asyncio.wait([work])  # The file must stay open for as long as the thread reads it.
        if is_abandoned:
            with suppress(CancelledError, asyncio.CancelledError):
                work.exception()  # Otherwise asyncio logs it.
            raise ClientDisconnect
        return work.result()
