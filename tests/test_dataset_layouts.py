"""Each row and recording is loaded correctly or reported in a message. Loading reads no audio, so files are empty."""

import csv
import io
import math
import os
import pickle
import random
import re
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from helpers import write_audio

import hearabouts
from hearabouts.audio.file_discovery import find_audio_files
from hearabouts.data import tables
from hearabouts.data.checks import MAX_CLASS_COUNT
from hearabouts.data.dataset import Clip, Dataset
from hearabouts.data.layouts import is_dataset_table, iter_protected_paths
from hearabouts.data.manifest import parse_time_range
from hearabouts.data.tables import read_table
from hearabouts.errors import DataError, UsageError

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and FIFOs")


def create_files(root, paths, tables=()):
    for name, content in (dict.fromkeys(paths.split(), "") | dict(tables)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def load_manifest(directory, content):
    return hearabouts.load_dataset(create_files(directory, "", {"meta.csv": content}))


def format_split(split):
    """Return the files' stems as `train|validation|test`."""
    return "|".join("".join(sorted(clip.file.stem for clip in clips)) for clips in vars(split).values())


def format_folds(dataset):
    return {name: format_split(split) for name, split in dataset.folds.items()}


def format_labels(dataset):
    return " ".join(sorted(f"{clip.file.stem}={clip.label}" for clip in dataset.clips))


def format_problems(dataset):
    return "\n".join(f"{problem.severity}: {problem}" for problem in dataset.problems)


@pytest.mark.parametrize(
    ("paths", "expected_folds", "expected_problem"),
    [
        ("train/x/a.wav test/y/b.wav stray.wav", {"1": "a||b"}, "left out: stray.wav"),
        ("train/x/a.wav test/y/b.wav extra/c.wav", {"1": "a||b"}, "left out: extra/c.wav"),
        ("Training_Set/x/a.wav Val/y/b.wav", {"1": "a|b|"}, ""),
        ("dev/x/a.wav eval/y/b.wav", {"1": "a||b"}, ""),
        ("audio/train/x/a.wav audio/test/y/b.wav", {"1": "a||b"}, ""),
        ("x/train/a.wav y/test/b.wav", {"1": "a||b"}, ""),
        ("x/a.wav y/b.wav test/x/a.wav", {"1": "ab||a"}, ""),
        ("fold1/x/a.wav Fold_10/y/b.wav", {"1": "b||a", "10": "a||b"}, ""),
        ("x/fold1/a.wav y/fold2/b.wav", {"1": "b||a", "2": "a||b"}, ""),
        ("fold1/x/a.wav fold2/x/a.wav test/y/b.wav", {"1": "a||a", "2": "a||a"}, ""),
        ("fold1/train/x/a.wav fold1/test/y/b.wav fold2/train/y/b.wav", {"1": "a||b", "2": "b||"}, ""),
        ("x/a.wav y/test/b.wav", {}, ""),
        ("audio_train/x/a.wav audio_test/y/b.wav", {"1": "a||b"}, ""),
        ("train_dataset/x/a.wav TestWav/y/b.wav", {"1": "a||b"}, ""),
        ("1_train/x/a.wav 2_test/y/b.wav", {"1": "a||b"}, ""),
        ("birds_train/x/a.wav birds_test/y/b.wav", {"1": "a||b"}, ""),
        ("train/x/a.wav test1/y/b.wav", {"1": "a||b"}, ""),
        ("train/x/a.wav test_public/y/b.wav test_noisy/x/a.wav", {"1": "a||ab"}, ""),
        ("train/x/a.wav train/y/b.wav unlabeled/x/c.wav", {"1": "ab||"}, "left out: unlabeled/x/c.wav"),
        ("fold_a/x/a.wav foldB/y/b.wav", {"a": "b||a", "b": "a||b"}, ""),
        ("split1/x/a.wav split2/y/b.wav", {"1": "b||a", "2": "a||b"}, ""),
        ("train/train/x/a.wav train/val/y/b.wav test/test/x/a.wav", {"1": "a|b|a"}, ""),
        ("x/train/a.wav x/test/a.wav y/test/b.wav x/old/c.wav", {"1": "a||ab"}, "left out: x/old/c.wav"),
        ("x/train/monday/a.wav x/test/friday/a.wav y/train/sunday/b.wav", {"1": "ab||a"}, ""),
        (
            "data/train/x/a.wav data/train/y/b.wav data/test/x/a.wav data/test/y/b.wav examples/x/c.wav",
            {"1": "ab||ab"},
            "left out: examples/x/c.wav",
        ),
        ("x/a.wav y/b.wav z/notes.txt", {}, "z: holds no recordings"),
    ],
)
def test_load_directories_with_split_names_separates_splits_from_labels(
    tmp_path, paths, expected_folds, expected_problem
):
    dataset = hearabouts.load_dataset(create_files(tmp_path, paths))
    assert set(format_labels(dataset).split()) == {"a=x", "b=y"}
    assert format_folds(dataset) == expected_folds
    assert expected_problem in format_problems(dataset)
    assert len(dataset.problems) == bool(expected_problem)


@pytest.mark.parametrize(
    ("paths", "expected_cause"),
    [
        ("train/a.wav test/b.wav tram/c.wav", "test, train are splits"),
        ("train_clean/x/a.wav test_noisy/x/b.wav", "test_noisy, train_clean are splits"),
        ("p/train/x/a.wav p/test/y/b.wav z/train/y/c.wav z/test/x/d.wav", "p, z or [xy], [xy] are the labels"),
    ],
)
def test_load_ambiguous_directories_raises(tmp_path, paths, expected_cause):
    with pytest.raises(DataError, match=f"unclear whether {expected_cause}"):
        hearabouts.load_dataset(create_files(tmp_path, paths))


@pytest.mark.parametrize("template", ["{}/a.wav", "{}/phone/a.wav", "train/{0}/a.wav test/{0}/b.wav"])
@pytest.mark.parametrize(
    "labels", ["train train_station train_interior bus_stop test_track", "train_station test_track bus", "train tram"]
)
def test_load_scene_names_with_a_split_word_are_labels(tmp_path, template, labels):
    paths = {path: label for label in labels.split() for path in template.format(label).split()}
    from_directories = hearabouts.load_dataset(create_files(tmp_path, " ".join(paths)))
    from_manifest = load_manifest(tmp_path, "file,label\n" + "".join(f"{path},{paths[path]}\n" for path in paths))
    for dataset in (from_directories, from_manifest):
        assert ({clip.name: clip.label for clip in dataset.clips}, dataset.problems) == (paths, ())
        assert bool(dataset.folds) == template.startswith("train/")


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_load_split_manifests_allows_an_unlabeled_test_split(tmp_path, prefix):
    manifests = {
        f"{prefix}train/metadata.csv": "file_name,label\na.wav,x\n",
        f"{prefix}test/metadata.csv": "file_name,id\nb.wav,7\n",
    }
    dataset = hearabouts.load_dataset(create_files(tmp_path, f"{prefix}train/a.wav {prefix}test/b.wav", manifests))
    assert (format_labels(dataset), format_folds(dataset), dataset.problems) == ("a=x b=None", {"1": "a||b"}, ())


@pytest.mark.parametrize(
    ("table_path", "content", "expects_warning"),
    [
        ("labels.csv", "file,label\na.wav,x\n", True),
        ("train/metadata.jsonl", '{"file_name": "a.wav", "label": "x"}\n', True),
        ("predictions.csv", "file,label,confidence\na.wav,x,0.9\n", False),
        ("notes.txt", "Recorded in May.\n", False),
    ],
)
def test_load_directories_names_an_unused_label_table(tmp_path, table_path, content, expects_warning):
    dataset = hearabouts.load_dataset(create_files(tmp_path, "train/a.wav test/b.wav", {table_path: content}))
    assert (f"{tmp_path / table_path}: is not used" in format_problems(dataset)) == expects_warning


def test_load_directories_reads_the_manifest_of_each_split(tmp_path):
    manifests = {
        "train/metadata.csv": "file_name,label\na.wav,x\nb.wav,y\n",
        "test/metadata.csv": "file_name,label\nc.wav,x\n",
    }
    create_files(tmp_path, "train/a.wav train/b.wav test/c.wav test/d.wav", manifests)
    dataset = hearabouts.load_dataset(tmp_path)
    assert (format_labels(dataset), format_folds(dataset)) == ("a=x b=y c=x", {"1": "ab||c"})
    assert "1 recording, left out: test/d.wav" in format_problems(dataset)


@requires_posix
def test_load_directories_names_dangling_and_duplicate_links(tmp_path):
    root = create_files(tmp_path, "data/birds/a.wav data/rain/b.wav external/c.wav") / "data"
    for link, target in {"birds/more": "../rain", "rain/up": "../..", "sea": "../external", "wind": "gone"}.items():
        (root / link).symlink_to(target)
    dataset = hearabouts.load_dataset(root)
    assert format_labels(dataset) == "a=birds b=rain c=sea"
    for pattern in ("warning: .*more: leads to .*rain", "warning: .*up: leads to", "error: .*wind is a dangling link"):
        assert re.search(pattern, format_problems(dataset))
    with pytest.raises(DataError, match="wind is a dangling link to gone"):
        hearabouts.train(root)


def test_find_audio_files_yields_videos_but_not_typescript(tmp_path):
    create_files(tmp_path, "a.flv b.m2ts c.wmv", {"d.ts": b"\x47\x40\x11\x10" * 47, "e.ts": "export {};"})
    assert [path.stem for path in find_audio_files(tmp_path)] == list("abcd")


@pytest.mark.parametrize("manifest_name", ["metadata.csv", "list.csv"])
def test_load_manifest_names_the_recordings_that_it_omits(tmp_path, manifest_name):
    content = f"file,label\naudio/a.wav,x\n{tmp_path / 'audio/b.wav'},y\n"
    create_files(tmp_path, "audio/a.wav audio/b.wav audio/c.wav audio/._d.wav", {manifest_name: content})
    assert "1 recording, left out: audio/c.wav;" in format_problems(hearabouts.load_dataset(tmp_path / manifest_name))


@pytest.mark.parametrize(
    ("header", "cells", "expected_range"),
    [
        ("onset,offset", "1.5,4", (1.5, 4)),
        ("start,stop", "1.5,4", (1.5, 4)),
        ("From,To", "1.5,4", (1.5, 4)),
        ("start,duration", "1.5,2.5", (1.5, 4)),
        ("offset,duration", "1.5,2.5", (1.5, 4)),
        ("start_s,length_ms", "1.5,2500", (1.5, 4)),
        ("start (ms),end (ms)", "1500,4000", (1.5, 4)),
        ("Begin Time (s),End Time (s)", "1.5,4", (1.5, 4)),
        ("segment_start_min,segment_end_min", "1.5,4", (90, 240)),
        ("start,end,duration", "1.5,4,60", (1.5, 4)),
        ("start,end,duration", "1.5,,2.5", (1.5, 4)),
        ("start,len", "1.5,2.5", (1.5, 4)),
        ("start,duration", "1.5,", (1.5, math.inf)),
    ],
)
def test_load_manifest_reads_time_columns(tmp_path, header, cells, expected_range):
    dataset = load_manifest(tmp_path, f"file,label,{header}\na.wav,x,{cells}\n")
    assert ((dataset.clips[0].start, dataset.clips[0].end), dataset.problems) == (expected_range, ())


@pytest.mark.parametrize(
    ("column", "expected_problem"),
    [
        ("weather", ""),
        ("stop", "warning: .*'stop' is only metadata"),
        ("callStart", "warning: .*'callStart' is only metadata"),
        ("start_sample", "error: .*'start_sample' counts samples"),
        ("endsample", "error: .*'endsample' counts samples"),
        ("set", "warning: .*'set' is only metadata"),
        ("outer fold", "warning: .*'outer fold' is only metadata"),
    ],
)
def test_load_manifest_keeps_other_columns_as_metadata(tmp_path, column, expected_problem):
    dataset = load_manifest(tmp_path, f"file,label,{column}\na.wav,x,7\n")
    assert (dataset.metadata_columns, dataset.clips[0].metadata) == ((column,), {column: "7"})
    assert re.fullmatch(expected_problem and expected_problem + ".*", format_problems(dataset))


@pytest.mark.parametrize(
    ("header", "cells", "expected_folds"),
    [
        ("subset", "train training test", {"1": "ab||c"}),
        ("set", "dev dev eval", {"1": "ab||c"}),
        ("purpose", "train val test", {"1": "a|b|c"}),
        ("fold", "train train test", {"1": "ab||c"}),
        ("is_valid", "False False True", {"1": "ab|c|"}),
        ("is_train", "1 1 0", {"1": "ab||c"}),
        ("use", "NA NA test", {"1": "ab||c"}),
        ("dataset", "train train test_unseen", {"1": "ab||c"}),
        ("istest", "0.0 0.0 1.0", {"1": "ab||c"}),
        ("holdout", "N N Y", {"1": "ab||c"}),
        ("train", "TRUE TRUE FALSE", {"1": "ab||c"}),
        ("is_valid,is_test", ", x, ,x", {"1": "a|b|c"}),
        ("is_train,is_valid,is_test", "1,0,0 0,1,0 0,0,1", {"1": "a|b|c"}),
        ("fold", "1 2 holdout", {"1": "b||a", "2": "a||b"}),
        ("split,fold", "train,1 train,2 test,-1", {"1": "b||a", "2": "a||b"}),
        ("split,fold", "train,1 train,2 test,NA", {"1": "b||a", "2": "a||b"}),
        ("split,fold", "train,1 train,2 test,0", {"0": "ab||c", "1": "b||a", "2": "a||b"}),
        ("split,fold", "train,1 train,2 validation,", {"1": "b|c|a", "2": "a|c|b"}),
        ("split,fold", "train,1 train,2 validation,2", {"1": "b|c|a", "2": "a||bc"}),
        ("split,fold", "train,1 ,1 test,1", {"1": "ab||c"}),
        ("split,fold", "train, train,1 test,1", {"1": "ab||c"}),
        ("fold", "0 1 -1", {"0": "bc||a", "1": "ac||b"}),
    ],
)
def test_load_manifest_combines_split_and_fold(tmp_path, header, cells, expected_folds):
    rows = "".join(f"{stem}.wav,x,{cell}\n" for stem, cell in zip("abc", cells.split(), strict=True))
    dataset = load_manifest(tmp_path, f"file,label,{header}\n{rows}")
    assert (format_folds(dataset), dataset.problems) == (expected_folds, ())
    assert format_folds(pickle.loads(pickle.dumps(dataset.absolute()))) == expected_folds


@pytest.mark.parametrize(
    ("header", "cells", "expected_cause"),
    [
        ("type", "train test unused", "row 4: type is 'unused'"),
        ("is_test", "FALSCH WAHR", "row 2: is_test is 'FALSCH'"),
        ("is_train,is_test", "1,0 0,0", "row 3: none of is_train, is_test"),
        ("t_min,t_max", "1,2", "'t_min' and 't_max' may bound a segment"),
        ("xmin,xmax", "1,2", "'xmin' and 'xmax' may bound a segment"),
        ("in,out", "1,2", "'in' and 'out' may bound a segment"),
        ("start,call_end", "1,2", "'start' and 'call_end' may bound a segment"),
    ],
)
def test_load_manifest_with_an_ambiguous_column_is_an_error(tmp_path, header, cells, expected_cause):
    rows = "".join(f"{index}.wav,x,{cell}\n" for index, cell in enumerate(cells.split()))
    assert re.match(
        f"error: .*{expected_cause}", format_problems(load_manifest(tmp_path, f"file,label,{header}\n{rows}"))
    )


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *(("duration", cell) for cell in ("4", "2000", "0:02", "NA")),
        ("start_time,duration", "2026-03-01 06:00:00,4"),
        ("Start Date,End Date", "2026-03-01,2026-03-02"),
        ("time_of_day,recording_time", "night,10:00"),
        ("bus_stop,train_line,transport", "12,S1,train"),
        ("start_lat,end_lat,freq_min,freq_max", "60.1,60.2,100,900"),
    ],
)
def test_load_manifest_with_plain_metadata_has_no_problem(tmp_path, header, cells):
    dataset = load_manifest(tmp_path, f"file,label,{header}\na.wav,x,{cells}\n")
    (clip,) = dataset.clips
    assert (clip.start, clip.end, dataset.folds, dataset.problems) == (0, math.inf, {}, ())
    assert clip.metadata == dict(zip(header.split(","), cells.split(","), strict=True))


