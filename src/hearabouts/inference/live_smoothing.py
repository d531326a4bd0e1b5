"""A steady label for live audio, from past windows alone. An embedded export's `smoother.c` does the same."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hearabouts.inference.predictor import ClipOutput, Predictor, Span
from hearabouts.types import FloatArray, Seconds

DEFAULT_DELAY_SECONDS: Seconds = 5.0
_TIME_CONSTANT_FRACTION, _MIN_LEAD_FRACTION = 0.5, 0.1  # of the delay that the window itself leaves


class SmootherConfig(NamedTuple):
    window_weight: float
    """The weight of the newest window in the moving average."""
    min_lead: float
    """The sum, over consecutive windows, of the lead of another label's score at which the label changes."""


def compute_smoother_config(predictor: Predictor, delay: Seconds) -> SmootherConfig:
    """Return the smoother that follows a clear change within `delay`, of which half a window is unavoidable."""
    card = predictor.card
    hop_count = (delay * card.frontend.frame_rate - card.windowing.frames / 2) / predictor.sliding_hop
    if hop_count <= 0:
        return SmootherConfig(1.0, 0.0)
    # Independent labels do not compete, so a multi-label model has only the average.
    min_lead = 0.0 if card.is_multi_label else _MIN_LEAD_FRACTION * hop_count
    return SmootherConfig(1 - math.exp(-1 / (_TIME_CONSTANT_FRACTION * hop_count)), min_lead)


def smooth_windows(predictor: Predictor, windows: Iterable[Span], delay: Seconds, closed_set: bool) -> Iterator[Span]:
    """Yield each of `windows` with the moving average of the outputs. A window without sound restarts the average.

    While another label leads, but not yet by `min_lead`, the last average in which the label led is repeated. The label
    is therefore always the most probable class of the output that comes with it.
    """
    config, window_count, label_index, lead = compute_smoother_config(predictor, delay), 0, 0, 0.0
    average: FloatArray | float = 0.0
    output: ClipOutput | None = None
    for window in windows:
        if not window.output:
            window_count = 0
            yield window
            continue
        window_count += 1
        weight = max(config.window_weight, 1 / window_count)
        average = weight * window.output.to_row() + (1 - weight) * average
        candidate = predictor.build_output(average, window.output.frame_count)
        scores = predictor.score_labels(candidate, closed_set)
        best_index = int(scores.argmax())
        lead += scores[best_index] - scores[label_index]
        if best_index == label_index or lead >= config.min_lead or window_count == 1:
            output, label_index, lead = candidate, best_index, 0.0
        yield Span(window.start, window.end, output)
