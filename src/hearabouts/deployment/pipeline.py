"""`export`: a model as ONNX, as LiteRT or as C, verified against the model before anything is written."""

from pathlib import Path
from typing import Literal

from hearabouts.data.layouts import DatasetSource
from hearabouts.errors import UsageError, format_spelling_hint, require_extra
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.model import Model, load, require_path
from hearabouts.storage.outputs import open_output, validate_output_path, write_output_directory
from hearabouts.types import PathLike

_SUFFIXES_BY_TARGET = {"onnx": (".onnx", ""), "litert": (".tflite",), "embedded": ()}


def export(
    model: Model | PathLike,
    out: PathLike,
    *,
    target: Literal["onnx", "litert", "embedded"] | None = None,
    calibration_data: DatasetSource | None = None,
    fold: int | str | None = None,
    int8: bool = False,
    closed_set: bool = False,
    overwrite: bool = False,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> None:
    """Write a model for use without hearabouts. `load` and `evaluate` take the result.

    Parameters
    ----------
    model
        A model or its file.
    out
        `NAME.onnx`, `NAME.tflite`, or the directory for the target "embedded".
    target
        "onnx" is one graph from samples to probabilities. "litert" is the network for one window of mel energies.
        "embedded" is that network as ONNX and as C, with a streaming front end. By default it follows from `out`.
    calibration_data
        A data set, labelled or not. The convolutions and dense layers then compute in int8, with the ranges that they
        take on its training clips. The target "embedded" requires it.
    fold
        The fold of `calibration_data` whose training clips are used.
    int8
        Without `calibration_data`, only store the weights of an ONNX file in 8 bits.
    closed_set
        Leave out the detector of unknown sound, so that `probabilities` is the only output.
    overwrite
        Replace a file that hearabouts did not write, or that was edited. A model or a recording is never replaced.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Raises
    ------
    HearaboutsError
        If the export's probabilities differ from the model's, or int8 changes too many decisions. Nothing is written.
    """
    from hearabouts.deployment import targets  # imports onnx
    from hearabouts.deployment.c_project import require_supported_model
    from hearabouts.deployment.calibration import sample_calibration_windows

    require_path(out, "out")
    model, path = load(model), Path(out)
    target = target or ("litert" if path.suffix.lower() == ".tflite" else "onnx")
    _validate_options(path, target, calibration_data is not None, fold, int8)
    if target == "embedded":
        require_supported_model(model.card)
    else:
        validate_output_path(path, overwrite=overwrite)
    if target != "onnx":
        require_extra("litert" if target == "litert" else "export")
    with Job(None, progress, cancellation) as job:
        windows = None if calibration_data is None else sample_calibration_windows(model, calibration_data, fold, job)
        if target == "embedded":
            assert windows
            write_output_directory(path, targets.build_embedded_files(model, windows, closed_set), overwrite=overwrite)
            return
        if target == "litert":
            content = targets.build_litert_file(model, windows, closed_set, job)
        else:
            content = targets.build_onnx_file(model, windows, closed_set, int8)
    with open_output(path, overwrite=overwrite) as file:
        file.write(content)


def _validate_options(path: Path, target: str, has_calibration_data: bool, fold: object, int8: bool) -> None:
    if target not in _SUFFIXES_BY_TARGET:
        raise UsageError(f"there is no target '{target}'; {format_spelling_hint(str(target), _SUFFIXES_BY_TARGET)}")
    suffix = path.suffix.lower()
    if target == "embedded":
        if suffix in (".onnx", ".tflite", ".hear", ".c", ".h") or (path.exists() and not path.is_dir()):
            raise UsageError(f"{path}: the target embedded writes a directory; pass the name of one")
    elif suffix not in _SUFFIXES_BY_TARGET[target] or path.is_dir():
        raise UsageError(
            f"{path}: is not a name for the target {target}; end the name in .onnx for ONNX or in .tflite for LiteRT, "
            "or pass --target embedded for a directory of C"
        )
    if not has_calibration_data and (target == "embedded" or fold is not None or (int8 and target == "litert")):
        raise UsageError("int8 arithmetic needs recordings to set its ranges; add --calibration-data DATA")
