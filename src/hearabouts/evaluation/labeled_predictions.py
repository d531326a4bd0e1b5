"""Select the labelled test clips, and pair them with a system's predictions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hearabouts.data.dataset import UNKNOWN_DEVICE, Clip, Dataset, log_warnings, raise_errors
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.errors import DataError
from hearabouts.frontend.cache import Features
from hearabouts.inference.model import Model
from hearabouts.text import format_count, join_labels, make_name_key, split_labels
from hearabouts.types import FloatArray


@dataclass(frozen=True, eq=False)
class Detections:
    """The output of a model's detector for each clip. A clip without sound has the score NaN."""

    in_distribution_scores: FloatArray
    is_unknown: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class LabeledPredictions:
    """A system's output for each of `clips`."""

    system_title: str
    """The title of the model or of the predictions file."""
    dataset_title: str
    """The title of the data set and its fold."""
    classes: tuple[str, ...]
    """The labels that the system can predict."""
    clips: Sequence[Clip]
    predicted_labels: Sequence[str]
    probabilities: FloatArray | None
    """Shaped (clips, classes)."""
    trained_devices: tuple[str, ...] = ()
    embeddings: FloatArray | None = None
    features: Sequence[Features] | None = None
    uncut_features: Sequence[Features] | None = None
    """If `clips` are pieces, the features of the clip that each was cut from."""
    detections: Detections | None = None
    models: Sequence[Model] | None = None
    """The general model or the specialist that predicted each clip."""
    learning_curve: Sequence[Mapping[str, float]] = ()
    is_multi_label: bool = False
    """If it is set, each label lists the classes that apply, as `join_labels` does."""

    @cached_property
    def true_labels(self) -> list[str]:
        """The true labels, in the system's spelling where it has one."""
        classes_by_key = {make_name_key(label): label for label in self.classes}
        labels = [clip.label or "" for clip in self.clips]

        def respell_label(label: str) -> str:
            names = split_labels(label) if self.is_multi_label else [label]
            return join_labels(classes_by_key.get(make_name_key(name), name) for name in names)

        spellings = {label: respell_label(label) for label in set(labels)}
        return [spellings[label] for label in labels]

    @cached_property
    def is_correct(self) -> FloatArray:
        """1.0 for each clip whose predicted label is its true label, and otherwise 0.0."""
        pairs = zip(self.predicted_labels, self.true_labels, strict=True)
        return np.array([predicted_label == true_label for predicted_label, true_label in pairs], float)

    @cached_property
    def confidence(self) -> FloatArray | None:
        if self.probabilities is not None and self.is_multi_label:  # that every class is right
            return np.maximum(self.probabilities, 1 - self.probabilities).prod(axis=1)
        return None if self.probabilities is None else self.probabilities.max(axis=1)

    def is_unseen(self, device: str) -> bool:
        return _is_absent(device, self._trained_device_keys)

    @cached_property
    def _trained_device_keys(self) -> set[str]:
        return _make_device_keys(self.trained_devices)


def is_unseen(device: str, trained_devices: Collection[str]) -> bool:
    """Return whether `device` is named and not in `trained_devices`. False if `trained_devices` names no device."""
    return _is_absent(device, _make_device_keys(trained_devices))


def _make_device_keys(devices: Collection[str]) -> set[str]:
    return set(map(make_name_key, devices)) - {UNKNOWN_DEVICE}


def _is_absent(device: str, device_keys: set[str]) -> bool:
    return bool(device_keys) and (key := make_name_key(device)) != UNKNOWN_DEVICE and key not in device_keys


def load_test_dataset(data: DatasetSource, *, complete_annotations: bool = False) -> Dataset:
    """Load `data` and log its warnings, such as recordings without a row. A loaded `Dataset` is returned unchanged."""
    if isinstance(data, Dataset):
        return data
    dataset = load_dataset(data, complete_annotations=complete_annotations)
    log_warnings([problem for problem in dataset.problems if problem.severity == "warning"])
    return dataset


def select_labeled_test_clips(dataset: Dataset, fold: int | str | None) -> tuple[list[Clip], list[str]]:
    """Return the labelled test clips of `fold`, and a note on unlabelled ones. Raise `DataError` if there are none."""
    raise_errors(dataset.problems)
    if not (test_clips := dataset.split(fold).test):
        raise DataError(
            f"{dataset.source}: has no test split; name one 'test', or pass only the clips that should be scored"
        )
    if not (clips := [clip for clip in test_clips if clip.label]):
        raise DataError(f"{dataset.source}: has no labelled test clips; label some, or use `hearabouts predict`")
    unlabeled_count = len(test_clips) - len(clips)
    return clips, [f"Left out: {format_count(unlabeled_count, 'clip')} without a label."] if unlabeled_count else []
