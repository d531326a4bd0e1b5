"""Raven's tables, Audacity's labels, overlapping segments and corrected predictions as data sets."""

import math
import re
import shutil

import numpy as np
import pytest
from helpers import generate_noise, write_audio
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.data.overlaps import divide_recording
from hearabouts.storage.outputs import record_output

RAVEN_HEADER = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"


def load_files(directory, texts, recordings="a.wav", **options):
    for name in recordings.split():
        write_audio(directory / name, generate_noise(30, 1000), 1000)
    for name, text in texts.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return hearabouts.load_dataset(directory, **options)


def format_clips(dataset):
    return " ".join(f"{clip.file.stem}:{clip.start:g}-{clip.end:g}={clip.label}" for clip in dataset.clips)


def format_problems(dataset):
    return " ".join(f"{problem.severity}: {problem}" for problem in dataset.problems)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "1.000000\t4.500000\towl\n\\\t300.0\t2000.0\n10.0\t12.0\train\n20\t22\t(unsure)\n24\t26\t\n"),
        ("a.wav.txt", "1,0\t4,5\towl\r\n10,0\t12,0\train\r\n\r\n".encode("utf-16")),
        ("a_labels.txt", "My labels\n1 4.5 owl\n10 12 rain\n"),
        ("A.txt", '1;4,5;"owl"\n;;\n10;12;rain\n'),
        ("a.csv", "1,4.5,owl\n10,12,rain\n"),
        ("labels/a.txt", "1\t4.5\towl\n10\t12\train\n"),
        (
            "a.Table.1.selections.txt",
            f"{RAVEN_HEADER}\tSpecies\tdistance\n1\tWaveform 1\t1\t1\t4.5\t0\t9\n"
            "1\tSpectrogram 1\t1\t1\t4.5\t0\t9\towl\t20\n"
            "2\tWaveform 1\t1\t10\t12\t0\t9\train\n2\tSpectrogram 1\t1\t10\t12\t0\t9\train\n",
        ),
        ("a.selections.csv", "Selection;Begin Time (s);End Time (s);Art\n1;1;4,5;owl\n2;10;12;rain\n"),
    ],
)
def test_load_annotations_gives_only_the_labeled_segments(tmp_path, name, text):
    dataset = load_files(
        tmp_path, {name: text, "notes.txt": "Set up at 5.30\n2 batteries\n", "a.f0.csv": "9,2.5,0.9\n"}
    )
    assert (format_clips(dataset), dataset.problems) == ("a:1-4.5=owl a:10-12=rain", ())


def test_load_real_raven_table_merges_simultaneous_species(tmp_path, reference_directory):
    shutil.copy(reference_directory / "recorders/raven.Table.1.selections.txt", tmp_path)
    clips = load_files(tmp_path, {}, "raven.wav").clips
    assert [(round(clip.start, 2), round(clip.end, 2), clip.label) for clip in clips[:3]] == [
        (1.9, 3.18, "WOTH"),
        (3.18, 4.11, "EATO;WOTH"),
        (4.11, 4.54, "EATO"),
    ]


