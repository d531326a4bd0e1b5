"""Give each segment of a timeline the probabilities that `predict` gives for its frames."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from hearabouts.frontend.windows import drop_silent_frames
from hearabouts.inference.change_points import count_transition_frames
from hearabouts.inference.predictor import BATCH_SIZE, Predictor, Span, WindowSums
from hearabouts.types import Energies

_MAX_BUFFER_BYTES = 8 << 20  # 11 minutes with the default front end


class SegmentScorer:
    """Buffers the latest frames of a stream, to predict a segment as one clip once its boundaries are known.

    Frames that overflow the buffer are folded into running sums for as long as they may belong to the first segment.
    A stream of any length that is one segment therefore gets exactly the result of `Predictor.predict_clip`.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._blocks: deque[Energies] = deque()
        self._first_frame = self._end_frame = self._byte_count = 0
        self._evicted_sums: WindowSums | None = WindowSums()
        self._unsummed_frames: Energies = np.empty((0, predictor.card.frontend.bands), np.float32)

    def buffer_blocks(self, blocks: Iterable[Energies]) -> Iterator[Energies]:
        for block in blocks:
            while self._byte_count > _MAX_BUFFER_BYTES:
                self._accumulate_evicted(self._pop_block())
            self._blocks.append(block)
            self._byte_count += block.nbytes
            self._end_frame += len(block)
            yield block

    def discard_before(self, frame_index: int) -> None:
        self._evicted_sums = None
        while self._blocks and self._first_frame + len(self._blocks[0]) <= frame_index:
            self._pop_block()

    def score_span(self, span: Span) -> Span:
        """Return `span` with the output for its frames as one clip, or unchanged if those have been evicted."""
        margin = min(count_transition_frames(self.predictor.card.frontend), (span.end - span.start) // 4)
        core = Span(span.start and span.start + margin, span.end - margin * (span.end < self._end_frame), None)
        if span.start >= self._first_frame:
            output = self.predictor.predict_clip(self._iter_frames(core))
        elif span.start == 0 and core.end >= self._first_frame and self._evicted_sums:
            output = self.predictor.predict_clip([self._unsummed_frames, *self._iter_frames(core)], self._evicted_sums)
        else:
            output = None
        return Span(span.start, span.end, output) if output else span

    def _iter_frames(self, span: Span) -> Iterator[Energies]:
        offset = self._first_frame
        for block in self._blocks:
            if len(frames := block[max(span.start - offset, 0) : max(span.end - offset, 0)]):
                yield frames
            offset += len(block)

    def _pop_block(self) -> Energies:
        block = self._blocks.popleft()
        self._first_frame += len(block)
        self._byte_count -= block.nbytes
        return block

    def _accumulate_evicted(self, block: Energies) -> None:
        """Sum whole batches of windows, and keep at least one window's frames, which the clip's last one may need."""
        if not self._evicted_sums:
            return
        windowing = self.predictor.card.windowing
        frames = np.concatenate([self._unsummed_frames, block if windowing.keep_silence else drop_silent_frames(block)])
        while len(frames) >= BATCH_SIZE * windowing.hop + windowing.frames:
            batch_frames = frames[: (BATCH_SIZE - 1) * windowing.hop + windowing.frames]
            self._evicted_sums = self.predictor.accumulate_windows([batch_frames], self._evicted_sums)
            frames = frames[BATCH_SIZE * windowing.hop :]
        self._unsummed_frames = frames


def rescore_segments(spans: Iterable[Span], scorer: SegmentScorer, closed_set: bool) -> Iterator[Span]:
    """Score adjacent `spans` of sound with `scorer`, and merge the neighbors that then have the same label."""
    predictor = scorer.predictor

    def get_label(span: Span) -> str | None:
        assert span.output
        return None if not closed_set and predictor.is_unknown(span.output) else predictor.select_class(span.output)

    pending: Span | None = None
    previous_label: str | None = ""
    for span in map(scorer.score_span, spans):
        if pending and get_label(pending) == get_label(span):
            rows = [part.output.to_row() * (part.end - part.start) for part in (pending, span) if part.output]
            frame_count = span.end - pending.start
            merged = Span(pending.start, span.end, predictor.build_output(np.sum(rows, 0) / frame_count, frame_count))
            rescored = scorer.score_span(merged)
            # The previous segment has been yielded, so it is too late to merge with it.
            pending = merged if get_label(rescored) == previous_label else rescored
            continue
        if pending:
            yield pending
            scorer.discard_before(pending.end)
            previous_label = get_label(pending)
        pending = span
    if pending:
        yield pending
