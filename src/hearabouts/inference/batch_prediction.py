"""Predict many files in parallel, on threads, processes or a cluster, and resume an interrupted run."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from hearabouts import __version__
from hearabouts.audio.recording import open_file
from hearabouts.errors import AudioError
from hearabouts.execution.job import Job
from hearabouts.execution.process_executor import open_process_executor
from hearabouts.execution.threads import limit_blas_threads
from hearabouts.inference.inputs import PredictionInputs
from hearabouts.inference.journal import Journal
from hearabouts.inference.prediction import Prediction
from hearabouts.inference.predictor import Predictor
from hearabouts.inference.request import Request, iter_predictions
from hearabouts.inference.spool import PredictionSpool, create_spool_directory, spool_predictions
from hearabouts.storage.cache import compute_digest, get_file_state
from hearabouts.text import format_count

_log = logging.getLogger(__name__)
_LIBSNDFILE_SUFFIXES = {".wav", ".flac", ".aif", ".aiff", ".w64", ".rf64", ".bwf", ".caf"}
_CLIP_SUFFIXES, _MAX_CLIP_BYTES = {".mp3", ".m4a"}, 2e6  # about what `decode_intact_clip` takes, without the GIL
_MIN_COMPRESSED_BYTES_FOR_PROCESSES = 40e6
_MAX_PARAMETER_BYTES_FOR_PROCESSES = 1e6
type _FileItem = tuple[Path, int]
"""A file, and the index of its predictor."""
type _FileResult = PredictionSpool | str
"""A file's predictions, or the cause of its failure."""


@dataclass(frozen=True)
class _FileTask:
    """Predicts one file. It is a class so that it can be pickled for other processes."""

    predictors: Sequence[Predictor]
    request: Request
    spool_directory: str | None

    def __call__(self, item: _FileItem, job: Job) -> _FileResult:
        file, predictor_index = item
        try:
            predictions = iter_predictions(self.predictors[predictor_index], open_file(file), None, self.request, job)
            return spool_predictions(predictions, self.spool_directory)
        except AudioError as error:
            return error.cause


def iter_file_predictions(
    predictors: Sequence[Predictor], model_digest: str, inputs: PredictionInputs, request: Request, job: Job
) -> Iterator[Prediction | AudioError]:
    """Yield the results for `inputs` in order, each from the corresponding one of `predictors`.

    A file that fails midway yields its error and none of its segments.
    """
    yield from inputs.errors
    indices = {predictor: index for index, predictor in enumerate(dict.fromkeys(predictors))}
    # Absolute, since a cluster's workers have other working directories.
    files = [
        (Path(name).absolute(), indices[predictor]) for name, predictor in zip(inputs.files, predictors, strict=True)
    ]
    specialist_devices = [predictor.card.adapted and predictor.card.adapted.device for predictor in indices]
    keys = {(file, index): compute_digest([get_file_state(file), specialist_devices[index]]) for file, index in files}
    journal = Journal(
        job.cache, [__version__, model_digest, repr(request), [ascii(Path(path).absolute()) for path in inputs.paths]]
    )

    def record_result(file: _FileItem, result: _FileResult) -> None:
        if len(files) > 1 and not isinstance(result, str):
            journal.add_spool(keys[file], result)

    remaining_files = [file for file in files if keys[file] not in journal]
    if completed_count := len(files) - len(remaining_files):
        _log.info(
            "Continuing an interrupted run: %s of %s already done.",
            f"{completed_count:,}",
            format_count(len(files), "file"),
        )
    with (
        create_spool_directory(request.detail != "whole") as spool_directory,
        _open_executor([file for file, _ in remaining_files], list(indices), job) as executor,
    ):
        # A cluster's workers cannot write to this machine's temporary directory.
        predict_file = _FileTask(list(indices), request, None if job.is_remote else spool_directory)
        with closing(
            job.map_in_order(predict_file, remaining_files, "Predicting", executor=executor, on_result=record_result)
        ) as new_results:
            for name, file in zip(inputs.files, files, strict=True):
                result = journal.read_spool(keys[file], spool_directory) if keys[file] in journal else next(new_results)
                if result is None:  # The journal's entry is damaged.
                    with limit_blas_threads():  # as in a task, since the thread count affects the rounding
                        result = predict_file(file, job)
                if isinstance(result, str):
                    yield AudioError(name, result)
                else:
                    yield from result.iter_predictions(name)
    journal.delete_file()


def _open_executor(
    files: Sequence[Path], predictors: Sequence[Predictor], job: Job
) -> AbstractContextManager[Executor | None]:
    """Open a process pool if FFmpeg has much to decode and the model is small, and else use the executor of `job`.

    Processes take half a second to start, and each receives a copy of the model.
    """
    compressed_bytes = 0
    for file in (file for file in files if file.suffix.lower() not in _LIBSNDFILE_SUFFIXES):
        with suppress(OSError, ValueError):
            size = file.stat().st_size
            compressed_bytes += 0 if file.suffix.lower() in _CLIP_SUFFIXES and size < _MAX_CLIP_BYTES else size
    if (
        compressed_bytes > _MIN_COMPRESSED_BYTES_FOR_PROCESSES
        and sum(predictor.card.parameter_bytes for predictor in predictors) < _MAX_PARAMETER_BYTES_FOR_PROCESSES
        and min(job.cpu_count, len(files)) > 1
    ):
        return open_process_executor(job, len(files))
    return nullcontext(job.executor)
