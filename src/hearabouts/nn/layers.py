"""Single layers on feature maps shaped (examples, channels, bands, frames)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int | tuple[int, int] = 1, groups: int = 1
) -> nn.Sequential:
    """Return a convolution with "same" padding and no bias, followed by batch normalization."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class MapDropout(nn.Dropout):
    """Dropout for large maps. On a CPU, where random numbers are slow, each 64-bit draw serves four elements."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not self.p or not input.is_cpu:
            return super().forward(input)
        bits = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16).as_strided(input.shape, torch.empty_like(input).stride())
        return input * (draws >= int(self.p * 2**16) - 2**15).to(input.dtype).mul_(1 / (1 - self.p))


class MaxFeatureMap(nn.Module):
    """The element-wise maximum of the two halves of the channels (Wu et al. 2018), then max-pooling by `pool_size`.

    It takes (examples, channels, bands, frames), or (examples, features) if `pool_size` is 1.
    """

    def __init__(self, pool_size: int = 1) -> None:
        super().__init__()
        self.pool_size = pool_size

    def forward(self, maps: Tensor) -> Tensor:
        if maps.ndim == 4 and self.training:
            # In channels-last memory the halves are adjacent, so they can be viewed as two frames of half the depth.
            # One pooling then does both steps, and its gradient is far cheaper than that of `maximum`.
            example_count, channel_count, band_count, frame_count = maps.shape
            view = maps.permute(0, 2, 3, 1).reshape(example_count, band_count, 2 * frame_count, channel_count // 2)
            return functional.max_pool2d(view.permute(0, 3, 1, 2), (self.pool_size, 2 * self.pool_size), ceil_mode=True)
        if self.pool_size > 1:
            maps = functional.max_pool2d(maps, self.pool_size, ceil_mode=True)
        return torch.maximum(*maps.chunk(2, 1))


class MeanMaxPool(nn.Module):
    """Each channel's mean over all positions, followed by each channel's maximum."""

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps.mean((2, 3)), maps.amax((2, 3))], 1)
