import csv
import json
import struct
from datetime import datetime

import guano
import numpy as np
import pytest
from helpers import generate_noise, read_audio, write_audio, write_manifest_rows

import hearabouts
from hearabouts.audio.recorder_header import read_file_header
from hearabouts.errors import AudioError

COMMENT = "Recorded at 10:25:00 04/05/2020 (UTC{}) by AudioMoth 24F3 at medium gain"


def append_chunks(path, **chunks):
    content = path.read_bytes()
    for name, body in chunks.items():
        content += name.encode() + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)
    path.write_bytes(b"RIFF" + struct.pack("<I", len(content) - 8) + content[8:])
    return path


def build_bext(originator, date_time):
    return bytes(256) + originator.encode().ljust(64, b"\0") + date_time.encode() + bytes(264)


def build_comment(text):
    return b"INFOICMT" + struct.pack("<I", len(text) + 1) + text.encode() + b"\0"


def predict_clock(path, **options):
    segment = next(hearabouts.load("starter").timeline(path, **options))
    return segment.clock_start and segment.clock_start.isoformat(), segment.clock_source


def test_real_recorders_give_expected_start_times(reference_directory, run_cli):
    sources = {"the comment": "audiomoth_comment", "bext": "bwf", "the name": "file_name"}
    with (reference_directory / "recorders/expected.csv").open() as file:
        for row in csv.DictReader(file):
            path = reference_directory / "recorders" / row["file"]
            time, source = read_file_header(path).resolve_start_time(path.name)
            assert (time.isoformat(), source) == (row["start"], sources[row["from"]])
    result = run_cli("predict", "starter", path, "--timeline", "--closed-set", "--format", "jsonl")
    last_segment = json.loads(result.out.splitlines()[-1])
    assert (last_segment["clock_start"][11:19], last_segment["clock_source"]) in (
        ("05:10:10", "file_name"),
        ("05:10:09", "file_name"),
    )


@pytest.mark.parametrize(
    "timestamp", ["2024-06-01T21:15:03.250000-04:00", "2024-06-01T21:15:03", "2024-06-01T21:15:03+00:00"]
)
def test_guano_written_by_reference_library_takes_precedence(tmp_path, timestamp):
    path = write_audio(tmp_path / "20200101_000000.wav", subtype="PCM_16")
    recording = guano.GuanoFile(str(path))
    fields = {"Timestamp": datetime.fromisoformat(timestamp), "Model": "Song Meter Mini", "Serial": "SMU01"}
    for key, value in (fields | {"GUANO|Version": "1.0", "Loc Position": (51.5, -0.12)}).items():
        recording[key] = value
    recording.write(make_backup=False)
    append_chunks(path, bext=build_bext("ZOOM H5", "2021-01-0100:00:00"))
    assert predict_clock(path) == (timestamp, "guano")
    assert predict_clock(path, start_time="2026-03-14T05:30") == ("2026-03-14T05:30:00", "start_time")
    header = read_file_header(path)
    assert (header.device, header.position) == ("Song Meter Mini SMU01", (51.5, -0.12))


@pytest.mark.parametrize(
    ("name", "chunks", "expected"),
    [
        (
            "a.wav",
            {"guan": b"GUANO|Version:1.0\nTimestamp: 2024-06-01 21:15:03-4:00"},
            ("2024-06-01T21:15:03-04:00", "guano"),
        ),
        ("a.wav", {"guan": b"Timestamp: 2024-06-01T21:15:03Z\0"}, ("2024-06-01T21:15:03+00:00", "guano")),
        ("a.wav", {"guan": b"Timestamp: yesterday\xff"}, (None, None)),
        ("a.wav", {"LIST": build_comment(COMMENT.format("-3:30"))}, ("2020-05-04T10:25:00-03:30", "audiomoth_comment")),
        ("a.wav", {"LIST": build_comment(COMMENT.format("+10"))}, ("2020-05-04T10:25:00+10:00", "audiomoth_comment")),
        ("a.wav", {"bext": build_bext("H4n", "2023:11:0517.54.35")}, ("2023-11-05T17:54:35", "bwf")),
        (
            "20231105T175435+0100.wav",
            {"bext": build_bext("H4n", "2023-11-0517:54:35")},
            ("2023-11-05T17:54:35+01:00", "bwf"),
        ),
        (
            "20200101_060000.wav",
            {"bext": build_bext("REAPER", "2023-11-0517:54:35")},
            ("2020-01-01T06:00:00", "file_name"),
        ),
        (
            "20200101_060000.wav",
            {"bext": build_bext("H4n", "0000-00-0000:00:00")},
            ("2020-01-01T06:00:00", "file_name"),
        ),
    ],
)
def test_header_gives_start_time_and_its_source(tmp_path, name, chunks, expected):
    assert predict_clock(append_chunks(write_audio(tmp_path / name), **chunks)) == expected


def test_header_device_fills_only_an_empty_device(tmp_path):
    for name in "ab":
        append_chunks(write_audio(tmp_path / f"{name}.wav"), LIST=build_comment(COMMENT.format("")))
    rows = [{"file": "a.wav", "label": "x", "device": ""}, {"file": "b.wav", "label": "y", "device": "mine"}]
    dataset = hearabouts.load_dataset(write_manifest_rows(tmp_path / "clips.csv", rows))
    assert [clip.device for clip in dataset.clips] == ["AudioMoth 24F3", "mine"]


def write_triggered_file(path, block_counts):
    """Write sound with an encoded block for each of `block_counts`, and return the samples that it stands for."""
    sound = np.round(generate_noise(40) * 32768).astype(np.int16)
    encoded, expected = [sound[: 256 - 22]], [sound[: 256 - 22]]  # The header has 44 bytes.
    for block_count in block_counts:
        block = np.zeros(256, np.int16)
        block[:32] = [1 if block_count >> bit & 1 else -1 for bit in range(32)]
        encoded += [sound[: 256 * 999], block]
        expected += [sound[: 256 * 999], np.zeros(256 * min(block_count, 10**5))]
    write_audio(path, np.concatenate([*encoded, sound[:77]]), subtype="PCM_16")
    return np.concatenate([*expected, sound[:77]]) / 32768


def test_triggered_file_is_expanded_and_another_is_not(tmp_path):
    expected = write_triggered_file(path := tmp_path / "20250601_050000T.WAV", [1, 4097, 64])
    np.testing.assert_array_equal(read_audio(path)[0][:, 0], expected)
    path = path.rename(tmp_path / "other.wav")
    assert len(read_audio(path)[0]) == len(expected) - 256 * (4096 + 63)
    assert len(read_audio(append_chunks(path, LIST=build_comment(COMMENT.format(""))))[0]) == len(expected)


def test_triggered_file_with_an_absurd_gap_is_refused(tmp_path):
    write_triggered_file(path := tmp_path / "050000T.WAV", [2**31])
    with pytest.raises(AudioError, match="longer than 31 days"):
        read_audio(path)
