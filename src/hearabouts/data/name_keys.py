"""Derive candidate groups of files from their names and timestamps."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from pathlib import Path

from hearabouts.audio.clock import find_timestamp
from hearabouts.types import Seconds

_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_MAX_SUFFIX_TOKEN_COUNT = 4
_MAX_DIRECTORY_DEPTH = 2


def group_indices(keys: Iterable[tuple[int, Hashable]]) -> list[list[int]]:
    """Return the indices of each key in the (index, key) pairs `keys`, in their order."""
    indices_by_key = defaultdict(list)
    for index, key in keys:
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


def propose_partitions(files: Mapping[int, Path]) -> Iterator[list[list[int]]]:
    """Yield one partition of the indices for each naming convention, from the finest to the coarsest."""
    names = [(index, str(file.parent), tuple(_TOKEN.findall(file.stem.casefold()))) for index, file in files.items()]
    for token_count in range(1, _MAX_SUFFIX_TOKEN_COUNT + 1):  # walk-1, rec3_part2, 1-100032-A, walk_10_20
        yield group_indices((index, (parent, tokens[:-token_count] or index)) for index, parent, tokens in names)
    for token_count in (1, 2):  # 001_walk, part2_rec3
        yield group_indices((index, (parent, tokens[token_count:] or index)) for index, parent, tokens in names)
    for depth in range(_MAX_DIRECTORY_DEPTH):
        yield group_indices((index, file.parts[: -1 - depth]) for index, file in files.items())


def parse_timestamp(file: Path) -> tuple[str, Seconds] | None:
    """Return the recorder's name and the time in seconds, from the file's name."""
    if timestamp := find_timestamp(file.stem):
        return timestamp[0], timestamp[1].replace(tzinfo=UTC).timestamp()
    return None


def split_into_runs(
    indices: Iterable[int], starts: Mapping[int, Seconds], durations: Sequence[Seconds], max_gap_seconds: Seconds
) -> list[list[int]]:
    """Sort `indices` by time, and split them wherever the gap between two files exceeds `max_gap_seconds`."""
    runs: list[list[int]] = []
    end = -float("inf")
    for index in sorted(indices, key=starts.__getitem__):
        if starts[index] - end > max_gap_seconds:
            runs.append([])
        runs[-1].append(index)
        end = max(end, starts[index] + durations[index])
    return runs
