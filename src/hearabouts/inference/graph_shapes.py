"""The shapes of the tensors in an ONNX graph, and the memory that running it takes. Prediction does not need them."""

import math
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from hearabouts.inference.runtime import start_session

_ALIGNMENT_BYTES = 16


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` without constant subgraphs and unused tensors, still in standard operators."""
    with TemporaryDirectory() as directory:
        start_session(model.SerializeToString(), path := Path(directory, "folded.onnx"))
        folded_model = onnx.load(path)
    opsets = [opset for opset in folded_model.opset_import if not opset.domain]
    del folded_model.opset_import[:], folded_model.graph.value_info[:]
    folded_model.opset_import.extend(opsets)
    return folded_model


def fix_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` for exactly one window, with the shape of every tensor in `value_info`."""
    model = deepcopy(model)
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return onnx.shape_inference.infer_shapes(fold_constants(model))


def get_tensor_shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """Return the shapes of the inputs, outputs and intermediate tensors of a result of `fix_shapes`."""
    values = (*graph.input, *graph.output, *graph.value_info)
    return {value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in values}


def count_activation_bytes(graph: onnx.GraphProto) -> int:
    """Return the size of the `plan_arena` for the intermediate tensors of a result of `fix_shapes`."""
    shapes, constant_names = get_tensor_shapes(graph), {tensor.name for tensor in graph.initializer}
    byte_counts = {
        value.name: math.prod(shapes[value.name])
        * onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).itemsize
        for value in graph.value_info
        if value.name not in constant_names
    }
    return plan_arena(byte_counts, [[*node.input, *node.output] for node in graph.node])[1]


def plan_arena(byte_counts: Mapping[str, int], steps: Sequence[Collection[str]]) -> tuple[dict[str, int], int]:
    """Return an offset for each buffer, and their total size, given the names of the buffers that each step uses.

    Buffers share memory unless their lifetimes overlap. The largest is placed first, each at the lowest free offset.
    """
    lifetimes: dict[str, tuple[int, int]] = {}
    for index, names in enumerate(steps):
        lifetimes |= {name: (lifetimes.get(name, (index,))[0], index) for name in names if name in byte_counts}
    extents: dict[str, tuple[int, int]] = {}
    for name in sorted(lifetimes, key=lambda name: -byte_counts[name]):
        (first, last), offset = lifetimes[name], 0
        size = -(-byte_counts[name] // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        live_names = (other for other in extents if lifetimes[other][0] <= last and first <= lifetimes[other][1])
        for start, end in sorted(map(extents.__getitem__, live_names)):
            if offset + size > start:
                offset = max(offset, end)
        extents[name] = (offset, offset + size)
    return {name: start for name, (start, _) in extents.items()}, max((end for _, end in extents.values()), default=0)
