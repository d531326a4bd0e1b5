"""A linear probe on a frozen encoder. `training/probing.py` fits it."""

from typing import ClassVar, override

from hearabouts.errors import UsageError
from hearabouts.nn.config import Network
from hearabouts.training.methods.base import Method
from hearabouts.types import PositiveFloat, PositiveInt


class Probe(Method, tag="probe", frozen=True):
    """Fits the head of a frozen encoder by ridge regression on augmented windows. It needs no PyTorch."""

    supports_multi_label: ClassVar[bool] = True

    encode_every: PositiveInt = 16
    """The encoder receives one in this many of the examples that `schedule.epochs` would give a trained network."""
    ridge: PositiveFloat = 1.0
    """The regression's penalty on standardized embeddings. Cross-validation may choose a half or a quarter of it."""

    @override
    def validate_network(self, network: Network) -> None:
        if not network.has_frozen_encoder:
            raise UsageError("setting method: the method probe needs the network pretrained; set method=supervised")
