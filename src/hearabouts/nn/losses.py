"""The losses of domain adaptation and distillation, as functions and as modules.

The loss on labels is `ProblemType.compute_loss`.
"""

import torch
from torch import Tensor, nn

from hearabouts.errors import UsageError
from hearabouts.inference.problem_types import SINGLE_LABEL, ProblemType

MMD_BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)  # times the median squared distance


def compute_discrepancy(first_logits: Tensor, second_logits: Tensor, problem: ProblemType = SINGLE_LABEL) -> Tensor:
    """Return the mean absolute difference of two heads' probabilities (Takeyama et al., equation 1)."""
    return (problem.activate_tensor(first_logits) - problem.activate_tensor(second_logits)).abs().mean()


def compute_squared_mmd(source: Tensor, target: Tensor) -> Tensor:
    """Return the unbiased estimate (Gretton et al. 2012) between two sets of rows, with five Gaussian kernels."""
    points, source_count, target_count = torch.cat([source, target]), len(source), len(target)
    norms = points.square().sum(1)
    distances = (norms[:, None] + norms - 2 * points @ points.T).clamp(min=0)
    off_diagonal = ~torch.eye(len(points), dtype=torch.bool, device=points.device)
    # The median keeps its gradient. Otherwise shrinking all embeddings would seem to lower the loss.
    # Selecting by a mask, or by `median`, would make the host wait for a GPU, so the diagonal is sorted last.
    sorted_distances = distances.masked_fill(~off_diagonal, torch.inf).flatten().sort().values
    scaled_distances = distances / sorted_distances[(len(points) ** 2 - len(points) - 1) // 2].clamp(min=1e-12)
    kernel = torch.stack([torch.exp(-scaled_distances / width) for width in MMD_BANDWIDTHS]).mean(0) * off_diagonal
    within_source = kernel[:source_count, :source_count].sum() / (source_count * (source_count - 1))
    within_target = kernel[source_count:, source_count:].sum() / (target_count * (target_count - 1))
    return within_source + within_target - 2 * kernel[:source_count, source_count:].mean()


def compute_distillation_terms(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    temperature: float,
    problem: ProblemType = SINGLE_LABEL,
) -> tuple[Tensor, Tensor]:
    """Return the loss on `labels`, and the loss on the teacher times `temperature` squared (Hinton et al. 2015)."""
    teacher_probabilities = problem.activate_tensor(teacher_logits / temperature)
    soft_loss = problem.compute_loss(student_logits / temperature, teacher_probabilities)
    return problem.compute_loss(student_logits, labels), temperature**2 * soft_loss


def reverse_gradient(values: Tensor, scale: float | Tensor) -> Tensor:
    """Return `values` unchanged, with their gradient multiplied by `-scale` (Ganin and Lempitsky 2015)."""
    return values.detach() - scale * (values - values.detach())


class DiscrepancyLoss(nn.Module):
    """MCD's discrepancy: the mean absolute difference between the probabilities of two heads (Saito et al. 2018)."""

    def forward(self, first_logits: Tensor, second_logits: Tensor) -> Tensor:
        """Return a scalar for two tensors shaped (examples, classes)."""
        return compute_discrepancy(first_logits, second_logits)


class MMDLoss(nn.Module):
    """The squared maximum mean discrepancy, with five Gaussian kernels around the median distance."""

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """Return the unbiased estimate, which can be negative, for two sets of at least two embeddings each."""
        if min(len(source), len(target)) < 2:
            raise UsageError(
                f"MMD needs 2 or more rows of each set, got {len(source)} and {len(target)}; use drop_last"
            )
        return compute_squared_mmd(source, target)


class DistillationLoss(nn.Module):
    """The loss of Hinton et al. (2015): `label_weight` on the labels, and the remainder on the teacher.

    Parameters
    ----------
    temperature
        Divides the student's and the teacher's logits. The teacher's term is multiplied by its square.
    label_weight
        In [0, 1].
    """

    def __init__(self, temperature: float = 2.0, label_weight: float = 0.5) -> None:
        super().__init__()
        self.temperature, self.label_weight = temperature, label_weight

    def forward(self, student_logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> Tensor:
        """Return a scalar. `labels` are class indices, negative for unlabeled examples, or rows of probabilities."""
        if labels.ndim == 1:
            labels = (labels[:, None] == torch.arange(student_logits.shape[-1], device=labels.device)).float()
        label_loss, teacher_loss = compute_distillation_terms(
            student_logits, teacher_logits.detach(), labels, self.temperature
        )
        return teacher_loss.lerp(label_loss, self.label_weight)


class GradientReversal(nn.Module):
    """The identity, whose gradient is multiplied by `-scale`. It goes before DANN's device classifier."""

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, values: Tensor) -> Tensor:
        """Return `values`."""
        return reverse_gradient(values, self.scale)
