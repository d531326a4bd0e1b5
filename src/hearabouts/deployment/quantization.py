"""Weights stored in fewer bits. Runtimes convert them once, at loading, and compute in float32."""

from typing import Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hearabouts.types import FloatArray

_MIN_INT8_TENSOR_SIZE = 256  # values; a smaller tensor would save nothing


def convert_to_float16(values: FloatArray) -> FloatArray:
    """Return `values` in float16, or unchanged if one would overflow."""
    return values.astype(np.float16) if np.abs(values).max() < np.finfo(np.float16).max else values


def quantize_weights(model: onnx.ModelProto, dtype: Literal["float16", "int8"]) -> None:
    """Convert the weights of convolutions and dense layers in place. int8 has a scale for each output channel."""
    graph = model.graph
    _upcast_weights_to_float32(graph)
    output_axes = {
        node.input[1]: _get_output_axis(node) for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")
    }
    upcast_nodes = []
    for tensor in [tensor for tensor in graph.initializer if tensor.name in output_axes]:
        name, values = tensor.name, numpy_helper.to_array(tensor)
        if dtype == "float16":
            tensor.CopyFrom(numpy_helper.from_array(convert_to_float16(values), f"{name}.float16"))
            upcast_nodes.append(helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
        elif values.size >= _MIN_INT8_TENSOR_SIZE:
            input_axes = tuple(axis for axis in range(values.ndim) if axis != output_axes[name] % values.ndim)
            scale = np.maximum(np.abs(values).max(input_axes, keepdims=True) / 127, np.float32(1e-30))
            tensor.CopyFrom(numpy_helper.from_array(np.round(values / scale).astype(np.int8), f"{name}.int8"))
            graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
            # Not DequantizeLinear, which onnxruntime would run again for every recording.
            upcast_nodes.append(helper.make_node("Cast", [tensor.name], [f"{name}.unscaled"], to=TensorProto.FLOAT))
            upcast_nodes.append(helper.make_node("Mul", [f"{name}.unscaled", f"{name}.scale"], [name]))
    for node in reversed(upcast_nodes):
        graph.node.insert(0, node)


def _get_output_axis(node: onnx.NodeProto) -> int:
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return 0 if node.op_type == "Conv" or is_transposed else -1


def _upcast_weights_to_float32(graph: onnx.GraphProto) -> None:
    """Undo an earlier conversion to float16."""
    for tensor in [tensor for tensor in graph.initializer if tensor.name.endswith(".float16")]:
        cast_node = next(node for node in graph.node if tensor.name in node.input)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), cast_node.output[0]))
        graph.node.remove(cast_node)