def test_load_manifest_reads_placeholders_as_missing(tmp_path):
    rows = "a,#N/A,NA\nb,(unsure),NA\nc,(Unknown),\nd,(silence),nan\ne,NA,lake\n"
    clips = load_manifest(tmp_path, "file,label,group\n" + rows).clips
    assert [(clip.label, clip.group) for clip in clips] == [(None, "")] * 4 + [("NA", "lake")]


@pytest.mark.parametrize("spelling", ["A", "fold1", "Fold_02", "fold B", "Spring"])
def test_split_accepts_a_fold_as_the_manifest_spells_it(tmp_path, spelling):
    assert format_split(load_manifest(tmp_path, f"file,label,fold\na,x,{spelling}\nb,x,9\n").split(spelling)) == "b||a"


@pytest.mark.parametrize(
    ("rows", "expected_folds"),
    [
        ("audio_train/a,x,\naudio_test/b,x,", {"1": "a||b"}),
        ("train/a,x,1\ntrain/b,x,2\ntest/c,x,", {"1": "b||a", "2": "a||b"}),
        ("fold1/train/a,x,\nfold1/test/b,x,\nfold2/train/c,x,\nfold2/test/d,x,", {"1": "a||b", "2": "c||d"}),
        ("fold1/train/a,rail,\nfold2/tram/b,tram,", {"1": "b||a", "2": "a||b"}),
    ],
)
def test_load_manifest_takes_partitions_from_paths(tmp_path, rows, expected_folds):
    assert format_folds(load_manifest(tmp_path, f"file,label,fold\n{rows}\n")) == expected_folds


