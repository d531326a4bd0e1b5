"""`sounds`: a ready-made, multi-label model of everyday sources, from groups of YAMNet's AudioSet classes."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import msgspec

from hearabouts import __version__
from hearabouts.data.tables import read_text
from hearabouts.encoders import yamnet
from hearabouts.errors import ModelError
from hearabouts.inference.card import Card, Windowing
from hearabouts.inference.head import HeadConfig
from hearabouts.inference.model_file import ModelArtifacts
from hearabouts.text import LABEL_SEPARATOR, make_name_key

DEFINITION_PATH = Path(__file__).with_name("sounds.toml")
DEFAULT_THRESHOLD = 0.15
_MAX_CLASS_COUNT = 600


class SoundClass(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    audioset: tuple[str, ...] = ()
    threshold: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None


def read_sound_classes(path: Path = DEFINITION_PATH) -> dict[str, SoundClass]:
    """Return the classes in the TOML file `path`. One without `audioset` is that of `sounds`, or else of AudioSet."""
    remedy = 'write a table for each class, as in [owl] followed by audioset = ["Owl", "Hoot"]'
    try:
        classes = msgspec.convert(tomllib.loads(read_text(path)), dict[str, SoundClass])
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise ModelError(f"{path}: is not a list of sounds ({error}); {remedy}") from error
    keys = set(map(make_name_key, classes))
    if not 0 < len(keys) == len(classes) <= _MAX_CLASS_COUNT or "" in keys or LABEL_SEPARATOR in "".join(keys):
        raise ModelError(
            f"{path}: needs 1 to {_MAX_CLASS_COUNT} classes, with distinct names and no semicolon; {remedy}"
        )
    built_in_classes = {} if path == DEFINITION_PATH else read_sound_classes()
    resolved_classes = {}
    for name, entry in classes.items():
        base = entry if entry.audioset else built_in_classes.get(make_name_key(name), SoundClass((name,)))
        resolved_classes[name] = SoundClass(base.audioset, entry.threshold or base.threshold or DEFAULT_THRESHOLD)
    return resolved_classes


def build_sounds_artifacts(classes: Mapping[str, SoundClass], name: str) -> ModelArtifacts:
    """Return a model in which each class has the probability 0.5 at its threshold. `name` is its source."""
    audioset_names = yamnet.read_class_names()
    indices_by_key = {make_name_key(label): index for index, label in enumerate(audioset_names)}

    def find_index(label: str) -> int:
        if (key := make_name_key(label)) not in indices_by_key:
            candidates = [other for other in audioset_names if key in other.lower()][:5]
            hint = " or ".join(map(repr, candidates or get_close_matches(label.capitalize(), audioset_names, 3, 0)))
            raise ModelError(f"{name}: AudioSet has no class '{label}'; did you mean {hint}?")
        return indices_by_key[key]

    groups = [list(map(find_index, entry.audioset)) for entry in classes.values()]
    tagger = yamnet.build_tagger_graph(groups, [entry.threshold or DEFAULT_THRESHOLD for entry in classes.values()])
    frame_count, recipe_name = yamnet.TAGGER_FRAME_COUNT, Path(name).stem
    settings: dict[str, Any] = {"name": recipe_name, "sounds": msgspec.json.decode(msgspec.json.encode(classes))}
    card = Card(
        hearabouts_version=__version__,
        recipe=recipe_name,
        classes=tuple(classes),
        devices=(),
        parameters=tagger.parameter_count,
        parameter_bytes=len(tagger.graph),
        macs_per_second=round(tagger.mac_count * yamnet.FRONTEND.frame_rate / frame_count),
        macs_per_window=tagger.mac_count,
        frontend=yamnet.FRONTEND,
        windowing=Windowing(frame_count, frame_count, keep_silence=False),
        head=HeadConfig("multi_label", "logits"),
        seed=0,
        epochs=0,
        training_clips=0,
        unreadable_clips=0,
        validation=None,
        calibration=None,
        settings=settings,
        encoder_credit=tagger.license_text.partition("\n")[0],
    )
    return ModelArtifacts(card, tagger.graph, b"", b"", tagger.license_text.encode())
