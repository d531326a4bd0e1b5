"""The network of every export: from windows of mel energies to their probabilities and outlier scores."""

import numpy as np
import onnx
from onnx import compose

from hearabouts.audio import no_signal
from hearabouts.deployment.graph_text import append_constants, append_nodes, rename_tensors
from hearabouts.frontend.filters import build_analysis_window, build_mel_filters, compute_band_centers
from hearabouts.inference.detector import MIN_DISTANCE
from hearabouts.inference.model import Model
from hearabouts.inference.runtime import ENERGIES, OUTLIER_SCORE, PROBABILITIES

_LINEAR_HEAD = """
    head_weight = Cast<to = 1>("head_weight.float16")
    head_products = MatMul(head_input, head_weight)
    raw_logits = Add(head_products, head_bias)
"""
_TO_PROBABILITIES = """
    logits = Div(raw_logits, temperature)
    probabilities = {activation}(logits)
"""
_TO_DETECTOR_SCORE = """
    scaled = Mul(detector_input, detector_scale)
    scaled_rows = Unsqueeze(scaled, axis_1)
    center_offsets = Sub(scaled_rows, detector_centers)
    squared_offsets = Mul(center_offsets, center_offsets)
    center_distances = ReduceMean<keepdims = 0>(squared_offsets, axis_2)
    nearest_distances = ReduceMin<keepdims = 0>(center_distances, axis_1)
    floored_distances = Max(nearest_distances, min_distance)
    log_distances = Log(floored_distances)
    distance_terms = Mul(log_distances, detector_distance_weight)
    products = MatMul(scaled, detector_weight)
    discriminants = Add(products, detector_bias)
    linear_terms = ReduceMin<keepdims = 0>(discriminants, axis_1)
    outlier_score = Add(linear_terms, distance_terms)
"""
# The detector takes dither for rain. These are the tests for it from `audio.no_signal`, on the mel energies.
_TO_DITHER_SCORE = """
    mean_energies = ReduceMean<keepdims = 0>(energies, axis_1)
    relative_energies = Mul(mean_energies, inverse_white_energies)
    band_powers = {to_power}
    white_band_powers = MatMul(band_powers, white_band_weights)
    highest_power = ReduceMax<keepdims = 0>(white_band_powers, axis_1)
    lowest_power = ReduceMin<keepdims = 0>(white_band_powers, axis_1)
    white_limit = Mul(lowest_power, max_white_band_ratio)
    power_limit = Min(white_limit, max_white_noise_power)
    is_white_dither = Less(highest_power, power_limit)
    top_third_terms = Mul(band_powers, top_third_weights)
    top_third_power = ReduceSum<keepdims = 0>(top_third_terms, axis_1)
    lower_terms = Mul(band_powers, lower_weights)
    lower_power = ReduceSum<keepdims = 0>(lower_terms, axis_1)
    is_shaped = Less(lower_power, top_third_power)
    total_power = Add(lower_power, top_third_power)
    is_very_quiet = Less(total_power, max_shaped_dither_power)
    is_shaped_dither = And(is_shaped, is_very_quiet)
    is_dither = Or(is_white_dither, is_shaped_dither)
    dither_flag = Cast<to = 1>(is_dither)
    dither_margin = Sub(dither_score, detector_score)
    missing_score = Relu(dither_margin)
    score_increase = Mul(dither_flag, missing_score)
    outlier_score = Add(detector_score, score_increase)
"""


