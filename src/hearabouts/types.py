"""Type aliases that several packages use."""

import os
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

type Seconds = float
type Hertz = int
type PathLike = str | os.PathLike[str]

type FloatArray = NDArray[np.floating]
type IntArray = NDArray[np.integer]
type Samples = NDArray[np.float32]
"""Full scale is 1. Shaped (frames,) or (frames, channels)."""
type Energies = NDArray[np.float32]
"""Mel energies before the logarithm, shaped (frames, bands). A frame of zeros is digital silence."""

type PositiveInt = Annotated[int, Meta(ge=1, le=1_000_000)]
type Fraction = Annotated[float, Meta(ge=0, le=1)]
type NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]
type PositiveFloat = Annotated[float, Meta(gt=0, le=1e6)]
