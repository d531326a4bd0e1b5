"""Select the channel that carries a scene, for each second of a recording."""

from collections.abc import Callable

import numpy as np

from hearabouts.audio.blocks import split_seconds
from hearabouts.audio.no_signal import STEPS_PER_SECOND
from hearabouts.types import Hertz, Samples

_LEAD_POWER_RATIO, _LEAD_SECOND_COUNT = 2.0, 3
_IMMEDIATE_POWER_RATIO = 100.0
_SUBSAMPLING_STRIDE = 13


class ChannelSelector:
    """Keeps its channel until that is silent or has no signal, or until another one is clearly stronger.

    Averaging the channels would halve the level beside a dead one, and cancel those in opposite phase.
    """

    def __init__(self, channel_count: int) -> None:
        self._index: int | None = None
        self._lead_counts = [0] * channel_count
        """The consecutive seconds for which each channel has been stronger. It is -1 just after a fault."""

    def select_channel(self, powers: list[float], get_fault_power: Callable[[int], float]) -> int:
        """Return the index of the channel for a second with these `compute_typical_powers`.

        `get_fault_power` gives `measure_fault_power` for a channel's index.
        """
        ranking = sorted(range(len(powers)), key=lambda index: -powers[index])
        current_index = ranking[0] if self._index is None else self._index
        current_power, leaders = powers[current_index], []
        for index in ranking:
            if powers[index] <= _LEAD_POWER_RATIO * current_power:
                self._lead_counts[index] = 0
                continue
            self._lead_counts[index] = count = -1 if get_fault_power(index) else self._lead_counts[index] + 1
            if count >= (1 if powers[index] > _IMMEDIATE_POWER_RATIO * current_power else _LEAD_SECOND_COUNT):
                leaders.append(index)
        for index in dict.fromkeys([*leaders, current_index, *ranking]):
            if powers[index]:
                if not get_fault_power(index):
                    self._index = index
                    return index
                self._lead_counts[index] = -1
        return current_index if current_power else ranking[0]


def compute_typical_powers(block: Samples, sample_rate: Hertz) -> list[list[float]]:
    """Return each channel's median power over the steps of each second of `block`. A short bump does not change it."""
    results = []
    for seconds in split_seconds(block, sample_rate):
        subsamples = np.ascontiguousarray(seconds[:, ::_SUBSAMPLING_STRIDE].mT)
        step_count = min(STEPS_PER_SECOND, subsamples.shape[2])
        steps = subsamples[..., : subsamples.shape[2] // step_count * step_count]
        steps = (steps - steps[..., :1]).reshape(*steps.shape[:2], step_count, -1)  # A constant then has no power.
        powers = np.sort(steps.var(3))
        # The maximum only ranks channels that are mostly silent.
        results += (powers[..., step_count // 2] + 1e-9 * powers[..., -1]).tolist()
    return results
