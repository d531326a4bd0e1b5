"""The front end, the windows and their mean, in ONNX's text format, around a window graph."""

import numpy as np
import onnx
from onnx import compose

from hearabouts.audio import no_signal
from hearabouts.deployment.graph_text import append_constants, append_nodes
from hearabouts.deployment.spectrum_graph import append_power_spectra
from hearabouts.frontend.filters import build_mel_filters
from hearabouts.frontend.mel import MAX_SILENT_PEAK_TO_PEAK, RESAMPLER_RIPPLE
from hearabouts.frontend.windows import MAX_IGNORED_TAIL_FRACTION
from hearabouts.inference.detector import DURATION_RATIO
from hearabouts.inference.exported_model import WINDOW_PREFIX
from hearabouts.inference.model import Model
from hearabouts.inference.runtime import ENERGIES, OUTLIER_SCORE, PROBABILITIES
from hearabouts.types import IntArray

_TO_EMPHASIZED = """
    first_second = Slice(samples, axis_0, one_second)
    offset = ReduceMean(first_second)
    centered = Sub(samples, offset)
    delayed = Pad(centered, delay)
    scaled_delayed = Mul(delayed, pre_emphasis)
    emphasized = Sub(centered, scaled_delayed)
    length = Size(samples)
"""
# The graph builds the mel filters from their nonzero weights, so that the file stays small.
_TO_ENERGIES = """
    spectrum = {spectrum}(power)
    zero_filters = ConstantOfShape(filter_shape)
    filters = ScatterND(zero_filters, filter_indices, filter_weights)
    bands = MatMul(spectrum, filters)

    highest = ReduceMax(frames, axis_1)
    lowest = ReduceMin(frames, axis_1)
    peak_to_peak = Sub(highest, lowest)
    level = Abs(highest)
    ripple = Mul(level, resampler_ripple)
    silence_threshold = Add(ripple, max_silent_peak_to_peak)
    is_nonsilent = Greater(peak_to_peak, silence_threshold)
    nonsilent_mask = Cast<to = 1>(is_nonsilent)
    all_energies = Mul(bands, nonsilent_mask)
"""
_PADDINGS = {
    "zeros": "padded = Pad(emphasized, margins)",
    # By index, because Pad's reflect mode fails on fewer samples than the margin.
    "reflect": """
        padded_stop = Add(length, window_size)
        positions = Range(first_position, padded_stop, one)
        distances = Abs(positions)
        last_index = Sub(length, one)
        round_trip = Add(last_index, last_index)
        period = Max(round_trip, one)
        forward_indices = Mod(distances, period)
        backward_indices = Sub(period, forward_indices)
        reflected_indices = Min(forward_indices, backward_indices)
        padded = Gather(emphasized, reflected_indices)
    """,
}
_TO_WINDOWS = """
    nonsilent_frame_count = ReduceSum<keepdims = 0>(nonsilent_mask)
    has_sound = GreaterOrEqual(nonsilent_frame_count, min_nonsilent_frame_count)
    is_silent = Not(has_sound)
    keep_all = Or(keep_silence, is_silent)
    keep_column = Or(is_nonsilent, keep_all)
    keep = Squeeze(keep_column, axis_1)
    kept_energies = Compress<axis = 0>(all_energies, keep)
    kept_mask = Compress(nonsilent_mask, keep)
    count = Size(kept_mask)
    excess_frame_count = Sub(count, window_frames)
    last_start = Max(excess_frame_count, zero)
    start_limit = Add(last_start, start_limit_offset)
    even_starts = Range(zero, start_limit, window_hop)
    starts = Min(even_starts, last_start)
    start_column = Unsqueeze(starts, axis_1)
    steps = Range(zero, window_frames, one)
    unwrapped = Add(start_column, steps)
    window_indices = Mod(unwrapped, count)
    windows = Gather(kept_energies, window_indices)
    window_masks = Gather(kept_mask, window_indices)
    window_weights = ReduceMean<keepdims = 0>(window_masks, axis_1)
"""
_TO_PROBABILITIES = """
    weighted_sum = MatMul(window_weights, window_probabilities)
    weight_sum = ReduceSum(window_weights)
    mean = Div(weighted_sum, weight_sum)
    probabilities = Where(has_sound, mean, float_zero)
"""
_TO_IN_DISTRIBUTION_SCORE = """
    score_sum = MatMul(window_weights, window_scores)
    outlier_score = Div(score_sum, weight_sum)

    nonzero_frame_count = Max(nonsilent_frame_count, float_one)
    shortness = Div(float_window_frames, nonzero_frame_count)
    log_shortness = Log(shortness)
    unbounded_row = Div(log_shortness, log_duration_ratio)
    row = Clip(unbounded_row, float_zero, last_row)
    row_offsets = Sub(row, row_indices)
    row_distances = Abs(row_offsets)
    row_proximities = Sub(float_one, row_distances)
    row_weights = Relu(row_proximities)
    quantiles = MatMul(row_weights, detector_quantiles)
    is_higher = Greater(quantiles, outlier_score)
    higher_mask = Cast<to = 1>(is_higher)
    p_value = ReduceMean<keepdims = 0>(higher_mask)
"""
# The detector takes dither for rain, so the graph has the tests for it from `audio.no_signal`, on the whole recording.
_TO_IS_DITHER = """
    squared_samples = Mul(centered, centered)
    mean_power = ReduceMean<keepdims = 0>(squared_samples)
    mean_columns = ReduceMean<keepdims = 0>(power, axis_0)
    mean_spectrum = Gather(mean_columns, bin_columns)
    cumulative_spectrum = CumSum<exclusive = 1>(mean_spectrum, zero)
    band_starts = Gather(cumulative_spectrum, white_band_starts)
    band_ends = Gather(cumulative_spectrum, white_band_ends)
    band_sums = Sub(band_ends, band_starts)
    band_levels = Div(band_sums, white_band_sizes)
    highest_level = ReduceMax<keepdims = 0>(band_levels)
    lowest_level = ReduceMin<keepdims = 0>(band_levels)
    level_limit = Mul(lowest_level, max_white_band_ratio)
    is_white = Less(highest_level, level_limit)
    is_quiet = Less(mean_power, max_white_noise_power)
    is_white_dither = And(is_white, is_quiet)
    low_power = Gather(cumulative_spectrum, top_third_start)
    total_power = ReduceSum<keepdims = 0>(mean_spectrum)
    top_power = Sub(total_power, low_power)
    is_shaped = Greater(top_power, low_power)
    is_very_quiet = Less(mean_power, max_shaped_dither_power)
    is_shaped_dither = And(is_shaped, is_very_quiet)
    is_dither = Or(is_white_dither, is_shaped_dither)
"""
# `Predictor.is_unknown` never rejects a sound whose most probable class is one of other sound.
_TO_UNKNOWN = """
    has_no_scene = Or(is_silent, is_dither)
    in_distribution_score = Where(has_no_scene, float_zero, p_value)
    class_index = ArgMax<keepdims = 0>(probabilities)
    threshold = Gather(class_thresholds, class_index)
    is_below_threshold = Less(p_value, threshold)
    is_rejected = Or(is_below_threshold, is_dither)
    is_unknown = And(is_rejected, has_sound)
"""


