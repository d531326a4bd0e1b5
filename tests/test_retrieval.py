"""`embed`, `search` and `suggest`."""

import csv
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import write_audio
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.audio.excerpts import EXCERPT_SAMPLE_RATE, read_excerpt
from hearabouts.data.dataset import Clip
from hearabouts.data.synthetic import generate_ambience
from hearabouts.retrieval.selection import Candidates, select_indices

SAMPLE_RATE = 32_000
SCENES = ["rain"] * 5 + ["park", "tram"] + ["rain"] * 4 + ["cafe"]


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """Two recordings of six scenes, each of which lasts 10 s."""
    directory, rng = tmp_path_factory.mktemp("card"), np.random.default_rng(0)
    for name, scenes in (("a.wav", SCENES[:6]), ("=b.flac", SCENES[6:])):
        samples = np.concatenate([generate_ambience(scene, 10, SAMPLE_RATE, rng) for scene in scenes])
        write_audio(directory / name, samples, SAMPLE_RATE)
    return directory


def get_scene(segment):
    return SCENES[6 * segment.file.endswith("flac") + int((segment.start + segment.end) / 20)]


def test_embed_rows_equal_embeddings_of_their_windows(card, run_cli, tmp_path):
    samples = np.concatenate(
        [generate_ambience("park", 12, SAMPLE_RATE, np.random.default_rng(0)), np.zeros(12 * SAMPLE_RATE)]
    )
    path = write_audio(tmp_path / "walk.wav", samples, SAMPLE_RATE, subtype="FLOAT")
    (tmp_path / "bad.wav").write_text("text")
    result = run_cli("embed", "starter", tmp_path, "--out", tmp_path / "e.npz")
    assert result.status == 1 and "bad.wav" in result.err
    arrays = np.load(tmp_path / "e.npz")
    assert (arrays["file"].tolist(), arrays["start"].tolist(), arrays["end"].tolist()) == (
        [str(path)] * 3,
        [0, 5, 10],
        [5, 10, 15],
    )
    expected = hearabouts.load("starter").embed(samples[5 * SAMPLE_RATE : 10 * SAMPLE_RATE], SAMPLE_RATE)
    assert np.linalg.norm(arrays["embedding"][1] - expected) < 0.03 * np.linalg.norm(expected)


def test_index_is_reused_until_file_changes_or_entry_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "cache"))
    path, stages = write_audio(tmp_path / "a.wav"), []

    def count_analyses():
        stages.clear()
        return hearabouts.extract_embeddings("starter", path, progress=stages.append).embedding.sum(), bool(stages)

    total, _ = count_analyses()
    assert count_analyses() == (total, False)
    (entry,) = (tmp_path / "cache/embeddings").iterdir()
    entry.write_bytes(entry.read_bytes()[40:])
    assert count_analyses() == (total, True)
    write_audio(path, seed=1)
    assert count_analyses()[0] != total


def test_search_ranks_by_cosine_and_finds_the_scene(card, run_cli, tmp_path):
    clip = write_audio(
        tmp_path / "clip.wav", generate_ambience("tram", 5, SAMPLE_RATE, np.random.default_rng(1)), SAMPLE_RATE
    )
    segments = hearabouts.find_similar_segments("starter", clip, card, 4)
    embeddings, query = hearabouts.extract_embeddings("starter", card).embedding, hearabouts.load("starter").embed(clip)
    cosines = embeddings @ query / np.linalg.norm(embeddings, axis=1) / np.linalg.norm(query)
    assert [get_scene(segment) == "tram" for segment in segments] == [True, False, False, False]
    assert segments[0].similarity == pytest.approx(cosines.max(), abs=1e-5)
    row = json.loads(run_cli("search", "starter", clip, card, "--top-k", 1, "--format", "jsonl").out)
    assert row == vars(segments[0])


def test_suggest_covers_rare_scenes_then_skips_labels_and_trains(card, run_cli, tmp_path):
    path = card / "first.csv"
    assert run_cli("suggest", "starter", card, "--segment-count", 5, "--out", path).status == 0
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert len(rows) == 5 and not any(row["label"] for row in rows)
    scenes = [get_scene(hearabouts.Segment(row["file"], float(row["start"]), float(row["end"]))) for row in rows]
    assert set(scenes) == set(SCENES)
    lines = path.read_text("utf-8").splitlines()
    path.write_text("\n".join(map("".join, zip(lines, ["", *scenes], strict=True))), "utf-8")
    report = hearabouts.check(path)
    assert report.usable and report.classes == Counter(scenes)
    assert "edited" in run_cli("suggest", "starter", card, "--out", path).err

    (card / "a.txt").write_text("0\t50\train\n")
    segments = hearabouts.select_segments_to_label("starter", card, 100, labels=path)
    assert segments and {(segment.file[-4:], get_scene(segment)) for segment in segments} == {("flac", "rain")}


