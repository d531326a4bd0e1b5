"""Splitting a file into the audio files that it contains: one, unless several were concatenated."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

from hearabouts.audio import flac, mpeg_audio
from hearabouts.audio.byte_range import ByteRange
from hearabouts.audio.chunks import find_metadata_end, find_sample_data
from hearabouts.audio.mpeg_systems import PACK_START, find_stream_change, find_stream_start
from hearabouts.audio.pcm import PcmFormat, has_samples_after, read_pcm_format, skip_padding
from hearabouts.audio.signatures import (
    ALL_MARKERS,
    TRAILING_TAG_MARKERS,
    find_signature,
    has_mpeg_sync,
    has_signature,
    has_tag,
    is_libsndfile_format,
    iter_matches,
    skip_id3_tags,
)

_MAX_UNREPORTED_BYTES = 4096
_NONZERO_BYTE = re.compile(rb"[^\0]")
_MATROSKA_CLUSTER = re.compile(rb"\x1f\x43\xb6\x75")
_FLV_HEADER_BYTES = 1024  # enough for the metadata and the codec's configuration

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segment:
    """Bytes that a decoder can read as one file."""

    content: ByteRange
    pcm_format: PcmFormat | None = None
    """Set if `content` is headerless samples."""
    exceeds_stated_size: bool = False
    """Whether the samples continue past the size in the header of `content`."""
    has_wrong_frame_count: bool = False
    """Whether `content` is FLAC whose stated length may be wrong."""
    has_continuation: bool = False
    """Whether `content` is an MPEG transport or program stream that continues with other audio streams."""


def iter_segments(file: ByteRange, name: str) -> Iterator[Segment]:
    """Yield the segments in order. Bytes between or after them are skipped, with a warning unless tags or padding."""
    start, is_file_start = 0, True
    while start < file.size:
        body_start = _skip_leading_bytes(file, start)
        if not (is_file_start or _has_file_start(file, body_start)):
            start, is_file_start = _find_next_file(file, body_start), True
            if not has_tag(file, body_start):
                warn_unread_bytes(file.slice_bytes(body_start, start), name)
            continue
        segment, size = _find_segment(file.slice_bytes(body_start))
        is_file_start = segment.has_continuation
        if not start and has_mpeg_sync(file, body_start) and not mpeg_audio.has_adts_sync(file, body_start):
            segment = Segment(file.slice_bytes(0, body_start + size))  # An MP3's tag can state its encoder's delay.
        yield segment
        start = body_start + max(size, 1)


def warn_unread_bytes(content: ByteRange, name: str) -> None:
    """Log a warning that `content` is not decoded, unless it is short or padding."""
    if content.size > _MAX_UNREPORTED_BYTES and skip_padding(content, 0) < content.size:
        message = "%s: ignored %s bytes from byte %s, which are not recognized as audio; check the reported duration"
        _log.warning(message, name, f"{content.size:,}", f"{content.start:,}")


def _has_file_start(content: ByteRange, offset: int) -> bool:
    return has_signature(content, offset) or has_mpeg_sync(content, offset)


def _skip_leading_bytes(content: ByteRange, start: int) -> int:
    """Return the offset after the ID3 tags at `start`, and after any zeros between them and an audio file."""
    offset = skip_id3_tags(content, start)
    if content.read_at(offset, 4) == bytes(4):
        nonzero_offset = next(iter_matches(content, offset, _NONZERO_BYTE), content.size)
        for file_start in (nonzero_offset, nonzero_offset - 3):  # MP4 begins with three zeros.
            if _has_file_start(content, file_start):
                return skip_id3_tags(content, file_start)
    return offset


def _find_next_file(content: ByteRange, start: int) -> int:
    """Return the offset of the first file from `start`, also of a format without a signature, or `content.size`."""
    for find_start in (find_signature, find_stream_start, mpeg_audio.find_frame_run):
        content = content.slice_bytes(0, find_start(content, start))
    return content.size


def _find_segment(content: ByteRange) -> tuple[Segment, int]:
    """Return the segment at the start of `content`, and the offset at which another may start."""
    header = content.read_at(0, 12)
    if is_libsndfile_format(header) and (sample_range := find_sample_data(content)) is not None:
        return _find_sized_segment(content, sample_range)
    if header.startswith(b"fLaC"):
        return _find_flac_segment(content)
    if header.startswith(b"OggS"):
        end = _find_next_file(content, _skip_ogg_pages(content))
    elif header[4:8] == b"ftyp":
        end = _find_next_file(content, _skip_mp4_boxes(content))
    elif header.startswith(b"\x1aE\xdf\xa3"):
        stated_end = _skip_ebml_element(content, _skip_ebml_element(content, 0))
        is_complete = stated_end == content.size or _has_file_start(content, stated_end)
        end = stated_end if is_complete else _find_container_end(content)
    elif header.startswith(b"RIFF") and 8 + int.from_bytes(header[4:8], "little") == content.size:
        end = content.size
    elif header.startswith((b"RIFF", b"0&\xb2\x75", b"FLV", b"wvpk")):
        end = _find_container_end(content)
    elif header.startswith(b"#!AMR"):
        end = find_signature(content, 4)
    elif has_mpeg_sync(content, 0):  # FFmpeg skips ID3 tags between frames.
        end = find_signature(content, 4, ALL_MARKERS - {b"ID3"} | TRAILING_TAG_MARKERS)
        end = mpeg_audio.find_codec_change(content.slice_bytes(0, end))
    else:  # MPEG-TS, MPEG-PS, AC-3 or an unknown format. Its packets can carry ID3 tags.
        stream_end = find_stream_change(content)
        end = find_signature(content.slice_bytes(0, stream_end), 1, ALL_MARKERS - {b"ID3"})
        return Segment(content.slice_bytes(0, end), has_continuation=end == stream_end), end
    return Segment(content.slice_bytes(0, end)), end


def _find_container_end(content: ByteRange) -> int:
    """Return the offset of the file after a Matroska, AVI, ASF, FLV or WavPack file, or `content.size`."""
    header = content.read_at(0, 24)
    # The header of each can embed that of another format, so it is searched only for the container's own signature.
    if header.startswith(b"\x1aE\xdf"):
        header_end = next(iter_matches(content, 0, _MATROSKA_CLUSTER), content.size)
    elif header.startswith(b"0&\xb2"):
        header_end = int.from_bytes(header[16:], "little")
    else:
        header_end = _FLV_HEADER_BYTES if header.startswith(b"FLV") else 8 + int.from_bytes(header[4:8], "little")
    own_start = find_signature(content, 0, [header[:3]])
    content = content.slice_bytes(0, find_signature(content, own_start + 1, [header[:3]]))
    return find_signature(content, max(header_end, own_start + 1), ALL_MARKERS - {b"ID3"})


def _find_flac_segment(content: ByteRange) -> tuple[Segment, int]:
    # A search for all signatures would add a quarter to the decoding time, so it skips frames known to be FLAC.
    first_frame = flac.find_first_frame(content)
    content = content.slice_bytes(0, find_signature(content, first_frame, [b"fLa"]))
    last_frame = flac.find_stated_last_frame(content)
    end = _find_next_file(content, last_frame or first_frame)
    return Segment(content.slice_bytes(0, end), has_wrong_frame_count=last_frame is None), end


def _find_sized_segment(content: ByteRange, sample_range: range) -> tuple[Segment, int]:
    wrapped_size = max(content.size - sample_range.stop, 0) // 2**32 * 2**32
    if (end := find_metadata_end(content, sample_range.stop)) is not None:
        return Segment(content.slice_bytes(0, end)), end
    if wrapped_size and (end := find_metadata_end(content, sample_range.stop + wrapped_size)) is not None:
        return _build_oversized_segment(content.slice_bytes(0, sample_range.stop + wrapped_size), sample_range), end
    # The stated size is wrong, or other bytes follow. A truncated file may be followed by another within that size.
    content = content.slice_bytes(0, find_signature(content, sample_range.start, ALL_MARKERS - {b"ID3"}))
    if pcm_format := read_pcm_format(content):  # Otherwise the data may be MP3, with tags of its own.
        content = content.slice_bytes(0, find_signature(content, sample_range.start, [b"ID3"]))
    end = content.size
    if end > sample_range.stop and has_samples_after(
        content.slice_bytes(sample_range.start), sample_range.stop - sample_range.start, pcm_format
    ):
        return _build_oversized_segment(content, sample_range), end
    # libsndfile refuses a truncated CAF, and decodes whatever follows a Wave64 file.
    segment = Segment(content.slice_bytes(sample_range.start, sample_range.stop) if pcm_format else content, pcm_format)
    return segment, min(end, sample_range.stop)


def _build_oversized_segment(content: ByteRange, sample_range: range) -> Segment:
    if pcm_format := read_pcm_format(content):
        return Segment(content.slice_bytes(sample_range.start), pcm_format)
    return Segment(content, exceeds_stated_size=True)


def _skip_ogg_pages(content: ByteRange) -> int:
    """Return the offset of the next link of a chain, or of the first bytes that are not a page."""
    offset, has_data_page = 0, False
    while len(header := content.read_at(offset, 27 + 255)) >= 27 and header.startswith(b"OggS"):
        begins_stream = header[5] & 2
        if begins_stream and has_data_page:
            return offset
        has_data_page = not begins_stream
        page_size = 27 + header[26] + sum(header[27 : 27 + header[26]])
        if offset + page_size != content.size and content.read_at(offset + page_size, 4) != b"OggS":
            break  # A truncated page may overlap the next file.
        offset += page_size
    else:
        return offset
    return offset + 1


def _skip_mp4_boxes(content: ByteRange) -> int:
    """Return the offset of a second `ftyp` box, or of the first bytes that are not a box."""
    offset = 0
    while header := content.read_at(offset, 16):
        size, name = int.from_bytes(header[:4]), header[4:8]
        size = int.from_bytes(header[8:]) if size == 1 else size
        is_program_stream = header.startswith(PACK_START) and not name.isalnum()  # Its start code is a valid size.
        if offset and (is_program_stream or has_signature(content, offset)):
            return offset
        if not 8 <= size <= content.size - offset:
            return content.size if name == b"mdat" else max(offset, 1)
        offset += size
    return offset


def _skip_ebml_element(content: ByteRange, offset: int) -> int:
    """Return the offset after the element at `offset`, which has a 4-byte ID."""
    encoded_size = content.read_at(offset + 4, 8).ljust(8, b"\0")
    width = 9 - encoded_size[0].bit_length()
    return offset + 4 + width + int.from_bytes(encoded_size[:width]) % 2 ** (7 * width)
