"""Clips to examples, and the order in which examples are sampled."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from hearabouts.data.dataset import Clip
from hearabouts.frontend.cache import Features
from hearabouts.frontend.windows import compute_nonsilent_mask
from hearabouts.training.recipes.settings import Schedule
from hearabouts.training.training_data import TrainingData
from hearabouts.types import FloatArray, IntArray, Seconds

_EXAMPLE_SECONDS: Seconds = 10.0
_AUTO_SAMPLE_COUNT = 5000  # times the square root of the number of examples


@dataclass(frozen=True)
class Example:
    """A segment of `clip` of about ten seconds. A long recording gives many, so that an epoch covers all of it."""

    clip: Clip
    start: Seconds
    end: Seconds
    features: Features

    @cached_property
    def nonsilent_mask(self) -> NDArray[np.bool_]:
        return compute_nonsilent_mask(self.features.read())


def split_into_examples(clips: Sequence[Clip], data: TrainingData, window_seconds: Seconds) -> list[Example]:
    """Return the equally long segments of each of `clips`, except those that are digital silence."""
    examples = []
    for clip in clips:
        clip_features = data.features[clip]
        example_count = max(int(clip_features.seconds / max(_EXAMPLE_SECONDS, window_seconds)), 1)
        for start, end in pairwise(np.linspace(0, clip_features.seconds, example_count + 1).tolist()):
            if (example := Example(clip, start, end, clip_features.slice_time(start, end))).nonsilent_mask.any():
                examples.append(example)
    return examples


def count_epochs(schedule: Schedule, example_count: int) -> int:
    """Resolve `schedule.epochs` for a training on `example_count` examples."""
    if schedule.epochs == "auto":
        return math.ceil(schedule.effort * _AUTO_SAMPLE_COUNT / math.sqrt(example_count))
    return schedule.epochs


class EpochSampler:
    """An infinite sequence of indices into `examples`, shuffled for each epoch, with random access.

    With `balance_classes`, `example_weights` gives the relative frequencies within each class.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        balance_classes: bool,
        seed: Sequence[int],
        example_weights: FloatArray | float = 1.0,
    ) -> None:
        sample_weights = (
            _compute_balanced_weights(examples, example_weights) if balance_classes else np.ones(len(examples))
        )
        self._bin_edges, self._seed = np.cumsum(sample_weights) * len(examples) / sample_weights.sum(), seed
        self._get_epoch_indices = lru_cache(2)(self._sample_epoch_indices)

    def get_indices(self, offset: int, count: int) -> IntArray:
        """Return `count` indices of the sequence from `offset`."""
        positions = (divmod(position, len(self._bin_edges)) for position in range(offset, offset + count))
        return np.array([self._get_epoch_indices(epoch)[index] for epoch, index in positions])

    def _sample_epoch_indices(self, epoch: int) -> IntArray:
        rng = np.random.default_rng([*self._seed, epoch, 1])
        # Systematic sampling: with equal weights, each example occurs once in each epoch.
        return rng.permutation(np.searchsorted(self._bin_edges[:-1], np.arange(len(self._bin_edges)) + rng.random()))


def _compute_balanced_weights(examples: Sequence[Example], example_weights: FloatArray | float) -> FloatArray:
    """Return weights with an equal sum for each class, in which a clip counts by the square root of its length."""
    example_counts = Counter(example.clip for example in examples)
    sample_weights = example_weights * np.array([example_counts[example.clip] ** -0.5 for example in examples])
    labels, class_indices = np.unique([example.clip.label or "" for example in examples], return_inverse=True)
    class_weights = np.bincount(class_indices, sample_weights)
    class_totals = np.ones(len(labels))
    if not labels[0] and len(labels) > 1:  # Unlabeled examples keep their fraction of the total, up to 0.5.
        class_totals[0] = (len(labels) - 1) * min(class_weights[0] / class_weights[1:].sum(), 1)
    return sample_weights * class_totals[class_indices] / class_weights[class_indices]
