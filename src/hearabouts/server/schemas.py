"""The bodies of responses, for the OpenAPI schema, and the form of errors."""

import json
from typing import Any, NotRequired, TypedDict

from fastapi import Response

from hearabouts.audio.clock import ClockSource
from hearabouts.inference.prediction import Status

CLIENT_CLOSED_STATUS = 499  # nginx's, for a client that has left
_ERROR_DESCRIPTIONS = {
    400: "The request is malformed.",
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is foreign.",
    404: "There is no such segment or model.",
    408: "The upload has stalled.",
    409: "The request conflicts with the current state.",
    413: "The upload is too large.",
    422: "The audio or a parameter cannot be used.",
    503: "The server is busy. Retry after the seconds in Retry-After.",
}


class Error(TypedDict):
    detail: str


class Prediction(TypedDict):
    """What `predict --format jsonl` writes."""

    file: str | None
    start: float
    end: float
    label: str | None
    confidence: float | None
    probabilities: dict[str, float] | None
    labels: list[str]
    status: Status
    in_distribution_score: float | None
    quality_flags: list[str]
    channel: int | None
    clock_start: NotRequired[str]
    clock_end: NotRequired[str]
    clock_source: NotRequired[ClockSource]


class Timeline(TypedDict):
    segments: list[Prediction]


def build_json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Encode `value` as ASCII, which can also hold the surrogates of a name that is not UTF-8."""
    return Response(json.dumps(value), status, headers, "application/json")


def build_error_response(status: int, detail: str) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return build_json_response({"detail": detail}, status, headers)


def describe_errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": _ERROR_DESCRIPTIONS[status]} for status in statuses}


def describe_file_response(media_type: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {}}}}
