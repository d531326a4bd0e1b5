"""Load a data set from label directories, a manifest, a data frame or the DCASE layout."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import replace
from itertools import chain, takewhile
from pathlib import Path

from hearabouts.audio.file_discovery import find_audio_files, is_ignored_name, is_recording
from hearabouts.data.annotation_files import read_annotations
from hearabouts.data.annotations import apply_annotations, iter_text_files, read_annotated_clips
from hearabouts.data.columns import SELECTION_COLUMNS, TABLE_SUFFIXES, count_standard_columns
from hearabouts.data.data_frames import DATA_FRAME_SOURCE, DataFrameLike, is_data_frame, read_data_frame
from hearabouts.data.dataset import Dataset, describe_missing_file
from hearabouts.data.dcase import (
    METADATA_NAME,
    SETUP_DIRECTORY_NAME,
    SUBSET_DIRECTORY_NAME,
    SUBSET_LIST_NAMES,
    TEST_LIST_NAME,
    find_subset_lists,
    find_subset_root,
    get_parent_directory,
    index_clips_by_name,
    read_file_list,
    read_folds,
)
from hearabouts.data.directories import MAX_NAMED_FILE_COUNT, read_directories
from hearabouts.data.listing import Entry, Listing, build_dataset
from hearabouts.data.manifest import parse_manifest
from hearabouts.data.partitions import (
    Directories,
    Partition,
    combine_partitions,
    index_subdirectories,
    parse_partition_name,
    parse_sibling_partitions,
)
from hearabouts.data.published import PUBLISHED_TABLE_PATHS
from hearabouts.data.tables import MissingHeaderError, Row, read_header, read_table
from hearabouts.errors import DataError, UsageError
from hearabouts.storage.files import require_accessible
from hearabouts.text import format_count, format_truncated_list, make_name_key
from hearabouts.types import PathLike

type DatasetSource = PathLike | Dataset | DataFrameLike

MANIFEST_NAMES = ("meta.csv", "manifest.csv", "manifest.tsv", "metadata.csv", "metadata.tsv", "meta.tsv")


def load_dataset(
    data: DatasetSource, *, complete_annotations: bool = False, require_label_column: bool = True
) -> Dataset:
    """Load a data set's clips, splits and folds, without decoding any audio.

    Parameters
    ----------
    data
        A directory with one subdirectory for each label, a manifest file or its directory, or a manifest as a pandas,
        polars or pyarrow data frame. Relative paths in a data frame are relative to the working directory.
        It may also be a directory of recordings with Raven's or Audacity's annotations, or one such file.
        A `Dataset` is returned unchanged.
    complete_annotations
        Whether no class applies to the time that the annotations or segments of a recording leave out. By default that
        time is not used.
    require_label_column
        Whether to reject a manifest that has unrecognized columns but no `label` column.

    Returns
    -------
    Dataset
        The clips of all valid rows. Invalid rows are reported in its `problems`.

    Raises
    ------
    DataError
        If `data` does not exist, cannot be parsed, or has an ambiguous layout.
    UsageError
        If `data` has another type.
    """
    if isinstance(data, Dataset):
        return data
    listing = Listing(require_label_column=require_label_column, has_complete_annotations=complete_annotations)
    if is_data_frame(data):
        _read_root_manifest(read_data_frame(data, DATA_FRAME_SOURCE), listing)
        return build_dataset(DATA_FRAME_SOURCE, listing)
    if not isinstance(data, str | bytes | os.PathLike):
        raise UsageError(
            f"data must be one path, a data frame or a Dataset, got {type(data).__name__}; "
            "pass a directory or a manifest"
        )
    path = Path(os.fsdecode(data))
    if not path.exists():
        require_accessible(path)
        if path.is_symlink():
            raise DataError(f"{path}: {describe_missing_file(path)}")
        raise DataError(f"{path}: no such file or directory; pass a directory of LABEL/*.wav or a manifest")
    if not path.is_dir():
        _read_table_file(path, listing)
    else:
        _read_directory(path, listing)
    return build_dataset(path, listing)


def is_dataset_table(path: Path) -> bool:
    """Return whether `load_dataset` looks for a manifest or a fold table at `path`, which need not exist."""
    return (
        path.name.lower() in MANIFEST_NAMES
        or path.parent.name in (SETUP_DIRECTORY_NAME, SUBSET_DIRECTORY_NAME)
        or (path.name in (*SUBSET_LIST_NAMES, TEST_LIST_NAME) and path.with_name(METADATA_NAME).is_file())
        or any(map(path.match, PUBLISHED_TABLE_PATHS))
    )


def iter_protected_paths(input_paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each of `input_paths`, and every table that `load_dataset` may read for it. No output may replace them."""
    for path in input_paths:
        yield path
        if path.is_dir():
            for directory in _iter_enclosing_directories(path) if _is_listable(path) else ():
                files = chain(directory.glob("*"), directory.glob("*/*"))
                yield from (file for file in files if file.suffix.lower() in TABLE_SUFFIXES)
        else:
            root = find_subset_root(path) or path.parent
            yield from root.glob(f"{SETUP_DIRECTORY_NAME}/*")
            if subset_lists := find_subset_lists(root):
                yield from (root / METADATA_NAME, *subset_lists.values())
            if (directory := path.absolute().parent).name == SETUP_DIRECTORY_NAME:
                yield from filter(is_dataset_table, directory.parent.glob("*"))


