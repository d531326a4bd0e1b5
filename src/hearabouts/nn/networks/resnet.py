"""The ResNet that Shim et al. (2021) compare with."""

from typing import TYPE_CHECKING, Literal, override

from hearabouts.nn.config import InputShape, LayerWidth, Network

if TYPE_CHECKING:
    from torch import nn


class Resnet(Network, tag="resnet", frozen=True):
    """A reconstruction of the second paper's ResNet, of which only the depths and widths are known."""

    attention: Literal["none", "se", "cbam", "se+cbam"] = "none"
    """The attention modules in each block."""
    blocks: tuple[LayerWidth, LayerWidth, LayerWidth] = (3, 4, 6)
    """The number of blocks in each stage."""
    widths: tuple[LayerWidth, LayerWidth, LayerWidth] = (16, 32, 64)
    """The channels of each stage."""

    @override
    def build_encoder(self, shape: InputShape) -> nn.Module:
        from torch import nn

        from hearabouts.nn.blocks import BasicBlock
        from hearabouts.nn.layers import build_conv_norm

        channel_count = self.widths[0]
        layers = nn.Sequential(build_conv_norm(shape.channel_count, channel_count, 7, stride=2), nn.ReLU(inplace=True))
        for stage_index, (block_count, width) in enumerate(zip(self.blocks, self.widths, strict=True)):
            for block_index in range(block_count):
                stride = 2 if stage_index and not block_index else 1
                layers.append(BasicBlock(channel_count, width, stride, self.attention))
                channel_count = width
        return layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
