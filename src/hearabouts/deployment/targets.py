"""The content of each kind of export. Each is loaded again, and compared with the model, before it is returned."""

import numpy as np
import onnx

from hearabouts.data.synthetic import SCENES, generate_ambience
from hearabouts.deployment.c_network import generate_network_source, lower_convolutions
from hearabouts.deployment.c_project import render_c_project
from hearabouts.deployment.calibration import CalibrationWindows, require_same_decisions
from hearabouts.deployment.int8 import convert_dense_layers, quantize_arithmetic
from hearabouts.deployment.litert_conversion import convert_to_litert
from hearabouts.deployment.quantization import quantize_weights
from hearabouts.deployment.standalone_graph import build_standalone_graph
from hearabouts.deployment.window_graph import add_dither_test, build_window_graph
from hearabouts.errors import ModelError
from hearabouts.execution.job import Job
from hearabouts.frontend.mel import iter_mel_energies
from hearabouts.inference.export_metadata import Precision, build_export_metadata
from hearabouts.inference.exported_model import ExportedModel, compute_export_errors
from hearabouts.inference.footprint import compute_footprint
from hearabouts.inference.graph_shapes import fix_shapes
from hearabouts.inference.model import Model
from hearabouts.inference.model_file import EMBEDDED_NETWORK_NAME

_TOLERANCE = 5e-3  # in any probability
_INT8_WEIGHTS_TOLERANCE = 0.1  # in the mean over the probes of the largest change, since rounding moves close decisions
_DISAGREEMENT_MESSAGE = "the export disagrees with the model; please report this fault"


def build_onnx_file(
    model: Model, windows: CalibrationWindows | None, closed_set: bool, has_int8_weights: bool
) -> bytes:
    """Return the graph from samples to the outputs for a whole recording. With `windows`, it computes in int8."""
    window_graph = build_window_graph(model, closed_set)

    def compute_errors() -> list[float]:
        return compute_export_errors(model, build_standalone_graph(model, window_graph).SerializeToString())

    if not max(compute_errors()) <= _TOLERANCE:
        raise ModelError(_DISAGREEMENT_MESSAGE)
    precision: Precision = "int8" if windows else "int8 weights" if has_int8_weights else "float32"
    if windows:
        window_graph = quantize_arithmetic(window_graph, windows.fitting)
    elif has_int8_weights:
        quantize_weights(window_graph, "int8")
        if not np.mean(compute_errors()) <= _INT8_WEIGHTS_TOLERANCE:
            raise ModelError("8 bits change this model's probabilities too much; export it without --int8")
    footprint = compute_footprint(model.card, fix_shapes(window_graph).graph)
    metadata = build_export_metadata(model, "onnx", precision, closed_set, footprint)
    content = _serialize_graph(build_standalone_graph(model, window_graph), metadata)
    if windows:
        require_same_decisions(model, ExportedModel(content, "the export"), windows.held_out)
    return content


def build_litert_file(model: Model, windows: CalibrationWindows | None, closed_set: bool, job: Job) -> bytes:
    """Return the network for one window as a `.tflite` file. With `windows`, it computes in int8."""
    float_graph = footprint_graph = _build_fixed_graph(model, closed_set)
    if windows:  # The converter quantizes the same layers itself.
        footprint_graph = fix_shapes(quantize_arithmetic(float_graph, windows.fitting[:1]))
        float_graph = fix_shapes(convert_dense_layers(float_graph))
    footprint = compute_footprint(model.card, footprint_graph.graph)
    metadata = build_export_metadata(model, "litert", "int8" if windows else "float32", closed_set, footprint)
    content = convert_to_litert(float_graph, windows.fitting if windows else None, metadata, job)
    try:
        exported_model = ExportedModel(content, "the export")
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"LiteRT cannot run the converted network ({cause}); export it as ONNX") from error
    if windows:
        require_same_decisions(model, exported_model, windows.held_out)
    else:
        _require_same_outputs(model, exported_model)
    return content


def build_embedded_files(model: Model, windows: CalibrationWindows, closed_set: bool) -> dict[str, bytes]:
    """Return the files of a C project, by their relative paths."""
    graph = fix_shapes(quantize_arithmetic(_build_fixed_graph(model, closed_set), windows.fitting))
    lowered_graph = lower_convolutions(graph)
    footprint = compute_footprint(model.card, lowered_graph.graph)
    metadata = build_export_metadata(model, "embedded", "int8", closed_set, footprint)
    exported_model = ExportedModel(content := _serialize_graph(graph, metadata), "the export")
    require_same_decisions(model, exported_model, windows.held_out)
    files = {EMBEDDED_NETWORK_NAME: content, "network.c": generate_network_source(lowered_graph).encode()}
    if license_text := model.artifacts.license_text:
        files["LICENSE.txt"] = license_text
    return files | render_c_project(exported_model)


def _build_fixed_graph(model: Model, closed_set: bool) -> onnx.ModelProto:
    window_graph = build_window_graph(model, closed_set)
    add_dither_test(window_graph, model)
    return fix_shapes(window_graph)


def _serialize_graph(graph: onnx.ModelProto, metadata: dict[str, str]) -> bytes:
    onnx.helper.set_model_props(graph, metadata)
    onnx.checker.check_model(graph)
    return graph.SerializeToString(deterministic=True)


def _require_same_outputs(model: Model, exported_model: Model) -> None:
    """Compare the probabilities and any outlier scores, on a window of each synthetic scene."""
    frontend, frame_count, rng = model.card.frontend, model.card.windowing.frames, np.random.default_rng(0)
    signals = (
        generate_ambience(name, frame_count / frontend.frame_rate + 1, frontend.sample_rate, rng) for name in SCENES
    )
    energies = (np.concatenate(list(iter_mel_energies([signal.astype(np.float32)], frontend))) for signal in signals)
    windows = np.array([frames[:frame_count] for frames in energies])
    expected, actual = model.predictor.compute_outputs(windows), exported_model.predictor.compute_outputs(windows)
    indices = (0, -1) if exported_model.card.detector else (0,)
    if not all(np.allclose(actual[index], expected[index], _TOLERANCE, _TOLERANCE) for index in indices):
        raise ModelError(_DISAGREEMENT_MESSAGE)
