"""The demo: training, evaluation, prediction and the report in one call."""

import logging
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from hearabouts.data.dataset import Clip
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.data.splits import ensure_test_split
from hearabouts.data.synthetic import synthesize_dataset
from hearabouts.errors import require_extra
from hearabouts.evaluation.metrics import Evaluation
from hearabouts.evaluation.model_evaluation import evaluate
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.frontend.cache import load_or_compute_features
from hearabouts.inference.model import Model
from hearabouts.inference.prediction import Prediction
from hearabouts.inference.request import Request, build_prediction
from hearabouts.reports.page import write_report
from hearabouts.storage.outputs import validate_output_path
from hearabouts.training.pipeline import train
from hearabouts.types import PathLike

_log = logging.getLogger(__name__)
_SYNTHETIC_NOTE = (
    "This audio is synthetic: the figures show how the tool works, not how well it does on real recordings."
)
_SYNTHETIC_EPOCH_COUNT = 100


@dataclass(frozen=True)
class DemoResult:
    """The result of `run_demo`.

    Attributes
    ----------
    model
        The trained model.
    evaluation
        Its metrics on the test split.
    clip
        The last test clip.
    prediction
        The model's prediction for `clip`.
    model_file
        The path of the saved model.
    report_file
        The path of the HTML report.
    """

    model: Model
    evaluation: Evaluation
    clip: Clip
    prediction: Prediction
    model_file: Path
    report_file: Path


def run_demo(
    data: DatasetSource | None = None,
    out: PathLike = "hearabouts-demo",
    *,
    epochs: int | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> DemoResult:
    """Train a model with the default recipe, evaluate it by device, predict one test clip and write the report.

    Parameters
    ----------
    data
        A data set in any form that `load_dataset` accepts. If it has no test split, a quarter is held out.
        By default, synthetic scenes are written to `out` and used.
    out
        The directory for `model.hear` and `report.html`.
    epochs
        The number of training epochs. By default the recipe's, or 100 for the synthetic scenes.
    overwrite
        Whether to replace files in `out` that hearabouts did not write, or that were edited.
    executor
        Runs the parallel work. By default the call creates threads or processes of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    DemoResult
        The model, its evaluation, the prediction and the paths of the two files.

    Raises
    ------
    HearaboutsError
        If the `train` extra is not installed, `data` is invalid, or a file in `out` must not be replaced.
    """
    model_file, report_file = Path(out, "model.hear"), Path(out, "report.html")
    require_extra("train")
    validate_output_path(model_file, overwrite=overwrite, is_model=True)
    validate_output_path(report_file, overwrite=overwrite)
    is_synthetic = data is None
    with Job(executor, progress, cancellation) as job:
        if data is None:
            _log.info("No data given, so the demo synthesises five scenes on four devices.")
            data = synthesize_dataset(Path(out, "synthetic-scenes"), job, overwrite=overwrite)
            epochs = epochs or _SYNTHETIC_EPOCH_COUNT
        dataset = ensure_test_split(load_dataset(data), job)
        model = train(dataset, epochs=epochs, executor=executor, progress=progress, cancellation=cancellation)
        model.save(model_file, overwrite=overwrite)
        evaluation = evaluate(model, dataset, executor=executor, progress=progress, cancellation=cancellation)
        if is_synthetic:
            evaluation.notes.append(_SYNTHETIC_NOTE)
        write_report(evaluation, report_file, overwrite=overwrite)
        clip = evaluation.outcomes.clips[-1]
        features = load_or_compute_features(clip.file, model.card.frontend, job).slice_time(clip.start, clip.end)
        output, time_range = (
            model.predictor.predict_features(features, job),
            (clip.start, clip.start + features.seconds),
        )
        prediction = build_prediction(
            model.predictor, output, str(clip.file), time_range, features.read_quality_log(), Request()
        )
    return DemoResult(model, evaluation, clip, prediction, model_file, report_file)
