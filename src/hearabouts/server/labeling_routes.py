"""The routes of labeling and retraining. A segment is named by its id, so no request has a path."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response
from pydantic import BaseModel, ConfigDict, Field

from hearabouts.audio.excerpts import encode_excerpt
from hearabouts.evaluation.metrics import ConfusedPair
from hearabouts.labeling.label_file import LabelConflictError
from hearabouts.labeling.session import MAX_LABEL_LENGTH, LabelingSession, Suggestion, UnknownSegmentError
from hearabouts.reports.spectrograms import draw_excerpt
from hearabouts.server.labeling_state import LabelingState, TaskStatus
from hearabouts.server.schemas import describe_errors, describe_file_response
from hearabouts.text import escape_surrogates

_MAX_CONFUSED_PAIR_COUNT = 3
type _Labels = Annotated[list[Annotated[str, Field(min_length=1, max_length=MAX_LABEL_LENGTH)]], Field(max_length=50)]


class SuggestionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    count: int = Field(12, ge=1, le=100)
    excluded_ids: list[str] = Field([], max_length=20_000)


class LabelRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    labels: _Labels = Field(description='The classes; ["(none)"] if none applies; or [] to remove the label.')
    expected_labels: _Labels | None = Field(None, description="If the segment has others by now, the status is 409.")


@dataclass(frozen=True)
class TrainedHead:
    summary: str
    accuracy: float | None
    confused_pairs: list[ConfusedPair]


@dataclass(frozen=True)
class LabelingStatus:
    labels_file: str
    analysis: TaskStatus
    training: TaskStatus
    segment_count: int
    labeled_count: int
    lost_count: int
    unreadable_count: int
    classes: list[tuple[str, int]]
    head: TrainedHead | None


def build_labeling_router(state: LabelingState) -> APIRouter:
    router = APIRouter(prefix="/v1/labeling", responses=describe_errors(400, 404, 409, 413, 422, 503))

    def get_session() -> Iterator[LabelingSession]:
        state.start_analysis()  # A server need not send lifespan events.
        if not state.session:
            raise HTTPException(409, f"the recordings are not analysed yet ({state.analysis.status.message})")
        try:
            yield state.session
        except UnknownSegmentError as error:
            raise HTTPException(404, str(error)) from error
        except LabelConflictError as error:
            raise HTTPException(409, str(error)) from error

    type Session = Annotated[LabelingSession, Depends(get_session)]

    @router.get("")
    def get_status() -> LabelingStatus:
        """Return the progress of the analysis and of training, and the counts of the labels."""
        state.start_analysis()
        tasks = state.analysis.status, state.training.status  # first, so that `done` implies its result
        name, session = escape_surrogates(state.labels_path.name), state.session
        if not session:
            return LabelingStatus(name, *tasks, 0, 0, 0, 0, [], None)
        result = session.result
        return LabelingStatus(
            name,
            *tasks,
            len(session.segment_ids),
            session.count_labeled_segments(),
            session.count_lost_labels(),
            len(session.errors),
            list(session.count_labels().items()),
            TrainedHead(result.summary, result.accuracy, result.confused_pairs[:_MAX_CONFUSED_PAIR_COUNT])
            if result
            else None,
        )

    @router.post("/suggestions")
    def suggest_segments(session: Session, request: SuggestionRequest) -> list[Suggestion]:
        """Return the unlabelled segments that are most worth labelling."""
        return session.suggest_segments(request.count, request.excluded_ids)

    @router.post("/segments/{segment_id}/similar")
    def find_similar_segments(session: Session, segment_id: str, request: SuggestionRequest) -> list[Suggestion]:
        """Return the unlabelled segments that sound most like this one."""
        return session.find_similar_segments(segment_id, request.count, request.excluded_ids)

    @router.get("/segments/{segment_id}/audio", response_class=Response, responses=describe_file_response("audio/wav"))
    def get_audio(session: Session, segment_id: str) -> Response:
        """Return the segment as a WAV file that any browser plays."""
        return Response(encode_excerpt(session.read_samples(segment_id), "WAV"), media_type="audio/wav")

    @router.get(
        "/segments/{segment_id}/spectrogram", response_class=Response, responses=describe_file_response("image/jpeg")
    )
    def get_spectrogram(session: Session, segment_id: str) -> Response:
        """Draw the segment, up to 12 kHz."""
        return Response(draw_excerpt(session.read_samples(segment_id)), media_type="image/jpeg")

    @router.put("/segments/{segment_id}/labels")
    def set_labels(session: Session, segment_id: str, request: LabelRequest) -> list[str]:
        """Write the segment's labels, and return them once they are on disk."""
        return session.set_labels(segment_id, request.labels, request.expected_labels)

    @router.post("/restoration", status_code=204)
    def restore_lost_labels(session: Session) -> None:
        """Write again the labels that were set here, and that the labels file no longer has."""
        session.restore_lost_labels()

    @router.post("/training", status_code=202)
    def start_training(session: Session) -> TaskStatus:
        """Start to fit a head to the labels. The status has its progress and its result."""
        state.start_training(session)
        return state.training.status

    @router.get("/model", response_class=Response, responses=describe_file_response("application/zip"))
    def download_model(session: Session) -> Response:
        """Return the latest retrained model, as a .hear file."""
        if not (result := session.result):
            raise HTTPException(404, "no model has been trained yet; label some segments, and retrain")
        with tempfile.TemporaryDirectory() as directory:
            result.model.save(path := Path(directory, "model.hear"))
            headers = {"Content-Disposition": 'attachment; filename="model.hear"'}
            return Response(path.read_bytes(), headers=headers, media_type="application/zip")

    return router
