import csv
import io
import json
import os
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import generate_noise, write_audio
from sklearn import metrics

import hearabouts
from hearabouts.errors import DataError, HearaboutsError, UsageError
from hearabouts.evaluation.labeled_predictions import is_unseen
from hearabouts.inference.formats import write_predictions

TWO_FILE_TABLE = "file,label\na.wav,rain\nb.wav,park\n"
TWO_SEGMENT_TABLE = "file,label,start,end\nw.wav,rain,0,2\nw.wav,park,2,4\n"
UNUSUAL_NAMES = [
    "plain",
    "=1+1",
    "two\nlines",
    os.fsdecode(b"caf\xe9"),
    "東京, 1",
    'a "b"',
    " space",
    "e\u0301",
    "a\\b",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def starter_model():
    return hearabouts.load("starter")


def score_text(predictions, manifest=TWO_FILE_TABLE, manifest_path="meta.csv"):
    Path(manifest_path).parent.mkdir(parents=True, exist_ok=True)
    Path(manifest_path).write_text(manifest, encoding="utf-8")
    Path("predictions").write_text(predictions, encoding="utf-8")
    return hearabouts.score("predictions", manifest_path)


def assert_same_metrics(scored, evaluated):
    ignored_keys = dict.fromkeys(("log_loss", "notes", "unseen_devices", "open_set", "devices", "classes"))
    assert scored.to_dict() | ignored_keys == evaluated.to_dict() | ignored_keys
    assert scored.log_loss == pytest.approx(evaluated.log_loss, rel=1e-4, abs=1e-5)
    for key in ("devices", "classes"):
        expected = {
            name: pytest.approx(vars(score), rel=1e-4, abs=1e-5) for name, score in getattr(evaluated, key).items()
        }
        assert {name: vars(score) for name, score in getattr(scored, key).items()} == expected


def generate_random_manifest(rng, classes):
    """Write recordings and `data/meta.csv`, and return the fold to test."""
    layout, rows = rng.choice(["none", "split", "fold"]), []
    for index in range(6):
        name = f"{rng.choice(['train', 'test'])}/{index // 2}/{rng.choice(UNUSUAL_NAMES) if index else 'plain'}.wav"
        if os.path.lexists(path := Path("data", name.replace("\\", "/"))):
            continue
        file_type = (
            rng.choice(["sound", "silence", "text", "missing", "short"], p=[0.6, *[0.1] * 4]) if index else "sound"
        )
        seconds = 0.1 if file_type == "short" else rng.uniform(2, 2.5)
        samples = np.convolve(
            generate_noise(seconds, seed=rng.integers(999)), rng.normal(size=rng.integers(1, 40)), "same"
        )
        if file_type != "missing":
            write_audio(Path("data/new.wav"), samples / samples.std() / 10 * (file_type != "silence"))
            path.parent.mkdir(parents=True, exist_ok=True)
            Path("data/new.wav").rename(path)
        if file_type == "text":
            path.write_text("not audio")
        ranges = [("", ""), (0, 0.7005), (0.7005, ""), (1.1, round(max(seconds, 2) + 0.4, 2)), (1, 1.1), (9, 10)]
        label = rng.choice([*classes[:3], "beach"])  # Overlapping segments with different labels would be merged.
        for range_index in sorted({0 if not index else rng.integers(6), *rng.integers(6, size=rng.integers(3))}):
            is_test = not index or rng.random() < 0.7
            assignment = {"none": "", "split": "test" if is_test else "train", "fold": 1 if is_test else 2}[layout]
            rows.append([name, label, rng.choice(["a", "b"]), *ranges[range_index], assignment])
    with Path("data/meta.csv").open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([["file", "label", "device", "start", "end", layout], *rows])
    return "1" if layout == "fold" else None


@pytest.mark.parametrize("seed", range(10))
def test_predict_then_score_equals_evaluate(run_cli, starter_model, seed):
    rng = np.random.default_rng(seed)
    fold = generate_random_manifest(rng, starter_model.classes)
    output, options = rng.choice(["out.csv", "out.jsonl"]), ["--fold", fold] if fold else []
    run_cli("predict", "starter", "data/meta.csv", "--out", output, "--min-confidence", rng.choice([0, 1]), *options)
    scored = hearabouts.score(output, "data/meta.csv", fold=fold)
    assert_same_metrics(scored, hearabouts.evaluate(starter_model, "data/meta.csv", fold=fold))


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids these names")
@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.jsonl"])
def test_score_accepts_own_output_from_another_directory(run_cli, starter_model, monkeypatch, output):
    for index, name in enumerate(UNUSUAL_NAMES):
        has_sound = index > 0 or output == "out.tsv"  # A submission has a class in every row.
        write_audio(Path("data/rain/new.wav"), generate_noise(0.5, seed=index) * has_sound).rename(
            f"data/rain/{name}.wav"
        )
    Path("data/rain/broken.wav").write_text("not audio")
    monkeypatch.chdir("data/rain")
    run_cli("predict", "starter", ".", "--min-confidence", 1, "--out", f"../../{output}")
    monkeypatch.chdir("../..")
    scored = hearabouts.score(output, "data")
    assert_same_metrics(scored, hearabouts.evaluate(starter_model, "data"))
    assert output == "out.tsv" or f"{len(UNUSUAL_NAMES) - 1} (unsure) or (unknown) rows" in scored.notes[0]
    assert run_cli("score", output, "data").status == 1


@pytest.mark.parametrize("output_format", ["csv", "dcase", "jsonl"])
@pytest.mark.parametrize("data_class_count", [2, 12])
def test_score_accepts_classes_named_as_columns(starter_model, output_format, data_class_count):
    column_names = ("group", "start", "end", "label", "file", "filename", "duration", "predicted", "confidence")
    classes = (*column_names, "=1", "x", "p_x")
    rng = np.random.default_rng(0)
    probabilities, true_indices = rng.dirichlet(np.ones(12), 24), np.arange(24) % data_class_count
    predictions = [
        hearabouts.Prediction(
            f"{index}.wav", 0, 1, classes[row.argmax()], row.max(), dict(zip(classes, row, strict=True))
        )
        for index, row in enumerate(probabilities)
    ]
    write_predictions(
        predictions, msgspec.structs.replace(starter_model.card, classes=classes), output_format, text := io.StringIO()
    )
    lines = (f"{index}.wav,{classes[class_index]}\n" for index, class_index in enumerate(true_indices))
    scored = score_text(text.getvalue(), "file,label\n" + "".join(lines))
    assert scored.outcomes.classes == classes
    assert scored.accuracy == pytest.approx(metrics.accuracy_score(true_indices, probabilities.argmax(axis=1)))
    assert scored.log_loss == pytest.approx(metrics.log_loss(true_indices, probabilities, labels=range(12)), rel=1e-4)


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [
        ("file,start,end,label\nw.wav,2,4,park\nw.wav,0,2,rain\n", 1),
        ("file,onset (ms),duration,label\nw.wav,0,2,park\nw.wav,2000,2,park\nw.wav,1000,2,rain\n", 0.5),
        (TWO_SEGMENT_TABLE, 1),
    ],
)
def test_score_matches_segments_by_time(predictions, expected):
    assert score_text(predictions, TWO_SEGMENT_TABLE).accuracy == expected


