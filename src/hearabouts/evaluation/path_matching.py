"""Resolve the file names in a table of predictions to the files of a data set."""

import filecmp
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from hearabouts.data.columns import normalize_column_name, split_column_name
from hearabouts.data.dataset import Clip
from hearabouts.data.partitions import parse_split_name
from hearabouts.text import escape_unprintable
from hearabouts.types import PathLike

type _PathParts = tuple[str, ...]
type _PrefixPair = tuple[_PathParts, _PathParts]
"""The directories of a name and of a file that precede their common suffix."""


def normalize_path(text: str) -> str:
    """Return the form that a path has in common with its spelling in a table, where control characters are escaped."""
    escaped = unicodedata.normalize("NFC", escape_unprintable(text)).replace("\\", "/")
    return posixpath.normpath("/".join(part.strip() for part in escaped.split("/")))


class PathMatcher:
    """Matches names to the files of `clips`. A file is identified by a key: its normalized absolute path."""

    def __init__(self, clips: Sequence[Clip], predictions_directory: Path) -> None:
        self._clips = clips
        self._base_directories = (Path.cwd(), predictions_directory.absolute())
        self.keys = {clip.file: _make_key(self._base_directories[0], clip.file) for clip in clips}

    def match_names(self, names: Collection[str]) -> tuple[dict[str, str], dict[str, int]]:
        """Return the key of each name that fits one file, and the file count of each name that fits several."""
        matches = self._match_exact_paths(names)
        if len(matches) == len(names):
            return matches, {}
        exact_keys = set(matches.values())
        candidates, file_counts = {}, {}
        for name, keys in self._find_keys_by_suffix([name for name in names if name not in matches]):
            if len(keys) == 1:
                candidates[name] = keys[0]
            elif not exact_keys.issuperset(keys):
                file_counts[name] = len(keys)
        return matches | self._reject_other_files(candidates, exact_keys), file_counts

    def _match_exact_paths(self, names: Collection[str]) -> dict[str, str]:
        """Resolve all `names` against one base directory: the one under which most are files of the data set."""
        known_keys = {key: key for key in self.keys.values()}

        def match_relative_names(directory: Path) -> dict[str, str]:
            paths = ((name, _make_key(directory, name)) for name in names)
            return {name: known_keys[path] for name, path in paths if path in known_keys}

        def match_listed_names() -> dict[str, str]:
            index = _index_keys((normalize_path(clip.name), self.keys[clip.file]) for clip in self._clips)
            return {name: keys[0] for name in names if len(keys := index.get(normalize_path(name), [])) == 1}

        working_directory, predictions_directory = self._base_directories
        best_matches: dict[str, str] = {}
        strategies: list[Callable[[], dict[str, str]]] = [
            partial(match_relative_names, working_directory),
            match_listed_names,
            partial(match_relative_names, predictions_directory),
        ]
        for match_names in strategies:
            if len(best_matches) < len(names):
                best_matches = max(best_matches, match_names(), key=len)
        return best_matches

    def _find_keys_by_suffix(self, names: Sequence[str]) -> Iterable[tuple[str, list[str]]]:
        """Yield the files whose path ends in the whole name, or else whose whole listed name ends the name."""
        keys = set(self.keys.values())
        depths = {len(_split_path(normalize_path(name))) for name in names}
        keys_by_suffix = _index_keys(
            ("/".join(parts[-depth:]), key) for key in keys for parts in [_split_path(key)] for depth in depths
        )
        # An absolute name is relocatable from the directory that contains all the files.
        root_depth = max(_count_common_parts(_split_path(min(keys))[:-1], _split_path(max(keys))[:-1]) - 1, 0)

        def get_listed_suffix(clip: Clip) -> str:
            parts, name = _split_path(self.keys[clip.file]), normalize_path(clip.name)
            return "/".join(parts[root_depth:] if Path(name).is_absolute() else parts[-len(_split_path(name)) :])

        keys_by_listed_name = _index_keys((get_listed_suffix(clip), self.keys[clip.file]) for clip in self._clips)
        for name in names:
            parts = _split_path(normalize_path(name))
            suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
            listed_keys = next(
                (keys_by_listed_name[suffix] for suffix in suffixes if suffix in keys_by_listed_name), []
            )
            if matching_keys := keys_by_suffix.get("/".join(parts), listed_keys):
                yield name, matching_keys

    def _reject_other_files(self, candidates: dict[str, str], exact_keys: set[str]) -> dict[str, str]:
        """Return `candidates` without those that name another file, or that share the prefix pair of one that does."""
        files = {key: file for file, key in self.keys.items()}
        list_directories, is_other_subset = cache(self._list_named_directories), cache(_is_other_subset)
        prefix_pairs: dict[str, _PrefixPair] = {}
        min_prefix_lengths: dict[str, int] = {}
        rejected_pairs = set()
        for name, key in candidates.items():
            pair, suffix = _split_common_suffix(_split_path(normalize_path(name)), _split_path(key))
            prefix_pairs[name] = pair
            min_prefix_lengths[key] = min(len(pair[1]), min_prefix_lengths.get(key, len(pair[1])))
            if pair not in rejected_pairs:
                named_paths = [path.joinpath(*suffix) for path in list_directories(pair, name[0] == "/")]
                is_same_file = _compare_files(files[key], named_paths)
                if is_same_file is False or (is_same_file is None and is_other_subset(pair)):
                    rejected_pairs.add(pair)
        for name, key in candidates.items():
            if (file_prefix := prefix_pairs[name][1]) and (
                key in exact_keys or len(file_prefix) > min_prefix_lengths[key]
            ):
                rejected_pairs.add(prefix_pairs[name])  # Another name matches a longer suffix of the file.
        return {name: key for name, key in candidates.items() if prefix_pairs[name] not in rejected_pairs}

    def _list_named_directories(self, pair: _PrefixPair, is_absolute: bool) -> list[Path]:
        """Return the existing directories that the name's prefix may denote."""
        name_prefix, file_prefix = pair
        bases = [Path("/")] if is_absolute else [*self._base_directories]
        if name_prefix and not is_absolute:
            bases.append(Path("/", *file_prefix[: -len(name_prefix)]))
        return [directory for base in set(bases) if (directory := base.joinpath(*name_prefix)).is_dir()]


