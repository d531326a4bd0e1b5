"""Opening a path, bytes or a binary file object for random access."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TypeGuard

from hearabouts.audio.byte_range import ByteRange
from hearabouts.errors import AudioError
from hearabouts.types import PathLike

type AudioSource = PathLike | bytes | bytearray | memoryview | IO[bytes]
"""An audio file's path, its content, or a binary file object positioned at its start."""

_SPOOL_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class SourceFile:
    """An open `AudioSource`. `name` is for messages, and `path` is set only if the source was a path."""

    name: str
    content: ByteRange
    path: Path | None = None


def is_audio_source(value: object) -> TypeGuard[AudioSource]:
    """Return whether `value` is a path, bytes or a file object. An array of samples is none of these."""
    is_path_or_bytes = isinstance(value, str | os.PathLike | bytes | bytearray | memoryview)
    return is_path_or_bytes or callable(getattr(value, "read", None))


def get_source_name(source: AudioSource) -> str:
    """Return the path or the file object's name, or else `<bytes>` or `<stream>`."""
    if isinstance(source, bytes | bytearray | memoryview):
        return "<bytes>"
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    name = getattr(source, "name", None)  # A pipe's name is its descriptor, an integer.
    return os.fsdecode(name) if name and isinstance(name, str | bytes | os.PathLike) else "<stream>"


@contextmanager
def open_source(source: AudioSource) -> Iterator[SourceFile]:
    """Open `source`, and convert any `OSError` in the `with` block to `AudioError`. A file object stays open."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            size = _get_regular_file_size(path)
            with path.open("rb") as file:
                yield SourceFile(str(path), ByteRange(file, 0, size), path)
        except OSError as error:
            raise AudioError(path, f"{error.strerror}; check the path and its permissions") from error
        return

    name = get_source_name(source)
    stream = io.BytesIO(bytes(source)) if isinstance(source, bytes | bytearray | memoryview) else source
    try:
        with _open_seekable(stream, name) as seekable_file:
            start, end = seekable_file.tell(), seekable_file.seek(0, os.SEEK_END)
            if start >= end:
                cause = f"has no bytes after position {start:,}; call seek(0) first"
                raise AudioError(name, cause if start else "is empty (0 bytes); pass the content of an audio file")
            yield SourceFile(name, ByteRange(seekable_file, 0, end - start, origin=start))
            seekable_file.seek(end)
    except (OSError, EOFError) as error:  # gzip, bz2 and lzma raise EOFError for a truncated stream.
        raise AudioError(name, f"cannot be read ({error}); pass a complete file, opened with mode 'rb'") from error


def _get_regular_file_size(path: Path) -> int:
    """Raise `AudioError` unless `path` is a non-empty regular file. Opening a FIFO to find out would block."""
    try:
        status = path.stat()
    except FileNotFoundError, NotADirectoryError, ValueError:
        raise AudioError(path, "no such file; check the path") from None
    if stat.S_ISFIFO(status.st_mode):
        remedy = "save its content to a file, or pipe raw samples to `hearabouts listen`"
        raise AudioError(path, f"is a FIFO (pipe), not a regular file; {remedy}")
    if not stat.S_ISREG(status.st_mode):
        raise AudioError(path, "is not a regular file, or is a directory that cannot be listed; check the path")
    if not status.st_size:
        raise AudioError(path, "is empty (0 bytes); copy it from the recorder again")
    return status.st_size


@contextmanager
def _open_seekable(stream: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """Yield `stream` if it seeks in constant time, or else a temporary copy of its remaining bytes."""
    if getattr(stream, "closed", False):
        raise AudioError(name, "is closed; pass an open file object")
    _read_bytes(stream, 0, name)
    # `seekable` does not suffice: a zip member or a gzip file decompresses from its start on each backward seek.
    if isinstance(getattr(stream, "raw", stream), io.FileIO | io.BytesIO | SpooledTemporaryFile) and stream.seekable():
        yield stream
        return
    with SpooledTemporaryFile(_SPOOL_BUFFER_BYTES) as spool:
        while content := _read_bytes(stream, _SPOOL_BUFFER_BYTES, name):
            spool.write(content)
        spool.seek(0)
        yield spool


def _read_bytes(stream: IO[bytes], byte_count: int, name: str) -> bytes:
    content: object = stream.read(byte_count)
    if isinstance(content, str):
        raise AudioError(name, "is open in text mode; open it with mode 'rb'")
    if not isinstance(content, bytes):  # A non-blocking stream returns None, which is not its end.
        raise AudioError(name, f"read() returned {type(content).__name__}, not bytes; pass a blocking binary file")
    return content
