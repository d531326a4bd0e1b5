"""The settings of the device simulator. Field names are keys of recipes and of saved models' cards."""

from typing import Annotated

from msgspec import Meta, Struct

from hearabouts.types import Fraction

type _Decibels = Annotated[float, Meta(ge=0, le=30)]


class Simulation(Struct, frozen=True, forbid_unknown_fields=True):
    """A new random recording device for each training example."""

    probability: Fraction = 0.0
    """The fraction of examples that pass through a simulated device."""
    broad_curve_db: _Decibels = 6.0
    """The standard deviation of the frequency response's broad shape, in decibels."""
    fine_curve_db: _Decibels = 2.0
    """The standard deviation of the frequency response's fine ripple, in decibels."""
    low_cut: Fraction = 0.5
    """The fraction of devices with a high-pass filter."""
    high_cut: Fraction = 0.5
    """The fraction of devices with a low-pass filter."""
    noise: Fraction = 0.7
    """The fraction of devices with self-noise."""
    compression: Fraction = 0.5
    """The fraction of devices with dynamic range compression."""