@pytest.mark.parametrize(
    ("manifest_name", "train_name", "test_name"),
    [
        ("metadata.csv", "fold1_train.csv", "fold1_evaluate.csv"),
        ("meta.tsv", "train_fold1.tsv", "test_fold1.tsv"),
        ("meta.csv", "train.csv", "test.csv"),
        ("meta.csv", "fold_1_train.csv", "fold_1_evaluate.csv"),
    ],
)
def test_load_dcase_fold_tables_under_other_names_gives_folds(tmp_path, manifest_name, train_name, test_name):
    fold_tables = {f"evaluation_setup/{train_name}": "a.wav\n", f"evaluation_setup/{test_name}": "b.wav\n"}
    create_files(tmp_path, "", fold_tables | {manifest_name: "file,label\na.wav,x\nb.wav,y\n"})
    assert format_folds(hearabouts.load_dataset(tmp_path)) == {"1": "a||b"}


@pytest.mark.parametrize(
    ("table_path", "audio_path"), [("esc50.csv", "audio/audio/a.wav"), ("master/meta/esc50.csv", "master/audio/a.wav")]
)
def test_load_published_table_in_an_enclosing_directory_finds_audio(tmp_path, table_path, audio_path):
    create_files(tmp_path, audio_path, {table_path: "filename,category,src_file\na.wav,x,7\n"})
    (clip,) = hearabouts.load_dataset(tmp_path).clips
    assert (clip.file, clip.label) == (tmp_path / audio_path, "x")


