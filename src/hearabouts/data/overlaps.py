"""Labeled segments that may overlap, to clips that each have all the labels of their time range."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import replace
from itertools import groupby, pairwise
from pathlib import Path

from hearabouts.audio.recording import open_file
from hearabouts.data.dataset import Clip
from hearabouts.data.listing import Entry
from hearabouts.errors import AudioError
from hearabouts.frontend.settings import MIN_CLIP_SECONDS
from hearabouts.text import NO_LABELS, join_labels, make_name_key, split_labels
from hearabouts.types import Seconds

MIN_PIECE_SECONDS: Seconds = MIN_CLIP_SECONDS + 0.01
# Two segments that overlap by less than both of these have an imprecise boundary, and are not simultaneous.
_MIN_OVERLAP_FRACTION, _MIN_OVERLAP_SECONDS = 0.5, 5.0


def resolve_manifest_overlaps(entries: Sequence[Entry], is_complete: bool) -> list[Entry]:
    """Apply `divide_recording` to each recording with simultaneous labels, or with `is_complete` to each with segments.

    Rows that repeat a segment stay as they are, so that a conflict between them is reported.
    """
    segmented_files = {entry.clip.file for entry in entries if entry.clip.start or entry.clip.end < math.inf}
    clips_by_key: dict[tuple[Path, str, str], list[Clip]] = defaultdict(list)
    for clip, split_name, fold in entries:
        if clip.file in segmented_files:
            clips_by_key[clip.file, split_name, fold].append(clip)
    # If its splits or folds list different segments of a recording, one's gaps may be another's segments.
    listings = {(key[0], frozenset(clip.segment for clip in clips)) for key, clips in clips_by_key.items()}
    listing_counts = Counter(file for file, _ in listings)
    pieces_by_key = {
        key: list(divide_recording(clips, is_complete and listing_counts[key[0]] == 1))
        for key, clips in clips_by_key.items()
        if is_complete or has_simultaneous_labels({clip.segment: clip for clip in clips}.values())
    }
    kept_entries = [entry for entry in entries if (entry.clip.file, entry.split_name, entry.fold) not in pieces_by_key]
    return kept_entries + [Entry(piece, *key[1:]) for key, pieces in pieces_by_key.items() for piece in pieces]


def has_simultaneous_labels(clips: Iterable[Clip]) -> bool:
    """Return whether two of the segments `clips`, of one recording, have different labels at the same time."""
    latest_clips: dict[str, Clip] = {}
    for clip in sorted((clip for clip in clips if clip.label), key=lambda clip: clip.start):
        latest_clips = {key: other for key, other in latest_clips.items() if other.end > clip.start}
        label_key = make_name_key(clip.label or "")
        for other in (other for key, other in latest_clips.items() if key != label_key):
            overlap = min(clip.end, other.end) - clip.start
            shorter_seconds = min(clip.end - clip.start, other.end - other.start)
            if overlap > min(_MIN_OVERLAP_FRACTION * shorter_seconds, _MIN_OVERLAP_SECONDS):
                return True
        latest_clips[label_key] = max(clip, latest_clips.get(label_key, clip), key=lambda clip: clip.end)
    return False


def divide_recording(clips: Sequence[Clip], is_complete: bool, keeps_overlaps: bool = True) -> Iterator[Clip]:
    """Yield a clip for each time range in which the same of the segments `clips`, of one recording, apply.

    The time outside all segments is `NO_LABELS` if `is_complete`, and is otherwise left out. So is the time in which
    only unlabeled segments apply and, unless `keeps_overlaps` is set, that in which several do.
    """
    changes: dict[Seconds, list[tuple[int, int]]] = {0.0: [], math.inf: []}
    for index, clip in enumerate(clips):
        changes.setdefault(clip.start, []).append((index, 1))
        changes.setdefault(clip.end, []).append((index, -1))

    def iter_ranges() -> Iterator[Clip]:
        active_clips: dict[int, Clip] = {}
        for start, end in pairwise(sorted(changes)):
            for index, change in changes[start]:
                if change > 0:
                    active_clips[index] = clips[index]
                else:
                    active_clips.pop(index, None)
            labels = {make_name_key(clip.label): clip.label for clip in active_clips.values() if clip.label}
            label = join_labels(name for label in labels.values() for name in split_labels(label)) if labels else None
            if not active_clips and is_complete:
                label = NO_LABELS
            label = label if keeps_overlaps or len(labels) < 2 else None
            yield replace(next(iter(active_clips.values()), clips[0]), label=label, start=start, end=end)

    for label, equal_ranges in groupby(iter_ranges(), lambda clip: clip.label):
        ranges = list(equal_ranges)
        piece = replace(ranges[0], end=ranges[-1].end)
        end = piece.end if piece.end < math.inf or not label else read_stated_seconds(piece.file) or piece.start
        if label and (end - piece.start >= MIN_PIECE_SECONDS or (piece.end == math.inf and label != NO_LABELS)):
            yield piece


def read_stated_seconds(file: Path) -> Seconds:
    """Return the duration in the header of `file`, or 0 if it has none or cannot be read."""
    with suppress(AudioError):
        return open_file(file).stated_seconds
    return 0.0
