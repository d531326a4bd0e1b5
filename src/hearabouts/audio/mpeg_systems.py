"""Finding where an MPEG transport or program stream (ISO/IEC 13818-1) replaces its audio streams."""

import re
import zlib
from collections.abc import Iterator

from hearabouts.audio.byte_range import ByteRange
from hearabouts.audio.signatures import iter_matches

type _StreamTable = tuple[int, bytes, set[bytes]]  # its offset, its identifier and its entries

_TRANSPORT_SYNC = re.compile(rb"G(?:.{187}G){3}|(?:....)?G(?:.{191}G){3}", re.DOTALL)  # M2TS has a 4-byte prefix.
PACK_START = b"\0\0\1\xba"
# Both patterns begin with a rare byte, for which `re` searches fastest.
_SECTION = re.compile(rb"\xb0(?<=\0[\0\x02]\xb0)...[\xc1-\xff]\0\0", re.DOTALL)  # a PAT or a PMT
_SYSTEM_HEADER = re.compile(rb"\xba(?<=\0\0\x01\xba).{8,10}\0\0\x01\xbb", re.DOTALL)  # after a pack header
_STREAM_STARTS = (
    re.compile(rb"G\x40\0[\x10-\x1f]\0\0\xb0"),  # a packet with a PAT
    re.compile(rb"\0\0\x01\xba.{8,10}\0\0\x01\xbb", re.DOTALL),
)
_AUDIO_STREAM_TYPES = b"\x03\x04\x06\x0f\x11\x80\x81\x82\x83\x84\x85\x86\x87"
_AUDIO_STREAM_IDS = bytes([0xB8, 0xBD, *range(0xC0, 0xE0)])
_REVERSED_BITS = bytes(int(f"{value:08b}"[::-1], 2) for value in range(256))


def find_stream_start(content: ByteRange, start: int) -> int:
    """Return the offset of the first transport or program stream from `start`, or `content.size`."""
    return min(next(iter_matches(content, start, pattern), content.size) for pattern in _STREAM_STARTS)


def find_stream_change(content: ByteRange) -> int:
    """Return the offset of the first table that drops a program or an audio stream, or `content.size`."""
    tables: Iterator[_StreamTable] = iter(())
    if content.read_at(0, 4) == PACK_START:
        tables = _iter_system_headers(content)
    elif _TRANSPORT_SYNC.match(content.read_at(0, 4 * 192)):
        tables = _iter_sections(content)
    previous_entries: dict[bytes, set[bytes]] = {}
    for offset, table_id, entries in tables:
        if entries:
            if previous_entries.get(table_id, set()) - entries:
                return offset
            previous_entries[table_id] = entries
    return content.size


def _iter_sections(content: ByteRange) -> Iterator[_StreamTable]:
    """Yield the programs of each PAT and the audio streams of each PMT, at the offset of the section's packet."""
    for offset in iter_matches(content, 0, _SECTION):
        section = content.read_at(offset - 1, 3 + content.read_at(offset + 1, 1)[0])
        # With the bits of each byte reversed, the CRC of MPEG-2 is that of zlib without its final inversion.
        if zlib.crc32(section.translate(_REVERSED_BITS)) != 0xFFFFFFFF:
            continue
        if section[0] == 0:
            yield offset - 6, b"", {section[index : index + 4] for index in range(8, len(section) - 4, 4)}
            continue
        entries, index = set(), 12 + int.from_bytes(section[10:12]) % 2**12
        while index < len(section) - 4:
            if section[index] in _AUDIO_STREAM_TYPES:
                entries.add(section[index : index + 3])
            index += 5 + int.from_bytes(section[index + 3 : index + 5]) % 2**12
        yield offset - 6, section[3:5], entries


def _iter_system_headers(content: ByteRange) -> Iterator[_StreamTable]:
    for offset in iter_matches(content, 0, _SYSTEM_HEADER):
        header = content.read_at(offset, 256).partition(b"\0\0\1\xbb")[2]
        stream_ids = header[8 : 2 + int.from_bytes(header[:2]) : 3]
        yield offset - 3, b"", {bytes([value]) for value in stream_ids if value in _AUDIO_STREAM_IDS}
