"""A fixed-shape graph as C that needs no heap, from emx-onnx-cgen."""

import math
import re
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hearabouts.deployment.graph_text import append_constants, append_nodes
from hearabouts.errors import ModelError
from hearabouts.inference.graph_shapes import fix_shapes, get_tensor_shapes, plan_arena

FUNCTION_NAME = "hearabouts_run_network"
_DECLARATION = re.compile(r"^    (float|int8_t) (tmp\w+)((?:\[\d+\])+);\n", re.MULTILINE)
_TYPE_SIZES = {"float": 4, "int8_t": 1}
_LOWERED_CONVOLUTION = """
    "{name}.last" = Transpose<perm = [0, 2, 3, 1]>("{source}")
    "{name}.padded" = Pad("{name}.last", "{name}.pads", "{zero_point}")
    "{name}.columns" = Gather<axis = 2>("{name}.padded", "{name}.column_indices")
    "{name}.patches" = Gather<axis = 1>("{name}.columns", "{name}.row_indices")
    "{name}.ordered" = Transpose<perm = [0, 1, 3, 2, 4, 5]>("{name}.patches")
    "{name}.rows" = Reshape("{name}.ordered", "{name}.row_shape")
    "{name}.products" = QLinearConv("{name}.rows", {parameters})
    "{name}.maps" = Reshape("{name}.products", "{name}.map_shape")
    "{name}" = Transpose<perm = [0, 3, 1, 2]>("{name}.maps")
"""


def lower_convolutions(fixed_graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent graph in which each int8 convolution is a dot product of contiguous rows (im2col).

    The generator's own loop tests the bounds of every product, which keeps a compiler from vectorizing it.
    """
    model = deepcopy(fixed_graph)
    graph, shapes = model.graph, get_tensor_shapes(model.graph)
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    del graph.node[:]
    for node in fixed_graph.graph.node:
        options = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        is_plain = options.get("group", 1) == 1 and options.get("auto_pad", b"NOTSET") == b"NOTSET"
        name = node.output[0]
        if (
            node.op_type != "QLinearConv"
            or not is_plain
            or len(shapes[name]) != 4
            or shapes[node.input[0]][2:] == [1, 1]
        ):
            graph.node.append(node)
            continue
        source, scale, zero_point, weight_name, weight_scale, _, *other_inputs = node.input
        weight = numpy_helper.to_array(tensors[weight_name])
        batch_size, channel_count, *output_sizes = shapes[name]
        row_indices, column_indices = (
            stride * np.arange(output_size)[:, None] + dilation * np.arange(kernel_size)
            for output_size, kernel_size, stride, dilation in zip(
                output_sizes,
                weight.shape[2:],
                options.get("strides", [1, 1]),
                options.get("dilations", [1, 1]),
                strict=True,
            )
        )
        top, left, bottom, right = options.get("pads", [0] * 4)
        integers = {
            f"{name}.pads": [0, top, left, 0, 0, bottom, right, 0],
            f"{name}.row_indices": row_indices,
            f"{name}.column_indices": column_indices,
            f"{name}.row_shape": [-1, weight[0].size, 1],
            f"{name}.map_shape": [batch_size, *output_sizes, channel_count],
        }
        row_weights = weight.transpose(0, 2, 3, 1).reshape(channel_count, -1, 1)
        # The weights are symmetric. One constant zero point, unlike one for each channel, is optimized away.
        append_constants(graph, integers, {}, {f"{name}.weight_rows": row_weights, f"{name}.zero": np.int8(0)})
        input_names = (scale, zero_point, f"{name}.weight_rows", weight_scale, f"{name}.zero", *other_inputs)
        parameters = ", ".join(f'"{input_name}"' for input_name in input_names)
        append_nodes(
            graph, _LOWERED_CONVOLUTION.format(name=name, source=source, zero_point=zero_point, parameters=parameters)
        )
    return fix_shapes(model)


def generate_network_source(fixed_graph: onnx.ModelProto) -> str:
    """Return C that defines `FUNCTION_NAME`, with the graph's input and outputs as its parameters."""
    from emx_onnx_cgen.compiler import Compiler, CompilerOptions
    from emx_onnx_cgen.errors import CompilerError

    # Thresholds of 0 keep every weight in the source, and every tensor off the heap.
    options = CompilerOptions(model_name=FUNCTION_NAME, large_temp_threshold_bytes=0, large_weight_threshold=0)
    try:
        source = Compiler(options).compile(fixed_graph)
    except CompilerError as error:
        raise ModelError(f"the C generator cannot convert this network ({error}); use --recipe embedded") from error
    # It rounds float32 values in double precision, which gives the same result, but which a Cortex-M4 emulates.
    source = re.sub(r"(?<!double )ref_scalar_f64_nearbyint\(", "nearbyintf(", source)
    source = re.sub(r"static inline double ref_scalar_f64_nearbyint\(.*?\n}\n", "", source, flags=re.DOTALL)
    return _share_tensor_memory(source)


def _share_tensor_memory(source: str) -> str:
    """Move the intermediate tensors, each of which the generator puts on the stack, into one static arena."""
    preamble, separator, function = source.rpartition(f"\nvoid {FUNCTION_NAME}(")
    byte_counts = {
        name: _TYPE_SIZES[type_name] * math.prod(map(int, re.findall(r"\d+", shape)))
        for type_name, name, shape in _DECLARATION.findall(function)
    }
    steps = [re.findall(r"\btmp\w+", line) for line in _DECLARATION.sub("", function).splitlines()]
    offsets, arena_size = plan_arena(byte_counts, steps)
    if not separator or not offsets:
        raise ModelError("the C generator's output has an unexpected form; install the version in constraints.txt")

    def format_pointer(declaration: re.Match[str]) -> str:
        type_name, name, shape = declaration.groups()
        row_shape = shape.partition("]")[2]
        return f"    {type_name} (*const {name}){row_shape} = (void *)&arena[{offsets[name] // 4}];\n"

    # int8_t is a character type, which may alias the floats.
    return (
        f"{preamble}\nstatic float arena[{arena_size // 4}];\n{separator}{_DECLARATION.sub(format_pointer, function)}"
    )
