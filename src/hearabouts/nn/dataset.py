"""A data set as a `torch.utils.data.Dataset` of windows of mel energies."""

import weakref
from collections.abc import Collection
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hearabouts.data.dataset import is_multi_label, list_classes, list_devices, raise_errors
from hearabouts.data.features import load_features
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.errors import DataError, UsageError, format_spelling_hint
from hearabouts.execution.job import Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.frontend.windows import MAX_IGNORED_TAIL_FRACTION, drop_silent_frames, repeat_pad_frames
from hearabouts.nn.classifier import Classifier
from hearabouts.nn.loading import FrozenClassifier
from hearabouts.text import format_truncated_list, make_name_key

UNLABELED = -100  # the default `ignore_index` of torch's cross-entropy


class WindowDataset(Dataset[tuple[Tensor, int, int]]):
    """The windows of one split of a data set, in the form that `network` takes.

    An item is (energies, label, device): mel energies shaped (frames, bands), an index into `classes` or -100 for an
    unlabeled clip, and an index into `devices`. Windows cover each clip, and a short clip is repeated to fill one.
    In the training split, torch's generator shifts a window at each access. Digital silence is left out.
    The features are computed once, and read from the cache.

    Parameters
    ----------
    data
        A data set, in any form that `hearabouts.load_dataset` takes.
    network
        A module of `hearabouts.nn`, which gives the front end, the length of a window and any classes.
    split
        "train", "validation" or "test".
    fold
        One of the data set's folds.
    devices
        The devices whose clips are used. By default, all.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.

    Attributes
    ----------
    classes, devices
        The names that the indices refer to. They are the same for every split and selection of devices.
    clips
        The clip of each item.

    Raises
    ------
    HearaboutsError
        If the data set is invalid or multi-label, a clip is unreadable, the selection is empty, or `network` has other
        classes.
    """

    def __init__(
        self,
        data: DatasetSource,
        network: Classifier | FrozenClassifier,
        *,
        split: Literal["train", "validation", "test"] = "train",
        fold: int | str | None = None,
        devices: Collection[str] | None = None,
        progress: ProgressOption = True,
    ) -> None:
        dataset = load_dataset(data)
        raise_errors(dataset.problems)
        clips_by_split = vars(dataset.split(fold))
        if split not in clips_by_split:
            raise UsageError(f"there is no split {split!r}; {format_spelling_hint(str(split), clips_by_split)}")
        if split == "test" and clips_by_split["test"] == clips_by_split["train"]:
            remedy = "pass fold" if dataset.folds else "add a 'split' column"
            raise DataError(f"{dataset.source}: has no test split; {remedy}")
        if is_multi_label(dataset.clips):
            raise DataError(
                f"{dataset.source}: has clips with several labels or none, but an item holds one class index; "
                "give each clip one label, or use `hearabouts.train`"
            )
        self.devices = list_devices(dataset.clips)
        self.classes = network.classes or tuple(list_classes(dataset.clips))
        if len(self.classes) != network.class_count:
            raise DataError(
                f"{dataset.source}: has {len(self.classes)} classes, and the network {network.class_count}; "
                f"build it with class_count={len(self.classes)}"
            )
        self._device_indices = {make_name_key(name): index for index, name in enumerate(self.devices)}
        self._class_indices = {make_name_key(name): index for index, name in enumerate(self.classes)} | {"": UNLABELED}
        selected_devices = [devices] if isinstance(devices, str) else self.devices if devices is None else devices
        device_keys = set(map(make_name_key, selected_devices))
        if absent_devices := sorted(device_keys - self._device_indices.keys()):
            hint = format_spelling_hint(absent_devices[0], self.devices)
            raise DataError(f"{dataset.source}: has no device '{absent_devices[0]}'; {hint}")
        clips = [clip for clip in clips_by_split[split] if make_name_key(clip.device) in device_keys]
        if labels := {clip.label or "" for clip in clips if make_name_key(clip.label or "") not in self._class_indices}:
            raise DataError(
                f"{dataset.source}: the network does not know {format_truncated_list(sorted(labels))}; "
                "replace its heads, and set its classes and class_count"
            )

        job = Job(progress=progress)
        weakref.finalize(self, job.__exit__)  # Its lease keeps the features in the cache until then.
        self._features, problems = load_features(clips, network.frontend, job)
        raise_errors(problems)
        self._frame_count, self._is_shifted = network.frame_count, split == "train"
        self.clips, self._starts = [], []
        for clip, features in self._features.items():
            last_start = max(features.frame_count - self._frame_count, 0)
            start_limit = max(features.frame_count - int(MAX_IGNORED_TAIL_FRACTION * self._frame_count), 1)
            for start in (min(start, last_start) for start in range(0, start_limit, self._frame_count)):
                if features.read(start, self._frame_count).any():
                    self.clips.append(clip)
                    self._starts.append(start)
        if not self.clips:
            raise DataError(f"{dataset.source}: has no {split} clips with sound from these devices; select others")

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> tuple[Tensor, int, int]:
        clip, start, frame_count = self.clips[index], self._starts[index], self._frame_count
        features = self._features[clip]
        energies = features.read(start, frame_count)
        if self._is_shifted:
            last_start = min(start + frame_count // 2, max(features.frame_count - frame_count, 0))
            shifted_start = int(torch.randint(max(start - frame_count // 2, 0), last_start + 1, ()))
            shifted_energies = features.read(shifted_start, frame_count)
            energies = shifted_energies if shifted_energies.any() else energies
        window = np.array(repeat_pad_frames(drop_silent_frames(energies), frame_count))
        label_key, device_key = make_name_key(clip.label or ""), make_name_key(clip.device)
        return torch.from_numpy(window), self._class_indices[label_key], self._device_indices[device_key]
