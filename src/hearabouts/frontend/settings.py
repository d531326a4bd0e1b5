"""The settings of a front end."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from hearabouts.types import FloatArray, Fraction, NonNegativeFloat, Seconds

MIN_CLIP_SECONDS: Seconds = 0.25

_MAX_FFT_POINTS_PER_SECOND = 10_000_000  # 38 times that of `cp-mobile`, the most expensive built-in front end
_SampleCount = Annotated[int, Meta(ge=32, le=32_768)]


class FrontEnd(Struct, frozen=True, forbid_unknown_fields=True):
    """How samples become mel energies. The defaults are those of the `default` recipe."""

    sample_rate: Annotated[int, Meta(ge=4_000, le=192_000)] = 32_000
    """The sample rate in hertz that audio is resampled to. Changing it scales the three sizes that are not set too."""
    fft_size: _SampleCount = 1024
    """The FFT length in samples. A shorter window is padded with zeros."""
    window_size: _SampleCount = 1024
    """The length of one frame in samples."""
    hop_size: _SampleCount = 640
    """The step between frames in samples."""
    window: Literal["hann", "hamming"] = "hann"
    """The window function."""
    pre_emphasis: Fraction = 0.0
    """The coefficient `a` of the filter `x[t] - a * x[t - 1]`. 0 disables it."""
    spectrum: Literal["power", "magnitude"] = "power"
    """The spectrum that the mel filters are applied to."""
    bands: Annotated[int, Meta(ge=16, le=512)] = 64
    """The number of mel bands."""
    mel_scale: Literal["htk", "slaney"] = "htk"
    """The formula that converts hertz to mels."""
    equal_area: bool = False
    """Whether each triangular filter has unit area. Otherwise its peak is 1."""
    lowest_hz: NonNegativeFloat = 40.0
    """The lower edge of the first band."""
    highest_hz: NonNegativeFloat = 0.0
    """The upper edge of the last band. 0 means half the sample rate."""
    padding: Literal["zeros", "reflect"] = "zeros"
    """How the signal is extended beyond its ends for the first and last frames."""

    short_resampler: bool = True
    """Whether audio at 44.1 kHz may take a faster filter than soxr's. It mostly changes the frames beside silence."""

    def __post_init__(self) -> None:
        if not self.hop_size <= self.window_size <= self.fft_size:
            raise ValueError(
                "expected hop_size <= window_size <= fft_size, "
                f"got {self.hop_size}, {self.window_size} and {self.fft_size}; change one of them"
            )
        if self.fft_size * self.frame_rate > _MAX_FFT_POINTS_PER_SECOND:
            raise ValueError(
                f"fft_size * sample_rate / hop_size must not exceed {_MAX_FFT_POINTS_PER_SECOND:,}, "
                f"got {self.fft_size * self.frame_rate:,.0f}; raise hop_size or lower fft_size"
            )
        if not self.lowest_hz < self.effective_highest_hz <= self.sample_rate / 2:
            raise ValueError(
                "expected lowest_hz < highest_hz <= sample_rate / 2, "
                f"got {self.lowest_hz:g}, {self.effective_highest_hz:g} and "
                f"{self.sample_rate / 2:g}; change one of them"
            )

    @property
    def effective_highest_hz(self) -> float:
        """`highest_hz`, with 0 resolved to half the sample rate."""
        return self.highest_hz or self.sample_rate / 2

    @property
    def frame_rate(self) -> float:
        return self.sample_rate / self.hop_size

    def count_frames(self, seconds: Seconds) -> int:
        return round(seconds * self.frame_rate)

    def count_window_frames(self, seconds: Seconds) -> int:
        """With reflection, as in CP-Mobile, a window has a frame at both ends: DCASE counts 65 for a second."""
        return self.count_frames(seconds) + (self.padding == "reflect")

    def to_decibels(self, energies: FloatArray) -> FloatArray:
        return (10 if self.spectrum == "power" else 20) * np.log10(energies)
