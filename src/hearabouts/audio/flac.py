"""Checking a FLAC stream's stated length against its last frame."""

from hearabouts.audio.byte_range import ByteRange

_FRAME_SYNC_CODES = (b"\xff\xf8", b"\xff\xf9")  # for a fixed and a variable block size
_MIN_TAIL_BYTES = 1 << 15
_BLOCK_SIZES = (0, 192, *(576 << shift for shift in range(4)), 0, 0, *(256 << shift for shift in range(8)))


def find_first_frame(content: ByteRange) -> int:
    """Return the offset after the metadata blocks."""
    offset = 4
    while any(header := content.read_at(offset, 4)):
        offset += 4 + int.from_bytes(header[1:])
        if header[0] & 0x80:
            break
    return offset


def find_stated_last_frame(content: ByteRange) -> int | None:
    """Return the last frame's offset if it ends at STREAMINFO's total sample count (RFC 9639, 8.2 and 9.1)."""
    streaminfo = content.read_at(8, 18)
    nominal_block_size, max_frame_bytes = int.from_bytes(streaminfo[2:4]), int.from_bytes(streaminfo[7:10])
    stated_sample_count = int.from_bytes(streaminfo[13:]) % 2**36
    tail_bytes = min(max_frame_bytes + _MIN_TAIL_BYTES, content.size)
    tail = content.read_at(content.size - tail_bytes, tail_bytes)
    sync, offset = content.read_at(find_first_frame(content), 2), len(tail)
    while sync in _FRAME_SYNC_CODES and (offset := tail.rfind(sync, 0, offset)) >= 0:
        header = tail[offset : offset + 16].ljust(16, b"\0")
        if (end := _parse_frame_end(header, nominal_block_size)) is not None:
            return content.size - tail_bytes + offset if end == stated_sample_count else None
    return None


def _parse_frame_end(header: bytes, nominal_block_size: int) -> int | None:
    """Return the index after the frame's last sample, or None if the header's CRC is wrong."""
    leading_one_count = 8 - (header[4] ^ 0xFF).bit_length()
    number, offset = header[4] & 0x7F >> leading_one_count, 4 + max(leading_one_count, 1)
    for byte in header[5:offset]:
        number = number << 6 | byte & 0x3F
    size_code, sample_rate_code = divmod(header[2], 16)
    size_bytes = {6: 1, 7: 2}.get(size_code, 0)
    block_size = _BLOCK_SIZES[size_code] or int.from_bytes(header[offset : offset + size_bytes]) + 1
    crc = 0
    for byte in header[: offset + size_bytes + {12: 1, 13: 2, 14: 2}.get(sample_rate_code, 0) + 1]:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    is_sample_number = header[1] & 1
    return None if crc else number * (1 if is_sample_number else nominal_block_size) + block_size