def test_load_raven_table_over_several_files_uses_file_offsets(tmp_path):
    rows = "1\tS\t1\t2\t5\t0\t9\tD:\\card\\x\\a.wav\t2\towl\n2\tS\t1\t58\t62\t0\t9\tD:\\card\\y\\a.wav\t28\train\n"
    texts = {"all.txt": f"{RAVEN_HEADER}\tBegin Path\tFile Offset (s)\tAnnotation\n{rows}"}
    dataset = load_files(tmp_path, texts, "x/a.wav y/a.wav y/b.wav")
    assert format_clips(dataset) == "a:2-5=owl a:28-30=rain b:0-inf=None"
    assert [clip.file.parent.name for clip in dataset.clips] == ["x", "y", "y"]
    assert format_clips(hearabouts.load_dataset(tmp_path / "all.txt")) == "a:2-5=owl a:28-30=rain"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"a.txt": "1\t4\towl\n5\t6\train\n7:10\t8\train\n"}, "error: .*a.txt row 3: is not an Audacity label"),
        ({"a.txt": "-1\t4\towl\n5\t6\train\n"}, "error: .*a.txt row 1: is not an Audacity label"),
        ({"a.txt": "4\t1\towl\n"}, "error: .*row 1: ends before it starts"),
        ({"c.txt": "1\t4\towl\n"}, "warning: .*c.txt: has annotations of a recording that was not found"),
        ({"a.txt": "Begin Time (s)\tEnd Time (s)\tWho\tWhat\n1\t2\tme\towl\n"}, "error: .*whether 'Who' or 'What'"),
        (
            {"t.txt": "Begin Time (s)\tEnd Time (s)\tBegin File\tLabel\n1\t2\ta.wav\tx\n31\t32\tb.wav\ty\n"},
            "error: .*add the measurement File Offset",
        ),
    ],
)
def test_load_unclear_annotations_names_the_cause(tmp_path, texts, expected):
    assert re.search(expected, format_problems(load_files(tmp_path, texts, "a.wav b.wav")))


def test_load_annotations_follows_links_to_directories(tmp_path):
    load_files(tmp_path / "disk", {"x/a.txt": "1\t4\towl\n", "y/b.txt": "2\t5\train\n"}, "x/a.wav y/b.wav")
    (root := tmp_path / "project").mkdir()
    for link, target in {"project/x": "disk/x", "project/y": "disk/y", "disk/x/cycle": "project"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert format_clips(hearabouts.load_dataset(root)) == "a:1-4=owl b:2-5=rain"


@pytest.mark.parametrize("prefix", ["", "labels/"])
def test_load_annotations_of_missing_recording_skips_namesake_in_other_directory(tmp_path, prefix):
    (tmp_path / prefix).mkdir(exist_ok=True)
    texts = {f"{prefix}x/a.txt": "1\t4\towl\n", f"{prefix}y/a.txt": "6\t9\train\n", f"{prefix}y/b.txt": "2\t5\train\n"}
    dataset = load_files(tmp_path, texts, "x/a.wav y/b.wav")
    assert format_clips(dataset) == "a:1-4=owl b:2-5=rain"
    assert "y/a.txt: has annotations of a recording that was not found" in format_problems(dataset)


def test_load_empty_annotation_file_keeps_directory_label(tmp_path):
    dataset = load_files(tmp_path, {"park/a.txt": "", "tram/b.txt": "1\t4\ttram\n"}, "park/a.wav tram/b.wav")
    assert format_clips(dataset) == "a:0-inf=park b:1-4=tram"


def test_load_complete_annotations_adds_negatives_only_in_annotated_recordings(tmp_path):
    texts = {"a.txt": "2\t5\towl\n10\t12\t(unsure)\n", "b.txt": ""}
    dataset = load_files(tmp_path, texts, "a.wav b.wav c.wav", complete_annotations=True)
    assert format_clips(dataset) == "a:0-2=(none) a:2-5=owl a:5-10=(none) a:12-inf=(none) b:0-inf=(none) c:0-inf=None"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a.wav,owl,0,5,1,train\na.wav,owl,0,5,2,test\n", "a:0-5=owl a:5-inf=(none)"),
        ("a.wav,owl,0,5,,train\na.wav,owl,20,25,,test\n", "a:0-5=owl a:20-25=owl"),
    ],
)
def test_load_complete_manifest_adds_negatives_unless_splits_divide_the_recording(tmp_path, rows, expected):
    dataset = load_files(tmp_path, {"meta.csv": f"file,label,start,end,fold,split\n{rows}"}, complete_annotations=True)
    assert format_clips(dataset) == expected


def test_load_annotations_with_imprecise_boundary_stays_single_label(tmp_path):
    assert format_clips(load_files(tmp_path, {"a.txt": "0\t16\tpark\n14\t30\ttram\n"})) == "a:0-14=park a:16-30=tram"


