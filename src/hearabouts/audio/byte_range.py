"""A range of a file's bytes as a file object."""

import io
import os
from collections.abc import Buffer
from typing import IO


class ByteRange(io.RawIOBase):
    """The `size` bytes of `file` from `start`. It has its own position, and no name to guess a format from.

    `origin` is the position in `file` that `start` is relative to, so that messages count from the audio's first byte.
    """

    def __init__(self, file: IO[bytes], start: int, size: int, origin: int = 0) -> None:
        self._file, self._origin, self._position = file, origin, 0
        self.start, self.size = start, size

    @property
    def is_file_closed(self) -> bool:
        return self._file.closed

    def slice_bytes(self, start: int = 0, end: int | None = None) -> ByteRange:
        """Return a new range, positioned at 0. `start` and `end` are relative to this range and clamped to it."""
        end = self.size if end is None else min(end, self.size)
        return ByteRange(self._file, self.start + min(start, end), max(end - start, 0), self._origin)

    def read_at(self, offset: int, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from `offset`, without changing the position."""
        if not 0 <= offset < self.size:
            return b""
        self._file.seek(self._origin + self.start + offset)
        return self._file.read(min(byte_count, self.size - offset))

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        content = self.read_at(self._position, len(view))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
