"""A model's head: from the encoder's output for each window to logits and probabilities, in NumPy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
import safetensors.numpy
from msgspec import Meta, Struct

from hearabouts.inference.problem_types import PROBLEM_TYPES, ProblemName, ProblemType
from hearabouts.types import FloatArray


class HeadConfig(Struct, frozen=True):
    """The part of a head that the model card holds."""

    problem: ProblemName = "single_label"
    input: Literal["embedding", "logits"] = "embedding"
    """The encoder output that the head reads. With `logits`, the classifier's layers are inside the encoder."""
    temperature: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0


@dataclass(frozen=True, eq=False)
class Head:
    """Computes `(inputs @ weight + bias) / temperature`, and then the activation of its problem type."""

    config: HeadConfig
    weight: FloatArray | None = None
    """Shaped (embedding size, classes), in its storage precision. None if the head reads logits."""
    bias: FloatArray | None = None

    def __post_init__(self) -> None:
        if self.weight is None or self.bias is None:
            if self.config.input != "logits":
                raise ValueError("a head on the embedding needs weight and bias")
        elif self.weight.ndim != 2 or self.weight.shape[1:] != self.bias.shape:
            raise ValueError(f"weight shaped {self.weight.shape} does not match bias shaped {self.bias.shape}")

    @classmethod
    def from_safetensors(cls, config: HeadConfig, content: bytes) -> Self:
        """Return the head whose `to_safetensors` gave `content`."""
        return cls(config, **safetensors.numpy.load(content)) if content else cls(config)

    def to_safetensors(self) -> bytes:
        """Return `weight` and `bias`, or no bytes for a head that has neither."""
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in self.tensors.items()}
        return safetensors.numpy.save(tensors) if tensors else b""

    @property
    def tensors(self) -> dict[str, FloatArray]:
        return {} if self.weight is None or self.bias is None else {"weight": self.weight, "bias": self.bias}

    @property
    def problem(self) -> ProblemType:
        return PROBLEM_TYPES[self.config.problem]

    def compute_logits(self, inputs: FloatArray) -> FloatArray:
        """Return calibrated logits shaped (windows, classes), for the encoder output that `config.input` names."""
        logits = inputs.astype(np.float64)
        if self.tensors:
            logits = logits @ self._float64_weight + self.tensors["bias"]
        return logits / self.config.temperature

    @cached_property
    def _float64_weight(self) -> FloatArray:
        return self.tensors["weight"].astype(np.float64)
