"""Find duplicates of one recording, also after a change of format, level or microphone."""

import math
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

from hearabouts.data.dataset import Clip
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.frontend.filters import compute_band_centers
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import FloatArray, IntArray

type _Signs = NDArray[np.int8]

_STEP_SECONDS, _STEP_COUNT = 0.125, 33  # the first four seconds
_BAND_EDGES_HZ = np.geomspace(150, 3600, 10)  # within the bandwidth of a telephone
_FINGERPRINT_SIZE = (_STEP_COUNT - 1) * (len(_BAND_EDGES_HZ) - 2)
_MIN_SIGN_COUNT = 48
_MIN_SIMILARITY = 0.6
_MIN_Z_SCORE = 8.0  # The similarity of unrelated clips has a standard deviation of 1 / sqrt(sign count).
_MAX_LINK_COUNT = 8  # per clip. This connects a set of duplicates, whose pairs grow quadratically with its size.
_BATCH_PAIR_COUNT = 1 << 24
_MAX_EXHAUSTIVE_COUNT = 15_000  # clips. Comparing all their pairs takes about as long as hashing them.
_MISS_PROBABILITY = 0.01  # of hashing, for a pair at the threshold. A closer pair is practically never missed.


def find_duplicates(features: Mapping[Clip, Features], job: Job) -> list[tuple[Clip, Clip]]:
    """Return the (earlier, later) pairs of clips in `features` that have the same audio from the same offset."""
    originals: dict[object, Clip] = {}
    pairs, fingerprints = [], {}
    for clip, clip_features in job.iter_until_cancelled(features.items()):
        original = originals.setdefault(clip_features.content_digest, clip)
        if original is not clip:
            if clip_features.has_sound():  # Silent clips are equal, but not duplicates.
                pairs.append((original, clip))
        elif np.count_nonzero(signs := _compute_fingerprint(clip_features)) >= _MIN_SIGN_COUNT:
            fingerprints[clip] = signs
    clips = list(fingerprints)
    return pairs + [
        (clips[earlier], clips[later])
        for earlier, later in _iter_matching_pairs(np.array(list(fingerprints.values())), job)
    ]


def _compute_fingerprint(features: Features) -> _Signs:
    """Return the signs of level changes across time and frequency, after Haitsma and Kalker (2002).

    Gain and a microphone's response cancel in the difference over time.
    """
    frame_edges = np.round(np.arange(_STEP_COUNT + 1) * _STEP_SECONDS * features.frontend.frame_rate).astype(int)
    band_energies = features.read(0, frame_edges[-1]) @ _build_band_matrix(features.frontend)
    frame_edges = frame_edges[frame_edges <= len(band_energies)]
    signs = np.zeros(_FINGERPRINT_SIZE, np.int8)
    if len(frame_edges) > 2:
        levels = np.log(np.add.reduceat(band_energies[: frame_edges[-1]], frame_edges[:-1]) + 1e-30)
        changes = np.diff(np.diff(levels, axis=0), axis=1).ravel()
        signs[: len(changes)] = np.sign(changes) * (np.abs(changes) > 1e-3)
    return signs


@cache
def _build_band_matrix(frontend: FrontEnd) -> FloatArray:
    band_indices = np.digitize(compute_band_centers(frontend), _BAND_EDGES_HZ)
    return (band_indices[:, None] == np.arange(1, len(_BAND_EDGES_HZ))).astype(np.float32)


def _iter_matching_pairs(fingerprints: _Signs, job: Job) -> Iterator[tuple[int, int]]:
    """Yield the (earlier, later) index pairs of rows in `fingerprints` with a high cosine similarity."""
    if len(fingerprints) > 1:
        norms = np.sqrt(np.count_nonzero(fingerprints, axis=1), dtype=np.float32)
        thresholds = np.clip(_MIN_Z_SCORE / norms, _MIN_SIMILARITY, 0.95)
        search = _search_exhaustively if len(fingerprints) <= _MAX_EXHAUSTIVE_COUNT else _search_by_hashing
        yield from search(fingerprints, norms, thresholds, job)


def _search_by_hashing(signs: _Signs, norms: FloatArray, thresholds: FloatArray, job: Job) -> Iterator[tuple[int, int]]:
    """Compare only rows that agree in one of many random samples of their signs (Indyk and Motwani 1998).

    A short clip fills only the first columns, so rows are hashed in tiers, on columns that all of a tier have.
    """
    lengths, rng = signs.shape[1] - (signs[:, ::-1] != 0).argmax(axis=1), np.random.default_rng(0)
    key_bit_count, pair_codes = len(signs).bit_length() + 2, np.zeros(0, int)
    for column_count in (_MIN_SIGN_COUNT, 2 * _MIN_SIGN_COUNT, 4 * _MIN_SIGN_COUNT):
        if not (is_in_tier := (lengths >= column_count) & (lengths < 2 * column_count)).any():
            continue
        column_count = int(lengths[is_in_tier].min())
        rows = np.flatnonzero(lengths >= column_count)
        bits = np.ascontiguousarray(signs[rows, :column_count].T > 0)
        collision_probability = ((1 + float(thresholds[lengths >= column_count].min())) / 2) ** key_bit_count
        for _ in job.iter_until_cancelled(range(math.ceil(-math.log(_MISS_PROBABILITY) / collision_probability))):
            earlier, later = (
                rows[indices] for indices in _find_collisions(bits[rng.permutation(column_count)[:key_bit_count]])
            )
            products = np.einsum("ij,ij->i", signs[earlier], signs[later], dtype=np.int16)
            is_match = products > thresholds[later] * norms[earlier] * norms[later]
            pair_codes = np.union1d(pair_codes, later[is_match] * len(signs) + earlier[is_match])
    return ((code % len(signs), code // len(signs)) for code in pair_codes.tolist())


def _find_collisions(bits: NDArray[np.bool_]) -> tuple[IntArray, IntArray]:
    """Return the earlier and the later index of pairs of equal columns. Each is paired with its first few equals."""
    keys = np.zeros(bits.shape[1], np.uint32)
    for row in bits:
        keys = keys << 1 | row
    order = np.argsort(keys, kind="stable")
    first_positions = np.searchsorted(keys[order], keys[order])
    link_counts = np.minimum(np.arange(len(keys)) - first_positions, _MAX_LINK_COUNT)
    ranks = np.arange(link_counts.sum()) - np.repeat(link_counts.cumsum() - link_counts, link_counts)
    return order[np.repeat(first_positions, link_counts) + ranks], np.repeat(order, link_counts)


def _search_exhaustively(
    signs: _Signs, norms: FloatArray, thresholds: FloatArray, job: Job
) -> Iterator[tuple[int, int]]:
    fingerprints = signs.compress(signs.any(axis=0), axis=1) / norms[:, None]  # Short clips leave most columns empty.
    for batch_start in range(0, len(fingerprints), batch_size := -(-_BATCH_PAIR_COUNT // len(fingerprints))):
        job.raise_if_cancelled()
        rows = slice(batch_start, batch_start + batch_size)
        is_match = fingerprints[rows] @ fingerprints[: rows.stop].T > thresholds[rows, None]
        for row in np.flatnonzero(np.count_nonzero(is_match, axis=1) > 1):  # Each row matches itself.
            for earlier in np.flatnonzero(is_match[row, : batch_start + row])[:_MAX_LINK_COUNT]:
                yield int(earlier), int(batch_start + row)
