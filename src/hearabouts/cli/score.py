"""The `score` command."""

from pathlib import Path

import hearabouts
from hearabouts.cli.display import print_evaluation
from hearabouts.cli.options import DataPath, Fold, Html, Json, Overwrite
from hearabouts.data.layouts import iter_protected_paths
from hearabouts.storage.outputs import validate_output_path


def score(
    predictions: Path,
    data: DataPath,
    /,
    *,
    fold: Fold = None,
    json: Json = False,
    html: Html = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure any system's predictions. Needs no audio.

    Parameters
    ----------
    predictions
        CSV, DCASE or JSON lines: file, label and, optionally, start, end and a probability for each class.
    """
    if html:
        validate_output_path(html, inputs=iter_protected_paths([predictions, data]), overwrite=overwrite)
    print_evaluation(hearabouts.score(predictions, data, fold=fold), json, html, overwrite=overwrite)