@pytest.mark.parametrize("data", [["meta.csv"], None, 7])
def test_load_dataset_refuses_a_value_that_is_not_a_path(data):
    with pytest.raises(UsageError, match="must be one path"):
        hearabouts.load_dataset(data)


def test_load_manifest_with_a_clip_in_two_folds_keeps_every_test_split(tmp_path):
    rows = "a,x,1,train\nb,x,2,train\nc,x,3,train\na,x,2,train\n"
    dataset = load_manifest(tmp_path, "file,label,fold,split\n" + rows)
    assert format_folds(dataset) == {"1": "bc||a", "2": "c||ab", "3": "ab||c"}
    assert "row 5: a: is in fold 2 here but in fold 1" in format_problems(dataset)


def test_load_manifest_with_a_clip_in_two_splits_only_tests_it(tmp_path):
    dataset = load_manifest(tmp_path, "file,label,split\na,x,test\nb,x,train\na,x,train\n")
    assert format_split(dataset.split()) == "b||a"
    assert "row 4: a: is listed for train, but also for test" in format_problems(dataset)


@pytest.mark.parametrize(
    "content",
    [
        'file,label,notes\na.wav,x,"\nb.wav,x,\nc.wav,y,"\n',
        'file,label,notes\na.wav,x,wind\nb.wav,","\nc.wav,y,"\n',
        'file,label,notes\na.wav,x,wind\nb.wav,"""",""""\nc.wav,y,\n',
        'file,notes,label\na.wav,"wind,\nrain, hail, and sun",x\nb.wav,",",x\nc.wav,5" reel,y\n',
        "```csv\nfile,label\na.wav,x\nb.wav,x\nc.wav,y\nTotal,\n```\n",
        "\ufefffile,label\na.wav,x\nb.wav,x\n\ufefffile,label\nc.wav,y\n",
        "a.wav,x\nb.wav,x\nfile,label\nc.wav,y\n",
    ],
)
def test_load_manifest_loses_no_row(tmp_path, content):
    assert format_labels(load_manifest(tmp_path, content)) == "a=x b=x c=y"


