"""Batch normalization over the batches of all ranks. PyTorch's SyncBatchNorm cannot run on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hearabouts.training.distributed import all_gather_rows, get_world_size

_BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d


@contextmanager
def synchronize_batch_norm(module: nn.Module) -> Iterator[None]:
    """Share the batch statistics of `module` within the block. Otherwise accuracy would fall with more processes."""
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm) and get_world_size() > 1]
    for layer in layers:
        vars(layer)["forward"] = partial(_normalize_across_ranks, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _normalize_across_ranks(layer: Any, values: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, values)
    local_count = values.numel() // layer.num_features
    total_count = local_count * get_world_size()
    mean, variance, ones, zeros = (torch.full_like(layer.running_mean, value) for value in (0, 0, 1, 0))
    with torch.no_grad():
        functional.batch_norm(values, mean, variance, training=True, momentum=1.0)  # the fastest kernel for moments
        means, variances = all_gather_rows(torch.stack([mean, variance * (1 - 1 / local_count)])[None]).unbind(1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * total_count / (total_count - 1), layer.momentum)
        layer.num_batches_tracked += 1
    affine_parameters = (layer.weight, layer.bias) if layer.affine else (ones, zeros)
    weight, bias = _StatisticsGradient.apply(values, *affine_parameters, mean, variance, total_count, layer.eps)
    return functional.batch_norm(values, mean, variance, weight, bias, eps=layer.eps)


class _StatisticsGradient(torch.autograd.Function):
    """Adds the gradient that reaches the values through the mean and the variance.

    It follows from all ranks' gradients for the weight and the bias (Ioffe and Szegedy 2015), so those pass through it.
    """

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor, *statistics: Any) -> tuple[Tensor, Tensor]:
        context.save_for_backward(values, weight)
        context.statistics = statistics
        return weight.clone(), bias.clone()

    @staticmethod
    def backward(context: Any, *affine_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), (mean, variance, count, eps) = context.saved_tensors, context.statistics
        total_gradients = all_gather_rows(torch.stack(affine_gradients)[None]).sum(0)
        slope, offset = total_gradients * -weight * (variance + eps).rsqrt() / count
        values_gradient = functional.batch_norm(values, mean, variance, slope, offset, eps=eps)
        return values_gradient, *affine_gradients, None, None, None, None
