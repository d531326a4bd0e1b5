"""Recognizing the start of an audio file: in a file's first bytes, or by a search."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from hearabouts.audio.byte_range import ByteRange

# Each pattern is long enough not to occur in audio data by chance. Its key occurs within its first 8 bytes.
_PATTERNS = {
    b"RIF": rb"RIF[FX]....(?:WAVE|AVI )",
    b"F64": rb"RF64....WAVE",
    b"W64": rb"BW64....WAVE",
    b"rif": rb"riff\x2e\x91\xcf\x11",
    b"FOR": rb"FORM....AIF[FC]",
    b"caf": rb"caff\0\x01\0\0",
    b"snd": rb"\.snd\0\0",
    b"fLa": rb"fLaC[\0\x80]\0\0\x22",
    b"Ogg": rb"OggS\0\x02\0{8}",
    b"fty": rb"\0\0\0.ftyp",
    b"AMR": rb"#!AMR(?:-WB)?\n",
    b"ID3": rb"ID3[\x02-\x04]\0[\0\x10\x40\x80][\0-\x0f][\0-\x7f]{3}",
    b"\x1aE\xdf": rb"\x1aE\xdf\xa3.{1,8}\x42\x86\x81",  # Matroska
    b"0&\xb2": rb"0&\xb2\x75\x8e\x66\xcf\x11",  # ASF
    b"FLV": rb"FLV\x01.\0\0\0\x09",
    b"wvp": rb"wvpk.{12}\0{4}(?!\0{4}).{5}[\x18-\x1f\x08-\x0f\x98-\x9f\x88-\x8f]",  # WavPack's first audio block
}
_TRAILING_TAG_PATTERNS = {b"APE": rb"APETAGEX", b"LYR": rb"LYRICSBEGIN"}
ALL_MARKERS, TRAILING_TAG_MARKERS = frozenset(_PATTERNS), frozenset(_TRAILING_TAG_PATTERNS)
MPEG_SYNC = re.compile(rb"\xff[\xe2\xe3\xf0-\xf5\xf8-\xfd]")  # MP2, MP3 and ADTS
_ANY_SIGNATURE = re.compile(b"|".join(_PATTERNS.values()), re.DOTALL)
_ANY_SIGNATURE_OR_TAG = re.compile(b"|".join((_PATTERNS | _TRAILING_TAG_PATTERNS).values()), re.DOTALL)
_MAX_SIGNATURE_BYTES = 32
_SCAN_BYTES = 1 << 18

GIT_LFS_PREFIX = b"version https://git-lfs."
"""The start of a Git LFS pointer, which replaces a file in a clone until `git lfs pull`."""
_UNAMBIGUOUS_MAGICS = (b"fLaC", b"caff", b"riff", b".snd")
_WAVE_MAGICS = (b"RIFF", b"RIFX", b"RF64", b"BW64")
_MP4_AUDIO_BRANDS = (b"M4A", b"mp4", b"iso", b"3gp", b"qt ")


def has_signature(content: ByteRange, offset: int) -> bool:
    return _ANY_SIGNATURE.match(content.read_at(offset, _MAX_SIGNATURE_BYTES)) is not None


def has_mpeg_sync(content: ByteRange, offset: int) -> bool:
    """Return whether an MPEG audio frame may start at `offset`. It tests two bytes, so other data can match."""
    return MPEG_SYNC.match(content.read_at(offset, 2)) is not None


def has_tag(content: ByteRange, offset: int) -> bool:
    return content.read_at(offset, 8).startswith((b"ID3", b"TAG", b"APETAGEX", b"LYRICSBE"))


def skip_id3_tags(content: ByteRange, offset: int) -> int:
    """Return the offset after the ID3v1 and ID3v2 tags at `offset`, if any."""
    while len(header := content.read_at(offset, 10)) == 10 and header.startswith((b"ID3", b"TAG")):
        if header.startswith(b"TAG"):
            offset += 128
        else:
            footer_size = 10 if header[5] & 0x10 else 0
            offset += 10 + footer_size + sum((byte & 0x7F) << 7 * index for index, byte in enumerate(header[:5:-1]))
    return offset


def iter_matches(content: ByteRange, start: int, pattern: re.Pattern[bytes]) -> Iterator[int]:
    """Yield the offset of each match from `start`. `pattern` may look `_MAX_SIGNATURE_BYTES` ahead and behind."""
    for offset in range(start, content.size, _SCAN_BYTES):
        chunk_start = max(offset - _MAX_SIGNATURE_BYTES, 0)
        chunk = content.read_at(chunk_start, _SCAN_BYTES + 2 * _MAX_SIGNATURE_BYTES)
        for match in pattern.finditer(chunk, offset - chunk_start):
            if chunk_start + match.start() < offset + _SCAN_BYTES:
                yield chunk_start + match.start()


def find_signature(content: ByteRange, start: int, markers: Collection[bytes] = ALL_MARKERS) -> int:
    """Return the offset of the first signature from `start` whose key is in `markers`, or `content.size`."""
    # A marker has two overlapping byte pairs, one of them at an even offset. Comparing 16-bit words with these is
    # about ten times faster than one `bytes.find` per marker.
    byte_pairs = [int.from_bytes(marker[index : index + 2], "little") for marker in markers for index in (0, 1)]
    for offset in range(start, content.size, _SCAN_BYTES):
        chunk = content.read_at(offset, _SCAN_BYTES + _MAX_SIGNATURE_BYTES)
        words = np.frombuffer(chunk, "<u2", len(chunk) // 2)
        is_candidate = np.zeros(len(words), bool)
        for pair in byte_pairs:
            is_candidate |= words == pair
        for index in (2 * np.flatnonzero(is_candidate)).tolist():
            match = _ANY_SIGNATURE_OR_TAG.search(chunk, max(index - 5, 0), index + _MAX_SIGNATURE_BYTES)
            if match and any(marker in match[0] for marker in markers):
                return offset + match.start()
    return content.size


def read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(12)


def is_libsndfile_format(signature: bytes) -> bool:
    """Return whether libsndfile decodes `signature`'s format. In MP3 and Ogg it stops at or skips a corrupt packet."""
    is_wave = signature.startswith(_WAVE_MAGICS) and signature[8:] == b"WAVE"
    return (
        is_wave
        or signature.startswith(_UNAMBIGUOUS_MAGICS)
        or (signature.startswith(b"FORM") and signature[8:11] == b"AIF")
    )


def has_container_signature(signature: bytes) -> bool:
    """Return whether `signature` has a magic number that is too long to occur in raw samples by chance."""
    is_mp4 = signature[4:8] == b"ftyp" and signature[8:].startswith(_MP4_AUDIO_BRANDS)
    return is_mp4 or is_libsndfile_format(signature) or signature.startswith((b"OggS", b"ID3\3", b"ID3\4", b"#!AMR"))


def has_audio_signature(signature: bytes) -> bool:
    return has_container_signature(signature) or signature.startswith((b"ID3", b"\xff\xfb", b"\xff\xf1"))
