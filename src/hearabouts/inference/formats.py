"""Write predictions in the text output formats, one line at a time."""

import csv
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import replace
from itertools import chain, count, groupby
from pathlib import Path
from typing import IO, Literal

from hearabouts.audio.recording import open_file
from hearabouts.errors import AudioError
from hearabouts.inference.card import Card
from hearabouts.inference.prediction import (
    CLOCK_COLUMNS,
    NO_SIGNAL,
    PREDICTION_COLUMNS,
    Prediction,
    list_detail_columns,
)
from hearabouts.text import LABEL_SEPARATOR, escape_csv_cell, escape_unprintable, format_count, format_duration
from hearabouts.types import Seconds

_log = logging.getLogger(__name__)
type Format = Literal["table", "csv", "jsonl", "dcase", "audacity", "raven"]
type _Rows = Iterator[Sequence[object]]

_MULTI_LABEL_WIDTH = 30  # characters
_RAVEN_COLUMNS = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)"),
    *("Begin Path", "File Offset (s)", "Annotation", "Confidence"),
)


def write_predictions(
    results: Iterable[Prediction | AudioError],
    card: Card,
    format: Format,
    out: IO[str],
    *,
    timed: bool = False,
    full_precision: bool = False,
) -> None:
    """Write each of `results` to `out` as soon as it arrives. `timed` selects the columns for segments and windows.

    Errors give no row; they only advance the time in a Raven table. `full_precision` writes numbers without rounding.
    """
    if card.is_multi_label and format in ("audacity", "raven"):
        results = _iter_label_runs(results)
    predictions = (result for result in results if isinstance(result, Prediction))
    write_row: Callable[[Sequence[object]], object]
    if format in ("csv", "dcase"):
        write_row = csv.writer(out, delimiter="\t" if format == "dcase" else ",", lineterminator="\n").writerow
    else:  # Audacity and Raven have no quoting; `escape_unprintable` has replaced any tab or line break.

        def write_row(row: Sequence[object]) -> None:
            out.write("\t".join(map(str, row)) + "\n")

    label_width = max(len(NO_SIGNAL), *(len(escape_unprintable(label)) for label in card.classes))
    label_width = max(label_width, _MULTI_LABEL_WIDTH * card.is_multi_label)
    rows: dict[Format, _Rows] = {
        "table": (_iter_timeline_rows if timed else _iter_table_rows)(predictions, label_width),
        "jsonl": ([json.dumps(prediction.to_dict())] for prediction in predictions),
        "csv": _iter_csv_rows(predictions, card, CLOCK_COLUMNS if timed else (), full_precision),
        "dcase": _iter_dcase_rows(predictions, card.classes, full_precision),
        "audacity": (
            [f"{prediction.start:.6f}", f"{prediction.end:.6f}", _format_label(prediction)]
            for prediction in predictions
        ),
        "raven": _iter_raven_rows(results, card.frontend.effective_highest_hz, card.is_multi_label),
    }
    for row in rows[format]:
        write_row(row)
        out.flush()


def _iter_label_runs(results: Iterable[Prediction | AudioError]) -> Iterator[Prediction | AudioError]:
    """Yield each class's consecutive segments as one, with its highest probability, in the order of their ends."""
    runs: dict[str, Prediction] = {}
    for result in results:
        is_continued = isinstance(result, Prediction) and result.start > 0
        labels = (result.labels or [result.display_label]) if isinstance(result, Prediction) else []
        yield from [runs.pop(label) for label in list(runs) if not is_continued or label not in labels]
        if not isinstance(result, Prediction):
            yield result
            continue
        for label in labels:
            run = runs.get(label) or replace(result, label=result.label and label, other_labels=(), confidence=None)
            probability = (result.probabilities or {}).get(label)
            runs[label] = replace(run, end=result.end, confidence=probability and max(probability, run.confidence or 0))
    yield from runs.values()


def _format_label(prediction: Prediction) -> str:
    return escape_unprintable(prediction.display_label)


def _format_label_and_confidence(prediction: Prediction, label_width: int) -> str:
    # The probabilities assume that the sound is one of the classes, so they say nothing about `(unknown)`.
    has_confidence = prediction.confidence is not None and prediction.status != "out_of_distribution"
    confidence = f"{prediction.confidence:.0%}" if has_confidence else ""
    return f"{_format_label(prediction):{label_width}}  {confidence:>10}"


def _format_remarks(prediction: Prediction) -> str:
    """Return the quality flags, and the channel unless it is the first, as the end of a table's row."""
    remarks = [flag.replace("_", " ") for flag in prediction.quality_flags]
    remarks += [f"channel {prediction.channel}"] if prediction.label and (prediction.channel or 1) > 1 else []
    return f"  [{', '.join(remarks)}]" if remarks else ""


def _format_number(value: float | None, full_precision: bool = False) -> str:
    return "" if value is None else format(value, "" if full_precision else ".6g")


def _format_probabilities(prediction: Prediction, classes: Sequence[str], full_precision: bool) -> list[str]:
    return [
        _format_number(prediction.probabilities[name] if prediction.probabilities else None, full_precision)
        for name in classes
    ]


