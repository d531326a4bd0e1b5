"""Each network as a torch module with its published input, for a user's own training loop."""

from typing import Any, ClassVar

import msgspec

from hearabouts.errors import UsageError
from hearabouts.nn import presets
from hearabouts.nn.classifier import Classifier
from hearabouts.nn.config import Network
from hearabouts.nn.networks import compact, cp_mobile, dcase2019, lcnn, patchwise, resnet
from hearabouts.types import Seconds


class _PresetClassifier(Classifier):
    _network_type: ClassVar[type[Network]]
    _preset: ClassVar[presets.InputPreset]

    def __init__(
        self, class_count: int, *, head_count: int = 1, seconds: Seconds | None = None, **settings: Any
    ) -> None:
        frontend, scaling, default_seconds = self._preset
        if not (seconds := default_seconds if seconds is None else seconds) >= 0.32:
            raise UsageError(f"seconds must be at least 0.32, got {seconds}; pass the length of a window")
        try:
            network = msgspec.convert(settings, self._network_type)
        except msgspec.ValidationError as error:
            names = ", ".join(self._network_type.__struct_fields__) or "none"
            raise UsageError(f"{type(self).__name__}: {error}; its settings are {names}") from error
        super().__init__(network, scaling, frontend, frontend.count_window_frames(seconds), class_count, head_count)


class LCNN(_PresetClassifier):
    """The light CNN of Shim et al., as a `Classifier` on 128 bands. Its settings are `attention` and `dropout`."""

    _network_type, _preset = lcnn.Lcnn, presets.LCNN


class ResNet(_PresetClassifier):
    """The ResNet that Shim et al. compare with, on `LCNN`'s input. Its settings are `attention`, `blocks`, `widths`."""

    _network_type, _preset = resnet.Resnet, presets.LCNN


class DCASE2019CNN(_PresetClassifier):
    """The network of Takeyama et al., on 40 bands and 10 s. Its settings are `batch_norm` and `dropout`.

    Before training, call `scaling.fit_statistics` with an iterable of training windows, to standardize each band.
    """

    _network_type, _preset = dcase2019.Dcase2019, presets.DCASE_2019


class CPMobile(_PresetClassifier):
    """CP-Mobile at the size of the DCASE 2024 baseline, on 256 bands. It has no settings."""

    _network_type, _preset = cp_mobile.CpMobile, presets.CP_MOBILE


class CompactCNN(_PresetClassifier):
    """The network of the recipe `default`, on 64 bands. Its settings are those of the network `compact`.

    In training mode each head gives logits for each of its two branches, shaped (2, examples, classes).
    Sum the loss over that axis, as in `sum(loss(branch_logits, labels) for branch_logits in logits)`.
    """

    _network_type, _preset = compact.Compact, presets.COMPACT


class PatchwiseCNN(_PresetClassifier):
    """The network of the recipe `embedded`, on 64 bands and 1 s. Its heads are like those of `CompactCNN`."""

    _network_type, _preset = patchwise.Patchwise, presets.EMBEDDED
