"""Locating the samples in containers whose header states their size: WAV, Wave64, AIFF, CAF and AU."""

import re
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, takewhile

from hearabouts.audio.byte_range import ByteRange
from hearabouts.audio.signatures import has_signature, has_tag

_UNKNOWN_SIZE = 0xFFFFFFFF
_MAX_CHUNK_COUNT = 1000
_MAX_TEXT_BYTES = 1 << 16
_CHUNK_NAME = re.compile(rb"[ -~]{4}")


@dataclass(frozen=True)
class _Layout:
    first_chunk_offset: int
    chunk_header: struct.Struct
    alignment: int
    size_includes_header: bool = False


_LAYOUTS = {
    **dict.fromkeys((b"RIFF", b"RF64", b"BW64"), _Layout(12, struct.Struct("<4sI"), 2)),
    **dict.fromkeys((b"RIFX", b"FORM"), _Layout(12, struct.Struct(">4sI"), 2)),
    b"caff": _Layout(8, struct.Struct(">4sQ"), 1),
    b"riff": _Layout(40, struct.Struct("<4s12xQ"), 8, size_includes_header=True),
}


def find_sample_data(content: ByteRange) -> range | None:
    """Return the offsets that the header states for the samples, which may end past `content`, or None."""
    magic = content.read_at(0, 4)
    if magic == b".snd":
        start = int.from_bytes(content.read_at(4, 4))
        return range(start, start + int.from_bytes(content.read_at(8, 4)))
    if not (layout := _LAYOUTS.get(magic)):
        return None
    long_size = None
    for name, body in _iter_chunks(content, layout.first_chunk_offset, layout):
        if name == b"ds64":
            long_size = int.from_bytes(content.read_at(body.start + 8, 8), "little")
        elif name == b"SSND":
            start = body.start + 8 + int.from_bytes(content.read_at(body.start, 4))
            return range(start, max(start, body.stop))
        elif name == b"data":
            start = body.start + (4 if magic == b"caff" else 0)
            uses_long_size = long_size is not None and body.stop - body.start == _UNKNOWN_SIZE
            return range(start, start + (long_size or 0) if uses_long_size else max(start, body.stop))
    return None


def read_text_chunks(content: ByteRange, names: Collection[bytes]) -> dict[bytes, bytes]:
    """Return the start of the bodies of a WAV file's chunks with `names`, joined where names are equal."""
    magic, bodies = content.read_at(0, 4), dict[bytes, bytes]()
    if magic not in (b"RIFF", b"RF64", b"BW64"):
        return bodies
    layout = _LAYOUTS[magic]
    chunks = _iter_chunks(content, layout.first_chunk_offset, layout)
    if magic != b"RIFF" and (data := find_sample_data(content)):  # Its size is not in the data chunk's header.
        first_chunks = takewhile(lambda chunk: chunk[0] != b"data", chunks)
        chunks = chain(first_chunks, _iter_chunks(content, _align_offset(data.stop, layout), layout))
    for name, body in takewhile(lambda chunk: _CHUNK_NAME.match(chunk[0]), chunks):
        if name in names and len(earlier_text := bodies.get(name, b"")) < _MAX_TEXT_BYTES:
            bodies[name] = earlier_text + content.read_at(body.start, min(len(body), _MAX_TEXT_BYTES))
    return bodies


def find_metadata_end(content: ByteRange, data_end: int) -> int | None:
    """Return where the file ends if only metadata follows `data_end`, or None if other bytes do."""
    if data_end > content.size:
        return None
    layout = _LAYOUTS.get(content.read_at(0, 4), _LAYOUTS[b"FORM"])
    stated_end = 8 + layout.chunk_header.unpack(content.read_at(0, 24).ljust(24)[: layout.chunk_header.size])[1]
    for offset in dict.fromkeys((data_end, _align_offset(data_end, layout))):  # Some writers omit the padding.
        if _is_boundary(content, offset):
            return offset
        for name, body in _iter_chunks(content, offset, layout):
            if not _CHUNK_NAME.match(name) or body.stop > content.size:
                break
            for end in (body.stop, _align_offset(body.stop, layout)):
                if end == stated_end or _is_boundary(content, end):
                    return end
    return None


def _is_boundary(content: ByteRange, offset: int) -> bool:
    is_last = content.size - offset < 8
    return is_last or has_signature(content, offset) or has_tag(content, offset)


def _align_offset(offset: int, layout: _Layout) -> int:
    return offset + -offset % layout.alignment


def _iter_chunks(content: ByteRange, offset: int, layout: _Layout) -> Iterator[tuple[bytes, range]]:
    """Yield each chunk's name and the offsets of its body."""
    header_size = layout.chunk_header.size
    for _ in range(_MAX_CHUNK_COUNT):
        if len(header := content.read_at(offset, header_size)) < header_size:
            return
        name, size = layout.chunk_header.unpack(header)
        start = offset + header_size
        end = max((offset if layout.size_includes_header else start) + size, start)
        yield name, range(start, end)
        offset = _align_offset(end, layout)
