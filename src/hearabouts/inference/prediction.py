"""The results of prediction calls, and their conversion to data frames and to HTML for notebooks."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from heapq import nlargest
from operator import itemgetter
from typing import Any, Literal, Self

from hearabouts.audio.clock import ClockSource
from hearabouts.errors import AudioError, UsageError
from hearabouts.text import (
    LABEL_SEPARATOR,
    Table,
    escape_surrogates,
    escape_unprintable,
    format_count,
    format_notebook_html,
)
from hearabouts.types import Seconds

type Status = Literal["classified", "low_confidence", "out_of_distribution", "silence", "no_signal"]

SILENCE, NO_SIGNAL, UNSURE, UNKNOWN = "(silence)", "(no signal)", "(unsure)", "(unknown)"
PREDICTION_COLUMNS = ("file", "start", "end", "label", "confidence")
CLOCK_COLUMNS = ("clock_start", "clock_end")
DETAIL_COLUMNS = ("status", "in_distribution_score", "quality_flags", "channel")
"""They follow the probabilities, so that the earlier columns keep their positions."""
_MAX_HTML_ROW_COUNT = 12
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """A model's result for a recording, or for one segment or window of it.

    Attributes
    ----------
    file
        The path of the recording. None for samples, bytes, file objects and live audio.
    start, end
        The time range, in seconds from the start of the recording.
    label
        The most probable class; `(unknown)` for sound of none of the classes; `(unsure)` if `confidence` is below
        `min_confidence`; or None for digital silence and for a recording without signal.
    confidence
        The probability of the most probable class. None if `label` is.
    probabilities
        The probability of each class, given that the sound is one of them. Those of a multi-label model are
        independent, and a class applies from 0.5. None if `label` is.
    clock_start, clock_end
        `start` and `end` as clock times, for segments and windows of a recording whose start time is known.
    channel
        The channel used for most of the time range, counted from 1.
    status
        `classified`, `low_confidence`, `out_of_distribution`, `silence` or `no_signal`.
    in_distribution_score
        The fraction of the model's own kind of recordings, from new places and devices, that are more unusual than
        this one. Below 0.1 the label is `(unknown)`. None if the model has no detector, or if `label` is None.
    quality_flags
        What is wrong with the recording: `clipped`, and `partly_no_signal` if some of it was skipped.
    clock_source
        Where the clock times come from: `guano`, `bwf`, `audiomoth_comment`, `file_name`, the argument `start_time`, or
        the `system_clock`. None if they are unknown.
    other_labels
        For a multi-label model, the classes that apply besides `label`. `labels` has all of them.
    """

    file: str | None
    start: Seconds
    end: Seconds
    label: str | None
    confidence: float | None
    probabilities: dict[str, float] | None
    clock_start: datetime | None = None
    clock_end: datetime | None = None
    channel: int | None = field(default=None, compare=False, repr=False)
    status: Status = "classified"
    in_distribution_score: float | None = None
    quality_flags: tuple[str, ...] = ()
    clock_source: ClockSource | None = None
    other_labels: tuple[str, ...] = ()

    @property
    def labels(self) -> list[str]:
        """Every class that applies. It is empty unless `status` is `classified`."""
        return [self.label, *self.other_labels] if self.label and self.status == "classified" else []

    @property
    def display_label(self) -> str:
        """`label` and any `other_labels`, with `(silence)` or `(no signal)` in place of None."""
        return "; ".join(self.labels) or self.label or (NO_SIGNAL if self.status == "no_signal" else SILENCE)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `predict --format jsonl` writes.

        Returns
        -------
        dict
            The attributes and `labels`. The clock times are ISO 8601 text, and are omitted if unknown.
        """
        values = {
            name: getattr(self, name) for name in (*PREDICTION_COLUMNS, "probabilities", "labels", *DETAIL_COLUMNS)
        }
        values["quality_flags"] = list(self.quality_flags)
        values |= {"clock_source": self.clock_source} if self.clock_source else {}
        return values | {
            name: time.isoformat(timespec="milliseconds") for name in CLOCK_COLUMNS if (time := getattr(self, name))
        }

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return a data frame with one row.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns `file`, `start`, `end`, `label` and `confidence`; `clock_start` and `clock_end` if they are
            known; `p_CLASS` for each key of `probabilities`; and `status`, `in_distribution_score`, `quality_flags`
            (joined by spaces) and `channel`; and where several apply, `labels` joined by semicolons.

        Raises
        ------
        HearaboutsError
            If `backend` is unknown or not installed.
        """
        return _build_prediction_frame(
            [self], list(self.probabilities or ()), bool(self.clock_start), bool(self.other_labels), backend
        )

    def _repr_html_(self) -> str:
        probabilities = nlargest(_MAX_HTML_ROW_COUNT, (self.probabilities or {}).items(), key=itemgetter(1))
        source = f" in {self.file}" if self.file else ""
        return format_html_table(
            f"{self.display_label}, from {self.start:.1f} to {self.end:.1f} s{source}",
            ("class", "probability"),
            [(name, f"{probability:.1%}") for name, probability in probabilities],
            len(self.probabilities or ()),
        )


class PredictionList(list[Prediction]):
    """The list that `Model.predict_batch` returns, with one prediction for each clip."""

    def __init__(
        self, predictions: Iterable[Prediction] = (), classes: Sequence[str] = (), is_multi_label: bool = False
    ) -> None:
        super().__init__(predictions)
        self._classes, self._is_multi_label = classes, is_multi_label

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return a data frame with one row for each prediction.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns of `Prediction.to_dataframe`, with `p_CLASS` for each class of the model.

        Raises
        ------
        HearaboutsError
            If `backend` is unknown or not installed.
        """
        return _build_prediction_frame(self, self._classes, False, self._is_multi_label, backend)

    def _repr_html_(self) -> str:
        rows = map(_format_prediction_cells, self[:_MAX_HTML_ROW_COUNT])
        return format_html_table(format_count(len(self), "prediction"), PREDICTION_COLUMNS, list(rows), len(self))


