"""The state of labeling one directory: its segments, their labels, and the model that the labels have trained."""

import os
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hearabouts.audio.excerpts import read_excerpt
from hearabouts.audio.file_discovery import find_audio_files
from hearabouts.data.annotations import list_annotated_segments
from hearabouts.data.listing import parse_label
from hearabouts.errors import DataError, UsageError
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.inputs import PredictionInputs
from hearabouts.inference.model import Model, load
from hearabouts.labeling.head_training import HeadResult, train_head
from hearabouts.labeling.label_file import LabelFile, SegmentKey, make_segment_key
from hearabouts.retrieval.index import index_recordings, require_embeddings
from hearabouts.retrieval.search import compute_cosines
from hearabouts.retrieval.selection import (
    collect_candidates,
    compute_candidate_doubts,
    compute_doubts,
    project_embeddings,
    select_indices,
)
from hearabouts.storage.cache import compute_digest
from hearabouts.storage.outputs import validate_output_path
from hearabouts.text import (
    LABEL_SEPARATOR,
    NO_LABELS,
    escape_surrogates,
    escape_unprintable,
    join_labels,
    make_name_key,
    normalize_name,
)
from hearabouts.types import PathLike, Samples, Seconds

DEFAULT_LABELS_NAME = "labels.csv"
MAX_LABEL_LENGTH = 100


class UnknownSegmentError(UsageError):
    """An id is not that of a segment of the session."""


@dataclass(frozen=True)
class Suggestion:
    """A segment to label.

    Attributes
    ----------
    id
        Identifies the segment, also in a later session with the same model.
    file
        The recording's path below the audio directory.
    start, end
        The bounds in seconds.
    predicted_labels
        The classes that the latest model hears in it.
    """

    id: str
    file: str
    start: Seconds
    end: Seconds
    predicted_labels: list[str]


def open_label_file(audio_directory: PathLike, labels: PathLike | None) -> LabelFile:
    """Return the labels file of a session. Raise `HearaboutsError` if either path cannot be used."""
    if not Path(audio_directory).is_dir():
        raise DataError(f"{audio_directory}: no such directory; pass the directory of the recordings")
    label_file = LabelFile(Path(audio_directory, DEFAULT_LABELS_NAME) if labels is None else Path(labels))
    if not label_file.path.exists():  # An existing file must be a manifest, which reading it shows.
        validate_output_path(label_file.path)
    label_file.read_clips()
    return label_file


