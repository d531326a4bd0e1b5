"""Checks on paths, and atomic writes."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from hearabouts.errors import HearaboutsError
from hearabouts.types import PathLike

_MAX_NAME_BYTES = 255


def require_accessible(path: PathLike) -> None:
    """Raise the `OSError` that prevents a lookup of `path`, such as EACCES or ENAMETOOLONG. `path` may be missing.

    `Path.exists` and `Path.is_file` return False for these errors, which would be reported as a missing file.
    """
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        Path(path).stat()


def require_writable(path: PathLike) -> None:
    """Raise `HearaboutsError` unless a file can be written to `path`. Call it before a long computation."""
    path = Path(path)
    require_accessible(path)
    if path.is_dir():
        raise HearaboutsError(f"{path}: is a directory; pass a file name")
    if path.exists() and not path.is_file():
        return
    parent = next(directory for directory in path.absolute().parents if directory.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise HearaboutsError(f"{path}: cannot write in {parent}; choose a writable directory")


@contextmanager
def attach_error_filename(path: PathLike) -> Iterator[None]:
    """Set `filename` to `path` on an `OSError` that has none, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def shorten_file_name(stem: str, suffix: str) -> str:
    """Return `stem + suffix`, or if that exceeds 255 bytes, a prefix of `stem`, a digest of all of it, and `suffix`."""
    if len(os.fsencode(stem + suffix)) <= _MAX_NAME_BYTES:
        return stem + suffix
    tail = f"-{hashlib.sha256(os.fsencode(stem)).hexdigest()[:12]}{suffix}"
    return os.fsencode(stem)[: _MAX_NAME_BYTES - len(os.fsencode(tail))].decode(errors="ignore") + tail


@contextmanager
def atomic_write(
    path: PathLike,
    *,
    encoding: str | None = None,
    durable: bool = True,
    partial_path: Path | None = None,
    before_rename: Callable[[Path], None] | None = None,
) -> Iterator[IO[Any]]:
    """Open a file that replaces `path` only once it is complete. Users' outputs need `outputs.open_output` instead.

    The file is binary if `encoding` is None. It is written to `partial_path`, which remains after a failure, or else
    to a hidden temporary file. `before_rename` receives the complete file's path, and may raise to cancel the rename.
    """
    require_writable(path)
    mode, newline = ("w", "") if encoding else ("wb", None)
    if Path(path).exists() and not Path(path).is_file():  # A rename would replace the pipe or device.
        with Path(path).open(mode, encoding=encoding, newline=newline) as file:
            yield file
        return
    final_path = Path(path).resolve()
    final_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = partial_path or final_path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with attach_error_filename(path), temporary_path.open(mode, encoding=encoding, newline=newline) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if before_rename:
            before_rename(temporary_path)
        temporary_path.replace(final_path)
    finally:
        if not partial_path:
            temporary_path.unlink(missing_ok=True)
