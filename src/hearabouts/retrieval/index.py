"""A model's outputs over whole recordings. Each file's are computed once, and kept in the cache."""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from hearabouts import __version__
from hearabouts.audio.clock import ClockSource
from hearabouts.audio.recording import open_file
from hearabouts.data.dataset import Clip
from hearabouts.errors import AudioError, DataError, UsageError
from hearabouts.execution.job import Job
from hearabouts.frontend.mel import MelStream
from hearabouts.inference.inputs import InputPaths, resolve_inputs
from hearabouts.inference.model import Model
from hearabouts.inference.predictor import Predictor, Span
from hearabouts.inference.request import Request, build_prediction, predict_spans, require_min_duration
from hearabouts.storage.cache import compute_digest, get_file_state
from hearabouts.storage.files import atomic_write
from hearabouts.text import format_truncated_list
from hearabouts.types import Seconds

type Rows = NDArray[Any]
"""A structured array with the fields of `_build_row_type`."""
type Detail = Literal["windows", "timeline"]

_FORMAT_VERSION = 1  # Increment it when a change to decoding, the front end or the timeline changes the rows.
_FOOTER_SIZE = struct.Struct("<Q")  # An entry has the rows, the `RecordingFacts` as JSON, and then this.
_BLOCK_ROW_COUNT = 1024


class RecordingFacts(msgspec.Struct, frozen=True):
    row_count: int
    seconds: Seconds
    start_time: datetime | None
    clock_source: ClockSource | None
    device: str
    position: tuple[float, float] | None


@dataclass(frozen=True)
class IndexedClip:
    """A recording, or a manifest's segment of one, and its cache entry."""

    clip: Clip
    facts: RecordingFacts
    entry_path: str
    row_type: np.dtype[Any]

    @property
    def time_range(self) -> tuple[Seconds, Seconds]:
        return self.clip.start, min(self.clip.end, self.facts.seconds)

    def find_row_range(self) -> range:
        """Return the indices of the rows that overlap the clip. A manifest may have many clips in one long entry."""
        indices, (start, end) = range(self.facts.row_count), self.time_range
        if (start, end) == (0, self.facts.seconds):
            return indices
        with Path(self.entry_path).open("rb", buffering=0) as entry:

            def read_time(name: str, index: int) -> Seconds:
                entry.seek(index * self.row_type.itemsize)
                return float(np.frombuffer(entry.read(self.row_type.itemsize), self.row_type)[name][0])

            first = bisect_right(indices, start, key=partial(read_time, "end"))
            return range(first, bisect_left(indices, end, first, key=partial(read_time, "start")))

    def iter_blocks(self, min_overlap_fraction: float = 0.0) -> Iterator[Rows]:
        """Yield the rows that overlap the clip, with `start` and `end` limited to it.

        A row is omitted if the overlap is less than `min_overlap_fraction` both of the row and of the clip.
        """
        indices, (start, end) = self.find_row_range(), self.time_range
        with Path(self.entry_path).open("rb") as entry:
            entry.seek(indices.start * self.row_type.itemsize)
            for index in indices[::_BLOCK_ROW_COUNT]:
                rows = np.fromfile(entry, self.row_type, min(_BLOCK_ROW_COUNT, indices.stop - index))
                if (start, end) != (0, self.facts.seconds):
                    max_overlaps = np.minimum(rows["end"] - rows["start"], end - start)
                    for name in ("start", "end"):
                        rows[name] = rows[name].clip(start, end)
                    rows = rows[rows["end"] - rows["start"] >= min_overlap_fraction * max_overlaps - 1e-9]
                if len(rows):
                    yield rows

    def iter_window_blocks(self) -> Iterator[Rows]:
        """Yield the rows whose embeddings represent the clip, without those that are mostly of the sound beside it."""
        return self.iter_blocks(min_overlap_fraction=0.5)


@dataclass(frozen=True)
class Archive:
    clips: Sequence[IndexedClip]
    errors: list[AudioError]
    """One for each input that cannot be read."""

    def build_no_sound_error(self) -> DataError:
        names = format_truncated_list(dict.fromkeys(str(indexed_clip.clip.file) for indexed_clip in self.clips), 3)
        return DataError(f"{names}: no recording has sound; check the recorder, or pass other recordings")


def list_clips(audio: InputPaths) -> tuple[list[Clip], list[AudioError]]:
    """Return each recording or manifest row in `audio` once, and an error for each input that gives none."""
    inputs = resolve_inputs(audio)
    if not inputs.paths:
        raise UsageError("there are no recordings; pass files or directories after the model")
    clips = inputs.clips or [Clip(Path(file), file) for file in inputs.files]
    unique_clips = {(os.path.realpath(clip.file), clip.start, clip.end): clip for clip in reversed(clips)}
    kept_clips = set(unique_clips.values())
    return [clip for clip in dict.fromkeys(clips) if clip in kept_clips], list(inputs.errors)


def index_recordings(
    model: Model, audio: InputPaths, channel: int | None, job: Job, detail: Detail = "windows"
) -> Archive:
    """Return `audio` with the model's consecutive windows, or its timeline. Raise if no recording can be read."""
    clips, errors = list_clips(audio)
    job.acquire_cache_lease()
    task = _IndexTask(model.predictor, model.content_digest, Request(detail, channel))
    files = list(dict.fromkeys(clip.file.absolute() for clip in clips))  # A cluster has other working directories.
    entry_paths = {file: task.get_entry_path(file, job) for file in files}
    results: dict[Path, RecordingFacts | str | None] = {file: task.load_facts(entry_paths[file]) for file in files}
    items = [(file, entry_paths[file]) for file in files if results[file] is None]
    new_results = job.map_in_order(task, items, "Analysing", executor=job.executor) if items else ()
    for (file, _), result in zip(items, new_results, strict=True):
        results[file] = result
        job.acquire_cache_lease()
    indexed_clips, row_type = [], _build_row_type(model.predictor)
    for clip in clips:
        facts = results[file := clip.file.absolute()]
        if isinstance(facts, RecordingFacts) and clip.start >= facts.seconds:
            facts = f"the file ends at {facts.seconds:.2f} s; give start and end in seconds within it"
        if isinstance(facts, RecordingFacts):
            indexed_clips.append(IndexedClip(clip, facts, str(entry_paths[file]), row_type))
        else:
            errors.append(AudioError(clip.source_location, facts or ""))
    if not indexed_clips:
        raise errors[0]
    return Archive(indexed_clips, errors)


