"""A device-robust labeler that is saved with a device-sensitive model, so that `adapt` can use unlabeled clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd
from hearabouts.frontend.windows import drop_silent_frames
from hearabouts.inference.card import Windowing
from hearabouts.inference.problem_types import SINGLE_LABEL
from hearabouts.nn.scaling import InputScaling
from hearabouts.nn.texture import TextureStatistics
from hearabouts.simulation.device_simulator import DeviceSimulator
from hearabouts.training.crops import sample_crops
from hearabouts.training.examples import EpochSampler, Example
from hearabouts.training.hardware import configure_torch
from hearabouts.training.head_fitting import encode_one_hot, fit_linear_head
from hearabouts.training.recipes.builtin import RECIPES
from hearabouts.training.recipes.settings import Augmentation

TENSOR_PREFIX = "witness."  # With the field names of `PseudoLabeler`, this is part of the model format.
_BATCH_SIZE, _MAX_BATCH_COUNT, _SAMPLES_PER_EXAMPLE = 32, 80, 12
_MAX_MOMENT_EXAMPLE_COUNT = 2000
_RIDGE_PENALTY = 0.1
_CROPS_PER_PREDICTION = 4


@dataclass(frozen=True)
class PseudoLabeler:
    """A linear classifier on texture statistics, trained on simulated devices, and each class's mean spectrum."""

    weight: Tensor
    bias: Tensor
    moments: Tensor
    """Shaped (classes, 2, bands): the mean and the mean square of the network's compressed energies."""
    spread: Tensor
    """95th percentile of the RMS distance between a training example's mean spectrum and its class mean."""

    def to_tensors(self) -> dict[str, Tensor]:
        return {TENSOR_PREFIX + name: tensor for name, tensor in vars(self).items()}

    def predict_proba(self, examples: Sequence[Example], windowing: Windowing) -> Tensor:
        """Return the class probabilities of each of `examples`."""
        rng, frontend, rows = np.random.default_rng(0), examples[0].features.frontend, []
        for example in examples:
            crops = torch.from_numpy(sample_crops([example] * _CROPS_PER_PREDICTION, windowing, Augmentation(), rng))
            logits = _compute_texture_statistics(crops, frontend) @ self.weight + self.bias
            rows.append(SINGLE_LABEL.activate_tensor(logits).mean(0))
        return torch.stack(rows)


def fit_pseudo_labeler(
    examples: Sequence[Example], classes: Sequence[str], windowing: Windowing, scaling: InputScaling, job: Job
) -> PseudoLabeler:
    """Fit to the labeled ones of `examples`. The moments are those after the trained network's `scaling`."""
    examples, device = [example for example in examples if example.clip.label], torch.device("cpu")
    labels = encode_one_hot([example.clip.label for example in examples], classes)
    frontend, augmentation, rng = (
        examples[0].features.frontend,
        RECIPES["default"].augmentation,
        np.random.default_rng(0),
    )
    batch_count = min(-(-_SAMPLES_PER_EXAMPLE * len(examples) // _BATCH_SIZE), _MAX_BATCH_COUNT)
    indices = EpochSampler(examples, True, [0]).get_indices(0, _BATCH_SIZE * batch_count)
    with configure_torch(0, device, job):
        simulator, statistics = DeviceSimulator(augmentation.simulation, frontend), []
        for batch_indices in job.iter_until_cancelled(indices.reshape(-1, _BATCH_SIZE)):
            crops = sample_crops([examples[index] for index in batch_indices], windowing, augmentation, rng)
            statistics.append(_compute_texture_statistics(torch.from_numpy(simulator(crops, rng)), frontend))
        head = fit_linear_head(torch.cat(statistics).numpy(), labels[indices], _RIDGE_PENALTY)

        indices = np.unique(indices[:_MAX_MOMENT_EXAMPLE_COUNT])
        example_moments = compute_band_moments([examples[index] for index in indices], scaling)
        memberships = torch.from_numpy(labels[indices])
        class_moments = torch.einsum("ec,emb->cmb", memberships / memberships.sum(0).clamp(min=1), example_moments)
        distances = (example_moments[:, 0] - memberships @ class_moments[:, 0]).square().mean(1).sqrt()
        weight, bias = (torch.tensor(tensor, dtype=torch.float32) for tensor in (head.weight, head.bias))
        return PseudoLabeler(weight, bias, class_moments, distances.quantile(0.95))


def compute_band_moments(examples: Sequence[Example], scaling: InputScaling) -> Tensor:
    """Return each band's mean and mean square after `scaling`'s compression, shaped (examples, 2, bands)."""
    energies = (torch.tensor(drop_silent_frames(example.features.read())) for example in examples)
    compressed = (scaling.compress_energies(frames[None])[0] for frames in energies)
    return torch.stack([torch.stack([frames.mean(0), frames.square().mean(0)]) for frames in compressed])


def _compute_texture_statistics(energies: Tensor, frontend: FrontEnd) -> Tensor:
    power = energies.square() if frontend.spectrum == "magnitude" else energies
    return TextureStatistics(frontend.bands)(InputScaling(RECIPES["default"].scaling, frontend.bands)(power))
