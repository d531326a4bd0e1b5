"""Find the row of predictions for each test clip, by its file and its time range."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from hearabouts.audio.recording import open_file
from hearabouts.data.dataset import Clip, Dataset
from hearabouts.data.features import load_features
from hearabouts.data.manifest import get_file_name, parse_time_range
from hearabouts.data.tables import Row
from hearabouts.errors import AudioError, DataError
from hearabouts.evaluation.path_matching import PathMatcher, normalize_path
from hearabouts.evaluation.submission import Submission, make_label_key
from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd
from hearabouts.text import format_count
from hearabouts.types import Seconds

_DURATION_TOLERANCE_SECONDS: Seconds = 0.05  # A manifest may state a file's duration to one decimal place.
_ROUNDING_OFFSETS_MS = tuple(product((0, -1, 1), repeat=2))


@dataclass(frozen=True)
class RowMatches:
    clips: list[Clip]
    rows: list[Row]
    """One row for each of `clips`."""
    failures: list[str]
    """An error message for each clip that has no row because its audio is unreadable."""
    unused_row_count: int
    unverified_end_count: int
    """The number of rows whose `end` was assumed to be the end of an unreadable file."""


class _RowIndex:
    """The rows that name a file of the data set, by that file and their time range in milliseconds."""

    def __init__(self, submission: Submission, dataset: Dataset) -> None:
        matcher = PathMatcher(dataset.clips, submission.path.parent)
        self._file_keys = matcher.keys
        keys_by_name, file_counts = matcher.match_names(dict.fromkeys(row["file"] for row in submission.rows))
        self._rows: dict[tuple[str, float, float], Row] = {}
        self._last_ends: dict[str, Seconds] = {}
        self.duplicate_count = 0
        for row in submission.rows:
            get_file_name(row)  # Raises for an empty cell.
            if file_count := file_counts.get(row["file"]):
                raise DataError(
                    f"{row.source_location}: '{row['file']}' matches {file_count} files; add its directory to the path"
                )
            if key := keys_by_name.get(row["file"]):
                self._add_row(key, row)
        last_row = submission.rows[-1]
        self.has_total_row = last_row["file"] not in keys_by_name and _is_total_row(last_row)

    def _add_row(self, key: str, row: Row) -> None:
        start, end = parse_time_range(row)
        self._last_ends[key] = max(end, self._last_ends.get(key, 0))
        earlier_row = self._rows.setdefault((key, _round_to_milliseconds(start), _round_to_milliseconds(end)), row)
        if earlier_row is not row:
            self.duplicate_count += 1
            if make_label_key(earlier_row["label"]) != make_label_key(row["label"]):
                raise DataError(
                    f"{row.source_location}: contradicts {earlier_row.source_location}; keep one "
                    "prediction for each file, "
                    "or give each segment its 'start' and 'end'"
                )

    def has_file(self, file: Path) -> bool:
        return self._file_keys[file] in self._last_ends

    def find_row(self, file: Path, start: Seconds, end: Seconds) -> Row | None:
        """Return the row of `file` from `start` to `end`. The end of its last row counts as the end of the file."""
        if (last_end := self._last_ends.get(self._file_keys[file])) is None:
            return None
        if end == math.inf:
            return self.get_row(file, start, last_end)
        is_last = abs(end - last_end) <= _DURATION_TOLERANCE_SECONDS
        return self.get_row(file, start, end) or (self.get_row(file, start, last_end) if is_last else None)

    def get_row(self, file: Path, start: Seconds, end: Seconds) -> Row | None:
        """Return the row of `file` from `start` to `end`, to within the rounding error of 1 ms."""
        key, start_ms, end_ms = self._file_keys[file], _round_to_milliseconds(start), _round_to_milliseconds(end)
        for start_offset, end_offset in _ROUNDING_OFFSETS_MS:
            if row := self._rows.get((key, start_ms + start_offset, end_ms + end_offset)):
                return row
        return None


def match_rows(submission: Submission, dataset: Dataset, clips: Sequence[Clip], job: Job) -> RowMatches:
    """Raise `DataError` unless each of `clips` has a row, or has audio that `evaluate` could not read either."""
    index = _RowIndex(submission, dataset)
    rows = [index.find_row(clip.file, clip.start, clip.end) for clip in clips]
    unmatched: dict[Path, list[int]] = defaultdict(list)
    unverified_end_count = 0
    for clip_index, (clip, row) in enumerate(zip(clips, rows, strict=True)):
        if row and clip.end == math.inf and (end := parse_time_range(row)[1]) < math.inf:
            if (duration := _read_stated_duration(clip.file)) is None:
                unverified_end_count += 1
            elif not 0 < duration <= end + _DURATION_TOLERANCE_SECONDS:
                rows[clip_index] = None  # The header may be wrong, so the decoded duration is checked below.
        if rows[clip_index] is None:
            unmatched[clip.file].append(clip_index)
    failures: dict[int, str] = {}
    # A missing file counts as unreadable only if the predicted files exist, or any omitted row would be accepted.
    predicted_files = {clip.file for clip in clips if index.has_file(clip.file)} if unmatched else set()
    has_audio = bool(predicted_files) and all(map(Path.exists, predicted_files))
    for file, clip_indices in unmatched.items():
        file_clips = [clips[clip_index] for clip_index in clip_indices]
        results = (
            _match_rows_by_audio(index, file_clips, job)
            if has_audio or file.exists()
            else iter([None] * len(file_clips))
        )
        for clip_index, result in zip(clip_indices, results, strict=True):
            if result is None:
                missing_count = sum(row is None for row in rows) - len(failures)
                raise DataError(_describe_missing_row(submission, index, clips[clip_index], missing_count))
            if isinstance(result, str):
                failures[clip_index] = result
            else:
                rows[clip_index] = result
    matched_rows = [row for row in rows if row]
    if not matched_rows:
        raise DataError(f"no test clip can be read; the first error: {failures[0]}")
    used_row_count = len({row.row_number for row in matched_rows})
    return RowMatches(
        clips=[clip for clip, row in zip(clips, rows, strict=True) if row],
        rows=matched_rows,
        failures=[failures[clip_index] for clip_index in sorted(failures)],
        unused_row_count=len(submission.rows) - index.duplicate_count - index.has_total_row - used_row_count,
        unverified_end_count=unverified_end_count,
    )


def _is_total_row(row: Row) -> bool:
    """Return whether `row` has a word such as `Total` instead of a path, and a number or nothing as its label."""
    return not re.search(r"[./\\]", row["file"]) and not any(map(str.isalpha, row["label"]))


def _read_stated_duration(file: Path) -> Seconds | None:
    """Return the duration in the file's header: 0 if it states none, and None if the file cannot be read."""
    try:
        return open_file(file).stated_seconds if file.exists() else None
    except AudioError:
        return None