def test_load_point_label_is_widened_to_a_usable_clip(tmp_path):
    (clip,) = load_files(tmp_path, {"a.txt": "3\t3\tclick\n"}).clips
    assert (clip.start + clip.end, clip.end - clip.start) == pytest.approx((6, 0.27))


def test_load_label_directories_ignores_stray_and_unedited_annotations(tmp_path):
    texts = {"park/a.txt": "1\t4\train\n", "tram/b.txt": "1\t4\tcafe\n"}
    assert format_clips(load_files(tmp_path, texts, "park/a.wav tram/b.wav")) == "a:1-4=rain b:1-4=cafe"
    record_output(tmp_path / "park/a.txt")
    dataset = hearabouts.load_dataset(tmp_path)
    assert format_clips(dataset) == "a:0-inf=park b:0-inf=tram"
    assert "never edited" in format_problems(dataset) and "covers one recording" in format_problems(dataset)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,label\na.wav,Rain; owl\nb.wav,rain\nc.wav,(None)\n", "owl;rain rain (none)"),
        ("file,labels\na.wav,\"['rain', 'owl']\"\nb.wav,rain|\nc.wav,[]\n", "owl;rain rain (none)"),
        ("file,label\na.wav,\"['rain, heavy', 'owl']\"\nb.wav,['owl']\nc.wav,[]\n", "owl;rain, heavy owl (none)"),
        ('file,label\na.wav,"rain,owl;wind"\nb.wav,rain\nc.wav,owl\n', "owl;rain;wind rain owl"),
        ('file,label\na.wav,"rain, owl"\nb.wav,rain\nc.wav,owl\n', "owl;rain rain owl"),
        ('file,label\na.wav,"rain, heavy"\nb.wav,rain\nc.wav,owl;(unsure)\n', "rain, heavy rain owl"),
        ("file,label,start,end\na.wav,rain,0,20\na.wav,owl,5,8\n", "rain owl;rain rain"),
        ("file,label,start,end\na.wav,rain,0,10\na.wav,owl,5,15\n", "rain owl"),
    ],
)
def test_load_manifest_reads_several_labels(tmp_path, text, expected):
    assert " ".join(clip.label for clip in load_files(tmp_path, {"meta.csv": text}, "").clips) == expected


def test_load_corrected_predictions_takes_whichever_cell_was_edited(tmp_path):
    rows = [
        "rain,0.9,0.6,0.1,classified,rain;owl",
        "rain,0.9,0.6,0.1,classified,owl",
        "wind,0.9,0.6,0.1,classified,rain;owl",
        "(unknown),0.2,0.1,0.1,out_of_distribution,",
        "rain,0.2,0.1,0.1,out_of_distribution,",
        "(unknown),0.2,0.1,0.1,out_of_distribution,wind",
    ]
    lines = [f"a.wav,{index},{index + 1},0.5,{row}\n" for index, row in enumerate(rows)]
    load_files(
        tmp_path,
        {"out/p.csv": "".join(["file,start,end,confidence,label,p_rain,p_owl,p_wind,status,labels\n", *lines])},
    )
    clips = hearabouts.load_dataset(tmp_path / "out/p.csv").clips
    assert [clip.label for clip in clips] == ["owl;rain", "owl", "owl;wind", None, "rain", "wind"]
    assert clips[0].file == tmp_path / "a.wav"


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 10), st.sampled_from("abc")), min_size=1, max_size=8))
def test_divide_recording_matches_labels_of_each_second(tmp_path_factory, segments):
    clips = [
        Clip(tmp_path_factory.getbasetemp(), "", label, start=start, end=start + length)
        for start, length, label in segments
    ]
    pieces = list(divide_recording(clips, False))
    for time in np.arange(31) + 0.5:
        expected = sorted({clip.label for clip in clips if clip.start < time < clip.end})
        assert [label for piece in pieces if piece.start < time < piece.end for label in piece.labels] == expected
    assert all(piece.end < math.inf for piece in pieces)
