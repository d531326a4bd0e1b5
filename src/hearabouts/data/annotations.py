"""Match annotation files to recordings, and turn their annotations into the entries of a data set."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import replace
from pathlib import Path, PurePosixPath

from hearabouts.audio.file_discovery import is_ignored_name
from hearabouts.data.annotation_files import Annotation, read_annotations
from hearabouts.data.columns import TABLE_SUFFIXES
from hearabouts.data.dataset import Clip
from hearabouts.data.directories import NOT_A_CLASS
from hearabouts.data.listing import Entry, Listing
from hearabouts.data.overlaps import MIN_PIECE_SECONDS, divide_recording, has_simultaneous_labels, read_stated_seconds
from hearabouts.data.partitions import Directories
from hearabouts.data.tables import UnreadableTextError
from hearabouts.errors import DataError
from hearabouts.storage.outputs import is_unmodified_output
from hearabouts.text import format_count, format_truncated_list, make_name_key, split_labels

type _ClipsByFile = dict[Path, list[Clip]]
"""The annotated segments of each recording that an annotation file covers."""

_LABEL_FILE_SUFFIX = re.compile(r"[-_ ](labels?|annotations?|selections?)$")


class _RecordingIndex:
    """Finds recordings by name. Among equal names, it takes the one whose directories end most like the given ones."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files_by_key: dict[str, list[Path]] = defaultdict(list)
        self._suffix_indexes: dict[str, dict[Directories, list[Path]]] = {}
        files = list(dict.fromkeys(files))
        self._directory_names = {directory.absolute().parts[-1] for directory in {file.parent for file in files}}
        for file in files:
            for key in {make_name_key(file.name), make_name_key(file.stem)}:
                self._files_by_key[key].append(file)

    def find_file(self, name: str, directories: Directories, location: object) -> Path | None:
        if (key := make_name_key(name)) not in self._suffix_indexes:
            self._suffix_indexes[key] = _index_by_directory_suffix(self._files_by_key.get(key, ()))
        files = next(filter(None, map(self._suffix_indexes[key].get, _iter_suffixes(directories))), None)
        if not files:
            return None
        if len(files) > 1:
            raise DataError(
                f"{location}: may describe {' or '.join(map(str, files[:2]))}; "
                "put it beside its recording, and name it after the whole file, as in walk.wav.txt"
            )
        # Recorders reuse names: if `site1` has recordings, `site1/001.txt` does not describe `site2/001.wav`.
        is_elsewhere = directories[-1] in self._directory_names and directories[-1] not in files[0].absolute().parts
        return None if is_elsewhere else files[0]

    def find_described_file(self, path: Path) -> Path | None:
        """Return the recording of a file such as `walk.txt`, `walk_labels.txt` or `walk.Table.1.selections.txt`."""
        parts = path.name.split(".")
        for name in (".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)):
            for candidate in dict.fromkeys((name, _LABEL_FILE_SUFFIX.sub("", name))):
                if file := self.find_file(candidate, path.absolute().parent.parts, path):
                    return file
        return None


def _iter_suffixes(directories: Directories) -> Iterator[Directories]:
    """Yield the suffixes of `directories`, from the longest to the empty one."""
    return (directories[start:] for start in range(len(directories) + 1))


def _index_by_directory_suffix(files: Iterable[Path]) -> dict[Directories, list[Path]]:
    index = defaultdict(list)
    for file in files:
        for suffix in _iter_suffixes(file.absolute().parent.parts):
            index[suffix].append(file)
    return index


def iter_text_files(root: Path) -> Iterator[Path]:
    """Yield the files below `root` that may be annotations. Links to directories outside `root` are followed once."""
    resolved_root, visited_directories = root.resolve(), set()
    for directory, directory_names, file_names in root.walk(follow_symlinks=True):
        target = directory.resolve()
        is_inner_link = directory.is_symlink() and target.is_relative_to(resolved_root)
        if directory != root and (
            is_inner_link or target in visited_directories or resolved_root.is_relative_to(target)
        ):
            directory_names.clear()
            continue
        visited_directories.add(target)
        directory_names[:] = sorted(name for name in directory_names if not is_ignored_name(name))
        names = (name for name in file_names if name.lower().endswith(TABLE_SUFFIXES) and not is_ignored_name(name))
        yield from (directory / name for name in sorted(names))


def read_annotated_clips(
    paths: Iterable[Path], recordings: Iterable[Path], listing: Listing
) -> dict[Path, _ClipsByFile]:
    """Return the annotated segments in each of `paths` that is an annotation file. Report those that are invalid."""
    paths, clips_by_path = list(paths), {}
    index = _RecordingIndex(recordings if paths else ())
    for path in paths:
        try:
            with suppress(UnreadableTextError, OSError):
                if (clips_by_file := _read_annotation_file(path, index, listing)) is not None:
                    clips_by_path[path] = clips_by_file
        except DataError as error:
            listing.add_error(str(error))
    return clips_by_path


def _read_annotation_file(path: Path, index: _RecordingIndex, listing: Listing) -> _ClipsByFile | None:
    if (annotations := read_annotations(path)) is None:
        return None
    try:
        described_file = index.find_described_file(path)
    except DataError:
        if annotations and not annotations[0].recording_name:
            raise
        described_file = None
    clips_by_file: _ClipsByFile = {described_file: []} if described_file else {}
    files_by_name = {"": described_file}
    unmatched_names: dict[str, None] = {}
    for annotation in annotations:
        if (name := annotation.recording_name) not in files_by_name:
            listed_path = PurePosixPath(name)
            directories = listed_path.parent.parts if listed_path.parent.name else path.absolute().parent.parts
            files_by_name[name] = index.find_file(listed_path.name, directories, annotation.row) or (
                Path(name) if os.path.isabs(name) and os.path.isfile(name) else None  # noqa: PTH113, PTH117
            )
        if annotation.end < annotation.start:
            raise DataError(f"{annotation.row}: ends before it starts; correct the times")
        if file := files_by_name[name]:
            clips_by_file.setdefault(file, []).append(_build_clip(annotation, file))
        else:
            unmatched_names[name] = None
    if unmatched_names:
        names = format_truncated_list(filter(None, unmatched_names))
        remedy = f"put {names} beside it" if names else "name it after its recording, as in walk.txt for walk.wav"
        listing.add_warning(f"{path}: has annotations of a recording that was not found, left out; {remedy}")
    return clips_by_file or None


def _build_clip(annotation: Annotation, file: Path) -> Clip:
    """Widen a short annotation, such as a point label, to the length that a model needs."""
    start, end = annotation.start, annotation.end
    if (margin := (MIN_PIECE_SECONDS + 0.01 - (end - start)) / 2) > 0:
        start, end = (start := max(start - margin, 0)), start + MIN_PIECE_SECONDS + 0.01
    return Clip(file, file.name, annotation.label or None, start=start, end=end, row=annotation.row)


def apply_annotations(
    entries: Sequence[Entry], clips_by_path: Mapping[Path, _ClipsByFile], listing: Listing
) -> list[Entry]:
    """Return `entries`, which are whole recordings, with each annotated one replaced by its labeled segments."""
    directory_labels = {make_name_key(entry.clip.label) for entry in entries if entry.clip.label}
    # The model would otherwise learn its own mistakes, and `evaluate` would count them as correct.
    if unedited_paths := [path for path in clips_by_path if is_unmodified_output(path)]:
        is_only_source = len(unedited_paths) == len(clips_by_path) and len(directory_labels) < 2
        outcome = "its labels are a model's own" if is_only_source else "it is not used"
        listing.add_warning(
            f"{unedited_paths[0]}: was written by `predict` and never edited, so {outcome} "
            f"({format_count(len(unedited_paths), 'file')} in all); correct it first"
        )
        if not is_only_source:
            clips_by_path = {path: clips_by_path[path] for path in clips_by_path.keys() - set(unedited_paths)}
    clips_by_file: _ClipsByFile = defaultdict(list)
    for path in sorted(clips_by_path):
        for file, clips in clips_by_path[path].items():
            if clips or listing.has_complete_annotations:  # Otherwise an empty file says nothing about its recording.
                clips_by_file[file] += clips
    labels = {make_name_key(name) for clips in clips_by_file.values() for clip in clips for name in clip.labels}
    if not labels:
        return list(entries)
    if len(directory_labels) > 1 and labels.isdisjoint(directory_labels) and len(clips_by_file) == 1:
        listing.add_warning(
            f"{min(clips_by_path)}: is not used, since it covers one recording and the directories give other labels; "
            "to use it, annotate more recordings, or pass its own directory"
        )
        return list(entries)
    listing.notes.append(f"Annotations give the labels of {format_count(len(clips_by_file), 'recording')}.")
    uses_directory_labels = not labels.isdisjoint(directory_labels)
    if len(directory_labels) > 1 and not uses_directory_labels:
        listing.add_warning(
            f"{min(clips_by_path)}: annotations give the labels, so directories such as "
            f"{format_truncated_list(sorted(directory_labels), 2)} do not; to train on those, move the annotations away"
        )
    if not uses_directory_labels:
        listing.problems[:] = [problem for problem in listing.problems if not problem.message.endswith(NOT_A_CLASS)]
    keeps_overlaps = any(map(has_simultaneous_labels, clips_by_file.values()))
    whole_entries = {entry.clip.file: entry for entry in entries}
    whole_entries |= {file: Entry(Clip(file, str(file))) for file in clips_by_file if file not in whole_entries}
    new_entries = []
    for file, entry in whole_entries.items():
        if file not in clips_by_file:
            new_entries.append(entry if uses_directory_labels else entry._replace(clip=replace(entry.clip, label=None)))
            continue
        # An empty annotation file has no segment to divide the recording at.
        clips = _trim_to_recording(clips_by_file[file], file) or [replace(entry.clip, label=None, end=0.0)]
        pieces = divide_recording(clips, listing.has_complete_annotations, keeps_overlaps)
        new_entries += [entry._replace(clip=replace(piece, name=entry.clip.name)) for piece in pieces]
    return new_entries


def _trim_to_recording(clips: Sequence[Clip], file: Path) -> list[Clip]:
    """End each of `clips` with `file`: in Raven's file sequences, a selection may continue in the next recording."""
    seconds = read_stated_seconds(file) if clips else 0
    return [replace(clip, end=seconds) if clip.start < seconds < clip.end < 2 * seconds else clip for clip in clips]


def list_annotated_segments(roots: Iterable[Path], recordings: Iterable[Path]) -> list[Clip]:
    """Return the segments of `recordings` that a person has labeled in the annotation files in the `roots`."""
    paths = [path for root in roots for path in iter_text_files(root) if not is_unmodified_output(path)]
    clips_by_path = read_annotated_clips(paths, recordings, Listing())
    return [
        clip
        for clips_by_file in clips_by_path.values()
        for clips in clips_by_file.values()
        for clip in clips
        if split_labels(clip.label)
    ]
