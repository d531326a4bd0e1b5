"""The network of the `default` recipe."""

from typing import TYPE_CHECKING, override

from hearabouts.nn.config import InputShape, LayerWidth
from hearabouts.nn.networks.textured import TexturedNetwork

if TYPE_CHECKING:
    from torch import nn

_STRIDES = ((2, 2), (2, 2), (2, 1), (2, 2))  # (frequency, time)


class Compact(TexturedNetwork, tag="compact", frozen=True):
    """A small CNN beside texture statistics. The two branches make different errors, and their logits are averaged."""

    widths: tuple[LayerWidth, LayerWidth, LayerWidth, LayerWidth] = (16, 24, 32, 40)
    """The channels of the four strided convolutions."""

    @override
    def build_convolutions(self, shape: InputShape) -> list[nn.Module]:
        from torch import nn

        from hearabouts.nn.layers import build_conv_norm

        channel_count, band_count, width = shape.channel_count, shape.band_count, self.temporal_width
        layers: list[nn.Module] = []
        for out_channels, stride in zip(self.widths, _STRIDES, strict=True):
            layers += [build_conv_norm(channel_count, out_channels, stride=stride), nn.ReLU(inplace=True)]
            channel_count, band_count = out_channels, (band_count + 1) // 2
        layers += [nn.Conv2d(channel_count, width, (band_count, 1), bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        return [*layers, nn.Conv2d(width, width, (1, 3), padding=(0, 1), bias=False), nn.BatchNorm2d(width), nn.ReLU()]
