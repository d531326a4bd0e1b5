"""What a model costs on a clip of one second, and which limits of DCASE's low-complexity task it meets."""

import numpy as np

from hearabouts.frontend.windows import iter_windows
from hearabouts.inference.card import Card

_MAX_PARAMETER_BYTES, _MAX_MAC_COUNT = 128_000, 30_000_000
_YEARS_WITH_ANY_PRECISION = ("2023", "2024", "2025")


def count_clip_macs(card: Card) -> int:
    """Return the MACs that prediction runs for a clip of 1 s, which is repeated to fill a longer window."""
    frames = np.zeros((-(-card.frontend.sample_rate // card.frontend.hop_size), 1), np.float32)
    return card.macs_per_window * sum(1 for _ in iter_windows([frames], card.windowing.frames, card.windowing.hop))


def check_dcase_limits(card: Card) -> dict[str, bool]:
    """Return, by year, whether the limits are met. 2022 required 8-bit weights, which no model file has."""
    return {"2022": False} | dict.fromkeys(_YEARS_WITH_ANY_PRECISION, not _list_exceeded_limits(card))


def describe_dcase_limits(card: Card) -> str:
    first_year, *_, last_year = _YEARS_WITH_ANY_PRECISION
    if exceeded_limits := _list_exceeded_limits(card):
        return f"meets the limits of no year from 2022 to {last_year}: over {' and '.join(exceeded_limits)}"
    return f"meets the limits of {first_year} to {last_year}, but not that of 2022 on 8-bit weights"


def _list_exceeded_limits(card: Card) -> list[str]:
    is_exceeded = {
        f"{_MAX_PARAMETER_BYTES:,} bytes": card.parameter_bytes > _MAX_PARAMETER_BYTES,
        f"{_MAX_MAC_COUNT:,} MACs": count_clip_macs(card) > _MAX_MAC_COUNT,
    }
    return [limit for limit in is_exceeded if is_exceeded[limit]]
