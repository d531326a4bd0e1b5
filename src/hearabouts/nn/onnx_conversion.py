"""A torch module to an ONNX graph, and the count of its operations."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

import onnx
import onnx_ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hearabouts.execution.job import Job
from hearabouts.inference.runtime import ENERGIES
from hearabouts.nn.torch_flags import align_tf32_flags
from hearabouts.nn.torch_lock import acquire_torch_lock
from hearabouts.types import Energies


def trace_graph(module: nn.Module, windows: Energies, output_names: Sequence[str], job: Job) -> onnx.ModelProto:
    """Return `module` as a graph from any number of windows of energies. `windows` has two or more examples.

    Until `optimize_graph`, each tensor of the module's state is an initializer with the same name.
    """
    exporter_log = logging.getLogger("torch.onnx")
    with acquire_torch_lock(job), align_tf32_flags(), warnings.catch_warnings():
        # Hide the exporter's internal warnings, but not those about our own calls.
        warnings.filterwarnings("ignore", module=r"(?!hearabouts\b)")
        original_level = exporter_log.level
        exporter_log.setLevel(logging.ERROR)
        try:
            program = torch.onnx.export(
                module.eval(),
                (torch.from_numpy(windows[:2]),),
                input_names=[ENERGIES],
                output_names=output_names,
                dynamic_shapes=({0: "windows"},),
                verbose=False,
                optimize=False,
            )
        finally:
            exporter_log.setLevel(original_level)
    assert program is not None
    job.raise_if_cancelled()
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces would name the user's directories.
    NameFixPass()(program.model)  # A pretrained encoder's inner value can have the name of an output.
    return program.model_proto


def optimize_graph(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return `graph` with its constants folded, and batch normalization merged into the layers before it."""
    model = onnx_ir.from_proto(graph)
    onnxscript.optimizer.optimize_ir(model)
    ClearMetadataAndDocStringPass()(model)
    return onnx_ir.to_proto(model)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def count_macs(module: nn.Module, window: Energies) -> int:
    """Return the multiply-accumulates for one `window`, as DCASE counts them with torchinfo.

    That includes an addition for each output of a layer with a bias, and the weights of each normalization once.
    Unlike torchinfo, it also includes matrix products outside of layers.
    """
    extra_counts = []

    def count_extra_operations(layer: nn.Module, _inputs: object, output: torch.Tensor) -> None:
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
            extra_counts.append(0 if layer.bias is None else output.numel())
        else:
            extra_counts.append(count_parameters(layer))

    with torch.no_grad(), FlopCounterMode(display=False) as counter, ExitStack() as hooks:
        for layer in (layer for layer in module.modules() if next(layer.children(), None) is None):
            hooks.enter_context(layer.register_forward_hook(count_extra_operations))
        module(torch.from_numpy(window[None]))
    return counter.get_total_flops() // 2 + sum(extra_counts)
