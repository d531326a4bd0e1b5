import csv
import io
import itertools
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import soundfile
from helpers import write_audio
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.audio.clock import parse_start_time_from_name
from hearabouts.data.synthetic import generate_ambience
from hearabouts.frontend.settings import FrontEnd
from hearabouts.inference.change_points import iter_sections
from hearabouts.inference.smoothing import Cell, smooth_cells

SMALL_MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"
SAMPLE_RATE = 44_100
SCENE_DURATIONS = [("park", 21.3), ("street", 30), (None, 7.5), ("tram", 12.2), ("rain", 25)]


def generate_scenes(scene_durations):
    rng = np.random.default_rng(0)
    return np.concatenate(
        [
            generate_ambience(scene, seconds, SAMPLE_RATE, rng) if scene else np.zeros(round(seconds * SAMPLE_RATE))
            for scene, seconds in scene_durations
        ]
    )


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    return write_audio(
        tmp_path_factory.mktemp("walk") / "20260314_235930.WAV",
        generate_scenes(SCENE_DURATIONS),
        SAMPLE_RATE,
        format="WAV",
    )


def test_timeline_segments_match_scenes_and_silence(model, recording_path):
    segments = list(model.timeline(recording_path))
    assert [segment.label for segment in segments] == [scene for scene, _ in SCENE_DURATIONS]
    ends = np.cumsum([seconds for _, seconds in SCENE_DURATIONS])
    np.testing.assert_allclose([segment.end for segment in segments], ends, atol=1.5)
    np.testing.assert_allclose([segments[2].start, segments[2].end], ends[1:3], atol=0.05)
    assert [segment.start for segment in segments] == [0, *(segment.end for segment in segments[:-1])]
    assert segments[-1].end == soundfile.info(recording_path).duration
    assert (segments[2].confidence, segments[2].probabilities) == (None, None)


def test_timeline_short_event_or_dropout_creates_no_segment(model):
    samples = generate_scenes([("park", 50)])
    samples[20 * SAMPLE_RATE : 21 * SAMPLE_RATE] += generate_scenes([("tram", 1)])
    samples[40 * SAMPLE_RATE : round(40.3 * SAMPLE_RATE)] = 0
    assert [segment.label for segment in model.timeline(samples, SAMPLE_RATE)] == ["park"]


@pytest.mark.parametrize("gain", [0.3, 3])
def test_timeline_of_alternating_scenes_gives_true_shares(model, gain):
    durations = [12.3, 5.1, 9.6, 6.2, 14.5, 5.4, 7.7]
    is_rain = np.repeat(np.arange(len(durations)) % 2, np.round(np.multiply(durations, SAMPLE_RATE)).astype(int))
    park, rain = (generate_scenes([(scene, 61)])[: len(is_rain)] for scene in ("park", "rain"))
    segments = list(model.timeline(np.where(is_rain, gain * rain, park), SAMPLE_RATE, closed_set=True))
    assert [segment.label for segment in segments] == (["park", "rain"] * 4)[:-1]
    np.testing.assert_allclose([segment.end for segment in segments], np.cumsum(durations), atol=0.5)


@given(st.integers(0, 10_000), st.integers(1, 9000), st.integers(1, 30))
def test_iter_sections_yields_each_frame_outside_transitions_once(seed, frame_count, block_count):
    rng = np.random.default_rng(seed)
    levels = np.repeat(10 ** rng.uniform(0, 4, (40, 64)), rng.integers(230, 700, 40), axis=0)[:frame_count]
    energies = (levels * rng.exponential(size=levels.shape)).astype(np.float32)
    sections = list(iter_sections(np.array_split(energies, block_count), FrontEnd()))
    is_kept = np.ones(frame_count, bool)
    for change in dict(sections).keys() - {(0, 0)}:
        is_kept[change.frame_index - 50 : change.frame_index + 50] = False
    np.testing.assert_array_equal(np.concatenate([chunk for _, chunk in sections]), energies[is_kept])
    true_changes = np.flatnonzero(np.diff(levels[:, 0])) + 1
    assert not is_kept[true_changes[true_changes < frame_count - 170]].any()


def test_timeline_short_bursts_in_silence_are_not_silence():
    model = hearabouts.load("starter")
    bursts = generate_scenes([("rain", 12)]) * (np.arange(12 * SAMPLE_RATE) / SAMPLE_RATE % 1.5 < 0.06)
    assert model.predict(bursts, SAMPLE_RATE).label
    assert any(segment.label for segment in model.timeline(bursts, SAMPLE_RATE))


@pytest.mark.parametrize(
    "scene_durations", [[(None, 0.4)], [(None, 30)], [(None, 3), ("rain", 0.03), (None, 3)]], ids=str
)
def test_timeline_silence_with_or_without_click_is_one_segment(model, scene_durations):
    samples = np.concatenate(
        [
            generate_scenes([(scene, 1)])[: round(seconds * SAMPLE_RATE)]
            if scene
            else np.zeros(round(seconds * SAMPLE_RATE))
            for scene, seconds in scene_durations
        ]
    )
    assert [(segment.start, segment.end, segment.label) for segment in model.timeline(samples, SAMPLE_RATE)] == [
        (0, len(samples) / SAMPLE_RATE, None)
    ]


