"""Compute and cluster acoustic signatures: the stationary properties that the clips of one recording share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.fft import dct
from scipy.spatial.distance import pdist, squareform

from hearabouts.frontend.cache import Features
from hearabouts.types import FloatArray, IntArray, Seconds

_MAX_BAND_COUNT = 64
_BLOCK_SECONDS: Seconds = 0.1
_MAX_BLOCK_COUNT = 300
_DYNAMIC_RANGE_DB = 80
_CEPSTRAL_LIFTER_EXPONENT = 0.25
_MODULATION_COEFFICIENT_COUNT = 8
_MODULATION_WEIGHT = 4.0
_MAX_CELL_SIZE = 1500
_CELL_FRACTION = 0.55  # of its parent, so that sibling cells overlap


def compute_signature(features: Features) -> FloatArray:
    """Return the liftered cepstrum of the noise floor, followed by that of the level's variation in each band.

    It ignores gain and digital silence. Euclidean distances are roughly RMS decibels, for any front end.
    """
    frontend = features.frontend
    band_count = min(frontend.bands, _MAX_BAND_COUNT)
    block_size = max(1, min(frontend.count_frames(_BLOCK_SECONDS), features.frame_count))
    blocks = features.read(0, features.frame_count // block_size * block_size).reshape(-1, block_size, frontend.bands)
    energies = blocks[:: 1 + len(blocks) // _MAX_BLOCK_COUNT].sum(axis=1)
    if band_count < frontend.bands:
        energies = np.add.reduceat(energies, np.arange(band_count) * frontend.bands // band_count, axis=1)
    energies = energies[energies.any(axis=1)]
    if not len(energies):
        return np.zeros(band_count + _MODULATION_COEFFICIENT_COUNT, np.float32)
    levels = frontend.to_decibels(np.maximum(energies / energies.mean(), 1e-20)).clip(min=-_DYNAMIC_RANGE_DB)
    levels.sort(axis=0)
    noise_floor = levels[: (len(levels) + 1) // 2].mean(axis=0)
    level_range = levels[-1 - len(levels) // 8] - levels[len(levels) // 8]
    floor_cepstrum, modulation_cepstrum = dct([noise_floor, np.log(level_range + 0.1)], norm="ortho") / band_count**0.5
    lifter = np.arange(band_count) ** _CEPSTRAL_LIFTER_EXPONENT  # 0 for the first coefficient, which is the gain
    return np.r_[
        lifter * floor_cepstrum, _MODULATION_WEIGHT * modulation_cepstrum[:_MODULATION_COEFFICIENT_COUNT]
    ].astype(np.float32)


@dataclass(frozen=True, slots=True)
class Cluster:
    """A node of an average-linkage dendrogram."""

    indices: IntArray
    height: float
    parent_height: float
    separation: float
    """The distance from the nearest signature outside the cluster."""


def split_into_cells(signatures: FloatArray, indices: IntArray) -> Iterator[IntArray]:
    """Cover `indices` with the overlapping leaves of a spill tree, which bound the quadratic cost of clustering."""
    if len(indices) <= _MAX_CELL_SIZE:
        yield indices
        return
    points = signatures[indices]
    principal_axis = np.linalg.eigh(np.cov(points.T))[1][:, -1]
    sorted_indices = indices[np.argsort(points @ principal_axis, kind="stable")]
    cell_size = round(_CELL_FRACTION * len(indices))
    yield from split_into_cells(signatures, sorted_indices[:cell_size])
    yield from split_into_cells(signatures, sorted_indices[-cell_size:])


def iter_clusters(signatures: FloatArray, indices: IntArray) -> Iterator[Cluster]:
    """Yield the clusters of `signatures[indices]`, children before their parents, without the root."""
    distances = pdist(signatures[indices])
    linkage_matrix = linkage(distances, "average")
    children, heights = linkage_matrix[:, :2].astype(int), linkage_matrix[:, 2]
    parent_heights = np.zeros(2 * len(indices))
    parent_heights[children] = heights[:, None]
    members = dict(enumerate(np.arange(len(indices))[:, None]))
    nearest_distances = dict(enumerate(squareform(distances)))
    for node, ((left, right), height) in enumerate(zip(children[:-1].tolist(), heights, strict=False), len(indices)):
        members[node] = np.concatenate([members.pop(left), members.pop(right)])
        node_distances = nearest_distances[node] = np.minimum(nearest_distances.pop(left), nearest_distances.pop(right))
        node_distances[members[node]] = np.inf
        yield Cluster(indices[members[node]], height, parent_heights[node], node_distances.min())
