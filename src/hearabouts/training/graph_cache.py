"""Traced ONNX graphs in the cache, without their weights. Tracing takes seconds, and depends only on the layers."""

import gzip
import zlib
from collections.abc import Callable
from contextlib import suppress

import onnx
from torch import nn

from hearabouts.errors import HearaboutsError
from hearabouts.storage.cache import Cache, compute_digest
from hearabouts.storage.files import atomic_write
from hearabouts.training.model_cache import describe_code


def load_or_trace_graph(
    module: nn.Module, description: object, trace_module: Callable[[], onnx.ModelProto], cache: Cache
) -> onnx.ModelProto:
    """Return the unoptimized graph from `trace_module`, or an earlier one with the weights of `module`.

    `description` is JSON data with all that determines the graph, other than the layers and the code.
    """
    weights = module.state_dict()
    layers = [repr(module), {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in weights.items()}]
    digest = compute_digest([describe_code(uses_torch=True), layers, description])
    path = cache.get_entry_path("graphs", f"{digest}.gz")
    try:
        graph = onnx.load_from_string(gzip.decompress(path.read_bytes()))  # gzip has a checksum.
        path.touch()
    except OSError, EOFError, zlib.error:
        graph = None
    if graph is None or not graph.graph.node:
        graph = trace_module()
        for tensor in graph.graph.initializer:
            if tensor.name in weights:
                tensor.ClearField("raw_data")
        # A full or read-only cache must not fail a finished training.
        with suppress(OSError, HearaboutsError), atomic_write(path) as file:
            file.write(gzip.compress(graph.SerializeToString()))
    for tensor in graph.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name].numpy(), tensor.name))
    return graph
