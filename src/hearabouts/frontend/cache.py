"""The disk cache of mel energies, with one entry for each file and front end."""

import hashlib
import math
import mmap
import os
import struct
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hearabouts.audio.quality import MIN_SOUND_SECONDS_BESIDE_FAULT, Quality, QualityLog
from hearabouts.audio.recording import open_file
from hearabouts.execution.job import Job
from hearabouts.frontend.mel import MelStream
from hearabouts.frontend.settings import FrontEnd
from hearabouts.frontend.windows import compute_nonsilent_mask
from hearabouts.storage.cache import compute_digest, get_file_state
from hearabouts.storage.files import atomic_write
from hearabouts.types import Energies, Seconds

_FORMAT_VERSION = 6  # Increment it when a change to decoding or the front end changes the values.
_FOOTER = struct.Struct("<QdQ")  # The frame count, seconds and checksum, after the float32 frames and the `QualityLog`.
_BLOCK_FRAME_COUNT = 4096


@dataclass(frozen=True, slots=True)
class Features:
    """A range of frames in one cache entry. It keeps no memory mapping or open file between reads."""

    path: str
    frontend: FrontEnd
    start_frame: int
    frame_count: int
    seconds: Seconds
    checksum: int

    def read(self, start: int = 0, frame_count: int | None = None) -> Energies:
        """Return a read-only, memory-mapped view of up to `frame_count` frames from `start`, by default all."""
        frame_count = max(0, min(self.frame_count - start, self.frame_count if frame_count is None else frame_count))
        band_count = self.frontend.bands
        with open(self.path, "rb", buffering=0) as file:  # noqa: PTH123 - a hot path
            memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        byte_offset = 4 * band_count * (self.start_frame + start)
        return np.frombuffer(memory_map, np.float32, frame_count * band_count, byte_offset).reshape(-1, band_count)

    def read_quality_log(self) -> QualityLog:
        """Return the log of the whole file, whose times count from the file's start."""
        with Path(self.path).open("rb") as entry:
            log_end = entry.seek(-_FOOTER.size, os.SEEK_END)
            log_start = entry.seek(4 * _FOOTER.unpack(entry.read())[0] * self.frontend.bands)
            return QualityLog(entry.read(log_end - log_start))

    def summarize_quality(self) -> Quality:
        start = self.start_frame / self.frontend.frame_rate
        return self.read_quality_log().summarize_range(start, start + self.seconds)

    def is_only_fault(self, sound_seconds: Seconds) -> bool:
        """Return `Quality.is_only_fault`. A clip with enough sound needs no read of the log."""
        return sound_seconds < MIN_SOUND_SECONDS_BESIDE_FAULT and self.summarize_quality().is_only_fault(sound_seconds)

    def mark_used(self) -> bool:
        """Update the entry's mtime, so that current leases protect it. Return False if it has been evicted."""
        try:
            os.utime(self.path)
        except OSError:
            return False
        return True

    def iter_blocks(self) -> Iterator[Energies]:
        return (self.read(start, _BLOCK_FRAME_COUNT) for start in range(0, self.frame_count, _BLOCK_FRAME_COUNT))

    def has_sound(self) -> bool:
        """Return whether any frame is not digital silence. Reading stops at the first block with one."""
        return any(block.any() for block in self.iter_blocks())

    def measure_sound_seconds(self, max_seconds: Seconds) -> Seconds:
        """Return the duration of the frames that are not digital silence. Reading stops once it is `max_seconds`."""
        seconds = 0.0
        for block in self.iter_blocks():
            if (seconds := seconds + compute_nonsilent_mask(block).sum() / self.frontend.frame_rate) >= max_seconds:
                break
        return seconds

    def slice_time(self, start: Seconds, end: Seconds = math.inf) -> Features:
        start, end = min(start, self.seconds), min(end, self.seconds)
        start_frame = min(self.frontend.count_frames(start), self.frame_count)
        end_frame = self.frame_count if end == self.seconds else min(self.frontend.count_frames(end), self.frame_count)
        return replace(
            self, start_frame=self.start_frame + start_frame, frame_count=end_frame - start_frame, seconds=end - start
        )

    @property
    def content_digest(self) -> int:
        """A 48-bit digest, equal for the same range of the same audio in any file."""
        key = struct.pack("<QQQ", self.checksum, self.start_frame, self.frame_count)
        return int.from_bytes(hashlib.sha256(key).digest()[:6])


def load_or_compute_features(file: Path, frontend: FrontEnd, job: Job) -> Features:
    """Return the features of all of `file`, from the cache if `file` is unchanged and its entry is intact."""
    path = job.cache.get_entry_path(
        "features", f"{compute_digest([_FORMAT_VERSION, get_file_state(file), frontend])}.mel"
    )
    with job.cache.translate_errors():
        try:
            return _load_entry(path, frontend) or _compute_entry(file, frontend, path, job)
        except PermissionError:  # Windows cannot replace an entry that another process has just written and is reading.
            if features := _load_entry(path, frontend):
                return features
            raise


def _load_entry(path: Path, frontend: FrontEnd) -> Features | None:
    try:
        os.utime(path)  # A recent mtime keeps other processes from evicting the entry.
        with path.open("rb") as entry:
            data_size = entry.seek(-_FOOTER.size, os.SEEK_END)
            frame_count, seconds, expected_checksum = _FOOTER.unpack(entry.read())
    except OSError:
        return None
    if not math.isfinite(seconds) or data_size != 4 * frame_count * frontend.bands + 2 * math.ceil(seconds):
        return None
    features, digest = Features(str(path), frontend, 0, frame_count, seconds, expected_checksum), hashlib.sha256()
    for block in features.iter_blocks():
        digest.update(block.data)
    return features if _compute_checksum(digest.digest(), seconds) == expected_checksum else None


def _compute_checksum(digest: bytes, seconds: Seconds) -> int:
    return int.from_bytes(hashlib.sha256(digest + struct.pack("<d", seconds)).digest()[:8])


def _compute_entry(file: Path, frontend: FrontEnd, path: Path, job: Job) -> Features:
    job.cache.require_writable(path)
    stream = MelStream(open_file(file), frontend, job)
    frame_count, digest = 0, hashlib.sha256()
    with atomic_write(path, durable=False) as entry:  # The checksum detects an entry corrupted by power loss.
        for block in stream:
            entry.write(block.data)
            digest.update(block.data)
            frame_count += len(block)
        checksum = _compute_checksum(digest.digest(), stream.seconds)
        entry.write(stream.quality_log.to_bytes(stream.seconds))
        entry.write(_FOOTER.pack(frame_count, stream.seconds, checksum))
    return Features(str(path), frontend, 0, frame_count, stream.seconds, checksum)
