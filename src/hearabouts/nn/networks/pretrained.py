"""The network of the `pretrained` recipe."""

from pathlib import Path
from typing import ClassVar, Self, override

from msgspec.structs import replace

from hearabouts.encoders.base import PublicEncoder
from hearabouts.encoders.yamnet import FAST_FRONTEND, FRONTEND, Yamnet
from hearabouts.errors import require_extra
from hearabouts.frontend.settings import FrontEnd
from hearabouts.nn.config import Network

_YAMNET = "yamnet"


class Pretrained(Network, tag="pretrained", frozen=True):
    """A frozen public encoder with a linear head."""

    has_frozen_encoder: ClassVar[bool] = True

    encoder: str = _YAMNET
    """`yamnet`, or a Whisper or an AST model by its name on Hugging Face or its directory. It sets the front end."""
    full_frame_rate: bool = False
    """Give YAMNet a frame every 10 ms, as in its training, and not every 20. It is slower, and suits short events."""

    @override
    def load_public_encoder(self) -> PublicEncoder:
        if self._is_yamnet:
            return Yamnet(FRONTEND if self.full_frame_rate else FAST_FRONTEND)
        require_extra("pretrained")
        from hearabouts.nn.hugging_face import HuggingFaceEncoder

        return HuggingFaceEncoder(self.encoder)

    @override
    def select_frontend(self, frontend: FrontEnd) -> FrontEnd:
        return self.load_public_encoder().load_frontend()

    @override
    def describe_inputs(self) -> object:
        return self.load_public_encoder().describe_weights()

    @override
    def resolve_paths(self) -> Self:
        return replace(self, encoder=str(Path(self.encoder).absolute())) if self._is_directory else self

    @override
    def strip_paths(self) -> Self:
        return replace(self, encoder=Path(self.encoder).resolve().name) if self._is_directory else self

    @property
    def _is_yamnet(self) -> bool:
        return self.encoder.casefold() == _YAMNET

    @property
    def _is_directory(self) -> bool:
        return not self._is_yamnet and Path(self.encoder).is_dir()
