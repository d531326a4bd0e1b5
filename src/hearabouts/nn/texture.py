"""Statistics of a sound's texture, after McDermott and Simoncelli (2011), followed by a small dense layer.

Rain, crowds and engines differ in how their bands fluctuate, alone and together. A microphone's response hardly
changes that, and fixed statistics need far fewer recordings than learned features.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hearabouts.nn.config import InputShape
from hearabouts.nn.scaling import LOG_SCALE

_TARGET_GROUP_COUNT = 16  # groups of adjacent bands
_TIME_SCALE_COUNT = 6  # each twice as long as the previous one
_CORRELATION_OFFSETS = (1, 2, 4, 8)  # in groups
_MIN_POWER = 1e-3


def build_texture_branch(shape: InputShape, width: int) -> nn.Module:
    """Return `TextureStatistics` followed by a dense layer with `width` outputs."""
    statistics = TextureStatistics(shape.band_count)
    size = statistics(torch.zeros(1, 1, shape.band_count, shape.frame_count)).shape[1]
    layers = [_Standardization(size), nn.Dropout(0.3), nn.Linear(size, width, bias=False)]
    return nn.Sequential(statistics, *layers, nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2))


class _Standardization(nn.BatchNorm1d):
    """Batch normalization without weights. ONNX's own operator would store a vector of ones and one of zeros."""

    def __init__(self, size: int) -> None:
        super().__init__(size, affine=False)

    def forward(self, input: Tensor) -> Tensor:
        if self.training or not torch.compiler.is_exporting():
            return super().forward(input)
        assert self.running_mean is not None
        assert self.running_var is not None
        return (input - self.running_mean) / (self.running_var + self.eps).sqrt()


class TextureStatistics(nn.Module):
    """From scaled inputs to a row of statistics for each example. It has no weights."""

    pair_indices: Tensor

    def __init__(self, band_count: int) -> None:
        super().__init__()
        self._group_size = band_count // _TARGET_GROUP_COUNT
        self._group_count = group_count = band_count // self._group_size
        pair_indices = [
            index * group_count + index + offset
            for offset in _CORRELATION_OFFSETS
            for index in range(group_count - offset)
        ]
        self.register_buffer("pair_indices", torch.tensor(pair_indices), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            levels = LOG_SCALE * inputs[:, 0].float().contiguous()
            spectrum = levels.mean(2, keepdim=True)
            centered_levels = levels - spectrum
            envelopes = self._average_groups(centered_levels)
            band_differences = functional.pad(centered_levels[:, 1:] - centered_levels[:, :-1], (0, 0, 0, 1))
            statistics = [
                *self._compute_spectral_statistics(spectrum),
                *_compute_moments(envelopes),
                *self._compute_modulation_statistics(envelopes, band_differences),
            ]
            return torch.cat([values.flatten(1) for values in statistics], 1)

    def _average_groups(self, bands: Tensor) -> Tensor:
        used_bands = bands[:, : self._group_count * self._group_size]
        return used_bands.unflatten(1, (self._group_count, self._group_size)).mean(2)

    def _compute_spectral_statistics(self, spectrum: Tensor) -> list[Tensor]:
        """Return the spectrum's shape and its curvature, which measures steady tones."""
        curvature = (spectrum[:, 2:] + spectrum[:, :-2] - 2 * spectrum[:, 1:-1]).abs()
        return [average_pairs(spectrum[..., 0]), self._average_groups(functional.pad(curvature, (0, 0, 1, 1)))]

    def _compute_modulation_statistics(self, envelopes: Tensor, band_differences: Tensor) -> list[Tensor]:
        """Return, by time scale, the modulation power of both inputs and the correlations between groups."""
        series, powers, correlations = torch.cat([envelopes, band_differences], 1), [], []
        group_count = self._group_count
        for scale in range(min(_TIME_SCALE_COUNT, (envelopes.shape[2] // 3).bit_length())):
            series = average_pairs(series) if scale else series
            deltas = series[..., 1:] - series[..., :-1]
            powers.append((deltas * deltas).mean(2, keepdim=True) + _MIN_POWER)
            if scale % 2 == 0:
                normalized = deltas[:, :group_count] / (powers[-1][:, :group_count] * deltas.shape[2]).sqrt()
                correlations.append(normalized @ normalized.mT)
        log_powers = torch.cat(powers, 2).log()
        pair_correlations = torch.stack(correlations, 1).flatten(2).index_select(2, self.pair_indices)
        return [log_powers[:, :group_count], self._average_groups(log_powers[:, group_count:]), pair_correlations]


def average_pairs(values: Tensor) -> Tensor:
    """Return the means of adjacent pairs along the last axis. It is several times as fast as pooling."""
    even_length = values.shape[-1] // 2 * 2
    return (values[..., 0:even_length:2] + values[..., 1:even_length:2]) * 0.5


def _compute_moments(envelopes: Tensor) -> list[Tensor]:
    """Return each group's variance, skewness, kurtosis and peak, which measure its sparsity."""
    power = (envelopes * envelopes).mean(2, keepdim=True) + _MIN_POWER
    normalized = envelopes / power.sqrt()
    square = normalized * normalized
    skewness, kurtosis = (square * normalized).mean(2), (square * square).mean(2)
    return [power.log(), skewness.asinh(), (kurtosis + 0.5).log(), normalized.amax(2)]
