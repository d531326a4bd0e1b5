"""The evidence for a label over a whole clip or timeline, for the report and the plot."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hearabouts.execution.job import Job
from hearabouts.frontend.filters import compute_band_centers
from hearabouts.frontend.settings import FrontEnd
from hearabouts.frontend.windows import iter_windows
from hearabouts.inference.occlusion import BAND_PATCH_COUNT, TIME_PATCH_COUNT, compute_evidence
from hearabouts.inference.predictor import Predictor
from hearabouts.types import Energies, FloatArray, Seconds

_MAX_WINDOW_COUNT = 240
_MAX_COLUMN_COUNT = 1600


@dataclass(frozen=True)
class EvidenceMap:
    values: FloatArray
    """Shaped (columns, `BAND_PATCH_COUNT`), in log-odds. The columns divide the duration evenly."""
    seconds: Seconds
    frontend: FrontEnd

    @property
    def limit(self) -> float:
        """The value that gets the strongest color. A lower bound keeps negligible evidence pale."""
        return max(float(np.abs(self.values).max()), 0.1)

    def describe_peak(self) -> str:
        """Return the bands and the times of the patch with the most evidence."""
        column, band_index = np.unravel_index(self.values.argmax(), self.values.shape)
        column_count = np.append(self.values[column:, band_index] == self.values.max(), False).argmin()
        start, end = np.array([column, column + column_count]) * self.seconds / len(self.values)
        centers_hz = np.array_split(compute_band_centers(self.frontend), BAND_PATCH_COUNT)[band_index]
        return f"{centers_hz[0] / 1000:.2g} to {centers_hz[-1] / 1000:.2g} kHz, from {start:.1f} to {end:.1f} s"


def compute_evidence_map(
    predictor: Predictor,
    blocks: Iterable[Energies],
    seconds: Seconds,
    labels_by_start: Sequence[tuple[Seconds, str | None]],
    job: Job,
) -> EvidenceMap:
    """Return the evidence in `blocks` for the label at each window's center. A label that is no class gets none.

    A long recording is sampled in at most `_MAX_WINDOW_COUNT` windows, each standing for the time until the next.
    """
    card, starts = predictor.card, [start for start, _ in labels_by_start]
    frame_count, window_frames = max(card.frontend.count_frames(seconds), 1), card.windowing.frames
    stride = -(-frame_count // (window_frames * _MAX_WINDOW_COUNT))
    time_patch_count = TIME_PATCH_COUNT if stride == 1 else 1
    windows = []
    for index, (start, energies) in enumerate(iter_windows(blocks, window_frames, window_frames, 0)):
        center = (start + len(energies) / 2) / card.frontend.frame_rate
        _, label = labels_by_start[max(bisect_right(starts, center) - 1, 0)]
        if index % stride == 0 and label in card.classes:
            windows.append((start, energies.copy(), card.classes.index(label)))

    column_count = min(frame_count, _MAX_COLUMN_COUNT)
    column_frames = (np.arange(column_count) + 0.5) * frame_count / column_count
    values = np.zeros((column_count, BAND_PATCH_COUNT))
    results = job.map_in_order(partial(_explain_window, predictor, time_patch_count), windows, "Explaining")
    for (start, energies, _), evidence in zip(windows, results, strict=True):
        positions = (column_frames - start) / (len(energies) * stride)
        is_covered = (positions >= 0) & (positions < 1)
        values[is_covered] = evidence[(positions[is_covered] * time_patch_count).astype(int)]
    return EvidenceMap(values, seconds, card.frontend)


def _explain_window(
    predictor: Predictor, time_patch_count: int, window: tuple[int, Energies, int], job: Job
) -> FloatArray:
    _, energies, class_index = window
    return compute_evidence(predictor, energies, class_index, job, time_patch_count)
