"""Choose the segments of an archive that are most worth labeling."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hearabouts.data.annotations import list_annotated_segments
from hearabouts.data.dataset import Clip, raise_errors
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.data.time_ranges import find_latest_ends
from hearabouts.errors import DataError, UsageError
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.inputs import InputPaths, resolve_inputs
from hearabouts.inference.model import Model, load
from hearabouts.retrieval.index import Archive, IndexedClip, index_recordings, require_embeddings
from hearabouts.retrieval.outputs import (
    Segment,
    SegmentList,
    require_output_suffix,
    validate_archive_output,
    write_segments,
)
from hearabouts.retrieval.search import require_positive_count
from hearabouts.storage.outputs import open_output
from hearabouts.text import format_count, format_truncated_list
from hearabouts.types import FloatArray, IntArray, PathLike, Seconds

_log = logging.getLogger(__name__)
SEGMENT_SECONDS: Seconds = 10.0
MAX_SEGMENT_COUNT = 2000
_MAX_CANDIDATE_COUNT = 20_000
_MIN_SOUND_FRACTION = 0.5
_MIN_OVERLAP_SECONDS: Seconds = 0.01  # A manifest's times are rounded.
_PROJECTION_SIZE = 64
_MAX_LABELED_CLUSTER_COUNT = 200
_MIN_WEIGHT = 0.2  # of a segment that the model is sure of, where the most doubtful has 1.2


@dataclass(frozen=True, eq=False)
class Candidates:
    """Consecutive segments of an archive, with the means of their windows."""

    segments: Sequence[Segment]
    embeddings: FloatArray
    probabilities: FloatArray
    unknown_fractions: FloatArray

    def mark_overlapping(self, clips: Iterable[Clip]) -> NDArray[np.bool_]:
        """Return whether each segment shares over `_MIN_OVERLAP_SECONDS` with one of `clips`."""
        ranges_by_file, resolve_path = defaultdict(list), cache(os.path.realpath)
        for clip in clips:
            ranges_by_file[resolve_path(str(clip.file))].append((clip.start, clip.end))
        indices_by_file, mask = defaultdict(list), np.zeros(len(self.segments), bool)
        for index, segment in enumerate(self.segments if ranges_by_file else ()):
            indices_by_file[segment.file].append(index)
        for file, indices in indices_by_file.items():
            if ranges := ranges_by_file.get(resolve_path(file)):
                starts, ends = np.array([(self.segments[index].start, self.segments[index].end) for index in indices]).T
                mask[indices] = find_latest_ends(ranges, ends - _MIN_OVERLAP_SECONDS) > starts + _MIN_OVERLAP_SECONDS
        return mask


def select_segments_to_label(
    model: Model | PathLike,
    audio: InputPaths,
    segment_count: int = 24,
    out: PathLike | None = None,
    *,
    labels: DatasetSource | None = None,
    seed: int = 0,
    channel: int | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> SegmentList:
    """Choose segments of about 10 s that cover the kinds of sound in recordings, and a trained model's doubts.

    Segments that are already labelled are skipped, and so are the kinds of sound that they cover.

    Parameters
    ----------
    model
        A model, the path of a model file, "sounds" or "starter".
    audio
        Audio files and directories to search, or one data set, as for `Model.predict_files`.
    segment_count
        The number of segments, up to 2,000. There are fewer if `audio` has no more.
    out
        A CSV file that gets the segments, as a manifest with an empty `label`.
    labels
        A data set with what is already labelled. Annotation files in the directories of `audio` count too.
    seed
        The same seed gives the same segments.
    channel
        The channel to use, counted from 1. By default the strongest that has a signal.
    overwrite
        Let `out` replace a file that hearabouts did not write, or that was edited.
    executor
        Runs the parallel work. By default the call creates threads of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    SegmentList
        The segments, those that stand for the most sound first.

    Raises
    ------
    HearaboutsError
        If an argument is invalid, or there is no unlabelled segment with sound.
    """
    require_positive_count(segment_count, "segment_count")
    if segment_count > MAX_SEGMENT_COUNT or not 0 <= seed < 2**32:
        raise UsageError(
            f"segment_count must be at most {MAX_SEGMENT_COUNT:,} and seed in [0, {2**32 - 1}], "
            f"got {segment_count:,} and {seed}; label in several rounds"
        )
    inputs = resolve_inputs(audio)
    require_output_suffix(out, ".csv")
    validate_archive_output(out, inputs, [model, labels], overwrite)
    labeled_clips = [*inputs.clips]
    if labels is not None:
        raise_errors((dataset := load_dataset(labels)).problems)
        labeled_clips += dataset.clips
        _warn_of_missing_files(dataset.clips)
    directories = [path for path in map(Path, inputs.paths) if path.is_dir()]
    labeled_clips += list_annotated_segments(directories, map(Path, inputs.files))
    require_embeddings(model := load(model))
    with Job(executor, progress, cancellation) as job:
        archive = index_recordings(model, inputs, channel, job)
        candidates = collect_candidates(archive, job)
    is_labeled = candidates.mark_overlapping(clip for clip in labeled_clips if clip.label)
    if is_labeled.all():
        raise DataError(f"{inputs.paths[0]}: every segment with sound is already labelled; pass other recordings")
    points, doubts = project_embeddings(candidates.embeddings), compute_candidate_doubts(candidates, model)
    indices = select_indices(points, doubts, is_labeled, segment_count, seed)
    segments = SegmentList((candidates.segments[index] for index in indices), archive.errors)
    if len(segments) < segment_count:
        _log.warning("there are only %s to label", format_count(len(segments), "segment"))
    if out is not None:
        with open_output(out, encoding="utf-8-sig", overwrite=overwrite) as file:
            write_segments(segments, file, Path(out).parent, "label")
    return segments


def _warn_of_missing_files(clips: Iterable[Clip]) -> None:
    if files := [file for file in dict.fromkeys(clip.file for clip in clips if clip.label) if not file.exists()]:
        _log.warning(
            "the labels of %s are ignored, since the paths do not exist (%s); correct them",
            format_count(len(files), "file"),
            format_truncated_list(map(str, files), 3),
        )


def compute_candidate_doubts(candidates: Candidates, model: Model) -> FloatArray:
    """Return how much `model`, which gave `candidates`, doubts each or does not know it."""
    if not model.card.training_clips:  # The classes of `sounds` are not those that the user will label.
        return np.zeros(len(candidates.segments))
    return np.maximum(compute_doubts(candidates.probabilities, model), candidates.unknown_fractions)


def compute_doubts(probabilities: FloatArray, model: Model) -> FloatArray:
    """Return 1 for each row that is on a decision boundary of `model`, down to 0 for one that is certain."""
    if model.card.is_multi_label:
        return 1 - np.abs(2 * probabilities - 1).min(1)
    return 1 - np.diff(np.sort(probabilities)[:, -2:])[:, 0]


def collect_candidates(archive: Archive, job: Job) -> Candidates:
    """Return the segments that are mostly sound. Of more than `_MAX_CANDIDATE_COUNT`, return an even sample."""
    stride, segments, rows = 1, [], []
    all_segments = (item for clip in job.iter_until_cancelled(archive.clips) for item in _iter_segments(clip))
    for index, (segment, means) in enumerate(all_segments):
        if index % stride == 0:
            segments.append(segment)
            rows.append(means)
        # The durations do not tell the count in advance: a triggered recording is mostly silence.
        if len(segments) > _MAX_CANDIDATE_COUNT:
            stride, segments, rows = 2 * stride, segments[::2], rows[::2]
    if not segments:
        raise archive.build_no_sound_error()
    values, (embedding_size,) = np.array(rows, np.float32), archive.clips[0].row_type["embedding"].shape
    return Candidates(segments, values[:, :embedding_size], values[:, embedding_size:-1], values[:, -1])


def _iter_segments(indexed_clip: IndexedClip) -> Iterator[tuple[Segment, FloatArray]]:
    """Yield each segment with its mean embedding, probabilities and fraction of unknown sound, concatenated."""
    for block in indexed_clip.iter_window_blocks():
        has_sound = block["sound_fraction"] > 0
        for run in np.split(block, np.flatnonzero(np.diff(has_sound)) + 1):
            segment_count = min(max(round((run["end"][-1] - run["start"][0]) / SEGMENT_SECONDS), 1), len(run))
            for rows in np.array_split(run, segment_count):
                weights = rows["sound_fraction"]
                # A short recording, such as a padded clip of one event, is a candidate whatever its silence.
                if weights.mean() >= _MIN_SOUND_FRACTION or (weights.any() and segment_count == 1):
                    values = np.column_stack([rows["embedding"], rows["probabilities"], ~rows["is_classified"]])
                    segment = Segment(str(indexed_clip.clip.file), float(rows["start"][0]), float(rows["end"][-1]))
                    yield segment, weights @ values / weights.sum()


def project_embeddings(embeddings: FloatArray) -> FloatArray:
    """Return the first principal components of the unit vectors of `embeddings`, in which clustering is quick."""
    from scipy.linalg import eigh

    points = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-30)
    points -= points.mean(0)
    if min(points.shape) <= _PROJECTION_SIZE:
        return points
    sample = points[:: -(-len(points) // 1000)]
    size = min(len(sample), _PROJECTION_SIZE)
    _, vectors = eigh(sample @ sample.T, subset_by_index=(len(sample) - size, len(sample) - 1))
    axes = sample.T @ vectors
    return points @ (axes / np.maximum(np.linalg.norm(axes, axis=0), 1e-30))


def select_indices(
    points: FloatArray,
    doubts: FloatArray,
    is_labeled: NDArray[np.bool_],
    count: int,
    seed: int,
) -> list[int]:
    """Return `count` unlabeled points: the most central of each of the heaviest clusters that have the fewest labels.

    This is TypiClust (Hacohen et al. 2022), with each point weighted by its doubt.
    """
    weights, count = _MIN_WEIGHT + doubts, min(count, int((~is_labeled).sum()))
    cluster_count = min(count + min(int(is_labeled.sum()), _MAX_LABELED_CLUSTER_COUNT), len(points))
    clusters, distances = _cluster_points(points, weights, cluster_count, seed)
    # Among a cluster's members, a doubtful one may be further from the center.
    costs = (distances + distances.mean() + 1e-12) / weights
    queues: dict[int, list[int]] = defaultdict(list)
    for index in np.argsort(-costs, kind="stable").tolist():
        if not is_labeled[index]:
            queues[clusters[index]].append(index)
    label_counts, cluster_weights = np.bincount(clusters, is_labeled), np.bincount(clusters, weights)
    indices = []
    for _ in range(count):
        nonempty_clusters = (cluster for cluster, queue in queues.items() if queue)
        cluster = min(nonempty_clusters, key=lambda cluster: (label_counts[cluster], -cluster_weights[cluster]))
        indices.append(queues[cluster].pop())
        label_counts[cluster] += 1
    return indices


def _cluster_points(points: FloatArray, weights: FloatArray, count: int, seed: int) -> tuple[IntArray, FloatArray]:
    """Return each point's cluster by weighted k-means, and its squared distance from the center."""
    import warnings

    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    kmeans = KMeans(count, n_init=max(min(200_000 // (len(points) * count), 10), 1), max_iter=30, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Copies leave some clusters empty.
        clusters = kmeans.fit_predict(points, sample_weight=weights)
    return clusters, ((points - kmeans.cluster_centers_[clusters]) ** 2).sum(1)
