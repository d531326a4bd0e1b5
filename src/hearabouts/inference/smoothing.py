"""Join the cells of a timeline into segments, with an online Viterbi search."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hearabouts.types import FloatArray


class Cell(NamedTuple):
    """The frames that one window decides."""

    start: int
    end: int
    scores: FloatArray
    """The evidence for each label, per frame."""
    change_cost: float
    """The cost of a change of label at `start`."""
    values: FloatArray
    """Anything that a segment needs the mean of."""


@dataclass(slots=True)
class _PathNode:
    """The frame at which a candidate path changes label, with the sum of `Cell.values` over the earlier frames."""

    frame_index: int
    sums: FloatArray
    previous: _PathNode | None = None


def smooth_cells(cells: Iterable[Cell]) -> Iterator[tuple[int, int, FloatArray]]:
    """Yield the start, end and mean values of the segments that maximize the summed scores minus the costs.

    `cells` must be contiguous. The scores are probabilities and not their logarithms, which bounds the effect of one
    confidently wrong window.
    """
    cells = iter(cells)
    if (cell := next(cells, None)) is None:
        return
    totals, sums = cell.scores * (cell.end - cell.start), cell.values * (cell.end - cell.start)
    last_nodes = np.full(len(totals), _PathNode(cell.start, 0 * sums))
    for cell in cells:
        best_index = totals.argmax()
        if (is_trailing := totals < totals[best_index] - cell.change_cost).any():
            # If every path now branches from the best one, the earlier segments of that path are final.
            if is_trailing.sum() == len(totals) - 1:
                yield from _pop_segments_before(last_nodes[best_index])
            last_nodes[is_trailing] = _PathNode(cell.start, sums, last_nodes[best_index])
            totals[is_trailing] = totals[best_index] - cell.change_cost
        totals += cell.scores * (cell.end - cell.start)
        sums = sums + cell.values * (cell.end - cell.start)
    yield from _pop_segments_before(_PathNode(cell.end, sums, last_nodes[totals.argmax()]))


def _pop_segments_before(node: _PathNode) -> Iterator[tuple[int, int, FloatArray]]:
    """Return the segments that precede `node`, and unlink them, which keeps memory constant."""
    segments, end = [], node
    while start := end.previous:
        segments.append(
            (start.frame_index, end.frame_index, (end.sums - start.sums) / (end.frame_index - start.frame_index))
        )
        end.previous, end = None, start
    return reversed(segments)
