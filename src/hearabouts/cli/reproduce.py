"""The `reproduce` command."""

from pathlib import Path
from typing import Literal

import hearabouts
from hearabouts.cli.display import log, print_lines, print_tables
from hearabouts.cli.options import (
    AcceleratorOption,
    Cluster,
    DataPath,
    Epochs,
    MultipleValues,
    Overwrite,
    Settings,
    add_accelerator_setting,
    open_cluster,
)


def reproduce(
    paper: Literal["takeyama", "shim"],
    data: DataPath,
    /,
    *,
    out: Path,
    fold: MultipleValues = (),
    seeds: int = 1,
    epochs: Epochs = None,
    settings: Settings = (),
    train_fraction: float | None = None,
    source: str | None = None,
    target: MultipleValues = (),
    reference: str | None = None,
    on: Literal["test", "validation"] = "test",
    accelerator: AcceleratorOption = None,
    overwrite: Overwrite = False,
    cluster: Cluster = None,
) -> None:
    """Run a paper's experiments, draw its figures and test its claims. It first says how long that will take.

    Parameters
    ----------
    paper
        takeyama: MCD with distillation, which needs a device column. shim: a light CNN for confusable scenes.
    out
        The output directory for report.html, each figure and table, and the models.
    fold
        The folds to run. By default all.
    seeds
        The number of runs for each row and fold.
    train_fraction
        Train on this fraction of the training clips.
    source
        For takeyama, the source device. By default the one with the most labelled clips.
    target
        For takeyama, the target devices. By default the up to five others with the most training clips.
    reference
        The row that the tables of `compare` are relative to. By default the paper's baseline.
    on
        The split to score. `validation` reads no test clip.
    """
    from hearabouts.experiments.comparison.tables import describe_comparison
    from hearabouts.experiments.reproduction.results import build_claim_table, count_verdicts, describe_schedule

    settings = add_accelerator_setting(settings, accelerator)
    settings += () if train_fraction is None else (f"train_fraction={train_fraction}",)
    with open_cluster(cluster):
        reproduction = hearabouts.reproduce_paper(
            paper,
            data,
            out,
            folds=fold,
            seeds=seeds,
            epochs=epochs,
            settings=settings,
            source=source or "",
            targets=target,
            reference=reference,
            on=on,
            overwrite=overwrite,
        )
    for failure in reproduction.comparison.failures:
        log.error("%s", failure)
    print_lines(describe_comparison(reproduction.comparison), describe_schedule(reproduction))
    print_tables([build_claim_table(reproduction)])
    print_lines("", f"Claims: {count_verdicts(reproduction)}.")
    log.info("Wrote report.html, with each figure and table as a file, in %s", out)
