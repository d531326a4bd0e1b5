"""Finding MP2, MP3 and ADTS (raw AAC) files, which have no signature, by their consecutive frame headers."""

import re

from hearabouts.audio.byte_range import ByteRange
from hearabouts.audio.signatures import MPEG_SYNC, has_mpeg_sync, iter_matches, skip_id3_tags

_ADTS_SYNC = re.compile(rb"\xff[\xf0\xf1\xf8\xf9]")
_HEADER_BYTES = 7
_RUN_FRAME_COUNT = 8  # Fewer consecutive headers can occur by chance, as in the short frames of silent FLAC.
_TAIL_BYTES = 1 << 14
_MPEG1_SAMPLE_RATES = (44_100, 48_000, 32_000)
_MPEG1_LAYER2_KBPS = (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
_MPEG1_LAYER3_KBPS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)


def find_frame_run(content: ByteRange, start: int, sync: re.Pattern[bytes] = MPEG_SYNC) -> int:
    """Return the offset of the first run of frames from `start`, or `content.size`."""
    for run_start in iter_matches(content, start, sync):
        offset: int | None = run_start
        for _ in range(_RUN_FRAME_COUNT):
            if offset is not None:
                has_same_sync = content.read_at(offset, 2) == content.read_at(run_start, 2)
                offset = _skip_frame(content, offset) if has_same_sync else None
        if offset is not None:
            return run_start
    return content.size


def find_codec_change(content: ByteRange) -> int:
    """Return the offset at which MP3 changes to ADTS or the reverse, or `content.size` if both ends agree."""
    ends_with_adts = find_frame_run(content, max(content.size - _TAIL_BYTES, 0), _ADTS_SYNC) < content.size
    if has_adts_sync(content, 0) == ends_with_adts:
        return content.size
    if ends_with_adts:
        return find_frame_run(content, 1, _ADTS_SYNC)
    offset = 0
    while has_adts_sync(content, start := skip_id3_tags(content, offset)) and (end := _skip_frame(content, start)):
        offset = end
    return offset if offset and has_mpeg_sync(content, start) else content.size


def has_adts_sync(content: ByteRange, offset: int) -> bool:
    return _ADTS_SYNC.match(content.read_at(offset, 2)) is not None


def _skip_frame(content: ByteRange, offset: int) -> int | None:
    """Return the offset after the frame whose sync word is at `offset`, or None if its header is invalid."""
    header = content.read_at(offset, _HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
    if _ADTS_SYNC.match(header):
        frame_bytes = int.from_bytes(header[3:6]) >> 5 & 0x1FFF
        return offset + frame_bytes if frame_bytes >= _HEADER_BYTES else None
    bit_rate_index, sample_rate_index = header[2] >> 4, header[2] >> 2 & 3
    if bit_rate_index in (0, 15) or sample_rate_index == 3:
        return None
    rate_divisor, is_layer3 = {3: 1, 2: 2, 0: 4}[header[1] >> 3 & 3], header[1] >> 1 & 3 == 1
    bit_rates = _MPEG2_KBPS if rate_divisor > 1 else _MPEG1_LAYER3_KBPS if is_layer3 else _MPEG1_LAYER2_KBPS
    sample_count = 576 if is_layer3 and rate_divisor > 1 else 1152
    sample_rate, padding_bytes = _MPEG1_SAMPLE_RATES[sample_rate_index] // rate_divisor, header[2] >> 1 & 1
    return offset + sample_count * bit_rates[bit_rate_index - 1] * 125 // sample_rate + padding_bytes
