"""Perceptual fingerprints, which identify a model's training audio in another file, format or segment.

A fingerprint has 96 bits for a patch of 0.64 s, far too few to recover audio from: for each of 16 pairs of adjacent
mel bands, the signs of 6 temporal DCT coefficients of their log ratio. Gain and equalisation cancel.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hearabouts.data.dataset import Clip
from hearabouts.data.features import load_features
from hearabouts.data.time_ranges import find_latest_ends
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import FloatArray, IntArray, Seconds

# Model files depend on these values. A recipe's front end is unsuitable: with its usually small window overlap, a
# shift by half a frame, from a cut or a codec's delay, flips a fifth of the bits.
_FRONTEND = FrontEnd(8000, fft_size=512, window_size=512, hop_size=160, bands=32, lowest_hz=150.0, highest_hz=3500.0)
_PATCH_FRAME_COUNT = 32
_WORD_COUNT, _WORD_BIT_COUNT = 6, 16  # one word for each temporal coefficient, one bit for each pair of bands
_DCT_BASIS = np.cos(
    np.pi / _PATCH_FRAME_COUNT * np.outer(np.arange(1, _WORD_COUNT + 1), np.arange(_PATCH_FRAME_COUNT) + 0.5)
).astype(np.float32)
_RELATIVE_FLOOR = 1e-4
_MIN_COEFFICIENT_NORM = 2.0
_RECORD_DTYPE = np.dtype([("words", "<u2", _WORD_COUNT), ("extent", "<i2", 2)])
"""`extent` is the start and end of the training audio, in frames from the start of the patch."""

_MAX_EXTENT_FRAMES = np.iinfo(np.int16).max
_MIN_SPACING_FRAMES = 25
_TARGET_RECORD_COUNT = 1536
_MAX_CLIP_COUNT = 100_000

_COMPARED_BIT_COUNT = 64  # the query's largest coefficients, whose signs are the most reliable
_MAX_ERROR_COUNT = 3
_MIN_COEFFICIENT = 0.1
_MAX_OVERLAP_SECONDS: Seconds = 0.1
_BLOCK_FRAME_COUNT = 4096
_KEY_PREFIXES = np.arange(_WORD_COUNT) << _WORD_BIT_COUNT

type _Words = NDArray[np.uint16]


def compute_training_fingerprints(features: Mapping[Clip, Features], job: Job) -> tuple[bytes, set[int]]:
    """Return the clips' fingerprint records, and the checksums of clips that are too short or steady to have one.

    There are about `_TARGET_RECORD_COUNT` records, or one for each clip if that is more.
    """
    clips = dict(
        sorted({clip_features.content_digest: clip for clip, clip_features in features.items()}.items())[
            :_MAX_CLIP_COUNT
        ]
    )
    features_by_file = _load_file_features((clip.file for clip in clips.values()), job)
    frame_count = _FRONTEND.count_frames(sum(features[clip].seconds for clip in clips.values()))
    spacing_frames = min(max(_MIN_SPACING_FRAMES, frame_count / _TARGET_RECORD_COUNT), _MAX_EXTENT_FRAMES / 2)
    records, checksums = [], set()
    for checksum, clip in clips.items():
        job.raise_if_cancelled()
        if clip.file in features_by_file and (
            clip_records := list(_compute_records(clip, features_by_file[clip.file], spacing_frames))
        ):
            records += clip_records
        else:
            checksums.add(checksum)
    return np.array(records, _RECORD_DTYPE).tobytes(), checksums


def merge_fingerprints(first: bytes, second: bytes) -> bytes:
    """Return the distinct records of both."""
    records = (
        np.frombuffer(content, _RECORD_DTYPE, len(content) // _RECORD_DTYPE.itemsize) for content in (first, second)
    )
    return b"".join(dict.fromkeys(record.tobytes() for array in records for record in array))


def find_fingerprinted_clips(clips: Iterable[Clip], fingerprints: bytes, job: Job) -> set[Clip]:
    """Return the clips that overlap the training audio of `fingerprints`.

    Whole files are searched, so that a segment is recognised by a fingerprint that lies outside it.
    """
    if not (record_count := len(fingerprints) // _RECORD_DTYPE.itemsize):
        return set()
    clips_by_file = defaultdict(list)
    for clip in clips:
        clips_by_file[clip.file].append(clip)
    index = _FingerprintIndex(np.frombuffer(fingerprints, _RECORD_DTYPE, record_count))
    training_clips: set[Clip] = set()
    for file, file_features in _load_file_features(clips_by_file, job).items():
        job.raise_if_cancelled()
        training_clips.update(_iter_overlapping_clips(clips_by_file[file], index.find_extents(file_features)))
    return training_clips


def _iter_overlapping_clips(clips: Sequence[Clip], extents: FloatArray) -> Iterator[Clip]:
    """Yield the `clips` that share more than `_MAX_OVERLAP_SECONDS` with one (start, end) row of `extents`."""
    extents = extents[extents[:, 1] - extents[:, 0] > _MAX_OVERLAP_SECONDS]
    latest_ends = find_latest_ends(extents, [clip.end - _MAX_OVERLAP_SECONDS for clip in clips])
    for clip, latest_end in zip(clips, latest_ends, strict=True):
        if min(latest_end, clip.end) - clip.start > _MAX_OVERLAP_SECONDS:
            yield clip


def _load_file_features(files: Iterable[Path], job: Job) -> dict[Path, Features]:
    features, _ = load_features([Clip(file, "") for file in dict.fromkeys(files)], _FRONTEND, job)
    return {
        clip.file: file_features
        for clip, file_features in features.items()
        if file_features.frame_count >= _PATCH_FRAME_COUNT
    }


def _compute_records(clip: Clip, file_features: Features, spacing_frames: float) -> Iterator[tuple[_Words, IntArray]]:
    """Yield the most reliable patch in each `spacing_frames`. A patch may extend beyond a very short `clip`."""
    clip_features = file_features.slice_time(clip.start, clip.end)
    first_frame = min(clip_features.start_frame, file_features.frame_count - _PATCH_FRAME_COUNT)
    frames = first_frame + np.arange(max(1, clip_features.frame_count - _PATCH_FRAME_COUNT + 1))
    for section in np.array_split(frames, np.clip(int(clip_features.frame_count / spacing_frames), 1, len(frames))):
        coefficients = _compute_coefficients(file_features, int(section[0]), len(section))
        strengths = _compute_strengths(coefficients)
        if strengths[best_index := strengths.argmax()] >= _MIN_COEFFICIENT:
            extent = (
                np.array([clip_features.start_frame, clip_features.start_frame + clip_features.frame_count])
                - section[best_index]
            )
            yield _pack_words(coefficients[best_index] > 0)[0], extent.clip(-_MAX_EXTENT_FRAMES, _MAX_EXTENT_FRAMES)


def _compute_coefficients(file_features: Features, first_frame: int, patch_count: int) -> FloatArray:
    """Return a row for each patch from `first_frame` on."""
    energies = file_features.read(first_frame, patch_count + _PATCH_FRAME_COUNT - 1)
    levels = np.log(energies + _RELATIVE_FLOOR * energies.mean(axis=1, keepdims=True) + 1e-30)
    coefficients = _DCT_BASIS @ sliding_window_view(levels[:, 1::2] - levels[:, ::2], _PATCH_FRAME_COUNT, axis=0).mT
    # With equal weight for all bands, the noise outweighs a loud sound that other recordings contain too.
    coefficients /= np.maximum(np.linalg.norm(coefficients, axis=1, keepdims=True), _MIN_COEFFICIENT_NORM)
    # Around digital silence, the coefficients describe little but the time of the onset.
    has_no_silence = sliding_window_view(energies.any(axis=1), _PATCH_FRAME_COUNT).all(axis=1)
    return coefficients.reshape(len(coefficients), -1) * has_no_silence[:, None]


def _compute_strengths(coefficients: FloatArray) -> FloatArray:
    """Return the smallest of each row's `_COMPARED_BIT_COUNT` largest magnitudes."""
    return np.sort(np.abs(coefficients), axis=1)[:, -_COMPARED_BIT_COUNT]


