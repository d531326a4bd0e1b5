"""Decoding a file with libsndfile where it is reliable, and with FFmpeg otherwise."""

from collections.abc import Generator, Iterator
from itertools import count
from pathlib import Path, PurePath

import soundfile

from hearabouts.audio.blocks import DecodedChunk, compute_block_frame_count
from hearabouts.audio.byte_range import ByteRange
from hearabouts.audio.chunks import find_sample_data
from hearabouts.audio.pcm import PcmFormat, iter_wav_integers
from hearabouts.audio.recorder_header import read_recorder_header
from hearabouts.audio.segments import Segment, iter_segments, warn_unread_bytes
from hearabouts.audio.signatures import GIT_LFS_PREFIX, has_signature, is_libsndfile_format
from hearabouts.audio.sources import AudioSource, SourceFile, open_source
from hearabouts.audio.triggered import expand_trigger_gaps, may_be_triggered
from hearabouts.errors import AudioError
from hearabouts.types import Samples, Seconds

_MAX_DURATION_DAYS = 31
_UNKNOWN_FRAME_COUNT = 2**63 - 1  # libsndfile's SF_COUNT_MAX


def decode_source(source: AudioSource) -> Iterator[DecodedChunk]:
    """Yield all the audio in `source`, each chunk at its own sample rate and channel count."""
    with open_source(source) as file:
        chunks, header = _decode_file(file), read_recorder_header(file.content)
        if may_be_triggered(PurePath(file.name).name, header.device) and (data := find_sample_data(file.content)):
            chunks = (chunk for chunk in expand_trigger_gaps(chunks, data.start) if len(chunk.samples))
        for chunk in chunks:
            yield chunk._replace(header=header)
            if file.content.is_file_closed:  # The decoders' callbacks would mistake the error for damage.
                raise AudioError(file.name, "was closed during decoding; keep it open until the results are read")


def _decode_file(file: SourceFile) -> Iterator[DecodedChunk]:
    name, content = file.name, file.content
    if content.read_at(0, len(GIT_LFS_PREFIX)) == GIT_LFS_PREFIX:
        raise AudioError(name, "is a Git LFS pointer, not audio; run `git lfs pull` to fetch the recording")
    for index, segment in enumerate(iter_segments(content, name)):
        try:
            yield from _decode_segment(segment, name, file.path if segment.content.size == content.size else None)
        except AudioError as error:
            if not index:
                raise
            if has_signature(segment.content, 0):  # An MPEG sync word alone may occur by chance.
                cause = f"the file appended at byte {segment.content.start:,} of {content.size:,}: {error.cause}"
                raise AudioError(name, cause) from error
            warn_unread_bytes(segment.content, name)


def validate_duration(name: str, seconds: Seconds) -> None:
    if seconds > _MAX_DURATION_DAYS * 86_400:
        raise AudioError(name, f"is longer than {_MAX_DURATION_DAYS} days; split it into shorter files")


def _decode_segment(segment: Segment, name: str, path: Path | None) -> Iterator[DecodedChunk]:
    """Yield the audio of `segment`. `path` is set if `segment` is a whole file on disk."""
    content, decoded_seconds = segment.content, 0.0
    if segment.pcm_format:
        with segment.pcm_format.open_raw(content) as file:
            if (yield from _read_blocks(file, name)) is not None:
                raise AudioError(name, "could not be read to its end; check the drive, and copy the file again")
        return

    has_wrong_length = segment.exceeds_stated_size or segment.has_wrong_frame_count  # libsndfile would stop there.
    if is_libsndfile_format(content.read_at(0, 12)) and not has_wrong_length:
        try:
            file = soundfile.SoundFile(path or content.slice_bytes())  # A path is read faster.
        except soundfile.SoundFileError, TypeError, UnicodeError:  # The file name causes the last two.
            pass
        else:
            with file:
                if (failure_time := (yield from _read_blocks(file, name, content))) is None:
                    return
            decoded_seconds = failure_time

    # FFmpeg reads more encodings, and continues past the damage at which libsndfile stopped.
    from hearabouts.audio import ffmpeg

    frame_count = 0
    for chunk in ffmpeg.decode_segment(segment, name, path):
        if len(samples := chunk.samples[max(round(decoded_seconds * chunk.sample_rate) - frame_count, 0) :]):
            yield chunk._replace(samples=samples)
        frame_count += len(chunk.samples)


def _iter_blocks(file: soundfile.SoundFile, content: ByteRange | None) -> Iterator[Samples]:
    """Read the commonest WAV files from their `content`, if libsndfile agrees on where their samples are."""
    block_frame_count = compute_block_frame_count(file.samplerate, file.channels)
    if content and file.subtype in ("PCM_16", "PCM_24") and content.read_at(0, 4) in (b"RIFF", b"RF64"):
        pcm_format, offsets = PcmFormat(file.samplerate, file.channels, file.subtype), find_sample_data(content)
        if offsets and (min(offsets.stop, content.size) - offsets.start) // pcm_format.frame_bytes == file.frames:
            return iter_wav_integers(content, offsets, pcm_format, block_frame_count)
    return (file.read(block_frame_count, "float32", always_2d=True) for _ in count())


def _read_blocks(
    file: soundfile.SoundFile, name: str, content: ByteRange | None = None
) -> Generator[DecodedChunk, None, Seconds | None]:
    """Yield the blocks of `file`. Return the time at which reading failed, or None if all stated frames were read."""
    frame_count, blocks = 0, _iter_blocks(file, content)
    stated_seconds = file.frames / file.samplerate if file.frames < _UNKNOWN_FRAME_COUNT else 0.0
    validate_duration(name, stated_seconds)
    try:
        while frame_count < file.frames and (block := next(blocks, None)) is not None and len(block):
            yield DecodedChunk(block, file.samplerate, stated_seconds)
            frame_count += len(block)
    except soundfile.SoundFileError:
        pass
    return None if frame_count == file.frames else frame_count / file.samplerate