@pytest.mark.parametrize("has_audio", [False, True])
@pytest.mark.parametrize(
    ("predictions", "manifest"),
    [
        ("file,start,end,label\nw.wav,0,4,rain\n", TWO_SEGMENT_TABLE),
        ("w.wav\train\n", TWO_SEGMENT_TABLE),
        ("w.wav\train\n", "file,label,start,end\nw.wav,rain,0,2\n"),
        ("file,start,end,label\nw.wav,0,2.5,rain\nw.wav,2.5,4,park\n", TWO_SEGMENT_TABLE),
        (TWO_SEGMENT_TABLE, "file,label\nw.wav,rain\n"),
    ],
)
def test_score_rejects_other_time_ranges(predictions, manifest, has_audio):
    if has_audio:
        write_audio(Path("w.wav"), generate_noise(4))
    with pytest.raises(DataError, match="only for other time ranges"):
        score_text(predictions, manifest)


def test_score_matches_whole_file_to_segment_that_spans_it():
    manifest = "file,label,duration\nw.wav,rain,1.0\n"
    assert score_text("file,start,end,label\nw.wav,0,1.023,rain\n", manifest).accuracy == 1
    write_audio(Path("w.wav"), generate_noise(1.023))
    assert score_text("w.wav\train\n", manifest).accuracy == 1


