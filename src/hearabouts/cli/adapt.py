"""The `adapt` command."""

import logging
from pathlib import Path

import hearabouts
from hearabouts.cli.options import AcceleratorOption, DataPath, Flag, Fold, ModelPath, Overwrite
from hearabouts.data.layouts import iter_protected_paths
from hearabouts.storage.outputs import validate_output_path
from hearabouts.text import format_count


def adapt(
    model: ModelPath,
    data: DataPath,
    /,
    *,
    out: Path,
    device: str | None = None,
    unlabelled: Flag = False,
    fold: Fold = None,
    specialist: Flag = False,
    accelerator: AcceleratorOption = None,
    overwrite: Overwrite = False,
) -> None:
    """Adapt a model to a new device from a few minutes of its audio, or report why that would not help.

    Parameters
    ----------
    out
        The model file to write.
    device
        The new device: one of several in the data, or a name for data that has none.
    unlabelled
        Ignore the labels, for example if the directories are named after days and not scenes.
    specialist
        Keep the model, and add the result to it as the specialist for this device.
    """
    validate_output_path(out, inputs=iter_protected_paths([model, data]), overwrite=overwrite, is_model=True)
    adapted_model = hearabouts.adapt(
        model,
        data,
        device=device,
        unlabelled=unlabelled,
        fold=fold,
        specialist=specialist,
        accelerator=accelerator or "auto",
    )
    adapted_model.save(out, overwrite=overwrite)
    card = adapted_model.select_specialist(adapted_model.card.specialists[-1] if specialist else None).card
    if adaptation := card.adapted:
        logging.getLogger(__name__).info(
            "Saved %s, for %s: %s on %s.",
            out,
            adaptation.device,
            adaptation.how,
            format_count(adaptation.clips, "clip"),
        )
