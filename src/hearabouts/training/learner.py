"""The state that a method updates: the classifier, its optimizer and the learning-rate schedule."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hearabouts.nn.classifier import Classifier, pool_embedding
from hearabouts.training.batches import Batch
from hearabouts.training.distributed import build_gradient_averager
from hearabouts.training.loss_monitor import LOSS, StepLosses
from hearabouts.training.recipes.settings import Schedule

_WARMUP_FRACTION = 0.1  # of a cycle


class Learner:
    """What `Method.update` works on. One optimizer serves all steps, and skips the weights that get no gradient."""

    def __init__(
        self, classifier: Classifier, auxiliary_module: nn.Module | None, schedule: Schedule, epoch_count: int
    ) -> None:
        self.classifier = classifier
        self.auxiliary_module = nn.Identity() if auxiliary_module is None else auxiliary_module.to(classifier.device)
        self.modules = nn.ModuleList([classifier, self.auxiliary_module])
        self.state: dict[str, Any] = {}
        """The method's own numbers and tensors, which checkpoints include."""
        self.cycle_fraction = torch.zeros((), device=classifier.device)
        """The completed fraction of the learning-rate cycle, as a tensor, which a CUDA graph reads at each replay."""
        self.learning_rate = schedule.learning_rate
        self._schedule, self._epoch_count = schedule, epoch_count
        self._losses: list[tuple[str, Tensor]] = []
        self._device_learning_rate = torch.zeros((), device=classifier.device)
        self._parameters = [parameter for parameter in self.modules.parameters() if parameter.requires_grad]
        self._average_gradients = build_gradient_averager(self.modules)
        self._optimizer = _build_optimizer(self._parameters, schedule)

    def compute_embeddings_and_loss(self, batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
        """Return the embeddings of all `batches` from one forward pass, and the loss over their labeled examples."""
        encoder_output = self.classifier.encode_inputs(torch.cat([batch.inputs for batch in batches]))
        logits, labels = self.classifier.compute_logits(encoder_output), torch.cat([batch.labels for batch in batches])
        return pool_embedding(encoder_output), self.classifier.problem.compute_loss(logits, labels)

    def backward_and_step(self, loss: Tensor, only: nn.Module | None = None) -> None:
        """Take one optimizer step on `loss`, for all weights or for those of the module `only`."""
        self.record_losses(**{LOSS: loss})
        self._average_gradients(loss).backward()
        if only is not None:  # not `backward(inputs=...)`, since DDP would wait for the other gradients
            for parameter in set(self._parameters) - set(only.parameters()):
                parameter.grad = None
        self._optimizer.step()
        self._optimizer.zero_grad()

    def record_losses(self, **losses: Tensor) -> None:
        """Add scalar terms to the learning curves, which show each name's mean over an epoch."""
        self._losses += [(name, loss.detach().float().reshape(())) for name, loss in losses.items()]

    def pop_losses(self) -> StepLosses:
        """Return the losses that have been recorded since the last call."""
        losses, self._losses = self._losses, []
        values = torch.stack([value for _, value in losses]) if losses else self.cycle_fraction.new_zeros(0)
        return StepLosses(tuple(name for name, _ in losses), values)

    def update_learning_rate(self, cycle_fraction: float) -> None:
        self.cycle_fraction.fill_(cycle_fraction)
        self.learning_rate = compute_learning_rate(
            self._schedule, cycle_fraction * self._epoch_count, self._epoch_count
        )
        # Set at each step, since a checkpoint from another device brings its own values.
        is_cuda, group = self.classifier.device.type == "cuda", self._optimizer.param_groups[0]
        group["lr"] = self._device_learning_rate.fill_(self.learning_rate) if is_cuda else self.learning_rate
        if self._schedule.optimiser == "sgd":
            group["fused"] = is_cuda
        else:
            group["capturable"] = is_cuda

    def state_dict(self) -> dict[str, Any]:
        return {"modules": self.modules.state_dict(), "optimizer": self._optimizer.state_dict(), "method": self.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.modules.load_state_dict(state_dict["modules"])
        self._optimizer.load_state_dict(state_dict["optimizer"])
        self.state = state_dict["method"]


def compute_learning_rate(schedule: Schedule, epoch: float, epoch_count: int) -> float:
    """Return the learning rate at the fractional `epoch` of a cycle of `epoch_count` epochs."""
    if schedule.shape == "constant":
        return schedule.learning_rate
    if schedule.shape == "restarts":  # Loshchilov and Hutter 2017
        phase = epoch % schedule.restart_epochs / schedule.restart_epochs
    elif (phase := (epoch / epoch_count - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)) < 0:
        return schedule.learning_rate * max(epoch / epoch_count / _WARMUP_FRACTION, 0.01)
    return schedule.learning_rate * (1 + math.cos(math.pi * phase)) / 2


def _build_optimizer(parameters: list[nn.Parameter], schedule: Schedule) -> torch.optim.Optimizer:
    learning_rate, weight_decay = schedule.learning_rate, schedule.weight_decay
    if schedule.optimiser == "sgd":
        return torch.optim.SGD(parameters, learning_rate, momentum=0.9, nesterov=True, weight_decay=weight_decay)
    optimizer_type = torch.optim.AdamW if schedule.optimiser == "adamw" else torch.optim.Adam
    return optimizer_type(parameters, learning_rate, weight_decay=weight_decay, fused=True)