@pytest.mark.parametrize(
    "content",
    [
        'file,label,notes\na.wav,x,"windy\nb.wav,x,\nc.wav,y,reel of 5"\n',
        'notes,label,file\n"windy,x,a.wav\nreel of 5",y,b.wav\n',
        'file,label,notes\r1,x,"windy\r2,x,\r3,y,\r',
    ],
)
def test_load_manifest_with_an_unclosed_quote_names_the_row(tmp_path, content):
    with pytest.raises(DataError, match="row 2 runs on"):
        load_manifest(tmp_path, content)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("utf-8", "café 雨"),
        ("utf-16-le", "café 雨"),
        ("cp1250", "łąka plaża"),
        ("cp1251", "парк дождь"),
        ("cp1252", "café Straße Küche"),
        ("cp1253", "πάρκο βροχή"),
        ("shift_jis", "公園 カフェ 電車"),
        ("gbk", "公园 街道"),
    ],
)
def test_load_manifest_decodes_labels(tmp_path, encoding, labels):
    expected_labels = labels.split() * 3
    rows = "".join(f"{index}.wav,{label}\r\n" for index, label in enumerate(expected_labels))
    dataset = load_manifest(tmp_path, f"file,label\r\n{rows}".encode(encoding))
    assert [clip.label for clip in dataset.clips] == expected_labels