def test_embed_manifest_omits_windows_that_lie_mostly_outside_its_segments(card, tmp_path):
    rows = "".join(f"{card}/a.wav,{times}\n" for times in ("9.9,20.1", "34,37", "57,"))
    (tmp_path / "m.csv").write_text(f"file,start,end\n{rows}")
    result, whole = (hearabouts.extract_embeddings("starter", path) for path in (tmp_path / "m.csv", card / "a.wav"))
    assert (result.start.tolist(), result.end.tolist()) == ([10, 15, 35, 57], [15, 20, 37, 60])
    np.testing.assert_array_equal(result.embedding, whole.embedding[[2, 3, 7, 11]])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("search starter clip.wav dead", "no recording has sound"),
        ("embed starter dead --out e.npz", "no recording has sound"),
        ("suggest starter dead --out l.csv", "no recording has sound"),
        ("search starter dead clip.wav", "pass one clip"),
        ("embed starter clip.wav --out e.csv", "end the name in .npz"),
        ("suggest starter clip.wav --out l.xlsx", "end the name in .csv"),
    ],
)
def test_command_without_a_result_fails_with_the_cause(run_cli, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "clip.wav")
    write_audio(tmp_path / "dead/a.wav", np.zeros(16_000))
    result = run_cli(*arguments.split())
    assert result.status and cause in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip.wav", "dead"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_suggest_manifest_names_files_that_are_not_utf_8(park_audio_path, tmp_path):
    paths = {Path(shutil.copy(park_audio_path, str(tmp_path / name))) for name in ("p\udce4.wav", "a\nb.wav")}
    for path in paths:
        hearabouts.select_segments_to_label("starter", path, 1, tmp_path / "labels.csv", overwrite=True)
        assert [clip.file for clip in hearabouts.load_dataset(tmp_path / "labels.csv").clips] == [path]


def test_suggest_warns_of_labels_for_missing_files(card, run_cli, tmp_path):
    (tmp_path / "old.csv").write_text("file,label\nmoved/a.wav,rain\n")
    options = "--segment-count", 1, "--labels", tmp_path / "old.csv", "--out", tmp_path / "new.csv"
    assert "the labels of 1 file are ignored" in run_cli("suggest", "starter", card, *options).err


def test_suggest_samples_by_the_count_of_segments_and_not_by_duration(tmp_path, monkeypatch):
    sound = generate_ambience("rain", 5, 8000, np.random.default_rng(0))
    path = write_audio(tmp_path / "a.wav", np.tile(np.append(sound, np.zeros(15 * 8000)), 3), 8000)
    for max_count, expected_starts in ((3, [0, 20, 40]), (2, [0, 40])):
        monkeypatch.setattr("hearabouts.retrieval.selection._MAX_CANDIDATE_COUNT", max_count)
        segments = hearabouts.select_segments_to_label("starter", path, 3)
        assert sorted(segment.start for segment in segments) == expected_starts


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 25))))
def test_mark_overlapping_equals_pairwise_comparison(ranges):
    segments = [hearabouts.Segment("a.wav", start, start + 10) for start in range(0, 60, 10)]
    clips = [Clip(Path("a.wav"), "", start=start, end=start + seconds) for start, seconds in ranges]
    expected = [any(clip.start < segment.end and clip.end > segment.start for clip in clips) for segment in segments]
    assert Candidates(segments, None, None, None).mark_overlapping(clips).tolist() == expected


def test_select_indices_prefers_doubtful_and_unlabeled_clusters():
    points = np.repeat(np.eye(3) * 10, 20, axis=0) + np.random.default_rng(0).normal(0, 0.1, (60, 3))
    is_labeled, doubts = np.arange(60) == 0, (np.arange(60) >= 40).astype(float)
    assert [index // 20 for index in select_indices(points, doubts, is_labeled, 2, 0)] == [2, 1]


@pytest.mark.parametrize("total_seconds", [0, 60, 70])
def test_read_excerpt_gives_the_same_samples_with_and_without_seeking(card, total_seconds):
    expected = soundfile.read(card / "=b.flac")[0][41 * SAMPLE_RATE : 44 * SAMPLE_RATE]
    assert EXCERPT_SAMPLE_RATE == SAMPLE_RATE
    np.testing.assert_allclose(read_excerpt(card / "=b.flac", 41, 44, total_seconds), expected, atol=5e-3)