def _pack_words(bits: NDArray[np.bool]) -> _Words:
    return np.packbits(bits).view("<u2").reshape(-1, _WORD_COUNT)


class _FingerprintIndex:
    """Multi-index hashing: only records that equal the query in one word are compared in full."""

    def __init__(self, records: NDArray[np.void]) -> None:
        self.words, self.extents = records["words"].copy(), records["extent"]
        keys = (self.words + _KEY_PREFIXES).ravel()
        order = np.argsort(keys)
        self.record_indices = order // _WORD_COUNT
        self.bucket_starts = np.searchsorted(keys[order], np.arange((_WORD_COUNT << _WORD_BIT_COUNT) + 1))

    def find_extents(self, file_features: Features) -> FloatArray:
        """Return (start, end) rows, in seconds of the file, for the training audio that it contains."""
        first_frames = range(0, file_features.frame_count - _PATCH_FRAME_COUNT + 1, _BLOCK_FRAME_COUNT)
        extents = np.concatenate([self._match_block(file_features, first_frame) for first_frame in first_frames])
        return extents.clip(0, file_features.frame_count) / _FRONTEND.frame_rate

    def _match_block(self, file_features: Features, first_frame: int) -> IntArray:
        coefficients = _compute_coefficients(file_features, first_frame, _BLOCK_FRAME_COUNT)
        strengths = _compute_strengths(coefficients)
        words, masks = _pack_words(coefficients > 0), _pack_words(np.abs(coefficients) >= strengths[:, None])
        keys = (words + _KEY_PREFIXES).ravel()
        starts = self.bucket_starts[keys]
        sizes = (self.bucket_starts[keys + 1] - starts) * np.repeat(strengths >= _MIN_COEFFICIENT / 2, _WORD_COUNT)
        rows = np.repeat(np.arange(len(keys)) // _WORD_COUNT, sizes)
        indices = self.record_indices[np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())]
        is_match = np.bitwise_count((words[rows] ^ self.words[indices]) & masks[rows]).sum(axis=1) <= _MAX_ERROR_COUNT
        return first_frame + rows[is_match, None] + self.extents[indices[is_match]]