@given(st.integers(0, 10_000), st.integers(1, 7), st.sampled_from([0.05, 0.3, 1.0]))
def test_smooth_cells_equals_exhaustive_search(seed, cell_count, max_cost):
    rng = np.random.default_rng(seed)
    scores, costs = rng.dirichlet([0.5] * 3, cell_count), rng.uniform(0, 2 * max_cost, cell_count)
    expected_labels = max(
        itertools.product(range(3), repeat=cell_count),
        key=lambda path: 2 * scores[range(cell_count), path].sum() - costs[1:] @ (np.diff(path) != 0),
    )
    segments = list(
        smooth_cells(Cell(2 * index, 2 * index + 2, row, costs[index], row) for index, row in enumerate(scores))
    )
    assert [means.argmax() for start, end, means in segments for _ in range(start, end, 2)] == list(expected_labels)
    for start, end, means in segments:
        np.testing.assert_allclose(means, scores[start // 2 : end // 2].mean(0))


def test_timeline_long_recording_has_no_time_drift(tmp_path):
    sample_rate, period = 11_025, generate_scenes([("park", 40), (None, 2.01)])[::4]
    path = write_audio(tmp_path / "long.wav", np.tile(period, 30), sample_rate)
    silence_starts = [
        segment.start for segment in hearabouts.load(SMALL_MODEL_PATH).timeline(path) if not segment.label
    ]
    np.testing.assert_allclose(silence_starts, np.arange(30) * len(period) / sample_rate + 40, atol=0.06)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("20260314_053000.WAV", datetime(2026, 3, 14, 5, 30)),
        ("20250101_000000/SMA01234_20260314_053000_000.wav", datetime(2026, 3, 14, 5, 30)),
        ("S4A0_20260314$053000.wav", datetime(2026, 3, 14, 5, 30)),
        ("Recording 2026-03-14 05.30.00.m4a", datetime(2026, 3, 14, 5, 30)),
        ("20260314T053000Z.flac", datetime(2026, 3, 14, 5, 30, tzinfo=UTC)),
        ("20261399_053000.wav", None),
        ("ZOOM0001.WAV", None),
    ],
)
def test_parse_start_time_from_name_reads_recorder_formats(name, expected):
    assert parse_start_time_from_name(name) == expected


def test_predict_command_takes_clock_times_from_name_or_option(run_cli, model_path, recording_path):
    lines = [
        json.loads(line)
        for line in run_cli("predict", model_path, recording_path, "--timeline", "--format", "jsonl").out.splitlines()
    ]
    assert (lines[0]["clock_start"], lines[-1]["clock_end"]) == ("2026-03-14T23:59:30.000", "2026-03-15T00:01:06.000")
    result = run_cli(
        "predict", model_path, recording_path, "--start-time", "2026-06-01T12:00:00+02:00", "--format", "csv"
    )
    assert list(csv.DictReader(io.StringIO(result.out)))[-1]["clock_end"] == "2026-06-01T12:01:36.000+02:00"
    assert (
        "0:00:51.3   0:00:58.8  (silence)                2026-03-15 00:00:21"
        in run_cli("predict", model_path, recording_path, "--timeline").out
    )


def test_predict_command_audacity_writes_file_per_recording(
    run_cli, model, model_path, recording_path, park_audio_path, tmp_path
):
    rows = [
        line.split("\t")
        for line in run_cli("predict", model_path, recording_path, "--format", "audacity").out.splitlines()
    ]
    expected = [
        (round(segment.start, 6), round(segment.end, 6), segment.label or "(silence)")
        for segment in model.timeline(recording_path)
    ]
    assert [(float(start), float(end), label) for start, end, label in rows] == expected
    for name in ("audio/a/clip.wav", "audio/b/clip.wav"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(park_audio_path, tmp_path / name)
    assert run_cli("predict", model_path, tmp_path / "audio", "--format", "audacity").status == 2
    assert (
        run_cli("predict", model_path, tmp_path / "audio", "--format", "audacity", "--out", tmp_path / "labels").status
        == 0
    )
    assert [path.read_text() for path in tmp_path.glob("labels/[ab]/clip.wav.txt")] == [
        "0.000000\t1.500000\tpark\n"
    ] * 2


def test_predict_command_raven_times_are_cumulative_across_files(run_cli, model_path, recording_path, tmp_path):
    narrowband_path = write_audio(tmp_path / "narrow.wav", sample_rate=8000)
    run_cli("predict", model_path, narrowband_path, recording_path, "--out", tmp_path / "all.selections.txt")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "all.selections.txt").read_text()), delimiter="\t"))
    assert list(rows[0])[:7] == [
        *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)")
    ]
    assert [row["Selection"] for row in rows] == list("123456")
    assert [float(row["High Freq (Hz)"]) for row in rows[:2]] == [4000, 16_000]
    assert {round(float(row["Begin Time (s)"]) - float(row["File Offset (s)"]), 3) for row in rows[1:]} == {2}
    assert {row["Begin Path"] for row in rows[1:]} == {str(recording_path)}


def test_predict_command_plot_widths_are_proportional_to_durations(run_cli, model_path, recording_path, tmp_path):
    assert run_cli("predict", model_path, recording_path, "--plot", tmp_path / "walk.png").status == 0
    strip = np.round(255 * matplotlib.image.imread(tmp_path / "walk.png")[55, :, :3])
    park_width, street_width = ((strip == color).all(1).sum() for color in ((0xE6, 0x9F, 0), (0xCC, 0x79, 0xA7)))
    assert park_width / street_width == pytest.approx(21.3 / 30, abs=0.1)
    assert run_cli("predict", model_path, recording_path, "--plot", tmp_path / "walk.wav").status == 2


def test_predict_below_min_confidence_keeps_probabilities(run_cli, model, model_path, park_audio_path):
    expected = model.predict(park_audio_path)
    assert model.predict(park_audio_path, min_confidence=expected.confidence) == expected
    line = json.loads(run_cli("predict", model_path, park_audio_path, "--min-confidence", "1", "--format", "jsonl").out)
    assert (line["label"], line["probabilities"]) == ("(unsure)", expected.probabilities)
