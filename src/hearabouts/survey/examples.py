"""Choose a few examples of each label, by which a reader can check it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hearabouts.audio.excerpts import encode_excerpt, read_excerpt
from hearabouts.errors import AudioError
from hearabouts.execution.job import Job
from hearabouts.reports.spectrograms import draw_excerpt
from hearabouts.retrieval.index import Rows
from hearabouts.survey.sites import TimedClip
from hearabouts.text import encode_data_uri, format_duration
from hearabouts.types import Seconds

_SAMPLE_SIZE = 51  # rows of each label
_EXAMPLE_SECONDS: Seconds = 5.0


@dataclass(frozen=True)
class _Occurrence:
    site: str
    clip: TimedClip
    center: Seconds
    seconds: Seconds
    probability: float


@dataclass(frozen=True)
class Example:
    title: str
    site: str
    file_name: str
    offset: str
    clock_time: str
    spectrogram_uri: str
    audio_uri: str


class ExampleSampler:
    """Keeps each label's most probable row, and a random sample of its rows that is weighted by their durations."""

    def __init__(self, label_count: int) -> None:
        self._rng = np.random.default_rng(0)
        self._samples: list[list[tuple[float, _Occurrence]]] = [[] for _ in range(label_count)]
        self._clearest: dict[int, _Occurrence] = {}

    def add_rows(self, site: str, clip: TimedClip, rows: Rows, label_mask: NDArray[np.bool_]) -> None:
        seconds = rows["end"] - rows["start"]
        # The smallest of these keys are a weighted sample without replacement (Efraimidis and Spirakis 2006).
        keys = self._rng.exponential(size=len(rows)) / np.maximum(seconds * rows["sound_fraction"], 1e-9)
        probabilities = np.column_stack([rows["probabilities"], np.zeros(len(rows))])

        def build_occurrence(index: int, label_index: int) -> _Occurrence:
            center, probability = rows["end"][index] - seconds[index] / 2, probabilities[index, label_index]
            return _Occurrence(site, clip, float(center), float(seconds[index]), float(probability))

        for label_index in np.flatnonzero(label_mask.any(0)).tolist():
            indices, sample = np.flatnonzero(label_mask[:, label_index]), self._samples[label_index]
            best = build_occurrence(indices[probabilities[indices, label_index].argmax()], label_index)
            self._clearest[label_index] = max(
                self._clearest.get(label_index, best), best, key=lambda item: item.probability
            )
            indices = indices[keys[indices] < (sample[-1][0] if len(sample) == _SAMPLE_SIZE else np.inf)]
            sample += [
                (keys[index], build_occurrence(index, label_index))
                for index in indices[keys[indices].argsort()[:_SAMPLE_SIZE]]
            ]
            sample[:] = sorted(sample, key=lambda item: item[0])[:_SAMPLE_SIZE]

    def render_examples(
        self, label_indices: Sequence[int], include_audio: bool, channel: int | None, job: Job
    ) -> dict[int, list[Example]]:
        """Return a clear, a typical and a doubtful example of each class, and three random ones of unknown sound."""
        items = []
        for label_index in label_indices:
            sample = [occurrence for _, occurrence in self._samples[label_index]]
            titles = dict.fromkeys(range(len(sample[:3])), "At random")
            if label_index < len(self._samples) - 1:
                others = (other for other in sample if other != self._clearest[label_index])
                sample = [self._clearest[label_index], *sorted(others, key=lambda other: -other.probability)]
                titles = {len(sample) - 1: "Doubtful", len(sample) // 2: "Typical", 0: "Clearest"}
            items += [(label_index, titles[index], sample[index]) for index in sorted(titles)]
        examples: dict[int, list[Example]] = {index: [] for index in label_indices}
        results = job.map_in_order(partial(_render_example, include_audio, channel), items, "Drawing examples")
        for (label_index, _, _), example in zip(items, results, strict=True):
            examples[label_index] += [example] if example else []
        return examples


def _render_example(
    include_audio: bool, channel: int | None, item: tuple[int, str, _Occurrence], _job: Job
) -> Example | None:
    _, title, occurrence = item
    clip, file = occurrence.clip, occurrence.clip.indexed_clip.clip.file
    first, last = clip.indexed_clip.time_range
    # The last window of a recording was heard with the sound before it.
    start = max(min(occurrence.center - _EXAMPLE_SECONDS / 2, last - _EXAMPLE_SECONDS), first)
    try:
        samples = read_excerpt(
            file, start, min(start + _EXAMPLE_SECONDS, last), clip.indexed_clip.facts.seconds, channel
        )
    except AudioError, OSError:  # The card has been removed since it was analyzed.
        return None
    return Example(
        title,
        occurrence.site,
        file.name,
        format_duration(start),
        f"{clip.get_clock_time(start):%Y-%m-%d %H:%M}" if clip.start_time else "",
        encode_data_uri("image/jpeg", draw_excerpt(samples)),
        encode_data_uri("audio/mpeg", encode_excerpt(samples, "MP3")) if include_audio else "",
    )
