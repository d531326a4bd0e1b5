"""Integer arithmetic for the convolutions and dense layers of a window graph.

Logarithms, normalization, the head and the detector keep float32: they are cheap, and 8 bits there ruin the accuracy.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import onnx
from onnx import helper, numpy_helper

from hearabouts.deployment.graph_text import append_constants
from hearabouts.inference.graph_shapes import fold_constants
from hearabouts.inference.runtime import ENERGIES
from hearabouts.types import Energies


def quantize_arithmetic(window_graph: onnx.ModelProto, windows: Energies) -> onnx.ModelProto:
    """Return `window_graph` with int8 layers, whose activations have the ranges that they take on `windows`."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    window_graph = fold_constants(convert_dense_layers(window_graph))
    inputs = ({ENERGIES: window[None]} for window in windows)
    with TemporaryDirectory() as directory, _discard_root_warnings():
        quantize_static(
            window_graph,
            path := Path(directory, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            quant_format=QuantFormat.QOperator,
            op_types_to_quantize=["Conv", "Relu", "Clip"],  # An activation then merges into its convolution's range.
            per_channel=True,
            activation_type=QuantType.QInt8,
            weight_type=QuantType.QInt8,
        )
        quantized_graph = onnx.load(path)
    quantized_graph.producer_name = "hearabouts"
    del quantized_graph.metadata_props[:]
    return fold_constants(quantized_graph)


def convert_dense_layers(window_graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return the graph with the encoder's dense layers as 1 x 1 convolutions. Standard ONNX has no int8 `Gemm`."""
    window_graph = fold_constants(window_graph)
    graph = window_graph.graph
    tensors, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        is_transposed = attributes.pop("transB", 0)
        is_plain = all(value == (name != "transA") for name, value in attributes.items())
        if node.op_type != "Gemm" or not is_plain or not node.input[1].startswith("encoder/"):
            nodes.append(node)
            continue
        source, name = node.input[0], node.output[0]
        weight, *bias = (numpy_helper.to_array(tensors[tensor_name]) for tensor_name in node.input[1:])
        weight = weight if is_transposed else weight.T
        parameters = {f"{name}.weight": weight[..., None, None]} | {f"{name}.bias": row.ravel() for row in bias}
        shapes = {f"{name}.map_shape": [-1, weight.shape[1], 1, 1], f"{name}.row_shape": [-1, len(weight)]}
        append_constants(graph, shapes, parameters)
        nodes += [
            helper.make_node("Reshape", [source, f"{name}.map_shape"], [f"{name}.input"]),
            helper.make_node("Conv", [f"{name}.input", *parameters], [f"{name}.output"]),
            helper.make_node("Reshape", [f"{name}.output", f"{name}.row_shape"], [name]),
        ]
    del graph.node[:]
    graph.node.extend(nodes)
    return window_graph


@contextmanager
def _discard_root_warnings() -> Iterator[None]:
    """onnxruntime's quantizer gives advice through `logging.warning`, which would also configure the root logger."""
    root, handler = logging.getLogger(), logging.NullHandler()

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    root.addHandler(handler)
    root.addFilter(is_error)
    try:
        yield
    finally:
        root.removeFilter(is_error)
        root.removeHandler(handler)