def test_load_manifest_with_ambiguous_code_page_is_correct_or_warns(tmp_path):
    """These bytes are also valid Polish letters in cp1250."""
    dataset = load_manifest(tmp_path, "file,label\na.wav,forêt\nb.wav,rivière\n".encode("cp1252"))
    assert format_labels(dataset) == "a=forêt b=rivière" or "decoded as cp1250" in format_problems(dataset)


def test_load_manifest_decodes_an_accent_after_many_ascii_rows(tmp_path):
    content = "file,label,notes\n" + f"a.wav,x,{'n' * 1000}\n" * 300 + "b.wav,café,\n"
    assert load_manifest(tmp_path, content).clips[-1].label == "café"


@pytest.mark.parametrize(
    ("table_path", "content", "audio_paths", "expected_folds", "expected_groups"),
    [
        (
            "meta/esc50.csv",
            "filename,fold,target,category,esc10,src_file,take\na.wav,1,0,x,True,7,A\nb.wav,2,1,y,False,8,A\n",
            "audio/a.wav audio/b.wav",
            {"1": "b||a", "2": "a||b"},
            ["7", "8"],
        ),
        (
            "metadata/UrbanSound8K.csv",
            "slice_file_name,fsID,start,end,salience,fold,classID,class\na.wav,7,58,62,1,5,3,x\nb.wav,8,0,4,1,10,2,y\n",
            "audio/fold5/a.wav audio/fold10/b.wav",
            {"5": "b||a", "10": "a||b"},
            ["7", "8"],
        ),
        (
            "FSD50K.ground_truth/dev.csv",
            "fname,labels,mids,split\na,x,/m/1,train\nb,y,/m/2,val\n",
            "FSD50K.dev_audio/a.wav FSD50K.dev_audio/b.wav",
            {"1": "a|b|"},
            ["", ""],
        ),
    ],
)
def test_load_published_table_gives_labels_folds_and_groups(
    tmp_path, monkeypatch, table_path, content, audio_paths, expected_folds, expected_groups
):
    create_files(tmp_path, audio_paths, {table_path: content})
    monkeypatch.chdir((tmp_path / table_path).parent)
    for data in (tmp_path, tmp_path / table_path, Path(table_path).name):
        dataset = hearabouts.load_dataset(data)
        assert [clip.file.resolve() for clip in dataset.clips] == [tmp_path / path for path in audio_paths.split()]
        assert [(clip.start, clip.end, clip.group) for clip in dataset.clips] == [
            (0, math.inf, group) for group in expected_groups
        ]
        assert (format_labels(dataset), format_folds(dataset), dataset.problems) == ("a=x b=y", expected_folds, ())


def test_load_fsd50k_keeps_all_labels_and_tests_on_the_evaluation_set(tmp_path):
    ground_truth = {
        "FSD50K.ground_truth/dev.csv": 'fname,labels,mids,split\na,"Rain,Water","/m/1,/m/2",train\n',
        "FSD50K.ground_truth/eval.csv": "fname,labels,mids\nb,Bark,/m/3\n",
    }
    create_files(tmp_path, "FSD50K.dev_audio/a.wav FSD50K.eval_audio/b.wav", ground_truth)
    dataset = hearabouts.load_dataset(tmp_path)
    assert (format_labels(dataset), format_split(dataset.split())) == ("a=Rain;Water b=Bark", "a||b")


def test_load_dcase_fold_table_selects_every_segment_of_a_file(tmp_path):
    fold_tables = {"evaluation_setup/fold1_train.txt": "a.wav\n", "evaluation_setup/fold1_evaluate.txt": "b.wav\tx\n"}
    create_files(tmp_path, "", fold_tables)
    dataset = load_manifest(tmp_path, "file,label,start,end\na.wav,x,0,1\na.wav,y,1,2\nb.wav,x,,\nc.wav,y,,\n")
    assert (format_folds(dataset), dataset.notes) == ({"1": "aa||b"}, ("Clips in no fold: 1, such as c.wav.",))


@pytest.mark.parametrize("content", ["a.wav\tx\n", "x;a.wav\n", 'Fold 1, spring\n\n"a.wav","x"\n', "Files\na.wav\n"])
def test_load_dcase_fold_table_without_a_header_infers_columns(tmp_path, content):
    create_files(tmp_path, "", {"evaluation_setup/fold1_train.csv": content})
    dataset = load_manifest(tmp_path, "file,label\na.wav,x\n")
    assert (format_labels(dataset), format_folds(dataset), dataset.problems) == ("a=x", {"1": "a||"}, ())


def test_load_manifest_refuses_a_thousands_point_among_decimal_commas(tmp_path):
    dataset = load_manifest(tmp_path, "file;label;start\na.wav;x;0,5\nb.wav;x;1.200\n")
    assert re.match(r"error: .*row 3: start '1\.200' is ambiguous", format_problems(dataset))


