"""The server's `LabelingSession`, and the background threads that create and retrain it."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Literal

from hearabouts.errors import HearaboutsError
from hearabouts.execution.job import CancellationToken
from hearabouts.execution.progress import Progress
from hearabouts.inference.model import Model
from hearabouts.labeling.session import LabelingSession, open_label_file
from hearabouts.retrieval.index import require_embeddings
from hearabouts.types import PathLike

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskStatus:
    state: Literal["idle", "running", "done", "failed"] = "idle"
    message: str = ""
    """The current stage, or the error."""
    fraction_done: float = 0.0


class _BackgroundTask:
    def __init__(self) -> None:
        self.status, self._lock = TaskStatus(), threading.Lock()

    def start_thread(self, function: Callable[[Callable[[Progress], None]], object]) -> None:
        """Run `function`, which takes a progress callback, unless it is already running."""
        with self._lock:
            if self.status.state != "running":
                self.status = TaskStatus("running", "Starting")
                threading.Thread(target=self._run_function, args=(function,)).start()

    def _run_function(self, function: Callable[[Callable[[Progress], None]], object]) -> None:
        status = TaskStatus("failed", "an internal error stopped it; the server's log has the details")
        try:
            function(self._record_progress)
            status = TaskStatus("done", "", 1.0)
        except (HearaboutsError, OSError) as error:
            _log.warning("%s", error)
            status = TaskStatus("failed", str(error))
        except CancelledError:
            status = TaskStatus("failed", "the server is stopping")
        finally:
            self.status = status

    def _record_progress(self, progress: Progress) -> None:
        self.status = TaskStatus("running", progress.stage, progress.completed / (progress.total or 1))


class LabelingState:
    def __init__(self, model: Model, audio_directory: PathLike, labels: PathLike | None) -> None:
        require_embeddings(model)
        self.labels_path = open_label_file(audio_directory, labels).path
        self.analysis, self.training = _BackgroundTask(), _BackgroundTask()
        self.session: LabelingSession | None = None
        self._model, self._audio_directory, self._cancellation = model, audio_directory, CancellationToken()

    def start_analysis(self) -> None:
        def create_session(progress: Callable[[Progress], None]) -> None:
            session = LabelingSession(
                self._model, self._audio_directory, self.labels_path, progress=progress, cancellation=self._cancellation
            )
            for error in session.errors:
                _log.warning("%s", error)
            session.suggest_segments(1)  # It imports scikit-learn, for which the first request would wait.
            self.session = session

        if self.analysis.status.state == "idle":
            self.analysis.start_thread(create_session)

    def start_training(self, session: LabelingSession) -> None:
        self.training.start_thread(
            lambda progress: session.retrain_head(progress=progress, cancellation=self._cancellation)
        )

    def cancel_tasks(self) -> None:
        self._cancellation.cancel()
