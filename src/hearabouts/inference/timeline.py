"""Divide a recording of any length into segments of one scene or of silence."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, groupby, pairwise
from operator import itemgetter

import numpy as np

from hearabouts.frontend.windows import compute_nonsilent_mask
from hearabouts.inference.change_points import MIN_CONTRAST, count_transition_frames, iter_sections
from hearabouts.inference.predictor import Predictor, Span, WindowSums
from hearabouts.inference.rescoring import SegmentScorer, rescore_segments
from hearabouts.inference.smoothing import Cell, smooth_cells
from hearabouts.types import Energies, Seconds

DEFAULT_SMOOTHING_SECONDS: Seconds = 8.0
_MIN_COST_FRACTION = 0.1  # of a change of label, at the sharpest acoustic changes
_MIN_SILENCE_SECONDS: Seconds = 1.0  # A shorter silence is a dropout within a scene.


def iter_timeline_segments(
    predictor: Predictor, blocks: Iterable[Energies], smoothing: Seconds, closed_set: bool = False
) -> Iterator[Span]:
    """Yield contiguous segments that cover `blocks`. Silent ones have no output."""
    spans = _iter_spans(predictor, blocks, smoothing, closed_set)
    for is_silent, adjacent_spans in groupby(spans, lambda span: span.output is None):
        yield from _merge_silent_spans(adjacent_spans, is_silent)


def _merge_silent_spans(spans: Iterable[Span], is_silent: bool) -> Iterable[Span]:
    return [reduce(lambda first, last: Span(first.start, last.end, None), spans)] if is_silent else spans


def _iter_spans(
    predictor: Predictor, blocks: Iterable[Energies], smoothing: Seconds, closed_set: bool
) -> Iterator[Span]:
    """Yield the spans of sound and of silence. Each run of sound is predicted alone, so no window spans a silence."""
    start = end = 0

    def count_frames(marked_chunks: Iterable[tuple[bool, Energies]]) -> Iterator[Energies]:
        nonlocal end
        for _, chunk in marked_chunks:
            end += len(chunk)
            yield chunk

    for is_silent, marked_chunks in groupby(_mark_silence(predictor, blocks), itemgetter(0)):
        offset = start
        if is_silent:
            deque(count_frames(marked_chunks), maxlen=0)
        else:
            divide_sound = _divide_by_label_sets if predictor.card.is_multi_label else _divide_by_scene
            for span in divide_sound(predictor, count_frames(marked_chunks), smoothing, closed_set):
                yield Span(start, offset + span.end, span.output)
                start = offset + span.end
        if start < end:  # silence, or only clicks in it
            yield Span(start, end, None)
        start = end


def _divide_by_scene(
    predictor: Predictor, blocks: Iterable[Energies], smoothing: Seconds, closed_set: bool
) -> Iterator[Span]:
    scorer = SegmentScorer(predictor)
    cells = _iter_cells(predictor, scorer.buffer_blocks(blocks), smoothing, closed_set)
    spans = (Span(first, last, predictor.build_output(row, last - first)) for first, last, row in smooth_cells(cells))
    return rescore_segments(spans, scorer, closed_set)


def _divide_by_label_sets(
    predictor: Predictor, blocks: Iterable[Energies], _smoothing: Seconds, closed_set: bool
) -> Iterator[Span]:
    """Join the adjacent windows to which the same classes apply. Smoothing would remove short events."""

    def get_labels(window: Span) -> set[str]:
        assert window.output
        if closed_set:
            return {predictor.select_class(window.output), *predictor.select_classes(window.output)}
        return set() if predictor.is_unknown(window.output) else set(predictor.select_classes(window.output))

    start = end = 0
    windows = predictor.predict_windows(blocks, hop=predictor.card.windowing.frames)
    for _, equal_windows in groupby((window for window in windows if window.output), get_labels):
        sums = WindowSums()
        for window in equal_windows:
            assert window.output
            sums, end = sums.add_windows(np.array([window.end - end]), window.output.to_row()[None]), window.end
        yield Span(start, end, predictor.build_output(sums.compute_means(), end - start))
        start = end


def _iter_cells(
    predictor: Predictor, blocks: Iterable[Energies], smoothing: Seconds, closed_set: bool
) -> Iterator[Cell]:
    """Yield a cell for each window. No window spans an acoustic change, where a change of label costs less."""
    full_cost = smoothing / 2 * predictor.card.frontend.frame_rate  # a segment has two ends
    for current, following in pairwise(chain(_iter_section_windows(predictor, blocks), [None])):
        assert current
        start, contrast, window = current
        assert window.output
        cost = full_cost * max((MIN_CONTRAST / (contrast or MIN_CONTRAST)) ** 2, _MIN_COST_FRACTION)
        scores = predictor.score_labels(window.output, closed_set)
        yield Cell(start, following[0] if following else window.end, scores, cost, window.output.to_row())


def _iter_section_windows(predictor: Predictor, blocks: Iterable[Energies]) -> Iterator[tuple[int, float, Span]]:
    """Yield each non-silent window, after the first frame that it decides and the acoustic contrast at that frame."""
    transition_size = count_transition_frames(predictor.card.frontend)
    for change, section in groupby(iter_sections(blocks, predictor.card.frontend), itemgetter(0)):
        offset, previous = change.frame_index and change.frame_index + transition_size, None
        for window in predictor.predict_windows(chunk for _, chunk in section):
            if window.output:
                window = Span(offset + window.start, offset + window.end, window.output)
                if previous:
                    yield (previous.start + previous.end + window.start + window.end) // 4, 0.0, window
                else:
                    yield change.frame_index, change.contrast, window
                previous = window


def _mark_silence(predictor: Predictor, blocks: Iterable[Energies]) -> Iterator[tuple[bool, Energies]]:
    """Yield the frames of `blocks` in chunks, marked True within a silence that is long enough to be a segment.

    After a burst that is too short to classify alone, that takes almost a window, so that ticking is one sound.
    """
    windowing, min_burst_size = predictor.card.windowing, predictor.min_nonsilent_frame_count
    # It must be shorter than a window, or a window within a run of sound could contain only silence.
    long_silence_size = silence_size = max(windowing.frames - 2 * min_burst_size, 1)
    if not windowing.keep_silence:
        silence_size = min(predictor.card.frontend.count_frames(_MIN_SILENCE_SECONDS), long_silence_size)
    silent_chunks: list[Energies] = []
    silent_frame_count = burst_size = 0
    for block in blocks:
        for chunk in np.split(block, np.flatnonzero(np.diff(compute_nonsilent_mask(block))) + 1):
            if chunk[0].any():
                yield from ((False, buffered) for buffered in [*silent_chunks, chunk])
                burst_size = len(chunk) + (0 if silent_frame_count else burst_size)
                silent_chunks, silent_frame_count = [], 0
                continue
            silent_chunks.append(chunk)
            silent_frame_count += len(chunk)
            if silent_frame_count >= (long_silence_size if 0 < burst_size <= min_burst_size else silence_size):
                yield from ((True, buffered) for buffered in silent_chunks)
                silent_chunks = []
    yield from ((False, buffered) for buffered in silent_chunks)
