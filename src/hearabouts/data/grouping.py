"""Infer which clips without a `group` come from one recording, from their timestamps, names and audio.

A group from names needs acoustic similarity too. Labels never cause a merge: they select the files that a
proposal is compared with, and they prevent a merge that would leave a class with nothing to hold out.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from hearabouts.data.dataset import Clip
from hearabouts.data.name_keys import group_indices, parse_timestamp, propose_partitions, split_into_runs
from hearabouts.data.signatures import Cluster, compute_signature, iter_clusters, split_into_cells
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.text import format_count, format_truncated_list, make_natural_sort_key
from hearabouts.types import FloatArray, IntArray, Seconds

_MAX_CLASS_FRACTION = 0.9

_CONTIGUOUS_GAP_SECONDS: Seconds = 1.0
_MAX_RUN_GAP_SECONDS: Seconds = 120.0
_MAX_SESSION_GAP_SECONDS: Seconds = 1800.0
_MAX_RUN_SPAN_SECONDS: Seconds = 12 * 3600.0
_MAX_SESSION_SPAN_SECONDS: Seconds = 3 * 3600.0

_REFERENCE_COUNT = 16
_MAX_MEAN_RANK = 0.4  # 0.5 is chance
_MIN_REFUTING_PAIR_COUNT = 6
_MAX_POOLED_CLASS_FRACTION = 2 / 3
_MAX_MEDIAN_DISTANCE = 4.5

_MIN_ADJACENT_PAIR_COUNT = 8
_MAX_ADJACENT_RATIO = 0.6
_MAX_ADJACENT_DISTANCE = 5.5
_ADJACENT_TOLERANCE = 3.0

_MAX_ISOLATED_SCORE = 2.0  # height squared over separation
_MIN_GAP_RATIO = 1.5  # separation or parent height over height
_MIN_SEPARATION, _MIN_UNCONDITIONAL_GAP_RATIO = 2.5, 3.0
_MIN_CLUSTERED_FRACTION = 0.3
_MAX_LOOSE_SCORE, _LOOSE_TOLERANCE = 4.0, 2.5  # height squared over parent height
_MAX_GAPLESS_CLASS_FRACTION = 1 / 3
_MIN_TRUNCATED_CLASS_SIZE = 20


@dataclass(frozen=True)
class InferredGroups:
    links: list[tuple[Clip, Clip]]
    """Pairs of clips from one recording, for the `links` of `compute_group_ids` and `split_by_group`."""
    summary: str | None
    """One line for the user. None if every clip has a `group`."""


def infer_groups(features: Mapping[Clip, Features], job: Job) -> InferredGroups:
    """Link the clips that have no `group` and seem to share a recording. The order of the clips has no effect."""
    clips = sorted(
        (clip for clip in features if not clip.group), key=lambda clip: make_natural_sort_key(str(clip.file))
    )
    clips_by_file = [
        [clips[index] for index in indices] for indices in group_indices(enumerate(clip.file for clip in clips))
    ]
    if len(clips_by_file) < 2:
        return InferredGroups([], None)
    grouper = _Grouper(clips_by_file, features, job)
    grouper.merge_by_time()
    grouper.merge_by_name()
    grouper.merge_by_signature()
    roots = [grouper.sets[index] for index in range(len(clips_by_file))]
    links = [(clips_by_file[root][0], clips_by_file[index][0]) for index, root in enumerate(roots) if root != index]
    return InferredGroups(links, grouper.format_summary(len(clips)))


class _Grouper:
    """A partition of files, by index, that each kind of evidence coarsens."""

    def __init__(self, clips_by_file: Sequence[Sequence[Clip]], features: Mapping[Clip, Features], job: Job) -> None:
        self._job = job
        self.files = [clips[0].file for clips in clips_by_file]
        self.labels = [clips[0].label or clips[0].file.parent for clips in clips_by_file]
        """The class of each file. A directory of unlabeled files may be a class, so it is treated as one."""
        self.durations = [max(clip.start + features[clip].seconds for clip in clips) for clips in clips_by_file]
        self.signatures = np.array(
            [
                np.mean([compute_signature(features[clip]) for clip in clips], 0)
                for clips in job.iter_until_cancelled(clips_by_file)
            ]
        )
        timestamps = {index: timestamp for index, file in enumerate(self.files) if (timestamp := parse_timestamp(file))}
        self.recorders = {index: recorder for index, (recorder, _) in timestamps.items()}
        self.starts = {index: start for index, (_, start) in timestamps.items()}
        self.class_members = {
            self.labels[indices[0]]: np.array(indices) for indices in group_indices(enumerate(self.labels))
        }
        self.sets = DisjointSet(range(len(clips_by_file)))
        self.class_counts = {index: Counter([label]) for index, label in enumerate(self.labels)}
        self.evidence: dict[str, None] = {}
        self.homogeneous_labels: set[str | Path] = set()
        self.rng = np.random.default_rng(0)

    def merge_groups(
        self, indices: Iterable[int], evidence: str, max_class_fraction: float = _MAX_CLASS_FRACTION
    ) -> bool:
        """Join the groups of `indices`, unless the result exceeds `max_class_fraction` of a class."""
        first_root, *other_roots = dict.fromkeys(self.sets[index] for index in indices)
        if not other_roots:
            return True
        counts = self.class_counts[first_root].copy()
        for root in other_roots:
            counts.update(self.class_counts[root])
        if any(count > max(1, max_class_fraction * len(self.class_members[label])) for label, count in counts.items()):
            return False
        for root in other_roots:
            self.sets.merge(first_root, root)
        self.class_counts[self.sets[first_root]] = counts
        self.evidence[evidence] = None
        return True

    def compute_distances(self, first: Sequence[int] | IntArray, second: Sequence[int] | IntArray) -> FloatArray:
        return np.linalg.norm(self.signatures[first] - self.signatures[second], axis=-1)

    def is_coherent(self, indices: Sequence[int]) -> bool:
        return bool(np.median(self.compute_distances(indices, _rotate_by_half(indices))) <= _MAX_MEDIAN_DISTANCE)

    def merge_by_time(self) -> None:
        """Join consecutive files of one recorder and directory, and confirmed sessions with longer pauses."""
        for indices in group_indices(
            (index, (self.files[index].parent, name)) for index, name in self.recorders.items()
        ):
            for run in split_into_runs(indices, self.starts, self.durations, _MAX_RUN_GAP_SECONDS):
                # A recorder that never stops would otherwise give one group.
                for block in group_indices(
                    (index, (self.starts[index] - self.starts[run[0]]) // _MAX_RUN_SPAN_SECONDS) for index in run
                ):
                    if not self.merge_groups(block, "times") and (
                        len(split_into_runs(block, self.starts, self.durations, _CONTIGUOUS_GAP_SECONDS)) == 1
                        or self.is_coherent(block)
                    ):
                        self.merge_groups(block, "times", max_class_fraction=1)
        sessions = [
            session
            for indices in group_indices(self.recorders.items())
            for run in split_into_runs(indices, self.starts, self.durations, _MAX_SESSION_GAP_SECONDS)
            if self.starts[run[-1]] - self.starts[run[0]] <= _MAX_SESSION_SPAN_SECONDS
            for session in group_indices((index, self.files[index].parent) for index in run)
        ]
        self._merge_confirmed(sessions, "times")

    def merge_by_name(self) -> None:
        for partition in propose_partitions(dict(enumerate(self.files))):
            self._merge_confirmed([indices for indices in partition if self._is_within_span(indices)], "names")

    def _is_within_span(self, indices: Iterable[int]) -> bool:
        starts = [self.starts[index] for index in indices if index in self.starts]
        return not starts or max(starts) - min(starts) <= _MAX_SESSION_SPAN_SECONDS

    def _merge_confirmed(self, proposals: Iterable[list[int]], evidence: str) -> None:
        """Accept proposals whose members are more similar to each other than to the rest of their class.

        One proposal is too noisy a sample, so they are tested together. One that spans most of its class has few
        files to be compared with, so it is tested alone and must be coherent too.
        """
        pooled_proposals, pooled_ranks = [], []
        for indices in self._job.iter_until_cancelled(proposals):
            if len(indices) < 2 or not (ranks := self._compute_partner_ranks(indices)):
                continue
            if len(indices) <= _MAX_POOLED_CLASS_FRACTION * len(self.class_members[self.labels[indices[0]]]):
                if len(ranks) < _MIN_REFUTING_PAIR_COUNT or np.mean(ranks) < _MAX_MEAN_RANK:
                    pooled_proposals.append(indices)
                pooled_ranks += ranks
            elif _is_below_chance(ranks) and self.is_coherent(indices):
                self.merge_groups(indices, evidence, max_class_fraction=1)  # the references remain
        if _is_below_chance(pooled_ranks):
            for indices in pooled_proposals:
                self.merge_groups(indices, evidence)

    def _compute_partner_ranks(self, indices: list[int]) -> list[float]:
        """Return, for disjoint pairs of groups in `indices`, the fraction of their class that is nearer."""
        representatives = list({self.sets[index]: index for index in indices}.values())
        pair_count = len(representatives) // 2
        class_members, excluded_indices = self.class_members[self.labels[indices[0]]], set(indices)
        sample = self.rng.choice(class_members, min(len(class_members), _REFERENCE_COUNT + len(indices)), replace=False)
        references = [index for index in sample.tolist() if index not in excluded_indices][:_REFERENCE_COUNT]
        if not pair_count or not references:
            return []
        first, second = np.array(representatives[:pair_count]), representatives[-pair_count:]
        is_nearer = self.compute_distances(first[:, None], references) <= self.compute_distances(first, second)[:, None]
        return is_nearer.mean(axis=1).tolist()

    def _get_unmerged_indices(self) -> list[int]:
        return [index for index in range(len(self.files)) if self.sets.subset_size(index) == 1]

    def _merge_by_sequence(self) -> None:
        """If files adjacent in name order (`0001.wav`, ...) are similar, merge each run between acoustic changes."""
        indices = [index for index in self._get_unmerged_indices() if index not in self.starts]
        sequences = group_indices((index, (self.files[index].parent, self.labels[index])) for index in indices)
        pairs = [pair for sequence in sequences for pair in pairwise(sequence)]
        if len(pairs) < _MIN_ADJACENT_PAIR_COUNT:
            return
        first, second = np.array(pairs).T
        distances = self.compute_distances(first, second)
        distant_indices = [index for sequence in sequences for index in _rotate_by_half(sequence)[:-1]]
        if np.median(distances) < _MAX_ADJACENT_RATIO * np.median(self.compute_distances(first, distant_indices)):
            threshold = min(_MAX_ADJACENT_DISTANCE, _ADJACENT_TOLERANCE * float(np.median(distances)))
            run_ids = np.arange(len(self.files))
            for earlier, later in np.array(pairs)[distances <= threshold]:
                run_ids[later] = run_ids[earlier]
            for run in group_indices(enumerate(run_ids.tolist())):
                self.merge_groups(run, "file order")

    def merge_by_signature(self) -> None:
        """Join runs in name order, and clusters that are tight and isolated from the other files.

        If that groups many of the remaining files, the set evidently consists of excerpts of longer recordings, and
        looser clusters are accepted too.
        """
        unmerged_count = len(self._get_unmerged_indices())
        self._merge_by_sequence()
        clusters = list(self._iter_candidate_clusters())
        heights: dict[int, float] = {}  # of each file's outermost cluster, since copies form clusters within it
        for cluster in filter(_is_isolated, clusters):
            if self.merge_groups(indices := cluster.indices.tolist(), "sound"):
                heights |= dict.fromkeys(indices, cluster.height)
        clustered_count = unmerged_count - len(self._get_unmerged_indices())
        if heights and clustered_count >= _MIN_CLUSTERED_FRACTION * max(unmerged_count, len(self.files) / 2):
            max_score = min(_MAX_LOOSE_SCORE, _LOOSE_TOLERANCE * float(np.median(list(heights.values()))))
            for cluster in clusters:
                if cluster.height**2 < max_score * cluster.parent_height:
                    has_gap = cluster.parent_height >= _MIN_GAP_RATIO * cluster.height
                    max_class_fraction = _MAX_CLASS_FRACTION if has_gap else _MAX_GAPLESS_CLASS_FRACTION
                    self.merge_groups(cluster.indices.tolist(), "sound", max_class_fraction)

    def _iter_candidate_clusters(self) -> Iterator[Cluster]:
        """Yield the clusters that may be one recording."""
        labels = list(self.class_members)
        label_ids = np.zeros(len(self.files), int)
        for label_id, members in enumerate(self.class_members.values()):
            label_ids[members] = label_id
        min_counts = np.clip(_MAX_CLASS_FRACTION * np.bincount(label_ids), 1, _MIN_TRUNCATED_CLASS_SIZE)
        for cell in self._job.iter_until_cancelled(split_into_cells(self.signatures, np.arange(len(self.files)))):
            # A cell may hold only a part of a class, which then looks isolated although it is not.
            max_counts = np.maximum(_MAX_CLASS_FRACTION * np.bincount(label_ids[cell], None, len(labels)), min_counts)
            for cluster in iter_clusters(self.signatures, cell):
                if cluster.height**2 >= _MAX_LOOSE_SCORE * cluster.parent_height:
                    continue
                is_whole_class = np.bincount(label_ids[cluster.indices], None, len(labels)) > max_counts
                if is_whole_class.any():
                    if _is_isolated(cluster):
                        self.homogeneous_labels.update(compress(labels, is_whole_class))
                elif not self.starts or self._is_within_span(cluster.indices.tolist()):
                    yield cluster

    def format_summary(self, clip_count: int) -> str:
        subject = f"{format_count(clip_count, 'clip')} without a 'group'"
        if self.evidence:
            summary = (
                f"Inferred {format_count(self.sets.n_subsets, 'group')} for {subject}, from {', '.join(self.evidence)}"
            )
        else:
            summary = f"Found no shared recording among the files of {subject}"
        unsplit_labels = [
            label
            for label in sorted(label for label in self.homogeneous_labels if isinstance(label, str))
            if all(self.sets.subset_size(index) == 1 for index in self.class_members[label].tolist())
        ]
        if unsplit_labels:
            summary += (
                f"; the files of {format_truncated_list(unsplit_labels)} all sound alike but "
                "count as separate recordings"
            )
        return f"{summary}; a 'group' column overrides this."


def _is_isolated(cluster: Cluster) -> bool:
    """Independent files that vary along a continuum form tight clusters by chance, but with close neighbours."""
    min_gap_ratio = _MIN_GAP_RATIO if cluster.separation >= _MIN_SEPARATION else _MIN_UNCONDITIONAL_GAP_RATIO
    return (
        cluster.separation >= min_gap_ratio * cluster.height
        and cluster.height**2 < _MAX_ISOLATED_SCORE * cluster.separation
    )


def _rotate_by_half(indices: Sequence[int]) -> list[int]:
    return [*indices[len(indices) // 2 :], *indices[: len(indices) // 2]]


def _is_below_chance(ranks: Sequence[float]) -> bool:
    """Test the mean of `ranks`, plus 1.5 standard errors of a uniform distribution, against `_MAX_MEAN_RANK`."""
    return bool(ranks) and bool(np.mean(ranks) + 1.5 / np.sqrt(12 * len(ranks)) < _MAX_MEAN_RANK)
