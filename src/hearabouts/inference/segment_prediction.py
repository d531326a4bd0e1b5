"""Predict a manifest's segments from the cached features that `evaluate` uses, so that both give equal results."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import replace
from math import inf

from hearabouts.audio.recorder_header import read_file_header
from hearabouts.data.dataset import Clip
from hearabouts.data.features import load_features
from hearabouts.errors import AudioError
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.inference.prediction import Prediction
from hearabouts.inference.predictor import Predictor
from hearabouts.inference.request import Request, build_prediction, predict_spans
from hearabouts.inference.spool import PredictionSpool, create_spool_directory, spool_predictions


def predict_segments(
    predictors: Sequence[Predictor], clips: Sequence[Clip], request: Request, job: Job
) -> Iterator[Prediction | AudioError]:
    """Yield each clip's error, or the predictions of its predictor, in order. Times count from its file's start."""
    features, problems = load_features(clips, predictors[0].card.frontend, job)
    predictors_by_clip = dict(zip(clips, predictors, strict=True))
    remaining_problems = iter(problems)
    with create_spool_directory(request.detail != "whole") as spool_directory:

        def spool_clip(clip: Clip, task_job: Job) -> PredictionSpool:
            return spool_predictions(
                _predict_segment(predictors_by_clip[clip], clip, features[clip], request, task_job), spool_directory
            )

        with closing(job.map_in_order(spool_clip, list(features), "Predicting")) as spools:
            for clip in clips:
                if clip in features:
                    yield from next(spools).iter_predictions(str(clip.file))
                else:
                    yield AudioError(
                        clip.source_location, next(remaining_problems).message.removeprefix(f"{clip.source_location}: ")
                    )


def _predict_segment(
    predictor: Predictor, clip: Clip, features: Features, request: Request, job: Job
) -> Iterator[Prediction]:
    file_end, quality_log = clip.start + features.seconds, features.read_quality_log()
    if request.detail == "whole":
        # A stated end stays as it is, even if rounding puts it past the file's, so that the row matches the manifest.
        time_range = (clip.start, clip.end if clip.end < inf else file_end)
        yield build_prediction(
            predictor, predictor.predict_features(features, job), None, time_range, quality_log, request
        )
        return
    request = replace(
        request, start_time=request.start_time or read_file_header(clip.file).resolve_start_time(clip.file.name)
    )
    frame_rate = features.frontend.frame_rate
    for span in predict_spans(predictor, job.iter_until_cancelled(features.iter_blocks()), request):
        start = clip.start + span.start / frame_rate
        end = file_end if span.end == features.frame_count else min(clip.start + span.end / frame_rate, file_end)
        yield build_prediction(predictor, span.output, None, (start, end), quality_log, request)
