"""The typed settings of a recipe. The defaults are no augmentation and a constant learning rate.

Field names are keys of recipes and of saved models' cards, so renaming one changes the model format.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from hearabouts.frontend.settings import FrontEnd
from hearabouts.nn.config import Network, Scaling
from hearabouts.nn.networks.compact import Compact
from hearabouts.simulation.settings import Simulation
from hearabouts.training.methods.base import Method, Supervised
from hearabouts.types import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt

type Accelerator = Literal["auto", "cpu", "cuda", "mps"]
type _MaskWidth = Annotated[int, Meta(ge=0, le=100_000)]


class Windows(Struct, frozen=True, forbid_unknown_fields=True):
    """How recordings are cut into the network's inputs."""

    seconds: Annotated[float, Meta(ge=0.25, le=60)] = 5.0
    """The length of a window. It is reduced to that of the median training clip, if that is shorter."""
    overlap: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    """The overlap of the windows whose probabilities prediction averages, as a fraction."""
    keep_silence: bool = False
    """Pass digital silence to the network, as published systems do. Padding can then become evidence of a class."""


class Augmentation(Struct, frozen=True, forbid_unknown_fields=True):
    """Random changes to the training examples."""

    time_roll: bool = False
    """Let a crop start anywhere, and wrap around the end of its example."""
    time_stretch: Fraction = 0.0
    """The maximum change of a crop's speed, in octaves."""
    band_shift: Annotated[int, Meta(ge=0, le=16)] = 0
    """The maximum shift of a crop up or down, in bands."""
    swap_silence: bool = False
    """Give each example the digital silence of another. Otherwise it has none, unless `windows.keep_silence` is set."""
    simulation: Simulation = Simulation()
    """Random recording devices."""
    mixstyle: Fraction = 0.0
    """The fraction of batches that get Freq-MixStyle."""
    mixstyle_alpha: PositiveFloat = 0.3
    """The parameter of the Beta distribution of Freq-MixStyle's weights."""
    mixup_alpha: NonNegativeFloat = 0.0
    """The parameter of the Beta distribution of mixup's weights. 0 disables mixup."""
    mask_bands: _MaskWidth = 0
    """The maximum width of SpecAugment's frequency mask, in bands."""
    mask_frames: _MaskWidth = 0
    """The maximum width of SpecAugment's time mask, in frames."""
    mask_energies: bool = False
    """Apply these masks to the mel energies, before scaling and Freq-MixStyle. Otherwise they come after both."""


class Schedule(Struct, frozen=True, forbid_unknown_fields=True):
    """The optimization, the selection of weights, and the hardware."""

    epochs: PositiveInt | Literal["auto"] = "auto"
    """With `auto`, the number of steps grows with the square root of the number of examples."""
    effort: PositiveFloat = 1.0
    """Multiplies the number of steps that `auto` gives."""
    batch_size: Annotated[int, Meta(ge=2, le=4096)] = 32
    """The number of examples in each step, over all processes."""
    balance_classes: bool = False
    """Sample all classes equally often."""
    optimiser: Literal["adam", "adamw", "sgd"] = "adam"
    """`sgd` has a Nesterov momentum of 0.9."""
    learning_rate: PositiveFloat = 1e-3
    """The maximum learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled for `adamw`, and an L2 penalty otherwise."""
    shape: Literal["constant", "one_cycle", "restarts"] = "constant"
    """The learning rate over time. `one_cycle` is a linear warm-up and a cosine decay; `restarts` repeats the decay."""
    restart_epochs: PositiveInt = 80
    """The period of `restarts`."""
    label_smoothing: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    """The weight of the uniform distribution in each label."""
    validation: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    """The fraction of the training clips that is held out, by group, if the data set has no validation split."""
    keep: Literal["last", "best"] = "last"
    """Which epoch's weights are saved. `best` has the highest validation accuracy."""
    calibrate: bool = False
    """Fit the confidence to held-out clips under simulated devices."""
    train_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """The fraction of each class's training clips from each device that is used. Smaller subsets nest in larger."""
    specialists: bool = False
    """Also fine-tune a copy for each training device, and keep these specialists in the model file."""
    accelerator: Accelerator = "auto"
    """`auto` uses a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the encoder in training. `auto` uses bfloat16 where the hardware supports it."""
    storage: Literal["float32", "float16"] = "float32"
    """The precision of the saved weights."""


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    """All settings of a training. Get one from `hearabouts.load_recipe`."""

    name: str
    frontend: FrontEnd = FrontEnd()
    windows: Windows = Windows()
    scaling: Scaling = Scaling()
    network: Network = msgspec.field(default_factory=Compact)
    method: Method = msgspec.field(default_factory=Supervised)
    augmentation: Augmentation = Augmentation()
    schedule: Schedule = Schedule()

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON data, with a dictionary for each section."""
        sections = msgspec.json.decode(msgspec.json.encode(self))
        sections["network"]["name"], sections["method"]["name"] = self.network.get_name(), self.method.get_name()
        return sections

    def to_toml(self) -> str:
        """Return the settings as the text of a recipe file."""
        return msgspec.toml.encode(self.to_dict()).decode()

    def list_input_paths(self) -> list[str]:
        """Return the files that the network and the method read, such as teachers."""
        return [*self.network.list_input_paths(), *self.method.list_input_paths()]
