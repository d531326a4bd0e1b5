"""Masking, mixing and random devices for the examples in a batch. They work with any network and any method."""

from collections.abc import Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from hearabouts.frontend.settings import FrontEnd
from hearabouts.simulation.device_simulator import DeviceSimulator
from hearabouts.simulation.settings import Simulation


class RandomDevice(nn.Module):
    """In training mode, passes each example's mel energies through a new random recording device.

    It takes and returns (examples, frames, bands). Its random numbers follow from torch's generator.

    Parameters
    ----------
    frontend
        That of the energies: a network's `frontend`.
    probability
        The fraction of examples that get a device.
    settings
        The other keys of a recipe's `augmentation.simulation`, such as `noise`.
    """

    def __init__(self, frontend: FrontEnd, probability: float = 0.9, **settings: float) -> None:
        super().__init__()
        self._simulator = DeviceSimulator(
            msgspec.convert({"probability": probability, **settings}, Simulation), frontend
        )

    def forward(self, energies: Tensor) -> Tensor:
        if not self.training:
            return energies
        return self._simulator(energies, np.random.default_rng(int(torch.randint(2**62, ()))))


class SpecAugment(nn.Module):
    """In training mode, zeroes a range of bands and one of frames in (examples, channels, bands, frames).

    `max_fraction` bounds the width of both masks (Park et al. 2019).
    """

    def __init__(self, max_fraction: float) -> None:
        super().__init__()
        self._max_fraction = max_fraction

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return inputs
        return apply_spec_augment(inputs, *(round(self._max_fraction * size) for size in inputs.shape[2:]))


def apply_spec_augment(inputs: Tensor, max_band_count: int, max_frame_count: int) -> Tensor:
    """Return `inputs` with one random range of bands and one of frames zeroed in each example (Park et al. 2019)."""
    if not max_band_count and not max_frame_count:
        return inputs
    example_count, channel_count, band_count, frame_count = inputs.shape
    with inputs.device:
        band_mask = _sample_mask(example_count, band_count, max_band_count).to(inputs.dtype)
        frame_mask = _sample_mask(example_count, frame_count, max_frame_count).to(inputs.dtype)
    # Along whole rows of channels-last memory, which is far faster than broadcasting over its short last axis.
    rows = inputs.permute(0, 2, 3, 1).flatten(2) * frame_mask.repeat_interleave(channel_count, 1)[:, None]
    return rows.mul_(band_mask[..., None]).unflatten(2, (frame_count, channel_count)).permute(0, 3, 1, 2)


def mask_energies(energies: Tensor, max_band_count: int, max_frame_count: int) -> Tensor:
    """Apply `apply_spec_augment` to mel `energies` shaped (examples, frames, bands)."""
    return apply_spec_augment(energies.mT[:, None], max_band_count, max_frame_count)[:, 0].mT


def apply_mixup(tensors: Sequence[Tensor], alpha: float, rng: np.random.Generator) -> Sequence[Tensor]:
    """Blend the same pairs of rows in all `tensors`, by one Beta(`alpha`, `alpha`) weight (Zhang et al. 2018)."""
    if not alpha:
        return tensors
    weight, permutation = rng.beta(alpha, alpha), torch.from_numpy(rng.permutation(len(tensors[0])))
    return [torch.lerp(tensor[permutation], tensor, weight) for tensor in tensors]


def apply_freq_mixstyle(inputs: Tensor, probability: float, alpha: float, rng: np.random.Generator) -> Tensor:
    """With `probability`, blend each band's mean and deviation with those of another example (Schmid et al. 2022)."""
    if not probability or rng.random() >= probability:
        return inputs
    mean = inputs.mean(3, keepdim=True)
    centered = inputs - mean
    deviation = (centered.square().sum(3, keepdim=True) / (inputs.shape[3] - 1) + 1e-6).sqrt()
    weights = inputs.new_tensor(rng.beta(alpha, alpha, (len(inputs), 1, 1, 1)))
    permutation = torch.from_numpy(rng.permutation(len(inputs)))
    mixed_mean, mixed_deviation = (torch.lerp(moment[permutation], moment, weights) for moment in (mean, deviation))
    return torch.addcmul(mixed_mean, centered, mixed_deviation / deviation)


def _sample_mask(example_count: int, size: int, max_width: int) -> Tensor:
    """Return False for one random range in each row. It covers at most half, so that a short window keeps signal."""
    widths = torch.randint(min(max_width, size // 2) + 1, (example_count, 1))
    starts = (torch.rand(example_count, 1) * (size - widths + 1)).long()
    indices = torch.arange(size)
    return (indices < starts) | (indices >= starts + widths)
