import math
import os
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import encode_audio, generate_noise, read_manifest_rows, write_audio, write_manifest_rows
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.data.duplicates import find_duplicates
from hearabouts.data.features import load_features
from hearabouts.data.splits import split_by_group
from hearabouts.errors import DataError
from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd

MANIFEST = "file,label,device,start\npark/a.wav,park,x,0.25\npark/b.wav,park,y,0\ncafé/c.wav,café,x,0\n"


@pytest.fixture
def data_directory(tmp_path):
    for seed, name in enumerate(("park/a.wav", "park/b.wav", "café/c.wav")):
        write_audio(tmp_path / name, seed=seed)
    return tmp_path


def load_manifest(data_directory, content):
    (data_directory / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return hearabouts.load_dataset(data_directory / "list.csv")


def list_problem_messages(data, severity):
    return [problem.message for problem in hearabouts.check(data).problems if problem.severity == severity]


def test_load_dataset_gives_equal_clips_for_each_layout(data_directory):
    def list_files_and_labels(dataset):
        return sorted((clip.file, clip.label) for clip in dataset.clips)

    from_directories, from_manifest = hearabouts.load_dataset(data_directory), load_manifest(data_directory, MANIFEST)
    (data_directory / "evaluation_setup").mkdir()
    (data_directory / "meta.csv").write_text(
        "filename\tscene_label\tidentifier\tsource_label\n"
        "park/a.wav\tpark\tp1\ta\npark/b.wav\tpark\tp2\tb\ncafé/c.wav\tcafé\tp3\ta\n",
        encoding="utf-8",
    )
    (data_directory / "evaluation_setup/fold1_train.csv").write_text(
        "park/a.wav\tpark\ncafé/c.wav\tcafé\n", encoding="utf-8"
    )
    (data_directory / "evaluation_setup/fold1_test.csv").write_text("filename\npark/b.wav\n")
    dcase = hearabouts.load_dataset(data_directory)
    assert (
        list_files_and_labels(from_directories) == list_files_and_labels(from_manifest) == list_files_and_labels(dcase)
    )
    assert [(clip.label, clip.device, clip.group) for clip in dcase.split(1).test] == [("park", "b", "p2")]
    assert dcase.split() == dcase.split(1)
    assert hearabouts.load_dataset(data_directory / "evaluation_setup/fold1_test.csv").clips == dcase.split(1).test


def test_load_tau_2020_gives_published_split_sizes(reference_directory):
    dataset = hearabouts.load_dataset(reference_directory / "tau2020")
    split = dataset.split(1)
    assert (len(dataset.clips), len(split.train), len(split.test), dataset.problems) == (23_035, 13_962, 2968, ())


MANIFEST_VARIANTS = {
    "semicolons and decimal commas": MANIFEST.replace(",", ";").replace("0.25", "0,25"),
    "tabs": MANIFEST.replace(",", "\t"),
    "BOM": MANIFEST.encode("utf-8-sig"),
    "UTF-16": MANIFEST.encode("utf-16"),
    "Windows-1252": MANIFEST.encode("cp1252"),
    "CRLF": MANIFEST.replace("\n", "\r\n"),
    "CR": MANIFEST.replace("\n", "\r"),
    "blank rows": "\n" + MANIFEST.replace("\n", "\n,,,\n\n"),
    "title": "Recordings; spring, 2026\n\n" + MANIFEST,
    "sep line": "sep=;\n" + MANIFEST.replace(",", ";"),
    "header case": MANIFEST.replace("file,label,device", "File Name,Label,DEVICE"),
    "spaces": MANIFEST.replace(",", " , "),
    "backslashes": MANIFEST.replace("/", "\\"),
    "decomposed accents": unicodedata.normalize("NFD", MANIFEST),
    "clock times": MANIFEST.replace("0.25", "0:00:00.25"),
    "repeated rows": MANIFEST + MANIFEST,
}


@pytest.mark.parametrize("variant", MANIFEST_VARIANTS)
def test_load_manifest_in_each_dialect_gives_equal_clips(data_directory, variant):
    dataset = load_manifest(data_directory, MANIFEST_VARIANTS[variant])
    assert [(clip.file, clip.label, clip.device, clip.start) for clip in dataset.clips] == [
        (data_directory / "park/a.wav", "park", "x", 0.25),
        (data_directory / "park/b.wav", "park", "y", 0),
        (data_directory / "café/c.wav", "café", "x", 0),
    ]
    assert not dataset.problems


def test_load_manifest_keeps_labels_as_text_in_most_common_spelling(data_directory):
    labels = ["Park", "park ", "Park", "NA", "007", "7", "cafe\u0301", "café", "", "null"]
    assert load_manifest(data_directory, MANIFEST.replace("café", "雇榔皋侈")).clips[2].label == "雇榔皋侈"
    dataset = load_manifest(
        data_directory, "file,label\n" + "".join(f'{index}.wav,"{label}"\n' for index, label in enumerate(labels))
    )
    assert [clip.label for clip in dataset.clips] == [
        "Park",
        "Park",
        "Park",
        "NA",
        "007",
        "7",
        "café",
        "café",
        None,
        "null",
    ]


def test_load_manifest_normalizes_full_width_characters(data_directory):
    label, start = ("".join(chr(ord(letter) + 0xFEE0) for letter in text) for text in ("park", "0.25"))
    clips = load_manifest(data_directory, f"file,label,start\na.wav,park,\nb.wav,park,\nc.wav,{label},{start}\n").clips
    assert (clips[2].label, clips[2].start) == ("park", 0.25)


@pytest.mark.parametrize(
    ("row", "expected_cause"),
    [
        ("park/gone.wav,park,x,0", "no such file"),
        ("park/b.wav,café,x,0", "'park' in .* row 3"),
        ("park/b.wav,park,x,soon", "start is 'soon'"),
        ('park/b.wav,park,x,"1,250"', "ambiguous"),
        (",park,x,0", "names no file"),
    ],
)
def test_train_and_check_with_invalid_row_report_row_number(data_directory, row, expected_cause):
    dataset = load_manifest(data_directory, MANIFEST + "\n" + row + "\n")
    with pytest.raises(DataError, match=f"row 6: .*{expected_cause}"):
        hearabouts.train(dataset)
    assert [message for message in list_problem_messages(dataset, "error") if "row 6" in message]


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        ("a.wav,park\n", "no header"),
        ("file,kind\na.wav,park\n", "no 'label' column"),
        ("file,label\n", "no rows"),
        ("file,label\na.wav,park, quiet\n", "row 2: has more cells"),
        ('file,label\na.wav,"park\nb.wav,tram\n', "row 2 runs on"),
        ('file,label\na.wav,"park\nb.wav,tram\nc.wav,"bus\n', "row 2 runs on"),
        ("file,label,Label\na.wav,park,tram\n", "two 'label' columns"),
        (bytes(range(256)) * 4, "not text"),
    ],
)
def test_load_malformed_manifest_raises_with_cause(data_directory, content, expected_cause):
    with pytest.raises(DataError, match=expected_cause):
        load_manifest(data_directory, content)


