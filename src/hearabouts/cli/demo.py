"""The `demo` command."""

import sys
from pathlib import Path

import hearabouts
from hearabouts.cli.display import print_evaluation, print_lines
from hearabouts.cli.options import Epochs, Overwrite
from hearabouts.inference.formats import write_predictions


def demo(
    data: Path | None = None,
    /,
    *,
    out: Path = Path("hearabouts-demo"),
    epochs: Epochs = None,
    overwrite: Overwrite = False,
) -> None:
    """Train, evaluate by device, predict a clip and write the report.

    Parameters
    ----------
    data
        Your data set. By default the demo synthesises one.
    out
        The output directory for the model and the report.
    """
    result = hearabouts.run_demo(data, out, epochs=epochs, overwrite=overwrite)
    print_evaluation(result.evaluation)
    print_lines("", f"A test clip, labelled {result.clip.label}:")
    write_predictions([result.prediction], result.model.card, "table", sys.stdout)
    print_lines("", f"Model:  {result.model_file}", f"Report: {result.report_file}")