@pytest.mark.parametrize(
    "name", ["001.wav", "test/001.wav", "data/test/001.wav", "/mnt/x/test/001.wav", r"D:\test\001.wav"]
)
@pytest.mark.parametrize(
    ("manifest_path", "listed_name"), [("data/m.csv", "test/001.wav"), ("data/test/m.csv", "001.wav")]
)
def test_score_matches_path_from_any_root(name, manifest_path, listed_name):
    predictions = f"file,label\ndata/train/001.wav,park\n{name},rain\n"
    assert score_text(predictions, f"file,label\n{listed_name},rain\n", manifest_path).accuracy == 1


@pytest.mark.parametrize(
    ("names", "manifest_path", "listed_names"),
    [
        (["train/1.wav"], "m.csv", ["test/1.wav"]),
        (["/mnt/north/1.wav"], "m.csv", ["south/1.wav"]),
        (["/mnt/north/1.wav"], "m.csv", ["/data/south/1.wav"]),
        (["audio_train/1.wav"], "test/m.csv", ["1.wav"]),
        (["/mnt/train/wav/1.wav"], "testSet/m.csv", ["1.wav"]),
        (["Train2020/1.wav"], "my-eval/m.csv", ["1.wav"]),
        (["fold1/rain/1.wav"], "fold2/m.csv", ["rain/1.wav"]),
        (["/mnt/Day_01/1.wav"], "day10/m.csv", ["1.wav"]),
        (["train/rain/1.wav"], "test/m.csv", ["rain/1.wav"]),
        (["/mnt/north/1.wav", "/mnt/north/2.wav", "/mnt/south/1.wav"], "south/m.csv", ["1.wav", "2.wav"]),
        (["1.wav", "2.wav", "test/1.wav"], "m.csv", ["test/1.wav", "test/2.wav"]),
    ],
)
def test_score_rejects_same_name_in_other_directory(names, manifest_path, listed_names):
    predictions, manifest = (
        "file,label\n" + "".join(f"{name},rain\n" for name in column) for column in (names, listed_names)
    )
    with pytest.raises(DataError, match=r"no prediction for 1 test clip.*is another file"):
        score_text(predictions, manifest, manifest_path)


def test_score_distinguishes_copy_from_other_recording_of_same_name():
    write_audio(Path("south/1.wav"), seed=1)
    write_audio(Path("north/1.wav"), seed=2)
    shutil.copytree("south", "copy")
    assert score_text("copy/1.wav\train\n", "file,label\n1.wav,rain\n", "south/m.csv").accuracy == 1
    with pytest.raises(DataError, match="is another file"):
        score_text("north/1.wav\train\n", "file,label\n1.wav,rain\n", "south/m.csv")


@pytest.mark.parametrize("header", ["filename,scene_label,rain,park,bus,", "File,Label,P Rain,P Park,P Bus,"])
def test_score_reads_probabilities_as_spreadsheets_save_them(header):
    scored = score_text(f"\ufeff{header}\r\na.wav,(unsure),.3,.2,.5,\r\nb.wav,park,.1,60%,.3,\r\n")
    assert (scored.accuracy, scored.log_loss) == pytest.approx((0.5, -np.log([0.3, 0.6]).mean()))


def test_score_logs_recordings_that_manifest_omits(caplog):
    write_audio(Path("unlisted.wav"))
    assert score_text(TWO_FILE_TABLE).accuracy == 1
    assert "unlisted.wav" in caplog.text


def test_score_rejects_omitted_readable_clip():
    write_audio(Path("a.wav"))
    write_audio(Path("b.wav"))
    with pytest.raises(DataError, match=r"no prediction for 1 test clip, such as b\.wav"):
        score_text("a.wav\train\n")