def test_load_manifest_with_fold_and_split_columns_builds_splits(data_directory):
    dataset = load_manifest(
        data_directory, "file,label,fold,split\na,x,1,train\nb,x,2.0,Val\nc,y,02,train\nd,y,,test\n"
    )

    def format_names(split):
        return ["".join(clip.name for clip in clips) for clips in (split.train, split.validation, split.test)]

    assert format_names(dataset.split()) == ["ac", "b", "d"]
    assert format_names(dataset.split(2)) == ["a", "", "bc"]
    with pytest.raises(DataError, match="no fold 3; choose from 1, 2"):
        dataset.split(3)
    rotating_folds = load_manifest(
        data_directory, "file,label,fold,split\na,x,1,train\nb,x,1,test\nc,y,2,train\nd,y,2,test\n"
    )
    assert (format_names(rotating_folds.split()), format_names(rotating_folds.split(1))) == (
        ["ac", "", "bd"],
        ["cd", "", "ab"],
    )
    listed_folds = load_manifest(
        data_directory, "file,label,fold,split\na,x,1,train\nb,x,1,test\na,x,2,test\nb,x,2,train\n"
    )
    assert format_names(listed_folds.split(2)) == ["b", "", "a"]


@pytest.mark.parametrize("time_text", ["1,500.5", "1.500,5", "1\xa0500,5", "0:25:00.5"])
def test_load_manifest_parses_thousands_separators_and_clock_times(data_directory, time_text):
    assert load_manifest(data_directory, f"file;label;start\na.wav;park;{time_text}\n").clips[0].start == 1500.5


@pytest.mark.parametrize(
    ("names", "labels", "expected_test_count"),
    [(["train/a/1.wav", "test/a/2.wav"], {"a"}, 1), (["train/1.wav", "tram/x/2.wav"], {"train", "tram"}, 2)],
)
def test_load_directory_named_train_is_split_or_label_by_context(tmp_path, names, labels, expected_test_count):
    for name in names:
        write_audio(tmp_path / name)
    dataset = hearabouts.load_dataset(tmp_path)
    assert ({clip.label for clip in dataset.clips}, len(dataset.split().test)) == (labels, expected_test_count)


