"""`Dataset`, the result of loading any layout, with its clips, splits, folds and problems."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from hearabouts.data.columns import COLUMN_SPELLINGS, find_standard_columns
from hearabouts.data.partitions import parse_fold_name
from hearabouts.errors import DataError
from hearabouts.text import (
    Table,
    escape_unprintable,
    format_count,
    format_notebook_html,
    format_truncated_list,
    make_natural_sort_key,
    split_labels,
)
from hearabouts.types import Seconds

_log = logging.getLogger(__name__)
_MAX_WARNING_COUNT = 10
UNKNOWN_DEVICE = "unknown"


class Metadata(Mapping[str, str]):
    """A row's cells in the columns that hearabouts does not use. The rows of a table share `indices`."""

    __slots__ = ("_indices", "_values")

    def __init__(self, indices: Mapping[str, int], values: Sequence[str]) -> None:
        self._indices, self._values = indices, values

    def __getitem__(self, column: str) -> str:
        return self._values[self._indices[column]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return repr(dict(self))


NO_METADATA = Metadata({}, ())


@dataclass(frozen=True, slots=True)
class Clip:
    """A recording, or a segment of one.

    Attributes
    ----------
    file
        The recording's path.
    name
        The path as the data set spells it.
    label
        The class; several joined by semicolons; "(none)" if no class applies; or None for an unlabeled clip.
    device
        The recording device, or "unknown".
    group
        Shared by clips that are not independent, such as those of one location or session. Empty if unknown.
    start, end
        The segment's bounds in seconds. An `end` of infinity is the end of the file.
    row
        The manifest and row number that list the clip, for messages.
    metadata
        The clip's cells in the manifest's other columns.
    """

    file: Path
    name: str
    label: str | None = None
    device: str = UNKNOWN_DEVICE
    group: str = ""
    start: Seconds = 0.0
    end: Seconds = math.inf
    row: str = field(default="", compare=False)
    metadata: Mapping[str, str] = field(default_factory=lambda: NO_METADATA, compare=False)

    @property
    def labels(self) -> list[str]:
        """The classes in `label`."""
        return split_labels(self.label)

    @property
    def source_location(self) -> str:
        """The location that messages give: the manifest row and `name`, or else `file`."""
        return f"{self.row}: {self.name}" if self.row else str(self.file)

    @property
    def segment(self) -> tuple[Path, Seconds, Seconds]:
        """The tuple (`file`, `start`, `end`), which identifies the audio."""
        return self.file, self.start, self.end


@dataclass(frozen=True)
class Problem:
    """A defect in a data set.

    Attributes
    ----------
    severity
        "error" if a clip or the data set is unusable, and "warning" if results may be unreliable.
    message
        One line with the location, the cause and the remedy.
    """

    severity: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Split:
    """A division of a data set's clips.

    Attributes
    ----------
    train, validation, test
        The clips of each subset.
    """

    train: tuple[Clip, ...] = ()
    validation: tuple[Clip, ...] = ()
    test: tuple[Clip, ...] = ()

    @classmethod
    def from_assignments(cls, clips: Sequence[Clip], assignments: Mapping[int, str]) -> Split:
        """Build a split from `assignments`, which maps indices in `clips` to field names."""
        members: dict[str, list[Clip]] = {"train": [], "validation": [], "test": []}
        for index, split_name in assignments.items():
            members[split_name].append(clips[index])
        return cls(*map(tuple, members.values()))

    def __repr__(self) -> str:
        return f"<Split: {', '.join(f'{len(clips):,} {name}' for name, clips in vars(self).items())}>"


@dataclass(frozen=True, eq=False)
class Folds(Mapping[str, Split]):
    """Folds by name. Each is built on access, since all of them together take memory quadratic in the table's size."""

    clips: tuple[Clip, ...] = field(repr=False)
    defaults: dict[int, str] = field(repr=False)
    """The split of each index in `clips`, in every fold that does not override it."""
    overrides: dict[str, dict[int, str]] = field(repr=False)
    is_rotating: bool
    """Each fold overrides only its test clips, which the other folds train on."""

    def __getitem__(self, name: str) -> Split:
        return Split.from_assignments(self.clips, self.defaults | self.overrides[name])

    def __contains__(self, name: object) -> bool:
        return name in self.overrides

    def __iter__(self) -> Iterator[str]:
        return iter(self.overrides)

    def __len__(self) -> int:
        return len(self.overrides)

    def count_clips(self, name: str) -> dict[str, int]:
        """Return the size of each split of the fold `name`, without building it."""
        counts = self._default_counts + Counter(self.overrides[name].values())
        counts.subtract(self.defaults[index] for index in self.overrides[name] if index in self.defaults)
        return {split_name: counts[split_name] for split_name in vars(Split())}

    @cached_property
    def _default_counts(self) -> Counter[str]:
        return Counter(self.defaults.values())


@dataclass(frozen=True)
class Dataset:
    """The clips, splits and folds of a data set, as returned by `load_dataset`.

    Attributes
    ----------
    source
        The directory or manifest that was loaded, or `Path("<data frame>")`.
    clips
        Every clip, once.
    folds
        The `Split` of each fold, by the fold's name.
    own_split
        The split that applies when no fold is selected, or None if the data defines none.
    problems
        The errors and warnings from loading. `check` also finds those in the audio.
    notes
        Informational messages about how the data was read.
    metadata_columns
        The manifest's columns that hearabouts does not interpret.
    """

    source: Path
    clips: tuple[Clip, ...]
    folds: Mapping[str, Split] = field(default_factory=dict)
    own_split: Split | None = None
    problems: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()
    metadata_columns: tuple[str, ...] = ()

    def split(self, fold: int | str | None = None) -> Split:
        """Return the training, validation and test clips.

        Parameters
        ----------
        fold
            The name or number of a fold. By default, `own_split` applies.

        Returns
        -------
        Split
            Without `fold` and `own_split`, all clips are in both `train` and `test`.

        Raises
        ------
        DataError
            If there is no such fold.
        """
        if fold is None:
            return self.own_split or Split(train=self.clips, test=self.clips)
        number = parse_fold_name(str(fold).removesuffix(".csv"))
        name = next((name for name in (str(fold), number, f"split{number}") if name in self.folds), number)
        if name not in self.folds:
            remedy = f"choose from {format_truncated_list(self.folds, 10)}" if self.folds else "omit --fold"
            raise DataError(f"{self.source}: has no fold {fold}; {remedy}")
        return self.folds[name]

    def absolute(self) -> Dataset:
        """Return a copy with absolute paths, for a process with another working directory."""
        absolute_clips = {clip: replace(clip, file=clip.file.absolute()) for clip in self.clips}

        def convert_split(split: Split) -> Split:
            return Split(*(tuple(absolute_clips[clip] for clip in clips) for clips in vars(split).values()))

        if isinstance(self.folds, Folds):
            folds: Mapping[str, Split] = replace(self.folds, clips=convert_split(Split(self.folds.clips)).train)
        else:
            folds = {name: convert_split(split) for name, split in self.folds.items()}
        own_split = self.own_split and convert_split(self.own_split)
        return replace(
            self, source=self.source.absolute(), clips=tuple(absolute_clips.values()), folds=folds, own_split=own_split
        )

    def format_title(self, fold: int | str | None = None) -> str:
        """Return a title for reports: the last component of `source`, and `fold` if there is one."""
        return self.source.resolve().name + ("" if fold is None else f", fold {fold}")

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return the manifest as a data frame that `load_dataset` accepts.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns `file` (valid in the working directory), `label`, `device` and `group`; those of `start`, `end`,
            `split` and `fold` that apply; and the metadata columns. Where each fold lists its own splits, as in the
            DCASE layout, a clip has one row for each fold that uses it, so a clip in no fold has none.

        Raises
        ------
        HearaboutsError
            If `backend` is unknown or not installed.
        """
        from hearabouts.data.data_frames import build_data_frame  # Predicting a file needs no table reader.

        rows = self._list_manifest_rows()
        clips = [clip for clip, _, _ in rows]
        columns: dict[str, list[Any]] = {
            "file": [clip.file.as_posix() for clip in clips],
            "label": [clip.label for clip in clips],
            "device": [clip.device for clip in clips],
            "group": [clip.group or None for clip in clips],
        }
        if any(clip.start or clip.end < math.inf for clip in clips):
            columns["start"] = [float(clip.start) for clip in clips]
            columns["end"] = [float(clip.end) if clip.end < math.inf else None for clip in clips]
        partitions = {"split": [split_name for _, split_name, _ in rows], "fold": [fold for _, _, fold in rows]}
        columns |= {name: values for name, values in partitions.items() if any(values)}
        # UrbanSound8K's `start` and `end` are metadata, and must not be loaded as the bounds of a segment.
        header = [*columns, *self.metadata_columns]
        reserved_names = {
            header[index] for index in find_standard_columns(header, self.source, COLUMN_SPELLINGS).values()
        }
        for name in self.metadata_columns:
            column_name = f"{name} (metadata)" if name in reserved_names else name
            columns[column_name] = [clip.metadata.get(name) or None for clip in clips]
        return build_data_frame(columns, backend)

    def _list_manifest_rows(self) -> list[tuple[Clip, str | None, str | None]]:
        """Return the clip, split name and fold of each row of a manifest with this data set's splits and folds."""

        def index_split_names(split: Split) -> dict[tuple[Path, Seconds, Seconds], str]:
            return {clip.segment: name for name, clips in vars(split).items() for clip in clips}

        if isinstance(self.folds, Folds) and self.folds.is_rotating:
            split_names = index_split_names(self.own_split or Split())
            folds_by_index: dict[int, list[str | None]] = {}
            for name, indices in self.folds.overrides.items():
                for index in indices:
                    folds_by_index.setdefault(index, []).append(name)
            return [
                (clip, split_names.get(clip.segment), fold)
                for index, clip in enumerate(self.clips)
                for fold in folds_by_index.get(index, [None])
            ]
        splits: list[tuple[str | None, Split]] = list(self.folds.items())
        if self.own_split and set(self.folds) <= {"1"}:  # A `split` column alone defines fold 1.
            splits = [(None, self.own_split)]
        if not splits:
            return [(clip, None, None) for clip in self.clips]
        split_names_by_fold = {fold: index_split_names(split) for fold, split in splits}
        return [
            (clip, split_names[clip.segment], fold)
            for clip in self.clips
            for fold, split_names in split_names_by_fold.items()
            if clip.segment in split_names
        ]

    def _build_summary(self) -> DatasetSummary:
        labels = list_classes(self.clips)
        devices = sorted({clip.device for clip in self.clips})
        return DatasetSummary(f"Dataset {self.source}", len(self.clips), labels, devices, self.folds, self.problems)

    def __repr__(self) -> str:
        return self._build_summary().format_text()

    def _repr_html_(self) -> str:
        return self._build_summary().format_html()


@dataclass(frozen=True)
class DatasetSummary:
    """What a terminal or a notebook displays for a `Dataset` or a `DatasetReport`."""

    title: str
    clip_count: int
    classes: Collection[str]
    devices: Collection[str]
    folds: Collection[str]
    problems: Sequence[Problem]

    def format_text(self) -> str:
        counts = [format_count(self.clip_count, "clip")]
        counts += [format_count(len(values), noun) for noun, values in self._get_collections().items()]
        return escape_unprintable(f"<{self.title}: {', '.join(counts)}>")

    def format_html(self) -> str:
        rows = [
            [format_count(len(values), noun), format_truncated_list(map(str, values))]
            for noun, values in self._get_collections().items()
        ]
        return format_notebook_html([f"{self.title}: {format_count(self.clip_count, 'clip')}"], [Table("", [], rows)])

    def _get_collections(self) -> dict[str, Collection[object]]:
        return {"class": self.classes, "device": self.devices, "fold": self.folds, "problem": self.problems}


def list_devices(clips: Iterable[Clip]) -> list[str]:
    """Return the distinct devices of `clips`, in natural sort order."""
    return sorted({clip.device for clip in clips}, key=make_natural_sort_key)


def list_classes(clips: Iterable[Clip]) -> list[str]:
    return sorted({name for label in {clip.label for clip in clips} for name in split_labels(label)})


def is_multi_label(clips: Iterable[Clip]) -> bool:
    """Return whether any labeled clip has several classes, or none."""
    return any(label and len(split_labels(label)) != 1 for label in {clip.label for clip in clips})


def raise_errors(problems: Iterable[Problem]) -> None:
    """Raise `DataError` with the first error in `problems` and the count of the others, if there is one."""
    if errors := [problem for problem in problems if problem.severity == "error"]:
        suffix = f" ({format_count(len(errors) - 1, 'more error')}: `hearabouts check` lists them)"
        raise DataError(errors[0].message + (suffix if len(errors) > 1 else ""))


def describe_missing_file(file: Path) -> str:
    """Return the cause and the remedy, for a `file` that does not exist."""
    if link := next((path for path in (file, file.parent) if path.is_symlink() and not path.exists()), None):
        return (
            f"no such file, since {link.name} is a dangling link to {link.readlink()}; restore its target or remove it"
        )
    return "no such file; correct the path or remove the row"


def log_warnings(problems: Sequence[Problem]) -> None:
    """Log the first `_MAX_WARNING_COUNT` of `problems`, and the count of the others."""
    for problem in problems[:_MAX_WARNING_COUNT]:
        _log.warning("%s", problem)
    if omitted_problems := problems[_MAX_WARNING_COUNT:]:
        _log.warning("%s: `hearabouts check` lists them", format_count(len(omitted_problems), "more warning"))


def find_missing_files(clips: Iterable[Clip]) -> dict[Clip, Problem]:
    """Return an error for each of `clips` whose file does not exist."""
    return {
        clip: Problem("error", f"{clip.source_location}: {describe_missing_file(clip.file)}")
        for clip in clips
        if not clip.file.exists()
    }
