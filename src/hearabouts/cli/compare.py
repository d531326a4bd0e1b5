"""The `compare` command."""

from pathlib import Path
from typing import Literal

import hearabouts
from hearabouts.cli.display import log, print_lines, print_tables
from hearabouts.cli.options import (
    AcceleratorOption,
    Cluster,
    CompleteAnnotations,
    DataPath,
    Epochs,
    MultipleValues,
    Overwrite,
    Settings,
    add_accelerator_setting,
    load_data,
    open_cluster,
)
from hearabouts.errors import UsageError


def compare(
    data: DataPath,
    /,
    *,
    out: Path,
    recipe: MultipleValues = (),
    model: MultipleValues = (),
    fold: MultipleValues = (),
    complete_annotations: CompleteAnnotations = False,
    seeds: int = 1,
    epochs: Epochs = None,
    settings: Settings = (),
    train_fraction: MultipleValues = (),
    reference: str | None = None,
    on: Literal["test", "validation"] = "test",
    accelerator: AcceleratorOption = None,
    overwrite: Overwrite = False,
    cluster: Cluster = None,
) -> None:
    """Compare recipes, which it trains, and saved models by device, with confidence intervals.

    Parameters
    ----------
    recipe
        Recipe names or TOML files. Each may include settings, in quotes: "mcd targets=b". Here and in --set,
        a list of values gives a row for each: learning_rate=0.001,0.004.
    model
        Model files or exports, which are scored as they are. Their rows come first.
    out
        The output directory for the tables, the report and the models.
    fold
        The folds to run. By default all.
    seeds
        The number of runs for each recipe and fold. With several, the intervals include the variance between runs.
    train_fraction
        Train on these fractions of the training clips, with a row for each.
    reference
        The row that the others are compared with. By default the first.
    on
        The split to score. `validation` reads no test clip, so use it to choose settings.
    """
    from hearabouts.experiments.comparison.tables import build_comparison_tables, describe_comparison
    from hearabouts.training.recipes.loading import is_model_path

    if name := next((name for name in model if not is_model_path(name)), None):
        raise UsageError(f"--model {name}: is not a model file or an export; check the path, or use --recipe")
    settings = add_accelerator_setting(settings, accelerator)
    settings += (f"train_fraction={','.join(train_fraction)}",) if train_fraction else ()
    with open_cluster(cluster):
        comparison = hearabouts.compare(
            load_data(data, complete_annotations),
            [*model, *recipe],
            out,
            folds=fold,
            seeds=seeds,
            epochs=epochs,
            settings=settings,
            reference=reference,
            on=on,
            overwrite=overwrite,
        )
    for failure in comparison.failures:
        log.error("%s", failure)
    print_lines(describe_comparison(comparison))
    print_tables(build_comparison_tables(comparison, brief=True))
    log.info("Wrote results.md, results.csv, results.json and report.html in %s", out)