def test_read_table_restricts_the_standard_columns(tmp_path):
    path = create_files(tmp_path, "", {"out.csv": "file,start,end,label,start,group\na.wav,1,2,start,0.9,0.1\n"})
    (row,) = read_table(path / "out.csv", standard_columns=("file", "label", "start", "end"))
    assert (parse_time_range(row), row["group"]) == ((1, 2), "")


def create_workbook():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("xl/workbook.xml"), "<workbook/>")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer.*git lfs pull"),
        (create_workbook(), "spreadsheet workbook.*save it as CSV"),
        (bytes.fromhex("d0cf11e0a1b11ae1") + bytes(600), "spreadsheet workbook"),
        ("file,label\na.wav,x\n".encode("utf-16")[:-1], "truncated or damaged utf-16"),
    ],
    ids=["lfs", "xlsx", "xls", "utf-16"],
)
def test_load_manifest_that_is_not_a_table_names_the_cause(tmp_path, content, expected_cause):
    with pytest.raises(DataError, match=expected_cause):
        load_manifest(tmp_path, content)


@requires_posix
def test_check_fifo_names_the_cause(tmp_path):
    write_audio(tmp_path / "x/a.wav")
    for name in ("x/b.wav", "x/pipe"):
        os.mkfifo(tmp_path / name)
    assert any("b.wav" in problem.message for problem in hearabouts.check(tmp_path).problems)
    os.mkfifo(tmp_path / "meta.csv")
    for data in (tmp_path, tmp_path / "meta.csv", tmp_path / "x/pipe"):
        with pytest.raises(DataError, match="FIFO"):
            hearabouts.check(data)


def test_check_and_train_refuse_too_many_classes(tmp_path):
    file = write_audio(tmp_path / "a.wav")
    clips = tuple(Clip(file, "a.wav", str(index), start=9 + index) for index in range(MAX_CLASS_COUNT + 1))
    dataset = Dataset(tmp_path, clips)
    with pytest.raises(DataError, match="has 2,001 labels") as exception_info:
        hearabouts.train(dataset)
    assert str(exception_info.value) in map(str, hearabouts.check(dataset).problems)


