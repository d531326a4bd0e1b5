"""The light CNN of Shim et al. (2021), table 1."""

from typing import TYPE_CHECKING, Literal, override

from hearabouts.nn.config import DropoutRate, InputShape, Network

if TYPE_CHECKING:
    from torch import nn

# Blocks 2 to 5: input and output channels, and whether the block ends in pooling and in batch normalization.
_BLOCKS = ((32, 48, True, True), (48, 64, True, False), (64, 32, False, True), (32, 32, True, False))
_EMBEDDING_SIZE = 80


class Lcnn(Network, tag="lcnn", frozen=True):
    """A CNN with max-feature-map activations, for scenes that sound alike."""

    attention: Literal["none", "se", "cbam", "se+cbam"] = "cbam"
    """The attention modules in each block."""
    dropout: DropoutRate = 0.5
    """The dropout rate before the dense layer."""

    @override
    def build_encoder(self, shape: InputShape) -> nn.Module:
        from torch import nn

        from hearabouts.nn.attention import build_attention_layers
        from hearabouts.nn.layers import MaxFeatureMap

        # Padding wider than the kernel makes oneDNN's convolution 20 times as slow, so it is a separate layer.
        layers = nn.Sequential(nn.ZeroPad2d((7, 7, 1, 1)), nn.Conv2d(shape.channel_count, 64, (7, 3)), MaxFeatureMap(2))
        for in_channels, out_channels, has_pooling, has_norm in _BLOCKS:
            layers.extend([nn.Conv2d(in_channels, 2 * in_channels, 1), MaxFeatureMap(), nn.BatchNorm2d(in_channels)])
            layers.append(nn.Conv2d(in_channels, 2 * out_channels, 3, padding=1))
            if attention_layers := build_attention_layers(self.attention, out_channels):
                pooling_layers = [nn.MaxPool2d(2, ceil_mode=True)] if has_pooling else []
                layers.extend([MaxFeatureMap(), *attention_layers, *pooling_layers])
            else:
                layers.append(MaxFeatureMap(2 if has_pooling else 1))
            if has_norm:
                layers.append(nn.BatchNorm2d(out_channels))
        # Conv_1 removes 4 bands and adds 12 frames, and the four poolings round up.
        position_count = -((shape.band_count - 4) // -16) * -((shape.frame_count + 12) // -16)
        dense_layer = nn.Linear(32 * position_count, 2 * _EMBEDDING_SIZE)
        return layers.extend([nn.Flatten(), nn.Dropout(self.dropout), dense_layer, MaxFeatureMap()])
