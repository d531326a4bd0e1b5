"""A network's encoder and heads behind the input scaling, as one torch module."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hearabouts.frontend.settings import FrontEnd
from hearabouts.inference.problem_types import SINGLE_LABEL, ProblemType
from hearabouts.nn.config import InputShape, Network, Scaling
from hearabouts.nn.scaling import InputScaling


class ClassifierOutput(NamedTuple):
    """What a classifier returns for a batch."""

    logits: Tensor
    """Shaped (examples, classes)."""
    embedding: Tensor
    """Shaped (examples, embedding size)."""


class Classifier(nn.Module):
    """From mel energies, shaped (examples, frames, bands), to logits and embeddings.

    Its subclasses take `class_count`, `head_count`, the `seconds` of a window and their network's settings.

    Attributes
    ----------
    scaling
        The module from energies to (examples, channels, bands, frames): the logarithm and the normalization.
    network
        The encoder on those, which the first paper calls the generator.
    heads
        The modules from the encoder's output to logits. MCD needs two.
    frontend, frame_count
        The settings of the energies, and the number of frames in a window.
    classes
        The labels of a saved model, and otherwise empty.
    """

    temperature: Tensor

    def __init__(
        self,
        network: Network,
        scaling: Scaling,
        frontend: FrontEnd,
        frame_count: int,
        class_count: int,
        head_count: int = 1,
    ) -> None:
        # The names of the submodules are the keys of saved weights.
        super().__init__()
        self.frontend, self.frame_count, band_count = frontend, frame_count, frontend.bands
        self.network_config = network
        self.classes: tuple[str, ...] = ()
        self.scaling = InputScaling(scaling, band_count)
        self.network = network.build_encoder(InputShape(self.scaling.channel_count, band_count, frame_count))
        with torch.no_grad():
            output = self.network.eval()(torch.zeros(1, self.scaling.channel_count, band_count, frame_count))
        self.network.train()
        self.encoder_output_shape = output.shape[1:]
        self.embedding_size, self.class_count = output.shape[1], class_count
        self.heads = nn.ModuleList(network.build_head(self.embedding_size, class_count) for _ in range(head_count))
        self.to(memory_format=torch.channels_last)
        self.register_buffer("temperature", torch.ones(()))
        self.problem: ProblemType = SINGLE_LABEL
        self.uses_bfloat16 = False

    @property
    def device(self) -> torch.device:
        return self.temperature.device

    def encode_energies(self, energies: Tensor) -> Tensor:
        """Return the encoder's output for `energies`, which each of `heads` takes."""
        return self.encode_inputs(self.scaling(energies))

    def encode_inputs(self, inputs: Tensor, layers: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return the output of the encoder, or of its `layers`, for scaled `inputs`.

        Only this step uses bfloat16. Heads and losses keep float32.
        """
        layers = self.network if layers is None else layers
        if not self.uses_bfloat16:
            return layers(inputs)
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return layers(inputs.to(torch.bfloat16, memory_format=torch.channels_last)).float()

    def compute_logits(self, encoder_output: Tensor) -> Tensor:
        """Return the mean of the heads' logits, before the temperature."""
        return torch.stack([head(encoder_output) for head in self.heads]).mean(0)

    def forward(self, energies: Tensor) -> ClassifierOutput:
        """Return the mean of the heads' logits, calibrated in a saved model, and the embeddings."""
        encoder_output = self.encode_energies(energies)
        return ClassifierOutput(self.compute_logits(encoder_output) / self.temperature, pool_embedding(encoder_output))


def pool_embedding(encoder_output: Tensor) -> Tensor:
    """Return a row for each example, also for an encoder that gives feature maps."""
    return encoder_output.mean((2, 3)) if encoder_output.ndim == 4 else encoder_output
