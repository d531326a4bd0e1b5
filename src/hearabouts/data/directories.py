"""Read labels, splits and folds from the names of directories."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Set
from pathlib import Path

from hearabouts.audio.file_discovery import find_audio_files, is_ignored_name
from hearabouts.data.dataset import Clip, describe_missing_file
from hearabouts.data.listing import Entry, Listing, parse_label
from hearabouts.data.partitions import (
    Directories,
    Partition,
    combine_partitions,
    find_split_word,
    index_subdirectories,
    parse_partition_name,
    parse_sibling_partitions,
    parse_split_name,
)
from hearabouts.errors import DataError
from hearabouts.text import format_count, format_truncated_list, make_name_key

MAX_NAMED_FILE_COUNT = 25
NOT_A_CLASS = "holds no recordings, so it is not a class"
_UNLABELED_NAME = re.compile("unlabell?ed", re.IGNORECASE)


type _Tree = Mapping[Directories, Mapping[str, Set[str]]]


def read_directories(root: Path, listing: Listing) -> list[Entry]:
    """Return an entry for each recording below `root`. Report unusable files and directories in `listing`."""

    def report_skipped_link(link: Path) -> None:
        listing.add_warning(f"{link}: leads to {link.resolve()}, so it is not followed; move or remove the link")

    files_by_directories: dict[Directories, list[Path]] = defaultdict(list)
    for file in find_audio_files(root, report_skipped_link):
        if file.is_dir():
            listing.add_error(f"{file}: is a directory that cannot be listed; check its permissions")
        elif not file.exists() and (not file.suffix or file.parent == root):  # it may have been a whole class
            listing.add_error(f"{file}: {describe_missing_file(file)}")
        else:
            files_by_directories[file.relative_to(root).parts[:-1]].append(file)
    if not files_by_directories and not listing.problems:
        raise DataError(f"{root}: holds no recordings; put them in one directory for each label")
    _report_directories_without_audio(root, files_by_directories, listing)

    return _build_entries(root, files_by_directories, listing)


def _build_entries(root: Path, files_by_directories: dict[Directories, list[Path]], listing: Listing) -> list[Entry]:
    tree = index_subdirectories(files_by_directories)
    partitions = _find_nested_partitions(tree)
    labels_are_training_split = _is_test_directory_beside_labels(files_by_directories)
    top_partitions = _find_top_level_partitions(root, tree.get((), {}), labels_are_training_split, listing)
    partitions |= {(name,): partition for name, partition in top_partitions.items()}
    enclosing_directory = () if top_partitions else _find_enclosing_directory(root, tree, partitions)
    # A recording in one of these, but in none of its partitions, belongs to no split.
    partitioned_directories = {path[:-1] for path, (split_name, _) in partitions.items() if split_name in ("", "train")}
    if enclosing_directory or (top_partitions and not labels_are_training_split):
        partitioned_directories.add(enclosing_directory)
    partitioned_directories -= partitions.keys()

    entries, excluded_names = [], []
    for directories, files in files_by_directories.items():
        prefixes = [directories[: depth + 1] for depth in range(len(directories))]
        names = [file.relative_to(root).as_posix() for file in files]
        parents = {prefix[:-1] for prefix in prefixes if prefix in partitions}
        if (
            directories and directories[: len(enclosing_directory)] != enclosing_directory
        ) or partitioned_directories.intersection([(), *prefixes]) - parents:
            excluded_names += names
            continue
        path_partitions = [partitions[prefix] for prefix in prefixes if prefix in partitions]
        split_name, fold = combine_partitions(path_partitions)
        listing.has_split_per_fold |= bool(split_name and path_partitions[0][1])  # as in fold1/train/LABEL
        label = next((prefix[-1] for prefix in prefixes[len(enclosing_directory) :] if prefix not in partitions), "")
        label = "" if _UNLABELED_NAME.fullmatch(label) else parse_label(label)
        entries += [Entry(Clip(file, name, label), split_name, fold) for file, name in zip(files, names, strict=True)]
    if excluded_names:
        listing.add_warning(
            f"{root}: has {format_count(len(excluded_names), 'recording')} outside its split and fold directories, "
            f"left out: {format_truncated_list(excluded_names, MAX_NAMED_FILE_COUNT)}; move each "
            "into one of them to use it"
        )
    return entries


def _find_nested_partitions(tree: _Tree) -> dict[Directories, Partition]:
    """Return the splits and folds below the top level: at each depth that has only those, or two side by side."""
    candidates = {parent: parse_sibling_partitions(siblings) for parent, siblings in tree.items() if parent}
    partitions: dict[Directories, Partition] = {}
    for depth in set(map(len, candidates)):
        parents = [parent for parent in candidates if len(parent) == depth]
        level_partitions = {
            (*parent, name): partition for parent in parents for name, partition in candidates[parent].items()
        }
        is_complete = len(level_partitions) == sum(len(tree[parent]) for parent in parents) > 1
        if (is_complete and {make_name_key(path[-1]) for path in level_partitions} != {"train"}) or any(
            len(set(candidates[parent].values())) > 1 for parent in parents
        ):
            partitions |= level_partitions
    return partitions


def _find_enclosing_directory(root: Path, tree: _Tree, partitions: Collection[Directories]) -> Directories:
    """Return the directory, such as `data`, that encloses the splits or folds and is no label; () if none does."""
    depth = min(map(len, partitions), default=0)
    outermost_paths = [path for path in partitions if len(path) == depth]
    parents = {path[:-1] for path in outermost_paths}
    if len(parents) == 1 and len(tree[()]) == 1:
        return parents.pop()
    # Labels recur in each split, whereas the sessions in LABEL/SPLIT/SESSION do not.
    name_counts = Counter(
        name for path in outermost_paths for name in tree.get(path, ()) if (*path, name) not in partitions
    )
    inner_names = [name for name, count in name_counts.items() if count > 1]
    if len(parents) > 1 and len(inner_names) > 1:
        raise DataError(
            f"{root}: it is unclear whether {format_truncated_list(sorted({parent[0] for parent in parents}))} or "
            f"{format_truncated_list(inner_names)} are the labels; use SPLIT/LABEL/*.wav, with any "
            "other directories below LABEL, "
            "or write a manifest"
        )
    return parents.pop() if len(inner_names) > 1 else ()


def _find_top_level_partitions(
    root: Path, siblings: Mapping[str, Set[str]], labels_are_training_split: bool, listing: Listing
) -> dict[str, Partition]:
    """Return the partitions among `siblings`. `train` is also a scene, so its meaning depends on the other names."""
    partitions = parse_sibling_partitions(siblings)
    if labels_are_training_split:
        return {name: partition for name, partition in partitions.items() if make_name_key(name) != "train"}
    other_names = [name for name in siblings if name not in partitions and not _UNLABELED_NAME.fullmatch(name)]
    is_nested = any(siblings[name] for name in partitions)
    if any(fold for _, fold in partitions.values()):
        return partitions
    split_words = set(map(find_split_word, other_names))
    if (len(partitions) > 1 and other_names and not is_nested) or (
        len(split_words) > 1
        and None not in split_words
        and set.intersection(*(set(siblings[name]) for name in other_names))
    ):
        raise DataError(
            f"{root}: it is unclear whether {format_truncated_list(partitions or other_names)} are splits, or labels"
            f"{f' like {format_truncated_list(other_names)}' if partitions else ''}; "
            "use SPLIT/LABEL/*.wav throughout, rename them, or write a manifest"
        )
    if len(partitions) != 1 or (is_nested and not other_names):
        return partitions
    (name,) = partitions
    if other_names and (
        make_name_key(name) != "train" or (len(siblings[name]) > 1 and not any(map(siblings.get, other_names)))
    ):
        listing.add_warning(
            f"{root / name}: is read as a label, like {format_truncated_list(other_names)}; if it "
            "is a split, use SPLIT/LABEL/*.wav"
        )
    return {}


def _is_test_directory_beside_labels(paths: Collection[Directories]) -> bool:
    """Return whether the layout is `LABEL/*.wav` with `test/LABEL/*.wav`, where the labels are the training split."""
    labels = {directories[0] for directories in paths if directories and not parse_partition_name(directories[0])}
    nested_paths = [directories for directories in paths if len(directories) > 1 and parse_split_name(directories[0])]
    has_training_directory = any(parse_split_name(directories[0]) == "train" for directories in nested_paths)
    return not has_training_directory and any(directories[1] in labels for directories in nested_paths)


def _report_directories_without_audio(root: Path, paths: Collection[Directories], listing: Listing) -> None:
    """Report each directory that would be a class if it held a recording."""
    used_directories = {root.joinpath(*directories[:length]) for directories in paths for length in (1, 2)}
    partitions = [path for path in used_directories if path.parent == root and parse_partition_name(path.name)]
    for path in sorted({path for parent in (root, *partitions) for path in parent.iterdir()} - used_directories):
        if path.is_dir(follow_symlinks=False) and os.access(path, os.R_OK) and not is_ignored_name(path.name):
            listing.add_warning(f"{path}: {NOT_A_CLASS}")