def build_window_graph(model: Model, closed_set: bool) -> onnx.ModelProto:
    """Return a graph from any number of windows to `PROBABILITIES` and, with a detector, to `OUTLIER_SCORE`."""
    encoder = compose.add_prefix(onnx.load_from_string(model.artifacts.encoder), "encoder/")
    card, head, detector = model.card, model.predictor.head, None if closed_set else model.predictor.detector
    score_output = f", float[windows] {OUTLIER_SCORE}" if detector else ""
    graph = onnx.parser.parse_graph(
        f"hearabouts (float[windows, {card.windowing.frames}, {card.frontend.bands}] {ENERGIES})"
        f" => (float[windows, {len(card.classes)}] {PROBABILITIES}{score_output}) {{}}"
    )
    graph.node.extend(encoder.graph.node)
    graph.initializer.extend(encoder.graph.initializer)
    rename_tensors(graph, {f"encoder/{ENERGIES}": ENERGIES})
    append_nodes(graph, f'head_input = Identity("encoder/{head.config.input}")')
    append_nodes(graph, _LINEAR_HEAD if head.tensors else "raw_logits = Identity(head_input)")
    append_nodes(graph, _TO_PROBABILITIES.format(activation=head.problem.onnx_activation))
    append_constants(graph, floats={"temperature": head.config.temperature})
    if head.tensors:  # `quantize_weights` recognizes a stored weight by this suffix, whatever its precision.
        append_constants(
            graph, {}, {"head_bias": head.tensors["bias"]}, {"head_weight.float16": head.tensors["weight"]}
        )
    if detector and card.detector:
        tensors = {name: tensor for name, tensor in detector.tensors.items() if name != "quantiles"}
        append_nodes(graph, f'detector_input = Identity("encoder/{card.detector.input}")')
        append_nodes(graph, "".join(f"detector_{name} = Cast<to = 1>(stored_{name}) " for name in tensors))
        append_nodes(graph, _TO_DETECTOR_SCORE)
        stored_tensors = {f"stored_{name}": tensor for name, tensor in tensors.items()}
        append_constants(graph, {"axis_1": [1], "axis_2": [2]}, {"min_distance": MIN_DISTANCE}, stored_tensors)
    return onnx.helper.make_model(
        graph, opset_imports=encoder.opset_import, ir_version=encoder.ir_version, producer_name="hearabouts"
    )


def add_dither_test(window_graph: onnx.ModelProto, model: Model) -> None:
    """Give a window of nothing but dither an outlier score above all known sound's, if the graph has that output."""
    graph, frontend, detector = window_graph.graph, model.card.frontend, model.predictor.detector
    if not detector or len(graph.output) < 2:
        return
    next(node for node in graph.node if OUTLIER_SCORE in node.output).output[0] = "detector_score"
    is_power = frontend.spectrum == "power"
    to_power = "Identity(relative_energies)" if is_power else "Mul(relative_energies, relative_energies)"
    append_nodes(graph, _TO_DITHER_SCORE.format(to_power=to_power))

    # The mean energies of white noise with power 1. The magnitude of a bin has Rayleigh's distribution.
    filters, centers_hz = build_mel_filters(frontend), compute_band_centers(frontend)
    phases = 2 * np.pi * np.fft.rfftfreq(frontend.fft_size)
    bin_powers = np.abs(1 - frontend.pre_emphasis * np.exp(1j * phases)) ** 2
    bin_powers *= np.square(build_analysis_window(frontend, frontend.window_size)).sum()
    white_energies = (bin_powers if is_power else np.sqrt(bin_powers * np.pi / 4)) @ filters
    widths = np.gradient(centers_hz) * (white_energies > 0)
    edges_hz = no_signal.compute_white_band_edges(frontend.sample_rate // 2, frontend.sample_rate)
    weights = widths[:, None] * np.diff(centers_hz[:, None] < edges_hz)
    weights = weights[:, weights.any(0)] if weights.any() else widths[:, None]
    is_top_third = centers_hz > frontend.sample_rate / 3
    floats = {
        "inverse_white_energies": 1 / np.where(white_energies > 0, white_energies, np.inf),
        "white_band_weights": weights / weights.sum(0),
        "top_third_weights": widths * is_top_third / widths.sum(),
        "lower_weights": widths * ~is_top_third / widths.sum(),
        "max_white_band_ratio": no_signal.MAX_WHITE_BAND_RATIO,
        "max_white_noise_power": no_signal.MAX_WHITE_NOISE_POWER,
        "max_shaped_dither_power": no_signal.MAX_SHAPED_DITHER_POWER,
        "dither_score": float(detector.quantiles.max()) + 1,
    }
    append_constants(graph, floats=floats)