def read_indexed_seconds(model: Model, file: Path, job: Job) -> Seconds:
    """Return the duration of all the audio in `file` if its windows are in the cache, and otherwise 0."""
    task = _IndexTask(model.predictor, model.content_digest, Request("windows"))
    facts = task.load_facts(task.get_entry_path(file.absolute(), job))
    return facts.seconds if facts else 0.0


def require_embeddings(model: Model) -> None:
    """Raise `UsageError` for an export, which has no embeddings."""
    _ = model.artifacts


def _build_row_type(predictor: Predictor) -> np.dtype[Any]:
    return np.dtype(
        [
            ("start", "<f8"),  # The last window of a recording overlaps the one before it.
            ("end", "<f8"),
            ("sound_fraction", "<f4"),  # The rest is digital silence or, with `has_no_signal`, a recorder's fault.
            ("clipped_fraction", "<f4"),
            ("probabilities", "<f4", (len(predictor.card.classes),)),
            ("embedding", "<f4", (predictor.embedding_size,)),
            ("has_no_signal", "?"),
            ("is_classified", "?"),
        ],
        align=True,
    )


@dataclass(frozen=True)
class _IndexTask:
    """Writes one file's entry. It is a class so that it can be pickled for a cluster."""

    predictor: Predictor
    model_digest: str
    request: Request

    def get_entry_path(self, file: Path, job: Job) -> Path:
        key = [_FORMAT_VERSION, __version__, self.model_digest, repr(self.request), get_file_state(file)]
        return job.cache.get_entry_path("embeddings", f"{compute_digest(key)}.rows")

    def load_facts(self, entry_path: Path) -> RecordingFacts | None:
        """Return the footer of a complete entry, and protect the entry against eviction."""
        with suppress(OSError, ValueError), entry_path.open("rb") as entry:
            os.utime(entry_path)
            footer_end = entry.seek(-_FOOTER_SIZE.size, os.SEEK_END)
            (footer_size,) = _FOOTER_SIZE.unpack(entry.read())
            data_size = entry.seek(footer_end - min(footer_size, footer_end))
            facts = msgspec.json.decode(entry.read(footer_end - data_size), type=RecordingFacts)
            if data_size == facts.row_count * _build_row_type(self.predictor).itemsize:
                return facts
        return None

    def __call__(self, item: tuple[Path, Path], job: Job) -> RecordingFacts | str:
        file, entry_path = item
        job.cache.require_writable(entry_path)
        try:
            with job.cache.translate_errors(), atomic_write(entry_path) as entry:
                recording, row_count = open_file(file), 0
                stream = MelStream(recording, self.predictor.card.frontend, job, self.request.channel)
                for row in _merge_soundless_rows(self._build_row(span, stream) for span in self._iter_spans(stream)):
                    entry.write(row.tobytes())
                    row_count += 1
                    job.raise_if_cancelled()
                require_min_duration(recording, stream)
                header = recording.header
                time, source = header.resolve_start_time(file.name) or (None, None)
                facts = RecordingFacts(row_count, stream.seconds, time, source, header.device, header.position)
                entry.write((footer := msgspec.json.encode(facts)) + _FOOTER_SIZE.pack(len(footer)))
        except AudioError as error:
            return error.cause
        return facts

    def _iter_spans(self, stream: MelStream) -> Iterator[Span]:
        if self.request.detail == "timeline":
            return predict_spans(self.predictor, stream, self.request)
        return self.predictor.predict_windows(stream, hop=self.predictor.card.windowing.frames)

    def _build_row(self, span: Span, stream: MelStream) -> Rows:
        start, end = stream.get_frame_time(span.start), stream.get_frame_time(span.end)
        prediction = build_prediction(self.predictor, span.output, None, (start, end), stream.quality_log, self.request)
        quality, row = stream.quality_log.summarize_range(start, end), np.zeros((), _build_row_type(self.predictor))
        row["start"], row["end"], row["has_no_signal"] = start, end, quality.has_no_signal
        if span.output and prediction.label:
            is_window = self.request.detail == "windows"  # A timeline has silence in segments of its own.
            row["sound_fraction"] = span.output.frame_count / (span.end - span.start) if is_window else 1
            row["clipped_fraction"], row["is_classified"] = quality.clipped_fraction, bool(prediction.labels)
            row["probabilities"], row["embedding"] = span.output.probabilities, span.output.embedding
        return row


def _merge_soundless_rows(rows: Iterable[Rows]) -> Iterator[Rows]:
    """Join consecutive rows of silence, or of no signal. A triggered recording may have days of them."""
    for (has_sound, _), equal_rows in groupby(
        rows, lambda row: (row["sound_fraction"] > 0, bool(row["has_no_signal"]))
    ):
        if has_sound:
            yield from equal_rows
            continue
        first_row = next(equal_rows)
        first_row["end"] = max((row["end"] for row in equal_rows), default=first_row["end"])  # noqa: B031
        yield first_row