def test_check_with_metadata_lacking_file_column_uses_directories(data_directory):
    (data_directory / "metadata.csv").write_text("day,weather\nMonday,rain\n")
    assert hearabouts.check(data_directory).classes == {"café": 1, "park": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_check_escapes_undecodable_directory_name_in_label(data_directory):
    (data_directory / "café").rename(data_directory / os.fsdecode(b"caf\xe9"))
    report = hearabouts.check(data_directory)
    assert (report.usable, report.classes) == (True, {"caf\\udce9": 1, "park": 2})


def test_check_counts_clips_and_hours(scenes_manifest):
    report = hearabouts.check(scenes_manifest)
    assert (report.clips, report.problems) == (120, [])
    assert report.devices == {"camera": 15, "phone": 30, "studio": 60, "watch": 15}
    assert report.class_hours["park"] == pytest.approx(24 * 1.5 / 3600)


def test_load_features_slices_segments_and_reports_one_beyond_the_end(data_directory):
    write_audio(data_directory / "long.wav", generate_noise(10))
    dataset = load_manifest(
        data_directory, "file,label,start,end\nlong.wav,a,1,3\nlong.wav,b,8,\nlong.wav,b,9000,9500\n"
    )
    features, problems = load_features(dataset.clips, FrontEnd(), Job())
    assert [(clip_features.start_frame, clip_features.frame_count) for clip_features in features.values()] == [
        (50, 100),
        (400, 100),
    ]
    assert "row 4: long.wav: the file ends at 10.00 s" in problems[0].message


def test_find_duplicates_matches_across_formats_and_levels(tmp_path, scenes_manifest):
    original_paths = sorted(scenes_manifest.parent.glob("audio/*-studio.wav"))
    samples, sample_rate = soundfile.read(original_paths[0])
    duplicate_paths = [
        shutil.copy(original_paths[0], tmp_path / "same.wav"),
        write_audio(tmp_path / "quiet.flac", samples / 4, sample_rate),
        encode_audio(tmp_path / "lossy.mp3", samples, sample_rate, "mp3", "libmp3lame"),
    ]
    features, _ = load_features(
        [Clip(path, path.name) for path in (*original_paths, *duplicate_paths)], FrontEnd(), Job()
    )
    assert {clip.file for pair in find_duplicates(features, Job()) for clip in pair} == {
        original_paths[0],
        *duplicate_paths,
    }


def test_check_reports_leakage_between_splits(data_directory):
    shutil.copy(data_directory / "park/a.wav", data_directory / "copy.wav")
    rows = "park/a.wav,park,,train\ncopy.wav,park,,test\npark/b.wav,park,lake,train\ncafé/c.wav,café,Lake,test\n"
    warnings = "\n".join(
        list_problem_messages(load_manifest(data_directory, "file,label,group,split\n" + rows), "warning")
    )
    assert "row 3: copy.wav: in the test split of fold 1, it is from the same recording as" in warnings
    assert "shares the group 'lake'" in warnings


def test_check_duplicate_with_another_label_is_an_error(data_directory):
    shutil.copy(data_directory / "park/a.wav", data_directory / "café/copy.wav")
    assert "is a copy of" in list_problem_messages(data_directory, "error")[0]


def test_check_reports_classes_confounded_with_devices(scenes_manifest, tmp_path):
    manifest = write_manifest_rows(
        tmp_path / "tied.csv", [{**row, "device": row["label"] + "-mic"} for row in read_manifest_rows(scenes_manifest)]
    )
    assert "may learn the device" in list_problem_messages(manifest, "warning")[0]


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 12), st.integers(0, 30)), min_size=2, max_size=60),
    st.integers(0, 99),
)
def test_split_by_group_keeps_groups_files_and_links_together(clip_fields, seed):
    clips = [
        Clip(Path(f"{file}.wav"), "", label, group=f"g{group}" if group else "", start=index, end=math.inf)
        for index, (label, group, file) in enumerate(clip_fields)
    ]
    training_clips, held_out_clips = split_by_group(clips, 0.3, seed, [(clips[0], clips[-1])])
    assert sorted(training_clips + held_out_clips, key=lambda clip: clip.start) == clips
    assert not {clip.file for clip in training_clips} & {clip.file for clip in held_out_clips}
    assert not {clip.group for clip in training_clips} & {clip.group for clip in held_out_clips} - {""}
    assert (clips[0] in held_out_clips) == (clips[-1] in held_out_clips)
    assert {clip.label for clip in training_clips} == {clip.label for clip in clips}


def test_split_by_group_holds_out_fraction_of_each_class():
    clips = [Clip(Path(f"{index}.wav"), "", "abc"[index % 3], group=str(index % 60)) for index in range(300)]
    _, held_out_clips = split_by_group(clips, 0.3, 0)
    assert np.unique([clip.label for clip in held_out_clips], return_counts=True)[1].tolist() == [30, 30, 30]
