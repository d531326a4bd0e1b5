"""Collect the entries that the layout readers produce, and resolve them to a `Dataset`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hearabouts.audio.recorder_header import read_file_header
from hearabouts.data.dataset import UNKNOWN_DEVICE, Clip, Dataset, Folds, Problem, Split
from hearabouts.data.partitions import DEVELOPMENT, SPLIT_PRECEDENCE
from hearabouts.text import (
    LABEL_SEPARATOR,
    NO_LABELS,
    format_count,
    join_labels,
    make_name_key,
    make_natural_sort_key,
    map_to_most_common_spellings,
)
from hearabouts.types import Seconds

_WAV_SUFFIXES = (".wav", ".wave", ".bwf", ".rf64")
# The placeholders that `predict` writes, and a spreadsheet's formula errors.
_NON_LABELS = frozenset(("(unsure)", "(unknown)", "(silence)", "(no signal)", "#n/a", "#ref!", "#value!", "#name?"))


def parse_label(text: str) -> str:
    """Return `text`, or "" if it is a placeholder for a missing label."""
    return "" if text.strip().lower() in _NON_LABELS else text


class Entry(NamedTuple):
    """One occurrence of a clip, with the split and the fold that it was listed under."""

    clip: Clip
    split_name: str = ""
    fold: str = ""


@dataclass
class Listing:
    """The entries, problems and notes that accumulate while a data set is read."""

    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    metadata_columns: list[str] = field(default_factory=list)
    require_label_column: bool = True
    has_complete_annotations: bool = False
    """No class applies to the time outside the segments of an annotated recording."""
    has_split_per_fold: bool = False
    """Each fold lists its own splits, as in the DCASE layout. If False, it is inferred from the entries."""
    default_fold: str = ""
    """The listed fold that applies when none of several is selected."""

    def add_warning(self, message: str) -> None:
        self.problems.append(Problem("warning", message))

    def add_error(self, message: str) -> None:
        self.problems.append(Problem("error", message))


def build_dataset(source: Path, listing: Listing) -> Dataset:
    """Merge repeated clips and resolve their splits and folds, in time linear in the number of entries."""
    entries = listing.entries
    clips, clip_indices = _deduplicate_clips(listing)
    split_names = {entry.split_name for entry in entries}
    if DEVELOPMENT in split_names:
        development_split_name = "validation" if split_names & {"train", ""} else "train"
        entries = [
            entry._replace(split_name=development_split_name) if entry.split_name == DEVELOPMENT else entry
            for entry in entries
        ]
    fold_names = sorted({entry.fold for entry in entries} - {""}, key=make_natural_sort_key)
    has_splits = any(split_names)

    own_split: Split | None = None
    folds: Folds | dict[str, Split] = {}
    if listing.has_split_per_fold or (has_splits and _has_split_per_fold(entries, clip_indices, len(fold_names))):
        folds = _build_listed_folds(clips, zip(clip_indices, entries, strict=True), fold_names, listing)
        own_split = folds.get(fold_names[0] if len(fold_names) == 1 else listing.default_fold)
    else:
        assignments = _assign_splits(zip(clip_indices, entries, strict=True), listing)
        if has_splits:
            own_split = Split.from_assignments(clips, assignments)
            folds = {"1": own_split}
        if fold_names:
            folds = _build_rotating_folds(clips, clip_indices, entries, assignments, fold_names, listing)
    problems, notes = tuple(dict.fromkeys(listing.problems)), tuple(listing.notes)
    return Dataset(source, clips, folds, own_split, problems, notes, tuple(dict.fromkeys(listing.metadata_columns)))


def _deduplicate_clips(listing: Listing) -> tuple[tuple[Clip, ...], list[int]]:
    """Return each segment once, and the index among them of each entry's clip. Report entries that disagree."""
    clips: list[Clip] = []
    clip_indices: list[int] = []
    index_by_segment: dict[tuple[Path, Seconds, Seconds], int] = {}
    for clip, _, _ in listing.entries:
        index = index_by_segment.setdefault(clip.segment, len(clips))
        clip_indices.append(index)
        if index == len(clips):
            clips.append(clip)
        elif (first := clips[index]) != clip:
            for column in ("label", "device", "group"):
                first_value, value = getattr(first, column), getattr(clip, column)
                if not first_value:
                    clips[index] = replace(clips[index], **{column: value})
                elif value and _make_list_key(value) != _make_list_key(first_value):
                    message = (
                        f"{clip.source_location}: is '{value}' here but '{first_value}' in "
                        f"{first.row}; keep one {column}"
                        + (", or list both in one cell, as in a;b" * (column == "label"))
                    )
                    listing.problems.append(Problem("error" if column == "label" else "warning", message))
    return _unify_spellings(_fill_devices(clips, listing)), clip_indices