class PredictionIterator[Result: Prediction | AudioError](Iterator[Result]):
    """The lazy results of `Model.timeline`, `Model.windows`, `Model.listen` and `Model.predict_files`.

    It can be read once, by iteration or by `to_dataframe`. Its threads and files are released when it is exhausted,
    closed or garbage collected, and at the end of a `with` block.

    Attributes
    ----------
    errors
        The `AudioError` of each unreadable file so far. Only `Model.predict_files` has any; the other calls raise.
    """

    def __init__(
        self, results: Generator[Result], classes: Sequence[str], has_clock_columns: bool, is_multi_label: bool
    ) -> None:
        self._is_multi_label = is_multi_label
        self.errors: list[AudioError] = []
        self._results, self._classes, self._has_clock_columns = results, classes, has_clock_columns
        self._prediction_count, self._is_unread = 0, True

    def __next__(self) -> Result:
        self._is_unread = False
        result = next(self._results)
        if isinstance(result, AudioError):
            self.errors.append(result)
        else:
            self._prediction_count += 1
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop predicting, and release the threads and files. Further iteration yields nothing."""
        self._is_unread = False
        self._results.close()

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Read all results, and return a data frame with one row for each prediction.

        An unreadable file has no row. Its error is added to `errors` and logged as a warning.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns of `Prediction.to_dataframe`, with `p_CLASS` for each class of the model. Segments and windows
            have clock times, which are datetimes, or ISO 8601 text if only some of them have a time zone.

        Raises
        ------
        HearaboutsError
            If reading has already begun, or if `backend` is unknown or not installed.
        """
        if not self._is_unread:
            raise UsageError(
                "to_dataframe needs unread results, but these were already read or closed; "
                "keep the first data frame, or repeat the prediction call"
            )
        _build_prediction_frame([], (), False, False, backend)  # Validate `backend` before any result is consumed.
        with self:
            return _build_prediction_frame(
                self._iter_predictions(), self._classes, self._has_clock_columns, self._is_multi_label, backend
            )

    def _iter_predictions(self) -> Iterator[Prediction]:
        for result in self:
            if isinstance(result, Prediction):
                yield result
            else:
                _log.warning("%s", escape_unprintable(str(result)))

    def __repr__(self) -> str:
        return f"<hearabouts.PredictionIterator: {self._describe_state()}>"

    def _repr_html_(self) -> str:
        rows = [(error.place, error.cause) for error in self.errors[:_MAX_HTML_ROW_COUNT]]
        caption = f"Predictions: {self._describe_state()}"
        return format_html_table(caption, ("unreadable file", "cause"), rows, len(self.errors))

    def _describe_state(self) -> str:
        if self._is_unread:
            return "not yet computed; iterate over them, or call to_dataframe()"
        return f"{self._prediction_count:,} read, {format_count(len(self.errors), 'error')}"


