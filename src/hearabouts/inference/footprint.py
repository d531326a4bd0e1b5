"""The operations and the memory that one window takes on a device, front end included."""

import math

import numpy as np
import onnx
from msgspec import Struct

from hearabouts.frontend.filters import build_mel_filters
from hearabouts.inference.card import Card
from hearabouts.inference.graph_shapes import count_activation_bytes, fix_shapes, get_tensor_shapes
from hearabouts.inference.predictor import Predictor

_FLOAT_BYTES = 4
_FFT_TABLE_FLOATS_PER_POINT = 2.5  # KISS FFT's twiddle factors and scratch space
_UNCOUNTED_OPERATORS = {"Conv", "QLinearConv", "Gemm", "MatMul"}  # They are in `Card.macs_per_window`.
_COPY_OPERATORS = {"Concat", "Gather", "Identity", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


class Footprint(Struct, frozen=True):
    """An operation is a multiply-accumulate, or any other arithmetic on one value. Program code is not counted."""

    frontend_operations: int
    network_operations: int
    ram_bytes: int
    """The streaming front end's buffers, and the network's activations in shared memory."""
    constant_bytes: int
    """The weights and the front end's tables."""


def compute_model_footprint(encoder: bytes, predictor: Predictor) -> Footprint:
    """Return the footprint of a model in float32. Its head and its detector count only as constants."""
    graph = fix_shapes(onnx.load_from_string(encoder)).graph
    for tensors in (predictor.head.tensors, predictor.detector.tensors if predictor.detector else {}):
        graph.initializer.extend(onnx.numpy_helper.from_array(value.astype(np.float32)) for value in tensors.values())
    return compute_footprint(predictor.card, graph)


def compute_footprint(card: Card, fixed_graph: onnx.GraphProto) -> Footprint:
    """Return the footprint of the front end in `card`, followed by a result of `fix_shapes`."""
    frontend, frame_count = card.frontend, card.windowing.frames
    filter_weight_count, bin_count = int(np.count_nonzero(build_mel_filters(frontend))), frontend.fft_size // 2 + 1
    fft_operations = round(frontend.fft_size * math.log2(frontend.fft_size))
    frame_operations = 2 * frontend.window_size + fft_operations + 2 * bin_count + filter_weight_count
    sizes = {name: math.prod(shape) for name, shape in get_tensor_shapes(fixed_graph).items()}
    other_operations = sum(
        max(sizes.get(name, 0) for name in (*node.input, *node.output))
        for node in fixed_graph.node
        if node.op_type not in _UNCOUNTED_OPERATORS | _COPY_OPERATORS
    )
    buffer_size = 2 * frame_count * frontend.bands + 2 * frontend.window_size + 3 * bin_count
    buffer_size += round((1 + _FFT_TABLE_FLOATS_PER_POINT) * frontend.fft_size)
    weight_bytes = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in fixed_graph.initializer)
    return Footprint(
        frontend_operations=frame_count * frame_operations,
        network_operations=card.macs_per_window + other_operations,
        ram_bytes=_FLOAT_BYTES * buffer_size + count_activation_bytes(fixed_graph),
        constant_bytes=weight_bytes + _FLOAT_BYTES * (frontend.window_size + filter_weight_count + frontend.bands),
    )
