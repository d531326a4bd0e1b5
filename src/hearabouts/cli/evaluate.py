"""The `evaluate` command."""

import hearabouts
from hearabouts.cli.display import log, print_evaluation
from hearabouts.cli.options import (
    Cluster,
    CompleteAnnotations,
    DataPath,
    Flag,
    Fold,
    Html,
    Json,
    ModelOrExportPath,
    Overwrite,
    open_cluster,
)
from hearabouts.data.layouts import iter_protected_paths
from hearabouts.errors import UsageError
from hearabouts.evaluation.labeled_predictions import load_test_dataset
from hearabouts.storage.outputs import validate_output_path


def evaluate(
    model: ModelOrExportPath,
    data: DataPath,
    /,
    *,
    fold: Fold = None,
    complete_annotations: CompleteAnnotations = False,
    clip_seconds: float | None = None,
    min_accuracy: float | None = None,
    json: Json = False,
    html: Html = None,
    include_audio: Flag = False,
    overwrite: Overwrite = False,
    cluster: Cluster = None,
) -> None:
    """Measure a model's accuracy: overall, by device and by class.

    Parameters
    ----------
    clip_seconds
        Score pieces of this many seconds, for the accuracy after that much sound.
    min_accuracy
        Exit with status 1 if the accuracy is below this fraction, such as 0.8.
    include_audio
        Embed the audio of the most confident errors in the report.
    """
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise UsageError(f"--min-accuracy must be in [0, 1], got {min_accuracy:g}; pass a fraction such as 0.8")
    if html:
        validate_output_path(html, inputs=iter_protected_paths([model, data]), overwrite=overwrite)
    elif include_audio:
        raise UsageError("--include-audio applies only to the HTML report; add --html FILE")
    dataset = load_test_dataset(data, complete_annotations=True) if complete_annotations else data
    with open_cluster(cluster):
        evaluation = hearabouts.evaluate(model, dataset, fold=fold, clip_seconds=clip_seconds)
    print_evaluation(evaluation, json, html, include_audio, overwrite=overwrite)
    if min_accuracy is None:
        return
    if evaluation.is_on_training_clips:
        log.error("--min-accuracy cannot be met on the model's own training clips; evaluate on held-out clips")
    elif evaluation.accuracy < min_accuracy:
        log.error("the accuracy of %.4f is below --min-accuracy %g", evaluation.accuracy, min_accuracy)