@pytest.mark.parametrize(
    "header",
    ["label,predicted", "label,prediction", "label,pred", "y_true,y_pred", "true_label,label", "class,Predicted Class"],
)
def test_score_reads_prediction_column_not_truth(header):
    rows = [["a.wav", "rain", "park"], ["b.wav", "park", "park"]]
    assert score_text("\n".join([f"file,{header}", *map(",".join, rows)])).accuracy == 0.5
    records = (dict(zip(["file", *header.split(",")], row, strict=True)) for row in rows)
    assert score_text("\n".join(map(json.dumps, records))).accuracy == 0.5


@pytest.mark.parametrize(
    ("predictions", "cause"),
    [
        ("file,label,cnn\na.wav,rain,park\nb.wav,park,park\n", "'label' may hold the true labels, and column 'cnn'"),
        ("file,label,rain,park\na.wav,rain,.2,.8\nb.wav,park,.1,.9\n", "contradicts the probabilities"),
        ("file,label,rain,park\na.wav,,.2,.8\nb.wav,park,.1,.9\n", "row 2: has probabilities but no 'label'"),
        ("file,pred,rain,park\na.wav,rain,5,2\nb.wav,park,2,4\n", "row 2: has the class score 5"),
        ("file,label,predicted\na.wav,rain,\nb.wav,park,\n", "'predicted' is empty"),
        ("file,label,pred_idx\na.wav,park,0\nb.wav,park,1\n", "column 'pred_idx' the predictions"),
        ("file,label\na.wav,\nb.wav,\n", "'label' is empty"),
        ("0.000000\t2.000000\train\n", "neither a header"),
        ("file,pred,y_pred\na.wav,rain,park\nb.wav,park,park\n", "'pred' and 'y_pred'"),
        ("file,true_label\na.wav,rain\nb.wav,park\n", "no 'label' column"),
        ("file,label\na.wav,0\nb.wav,0\n", "holds 0, but the classes are park, rain"),
        ("file,label,predicted\na.wav,rain,1\nb.wav,park,0\n", "'predicted' holds 0, 1"),
        ("file,label\na.wav,LABEL_0\nb.wav,LABEL_1\n", "holds LABEL_0, LABEL_1"),
        ("file,label\na.wav,rain\nb.wav,park.\n", "the class is spelt 'park'"),
        ('{"file": "a.wav", "label": "rain"}\n{"file": "b.w', "row 2: is not a JSON object"),
        ("label  confidence  seconds  file\nrain  99%  1.0  a.wav\n", "--format csv"),
    ],
)
def test_score_rejects_ambiguous_table(predictions, cause):
    with pytest.raises(DataError, match=cause):
        score_text(predictions)


@pytest.mark.parametrize(
    "table",
    ["file,label\na.wav,(unsure)\nb.wav,park\n", "file,label,rain,park\na.wav,(unsure),.2,.1\nb.wav,park,0,1\n"],
)
def test_score_counts_undecidable_unsure_row_as_wrong(table):
    scored = score_text(table)
    assert (scored.accuracy, scored.confused_pairs) == (0.5, [])
    assert "1 (unsure) or (unknown) row" in scored.notes[0]


@pytest.mark.parametrize(
    ("device", "trained_devices", "expected"),
    [
        ("b", ["a", "unknown"], True),
        ("A", ["a", "unknown"], False),
        ("unknown", ["a"], False),
        ("Unknown", ["a"], False),
        ("b", ["unknown"], False),
    ],
)
def test_is_unseen_ignores_unknown_device(device, trained_devices, expected):
    assert is_unseen(device, trained_devices) == expected


def build_table(header, park_cells, bus_cells):
    """Return four rows, whose true labels are park, bus, park and bus."""
    lines = (f"{index}.wav,{cells}\n" for index, cells in enumerate([park_cells, bus_cells] * 2))
    return f"file,{header}\n" + "".join(lines)


FOUR_FILE_TABLE = build_table("label", "park", "bus")


