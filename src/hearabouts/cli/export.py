"""The `export` command."""

import shlex
from pathlib import Path
from typing import Literal

import hearabouts
from hearabouts.cli.display import log
from hearabouts.cli.options import Flag, ModelPath, Overwrite, RecordingDevice, select_specialist


def export(
    model: ModelPath,
    /,
    *,
    out: Path,
    target: Literal["onnx", "litert", "embedded"] | None = None,
    calibration_data: Path | None = None,
    fold: str | None = None,
    int8: Flag = False,
    closed_set: Flag = False,
    recording_device: RecordingDevice = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model for use without hearabouts: as ONNX, as LiteRT, or as C for a microcontroller.

    Parameters
    ----------
    out
        `NAME.onnx`, `NAME.tflite`, or the directory for `--target embedded`.
    target
        The kind of export. By default litert if --out ends in .tflite, and else onnx.
    calibration_data
        Recordings like the model's, labelled or not. With them, the network computes in int8.
    fold
        The fold of --calibration-data whose training clips are used.
    int8
        Without --calibration-data, only store the weights of an ONNX file in 8 bits.
    closed_set
        Leave out the detector of unknown sound, so that `probabilities` is the only output.
    """
    loaded_model = select_specialist(hearabouts.load(model), recording_device)
    hearabouts.export(
        loaded_model,
        out,
        target=target,
        calibration_data=calibration_data,
        fold=fold,
        int8=int8,
        closed_set=closed_set,
        overwrite=overwrite,
    )
    card = loaded_model.card
    if target == "embedded":
        log.info("Wrote %s. Check it with: make -C %s test", out, shlex.quote(str(out)))
        return
    inputs = f"mono samples at {card.frontend.sample_rate:,} Hz"
    if out.suffix.lower() == ".tflite":
        inputs = f"{card.windowing.frames} frames of {card.frontend.bands} mel energies"
    log.info("Wrote %s (%s kB). It takes %s.", out, f"{out.stat().st_size / 1000:,.0f}", inputs)
