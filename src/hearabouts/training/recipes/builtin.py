"""The named recipes."""

from copy import replace

from hearabouts.encoders import yamnet
from hearabouts.nn import presets
from hearabouts.nn.networks.cp_mobile import CpMobile
from hearabouts.nn.networks.dcase2019 import Dcase2019
from hearabouts.nn.networks.lcnn import Lcnn
from hearabouts.nn.networks.patchwise import Patchwise
from hearabouts.nn.networks.pretrained import Pretrained
from hearabouts.nn.networks.resnet import Resnet
from hearabouts.simulation.settings import Simulation
from hearabouts.training.methods.dann import Dann
from hearabouts.training.methods.distillation import KdMcd, KdMmd, KdPretrained
from hearabouts.training.methods.mcd import Mcd
from hearabouts.training.methods.mmd import Mmd
from hearabouts.training.methods.probe import Probe
from hearabouts.training.recipes.settings import Augmentation, Recipe, Schedule, Windows

_DEFAULT = Recipe(
    "default",
    frontend=presets.COMPACT.frontend,
    scaling=presets.COMPACT.scaling,
    augmentation=Augmentation(
        time_roll=True,
        time_stretch=0.3,
        band_shift=2,
        swap_silence=True,
        simulation=Simulation(probability=0.9),
    ),
    schedule=Schedule(
        balance_classes=True,
        optimiser="adamw",
        learning_rate=4e-3,
        weight_decay=0.05,
        shape="one_cycle",
        label_smoothing=0.1,
        calibrate=True,
        storage="float16",
    ),
)


_PRETRAINED = Recipe(
    "pretrained",
    frontend=yamnet.FAST_FRONTEND,
    network=Pretrained(),
    method=Probe(),
    augmentation=_DEFAULT.augmentation,
    schedule=Schedule(balance_classes=True, calibrate=True),
)

_DISTILLED = replace(
    _DEFAULT,
    name="distilled",
    frontend=_PRETRAINED.frontend,
    scaling=replace(_DEFAULT.scaling, square=True),
    method=KdPretrained(),
)

_EMBEDDED = replace(
    _DEFAULT,
    name="embedded",
    frontend=presets.EMBEDDED.frontend,
    windows=Windows(presets.EMBEDDED.window_seconds),
    scaling=presets.EMBEDDED.scaling,
    network=Patchwise(),
)

_BASELINE = Recipe(
    "baseline",
    frontend=presets.DCASE_2019.frontend,
    windows=Windows(presets.DCASE_2019.window_seconds),
    scaling=presets.DCASE_2019.scaling,
    network=Dcase2019(),
    schedule=Schedule(epochs=200, batch_size=64, validation=0.3, keep="best"),
)
_DOMAIN_ADAPTATION = replace(_BASELINE, network=Dcase2019(batch_norm=False))

_LCNN = Recipe(
    "lcnn",
    frontend=presets.LCNN.frontend,
    windows=Windows(presets.LCNN.window_seconds, overlap=0.5),
    scaling=presets.LCNN.scaling,
    network=Lcnn(),
    augmentation=Augmentation(mixup_alpha=0.1, mask_bands=27, mask_frames=100),
    schedule=Schedule(epochs=800, batch_size=24, optimiser="sgd", weight_decay=1e-3, shape="restarts"),
)

_CP_MOBILE = Recipe(
    "cp-mobile",
    frontend=presets.CP_MOBILE.frontend,
    scaling=presets.CP_MOBILE.scaling,
    network=CpMobile(),
    augmentation=Augmentation(time_roll=True, mixstyle=0.4, mask_bands=48, mask_energies=True),
    schedule=Schedule(
        epochs=150, optimiser="adamw", learning_rate=5e-3, weight_decay=1e-4, shape="one_cycle", storage="float16"
    ),
)

_RECIPES_WITH_DESCRIPTIONS = [
    (_DEFAULT, "A small CNN and texture statistics, trained on simulated devices. Needs no device labels."),
    (_PRETRAINED, "A linear head on Google's YAMNet. The most accurate; 3 MB, and needs no PyTorch."),
    (_DISTILLED, "The network of default, taught by pretrained. It also learns from unlabelled clips."),
    (_EMBEDDED, "For microcontrollers: 16 kHz, windows of 1 s, and a network that keeps its accuracy in int8."),
    (_CP_MOBILE, "CP-Mobile with Freq-MixStyle, the DCASE 2024 baseline (Schmid et al.)."),
    (_BASELINE, "The DCASE 2019 baseline CNN, on all devices pooled."),
    (
        replace(_DOMAIN_ADAPTATION, name="dann", method=Dann()),
        "Domain-adversarial training against a device classifier.",
    ),
    (replace(_DOMAIN_ADAPTATION, name="mmd", method=Mmd()), "Minimizes the maximum mean discrepancy between devices."),
    (replace(_DOMAIN_ADAPTATION, name="mcd", method=Mcd()), "Maximum classifier discrepancy."),
    (replace(_DOMAIN_ADAPTATION, name="kd-mmd", method=KdMmd()), "MMD specialists distilled into one model."),
    (replace(_DOMAIN_ADAPTATION, name="kd-mcd", method=KdMcd()), "MCD specialists distilled (Takeyama et al.)."),
    (_LCNN, "A light CNN with CBAM, mixup and SpecAugment (Shim et al.)."),
    (
        replace(_LCNN, name="resnet", network=Resnet(), augmentation=Augmentation(mixup_alpha=0.1)),
        "The ResNet with mixup that Shim et al. compare with.",
    ),
]
RECIPES = {recipe.name: recipe for recipe, _ in _RECIPES_WITH_DESCRIPTIONS}
DESCRIPTIONS = {recipe.name: description for recipe, description in _RECIPES_WITH_DESCRIPTIONS}
