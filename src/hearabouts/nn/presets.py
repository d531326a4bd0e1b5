"""The input of each network as published, for its recipes and for its torch module."""

from copy import replace
from typing import NamedTuple

from hearabouts.frontend.settings import FrontEnd
from hearabouts.nn.config import Scaling
from hearabouts.types import Seconds


class InputPreset(NamedTuple):
    frontend: FrontEnd
    scaling: Scaling
    window_seconds: Seconds = 5.0


# Both papers take 40 ms Hamming windows every 20 ms.
_PAPER_FRONTEND = FrontEnd(44_100, fft_size=2048, window_size=1764, hop_size=882, window="hamming", lowest_hz=0.0)

COMPACT = InputPreset(FrontEnd(), Scaling(remove_level=True, floor=1e-4, contrast=True))
EMBEDDED = InputPreset(FrontEnd(16_000, fft_size=512, window_size=512, hop_size=320), COMPACT.scaling, 1.0)
DCASE_2019 = InputPreset(
    replace(_PAPER_FRONTEND, spectrum="magnitude", bands=40, mel_scale="slaney", equal_area=True),
    Scaling(floor=2.2e-16, standardise="training_set"),
    10.0,
)
LCNN = InputPreset(
    replace(_PAPER_FRONTEND, pre_emphasis=0.97, bands=128), Scaling(log=False, floor=1e-10, standardise="window")
)
CP_MOBILE = InputPreset(
    FrontEnd(32_000, fft_size=4096, window_size=3072, hop_size=500, bands=256, lowest_hz=0.0, padding="reflect"),
    Scaling(),
)
