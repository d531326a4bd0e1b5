"""Attention over feature maps, for any convolutional network."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hearabouts.nn.layers import build_conv_norm

_REDUCTION_RATIO = 16


class SqueezeExcitation(nn.Module):
    """SE (Hu et al. 2018): a gain for each channel of (examples, `channel_count`, bands, frames), from their means."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.gate = _build_bottleneck(channel_count)

    def forward(self, maps: Tensor) -> Tensor:
        values = _flatten_positions(maps)
        return _unflatten_positions(values * self.gate(_compute_mean(values, 1)).sigmoid(), maps)


class CBAM(nn.Module):
    """Convolutional block attention (Woo et al. 2018): a gain for each channel, and then for each position.

    It keeps the shape (examples, `channel_count`, bands, frames).
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.gate = _build_bottleneck(channel_count)
        self.spatial = build_conv_norm(2, 1, kernel_size=7)

    def forward(self, maps: Tensor) -> Tensor:
        values = _flatten_positions(maps)
        if maps.is_cpu:  # There pooling is the faster way, whereas on CUDA it would take half of a training step.
            maxima = _flatten_positions(functional.max_pool2d(maps, maps.shape[2:]))
        else:
            maxima = values.max(1, keepdim=True).values
        values = values * (self.gate(_compute_mean(values, 1)) + self.gate(maxima)).sigmoid()
        pooled = torch.cat([values.max(2, keepdim=True).values, _compute_mean(values, 2)], 2)
        spatial_gains = _flatten_positions(self.spatial(_unflatten_positions(pooled, maps))).sigmoid()
        return _unflatten_positions(values * spatial_gains, maps)


def build_attention_layers(kind: str, channel_count: int) -> list[nn.Module]:
    """Return the layers for `kind`: `none`, `se`, `cbam` or `se+cbam`."""
    layer_types = {"se": SqueezeExcitation, "cbam": CBAM}
    return [layer_types[name](channel_count) for name in kind.split("+") if name != "none"]


def _build_bottleneck(channel_count: int) -> nn.Sequential:
    hidden_size = max(channel_count // _REDUCTION_RATIO, 1)
    return nn.Sequential(nn.Linear(channel_count, hidden_size), nn.ReLU(), nn.Linear(hidden_size, channel_count))


def _flatten_positions(maps: Tensor) -> Tensor:
    """Return (examples, positions, channels), which is a view of channels-last memory, for gradients too."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def _unflatten_positions(values: Tensor, reference_maps: Tensor) -> Tensor:
    return values.unflatten(1, reference_maps.shape[2:]).permute(0, 3, 1, 2)


def _compute_mean(values: Tensor, axis: int) -> Tensor:
    """Unlike the gradient of `Tensor.mean`, this one is not materialized at full size."""
    return values.sum(axis, keepdim=True, dtype=values.dtype) / values.shape[axis]