def list_detail_columns(has_clock_columns: bool, is_multi_label: bool) -> tuple[str, ...]:
    return DETAIL_COLUMNS + ("clock_source",) * has_clock_columns + ("labels",) * is_multi_label


def _build_prediction_frame(
    predictions: Iterable[Prediction],
    classes: Sequence[str],
    has_clock_columns: bool,
    is_multi_label: bool,
    backend: str | None,
) -> Any:
    """Return `predictions` with the columns of the CSV format. A column's type does not depend on its values."""
    from hearabouts.data.data_frames import build_data_frame  # It would slow the start-up of prediction.

    clock_columns = CLOCK_COLUMNS if has_clock_columns else ()
    detail_names = list_detail_columns(has_clock_columns, is_multi_label)
    columns: dict[str, list[Any]] = {name: [] for name in (*PREDICTION_COLUMNS, *clock_columns, *detail_names)}
    class_columns: dict[str, list[float | None]] = {name: [] for name in classes}
    for prediction in predictions:
        for name, values in columns.items():
            values.append(getattr(prediction, name))
        for name, values in class_columns.items():
            values.append(prediction.probabilities[name] if prediction.probabilities else None)
    columns["quality_flags"] = list(map(" ".join, columns["quality_flags"]))
    columns |= {"labels": list(map(LABEL_SEPARATOR.join, columns["labels"]))} if is_multi_label else {}
    detail_columns = {name: columns.pop(name) for name in detail_names}
    columns |= {f"p_{name}": values for name, values in class_columns.items()} | detail_columns
    # Arrow strings must be valid Unicode, which a file name need not be.
    names_by_file = {file: file and escape_surrogates(file) for file in set(columns["file"])}
    columns["file"] = [names_by_file[file] for file in columns["file"]]
    for name in clock_columns:
        if len({time.tzinfo is None for time in columns[name] if time}) > 1:  # polars would assume UTC for naive times.
            columns[name] = [time and time.isoformat(timespec="milliseconds") for time in columns[name]]
    native_frame = build_data_frame(columns, backend)

    import narwhals as nw

    frame = nw.from_native(native_frame)
    # pandas before version 3 would cast None to the string "None".
    text_type = nw.Object if frame.implementation.is_pandas() else nw.String
    types: dict[str, Any] = dict.fromkeys(("file", "label", "status", "quality_flags", "clock_source"), text_type) | {
        "channel": nw.Int64
    }
    types |= dict.fromkeys(clock_columns, nw.Datetime)
    null_columns = [name for name, values in columns.items() if values.count(None) == len(values)]
    casts = [nw.col(name).cast(dtype) for name in null_columns if (dtype := types.get(name, nw.Float64)) != nw.Object]
    return frame.with_columns(casts).to_native() if casts else native_frame


def _format_prediction_cells(prediction: Prediction) -> Sequence[str]:
    times = (f"{prediction.start:.1f}", f"{prediction.end:.1f}")
    confidence = "" if prediction.confidence is None else f"{prediction.confidence:.1%}"
    return prediction.file or "", *times, prediction.display_label, confidence


def format_html_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], total_row_count: int) -> str:
    """Return `caption` and a table for a notebook. `rows` are the first of `total_row_count` rows."""
    omitted_rows = [[f"and {total_row_count - len(rows):,} more"]] if total_row_count > len(rows) else []
    return format_notebook_html([caption], [Table("", list(header), [*map(list, rows), *omitted_rows])])
