"""Convert pandas, polars and pyarrow data frames to table rows, and columns to data frames."""

import math
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Protocol, TypeIs

import numpy as np

from hearabouts.data.columns import count_standard_columns, get_seconds_per_unit
from hearabouts.data.tables import Row, build_schema, iter_rows
from hearabouts.errors import DataError, HearaboutsError, UsageError, format_spelling_hint
from hearabouts.text import format_truncated_list, unescape_csv_cell

DATA_FRAME_SOURCE = Path("<data frame>")
"""The `source` of a data set that was loaded from a data frame. Its parent is the working directory."""
_BACKENDS: tuple[Literal["pandas", "polars", "pyarrow"], ...] = ("pandas", "polars", "pyarrow")
_FRAME_CLASSES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("polars", "LazyFrame"), ("pyarrow", "Table"))


class DataFrameLike(Protocol):
    """A pandas `DataFrame`, a polars `DataFrame` or `LazyFrame`, or a pyarrow `Table`."""

    @property
    def columns(self) -> Any: ...


def is_data_frame(value: object) -> TypeIs[DataFrameLike]:
    """Return whether `read_data_frame` accepts `value`, without importing any library."""
    return any(_is_instance(value, module_name, class_name) for module_name, class_name in _FRAME_CLASSES)


def read_data_frame(
    frame: DataFrameLike, name: str | Path, *, standard_columns: Collection[str] | None = None
) -> list[Row]:
    """Return the rows that `read_table` returns for `frame` saved as a CSV file called `name`.

    Row numbers are those that the frame displays: the labels of a unique integer index, and otherwise positions from 0.
    Raise `DataError` if `frame` has no `file` column or no rows.
    """
    import narwhals as nw

    native_frame: Any = frame
    header, row_numbers = None, None
    # narwhals rejects duplicate column names, so the columns are renamed to their positions.
    if _is_instance(frame, "pandas", "DataFrame"):
        if native_frame.index.inferred_type == "integer" and native_frame.index.is_unique:
            row_numbers = native_frame.index.tolist()
        native_frame = _move_index_to_columns(native_frame)
        header = list(native_frame.columns)
        native_frame = native_frame.set_axis(list(map(str, range(len(header)))), axis=1)
    elif _is_instance(frame, "pyarrow", "Table"):
        header = native_frame.column_names
        native_frame = native_frame.rename_columns(list(map(str, range(len(header)))))
    table = nw.from_native(native_frame)
    table = table.collect() if isinstance(table, nw.LazyFrame) else table
    header = list(map(_format_column_name, header or table.columns))
    if not count_standard_columns(header):
        raise DataError(
            f"{name}: has no 'file' column among [{format_truncated_list(header, 10)}]; "
            "add one with the path of each recording"
        )
    columns = []
    for column_name, series in zip(header, table.iter_columns(), strict=True):
        float_type = np.float32 if series.dtype == nw.Float32 else float
        columns.append(
            [
                "" if is_null else _format_cell(value, column_name, float_type)
                for value, is_null in zip(series.to_list(), series.is_null().to_list(), strict=True)
            ]
        )
    records = zip(row_numbers or range(len(table)), map(list, zip(*columns, strict=True)), strict=True)
    return list(iter_rows(build_schema(Path(name), header, standard_columns), records))


def build_data_frame(columns: Mapping[str, Sequence[Any] | np.ndarray], backend: str | None = None) -> Any:
    """Return `columns` as a data frame of `backend`, by default the first of `_BACKENDS` that is installed.

    Raise `UsageError` for an unknown `backend`, and `HearaboutsError` if it is not installed.
    """
    candidates = [name for name in _BACKENDS if backend in (None, name)]
    if not candidates:
        raise UsageError(f"backend '{backend}' is unknown; {format_spelling_hint(str(backend), _BACKENDS)}")
    if not (installed_backend := next((name for name in candidates if find_spec(name)), None)):
        raise HearaboutsError(f"to_dataframe needs {' or '.join(candidates)}; run pip install {candidates[0]}")
    import narwhals as nw

    return nw.from_dict(columns, backend=installed_backend).to_native()


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _move_index_to_columns(frame: Any) -> Any:
    """Return a pandas `frame` with its named index levels as columns. An unnamed index of paths becomes `file`."""
    index, header = frame.index, list(map(_format_column_name, frame.columns))
    if len(index) and index.names == [None] and not count_standard_columns(header):
        frame = frame.rename_axis("file") if all(isinstance(label, str | os.PathLike) for label in index) else frame
    levels = [name for name in frame.index.names if name is not None and _format_column_name(name) not in header]
    return frame.set_axis(header, axis=1).reset_index(levels).reset_index(drop=True)


def _format_column_name(name: object) -> str:
    """Return `name` as text. The levels of a pandas `MultiIndex` are joined with spaces."""
    return unescape_csv_cell(" ".join(map(str, name if isinstance(name, tuple) else [name])).strip())


def _format_cell(value: object, column_name: str, float_type: type[float | np.float32]) -> str:
    """Return `value` as the text of a CSV cell. NaN is an empty cell."""
    if isinstance(value, timedelta):
        value = value.total_seconds() / get_seconds_per_unit(column_name)
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    elif isinstance(value, tuple | set | frozenset):
        value = list(value)
    elif isinstance(value, float):
        value = float_type(value)  # The float32 0.1 would otherwise be written as 0.10000000149.
    if isinstance(value, float | np.floating):
        # pandas stores integers as floats in a column that has a missing value.
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return unescape_csv_cell((os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)).strip())
