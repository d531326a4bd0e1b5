"""The kinds of classification problem. Each fixes the activation and the loss, for NumPy, torch and ONNX alike."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

from hearabouts.types import FloatArray, IntArray

if TYPE_CHECKING:
    from torch import Tensor

type ProblemName = Literal["single_label", "multi_label"]


class ProblemType(ABC):
    """Classes are on the last axis of every array. Methods for tensors use tensor methods, so torch is not imported."""

    name: ClassVar[ProblemName]
    onnx_activation: ClassVar[str]
    """The ONNX operator that equals `activate_array`."""

    @abstractmethod
    def activate_array(self, logits: FloatArray) -> FloatArray:
        """Return the probabilities for `logits`."""

    @abstractmethod
    def activate_tensor(self, logits: Tensor) -> Tensor:
        """Return the probabilities for `logits`."""

    @abstractmethod
    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss against the probabilities `targets`, summed over any leading axis of `logits`."""

    @abstractmethod
    def compute_likelihoods(self, probabilities: FloatArray, targets: FloatArray) -> FloatArray:
        """Return the probability of each outcome in `targets`, which holds zeros and ones."""

    @abstractmethod
    def decide_targets(self, probabilities: FloatArray) -> NDArray[np.bool_]:
        """Return which classes apply."""


class _SingleLabel(ProblemType):
    """Exactly one class applies. A row of zeros in `targets` is an unlabeled example, which adds no loss."""

    name, onnx_activation = "single_label", "Softmax"

    def activate_array(self, logits: FloatArray) -> FloatArray:
        return softmax(logits, axis=-1)

    def activate_tensor(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -(targets * logits.log_softmax(-1)).sum() / targets.sum().clamp(min=1)

    def compute_likelihoods(self, probabilities: FloatArray, targets: FloatArray) -> FloatArray:
        return (probabilities * targets).sum(-1)

    def decide_targets(self, probabilities: FloatArray) -> NDArray[np.bool_]:
        return select_class_indices(probabilities)[..., None] == np.arange(probabilities.shape[-1])


class _MultiLabel(ProblemType):
    """Each class applies or not, independently of the others."""

    name, onnx_activation = "multi_label", "Sigmoid"

    def activate_array(self, logits: FloatArray) -> FloatArray:
        return expit(logits)

    def activate_tensor(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits.logaddexp(logits.new_zeros(())) - targets * logits).sum() / targets.numel()

    def compute_likelihoods(self, probabilities: FloatArray, targets: FloatArray) -> FloatArray:
        return np.where(targets, probabilities, 1 - probabilities)

    def decide_targets(self, probabilities: FloatArray) -> NDArray[np.bool_]:
        return probabilities >= LABEL_THRESHOLD


LABEL_THRESHOLD = 0.5
"""The probability from which a class of a multi-label model applies."""
SINGLE_LABEL, MULTI_LABEL = _SingleLabel(), _MultiLabel()
PROBLEM_TYPES: dict[ProblemName, ProblemType] = {problem.name: problem for problem in (SINGLE_LABEL, MULTI_LABEL)}


def select_class_indices(probabilities: FloatArray) -> IntArray:
    """Return the index of the predicted class for each row. Prediction, evaluation and validation all use this rule."""
    return probabilities.argmax(-1)