def _match_rows_by_audio(index: _RowIndex, clips: Sequence[Clip], job: Job) -> Iterator[Row | str | None]:
    """For each of `clips` of one file, yield its read error, the row that matches the decoded duration, or None."""
    features, problems = load_features(clips, FrontEnd(), job)
    messages, file = (problem.message for problem in problems), clips[0].file
    file_features = load_features([Clip(file, "")], FrontEnd(), job)[0] if features else {}
    duration = next((entry.seconds for entry in file_features.values()), 0.0)
    for clip in clips:
        if clip not in features:
            yield next(messages)
        elif clip.end >= duration - _DURATION_TOLERANCE_SECONDS:
            last_row = index.find_row(file, clip.start, math.inf)
            reaches_end = last_row and parse_time_range(last_row)[1] >= duration - _DURATION_TOLERANCE_SECONDS
            yield index.get_row(file, clip.start, duration) or (last_row if reaches_end else None)
        else:
            yield None


def _describe_missing_row(submission: Submission, index: _RowIndex, clip: Clip, missing_count: int) -> str:
    message = (
        f"{submission.path}: has no prediction for {format_count(missing_count, 'test clip')}, such as {clip.name}"
    )
    if index.has_file(clip.file):
        end = "its end" if clip.end == math.inf else f"{clip.end:.10g} s"
        return (
            f"{message} from {clip.start:.10g} s to {end}, only for other time ranges of that file; give each clip "
            "a row with its own 'start' and 'end', as `hearabouts predict MODEL MANIFEST --out FILE.csv` does"
        )
    base_name = normalize_path(clip.file.name).rpartition("/")[2]
    for row in submission.rows:
        if normalize_path(row["file"]).rpartition("/")[2] == base_name:
            return f"{message} ('{row['file']}' in row {row.row_number} is another file); predict them all"
    if not any(row["label"] for row in submission.rows):
        return f"{message}, and no labels; write the predictions with --format csv, dcase or jsonl"
    return f"{message}; predict them all, or check --fold"


def _round_to_milliseconds(seconds: Seconds) -> float:
    return round(seconds * 1000) if seconds < math.inf else seconds
