"""Assemble the application: its routes, its middleware and its error responses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from hearabouts import __version__
from hearabouts.errors import HearaboutsError
from hearabouts.inference.model import Model
from hearabouts.server.access import AccessMiddleware
from hearabouts.server.factory import ServerSettings
from hearabouts.server.metrics import Metrics, MetricsMiddleware
from hearabouts.server.prediction_routes import build_prediction_router
from hearabouts.server.schemas import CLIENT_CLOSED_STATUS, build_error_response, describe_errors
from hearabouts.server.uploads import UploadProcessor

_STATIC_DIRECTORY = Path(__file__).with_name("static")


def build_app(model: Model, settings: ServerSettings) -> FastAPI:
    uploads, labeling_state = UploadProcessor(settings), None
    if settings.audio_directory is not None:
        from hearabouts.server.labeling_state import LabelingState  # Prediction alone needs no training code.

        labeling_state = LabelingState(model, settings.audio_directory, settings.labels)

    @asynccontextmanager
    async def run_lifespan(_app: FastAPI) -> AsyncIterator[None]:
        if labeling_state:
            labeling_state.start_analysis()
        yield
        if labeling_state:
            labeling_state.cancel_tasks()

    app = FastAPI(
        title="hearabouts",
        version=__version__,
        docs_url=None,  # Both pages load their scripts from the network.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        lifespan=run_lifespan,
        responses=describe_errors(401, 403),
    )
    metrics = Metrics(lambda: uploads.pending_count)
    app.include_router(build_prediction_router(model, uploads, metrics))
    if labeling_state:
        from hearabouts.server.labeling_routes import build_labeling_router

        app.include_router(build_labeling_router(labeling_state))

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    @app.exception_handler(HearaboutsError)
    async def report_input_error(_request: Request, error: HearaboutsError) -> Response:
        return build_error_response(422, str(error))

    @app.exception_handler(RequestValidationError)
    async def report_invalid_request(_request: Request, error: RequestValidationError) -> Response:
        causes = (f"{'.'.join(map(str, entry['loc']))}: {entry['msg']}" for entry in error.errors()[:3])
        return build_error_response(422, "; ".join(causes))

    @app.exception_handler(OSError)
    async def report_system_error(_request: Request, error: OSError) -> Response:
        remedy = "check the free space and the permissions, and close any spreadsheet that locks the labels file"
        return build_error_response(503, f"the server cannot use a file ({error.strerror}); {remedy}")

    @app.exception_handler(ClientDisconnect)
    async def report_disconnection(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_CLOSED_STATUS)

    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.add_middleware(AccessMiddleware, token=settings.token, allowed_hosts=settings.allowed_hosts)
    app.add_middleware(MetricsMiddleware, metrics=metrics)
    return app
