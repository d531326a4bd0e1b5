"""The baseline CNN of DCASE 2019 task 1."""

from typing import TYPE_CHECKING, override

from hearabouts.nn.config import DropoutRate, InputShape, Network

if TYPE_CHECKING:
    from torch import nn


class Dcase2019(Network, tag="dcase2019", frozen=True):
    """Two 7 x 7 convolutions, and a head with one hidden layer."""

    batch_norm: bool = True
    """Normalize after each convolution. The domain adaptation recipes do not."""
    dropout: DropoutRate = 0.3
    """The dropout rate after each pooling and after the hidden layer."""

    @override
    def build_encoder(self, shape: InputShape) -> nn.Module:
        from torch import nn

        from hearabouts.nn.layers import MapDropout

        layers, pool_sizes = nn.Sequential(), [(5, 5), (min(4, shape.band_count // 5), shape.frame_count // 5)]
        for in_channels, out_channels, pool_size in zip((shape.channel_count, 32), (32, 64), pool_sizes, strict=True):
            layers.append(nn.Conv2d(in_channels, out_channels, 7, padding=3))
            if self.batch_norm:
                layers.append(nn.BatchNorm2d(out_channels))
            # Max-pooling and ReLU commute, and this order gives the ReLU far fewer values.
            layers.extend([nn.MaxPool2d(pool_size), nn.ReLU(), MapDropout(self.dropout)])
        return layers.append(nn.Flatten())

    @override
    def build_head(self, embedding_size: int, class_count: int) -> nn.Module:
        from torch import nn

        hidden_layer = nn.Linear(embedding_size, 100)
        return nn.Sequential(hidden_layer, nn.ReLU(), nn.Dropout(self.dropout), nn.Linear(100, class_count))
