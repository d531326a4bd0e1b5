"""Building ONNX graphs from their text format."""

from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import numpy_helper


def append_nodes(graph: onnx.GraphProto, text: str) -> None:
    """Append the nodes that `text` lists in ONNX's text format."""
    graph.node.extend(onnx.parser.parse_graph(f"nodes () => () {{ {text} }}").node)


def append_constants(
    graph: onnx.GraphProto,
    integers: Mapping[str, object] = {},
    floats: Mapping[str, object] = {},
    typed_values: Mapping[str, ArrayLike] = {},
) -> None:
    """Append `integers` as int64, `floats` as float32, and `typed_values` in their own types."""
    arrays: dict[str, ArrayLike] = {name: np.array(value, np.int64) for name, value in integers.items()}
    arrays |= {name: np.array(value, np.float32) for name, value in floats.items()}
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in {**arrays, **typed_values}.items()
    )


def rename_tensors(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """Rename tensors in the nodes, the inputs and the outputs of `graph`."""
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
    for value in (*graph.input, *graph.output):
        value.name = new_names.get(value.name, value.name)
