"""The losses of recent steps: their means for the learning curve, and the test for divergence."""

from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from hearabouts.errors import HearaboutsError
from hearabouts.training.recipes.settings import Schedule

LOSS = "loss"
"""The name of every loss that the optimizer minimizes."""
_MAX_LOSS_GROWTH = 1e4  # times the first loss; batch normalization can keep a diverged loss finite
_MAX_PENDING_STEP_COUNT = 32


class DivergenceError(HearaboutsError):
    """The weights have left the range in which training can recover."""


def build_divergence_error(symptom: str, schedule: Schedule) -> DivergenceError:
    learning_rate, weight_decay = schedule.learning_rate, schedule.weight_decay
    alternative = f" or schedule.weight_decay (now {weight_decay:g})" if weight_decay > 1 else ""
    return DivergenceError(
        f"training diverged: {symptom}; lower schedule.learning_rate (now {learning_rate:g}){alternative}"
    )


class StepLosses(NamedTuple):
    names: tuple[str, ...]
    values: Tensor
    """One for each of `names`, on the training's device."""


class LossSums(msgspec.Struct):
    """The part of a `LossMonitor` that checkpoints include."""

    sums_and_counts: dict[str, tuple[float, int]] = {}
    max_loss: float | None = None


class LossMonitor:
    """Reading a value makes the host wait for a GPU, so the losses of several steps are read together."""

    def __init__(self, schedule: Schedule, state: LossSums) -> None:
        self._schedule, self._state = schedule, state
        self._pending_steps: list[StepLosses] = []

    def add_step(self, losses: StepLosses) -> None:
        self._pending_steps.append(losses)
        if losses.values.is_cpu or len(self._pending_steps) >= _MAX_PENDING_STEP_COUNT:
            self.read_pending_steps()

    def read_pending_steps(self) -> None:
        """Add the pending losses to the sums. Raise `DivergenceError` if one has grown too far, or is NaN."""
        steps, state, self._pending_steps = self._pending_steps, self._state, []
        values = torch.cat([step.values for step in steps]).tolist() if steps else []
        for name, value in zip((name for step in steps for name in step.names), values, strict=True):
            if name == LOSS:
                state.max_loss = state.max_loss or _MAX_LOSS_GROWTH * max(abs(value), 1)
                if not abs(value) < state.max_loss:
                    raise build_divergence_error(f"the loss is {value:.3g}", self._schedule)
            total, count = state.sums_and_counts.get(name, (0.0, 0))
            state.sums_and_counts[name] = total + value, count + 1

    def pop_means(self) -> dict[str, float]:
        """Return the mean of each loss since the last call."""
        self.read_pending_steps()
        sums_and_counts, self._state.sums_and_counts = self._state.sums_and_counts, {}
        return {name: total / count for name, (total, count) in sums_and_counts.items()}
