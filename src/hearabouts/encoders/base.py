"""The interface of a public pretrained encoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd


@dataclass(frozen=True)
class EncoderGraph:
    """A frozen encoder for windows of one length."""

    graph: bytes
    """ONNX from `energies` to `embedding`. The embedding must not depend on the level of the energies."""
    parameter_count: int
    mac_count: int
    """The multiply-accumulates of the convolutions and dense layers, for one window."""
    license_text: str
    """The terms of the weights. Its first line names the encoder, its publisher and the license."""
    layer_count: int
    """The number of layers whose statistics, all of one size, the embedding starts with."""
    spectrum_size: int = 0
    """The number of values after those, which describe the mean spectrum."""


class PublicEncoder(ABC):
    """A pretrained network that is not part of hearabouts. Any method may download it."""

    @abstractmethod
    def load_frontend(self) -> FrontEnd:
        """Return the front end whose energies the graph takes."""

    @abstractmethod
    def describe_weights(self) -> object:
        """Return JSON data that changes with the weights, as a cache key."""

    @abstractmethod
    def build_graph(self, frame_count: int, job: Job) -> EncoderGraph:
        """Return the encoder for windows of `frame_count` frames."""
