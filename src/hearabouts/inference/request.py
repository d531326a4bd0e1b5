"""The options of a prediction call, and the predictions that they give for one recording."""

from collections.abc import Callable, Iterable, Iterator
from copy import replace
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from numbers import Integral, Real
from typing import Literal

from hearabouts.audio.clock import StartTime
from hearabouts.audio.quality import QualityLog
from hearabouts.audio.recording import Recording
from hearabouts.errors import AudioError, UsageError
from hearabouts.execution.job import Job
from hearabouts.frontend.mel import MelStream
from hearabouts.frontend.settings import MIN_CLIP_SECONDS
from hearabouts.inference.live_smoothing import smooth_windows
from hearabouts.inference.prediction import UNKNOWN, UNSURE, Prediction, Status
from hearabouts.inference.predictor import ClipOutput, Predictor, Span
from hearabouts.inference.timeline import DEFAULT_SMOOTHING_SECONDS, iter_timeline_segments
from hearabouts.types import Energies, Seconds


@dataclass(frozen=True)
class Request:
    """The validated options of a prediction call. `detail` selects one prediction, segments or windows."""

    detail: Literal["whole", "timeline", "windows", "smoothed_windows"] = "whole"
    channel: int | None = None
    min_confidence: float = 0.0
    smoothing: Seconds = DEFAULT_SMOOTHING_SECONDS
    start_time: StartTime | None = None
    closed_set: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.min_confidence, Real) and 0 <= self.min_confidence <= 1):
            raise UsageError(
                f"min_confidence must be in [0, 1], got {self.min_confidence!r}; pass a probability such as 0.8"
            )
        if not (isinstance(self.smoothing, Real) and 0 <= self.smoothing <= 86_400):
            raise UsageError(f"smoothing must be in [0, 86400], got {self.smoothing!r}; pass a number of seconds")
        if isinstance(self.channel, bool) or not isinstance(self.channel, Integral | None):
            raise UsageError(f"channel must be an integer, got {self.channel!r}; pass 1 for the first channel")


def parse_start_time(start_time: datetime | str | None) -> StartTime | None:
    if isinstance(start_time, datetime | None):
        return StartTime(start_time, "start_time") if start_time else None
    try:
        return StartTime(datetime.fromisoformat(start_time), "start_time")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"start_time must be a datetime or ISO 8601 text, got {start_time!r}; pass a time like 2026-03-14T05:30"
        ) from error


def iter_predictions(
    predictor: Predictor, recording: Recording, file: str | None, request: Request, job: Job
) -> Iterator[Prediction]:
    """Yield the predictions that `request` selects, with `file` as their file name."""
    frontend = predictor.card.frontend
    stream = MelStream(recording, frontend, job, request.channel)
    if request.detail == "whole":
        output = predict_stream(predictor, recording, stream)
        yield build_prediction(predictor, output, file, (0.0, stream.seconds), stream.quality_log, request)
        return
    request = replace(request, start_time=request.start_time or recording.header.resolve_start_time(recording.name))
    # The stream checks for cancellation too, but it may have prefetched minutes of audio.
    for span in job.iter_until_cancelled(predict_spans(predictor, stream, request, stream.mute_late_faults)):
        require_min_duration(recording, stream)
        # Times come from frame indices, so rounding errors do not accumulate.
        start, end = map(stream.get_frame_time, (span.start, span.end))
        yield build_prediction(predictor, span.output, file, (start, end), stream.quality_log, request)
    require_min_duration(recording, stream)


def predict_spans(
    predictor: Predictor,
    blocks: Iterable[Energies],
    request: Request,
    correct_window: Callable[[int, Energies], Energies] | None = None,
) -> Iterator[Span]:
    """Yield the segments or windows that `request` selects. `correct_window` is for `Predictor.predict_windows`."""
    if request.detail == "timeline":
        return iter_timeline_segments(predictor, blocks, request.smoothing, request.closed_set)
    windows = predictor.predict_windows(blocks, correct_window)
    if request.detail == "smoothed_windows":
        return smooth_windows(predictor, windows, request.smoothing, request.closed_set)
    return windows


def predict_stream(predictor: Predictor, recording: Recording, stream: MelStream) -> ClipOutput | None:
    """Return the output for the whole `stream` of `recording`, or None if it has no sound."""
    output = predictor.predict_clip(stream)
    require_min_duration(recording, stream)
    return output


def build_prediction(
    predictor: Predictor,
    output: ClipOutput | None,
    file: str | None,
    time_range: tuple[Seconds, Seconds],
    quality_log: QualityLog,
    request: Request,
) -> Prediction:
    """Return the prediction for `output`, which is None if `time_range` has no sound."""
    start_time, clock_source = (request.detail != "whole" and request.start_time) or (None, None)
    quality = quality_log.summarize_range(*time_range)
    try:
        clock_start, clock_end = (
            start_time + timedelta(seconds=offset) if start_time else None for offset in time_range
        )
    except OverflowError as error:
        raise UsageError(f"start_time {start_time} is too close to the year 10000; check the year") from error
    start, end = time_range
    build = partial(
        Prediction,
        file,
        start,
        end,
        clock_start=clock_start,
        clock_end=clock_end,
        clock_source=clock_source,
        channel=quality.channel,
    )
    if output is None or quality.is_only_fault(output.frame_count / predictor.card.frontend.frame_rate):
        return build(None, None, None, status="no_signal" if quality.has_no_signal else "silence")
    probabilities = dict(zip(predictor.card.classes, output.probabilities.tolist(), strict=True))
    label = predictor.select_class(output)
    confidence = probabilities[label]
    status: Status = "classified"
    if not request.closed_set and predictor.is_unknown(output):
        label, status = UNKNOWN, "out_of_distribution"
    elif confidence < request.min_confidence:
        label, status = UNSURE, "low_confidence"
    applying_labels = predictor.select_classes(output)[1:] if status == "classified" else ()
    other_labels = tuple(name for name in applying_labels if probabilities[name] >= request.min_confidence)
    score = output.in_distribution_score
    return build(
        label,
        confidence,
        probabilities,
        status=status,
        in_distribution_score=score,
        quality_flags=quality.flags,
        other_labels=other_labels,
    )


def require_min_duration(recording: Recording, stream: MelStream) -> None:
    if stream.seconds < MIN_CLIP_SECONDS:
        raise AudioError(recording.name, f"lasts only {stream.seconds:.3f} s; use at least {MIN_CLIP_SECONDS} s")
