"""CP-Mobile (Schmid et al. 2023)."""

from typing import TYPE_CHECKING, override

from hearabouts.nn.config import InputShape, Network

if TYPE_CHECKING:
    from torch import nn

# Input, hidden and output channels, and the stride in frequency and time.
_BLOCKS = (
    (32, 64, 32, (1, 1)),
    (32, 64, 32, (1, 1)),
    (32, 64, 32, (1, 2)),
    (32, 64, 56, (2, 1)),
    (56, 120, 56, (1, 1)),
    (56, 120, 104, (1, 1)),
)


class CpMobile(Network, tag="cp-mobile", frozen=True):
    """CP-Mobile at the size of the DCASE 2024 baseline."""

    @override
    def build_encoder(self, shape: InputShape) -> nn.Module:
        from torch import nn

        from hearabouts.nn.blocks import InvertedResidual
        from hearabouts.nn.layers import build_conv_norm

        layers = nn.Sequential()
        for in_channels, out_channels in ((shape.channel_count, 8), (8, 32)):
            layers.extend([build_conv_norm(in_channels, out_channels, stride=2), nn.ReLU(inplace=True)])
        return layers.extend(InvertedResidual(*block) for block in _BLOCKS).apply(_initialize_weights)

    @override
    def build_head(self, embedding_size: int, class_count: int) -> nn.Module:
        from torch import nn

        from hearabouts.nn.layers import build_conv_norm

        projection = build_conv_norm(embedding_size, class_count, kernel_size=1).apply(_initialize_weights)
        return nn.Sequential(projection, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _initialize_weights(layer: nn.Module) -> None:
    from torch import nn

    if isinstance(layer, nn.Conv2d):
        nn.init.kaiming_normal_(layer.weight, mode="fan_out")
