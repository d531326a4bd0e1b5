"""The network of the `embedded` recipe."""

from typing import TYPE_CHECKING, override

from hearabouts.nn.config import InputShape, LayerWidth
from hearabouts.nn.networks.textured import TexturedNetwork, TextureWidth

if TYPE_CHECKING:
    from torch import nn

_PATCH_SIZES = ((4, 2), (2, 2))  # (bands, frames)


class Patchwise(TexturedNetwork, tag="patchwise", frozen=True):
    """Like `compact`, with convolutions on patches that do not overlap: a quarter of the operations, and no padding."""

    texture_width: TextureWidth = 64
    """The size of the texture branch's embedding. 0 removes the branch."""
    widths: tuple[LayerWidth, LayerWidth] = (16, 32)
    """The channels of the two convolutions on patches."""

    @override
    def build_convolutions(self, shape: InputShape) -> list[nn.Module]:
        from torch import nn

        def build_layer(
            in_channels: int, out_channels: int, size: tuple[int, int], stride: tuple[int, int]
        ) -> nn.Module:
            convolution = nn.Conv2d(in_channels, out_channels, size, stride, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))

        channel_count, band_count, width = shape.channel_count, shape.band_count, self.temporal_width
        layers = []
        for out_channels, size in zip(self.widths, _PATCH_SIZES, strict=True):
            layers.append(build_layer(channel_count, out_channels, size, size))
            channel_count, band_count = out_channels, band_count // size[0]
        layers.append(build_layer(channel_count, width, (band_count, 1), (1, 1)))
        return [*layers, build_layer(width, width, (1, 3), (1, 1))]
