"""The base of the networks that have a convolutional branch beside texture statistics."""

from typing import TYPE_CHECKING, Annotated, override

from msgspec import Meta

from hearabouts.nn.config import DropoutRate, InputShape, LayerWidth, Network
from hearabouts.types import Fraction

if TYPE_CHECKING:
    from torch import nn

type TextureWidth = Annotated[int, Meta(ge=0, le=2048)]


class TexturedNetwork(Network, frozen=True):
    """The two branches make different errors, and their logits are averaged."""

    temporal_width: LayerWidth = 48
    """The channels of the convolution across all bands, and of the one along time."""
    dropout: DropoutRate = 0.2
    """The dropout rate on the CNN's embedding."""
    masks: Fraction = 0.2
    """The maximum width of SpecAugment's masks on the CNN's input, as a fraction of the bands and of the frames."""
    texture_width: TextureWidth = 40
    """The size of the texture branch's embedding. 0 removes the branch."""

    def build_convolutions(self, shape: InputShape) -> list[nn.Module]:
        """Return the layers from the scaled input to maps with `temporal_width` channels."""
        raise NotImplementedError

    @override
    def build_encoder(self, shape: InputShape) -> nn.Module:
        from torch import nn

        from hearabouts.nn.augmentation import SpecAugment
        from hearabouts.nn.blocks import Branches
        from hearabouts.nn.layers import MeanMaxPool
        from hearabouts.nn.texture import build_texture_branch

        texture_branches = [build_texture_branch(shape, self.texture_width)] if self.texture_width else []
        # Only this branch is masked, since a mask's edges would dominate the texture statistics.
        layers = [SpecAugment(self.masks), *self.build_convolutions(shape), MeanMaxPool(), nn.Dropout(self.dropout)]
        return Branches(nn.Sequential(*layers), *texture_branches)

    @override
    def build_head(self, embedding_size: int, class_count: int) -> nn.Module:
        from hearabouts.nn.blocks import BranchHeads

        return BranchHeads([size for size in (2 * self.temporal_width, self.texture_width) if size], class_count)

    @override
    def select_statistics_layer(self, encoder: nn.Module) -> nn.Module | None:
        return encoder.get_submodule("1.0") if self.texture_width else None
