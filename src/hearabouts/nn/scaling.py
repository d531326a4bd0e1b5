"""The first layer of every network: mel energies to normalized input."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hearabouts.nn.config import Scaling

_EPSILON = 1e-30
LOG_SCALE = 4.0  # about the standard deviation of the logarithm of level-normalized energies


class InputScaling(nn.Module):
    """Applies `Scaling`, from (examples, frames, bands) to (examples, channels, bands, frames)."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: Scaling, band_count: int) -> None:
        super().__init__()
        self.config = config
        self.channel_count = 2 if config.contrast else 1
        self.has_correction = False
        self.register_buffer("mean", torch.zeros(band_count))
        self.register_buffer("deviation", torch.ones(band_count))

    def fit_statistics(self, examples: Iterable[Tensor]) -> None:
        """Set each band's mean and deviation from `examples` shaped (frames, bands), if `config` uses them."""
        if self.config.standardise != "training_set":
            return
        frame_count, sums = 0, torch.zeros(2, len(self.mean), dtype=torch.float64)
        for energies in examples:
            values = self.compress_energies(energies[None])[0].double()
            frame_count += len(values)
            sums += torch.stack([values.sum(0), values.square().sum(0)])
        mean, mean_square = sums / frame_count
        self.mean.copy_(mean)
        self.deviation.copy_((mean_square - mean.square()).clamp(min=1e-6 * mean_square).sqrt() + _EPSILON)

    def correct_bands(self, observed_mean: Tensor, reference_mean: Tensor, deviation_ratio: Tensor) -> None:
        """Map each band's `observed_mean` to `reference_mean`, and divide its deviations by `deviation_ratio`."""
        self.mean.copy_(observed_mean + (self.mean - reference_mean) * deviation_ratio)
        self.deviation.mul_(deviation_ratio)
        self.has_correction = True

    def forward(self, energies: Tensor) -> Tensor:
        config, values = self.config, self.compress_energies(energies)
        if config.standardise == "training_set" or self.has_correction:
            values = (values - self.mean) / self.deviation
        if config.standardise == "window":
            values = values - values.mean(1, keepdim=True)
            min_deviation = 1e-2 if config.log else config.floor  # keeps a constant band at zero
            values = values / values.square().mean(1, keepdim=True).sqrt().clamp(min=min_deviation)
        elif config.standardise == "none" and config.remove_level and config.log:
            values = values / LOG_SCALE + 1
        values = values.transpose(1, 2)[:, None]
        return torch.cat([values, values - values.mean(3, keepdim=True)], 1) if config.contrast else values

    def compress_energies(self, energies: Tensor) -> Tensor:
        """Return `energies` after level normalization and the logarithm, as far as `config` enables them."""
        energies = energies.square() if self.config.square else energies
        # The clamps are needed because ONNX's optimizer removes the addition of a number this close to zero.
        if self.config.remove_level:
            energies = energies / energies.mean((1, 2), keepdim=True).clamp(min=_EPSILON)
        floor = self.config.floor
        return torch.log((energies + floor).clamp(min=floor)) if self.config.log else energies
