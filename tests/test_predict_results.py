"""The results of prediction calls: data frames, notebook display, and the release of resources."""

import io
import subprocess
import sys
import threading
from copy import replace
from datetime import UTC, datetime
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest
from helpers import generate_noise, write_audio, write_manifest_rows

import hearabouts
from hearabouts.errors import UsageError

MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"
CLOCK_COLUMNS = ["clock_start", "clock_end"]


@pytest.fixture(scope="module")
def small_model():
    return hearabouts.load(MODEL_PATH)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(Path("set/20260314_053000.wav"), generate_noise(2))
    Path("set/bad.wav").write_text("not audio")
    write_audio(Path("set/silent.wav"), np.zeros(16_000))


def parse_html(result):
    """Return the tags and the text of the notebook display of `result`."""
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.add(tag), texts.append
    parser.feed(result._repr_html_())
    return tags, "".join(texts)


@pytest.mark.parametrize("detail", [None, "timeline", "windows"])
def test_predict_files_to_dataframe_equals_csv_and_reports_errors(small_model, run_cli, caplog, detail):
    csv_text = run_cli("predict", MODEL_PATH, "set", "--format", "csv", *([f"--{detail}"] if detail else [])).out
    expected = pd.read_csv(io.StringIO(csv_text), parse_dates=CLOCK_COLUMNS if detail else None)
    expected["quality_flags"] = expected["quality_flags"].astype("str").fillna("")
    caplog.clear()
    results = small_model.predict_files("set", **({detail: True} if detail else {}))
    pd.testing.assert_frame_equal(results.to_dataframe(), expected, atol=1e-5)
    assert [error.place for error in results.errors] == [str(Path("set/bad.wav"))]
    assert caplog.messages == list(map(str, results.errors))


def test_to_dataframe_types_do_not_depend_on_values(small_model):
    paths = ["set/20260314_053000.wav", "set/silent.wav", "set/bad.wav"]
    frames = [small_model.predict_files(path, timeline=True).to_dataframe("polars") for path in paths]
    frames.append(small_model.windows(np.zeros(16_000), 16_000).to_dataframe("polars"))
    assert all(frame.schema == frames[0].schema for frame in frames)
    assert (frames[1]["p_park"].to_list(), len(frames[2])) == ([None], 0)
    silent_frame = small_model.timeline("set/silent.wav").to_dataframe("pandas")
    assert [silent_frame[name].dtype.kind for name in ("confidence", "p_park", "clock_end")] == ["f", "f", "M"]


def test_to_dataframe_keeps_time_zones_and_invents_none(small_model):
    frame = small_model.timeline("set/silent.wav", start_time="2026-03-14T07:30+02:00").to_dataframe("polars")
    assert frame["clock_start"].to_list() == [datetime(2026, 3, 14, 5, 30, tzinfo=UTC)]
    write_audio(Path("set/20260315T053000Z.wav"))
    frame = small_model.predict_files("set", timeline=True).to_dataframe("polars")
    assert frame["clock_start"].to_list() == ["2026-03-14T05:30:00.000", "2026-03-15T05:30:00.000+00:00", None]


def test_prediction_and_batch_to_dataframe_have_unescaped_text(small_model):
    predictions = small_model.predict_batch([write_audio(Path("=1.wav")), "set/silent.wav"])
    first_row, silent_row = predictions.to_dataframe("polars").to_dicts()
    assert predictions[0].to_dataframe("polars").to_dicts() == [first_row]
    assert (first_row["file"], first_row["p_park"]) == ("=1.wav", predictions[0].probabilities["park"])
    assert (silent_row["label"], silent_row["confidence"]) == (None, None)
    assert replace(predictions[0], file="\udcff.wav").to_dataframe("polars")["file"].to_list() == ["\\udcff.wav"]


@pytest.mark.parametrize("method_name", ["to_dataframe", "__next__", "close"])
def test_to_dataframe_after_reading_raises_usage_error(small_model, method_name):
    results = small_model.predict_files("set")
    with pytest.raises(UsageError, match="did you mean 'pandas'"):
        results.to_dataframe("panda")
    getattr(results, method_name)()
    with pytest.raises(UsageError, match="already read or closed"):
        results.to_dataframe()


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
@pytest.mark.parametrize("columns", [{"site": "north"}, {"start": 0.25, "end": 0.75}])
def test_predict_files_unlabeled_data_frame_equals_manifest(small_model, frame_class, columns):
    rows = [{"file": file, **columns} for file in ("set/silent.wav", "set/20260314_053000.wav")]
    expected = list(small_model.predict_files(write_manifest_rows(Path("clips.csv"), rows)))
    assert list(small_model.predict_files(frame_class(rows))) == expected
    assert [prediction.start for prediction in expected] == [columns.get("start", 0)] * 2


def test_repr_html_escapes_text_and_is_bounded(small_model):
    markup = "<script>&amp;$x$"
    card = replace(small_model.card, classes=tuple(f"{markup}{name}" for name in small_model.classes))
    model = hearabouts.Model(replace(small_model.artifacts, card=card))
    predictions, results = model.predict_batch([generate_noise()], 16_000), model.predict_files([markup] * 100)
    predictions *= 1000
    assert "not yet computed" in parse_html(results)[1]
    assert len(list(results)) == 100
    for result in (model, predictions, results, replace(predictions[0], file="x" * 100_000)):
        tags, text = parse_html(result)
        assert tags <= {"p", "table", "tr", "th", "td", "div", "thead", "tbody"}
        assert markup in text
        assert len(text) < 2000
    assert "988 more" in parse_html(predictions)[1]


@pytest.mark.parametrize("method_name", ["windows", "predict_files"])
@pytest.mark.parametrize("ending", ["exhaustion", "with", "with_unread", "deletion"])
def test_prediction_iterator_releases_threads_and_files(small_model, method_name, ending):
    def get_resources():
        return set(threading.enumerate()), {file.path for file in psutil.Process().open_files()}

    expected_threads, expected_files = get_resources()
    results = getattr(small_model, method_name)(write_audio(Path("long.wav"), generate_noise(61, 8000), 8000))
    if ending != "with_unread":
        next(results)
        assert get_resources()[0] > expected_threads or get_resources()[1] > expected_files
    if ending == "exhaustion":
        list(results)
    elif ending == "deletion":
        del results
    else:
        with results:
            pass
        assert list(results) == []
    threads, files = get_resources()
    assert (threads - expected_threads, files - expected_files) == (set(), set())


def test_predict_command_imports_no_table_reader():
    script = f"""
import sys
from hearabouts.cli import main
main(["predict", {str(MODEL_PATH)!r}, "set", "--out", "predictions.csv"])
print([name for name in ("narwhals", "pandas", "hearabouts.data.tables") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