@pytest.mark.parametrize(("limit", "value"), [("MAX_TABLE_BYTES", 20), ("MAX_ROW_COUNT", 2), ("MAX_CELL_COUNT", 5)])
def test_load_manifest_over_a_limit_raises(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(DataError, match=r"is over|more than 2 rows"):
        load_manifest(tmp_path, "file,label\na,x\nb,x\nc,x\n")


def test_load_manifest_memory_is_linear_with_a_fold_for_each_row(tmp_path):
    row_count = 1000
    load_manifest(tmp_path, "file,label\na.wav,x\n")  # imports
    content = "file,label,fold\n" + "".join(f"{index}.wav,x,{index}\n" for index in range(row_count))
    tracemalloc.start()
    dataset = load_manifest(tmp_path, content)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3000 * row_count  # all folds at once would take 8 * row_count bytes for each row
    assert (len(dataset.split(7).train), dataset.split(7).test[0].name) == (row_count - 1, "7.wav")


def test_check_counts_folds_and_reports_a_group_in_two(tmp_path):
    for seed, stem in enumerate("abc"):
        write_audio(tmp_path / f"{stem}.wav", seed=seed)
    content = "file,label,fold,group,weather\na.wav,x,1,lake,sun\nb.wav,y,2,lake,rain\nc.wav,y,2,road,sun\n"
    report = hearabouts.check(load_manifest(tmp_path, content))
    assert report.folds["2"] == {"train": 1, "validation": 0, "test": 2}
    assert not report.notes
    assert (
        "3 clips without a 'group'"
        in hearabouts.check(load_manifest(tmp_path, content.replace("group", "site"))).notes[0]
    )
    assert report.metadata_columns == ["weather"]
    assert sum("shares the group 'lake'" in problem.message for problem in report.problems) == 1


def generate_manifest(rng):
    """Return the text of a random manifest and its expected rows."""
    choices = {
        "label": ["x", "y", "NA"],
        "split": ["train", "train", "test", "val", "", "maybe"],
        "fold": rng.choice([["1"], ["1", "2", "3"], ["1", "2", "", "-1", "NA"]]),
        "start": ["0", "1.5", "", "soon"],
        "notes": ["", "windy", '"', '"', "a, b", "two\nlines", 'a "quote"'],
    }
    columns = ["file", "label", *(column for column in list(choices)[1:] if rng.random() < 0.6)]
    rng.shuffle(columns)
    stems = [rng.randrange(index + 1) if rng.random() < 0.1 else index for index in range(rng.randint(1, 12))]
    rows = [
        {"file": f"{stem}.wav"} | {name: rng.choice(choices[name]) for name in columns if name != "file"}
        for stem in stems
    ]
    stream = io.StringIO()
    writer = csv.DictWriter(stream, columns, delimiter=rng.choice(",;\t"))
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue().replace('""""', rng.choice(['""""', '"'])), rows


def test_load_random_manifest_uses_or_names_every_row(tmp_path):
    rng = random.Random(0)
    for _ in range(150):
        content, rows = generate_manifest(rng)
        dataset = load_manifest(tmp_path, content)
        named_rows = set(map(int, re.findall(r"row (\d+)", format_problems(dataset))))
        splits = [dataset.split(), *dataset.folds.values()]
        for split in splits[not dataset.own_split :]:
            assert not set(split.train) & {*split.validation, *split.test}, content
        clips = {
            (clip.name, clip.start): clip
            for split in splits
            for split_clips in vars(split).values()
            for clip in split_clips
        }
        for row_number, row in enumerate(rows, 2):
            if row_number not in named_rows:
                start = float(row.get("start") or 0)
                clip = clips[max(key for key in clips if key <= (row["file"], start))]  # Overlapping rows are merged.
                assert clip.name == row["file"] and row["label"] in clip.labels, content
                is_unique = sum(other_row["file"] == row["file"] for other_row in rows) == 1
                if is_unique and row.get("split") == "test" and row.get("fold", "") in ("", "-1", "NA"):
                    assert not any(clip in split.train for split in splits), content


@pytest.mark.parametrize("prefix", ["", "audio/", "/recordings/test/"])
def test_load_manifest_without_split_column_uses_split_directories(tmp_path, prefix):
    rows = "".join(f"{prefix}{name}.wav,park\n" for name in ("train/a", "train/b", "test/c"))
    split = load_manifest(tmp_path, f"file,label\n{rows}").split()
    assert ([clip.file.stem for clip in split.train], [clip.file.stem for clip in split.test]) == (["a", "b"], ["c"])


def test_load_manifest_with_label_directory_named_train_has_no_split(tmp_path):
    assert load_manifest(tmp_path, "file,label\ntrain/a.wav,rail\ntram/b.wav,tram\n").own_split is None


@pytest.mark.parametrize(
    ("data_path", "table_paths"),
    [
        ("", "Manifest.TSV"),
        ("", "labels.txt"),
        ("list.csv", "list.csv"),
        ("", "outer/inner/metadata.csv outer/inner/evaluation_setup/fold1_train.txt"),
        ("metadata.csv", "metadata.csv evaluation_setup/fold1_train.csv"),
        ("evaluation_setup/fold1_train.csv", "Metadata.csv evaluation_setup/fold1_train.csv"),
        ("", "data/train/metadata.csv data/test/metadata.csv"),
        ("", "master/meta/esc50.csv"),
        ("", "unpacked/FSD50K.ground_truth/dev.csv unpacked/FSD50K.ground_truth/eval.csv"),
    ],
)
def test_iter_protected_paths_includes_each_table_that_is_read_once(tmp_path, monkeypatch, data_path, table_paths):
    for table_path in map(Path, table_paths.split()):
        create_files(tmp_path, f"{table_path.with_name('a.wav')}", {table_path: "file,label\na.wav,x\n"})
    read_paths, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_paths.append(path) or read_bytes(path))
    hearabouts.load_dataset(tmp_path / data_path)
    read_count = 1 + (table_paths == "labels.txt")  # It is also tried as an annotation file.
    assert sorted(read_paths) == sorted(tmp_path / path for path in table_paths.split() * read_count)
    assert set(read_paths) <= set(iter_protected_paths([tmp_path / data_path]))
    assert all(is_dataset_table(path) == (path.stem not in ("labels", "list")) for path in read_paths)


def test_load_dataset_with_mostly_test_only_clips_keeps_listed_folds(tmp_path):
    rows = [("a", 1, "train"), ("a", 2, "test"), ("b", 1, "test"), ("b", 2, "train")]
    rows += [(f"{name}{index}", fold, "test") for name, fold in (("a", 2), ("b", 1)) for index in range(3)]
    lines = ["file,label,fold,split", *(f"{name}.wav,{name[0]},{fold},{split}" for name, fold, split in rows)]
    (tmp_path / "clips.csv").write_text("\n".join(lines))
    dataset = hearabouts.load_dataset(tmp_path / "clips.csv")
    assert not dataset.problems
    assert [clip.file.stem for clip in dataset.split(1).train] == ["a"]
    assert [clip.file.stem for clip in dataset.split(1).test] == ["b", "b0", "b1", "b2"]
