"""Base classes for networks and methods, and the settings of the modules in `nn`. Nothing here imports torch.

Field names are keys of recipes and of saved models' cards, so renaming one changes the model format.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from msgspec import Meta, Struct

from hearabouts.encoders.base import PublicEncoder
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import PositiveFloat

if TYPE_CHECKING:
    from torch import nn

type LayerWidth = Annotated[int, Meta(ge=1, le=2048)]
type DropoutRate = Annotated[float, Meta(ge=0, lt=1)]


class ComponentConfig(Struct, frozen=True, forbid_unknown_fields=True, tag_field="name"):
    """A network or a method. Its fields are its settings, and each needs a default."""

    @classmethod
    def is_builtin(cls) -> bool:
        return cls.__module__.partition(".")[0] == "hearabouts"

    @classmethod
    def get_name(cls) -> str:
        """Return the name that selects this class in a recipe: its tag if it is built in, or else `module:Class`."""
        return str(cls.__struct_config__.tag) if cls.is_builtin() else f"{cls.__module__}:{cls.__qualname__}"

    def list_input_paths(self) -> list[str]:
        """Return the files that this component reads, which no output may replace."""
        return []

    def describe_inputs(self) -> object:
        """Return JSON data that changes with the content of the files that this component reads, as a cache key."""
        return None

    def resolve_paths(self) -> Self:
        """Return a copy with absolute paths, for workers with another working directory."""
        return self

    def strip_paths(self) -> Self:
        """Return a copy whose paths have no directories, for the card of a model that may be shared."""
        return self


@dataclass(frozen=True)
class InputShape:
    """The shape of one example after scaling: (`channel_count`, `band_count`, `frame_count`)."""

    channel_count: int
    band_count: int
    frame_count: int


class Network(ComponentConfig, frozen=True):
    """An architecture: an encoder and a head, which the first paper calls the generator G and the classifier F."""

    has_frozen_encoder: ClassVar[bool] = False
    """Whether the encoder is that of `load_public_encoder`. Only the head is then fitted, by the method `probe`."""

    def build_encoder(self, shape: InputShape) -> nn.Module:
        """Return new layers from (examples, channels, bands, frames) to (examples, embedding size).

        They may instead give feature maps for `build_head`'s layers. The embedding is then their mean over positions.
        """
        raise NotImplementedError(f"{self.get_name()} must define build_encoder(self, shape)")

    def build_head(self, embedding_size: int, class_count: int) -> nn.Module:
        """Return new layers from the encoder's output to logits. The default is one linear layer."""
        from torch import nn

        return nn.Linear(embedding_size, class_count)

    def select_statistics_layer(self, encoder: nn.Module) -> nn.Module | None:
        """Return a layer of `encoder` whose output, one row for each example, does not depend on any trained weight.

        The detector of unknown sound is fitted on that output. The default is None, for a model without a detector.
        """
        return None

    def load_public_encoder(self) -> PublicEncoder:
        """Return the pretrained encoder, which a network with `has_frozen_encoder` has instead of `build_encoder`."""
        raise NotImplementedError(f"{self.get_name()} must define load_public_encoder(self)")

    def select_frontend(self, frontend: FrontEnd) -> FrontEnd:
        """Return the front end to train with, given the recipe's `frontend`."""
        return frontend


class Scaling(Struct, frozen=True, forbid_unknown_fields=True):
    """The steps from mel energies to the network's input, in the order of the fields."""

    square: bool = False
    """Square the energies, which gives a front end of magnitudes the scale of power."""
    remove_level: bool = False
    """Divide each window by its mean energy, so that the recording level has no effect."""
    log: bool = True
    """Take the natural logarithm."""
    floor: PositiveFloat = 1e-5
    """Added to the energies before the logarithm."""
    standardise: Literal["none", "training_set", "window"] = "none"
    """The data over which each band is scaled to zero mean and unit variance."""
    contrast: bool = False
    """Add a second channel with each band's mean removed."""