def _make_key(directory: Path, name: PathLike) -> str:
    return normalize_path(os.path.join(directory, name))  # noqa: PTH118 - `Path` is several times slower


def _index_keys(entries: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for text, key in dict.fromkeys(entries):
        index[text].append(key)
    return index


def _split_path(path: str) -> _PathParts:
    return tuple(part for part in path.split("/") if part not in ("", ".", ".."))


def _count_common_parts(first: _PathParts, second: _PathParts) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second, strict=False)))


def _split_common_suffix(name: _PathParts, file: _PathParts) -> tuple[_PrefixPair, _PathParts]:
    length = _count_common_parts(name[::-1], file[::-1])
    return (name[: len(name) - length], file[: len(file) - length]), file[len(file) - length :]


def _is_other_subset(pair: _PrefixPair) -> bool:
    """Return whether the prefixes end in different splits, or in one name with different numbers, like two folds."""
    if not all(pair):
        return False
    name_splits, file_splits = map(_find_split_names, pair)
    if name_splits and file_splits and name_splits.isdisjoint(file_splits):
        return True
    names = {re.sub(r"(?<!\d)0+(?=\d)", "", normalize_column_name(prefix[-1])) for prefix in pair}
    return len(names) == 2 and len({re.sub(r"\d+", "0", name) for name in names}) == 1


def _find_split_names(prefix: _PathParts) -> set[str]:
    """Return the split names among the words of the last directory of `prefix`, or else its parent's split name."""
    words = split_column_name(re.sub(r"\d+", " ", prefix[-1]))
    return set(filter(None, map(parse_split_name, words))) or set(filter(None, map(parse_split_name, prefix[-2:])))


def _compare_files(file: Path, named_paths: Iterable[Path]) -> bool | None:
    """Return whether one of `named_paths` is `file` or a copy of it; None if there is nothing to compare."""
    existing_paths = [path for path in named_paths if path.is_file()]
    if not existing_paths or not file.is_file():
        return None
    return any(map(file.samefile, existing_paths)) or any(
        filecmp.cmp(file, path, shallow=False) for path in existing_paths
    )