def build_standalone_graph(model: Model, window_graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return a graph from mono samples at the model's sample rate to the outputs for the whole recording."""
    frontend, has_detector = model.card.frontend, len(window_graph.graph.output) > 1
    network = compose.add_prefix_graph(window_graph.graph, WINDOW_PREFIX)
    detector_outputs = ", float in_distribution_score, bool is_unknown" if has_detector else ""
    outputs = f"float[{len(model.classes)}] probabilities{detector_outputs}"
    graph = onnx.parser.parse_graph(f"hearabouts (float[sample_count] samples) => ({outputs}) {{}}")
    spectrum_operator = "Identity" if frontend.spectrum == "power" else "Sqrt"
    append_nodes(graph, _TO_EMPHASIZED + _PADDINGS[frontend.padding])
    column_bins = append_power_spectra(graph, frontend)
    append_nodes(graph, _TO_ENERGIES.format(spectrum=spectrum_operator))
    append_nodes(graph, f'{_TO_WINDOWS} "{WINDOW_PREFIX}{ENERGIES}" = Identity(windows)')
    graph.node.extend(network.node)
    graph.initializer.extend(network.initializer)
    graph.value_info.extend([*network.input, *network.output])  # `ExportedModel` finds the network by these.
    append_nodes(graph, f'window_probabilities = Identity("{WINDOW_PREFIX}{PROBABILITIES}") {_TO_PROBABILITIES}')
    _append_frontend_constants(graph, model, column_bins)
    if has_detector:
        _append_unknown_decision(graph, model, column_bins)
    return onnx.helper.make_model(
        graph, opset_imports=window_graph.opset_import, ir_version=window_graph.ir_version, producer_name="hearabouts"
    )


def _append_unknown_decision(graph: onnx.GraphProto, model: Model, column_bins: IntArray) -> None:
    """Append the nodes and constants from the windows' outlier scores to `in_distribution_score` and `is_unknown`."""
    config, detector = model.card.detector, model.predictor.detector
    assert config and detector
    append_nodes(graph, f'window_scores = Identity("{WINDOW_PREFIX}{OUTLIER_SCORE}")')
    append_nodes(graph, _TO_IN_DISTRIBUTION_SCORE + _TO_IS_DITHER + _TO_UNKNOWN)
    bin_count = model.card.frontend.fft_size // 2 + 1
    edges = no_signal.compute_white_band_edges(bin_count, model.card.frontend.sample_rate)
    integers = {
        "bin_columns": np.argsort(column_bins)[:bin_count],
        "white_band_starts": edges[:-1],
        "white_band_ends": edges[1:],
        "top_third_start": 2 * bin_count // 3,
    }
    # The p-value is a multiple of this, so half of it keeps rounding errors from deciding the comparison.
    half_step = 0.5 / detector.quantiles.shape[1]
    floats = {
        "float_one": 1,
        "white_band_sizes": np.maximum(np.diff(edges), 1),
        "max_white_band_ratio": no_signal.MAX_WHITE_BAND_RATIO,
        "max_white_noise_power": no_signal.MAX_WHITE_NOISE_POWER,
        "max_shaped_dither_power": no_signal.MAX_SHAPED_DITHER_POWER,
        "detector_quantiles": detector.quantiles,
        "float_window_frames": model.card.windowing.frames,
        "log_duration_ratio": np.log(DURATION_RATIO),
        "last_row": len(detector.quantiles) - 1,
        "row_indices": np.arange(len(detector.quantiles)),
        "class_thresholds": [
            (label not in config.outlier_classes) * config.threshold - half_step for label in model.classes
        ],
    }
    append_constants(graph, integers, floats)


def _append_frontend_constants(graph: onnx.GraphProto, model: Model, column_bins: IntArray) -> None:
    frontend, windowing = model.card.frontend, model.card.windowing
    filters = build_mel_filters(frontend)
    filters = np.pad(filters, ((0, len(column_bins) - len(filters)), (0, 0)))[column_bins]
    size, ignored_frame_count = (
        frontend.window_size,
        min(int(MAX_IGNORED_TAIL_FRACTION * windowing.frames), windowing.hop - 1),
    )
    margin = (size + 1) // 2
    integers = {
        "zero": 0,
        "one": 1,
        "axis_0": [0],
        "axis_1": [1],
        "one_second": [frontend.sample_rate],
        "delay": [1, -1],
        **({"margins": [margin, size]} if frontend.padding == "zeros" else {"first_position": -margin}),
        "window_size": size,
        "filter_shape": filters.shape,
        "filter_indices": np.argwhere(filters > 0),
        "window_frames": windowing.frames,
        "window_hop": windowing.hop,
        "start_limit_offset": windowing.hop - ignored_frame_count,
    }
    floats = {
        "pre_emphasis": frontend.pre_emphasis,
        "float_zero": 0,
        "filter_weights": filters[filters > 0],
        "resampler_ripple": RESAMPLER_RIPPLE,
        "max_silent_peak_to_peak": MAX_SILENT_PEAK_TO_PEAK,
        "min_nonsilent_frame_count": model.predictor.min_nonsilent_frame_count,
    }
    append_constants(graph, integers, floats, {"keep_silence": np.array(windowing.keep_silence)})
