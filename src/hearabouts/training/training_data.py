"""The clips that one training may use, validated before it starts. Test clips go no further than this module."""

import logging
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from hearabouts.data.checks import (
    find_class_count_errors,
    find_conflicting_duplicates,
    find_label_warnings,
    find_silent_clips,
    find_split_leakage,
)
from hearabouts.data.dataset import (
    Clip,
    Dataset,
    find_missing_files,
    is_multi_label,
    list_classes,
    list_devices,
    log_warnings,
    raise_errors,
)
from hearabouts.data.duplicates import find_duplicates
from hearabouts.data.features import load_features
from hearabouts.data.grouping import infer_groups
from hearabouts.data.splits import split_by_group, subsample_clips
from hearabouts.errors import UsageError
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.frontend.settings import FrontEnd
from hearabouts.inference.card import Windowing
from hearabouts.inference.model import Model
from hearabouts.inference.problem_types import MULTI_LABEL, SINGLE_LABEL, ProblemType
from hearabouts.text import NO_LABELS
from hearabouts.training.recipes.settings import Recipe

_log = logging.getLogger(__name__)
_CALIBRATION_FRACTION = 0.3  # of the training clips
_MIN_FRAME_COUNT = 16


@dataclass(frozen=True)
class TrainingData:
    train: list[Clip]
    validation: list[Clip]
    calibration: list[Clip]
    """The validation clips or, without any, training clips that the first cycle of the training leaves out."""
    features: dict[Clip, Features]
    classes: tuple[str, ...]
    unreadable_count: int
    seed: int
    source: str
    """Identifies the data set and fold, also after an edit."""
    links: Sequence[tuple[Clip, Clip]] = ()
    """Pairs of clips that are duplicates or were inferred to share a recording, for `compute_group_ids`."""
    initial_model: Model | None = None
    """The model whose weights the training starts from."""
    problem: ProblemType = SINGLE_LABEL

    @property
    def devices(self) -> list[str]:
        return list_devices(self.train)


def prepare_training_data(
    dataset: Dataset, fold: int | str | None, recipe: Recipe, seed: int, job: Job
) -> TrainingData:
    """Validate the training clips of `fold`, compute their features, and hold out validation and calibration clips."""
    if not 0 <= seed < 2**32:
        raise UsageError(f"seed must be in [0, {2**32 - 1}], got {seed}; pass a non-negative integer")
    split, method, schedule = dataset.split(fold), recipe.method, recipe.schedule
    has_test_split = split.test != split.train
    raise_errors([*dataset.problems, *find_missing_files(split.train + split.validation).values()])
    raise_errors(find_class_count_errors(split.train, str(dataset.source)))
    problem = MULTI_LABEL if is_multi_label(split.train) else SINGLE_LABEL
    if problem is MULTI_LABEL and (schedule.specialists or not method.supports_multi_label):
        example = next(clip for clip in split.train if is_multi_label([clip]))
        raise UsageError(
            f"{example.source_location}: is labelled '{example.label}', but "
            f"{'--specialists' if schedule.specialists else f'the method {method.get_name()}'} needs one class "
            "for each clip; use the recipe default, pretrained or embedded, without specialists"
        )
    # This precedes every other use of the clips, so that teachers, students and validation all obey it.
    split = method.select_clips(split)
    if schedule.train_fraction < 1:
        split = replace(split, train=subsample_clips(split.train, schedule.train_fraction, seed))
    required_devices = method.find_required_devices(split.train)
    clips = [
        clip for clip in dict.fromkeys(split.train + split.validation) if clip.label or method.uses_unlabeled_clips
    ]

    features, unreadable_count = load_usable_features(clips, recipe.frontend, job)
    duplicates = find_duplicates(features, job)
    conflicts = find_conflicting_duplicates(duplicates, features)
    raise_errors(conflicts)
    train_clips = [clip for clip in split.train if clip in features]
    raise_errors(find_class_count_errors(train_clips, str(dataset.source)))
    log_warnings([*dataset.problems, *find_label_warnings(train_clips)])
    log_warnings([*conflicts, *(find_split_leakage(split, duplicates, "the split") if has_test_split else [])])
    classes = tuple(list_classes(train_clips))

    inferred_groups = infer_groups(features, job)
    if inferred_groups.summary:
        _log.info("%s", inferred_groups.summary)
    links = duplicates + inferred_groups.links
    validation_clips = [
        clip
        for clip in split.validation
        if clip in features
        and clip.label
        and (set(clip.labels) <= set(classes) if problem is MULTI_LABEL else clip.label in classes)
    ]
    if not validation_clips and schedule.validation:
        train_clips, held_out_clips = split_by_group(train_clips, schedule.validation, seed, links, required_devices)
        validation_clips = [clip for clip in held_out_clips if clip.label]
    if not validation_clips and schedule.keep == "best":
        _log.warning("no clips can be held out for validation, so the last epoch is kept")
    calibration_clips = []
    if schedule.calibrate:
        held_out_clips = (
            validation_clips or split_by_group(train_clips, _CALIBRATION_FRACTION, seed, links, required_devices)[1]
        )
        calibration_clips = [clip for clip in held_out_clips if clip.label]
        if not calibration_clips:
            _log.warning("no clips can be held out, so the confidence is not calibrated; add separate recordings")
    source = f"{dataset.source.absolute()} {fold}"
    return TrainingData(
        train_clips,
        validation_clips,
        calibration_clips,
        features,
        classes,
        unreadable_count,
        seed,
        source,
        links,
        problem=problem,
    )


def load_usable_features(clips: Sequence[Clip], frontend: FrontEnd, job: Job) -> tuple[dict[Clip, Features], int]:
    """Return the features of the readable, non-silent `clips` and the number of unreadable ones. Log the others."""
    features, read_errors = load_features(clips, frontend, job)
    for problem in read_errors:
        _log.error("%s", problem)
    silent_clips = find_silent_clips(features, job)
    log_warnings(list(silent_clips.values()))
    return {clip: features[clip] for clip in features if clip not in silent_clips}, len(read_errors)


def partition_training_data(data: TrainingData, recipe: Recipe) -> tuple[TrainingData, list[tuple[list[Clip], int]]]:
    """Return `data` restricted to the clips of the recipe's method, and that method's `partition_clips`.

    A specialist teacher receives its student's data, which also has the other target devices.
    """
    partitions = recipe.method.partition_clips(data.train, recipe.schedule.batch_size)
    train_clips = list(dict.fromkeys(clip for clips, _ in partitions for clip in clips))
    unused_devices = set(data.devices) - {clip.device for clip in train_clips}
    validation_clips, calibration_clips = (
        [clip for clip in clips if clip.device not in unused_devices] for clips in (data.validation, data.calibration)
    )
    return replace(data, train=train_clips, validation=validation_clips, calibration=calibration_clips), partitions


def select_windowing(data: TrainingData, recipe: Recipe) -> Windowing:
    """Return the recipe's windows, shortened to the median training clip if that is shorter."""
    if data.initial_model and data.initial_model.card.settings["windows"] == recipe.to_dict()["windows"]:
        return data.initial_model.card.windowing
    median_seconds = float(np.median([data.features[clip].seconds for clip in data.train if clip.label != NO_LABELS]))
    frontend, seconds = recipe.frontend, min(recipe.windows.seconds, median_seconds)
    frame_count, span = (
        max(count(seconds), _MIN_FRAME_COUNT) for count in (frontend.count_window_frames, frontend.count_frames)
    )
    return Windowing(frame_count, max(round(span * (1 - recipe.windows.overlap)), 1), recipe.windows.keep_silence)
