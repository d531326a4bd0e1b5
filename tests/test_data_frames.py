"""Data frames as manifests and as results. The expected `Dataset` is that of the equivalent CSV file."""

import io
import subprocess
import sys
from copy import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import write_audio

import hearabouts
from hearabouts.data import data_frames
from hearabouts.data.data_frames import DATA_FRAME_SOURCE, build_data_frame
from hearabouts.errors import DataError, HearaboutsError, UsageError

MANIFEST = """file,label,fold,start,end,is_test,site
x/a.wav,1,1,0.1,2.5,False,NA
x/b.wav,,2,,,False,
c.wav,7,,3,4,True,bay
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_csv(content):
    Path("clips.csv").write_text(content)
    return hearabouts.load_dataset("clips.csv")


def assert_equal_datasets(dataset, expected):
    assert replace(dataset, source=expected.source, notes=expected.notes) == expected
    assert [dict(clip.metadata) for clip in dataset.clips] == [dict(clip.metadata) for clip in expected.clips]


def read_pandas():
    return pd.read_csv(io.StringIO(MANIFEST), keep_default_na=False, na_values=[""])


def read_polars():
    return pl.read_csv(io.StringIO(MANIFEST))


FRAME_FACTORIES = {
    "integers as floats": read_pandas,
    "nullable": lambda: read_pandas().convert_dtypes(),
    "nullable objects": lambda: read_pandas().convert_dtypes().astype(object),
    "categorical": lambda: read_pandas().astype("category"),
    "float32": lambda: read_pandas().astype({"start": "float32", "label": "float32"}),
    "paths": lambda: read_pandas().assign(file=lambda frame: frame["file"].map(Path)),
    "timedeltas": lambda: read_pandas().assign(start=lambda frame: pd.to_timedelta(frame["start"], "s")),
    "named index": lambda: read_pandas().set_index("file"),
    "unnamed index": lambda: read_pandas().set_index("file").rename_axis(None),
    "index and column": lambda: read_pandas().set_index("file", drop=False),
    "multi-index": lambda: read_pandas().set_index(["file", "start", "end"]),
    "duplicate index": lambda: read_pandas().set_axis([0, 0, 1]),
    "polars": read_polars,
    "polars lazy": lambda: read_polars().lazy(),
    "polars NaN": lambda: read_polars().with_columns(pl.col("start", "label").cast(pl.Float32).fill_null(np.nan)),
    "polars categorical": lambda: read_polars().with_columns(pl.col("site").cast(pl.Categorical)),
    "pyarrow": lambda: pytest.importorskip("pyarrow").table(read_polars().to_dict(as_series=False)),
}


@pytest.mark.parametrize("create_frame", FRAME_FACTORIES.values(), ids=FRAME_FACTORIES)
def test_load_data_frame_equals_csv(create_frame):
    dataset = hearabouts.load_dataset(create_frame())
    assert_equal_datasets(dataset, load_csv(MANIFEST))
    assert (dataset.source, dataset.absolute().format_title(1)) == (DATA_FRAME_SOURCE, "<data frame>, fold 1")


@pytest.mark.parametrize("library", [pd, pl])
def test_load_data_frame_keeps_label_na_and_timedelta_in_any_unit(library):
    frame = library.DataFrame({"file": ["a.wav"], "label": ["NA"], "start_ms": [timedelta(seconds=90.25)]})
    assert_equal_datasets(hearabouts.load_dataset(frame), load_csv("file,label,start\na.wav,NA,90.25\n"))


def test_load_data_frame_with_duplicate_and_numeric_column_names_equals_csv():
    frame = pd.DataFrame([["a.wav", "x", "p", "q", "r"]], columns=["file", "label", "note", "note", 7])
    assert_equal_datasets(hearabouts.load_dataset(frame), load_csv("file,label,note,note,7\na.wav,x,p,q,r\n"))
    assert list(frame.columns) == ["file", "label", "note", "note", 7]


def test_load_data_frame_problem_names_displayed_row():
    columns = {"file": ["a.wav", "b.wav", "c.wav"], "label": ["x"] * 3, "start": [0, 1, -1]}
    for frame, expected_row in ((pd.DataFrame(columns)[1:], 2), (pl.DataFrame(columns)[1:], 1)):
        (problem,) = hearabouts.load_dataset(frame).problems
        assert problem.message.startswith(f"<data frame> row {expected_row}: start is '-1'")


@pytest.mark.parametrize(
    ("frame", "expected_cause"),
    [
        (pd.DataFrame(), "has no 'file' column"),
        (pl.DataFrame(), "has no 'file' column"),
        (pd.DataFrame([["a.wav", "x"]]), r"has no 'file' column among \[0, 1\]"),
        (pd.DataFrame(columns=["file", "label"]), "has no rows"),
        (pd.DataFrame([["a.wav", "x", "y"]], columns=["file", "label", "label"]), "has two 'label' columns"),
    ],
)
def test_load_invalid_data_frame_raises(frame, expected_cause):
    with pytest.raises(DataError, match=f"^<data frame>: {expected_cause}"):
        hearabouts.load_dataset(frame)


@pytest.mark.parametrize("backend", ["pandas", "polars"])
@pytest.mark.parametrize(
    "content",
    [
        MANIFEST,
        "file,label,device,group,duration\na.wav,NA,phone,lake,4\nb.wav,007,,,\n",
        "file,label,split\na.wav,x,test\nb.wav,y,\nc.wav,y,val\n",
        "file,label,fold\na.wav,x,1\nb.wav,y,spring\nc.wav,y,\n",
        "file,label,fold,split\na.wav,x,2,train\nb.wav,y,2,test\n",
        "file,label,fold,split\na.wav,x,1,train\nb.wav,y,1,test\na.wav,x,2,test\nb.wav,y,2,train\nc.wav,y,,val\n",
    ],
)
def test_dataset_to_dataframe_round_trips(content, backend):
    expected = load_csv(content)
    frame = expected.to_dataframe(backend)
    assert type(frame).__module__.startswith(backend)
    assert_equal_datasets(hearabouts.load_dataset(frame), expected)


def test_dataset_to_dataframe_keeps_urbansound_times_as_metadata():
    dataset = load_csv("slice_file_name,fsID,start,end,fold,class\na.wav,7,58,62,5,x\n")
    (clip,) = hearabouts.load_dataset(dataset.to_dataframe()).clips
    assert (clip.start, clip.end, clip.metadata["start (metadata)"]) == (0, np.inf, "58")


def test_check_data_frame_gives_problems_and_short_escaped_summaries():
    write_audio(Path("a.wav"))
    frame = pd.DataFrame({"file": ["a.wav", *(f"{index}.wav" for index in range(99))], "label": "<b>"})
    dataset, report = hearabouts.load_dataset(frame), hearabouts.check(frame)
    assert report.to_dataframe().to_dict("records") == report.to_dict()["problems"]
    assert "<data frame> row 1: 0.wav: no such file" in report.problems[0].message
    assert repr(dataset) == "<Dataset <data frame>: 100 clips, 1 class, 1 device, 0 folds, 0 problems>"
    for result in (dataset, report):
        markup = result._repr_html_()
        assert len(repr(result)) < 100
        assert len(markup) < 1500
        assert "&lt;b&gt;" in markup
        assert "<b>" not in markup


def test_build_data_frame_uses_first_installed_backend_or_raises(monkeypatch):
    monkeypatch.setattr(data_frames, "find_spec", lambda name: name == "polars")
    assert build_data_frame({"a": [1, None]}).equals(pl.DataFrame({"a": [1, None]}))
    with pytest.raises(HearaboutsError, match="pip install pandas"):
        build_data_frame({}, "pandas")
    with pytest.raises(UsageError, match="did you mean 'polars'"):
        build_data_frame({}, "polar")


def test_load_csv_imports_no_data_frame_library():
    load_csv(MANIFEST)
    code = "import sys, hearabouts; hearabouts.load_dataset('clips.csv'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"narwhals", "pandas", "polars", "pyarrow"}.isdisjoint(modules)


@pytest.mark.parametrize("library", [pd, pl])
def test_load_data_frame_reads_lists_as_several_labels(library):
    frame = library.DataFrame({"file": ["a.wav", "b.wav", "c.wav"], "label": [["rain", "owl"], ("owl",), []]})
    assert [clip.label for clip in hearabouts.load_dataset(frame).clips] == ["owl;rain", "owl", "(none)"]