def _read_table_file(path: Path, listing: Listing) -> None:
    """Read a manifest, or a list of files in the DCASE layout, whose names are relative to the data set's directory."""
    subset_root = find_subset_root(path)
    if subset_root and path.name != TEST_LIST_NAME:
        return _read_root_manifest(read_table(subset_root / METADATA_NAME), listing, path)
    if subset_root or path.absolute().parent.name == SETUP_DIRECTORY_NAME:
        root = subset_root or get_parent_directory(path.parent)
        rows = _read_manifest_rows(root, Listing())
        if rows or (root / "audio").is_dir():  # An evaluation set may have no manifest.
            entries = parse_manifest(rows, Listing(require_label_column=False)) if rows else []
            listing.entries = list(map(Entry, read_file_list(path, root, index_clips_by_name(entries), listing)))
            return None
    try:
        return _read_root_manifest(read_table(path), listing)
    except MissingHeaderError:
        if (annotations := read_annotations(path)) is None:
            raise
    # The file may be anywhere, such as in a home directory, so only a table that names recordings searches below it.
    has_names = any(annotation.recording_name for annotation in annotations)
    recordings = find_audio_files(path.parent) if has_names else filter(is_recording, path.parent.iterdir())
    listing.entries = apply_annotations([], read_annotated_clips([path], recordings, listing), listing)
    if not listing.entries:
        cause = listing.problems[0].message if listing.problems else f"{path}: has no labels; annotate its recording"
        raise DataError(cause)
    return None


def _read_directory(root: Path, listing: Listing) -> None:
    """Read the first manifest or published table at the top of `root`, or else its label directories."""
    directories = []
    for directory in _iter_enclosing_directories(root):
        directories.append(directory)
        if rows := _read_manifest_rows(directory, listing):
            return _read_root_manifest(rows, listing)
        if (directory / SETUP_DIRECTORY_NAME).is_dir() and (directory / "audio").is_dir():
            read_folds(directory, listing)  # An evaluation set may have no manifest.
            if listing.entries:
                return _report_unlisted_recordings(root, find_audio_files(root), listing)
        if tables := [table for name in PUBLISHED_TABLE_PATHS if (table := directory / name).exists()]:
            for table in tables:
                listing.entries += parse_manifest(read_table(table), listing)
            return _report_unlisted_recordings(root, find_audio_files(root), listing)
    return _read_tree(root, directories, listing)


