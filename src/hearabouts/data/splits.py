"""Split clips so that related clips are in the same subset."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import replace
from itertools import chain, compress

import numpy as np

from hearabouts.data.dataset import Clip, Dataset, Split, find_missing_files, list_classes, raise_errors
from hearabouts.data.duplicates import find_duplicates
from hearabouts.data.features import load_features
from hearabouts.errors import DataError
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.frontend.settings import FrontEnd
from hearabouts.text import format_count, format_truncated_list

_log = logging.getLogger(__name__)
_TEST_FRACTION = 0.25


def find_group_links(features: Mapping[Clip, Features], job: Job) -> list[tuple[Clip, Clip]]:
    """Return the pairs of clips that must share a split: duplicates, and clips inferred to be of one recording."""
    return _infer_links(features, job)[0]


def _infer_links(features: Mapping[Clip, Features], job: Job) -> tuple[list[tuple[Clip, Clip]], str | None]:
    """Return the result of `find_group_links`, and the summary of `infer_groups`."""
    from hearabouts.data.grouping import infer_groups  # Slow to import, and most commands do not need it.

    inferred = infer_groups(features, job)
    return find_duplicates(features, job) + inferred.links, inferred.summary


def compute_group_ids(clips: Sequence[Clip], links: Iterable[tuple[Clip, Clip]] = ()) -> list[int]:
    """Return an id for each clip, shared by all that a group, a file or a chain of pairs in `links` connects it with.

    `links` is usually the result of `find_group_links`. A chain may pass through other clips.
    """
    from scipy.sparse import coo_array, csgraph  # Slow to import, and most commands do not need it.

    pairs = list(links)
    nodes = [*clips, *chain.from_iterable(pairs)]
    first_index: dict[object, int] = {}
    edges = [
        (index, first_index.setdefault(key, index))
        for index, clip in enumerate(nodes)
        for key in (clip.file, clip.group)
        if key
    ]
    edges += [(index, index + 1) for index in range(len(clips), len(nodes), 2)]
    graph = coo_array((np.ones(len(edges)), np.array(edges, int).reshape(-1, 2).T), (len(nodes), len(nodes)))
    return csgraph.connected_components(graph, directed=False)[1][: len(clips)].tolist()


def split_by_group(
    clips: Sequence[Clip],
    fraction: float,
    seed: int,
    links: Iterable[tuple[Clip, Clip]] = (),
    required_devices: Collection[str] = (),
) -> tuple[list[Clip], list[Clip]]:
    """Split `clips` into (kept, held out), with about `fraction` of each class held out, in whole groups.

    Every class and each of `required_devices` keeps at least one group. So does every other device, unless that
    halves the held-out subset or omits a class from it, as where each device is one group.
    """
    group_ids = compute_group_ids(clips, links)
    masks = [
        _select_groups(clips, group_ids, fraction, seed, devices)
        for devices in ({clip.device for clip in clips}, set(required_devices))
    ]
    strict_counts, relaxed_counts = (
        Counter(label for clip in compress(clips, mask) for label in clip.labels) for mask in masks
    )
    use_relaxed = 2 * strict_counts.total() < relaxed_counts.total() or len(strict_counts) < len(relaxed_counts)
    kept_clips = [clip for clip, is_held_out in zip(clips, masks[use_relaxed], strict=True) if not is_held_out]
    return kept_clips, list(compress(clips, masks[use_relaxed]))


def _select_groups(
    clips: Sequence[Clip], group_ids: Sequence[int], fraction: float, seed: int, required_devices: Collection[str]
) -> list[bool]:
    """Return a mask of the held-out clips, choosing groups greedily in a random order."""
    counts_by_group: dict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    for clip, group_id in zip(clips, group_ids, strict=True):
        counts = counts_by_group[group_id]
        if clip.device in required_devices:
            counts["device", clip.device] += 1
        for label in clip.labels or filter(None, [clip.label]):
            counts["label", label] += 1
    total_counts: Counter[tuple[str, str]] = Counter()
    for counts in counts_by_group.values():
        total_counts.update(counts)

    held_out_ids: set[int] = set()
    held_out_counts: Counter[tuple[str, str]] = Counter()
    for group_id in np.random.default_rng(seed).permutation(list(counts_by_group)).tolist():
        counts = counts_by_group[group_id]
        if any(held_out_counts[key] + count == total_counts[key] for key, count in counts.items()):
            continue
        deficits = [
            (fraction * total_counts[key] - held_out_counts[key], count)
            for key, count in counts.items()
            if key[0] == "label"
        ]
        is_closer = sum(abs(deficit - count) - abs(deficit) for deficit, count in deficits) < 0
        adds_class = fraction > 0 and any(key[0] == "label" and not held_out_counts[key] for key in counts)
        if is_closer or (
            adds_class and all(2 * (held_out_counts[key] + count) <= total_counts[key] for key, count in counts.items())
        ):
            held_out_ids.add(group_id)
            held_out_counts.update(counts)
    return [group_id in held_out_ids for group_id in group_ids]


def subsample_clips(clips: Sequence[Clip], fraction: float, seed: int) -> tuple[Clip, ...]:
    """Return `fraction` of the clips of each class and device, rounded up, in their order.

    Whole groups are taken first, as if fewer places had been recorded. With one `seed`, subsets are nested.
    """
    group_ids = compute_group_ids(clips)
    group_ranks = np.random.default_rng(seed).permutation(len(clips))[group_ids]
    indices_by_stratum = defaultdict(list)
    for index in np.argsort(group_ranks, kind="stable").tolist():
        indices_by_stratum[clips[index].label, clips[index].device].append(index)
    kept_indices = (indices[: math.ceil(round(fraction * len(indices), 6))] for indices in indices_by_stratum.values())
    return tuple(clips[index] for index in sorted(chain.from_iterable(kept_indices)))


def ensure_test_split(dataset: Dataset, job: Job, required_devices: Collection[str] = ()) -> Dataset:
    """Return `dataset` with a test split: its own, its first fold's, or else `_TEST_FRACTION` of its training clips.

    Each of `required_devices` keeps training clips. In a split made here, clips without a group get an inferred one.
    """
    split = dataset.own_split or next(iter(dataset.folds.values()), Split(train=dataset.clips))
    if split.test:
        return replace(dataset, own_split=split)
    raise_errors([*dataset.problems, *find_missing_files(split.train).values()])
    features, _ = load_features(split.train, FrontEnd(), job)
    links, summary = _infer_links(features, job)
    if summary:
        _log.info("%s", summary)
    training_clips, test_clips = split_by_group(split.train, _TEST_FRACTION, 0, links, required_devices)
    untested_labels = set(list_classes(training_clips)) - set(list_classes(test_clips))
    if untested_labels and not any(clip.label for clip in test_clips):
        raise DataError(
            f"{dataset.source}: too few separate recordings to hold any out for testing; "
            "provide two or more for each label"
        )
    _log.info("The data has no test split, so %s are held out.", format_count(len(test_clips), "clip"))
    if untested_labels:
        _log.warning("too few separate recordings to test %s; add some", format_truncated_list(sorted(untested_labels)))

    # Validation, calibration and confidence intervals then use the same groups as the test split.
    group_names: dict[int, str] = {}
    grouped_clips = {
        clip: replace(clip, group=group_names.setdefault(group_id, f"inferred-{len(group_names) + 1}"))
        for clip, group_id in zip(split.train, compute_group_ids(split.train, links), strict=True)
        if not clip.group
    }

    def assign_groups(clips: Iterable[Clip]) -> tuple[Clip, ...]:
        return tuple(grouped_clips.get(clip, clip) for clip in clips)

    split = Split(assign_groups(training_clips), assign_groups(split.validation), assign_groups(test_clips))
    return replace(dataset, clips=assign_groups(dataset.clips), own_split=split)