def _fill_devices(clips: list[Clip], listing: Listing) -> list[Clip]:
    """Give each clip without a device the one that its file's header names."""
    files = {
        clip.file for clip in clips if clip.device in ("", UNKNOWN_DEVICE) and clip.file.suffix.lower() in _WAV_SUFFIXES
    }
    devices = {file: device for file in files if (device := read_file_header(file).device)}
    if not devices:
        return clips
    listing.notes.append(f"The device of {format_count(len(devices), 'recording')} is the one that its header names.")
    return [
        replace(clip, device=devices.get(clip.file, "")) if clip.device in ("", UNKNOWN_DEVICE) else clip
        for clip in clips
    ]


def _unify_spellings(clips: Sequence[Clip]) -> tuple[Clip, ...]:
    """Give each label, device and group one spelling."""
    labels = _unify_labels([clip.label or "" for clip in clips])
    devices = map_to_most_common_spellings(clip.device for clip in clips)
    groups = map_to_most_common_spellings(clip.group for clip in clips)

    def respell_clip(clip: Clip) -> Clip:
        label, device, group = labels[clip.label or ""] or None, devices[clip.device], groups[clip.group]
        device = device or UNKNOWN_DEVICE
        return Clip(clip.file, clip.name, label, device, group, clip.start, clip.end, clip.row, clip.metadata)

    return tuple(map(respell_clip, clips))


def _make_list_key(text: str) -> set[str]:
    return set(map(make_name_key, text.split(LABEL_SEPARATOR)))


def _unify_labels(labels: Sequence[str]) -> dict[str, str]:
    """Map each of `labels` to its classes in one spelling and order. A comma or a bar separates only known classes."""
    keys = set(map(make_name_key, set(labels)))

    def split_known_classes(text: str) -> list[str]:
        names = re.split(r"[,|]", text)
        return names if keys.issuperset(map(make_name_key, names)) else [text]

    def split_label(label: str) -> list[str]:
        parts = (parse_label(name) for text in label.split(LABEL_SEPARATOR) for name in split_known_classes(text))
        return [NO_LABELS if make_name_key(part) == NO_LABELS else part for part in parts if make_name_key(part)]

    names_by_label = {label: split_label(label) for label in set(labels)}
    spellings = map_to_most_common_spellings(name for label in labels for name in names_by_label[label])
    return {
        label: join_labels({spellings[name] for name in names} - {NO_LABELS}) if names else ""
        for label, names in names_by_label.items()
    }


def _has_split_per_fold(entries: Sequence[Entry], clip_indices: Sequence[int], fold_count: int) -> bool:
    """Return whether `split` gives the subset within `fold`: there is one fold, or most training clips are in several.

    Other clips do not count, since a re-recording that only tests is listed once.
    """
    if fold_count == 1:
        return any(entry.split_name not in ("", "train") for entry in entries)
    indexed_entries = [(index, entry) for index, entry in zip(clip_indices, entries, strict=True) if entry.fold]
    fold_counts = Counter(index for index, _ in {(index, entry.fold) for index, entry in indexed_entries})
    training_indices = {index for index, entry in indexed_entries if entry.split_name in ("", "train")} or fold_counts
    is_repeated = 2 * sum(fold_counts[index] > 1 for index in training_indices) > len(training_indices)
    return is_repeated and any(entry.fold and entry.split_name not in ("", "train") for entry in entries)