def _iter_enclosing_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory`, then descend while there is a single subdirectory, as in an unpacked archive."""
    yield directory
    match [
        path for path in directory.iterdir() if not is_ignored_name(path.name) and (path.is_dir() or is_recording(path))
    ]:
        case [child] if _is_listable(child) and not child.is_symlink() and not parse_partition_name(child.name):
            yield from _iter_enclosing_directories(child)


def _is_listable(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK)


def _read_manifest_rows(directory: Path, listing: Listing) -> list[Row]:
    """Return the rows of the first of `MANIFEST_NAMES` in `directory` that has a header, or [] if there is none."""
    paths = {path.name.lower(): path for path in sorted(directory.iterdir())}
    for manifest in (paths[name] for name in MANIFEST_NAMES if name in paths):
        try:
            return read_table(manifest)
        except MissingHeaderError:
            listing.add_warning(f"{manifest}: has no 'file' column, so it is not used as a manifest")
    return []


def _read_root_manifest(rows: list[Row], listing: Listing, selected_subset: Path | None = None) -> None:
    """Add the `rows` of a manifest for the whole data set to `listing`, with the fold tables beside it."""
    manifest, header = rows[0].schema.path, rows[0].header
    root = manifest.parent
    listing.entries = parse_manifest(rows, listing)
    if manifest.name.lower() in MANIFEST_NAMES:
        read_folds(root, listing, selected_subset)
    directories = {os.path.dirname(entry.clip.file) for entry in listing.entries}  # noqa: PTH120 - a hot path
    if manifest.name.lower() in MANIFEST_NAMES:
        recordings: Iterable[Path] = find_audio_files(root)
    else:  # it may be anywhere, such as in a home directory, so only the directories that it uses are listed
        subdirectories = (
            path for path in map(Path, sorted(directories)) if path.absolute().is_relative_to(root.absolute())
        )
        recordings = (
            file for directory in subdirectories for file in sorted(directory.glob("*")) if is_recording(file)
        )
    # The file that `suggest` writes is a selection by design.
    if manifest.name.lower() in MANIFEST_NAMES or header != SELECTION_COLUMNS:
        _report_unlisted_recordings(manifest, recordings, listing)

    if not any(entry.split_name for entry in listing.entries):
        _infer_partitions_from_paths(manifest, directories, listing)


def _infer_partitions_from_paths(manifest: Path, directories: Collection[str], listing: Listing) -> None:
    """Take each row's split or fold from a directory in its path, such as `test` or `fold1`, that is not a label."""
    labels = set(map(make_name_key, {entry.clip.label or "" for entry in listing.entries}))
    names_by_depth = zip(*(Path(directory).parts for directory in directories), strict=False)
    shared_length = len(list(takewhile(lambda names: len(set(names)) == 1, names_by_depth)))

    paths = {directory: Path(directory).parts[shared_length:] for directory in directories}
    has_fold_column = any(entry.fold for entry in listing.entries)
    partitions: dict[Directories, Partition] = {}
    for parent, siblings in index_subdirectories(paths.values()).items():
        candidates = {
            (*parent, name): (split_name, fold)
            for name, (split_name, fold) in parse_sibling_partitions(siblings).items()
            if make_name_key(name) not in labels and not (fold and has_fold_column)
        }
        if set(candidates.values()) != {("train", "")}:  # alone, it may be a scene
            partitions |= candidates
    if not partitions:
        return
    partitions_by_directory = {}
    for directory, path in paths.items():
        path_partitions = [partitions[path[:end]] for end in range(len(path) + 1) if path[:end] in partitions]
        partitions_by_directory[directory] = split_name, _ = combine_partitions(path_partitions)
        listing.has_split_per_fold |= bool(split_name and path_partitions[0][1])  # as in fold1/train
    for index, (clip, _, listed_fold) in enumerate(listing.entries):
        split_name, fold = partitions_by_directory[os.path.dirname(clip.file)]  # noqa: PTH120
        listing.entries[index] = Entry(clip, split_name, listed_fold or fold)
    listing.notes.append(f"{manifest} has no split column, so the directories in its paths divide the data.")


def _read_tree(root: Path, enclosing_directories: Sequence[Path], listing: Listing) -> None:
    """Read label directories. A split or fold directory with a manifest of its own takes its labels from that."""
    entries = read_directories(root, listing)
    subdirectories = {path.name: path for path in sorted(enclosing_directories[-1].iterdir()) if _is_listable(path)}
    partitions = parse_sibling_partitions(dict.fromkeys(subdirectories, frozenset[str]()))
    # A scene that is called `train` has neither a split nor a fold.
    if len({entry.clip.label for entry in entries if not (entry.split_name or entry.fold)} - {""}) > 1:
        partitions = {}
    manifests = {
        f"{subdirectories[name].relative_to(root).as_posix()}/": (rows, partition)
        for name, partition in partitions.items()
        if (rows := _read_manifest_rows(subdirectories[name], listing))
    }
    prefixes, used_tables = tuple(manifests), {rows[0].schema.path for rows, _ in manifests.values()}
    listing.entries = [entry for entry in entries if not entry.clip.name.startswith(prefixes)]
    for prefix, (rows, partition) in manifests.items():
        for clip, split_name, fold in parse_manifest(rows, listing, allow_unlabeled=partition[0] == "test"):
            named_clip = replace(clip, name=prefix + clip.name)
            listing.entries.append(Entry(named_clip, *combine_partitions([partition, (split_name, fold)])))
    if not manifests and (
        clips_by_path := read_annotated_clips(iter_text_files(root), (entry.clip.file for entry in entries), listing)
    ):
        listing.entries = apply_annotations(entries, clips_by_path, listing)
        used_tables |= clips_by_path.keys()
    if manifests:
        _report_unlisted_recordings(root, (entry.clip.file for entry in entries), listing)
    for directory in (*enclosing_directories, *(subdirectories[name] for name in partitions)):
        for path in sorted(set(directory.iterdir()) - used_tables):
            if _is_label_table(path):
                listing.add_warning(
                    f"{path}: is not used, so only directory names give labels; "
                    "to use it, save it as metadata.csv, with file names relative to it"
                )


def _is_label_table(path: Path) -> bool:
    """Return whether `path` may be a manifest. The output of `predict`, with a `confidence` column, is not."""
    if path.suffix.lower() in TABLE_SUFFIXES and not is_ignored_name(path.name):
        with suppress(DataError, OSError):
            header = read_header(path)
            return count_standard_columns(header) > 1 and "confidence" not in header
    return path.stem.lower() in ("metadata", "labels") and path.suffix.lower() in (
        ".jsonl",
        ".json",
        ".parquet",
        ".xlsx",
    )


def _report_unlisted_recordings(source: Path, recordings: Iterable[Path], listing: Listing) -> None:
    listed_files = {entry.clip.file for entry in listing.entries}
    unlisted_files = [file for file in recordings if file not in listed_files]
    if unlisted_files:  # the manifest may spell them differently: absolute, through a link, or in another case
        listed_ids = set(map(_get_file_id, listed_files))
        unlisted_files = [file for file in unlisted_files if _get_file_id(file) not in listed_ids]
    if unlisted_files:
        root = (source if source.is_dir() else source.parent).absolute()
        names = (file.absolute().relative_to(root).as_posix() for file in unlisted_files)
        listing.add_warning(
            f"{source}: has no valid row for {format_count(len(unlisted_files), 'recording')}, left out: "
            f"{format_truncated_list(names, MAX_NAMED_FILE_COUNT)}; add a row for each that should be used"
        )


def _get_file_id(file: Path) -> object:
    try:
        status = file.stat()
    except OSError, ValueError:
        return file
    return status.st_dev, status.st_ino
