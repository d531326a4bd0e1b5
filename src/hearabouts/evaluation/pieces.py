"""Clips cut into pieces, for the accuracy after a few seconds of sound."""

import math
from copy import replace
from numbers import Real

from hearabouts.data.dataset import Clip
from hearabouts.errors import UsageError
from hearabouts.frontend.cache import Features
from hearabouts.frontend.settings import MIN_CLIP_SECONDS
from hearabouts.types import Seconds

_ROUNDING_SECONDS: Seconds = 0.01  # A clip of 9.999 s still has ten pieces of 1 s.
_MIN_SOUND_FRACTION = 0.5


def validate_clip_seconds(clip_seconds: Seconds | None) -> None:
    if clip_seconds is not None and not (
        isinstance(clip_seconds, Real) and MIN_CLIP_SECONDS <= float(clip_seconds) < math.inf
    ):
        raise UsageError(
            f"clip_seconds must be at least {MIN_CLIP_SECONDS}, got {clip_seconds!r}; pass seconds, such as 1"
        )


def count_pieces(features: Features, seconds: Seconds) -> int:
    """Return the number of whole pieces, which is 0 for a clip that is shorter than `seconds`."""
    return int((features.seconds + _ROUNDING_SECONDS) / seconds)


def has_enough_sound(piece: Features) -> bool:
    """Return whether `piece` is mostly sound. The padding of a clip is not a sample of its scene."""
    required_seconds = _MIN_SOUND_FRACTION * piece.seconds
    return piece.measure_sound_seconds(required_seconds) >= required_seconds


def cut_clip(clip: Clip, features: Features, seconds: Seconds) -> dict[Clip, Features]:
    """Return the consecutive pieces that are mostly sound or, if none is, the one with the most.

    A clip shorter than `seconds` is its own piece. All pieces of a clip have one group.
    """
    group, pieces = clip.group or f"{clip.file} {clip.start}", {}
    for index in range(max(count_pieces(features, seconds), 1)):
        piece = features.slice_time(index * seconds, (index + 1) * seconds)
        start = clip.start + index * seconds
        pieces[replace(clip, start=start, end=start + piece.seconds, group=group)] = piece
    if sound_pieces := {piece_clip: piece for piece_clip, piece in pieces.items() if has_enough_sound(piece)}:
        return sound_pieces
    return dict([max(pieces.items(), key=lambda item: item[1].measure_sound_seconds(seconds))])
