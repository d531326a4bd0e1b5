"""The Prometheus metrics of the server."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Metrics:
    """Each application has a registry of its own, so that one process can have several."""

    def __init__(self, count_pending_uploads: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("hearabouts_requests", "Requests.", ["route", "status"], registry=registry)
        self.seconds = Histogram("hearabouts_request_seconds", "The time to answer.", ["route"], registry=registry)
        self.predictions = Counter("hearabouts_predictions", "Predictions and segments.", ["status"], registry=registry)
        pending_uploads = Gauge("hearabouts_pending_uploads", "Uploads that are not yet answered.", registry=registry)
        pending_uploads.set_function(count_pending_uploads)
        ProcessCollector(registry=registry)


class MetricsMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), 500

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, record_status)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")  # The path itself would give unbounded series.
                self._metrics.requests.labels(route, status).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - start_time)
