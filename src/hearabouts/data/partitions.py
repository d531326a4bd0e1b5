"""Parse the names of directories, tables and cells that denote a split or a fold."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set

from hearabouts.data.columns import is_missing_value, split_column_name
from hearabouts.text import make_name_key

type Partition = tuple[str, str]
"""(split, "") or ("", fold)."""
type Directories = tuple[str, ...]

DEVELOPMENT = "development"
"""The validation split where there is a training split, and otherwise the training split."""
SPLIT_PRECEDENCE = ("", DEVELOPMENT, "train", "validation", "test")
"""Of several splits that one clip is given, the last here applies."""
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "evaluate", "evaluation", "eval", "holdout", "heldout"), "test"),
    **dict.fromkeys(("dev", "devel", "development"), DEVELOPMENT),
}
# Not `sounds` or `recordings`, since `train_sounds` may be a scene.
_QUALIFIER = "(?:set|data|audio|wavs?|split|clips|files|public|private|unseen)*"
_SPLIT_NAME = re.compile(f"{_QUALIFIER}({'|'.join(_SPLIT_NAMES)}){_QUALIFIER}")


def parse_split_name(text: str) -> str | None:
    """Return the split that a name such as `Val`, `test_set` or `audio_test` means without any context."""
    match = _SPLIT_NAME.fullmatch("".join(split_column_name(text)))
    return _SPLIT_NAMES[match[1]] if match else None


def find_split_word(text: str) -> str | None:
    """Return the split that a word in `text` names. It also matches a scene such as `test_track`, so check context."""
    split_names = {_SPLIT_NAMES[word] for word in split_column_name(text) if word in _SPLIT_NAMES}
    if len(split_names) > 1:
        split_names -= {DEVELOPMENT}  # as in `dev_test`
    return split_names.pop() if len(split_names) == 1 else parse_split_name(text)


def parse_fold_name(text: str) -> str:
    """Return "2" for `2`, `02`, `2.0` or `fold_2`, "a" for `Fold A`, and "" for a missing value (`NA`, `-1`)."""
    name = make_name_key(text)
    if is_missing_value(name) or re.fullmatch(r"[-\u2212]\d+(?:[.,]0+)?", name):
        return ""
    match = re.fullmatch(r"(?:(?:fold|split)[ _-]?)?(?:0*(\d+)(?:[.,]0+)?|([a-z]))", name)
    return (match[1] or match[2]) if match else name


def parse_partition_name(name: str) -> Partition | None:
    """Return (split, "") for a directory such as `test`, ("", fold) for one such as `fold1`, and otherwise None."""
    if re.fullmatch(r"(?:fold|split) (?:\d+|[a-z])", words := " ".join(split_column_name(name))):
        return "", parse_fold_name(words)
    return (split_name, "") if (split_name := parse_split_name(name)) else None


def index_subdirectories(paths: Iterable[Directories]) -> dict[Directories, dict[str, set[str]]]:
    """Map each parent in `paths` to the names of its subdirectories, and those to the names of theirs."""
    tree: dict[Directories, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path in paths:
        for depth, name in enumerate(path):
            tree[path[:depth]][name].update(path[depth + 1 : depth + 2])
    return dict(tree)


def parse_sibling_partitions(siblings: Mapping[str, Set[str]]) -> dict[str, Partition]:
    """Return the partitions among `siblings`, which maps directory names to the names of their subdirectories.

    A name that merely contains a split word counts if a sibling differs only in that word (`1_train`, `2_test`), or if
    it shares subdirectories with an unambiguous split (`train/park`, `test_noisy/park`).
    """
    partitions = {name: partition for name in siblings if (partition := parse_partition_name(name))}
    split_names = {name: split_name for name in siblings if (split_name := find_split_word(name))}
    if len(set(split_names.values())) < 2:
        return partitions
    labels = {label for name in partitions for label in siblings[name]}
    # `train/day` is a scene if `bus/day` is beside it.
    if set(partitions.values()) == {("train", "")} and any(
        labels & siblings[name] for name in siblings.keys() - split_names
    ):
        labels = set()
    qualifiers = {
        name: tuple(word for word in split_column_name(name) if word not in _SPLIT_NAMES and not word.isdigit())
        for name in split_names
    }
    splits_by_qualifier = defaultdict(set)
    for name, split_name in split_names.items():
        splits_by_qualifier[qualifiers[name]].add(split_name)
    return partitions | {
        name: (split_name, "")
        for name, split_name in split_names.items()
        if len(splits_by_qualifier[qualifiers[name]]) > 1 or labels & siblings[name]
    }


def combine_partitions(partitions: Iterable[Partition]) -> Partition:
    """Return the split and the fold of a path through `partitions`. Only a training split is divided further."""
    split_name, fold = "", ""
    for inner_split, inner_fold in partitions:
        if inner_split and split_name in ("", "train", DEVELOPMENT):
            split_name = inner_split
        fold = fold or inner_fold
    return split_name, fold