def _assign_splits(indexed_entries: Iterable[tuple[int, Entry]], listing: Listing) -> dict[int, str]:
    """Return the split of each clip index. An empty split is `train`; of two splits, the held-out one applies."""
    selected_entries: dict[int, Entry] = {}
    for index, entry in indexed_entries:
        earlier_entry = selected_entries.setdefault(index, entry)
        if earlier_entry.split_name != entry.split_name:
            overridden_entry, selected_entry = sorted(
                (earlier_entry, entry), key=lambda entry: SPLIT_PRECEDENCE.index(entry.split_name)
            )
            selected_entries[index] = selected_entry
            if overridden_entry.split_name:
                listing.add_warning(
                    f"{overridden_entry.clip.source_location}: is listed for {overridden_entry.split_name}, but also "
                    f"for {selected_entry.split_name} in {selected_entry.clip.row}, which is used; list it in one split"
                )
    return {index: entry.split_name or "train" for index, entry in selected_entries.items()}


def _build_listed_folds(
    clips: tuple[Clip, ...], indexed_entries: Iterable[tuple[int, Entry]], fold_names: Sequence[str], listing: Listing
) -> Folds:
    """Build folds that each list their own splits. An entry without a fold applies to all of them."""
    entries_by_fold = defaultdict(list)
    for index, entry in indexed_entries:
        entries_by_fold[entry.fold].append((index, entry))
    shared_entries = entries_by_fold[""]
    if listing.has_split_per_fold:  # an entry with neither a fold nor a split then only describes its clip
        shared_entries = [(index, entry) for index, entry in shared_entries if entry.split_name]
    overrides = {name: _assign_splits(entries_by_fold[name], listing) for name in fold_names}
    defaults = _assign_splits(shared_entries, listing)
    used_indices = set(defaults).union(*overrides.values())
    if unused_clips := [clip for index, clip in enumerate(clips) if index not in used_indices]:
        listing.notes.append(f"Clips in no fold: {len(unused_clips):,}, such as {unused_clips[0].name}.")
    return Folds(clips, defaults, overrides, is_rotating=False)


def _build_rotating_folds(
    clips: tuple[Clip, ...],
    clip_indices: Sequence[int],
    entries: Sequence[Entry],
    assignments: dict[int, str],
    fold_names: Sequence[str],
    listing: Listing,
) -> Folds:
    """Build folds that each test their own clips and train on those of the others."""
    overrides: dict[str, dict[int, str]] = {name: {} for name in fold_names}
    first_entries: dict[int, Entry] = {}
    for index, entry in zip(clip_indices, entries, strict=True):
        if entry.fold:
            overrides[entry.fold][index] = "test"
            if (first := first_entries.setdefault(index, entry)).fold != entry.fold:
                message = (
                    f"{entry.clip.source_location}: is in fold {entry.fold} here but in fold "
                    f"{first.fold} in {first.clip.row}"
                )
                if (first.split_name or "train") == (entry.split_name or "train"):
                    listing.add_warning(f"{message}, so both folds test it; list it in one fold")
                else:
                    listing.add_error(f"{message}, with another split; list every clip once, or once for each fold")

    # A fold that mixes test clips with others partitions the data independently of `split`, so its clips rotate.
    # Any other test clip is a held-out set, which no fold trains on.
    mixed_folds = {entry.fold for index, entry in first_entries.items() if assignments[index] != "test"}
    defaults, rotating_test_clips = {}, []
    for index, split_name in assignments.items():
        if split_name != "test":
            defaults[index] = split_name
        elif index in first_entries and first_entries[index].fold in mixed_folds:
            defaults[index] = "train"
            rotating_test_clips.append(clips[index])
    if rotating_test_clips:
        listing.add_warning(
            f"{rotating_test_clips[0].source_location}: has split=test and a fold "
            f"({format_count(len(rotating_test_clips), 'clip')} "
            "in all), so with --fold the other folds train on it; leave the fold empty to hold it out of all folds"
        )
    return Folds(clips, defaults, overrides, is_rotating=True)
