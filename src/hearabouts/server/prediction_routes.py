"""The routes that take an upload or describe the server."""

from contextlib import closing
from copy import replace
from functools import cache
from typing import IO, Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from hearabouts.audio.excerpts import encode_excerpt, stream_excerpt
from hearabouts.audio.recording import MAX_CHANNEL_COUNT, open_file
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.inference.model import Model
from hearabouts.inference.timeline import DEFAULT_SMOOTHING_SECONDS
from hearabouts.server import schemas
from hearabouts.server.metrics import Metrics
from hearabouts.server.uploads import UNNAMED_UPLOAD, UPLOAD_BODY, UploadProcessor

_MAX_EXCERPT_SECONDS = 120
_UPLOAD_ERRORS = schemas.describe_errors(400, 408, 413, 422, 503)


class PredictionOptions(BaseModel):
    """The options of `predict`. An unknown one is refused, since it is probably misspelled."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    timeline: bool = Field(False, description="Divide the recording into segments.")
    channel: int = Field(0, ge=0, le=MAX_CHANNEL_COUNT, description="Counted from 1. 0 is the strongest with a signal.")
    min_confidence: float = Field(0, ge=0, le=1, description="The probability below which the label is (unsure).")
    closed_set: bool = Field(False, description="Always give the most probable class, and never (unknown).")
    smoothing: float = Field(DEFAULT_SMOOTHING_SECONDS, ge=0, le=86_400, description="Of a timeline, in seconds.")
    start_time: str = Field("", description="The clock time of a timeline's start, in ISO 8601. It implies timeline.")
    recording_device: str = Field("", description="The device whose specialist is used, if the model has one.")
    name: str = Field("", description="The file's name, which may have its start time. A form has its own.")


def build_prediction_router(model: Model, uploads: UploadProcessor, metrics: Metrics) -> APIRouter:
    router, get_info = APIRouter(), cache(model.info)

    @router.post(
        "/v1/predict",
        response_model=schemas.Prediction | schemas.Timeline,
        responses=_UPLOAD_ERRORS,
        openapi_extra=UPLOAD_BODY,
    )
    async def predict_upload(request: Request, options: Annotated[PredictionOptions, Query()]) -> Response:
        """Predict an audio file: as a whole, or with `timeline` as segments."""
        specialist, is_timeline = (
            model.select_specialist(options.recording_device),
            options.timeline or options.start_time,
        )

        def predict_file(file: IO[bytes], cancellation: CancellationToken) -> Response:
            shared_options: dict[str, Any] = {
                "channel": options.channel or None,
                "min_confidence": options.min_confidence,
                "closed_set": options.closed_set,
                "cancellation": cancellation,
            }
            if is_timeline:
                start_time = options.start_time or None
                with closing(
                    specialist.timeline(file, smoothing=options.smoothing, start_time=start_time, **shared_options)
                ) as segments:
                    predictions = list(segments)
            else:
                predictions = [specialist.predict(file, **shared_options)]
            for prediction in predictions:
                metrics.predictions.labels(prediction.status).inc()
            name = None if file.name == UNNAMED_UPLOAD else file.name
            values = [replace(prediction, file=name).to_dict() for prediction in predictions]
            return schemas.build_json_response({"segments": values} if is_timeline else values[0])

        return await uploads.process_upload(request, predict_file, options.name)

    @router.post(
        "/v1/spectrogram",
        response_class=Response,
        responses=_UPLOAD_ERRORS | schemas.describe_file_response("image/jpeg"),
        openapi_extra=UPLOAD_BODY,
    )
    async def draw_spectrogram(request: Request, name: str = "") -> Response:
        """Draw a whole audio file, up to 12 kHz."""

        def draw_file(file: IO[bytes], cancellation: CancellationToken) -> bytes:
            from hearabouts.reports.spectrograms import draw_recording  # matplotlib would slow the start-up.

            return draw_recording(open_file(file), Job(cancellation=cancellation))

        return Response(await uploads.process_upload(request, draw_file, name), media_type="image/jpeg")

    @router.post(
        "/v1/excerpt",
        response_class=Response,
        responses=_UPLOAD_ERRORS | schemas.describe_file_response("audio/wav"),
        openapi_extra=UPLOAD_BODY,
    )
    async def convert_excerpt(
        request: Request,
        start: Annotated[float, Query(ge=0, le=1e7)] = 0,
        seconds: Annotated[float, Query(gt=0, le=_MAX_EXCERPT_SECONDS)] = 10,
        name: str = "",
    ) -> Response:
        """Convert a part of an audio file to a WAV file that any browser plays."""

        def convert_file(file: IO[bytes], cancellation: CancellationToken) -> bytes:
            check_cancellation = Job(cancellation=cancellation).raise_if_cancelled
            return encode_excerpt(
                stream_excerpt(open_file(file), start, start + seconds, None, check_cancellation), "WAV"
            )

        return Response(await uploads.process_upload(request, convert_file, name), media_type="audio/wav")

    @router.get("/v1/model", response_model=dict[str, Any])
    def get_model_card() -> Response:
        """Return what `hearabouts info --json` prints."""
        return schemas.build_json_response(get_info())

    @router.get("/health")
    async def get_health() -> dict[str, str]:
        """Answer once the model is loaded. It needs no token."""
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response, responses=schemas.describe_file_response("text/plain"))
    async def get_metrics() -> Response:
        """Return the metrics for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
