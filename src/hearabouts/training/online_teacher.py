"""A teacher that receives exactly the energies of its student: the same crop, mixture and simulated device."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from hearabouts.execution.job import Job
from hearabouts.inference.model import Model
from hearabouts.types import Energies, FloatArray

_MIXTURE_LOG_ODDS = (-2.0, 3.0)  # the range of the first sound's power over the second's: -9 to 13 dB
_TASK_SIZE = 8  # windows


@dataclass(frozen=True)
class OnlineTeacher:
    """`model` must have the student's front end, windows and classes."""

    model: Model
    mixture_probability: float
    replay_count: int
    """How many steps use each augmented batch. The teacher runs only for the first."""
    job: Job

    def mix_crops(self, crops: Energies, labels: FloatArray, rng: np.random.Generator) -> tuple[Energies, FloatArray]:
        """Add the previous crop's sound to some of `crops`. Return them, and `labels` mixed by relative power."""
        exponent = 2 if self.model.card.frontend.spectrum == "magnitude" else 1
        power = (crops / crops.max((1, 2), keepdims=True).clip(min=1e-30)) ** exponent
        power /= power.mean((1, 2), keepdims=True).clip(min=1e-30)
        weights = expit(rng.uniform(*_MIXTURE_LOG_ODDS, len(crops)))
        weights = np.where(rng.random(len(crops)) < self.mixture_probability, weights, 1).astype(np.float32)[:, None]
        power = weights[..., None] * power + (1 - weights[..., None]) * np.roll(power, 1, axis=0)
        return power ** (1 / exponent), weights * labels + (1 - weights) * np.roll(labels, 1, axis=0)

    def compute_logits(self, windows: Energies) -> FloatArray:
        """Return the calibrated logits for `windows`, which are divided among the job's threads."""

        def compute_task_logits(task_windows: Energies, _task_job: Job) -> FloatArray:
            _, logits, _, _ = self.model.predictor.compute_outputs(task_windows)
            return logits

        batches = np.split(windows, range(_TASK_SIZE, len(windows), _TASK_SIZE))
        with self.job.open_task_group(compute_task_logits, None, len(batches)) as tasks:
            futures = [tasks.submit_item(batch)[0] for batch in batches]
            return np.concatenate([future.result() for future in futures], dtype=np.float32)
