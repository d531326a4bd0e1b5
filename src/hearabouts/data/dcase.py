"""The file lists of the DCASE layout: its folds, and the training subsets of the tasks of 2024 and 2025."""

import re
from collections import defaultdict
from collections.abc import Sequence
from copy import replace
from pathlib import Path

from hearabouts.audio.file_discovery import is_ignored_name
from hearabouts.data.columns import TABLE_SUFFIXES
from hearabouts.data.dataset import Clip
from hearabouts.data.listing import Entry, Listing
from hearabouts.data.manifest import build_clip
from hearabouts.data.partitions import find_split_word, parse_fold_name
from hearabouts.data.tables import read_table
from hearabouts.errors import DataError
from hearabouts.text import make_name_key

METADATA_NAME = "meta.csv"
SETUP_DIRECTORY_NAME, SUBSET_DIRECTORY_NAME = "evaluation_setup", "split_setup"
SUBSET_LIST_NAMES = tuple(f"split{percent}.csv" for percent in (5, 10, 25, 50, 100))
TEST_LIST_NAME = "test.csv"
_FOLD_NUMBER = re.compile(r"fold[ _-]?\d+", re.IGNORECASE)


def find_subset_lists(root: Path) -> dict[str, Path]:
    """Return, by name, the lists of subsets and their test list in the data set at `root`. None without a subset."""
    directories = (root, root / SETUP_DIRECTORY_NAME, root / SUBSET_DIRECTORY_NAME) * (root / METADATA_NAME).is_file()
    paths = (directory / name for name in (*SUBSET_LIST_NAMES, TEST_LIST_NAME) for directory in directories)
    lists = {path.name: path for path in paths if path.is_file()}
    return lists if lists.keys() - {TEST_LIST_NAME} else {}


def find_subset_root(table: Path) -> Path | None:
    """Return the directory of the data set for which `table` lists a subset or the subsets' test clips, if it does."""
    if table.name not in (*SUBSET_LIST_NAMES, TEST_LIST_NAME):
        return None
    is_in_subdirectory = table.absolute().parent.name in (SETUP_DIRECTORY_NAME, SUBSET_DIRECTORY_NAME)
    root = get_parent_directory(table.parent) if is_in_subdirectory else table.parent
    return root if table.name in find_subset_lists(root) else None


def get_parent_directory(directory: Path) -> Path:
    return directory.parent if directory.name not in ("", "..") else directory / ".."


def read_folds(root: Path, listing: Listing, selected_subset: Path | None = None) -> None:
    """Add the folds and subsets of the data set at `root` to `listing`, which has the entries of its manifest.

    Each subset becomes a fold that is named like its list. `selected_subset` is a list that applies by default.
    """
    subset_lists = find_subset_lists(root) | ({selected_subset.name: selected_subset} if selected_subset else {})
    tables = _find_fold_tables(root / SETUP_DIRECTORY_NAME, subset_lists, listing)
    if not tables and not subset_lists:
        return
    if any(entry.split_name or entry.fold for entry in listing.entries):
        source = next(iter((tables or subset_lists).values())).parent
        listing.add_warning(f"{source}: defines the folds, so the split and fold columns of the manifest are not used")
        listing.entries = [Entry(entry.clip) for entry in listing.entries]
    clips_by_name = index_clips_by_name(listing.entries)
    listing.has_split_per_fold = True
    for (fold, name), path in tables.items():
        split_name = find_split_word(name) or ""
        listing.entries += [
            Entry(clip, split_name, fold) for clip in read_file_list(path, root, clips_by_name, listing)
        ]
    if not subset_lists:
        return

    folds = {fold for fold, _ in tables} - {""}
    test_clips = [entry.clip for entry in listing.entries if (entry.split_name, entry.fold) == ("test", "1")]
    if test_list := subset_lists.pop(TEST_LIST_NAME, None):
        test_clips = read_file_list(test_list, root, clips_by_name, listing)
    elif not test_clips:
        listing.add_error(f"{root}: has training subsets but no {TEST_LIST_NAME}; put that list beside them")
    for path in subset_lists.values():
        listing.entries += [
            Entry(clip, "train", path.stem) for clip in read_file_list(path, root, clips_by_name, listing)
        ]
        listing.entries += [Entry(clip, "test", path.stem) for clip in test_clips]
    if selected_subset or not folds:
        listing.default_fold = (selected_subset or list(subset_lists.values())[-1]).stem
    elif len(folds) == 1:
        (listing.default_fold,) = folds


def _find_fold_tables(
    setup_directory: Path, subset_lists: dict[str, Path], listing: Listing
) -> dict[tuple[str, str], Path]:
    """Return each list by its fold and its name, such as `train`. A list without a fold applies to all folds."""
    tables = {}
    for path in sorted(setup_directory.glob("*")):
        if path.suffix.lower() in TABLE_SUFFIXES and not is_ignored_name(path.name) and path.name not in subset_lists:
            match = _FOLD_NUMBER.search(path.stem)
            name = _FOLD_NUMBER.sub("", path.stem).strip(" _-").lower()
            if find_split_word(name):
                tables[parse_fold_name(match[0]) if match else "", name] = path
            elif match or path.suffix.lower() != ".txt":
                listing.add_warning(f"{path}: is not used; name it foldK_train, foldK_validation or foldK_evaluate")
    default_fold = "" if any(fold for fold, _ in tables) else "1"
    return {
        (fold or default_fold, name): path
        for (fold, name), path in tables.items()
        if name != "test" or (fold, "evaluate") not in tables  # `test` is `evaluate` without the labels
    }


def index_clips_by_name(entries: Sequence[Entry]) -> dict[str, list[Clip]]:
    clips_by_name = defaultdict(list)
    for entry in entries:
        clips_by_name[entry.clip.name.removeprefix("./")].append(entry.clip)
    return clips_by_name


def read_file_list(table: Path, root: Path, clips_by_name: dict[str, list[Clip]], listing: Listing) -> list[Clip]:
    """Return the clips of a fold's file list, as in `clips_by_name`. A file name selects all its segments."""
    clips = []
    for row in read_table(table, headerless=("file", "label", "group")):
        described_clips = clips_by_name.get(row["file"], [])
        if (
            len(described_clips) == 1
            and row["label"] in ("", described_clips[0].label)
            and row["device"] in ("", described_clips[0].device)
            and not row.schema.seconds_per_unit
        ):
            clips += described_clips
            continue
        try:
            listed_clip = build_clip(row, root)
        except DataError as error:
            listing.add_error(str(error))
            continue
        described_clips = clips_by_name.get(listed_clip.name.removeprefix("./"), [])
        if row.schema.seconds_per_unit:
            described_clips = [
                clip for clip in described_clips if (clip.start, clip.end) == (listed_clip.start, listed_clip.end)
            ]
        elif len(described_clips) > 1 and listed_clip.label:
            described_clips = [
                clip for clip in described_clips if make_name_key(clip.label or "") == make_name_key(listed_clip.label)
            ]
        clips += [
            replace(
                clip,
                label=listed_clip.label or clip.label,
                device=clip.device or listed_clip.device,
                row=listed_clip.row,
            )
            for clip in described_clips or [listed_clip]
        ]
    return clips
