"""`LabelingSession`, its labels file, and `train_head`."""

import numpy as np
import pytest
from helpers import write_audio

import hearabouts
from hearabouts.data.synthetic import generate_ambience
from hearabouts.labeling.label_file import LabelConflictError, LabelFile, make_segment_key


@pytest.mark.parametrize(
    ("text", "encoding", "added_row"),
    [
        (
            'My labels\r\nLabel;File;Start;End;Notes\r\nforêt;a.wav;0;1,5;"two\r\nlines"\r\n;;;;',
            "utf-16",
            "\r\n'=東京;b.wav;2,5;12;\r\n",
        ),
        ("file,start (ms),end (ms),label\na.wav,0,1500,forêt\n", "utf-8", "b.wav,2500,12000,'=東京\n"),
    ],
)
def test_write_label_keeps_the_dialect_and_all_other_text(tmp_path, text, encoding, added_row):
    (path := tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    LabelFile(path).write_label(make_segment_key(tmp_path / "b.wav", 2.5, 12), "=東京", "")
    assert path.read_bytes().decode(encoding).removeprefix("\ufeff") == text + added_row
    clips = hearabouts.load_dataset(path).clips
    assert [(clip.label, clip.start, clip.end) for clip in clips] == [("forêt", 0, 1.5), ("=東京", 2.5, 12)]


def test_write_label_fills_a_suggested_row_and_detects_conflicts(tmp_path):
    (path := tmp_path / "labels.csv").write_text("file,start,end,label,notes\na.wav,0,10.0,,loud\n")
    first, second, key = LabelFile(path), LabelFile(path), make_segment_key(tmp_path / "a.wav", 0, 10)
    first.write_label(key, "owl", "")
    with pytest.raises(LabelConflictError, match="now labelled 'owl'"):
        second.write_label(key, "rain", "")
    assert path.read_text("utf-8-sig").splitlines()[1:] == ["a.wav,0,10.0,owl,loud"]
    second.write_label(key, "", "owl")
    assert path.read_text("utf-8-sig").splitlines()[1:] == ["a.wav,0,10.0,,loud"]


def test_write_label_keeps_the_other_cells_of_its_row(tmp_path):
    text = "file,start,end,label,latitude,notes\n'=a.wav,0,10,{},-33.9,'=loud\n"
    (path := tmp_path / "labels.csv").write_text(text.format(""))
    LabelFile(path).write_label(make_segment_key(tmp_path / "=a.wav", 0, 10), "owl", "")
    assert path.read_text("utf-8-sig") == text.format("owl")


@pytest.mark.parametrize("name", [" a.wav", "'=a.wav", "a\\b.wav", "a\nb.wav", "caf\udce9.wav"])
def test_write_label_for_an_odd_name_is_read_back_or_refused(tmp_path, name):
    label_file, key = LabelFile(tmp_path / "labels.csv"), make_segment_key(tmp_path / name, 0, 10)
    (tmp_path / name).touch()
    try:
        label_file.write_label(key, "owl", "")
    except hearabouts.HearaboutsError as error:
        assert name[0] not in " '" and "rename it" in str(error) and not label_file.path.exists()
    else:
        assert list(label_file.read_clips()) == [key]


@pytest.mark.parametrize("text", ["my notes\n", "file,label\na.wav,x\n"])
def test_session_refuses_a_labels_file_of_another_kind(unlabeled_directory, text):
    (unlabeled_directory / "labels.csv").write_text(text)
    with pytest.raises(hearabouts.HearaboutsError, match="has no"):
        hearabouts.LabelingSession("starter", unlabeled_directory)


def test_session_restores_labels_that_an_older_copy_removed(unlabeled_directory):
    session, path = hearabouts.LabelingSession("starter", unlabeled_directory), unlabeled_directory / "labels.csv"
    first, second = session.suggest_segments(2)
    session.set_labels(first.id, ["Owl"])
    older_text = path.read_text("utf-8")
    assert session.set_labels(second.id, ["rain", " owl"]) == ["Owl", "rain"]
    path.write_text(older_text.replace("Owl", "crow"), "utf-8")
    assert session.count_lost_labels() == 1
    session.restore_lost_labels()
    assert session.count_labels() == {"crow": 1, "Owl": 1, "rain": 1}
    assert {first.id, second.id}.isdisjoint(segment.id for segment in session.suggest_segments(100))
    with pytest.raises(hearabouts.HearaboutsError, match="cannot be a class"):
        session.set_labels(first.id, ["a;b"])


def test_retrain_head_on_one_long_recording_learns_but_reports_no_accuracy(tmp_path):
    rng, scenes = np.random.default_rng(0), ["park", "tram"] * 7
    write_audio(tmp_path / "long.wav", np.concatenate([generate_ambience(scene, 10, 16_000, rng) for scene in scenes]))
    session = hearabouts.LabelingSession("starter", tmp_path)
    for segment in session.suggest_segments(4):
        session.set_labels(segment.id, [scenes[int(segment.start / 10)]])
    result = session.retrain_head()
    assert result.accuracy is None and "too few labels" in result.summary
    segments = session.suggest_segments(10)
    assert [segment.predicted_labels for segment in segments] == [
        [scenes[int(segment.start / 10)]] for segment in segments
    ]


def test_train_head_reports_no_accuracy_for_labels_of_one_recording_each(tmp_path):
    rng, rows = np.random.default_rng(0), ["file,start,end,label"]
    for scene, label in (("park", "birds;wind"), ("tram", "(none)")):
        write_audio(tmp_path / f"{scene}.wav", generate_ambience(scene, 5, 16_000, rng))
        rows += [f"{scene}.wav,{start},{start + 1},{label}" for start in range(5)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    result = hearabouts.train_head("starter", tmp_path / "labels.csv")
    assert (result.accuracy, result.held_out_count) == (None, 0)
