"""Embeddings of training windows, which are saved with a device-robust model so that `adapt` can tune its head."""

from collections.abc import Sequence

import numpy as np

from hearabouts.evaluation.metrics import group_indices_by_name
from hearabouts.execution.job import Job
from hearabouts.inference.problem_types import MULTI_LABEL
from hearabouts.training.embedding import WindowEmbedder
from hearabouts.training.examples import Example
from hearabouts.training.training_data import TrainingData
from hearabouts.types import FloatArray

REFERENCE_KEY = "reference.embeddings"  # in the model file's weights
_TOTAL_WINDOW_COUNT, _MIN_WINDOWS_PER_CLASS = 192, 2


def compute_references(
    examples: Sequence[Example], data: TrainingData, embedder: WindowEmbedder, job: Job
) -> dict[str, FloatArray]:
    """Return `REFERENCE_KEY`, shaped (classes, windows, embedding size), if each class has examples of its own."""
    classes = data.classes
    if data.problem is MULTI_LABEL or not {example.clip.label for example in examples} >= set(classes):
        return {}
    rng, window_count = np.random.default_rng(0), max(_TOTAL_WINDOW_COUNT // len(classes), _MIN_WINDOWS_PER_CLASS)
    indices_by_label = group_indices_by_name([example.clip.label or "" for example in examples])
    indices = np.concatenate([np.resize(rng.permutation(indices_by_label[label]), window_count) for label in classes])
    # In random order, since an example gets the silence of its neighbor.
    order = rng.permutation(len(indices))
    embeddings = embedder.embed_examples([examples[index] for index in indices[order]], job)
    return {REFERENCE_KEY: embeddings[order.argsort()].reshape(len(classes), window_count, -1)}
