"""Residual blocks, and parallel branches with their heads. Attribute names are keys of saved weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hearabouts.nn.attention import build_attention_layers
from hearabouts.nn.layers import build_conv_norm


class BasicBlock(nn.Module):
    """The residual block of He et al. (2016), with `attention` on the residual path."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, attention: str) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            build_conv_norm(in_channels, out_channels, stride=stride),
            nn.ReLU(inplace=True),
            build_conv_norm(out_channels, out_channels),
            *build_attention_layers(attention, out_channels),
        )
        keeps_shape = stride == 1 and in_channels == out_channels
        self.shortcut = nn.Identity() if keeps_shape else build_conv_norm(in_channels, out_channels, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.residual(maps) + self.shortcut(maps)).relu_()


class InvertedResidual(nn.Module):
    """CP-Mobile's block: expansion, depthwise convolution and projection, with a shortcut if the width is kept."""

    def __init__(self, in_channels: int, hidden_channels: int, out_channels: int, stride: tuple[int, int]) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_norm(in_channels, hidden_channels, kernel_size=1),
            nn.ReLU(inplace=True),
            build_conv_norm(hidden_channels, hidden_channels, stride=stride, groups=hidden_channels),
            nn.ReLU(inplace=True),
            build_conv_norm(hidden_channels, out_channels, kernel_size=1),
        )
        self.shortcut: nn.Module | None = None
        if in_channels == out_channels:
            self.shortcut = nn.Identity() if stride == (1, 1) else nn.AvgPool2d(3, stride, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        output = self.body(maps)
        return (output if self.shortcut is None else output.add_(self.shortcut(maps))).relu_()


class Branches(nn.Sequential):
    """Modules that receive the same input, and whose embeddings are concatenated."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.cat([branch(input).float() for branch in self], 1)


class BranchHeads(nn.Module):
    """A linear layer for each branch. Training gets (branches, examples, classes), and evaluation their mean.

    Each branch has its own loss, because with a loss on the mean the fastest branch would dominate the others.
    """

    def __init__(self, embedding_sizes: Sequence[int], class_count: int) -> None:
        super().__init__()
        self._embedding_sizes = list(embedding_sizes)
        self.layers = nn.ModuleList(nn.Linear(size, class_count) for size in embedding_sizes)

    def forward(self, embedding: Tensor) -> Tensor:
        embeddings = embedding.split(self._embedding_sizes, 1)
        logits = torch.stack([layer(inputs) for layer, inputs in zip(self.layers, embeddings, strict=True)])
        return logits if self.training else logits.mean(0)