class LabelingSession:
    """Suggests segments of a directory of recordings, saves their labels, and trains on them. Threads can share it.

    Creating it analyses the recordings that are not yet in the cache.

    Parameters
    ----------
    model
        A model, the path of a model file, "sounds" or "starter". Its embeddings tell which segments are alike.
    audio_directory
        The directory to search for recordings. Links that lead out of it are ignored.
    labels
        The manifest that gets the labels. By default `labels.csv` in `audio_directory`. It may be edited at any time.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Attributes
    ----------
    errors
        An `AudioError` for each unreadable recording.
    result
        The latest result of `retrain_head`, or None.
    """

    def __init__(
        self,
        model: Model | PathLike,
        audio_directory: PathLike,
        labels: PathLike | None = None,
        *,
        progress: ProgressOption = True,
        cancellation: CancellationToken | None = None,
    ) -> None:
        self._label_file, self._directory = open_label_file(audio_directory, labels), Path(audio_directory)
        require_embeddings(model := load(model))
        if not (files := [file for file in find_audio_files(self._directory) if self._is_inside(file)]):
            raise DataError(f"{audio_directory}: contains no recordings; check the directory")
        with Job(progress=progress, cancellation=cancellation) as job:
            inputs = PredictionInputs([os.fspath(audio_directory)], list(map(str, files)))
            archive = index_recordings(model, inputs, None, job)
            self._candidates = candidates = collect_candidates(archive, job)
        self.errors = archive.errors
        self.result: HeadResult | None = None
        self._model, self._lock = model, threading.Lock()
        self._seconds_by_file = {str(clip.clip.file): clip.facts.seconds for clip in archive.clips}
        self._names = [
            escape_surrogates(Path(segment.file).relative_to(self._directory).as_posix())
            for segment in candidates.segments
        ]
        self._keys = [make_segment_key(segment.file, segment.start, segment.end) for segment in candidates.segments]
        self._ids = [compute_digest([name, *key[1:]]) for name, key in zip(self._names, self._keys, strict=True)]
        self._indices = {segment_id: index for index, segment_id in enumerate(self._ids)}
        self._points = project_embeddings(candidates.embeddings)
        self._is_annotated = candidates.mark_overlapping(list_annotated_segments([self._directory], files))
        self._latest_outputs = model, candidates.probabilities, compute_candidate_doubts(candidates, model)
        self._written_labels: dict[SegmentKey, str] = {}

    @property
    def segment_ids(self) -> Sequence[str]:
        """The ids of all segments."""
        return self._ids

    def count_labels(self) -> dict[str, int]:
        """Return the number of labelled segments of each class, in the order of the labels file."""
        names = (name for clip in self._label_file.read_clips().values() for name in clip.labels or [NO_LABELS])
        spellings: dict[str, str] = {}
        return Counter(spellings.setdefault(make_name_key(name), normalize_name(name)) for name in names)

    def count_labeled_segments(self) -> int:
        """Return the number of rows with a label in the labels file."""
        return len(self._label_file.read_clips())

    def suggest_segments(self, count: int = 12, excluded_ids: Collection[str] = ()) -> list[Suggestion]:
        """Return the unlabelled segments that `select_segments_to_label` would, by the doubts of the latest model.

        Parameters
        ----------
        count
            The number of segments. There are fewer if no more are left.
        excluded_ids
            Segments that are skipped or already offered. They count as covering their kind of sound.
        """
        is_covered, (_, _, doubts) = self._mark_covered(excluded_ids), self._latest_outputs
        indices = [] if is_covered.all() else select_indices(self._points, doubts, is_covered, count, 0)
        return list(map(self._build_suggestion, indices))

    def find_similar_segments(
        self, segment_id: str, count: int = 5, excluded_ids: Collection[str] = ()
    ) -> list[Suggestion]:
        """Return the unlabelled segments that sound most like one, the most similar first.

        Parameters
        ----------
        segment_id
            The `id` of a `Suggestion`.
        count
            The number of segments.
        excluded_ids
            Segments to leave out.
        """
        embeddings, is_covered = self._candidates.embeddings, self._mark_covered([*excluded_ids, segment_id])
        order = np.argsort(-compute_cosines(embeddings, embeddings[self._find_index(segment_id)]), kind="stable")
        return list(map(self._build_suggestion, order[~is_covered[order]][:count].tolist()))

    def read_samples(self, segment_id: str) -> Samples:
        """Return one channel of the segment with `segment_id`, at 32 kHz."""
        segment = self._candidates.segments[self._find_index(segment_id)]
        if not self._is_inside(Path(segment.file)):  # It has been replaced by a link.
            raise UnknownSegmentError("the segment's recording is no longer in the audio directory; skip it")
        return read_excerpt(Path(segment.file), segment.start, segment.end, self._seconds_by_file[segment.file])

    def set_labels(
        self, segment_id: str, labels: Iterable[str], expected_labels: Iterable[str] | None = None
    ) -> list[str]:
        """Write the labels of a segment. They are on disk when this returns.

        Parameters
        ----------
        segment_id
            The `id` of a `Suggestion`.
        labels
            Its classes; `["(none)"]` if no class applies; or none, to remove its label.
        expected_labels
            If it is given and the segment has other labels by now, nothing is written.

        Returns
        -------
        list of str
            `labels`, spelled as the labels file already has them.

        Raises
        ------
        HearaboutsError
            If a label is invalid, `expected_labels` are outdated, or the labels file cannot be read.
        """
        key, spellings = (
            self._keys[self._find_index(segment_id)],
            {make_name_key(name): name for name in self.count_labels()},
        )

        def join_names(names: Iterable[str]) -> str:
            names = [
                spellings.get(make_name_key(name), name)
                for name in map(_validate_label, [names] if isinstance(names, str) else names)
            ]
            return join_labels(set(names) - {NO_LABELS}) if names else ""

        label = join_names(labels)
        with self._lock:
            self._label_file.write_label(key, label, None if expected_labels is None else join_names(expected_labels))
            self._written_labels[key] = label
        return label.split(LABEL_SEPARATOR) if label else []

    def count_lost_labels(self) -> int:
        """Return the number of this session's labels that the file no longer has, as after saving an older copy."""
        return len(self._find_lost_labels())

    def restore_lost_labels(self) -> None:
        """Write those labels again. Rows that were edited keep their new labels."""
        for key, label in self._find_lost_labels().items():
            self._label_file.write_label(key, label, None)

    def retrain_head(
        self, *, progress: ProgressOption = True, cancellation: CancellationToken | None = None
    ) -> HeadResult:
        """Call `train_head` on the labels file. Later suggestions use the new model.

        Parameters
        ----------
        progress
            True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.
        """
        if len({make_name_key(clip.label or "") for clip in self._label_file.read_clips().values()}) < 2:
            raise DataError("training needs segments with two different labels; label some more first")
        result = train_head(self._model, self._label_file.path, progress=progress, cancellation=cancellation)
        head = result.model.predictor.head  # It is linear, so a segment's mean embedding gives its mean logits.
        probabilities = head.problem.activate_array(head.compute_logits(self._candidates.embeddings))
        self._latest_outputs = result.model, probabilities, compute_doubts(probabilities, result.model)
        self.result = result
        return result

    def _find_lost_labels(self) -> dict[SegmentKey, str]:
        with self._lock:
            clips = self._label_file.read_clips()
            return {key: label for key, label in self._written_labels.items() if label and key not in clips}

    def _is_inside(self, file: Path) -> bool:
        return file.resolve().is_relative_to(self._directory.resolve())

    def _find_index(self, segment_id: str) -> int:
        if segment_id not in self._indices:
            raise UnknownSegmentError(f"there is no segment {segment_id[:40]!a}; use the id of a suggestion")
        return self._indices[segment_id]

    def _mark_covered(self, excluded_ids: Iterable[str]) -> NDArray[np.bool_]:
        mask = self._candidates.mark_overlapping(self._label_file.read_clips().values()) | self._is_annotated
        mask[[self._indices[segment_id] for segment_id in excluded_ids if segment_id in self._indices]] = True
        return mask

    def _build_suggestion(self, index: int) -> Suggestion:
        model, probabilities, _ = self._latest_outputs
        applies = model.predictor.head.problem.decide_targets(probabilities[index])
        is_known = model is not self._model or self._candidates.unknown_fractions[index] <= 0.5
        labels = [model.classes[class_index] for class_index in np.flatnonzero(applies & is_known)]
        return Suggestion(self._ids[index], self._names[index], *self._keys[index][1:], labels)


def _validate_label(label: str) -> str:
    name = normalize_name(label)
    if (
        not parse_label(name)
        or LABEL_SEPARATOR in name
        or len(name) > MAX_LABEL_LENGTH
        or escape_unprintable(name) != name
    ):
        raise UsageError(
            f"{name[:MAX_LABEL_LENGTH]!a} cannot be a class; use up to {MAX_LABEL_LENGTH} printable characters, "
            "with no semicolon, and no placeholder such as (unknown)"
        )
    return NO_LABELS if make_name_key(name) == NO_LABELS else name