@pytest.mark.parametrize("has_typo", [False, True])
@pytest.mark.parametrize(
    ("header", "park_cells", "bus_cells"),
    [
        ("pred_idx", "0", "1"),
        ("argmax", "0.0", "1.0"),
        ("cnn", "bus", "park"),
        ("model_output", "tram", "tram"),
        ("top_k", "['bus']", "['park']"),
        ("score_park,score_bus", ".1,.9", ".9,.1"),
        ("logit_0,logit_1", "-2.5,3e1", "3.5,-2.5"),
        ("sigmoid", ".1", ".9"),
        ("park,bus", ".1,.9", ".9,.1"),
    ],
)
def test_score_rejects_truth_column_beside_possible_predictions(header, park_cells, bus_cells, has_typo):
    table = build_table(f"label,{header}", f"park,{park_cells}", f"bus,{bus_cells}")
    table = table.replace("3.wav,bus", "3.wav,park") if has_typo else table
    for text in (table, "\n".join(map(json.dumps, csv.DictReader(io.StringIO(table))))):
        with pytest.raises(DataError, match="'label' may hold the true labels"):
            score_text(text, FOUR_FILE_TABLE)


@pytest.mark.parametrize(
    ("header", "park_cells", "bus_cells", "expected"),
    [
        ("label,confidence,latency,device", "park,.9,12.5,a", "bus,.8,13.5,b", 1),
        ("label,model,park,bus", "park,cnn,.9,.1", "bus,cnn,.1,.9", 1),
        ("predicted,model", "park,cnn", "bus,cnn", 1),
        ("label,model", "park,cnn", "park,cnn", 0.5),
        ("label,gt", "bus,park", "park,bus", 0),
    ],
)
def test_score_accepts_unambiguous_extra_columns(header, park_cells, bus_cells, expected):
    assert score_text(build_table(header, park_cells, bus_cells), FOUR_FILE_TABLE).accuracy == expected


def test_score_accepts_manifest_as_its_own_predictions():
    manifest = build_table("label,target,city,subset", "park,0,Lyon,train", "bus,1,Oslo,test")
    assert score_text(manifest, manifest).accuracy == 1
    Path("meta.csv").write_text(build_table("label,is_test", "park,0", "bus,1"))
    assert hearabouts.score("meta.csv", "meta.csv").accuracy == 1


@pytest.mark.parametrize(("scores", "note_count"), [(("75", "25"), 0), ((".9", ".3"), 1)])
def test_score_normalizes_percentages_and_sigmoid_scores(scores, note_count):
    scored = score_text(build_table("pred,park,bus", "park,{0},{1}", "bus,{1},{0}").format(*scores), FOUR_FILE_TABLE)
    assert (scored.log_loss, len(scored.notes)) == (pytest.approx(-np.log(0.75)), note_count)


@pytest.mark.parametrize("output_format", ["csv", "jsonl"])
def test_score_reports_silence_only_for_own_output(starter_model, output_format):
    predictions = [hearabouts.Prediction(name, 0, 1, None, None, None) for name in ("a.wav", "b.wav")]
    write_predictions(predictions, starter_model.card, output_format, text := io.StringIO())
    assert "2 clips of digital silence" in score_text(text.getvalue()).notes[-1]
    assert "1 clip without a predicted label" in score_text("file,pred\na.wav,\nb.wav,park\n").notes[0]


def test_score_verifies_that_only_row_spans_file():
    manifest, table = "file,label\nw.wav,rain\n", "file,start,end,label\nw.wav,0,{},rain\n"
    assert "Assumed to reach the end" in score_text(table.format(1), manifest).notes[0]
    write_audio(Path("w.wav"), generate_noise(2))
    assert [score_text(table.format(end), manifest).notes for end in (1.98, 10)] == [[], []]
    with pytest.raises(DataError, match="only for other time ranges"):
        score_text(table.format(1), manifest)