def _iter_table_rows(predictions: Iterable[Prediction], label_width: int) -> _Rows:
    yield [f"{'label':{label_width}}  confidence  seconds  file"]
    for prediction in predictions:
        seconds, file = prediction.end - prediction.start, escape_unprintable(prediction.file or "")
        row = f"{_format_label_and_confidence(prediction, label_width)}  {seconds:7.1f}  {file}"
        yield [row + _format_remarks(prediction)]


def _iter_timeline_rows(predictions: Iterable[Prediction], label_width: int) -> _Rows:
    for file_index, (file, segments) in enumerate(groupby(predictions, lambda prediction: prediction.file)):
        yield ["\n" * bool(file_index) + escape_unprintable(file or "")]
        for index, prediction in enumerate(segments):
            if not index:
                clock_header = f"  clock, from {prediction.clock_source}" if prediction.clock_start else ""
                yield [f"{'start':>10}  {'end':>10}  {'label':{label_width}}  confidence{clock_header}"]
            clock = prediction.clock_start.isoformat(" ", "seconds") if prediction.clock_start else ""
            times = "  ".join(f"{format_duration(seconds):>10}" for seconds in (prediction.start, prediction.end))
            row = f"{times}  {_format_label_and_confidence(prediction, label_width)}  {clock}"
            yield [row.rstrip() + _format_remarks(prediction)]


def _iter_csv_rows(
    predictions: Iterable[Prediction], card: Card, clock_columns: Sequence[str], full_precision: bool
) -> _Rows:
    classes, detail_columns = card.classes, list_detail_columns(bool(clock_columns), card.is_multi_label)
    yield [*PREDICTION_COLUMNS, *clock_columns, *(f"p_{escape_csv_cell(name)}" for name in classes), *detail_columns]
    for prediction in predictions:
        times = [seconds if full_precision else round(seconds, 3) for seconds in (prediction.start, prediction.end)]
        label_cells = [escape_csv_cell(prediction.label), _format_number(prediction.confidence, full_precision)]
        probabilities = _format_probabilities(prediction, classes, full_precision)
        clock_times = map(prediction.to_dict().get, clock_columns)
        score, flags = _format_number(prediction.in_distribution_score), " ".join(prediction.quality_flags)
        details = [prediction.status, score, flags, prediction.channel]
        details += [prediction.clock_source] * bool(clock_columns)
        details += [escape_csv_cell(LABEL_SEPARATOR.join(prediction.labels))] * card.is_multi_label
        yield [escape_csv_cell(prediction.file), *times, *label_cells, *clock_times, *probabilities, *details]


def _iter_dcase_rows(predictions: Iterable[Prediction], classes: Sequence[str], full_precision: bool) -> _Rows:
    yield ["filename", "scene_label", *map(escape_csv_cell, classes)]
    silent_count = 0
    for prediction in predictions:
        # The challenge's validator requires one of the classes and a number for each class in every row.
        silent_count += not prediction.probabilities
        probabilities = prediction.probabilities or dict.fromkeys(classes, 1 / len(classes))
        numbers = (_format_number(probabilities[name], full_precision) for name in classes)
        yield [escape_csv_cell(prediction.file), escape_csv_cell(max(classes, key=probabilities.__getitem__)), *numbers]
    if silent_count:
        _log.warning(
            "a submission needs a class in every row, so %s without sound got '%s', with equal probabilities",
            format_count(silent_count, "clip"),
            classes[0],
        )


def _iter_raven_rows(results: Iterable[Prediction | AudioError], top_hz: float, is_multi_label: bool) -> _Rows:
    """Yield a selection table. Raven concatenates files, so times are cumulative and the offset is within a file."""
    yield _RAVEN_COLUMNS
    selection_numbers = count(1)
    file_begin = file_end = high_hz = 0.0
    previous_file = None
    for result in results:
        if isinstance(result, AudioError):
            file_end += _measure_duration(result.place)
            continue
        file = result.file or ""
        # The selections of a multi-label model overlap, so several of one file may start at 0.
        if file != previous_file if is_multi_label else result.start == 0:
            previous_file, file_begin, high_hz = file, file_end, min(top_hz, open_file(file).sample_rate / 2)
        file_end = file_begin + result.end
        yield [
            *(next(selection_numbers), "Spectrogram 1", result.channel or 1),
            *(f"{file_begin + result.start:.6f}", f"{file_end:.6f}", "0.0", f"{high_hz:.1f}"),
            *(escape_unprintable(str(Path(file).absolute())), f"{result.start:.6f}"),
            *(escape_csv_cell(result.display_label), _format_number(result.confidence)),
        ]


def _measure_duration(file: str) -> Seconds:
    """Return the time that a rejected file, such as one with NaN samples, takes in a sequence, or 0 if not audio."""
    seconds = 0.0
    with suppress(AudioError):
        recording = open_file(file)
        seconds = recording.stated_seconds
        recordings = chain([recording], recording.continuations)
        seconds = sum(sum(map(len, section.blocks)) / section.sample_rate for section in recordings)
    return seconds
