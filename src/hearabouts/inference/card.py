"""The model card: a model's metadata. Its field names are the keys of `card.json`, so they are part of the format."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hearabouts.frontend.settings import FrontEnd
from hearabouts.inference.detector import DetectorConfig
from hearabouts.inference.head import HeadConfig
from hearabouts.text import make_name_key

FORMAT_VERSION = 2
MAX_SPECIALIST_COUNT = 100

_FrameCount = Annotated[int, Meta(ge=1, le=100_000)]


class Windowing(Struct, frozen=True):
    """The length of a window and the hop between windows, both in frames."""

    frames: _FrameCount
    hop: _FrameCount
    keep_silence: bool
    """Whether frames of digital silence reach the network. Otherwise they are dropped."""

    def __post_init__(self) -> None:
        if self.hop > self.frames:
            raise ValueError(f"windowing.hop ({self.hop}) must not exceed windowing.frames ({self.frames})")


class Validation(Struct, frozen=True):
    """Metrics on the validation clips, at the epoch whose weights were kept."""

    clips: int
    accuracy: float
    log_loss: float
    epoch: int


class Calibration(Struct, frozen=True):
    """The temperature that minimized the log loss on this number of held-out clips, under simulated devices."""

    clips: int
    temperature: float


class Adapted(Struct, frozen=True):
    device: str
    clips: int
    labelled_clips: int
    how: Literal["tuned", "equalised"]
    original_devices: tuple[str, ...] = ()
    """The devices of the training before adaptation, which `evaluate` does not count as unseen."""


class Card(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    """Of the file that the model was read from. Saving always writes the current format."""
    hearabouts_version: str
    recipe: str
    classes: Annotated[tuple[str, ...], Meta(min_length=1)]
    devices: tuple[str, ...]
    parameters: int
    parameter_bytes: int
    """The stored size of the tensors of the encoder, the head and the detector."""
    macs_per_second: int
    """For each second of a long recording, with the overlap of windows."""
    macs_per_window: int
    frontend: FrontEnd
    windowing: Windowing
    head: HeadConfig
    seed: int
    epochs: int
    training_clips: int
    unreadable_clips: int
    validation: Validation | None
    calibration: Calibration | None
    settings: dict[str, Any]
    """The whole recipe."""
    detector: DetectorConfig | None = None
    adapted: Adapted | None = None
    initialized_from: str | None = None
    """The digest of the model that the training continued from."""
    encoder_credit: str | None = None
    """A public encoder's name, publisher and license."""
    specialists: Annotated[tuple[str, ...], Meta(max_length=MAX_SPECIALIST_COUNT)] = ()
    """The devices that have a model of their own in this file."""
    learning_curve: tuple[dict[str, float], ...] = ()
    """The metrics of the epochs, averaged into at most 100 points."""
    training_checksums: tuple[int, ...] = ()
    """Of the features of training clips that have no fingerprint."""
    training_fingerprints: bytes = b""
    """Records of `data.fingerprints`. By these and the checksums, `evaluate` recognizes training clips."""

    @property
    def is_multi_label(self) -> bool:
        return self.head.problem == "multi_label"

    def __post_init__(self) -> None:
        if len(self.classes) < 2 and not self.is_multi_label:
            raise ValueError("classes must have two names or more")
        name_keys = {make_name_key(name) for name in self.classes}
        if "" in name_keys:
            raise ValueError("classes must not contain an empty name")
        if len(name_keys) < len(self.classes):
            raise ValueError("classes must not contain one name twice, in any case or spelling")