@pytest.mark.parametrize(("last_row", "note_count"), [("Total,", 0), ("Summe,2", 0), ("c.wav,", 1), ("c,rain", 1)])
def test_score_does_not_count_total_row_as_prediction(last_row, note_count):
    assert len(score_text(f"{TWO_FILE_TABLE}{last_row}\n").notes) == note_count


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
@pytest.mark.parametrize(
    ("predictions", "manifest"),
    [
        (
            "file,start,end,label,confidence,p_park,p_rain\na.wav,0,1.5,(unsure),0.6,0.4,0.6\nb.wav,0,2,,,,\n",
            TWO_FILE_TABLE,
        ),
        ("filename,scene_label,rain,park\na.wav,park,0.2,0.8\nb.wav,park,0.1,0.9\n", TWO_FILE_TABLE),
        ("file,start,end,y_pred\nw.wav,2,4,rain\nw.wav,0,2,rain\n", TWO_SEGMENT_TABLE),
        ("file,pred\na.wav,1\nb.wav,\n", "file,label\na.wav,1\nb.wav,2\n"),
    ],
)
def test_score_of_data_frame_equals_score_of_csv(read_csv, predictions, manifest):
    expected = score_text(predictions, manifest).to_dict()
    assert expected["accuracy"] == 0.5
    assert hearabouts.score(read_csv("predictions"), "meta.csv").to_dict() == expected
    assert hearabouts.score(read_csv("predictions"), read_csv("meta.csv")).to_dict() == expected


def test_score_of_two_data_frames_rejects_truth_column_unless_they_are_one():
    manifest = pd.DataFrame({"file": ["a.wav", "b.wav"], "label": ["rain", "park"]})
    predictions = manifest.assign(is_test=[1, 0])
    assert hearabouts.score(predictions, predictions).accuracy == 1
    with pytest.raises(DataError, match="<predictions>: column 'label' may hold the true labels"):
        hearabouts.score(predictions, manifest)
    with pytest.raises(UsageError, match="a path or a data frame, got dict"):
        hearabouts.score(predictions.to_dict(), manifest)


@pytest.mark.parametrize("backend", ["pandas", "polars"])
def test_evaluation_to_dataframe_has_row_for_each_scored_clip(backend):
    Path("broken.wav").write_text("not audio")
    manifest = "file,label,device,group,start,end\nw.wav,rain,a,g,1,2\nbroken.wav,rain,a,h,,\nb.wav,park,b,i,,\n"
    scored = score_text("file,start,end,pred,park,rain\nb.wav,,,rain,.4,.6\nw.wav,1,2,rain,.1,.9\n", manifest)
    frame = scored.to_dataframe(backend)
    expected = {
        "file": ["w.wav", "b.wav"],
        "start": [1, 0],
        "end": [2, np.nan],
        "device": ["a", "b"],
        "group": ["g", "i"],
        "label": ["rain", "park"],
        "predicted": ["rain", "rain"],
        "is_correct": [True, False],
        "confidence": [0.9, 0.6],
        "p_park": [0.1, 0.4],
        "p_rain": [0.9, 0.6],
    }
    assert (type(frame).__module__.partition(".")[0], list(frame.columns)) == (backend, list(expected))
    np.testing.assert_equal({name: frame[name].to_list() for name in expected}, expected)
    assert len(scored.failures) == 1
    assert hearabouts.score(frame, "meta.csv") == scored
    labels_only = score_text(TWO_FILE_TABLE).to_dataframe(backend)
    assert labels_only.columns[-1] == "confidence"
    assert np.isnan(labels_only["confidence"].to_list()).all()


def test_write_report_never_replaces_input(run_cli):
    Path("data/evaluation_setup").mkdir(parents=True)
    Path("data/evaluation_setup/fold1_evaluate.csv").write_text(TWO_FILE_TABLE)
    Path("notes.html").write_text("notes")
    scored = score_text(TWO_FILE_TABLE, TWO_FILE_TABLE, "data/meta.csv")
    for path in ("predictions", "data/meta.csv", "data/evaluation_setup/fold1_evaluate.csv"):
        for command in (["score", "predictions", "data"], ["evaluate", "predictions", "data/meta.csv"]):
            assert "also an input" in run_cli(*command, "--html", path, "--overwrite").err
        with pytest.raises(HearaboutsError, match="also an input"):
            hearabouts.write_report(scored, path, overwrite=True)
        assert Path(path).read_text() == TWO_FILE_TABLE
    exit_codes = [
        run_cli("score", "predictions", "data", "--html", "notes.html", *options).status
        for options in ([], ["--overwrite"], [])
    ]
    assert exit_codes == [1, 0, 0]
