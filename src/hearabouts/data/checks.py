"""Compute a data set's statistics, and find its errors and warnings."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from typing import Any

from hearabouts.audio.quality import CLIPPED, MIN_SOUND_SECONDS_BESIDE_FAULT, PARTLY_NO_SIGNAL
from hearabouts.data.data_frames import build_data_frame
from hearabouts.data.dataset import (
    Clip,
    Dataset,
    DatasetSummary,
    Folds,
    Problem,
    Split,
    find_missing_files,
    list_classes,
)
from hearabouts.data.duplicates import find_duplicates
from hearabouts.data.features import load_features
from hearabouts.data.grouping import infer_groups
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.data.splits import compute_group_ids
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.frontend.cache import Features
from hearabouts.frontend.settings import FrontEnd
from hearabouts.text import format_count, format_truncated_list, make_natural_sort_key

MAX_CLASS_COUNT = 2000
_MIN_CLASS_CLIP_COUNT = 5
_DOMINANT_DEVICE_FRACTION = 0.9
_SPLIT_DISPLAY_NAMES = {"train": "training", "validation": "validation", "test": "test"}


@dataclass(frozen=True)
class DatasetReport:
    """The statistics and problems of a data set, as returned by `check`.

    Attributes
    ----------
    clips
        The number of clips.
    unlabelled
        The number of clips without a label.
    hours
        The total duration of the readable clips.
    classes, devices
        The number of clips of each class, and of each device.
    class_hours, device_hours
        The duration of each class, and of each device.
    folds
        For each fold, the number of clips in `train`, `validation` and `test`.
    problems
        The errors and warnings, each with a `severity` and a `message`.
    metadata_columns
        The manifest's columns that hearabouts does not interpret.
    notes
        How the data was read, and which groups were inferred.
    """

    clips: int
    unlabelled: int
    hours: float
    classes: dict[str, int]
    devices: dict[str, int]
    class_hours: dict[str, float]
    device_hours: dict[str, float]
    folds: dict[str, dict[str, int]]
    problems: list[Problem]
    metadata_columns: list[str]
    notes: list[str]

    @property
    def usable(self) -> bool:
        """Whether none of `problems` is an error."""
        return all(problem.severity != "error" for problem in self.problems)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as a dictionary that can be serialized as JSON."""
        return asdict(self)

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return the problems as a data frame.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            One row for each problem, with the columns `severity` and `message`.

        Raises
        ------
        HearaboutsError
            If `backend` is unknown or not installed.
        """
        columns = {name: [getattr(problem, name) for problem in self.problems] for name in ("severity", "message")}
        return build_data_frame(columns, backend)

    def _build_summary(self) -> DatasetSummary:
        title = f"DatasetReport ({'usable' if self.usable else 'not usable'}, {self.hours:.2f} h)"
        return DatasetSummary(title, self.clips, self.classes, self.devices, self.folds, self.problems)

    def __repr__(self) -> str:
        return self._build_summary().format_text()

    def _repr_html_(self) -> str:
        return self._build_summary().format_html()


def check(
    data: DatasetSource,
    *,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> DatasetReport:
    """Count a data set's clips and hours, and find every problem. This decodes all of its audio.

    Parameters
    ----------
    data
        A directory, a manifest, a data frame or a `Dataset`, as for `load_dataset`.
    executor
        Runs the parallel work. By default the call creates threads or processes of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    DatasetReport
        The statistics, and the problems of individual rows and recordings, which are not raised.

    Raises
    ------
    DataError
        If `data` cannot be loaded at all.
    """
    with Job(executor, progress, cancellation) as job:
        return _build_dataset_report(load_dataset(data), job)


def _build_dataset_report(dataset: Dataset, job: Job) -> DatasetReport:
    clips = dataset.clips
    missing_files = find_missing_files(clips)
    features, read_errors = load_features([clip for clip in clips if clip not in missing_files], FrontEnd(), job)
    duplicates, silent_clips = find_duplicates(features, job), find_silent_clips(features, job)
    usable_features = {clip: features[clip] for clip in features if clip not in silent_clips}
    group_summary = infer_groups(usable_features, job).summary
    problems = [*dataset.problems, *missing_files.values(), *read_errors, *silent_clips.values()]
    problems += find_conflicting_duplicates(duplicates, features) + find_class_count_errors(clips, str(dataset.source))
    problems += find_label_warnings(clips) + _find_quality_warnings(usable_features, job)
    problems += _find_dataset_leakage(dataset, duplicates)

    def count_clips_and_hours(named_clips: Sequence[tuple[str, Clip]]) -> tuple[dict[str, int], dict[str, float]]:
        counts, hours = Counter(name for name, _ in named_clips), defaultdict[str, float](float)
        for name, clip in named_clips:
            hours[name] += features[clip].seconds / 3600 if clip in features else 0
        sorted_names = sorted(filter(None, counts), key=make_natural_sort_key)
        return {name: counts[name] for name in sorted_names}, {name: hours[name] for name in sorted_names}

    classes, class_hours = count_clips_and_hours(
        [(label, clip) for clip in clips for label in clip.labels or filter(None, [clip.label])]
    )
    devices, device_hours = count_clips_and_hours([(clip.device, clip) for clip in clips])
    folds = {name: _count_fold_clips(dataset.folds, name) for name in dataset.folds}
    unlabeled_count, hours = sum(not clip.label for clip in clips), sum(device_hours.values())
    return DatasetReport(
        len(clips),
        unlabeled_count,
        hours,
        classes,
        devices,
        class_hours,
        device_hours,
        folds,
        problems,
        list(dataset.metadata_columns),
        [*dataset.notes, *filter(None, [group_summary])],
    )


def _count_fold_clips(folds: Mapping[str, Split], name: str) -> dict[str, int]:
    if isinstance(folds, Folds):
        return folds.count_clips(name)
    return {split_name: len(clips) for split_name, clips in vars(folds[name]).items()}


def _find_dataset_leakage(dataset: Dataset, duplicates: Sequence[tuple[Clip, Clip]]) -> list[Problem]:
    folds, own_split = dataset.folds, dataset.own_split
    if isinstance(folds, Folds) and folds.is_rotating:  # A single pass, whatever the number of folds
        test_entries = [(f"fold {name}", index) for name, indices in folds.overrides.items() for index in indices]
        test_indices = {index for _, index in test_entries}
        other_entries = [
            (_SPLIT_DISPLAY_NAMES[split_name], index)
            for index, split_name in folds.defaults.items()
            if index not in test_indices
        ]
        split_names = {index: split_name for split_name, index in other_entries + test_entries}
        problems = _find_leakage(
            [(split_name, folds.clips[index]) for index, split_name in split_names.items()], duplicates, "the folds"
        )
    else:
        problems = [
            problem
            for name, split in folds.items()
            for problem in find_split_leakage(split, duplicates, f"fold {name}")
        ]
        if own_split in folds.values():
            return problems
    return problems + (find_split_leakage(own_split, duplicates, "the split") if own_split else [])


def find_silent_clips(features: Mapping[Clip, Features], job: Job) -> dict[Clip, Problem]:
    """Return a warning for each clip in `features` that is digital silence, or has no signal, throughout."""
    problems = {}
    for clip, clip_features in job.iter_until_cancelled(features.items()):
        sound_seconds = clip_features.measure_sound_seconds(MIN_SOUND_SECONDS_BESIDE_FAULT)
        if clip_features.is_only_fault(sound_seconds):
            cause = "has no signal, only dither, hum, a tone or timecode"
        elif sound_seconds:
            continue
        else:
            cause = "is digital silence"
        problems[clip] = Problem("warning", f"{clip.source_location}: {cause}, so training leaves it out")
    return problems


def _find_quality_warnings(features: Mapping[Clip, Features], job: Job) -> list[Problem]:
    """Return one warning for the clipped clips in `features`, and one for those that have no signal in part."""
    locations_by_flag = defaultdict(list)
    for clip, clip_features in job.iter_until_cancelled(features.items()):
        for flag in clip_features.summarize_quality().flags:
            locations_by_flag[flag].append(clip.source_location)
    causes = {
        CLIPPED: "clipped samples; lower the recorder's gain",
        PARTLY_NO_SIGNAL: "seconds without signal, which training skips",
    }
    return [
        Problem("warning", f"{locations[0]}: has {causes[flag]} ({format_count(len(locations), 'clip')} in all)")
        for flag, locations in locations_by_flag.items()
    ]


def find_conflicting_duplicates(
    duplicates: Iterable[tuple[Clip, Clip]], features: Mapping[Clip, Features]
) -> list[Problem]:
    """Return a problem for each pair in `duplicates` with different labels: an error if the audio is identical."""
    problems = []
    for first, second in duplicates:
        if first.label and second.label and first.label != second.label:
            is_identical = features[first].content_digest == features[second].content_digest
            message = (
                f"{second.source_location}: is labelled '{second.label}' but "
                f"{'is' if is_identical else 'sounds like'} a copy "
                f"of {first.source_location}, labelled '{first.label}'; keep one label"
            )
            problems.append(Problem("error" if is_identical else "warning", message))
    return problems


def find_class_count_errors(clips: Sequence[Clip], source: str) -> list[Problem]:
    """Return an error unless `clips` have up to `MAX_CLASS_COUNT` classes, and two different labels."""
    labels = set(list_classes(clips))
    if len(labels) > MAX_CLASS_COUNT:
        return [Problem("error", f"{source}: has {len(labels):,} labels; merge them to {MAX_CLASS_COUNT:,} at most")]
    if len(labels := {clip.label for clip in clips if clip.label}) > 1:
        return []
    remedy = "pass a directory with one subdirectory for each label, or a manifest file"
    if not labels and any(clip.row for clip in clips):
        remedy = "fill in its column label"
    if labels and any(clip.end < math.inf for clip in clips):
        remedy = "label other sound too or, if every occurrence is marked, pass --complete-annotations"
    cause = f"only the label '{labels.pop()}'" if labels else "no labelled clips"
    return [Problem("error", f"{source}: has {cause}, and training needs two classes; {remedy}")]


def find_label_warnings(clips: Iterable[Clip]) -> list[Problem]:
    """Return warnings for the classes in `clips` that have few clips, or that are confounded with a device."""
    counts_by_label: dict[str, Counter[str]] = defaultdict(Counter)
    for clip in clips:
        for label in clip.labels:
            counts_by_label[label][clip.device] += 1
    messages = []
    if rare_labels := sorted(
        label for label, counts in counts_by_label.items() if counts.total() < _MIN_CLASS_CLIP_COUNT
    ):
        messages.append(
            f"fewer than {_MIN_CLASS_CLIP_COUNT} clips of {format_truncated_list(rare_labels)}; "
            "add clips for a more reliable model"
        )
    total_counts = sum(counts_by_label.values(), Counter[str]())
    confounded_labels = [
        f"{label} ({device})"
        for label, counts in sorted(counts_by_label.items())
        for device, count in counts.most_common(1)
        if len(total_counts) > 1 and count >= _DOMINANT_DEVICE_FRACTION * max(counts.total(), total_counts[device])
    ]
    main_devices = {counts.most_common(1)[0][0] for counts in counts_by_label.values()}
    if not confounded_labels and len(main_devices) > 1 and all(len(counts) == 1 for counts in counts_by_label.values()):
        confounded_labels = [f"{label} ({next(iter(counts))})" for label, counts in sorted(counts_by_label.items())]
    if confounded_labels:
        messages.append(
            f"{format_truncated_list(confounded_labels)}: each was recorded by its own device, so the model may "
            "learn the device and not the scene; record each scene with several devices"
        )
    return [Problem("warning", message) for message in messages]


def find_split_leakage(split: Split, duplicates: Iterable[tuple[Clip, Clip]], description: str) -> list[Problem]:
    """Return a warning for each group of clips that spans two subsets of `split`, which `description` names."""
    entries = [(_SPLIT_DISPLAY_NAMES[split_name], clip) for split_name, clips in vars(split).items() for clip in clips]
    return _find_leakage(entries, duplicates, description)


def _find_leakage(
    entries: Sequence[tuple[str, Clip]], duplicates: Iterable[tuple[Clip, Clip]], description: str
) -> list[Problem]:
    """Return the warnings of `find_split_leakage`, for `entries` of (split name, clip)."""
    first_entries: dict[int, tuple[str, Clip]] = {}
    problems: dict[int, Problem] = {}
    for group_id, (split_name, clip) in zip(
        compute_group_ids([clip for _, clip in entries], duplicates), entries, strict=True
    ):
        other_split_name, other_clip = first_entries.setdefault(group_id, (split_name, clip))
        if other_split_name != split_name and group_id not in problems:
            shares_group = clip.group and clip.group == other_clip.group
            relation = f"shares the group '{clip.group}' with" if shares_group else "is from the same recording as"
            problems[group_id] = Problem(
                "warning",
                f"{clip.source_location}: in the {split_name} split of {description}, it {relation} "
                f"{other_split_name} clip {other_clip.source_location}, so scores will be too high; "
                "move them to one split",
            )
    return list(problems.values())
