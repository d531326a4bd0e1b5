"""A model's detector of unknown sound: from an encoder output to outlier scores, and from those to a p-value."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, Self

import numpy as np
import safetensors.numpy
from msgspec import Struct

from hearabouts.types import FloatArray, Fraction

MIN_DISTANCE = 1e-6
DURATION_RATIO = 4.0
"""Each row of `Detector.quantiles` is for sound this many times shorter than the previous row's."""


class DetectorConfig(Struct, frozen=True):
    """The part of a detector that the model card holds."""

    input: Literal["embedding", "statistics"]
    """The encoder output that the detector reads."""
    threshold: Fraction
    """The in-distribution score below which sound is unknown."""
    outlier_classes: tuple[str, ...] = ()
    """The classes of other sound, such as `other`. They keep their label whatever the score."""


@dataclass(frozen=True, eq=False)
class Detector:
    """With `x = inputs * scale`, a window's outlier score is `min(x @ weight + bias) + distance_weight * log(d)`.

    `d` is the mean squared difference between `x` and the nearest of `centers`.
    """

    scale: FloatArray
    centers: FloatArray
    weight: FloatArray
    bias: FloatArray
    distance_weight: FloatArray
    quantiles: FloatArray
    """The outlier scores of held-out known sound, shaped (durations, quantiles). The first row is for whole windows."""

    def __post_init__(self) -> None:
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        expected_shapes = {
            "scale": (self.scale.size,),
            "centers": (len(self.centers), self.scale.size),
            "weight": (self.scale.size, self.bias.size),
            "bias": (self.bias.size,),
            "distance_weight": (1,),
            "quantiles": (len(self.quantiles), self.quantiles.shape[-1]),
        }
        if shapes != expected_shapes:
            raise ValueError(f"the detector's tensors have inconsistent shapes: {shapes}")
        if not all(tensor.size and np.isfinite(tensor).all() for tensor in self.tensors.values()):
            raise ValueError("the detector's tensors must be finite and not empty")

    @classmethod
    def from_safetensors(cls, content: bytes) -> Self:
        return cls(**safetensors.numpy.load(content))

    def to_safetensors(self) -> bytes:
        return safetensors.numpy.save({name: np.ascontiguousarray(tensor) for name, tensor in self.tensors.items()})

    @property
    def tensors(self) -> dict[str, FloatArray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute_outlier_scores(self, inputs: FloatArray) -> FloatArray:
        """Return a score for each row of `inputs`. It is higher for sound that is less like the training clips."""
        scale, centers, weight, squared_norms = self._float64_tensors
        scaled = inputs * scale
        distances = np.vecdot(scaled, scaled) + (squared_norms - 2 * scaled @ centers.T).min(1)
        log_distances = np.log(np.maximum(distances / len(scale), MIN_DISTANCE))
        scores: FloatArray = (scaled @ weight + self.bias).min(1) + self.distance_weight * log_distances
        return scores

    @cached_property
    def _float64_tensors(self) -> tuple[FloatArray, ...]:
        scale, centers, weight = (tensor.astype(np.float64) for tensor in (self.scale, self.centers, self.weight))
        return scale, centers, weight, np.vecdot(centers, centers)


def compute_p_value(quantiles: FloatArray, outlier_score: float, window_fraction: float) -> float:
    """Return the fraction of `Detector.quantiles`, for sound lasting `window_fraction` of a window, that is higher."""
    row_indices = np.arange(len(quantiles))
    position = min(max(-np.log(window_fraction) / np.log(DURATION_RATIO), 0), len(row_indices) - 1)
    row = np.maximum(1 - np.abs(position - row_indices), 0) @ quantiles
    return int(np.count_nonzero(row > outlier_score)) / len(row)
