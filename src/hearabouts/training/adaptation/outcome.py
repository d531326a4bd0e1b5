"""What every way of adapting shares: its examples, its refusals, and the card of its result."""

from copy import replace
from typing import Literal, NoReturn

import numpy as np

from hearabouts import __version__
from hearabouts.data.fingerprints import compute_training_fingerprints
from hearabouts.errors import AdaptationError
from hearabouts.execution.job import Job
from hearabouts.inference.card import FORMAT_VERSION, Adapted, Card
from hearabouts.inference.problem_types import select_class_indices
from hearabouts.training.examples import Example, split_into_examples
from hearabouts.training.training_data import TrainingData
from hearabouts.types import FloatArray, IntArray, Seconds

_MIN_TOTAL_SECONDS: Seconds = 20.0
_MAX_EXAMPLE_COUNT = 600


def refuse_adaptation(cause: str, remedy: str) -> NoReturn:
    raise AdaptationError(f"not adapted: {cause}; {remedy}")


def select_labeled_clips(data: TrainingData) -> TrainingData:
    """Return `data` without its unlabeled clips, for a model that cannot use them. Refuse if there are no others."""
    clips = [clip for clip in data.train if clip.label]
    if data.train and not clips:
        refuse_adaptation(
            "this model already expects new devices, and without labels nothing could show that a change helps",
            "use it as it is, or label a few clips of each scene",
        )
    return replace(data, train=clips)


def sample_examples(data: TrainingData, card: Card) -> list[Example]:
    """Return up to `_MAX_EXAMPLE_COUNT` examples of `data.train`. Refuse if the clips are too short."""
    if (seconds := sum(data.features[clip].seconds for clip in data.train)) < _MIN_TOTAL_SECONDS:
        refuse_adaptation(f"{seconds:.0f} s of sound cannot tell a device from a place", "give a few minutes")
    examples = split_into_examples(data.train, data, card.windowing.frames / card.frontend.frame_rate)
    sampled_indices = np.random.default_rng(0).permutation(len(examples))[:_MAX_EXAMPLE_COUNT]
    return [examples[index] for index in sorted(sampled_indices)]


def check_predictions(scores: FloatArray, class_indices: IntArray) -> FloatArray:
    """Return 1 for each row of probabilities or logits that predicts its class, and 0 for the others."""
    return (select_class_indices(scores) == class_indices).astype(float)


def is_clear_gain(gains: FloatArray, group_ids: IntArray) -> bool:
    """Return whether the sum of `gains` exceeds its standard error, clustered by `group_ids`."""
    return bool(gains.sum() > np.linalg.norm(np.bincount(group_ids, gains - gains.mean())))


def build_adapted_card(card: Card, data: TrainingData, strategy: Literal["tuned", "equalised"], job: Job) -> Card:
    """Return `card` as that of a model for the device of `data` only."""
    clips, device = data.train, data.train[0].device
    fingerprints, checksums = compute_training_fingerprints({clip: data.features[clip] for clip in clips}, job)
    return replace(
        card,
        format_version=FORMAT_VERSION,
        hearabouts_version=__version__,
        devices=(device,),
        validation=None,
        specialists=(),
        adapted=Adapted(device, len(clips), sum(bool(clip.label) for clip in clips), strategy, card.devices),
        training_checksums=tuple(sorted({*card.training_checksums, *checksums})),
        training_fingerprints=card.training_fingerprints + fingerprints,
    )
