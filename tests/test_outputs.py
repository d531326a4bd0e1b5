"""Which existing files an output may replace, and how it is written."""

import hashlib
import os
import shutil
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import encode_audio, generate_noise, write_audio
from hypothesis import given
from hypothesis import strategies as st

import hearabouts
from hearabouts.data.synthetic import synthesize_dataset
from hearabouts.execution.job import Job
from hearabouts.storage.files import shorten_file_name
from hearabouts.storage.outputs import open_output, validate_output_path

MODEL_PATH = Path(__file__).parent / "fixtures" / "format-1.hear"


def write_output(path, text="result", **options):
    with open_output(path, encoding="utf-8", **options) as file:
        file.write(text)


@pytest.fixture(params=["extended_attributes", "marker_files"])
def record_backend(request, monkeypatch):
    if request.param == "marker_files":
        for name in ("setxattr", "getxattr"):
            monkeypatch.delattr(os, name, raising=False)


@pytest.mark.parametrize("streaming", [False, True])
def test_open_output_replaces_previous_output_unless_edited(tmp_path, record_backend, streaming):
    path = tmp_path / "labels.txt"
    for text in ("park", "tram"):
        write_output(path, text, streaming=streaming)
    status = path.stat()
    path.write_text("cafe")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(hearabouts.HearaboutsError, match=r"edited.*--overwrite"):
        write_output(path, streaming=streaming)
    assert path.read_text() == "cafe"
    write_output(path, streaming=streaming, overwrite=True)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("result", [path])


@pytest.mark.parametrize(("overwrite", "expected_count"), [(False, 2), (True, 1)])
def test_open_output_hashes_existing_file_once_per_check(tmp_path, monkeypatch, overwrite, expected_count):
    write_output(path := tmp_path / "out.csv")
    monkeypatch.setattr(hashlib, "file_digest", file_digest := Mock(wraps=hashlib.file_digest))
    write_output(path, overwrite=overwrite)
    assert [call.args[0].name for call in file_digest.call_args_list].count(str(path)) == expected_count


@pytest.mark.parametrize("make_alias", [shutil.copy, os.link, os.symlink])
def test_open_output_rejects_recording_under_any_name(tmp_path, make_alias):
    content = write_audio(recording_path := tmp_path / "b.WAV").read_bytes()
    make_alias(recording_path, alias_path := tmp_path / "out.csv")
    for path in (recording_path, alias_path, tmp_path / "new.mp3"):
        with pytest.raises(hearabouts.HearaboutsError, match="recording"):
            write_output(path, overwrite=True)
    assert recording_path.read_bytes() == alias_path.read_bytes() == content


@pytest.mark.parametrize(("container_format", "codec"), [("mpegts", "mp2"), ("webm", "libopus")])
def test_open_output_rejects_decodable_file_with_unknown_extension(tmp_path, container_format, codec):
    path = encode_audio(tmp_path / "camera.001", generate_noise(1, 48_000), 48_000, container_format, codec)
    with pytest.raises(hearabouts.HearaboutsError, match="is a recording"):
        write_output(path, overwrite=True)


def test_open_output_preserves_edited_partial_file(tmp_path, record_backend):
    with pytest.raises(KeyboardInterrupt), open_output(path := tmp_path / "out.csv", streaming=True):
        raise KeyboardInterrupt
    (tmp_path / "out.csv.partial").write_text("corrections")
    write_output(path, streaming=True)
    assert (tmp_path / "out.csv.partial").read_text() == "corrections"


def test_open_output_rejects_input_path(tmp_path):
    write_output(path := tmp_path / "predictions.csv")
    (link_path := tmp_path / "link.csv").symlink_to(path)
    with pytest.raises(hearabouts.HearaboutsError, match="also an input"):
        write_output(link_path, inputs=[tmp_path / "missing", path], overwrite=True)


def test_open_output_replaces_empty_file_and_preserves_permissions(tmp_path):
    (path := tmp_path / "private.csv").touch(0o600)
    write_output(path)
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("result", 0o600)
    path.chmod(0o400)
    with pytest.raises(hearabouts.HearaboutsError, match="read-only"):
        write_output(path)


def test_validate_output_path_allows_only_model_over_unedited_model(tmp_path):
    path = Path(shutil.copy(MODEL_PATH, tmp_path))
    validate_output_path(path, is_model=True)
    with pytest.raises(hearabouts.HearaboutsError, match="is a model"):
        write_output(path, overwrite=True)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "tuned for the tram depot")
    with pytest.raises(hearabouts.HearaboutsError, match="edited"):
        validate_output_path(path, is_model=True)


def test_open_output_preserves_file_created_during_write(tmp_path):
    path = tmp_path / "out.csv"
    with pytest.raises(hearabouts.HearaboutsError, match="not written by"):  # noqa: SIM117
        with open_output(path, encoding="utf-8", streaming=True) as file:
            file.write("result")
            path.write_text("notes")
    assert (path.read_text(), (tmp_path / "out.csv.partial").read_text()) == ("notes", "result")


def test_open_output_concurrent_streaming_write_raises(tmp_path):
    with open_output(path := tmp_path / "new" / "out.csv", encoding="utf-8", streaming=True) as file:
        file.write("first")
        with pytest.raises(hearabouts.HearaboutsError, match="another job"):
            write_output(path, "second", streaming=True)
    assert (path.read_text(), list(path.parent.iterdir())) == ("first", [path])


def test_open_output_reuses_only_own_partial_file(tmp_path, record_backend):
    (foreign_path := tmp_path / "out.csv.partial").write_text("notes")
    with pytest.raises(KeyboardInterrupt), open_output(path := tmp_path / "out.csv", streaming=True):
        raise KeyboardInterrupt
    assert len(list(tmp_path.iterdir())) == 2
    write_output(path, streaming=True)
    assert (foreign_path.read_text(), set(tmp_path.iterdir())) == ("notes", {foreign_path, path})


def test_open_output_streaming_accepts_longest_file_name(tmp_path):
    write_output(path := tmp_path / ("é" * 125 + "a.csv"), streaming=True)
    assert list(tmp_path.iterdir()) == [path]


@given(st.text("aé東", min_size=60, max_size=300))
def test_shorten_file_name_returns_distinct_names_within_limit(stem):
    names = {shorten_file_name(stem + last_character, ".txt") for last_character in "12"}
    assert len(names) == 2
    assert all(len(name.encode()) <= 255 and name.endswith(".txt") and name[:60] == stem[:60] for name in names)


def test_synthesize_dataset_replaces_own_files_but_not_foreign_recording(tmp_path):
    for _ in range(2):
        synthesize_dataset(tmp_path, Job(), location_count=1, seconds=0.3)
    content = write_audio(path := tmp_path / "audio" / "park-0-studio.wav").read_bytes()
    with pytest.raises(hearabouts.HearaboutsError, match="edited"):
        synthesize_dataset(tmp_path, Job(), location_count=1, seconds=0.3)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["manifest.csv", "audio/park-0-studio.wav", "recipe.toml"])
def test_cli_train_output_equal_to_input_fails(run_cli, tmp_path, name):
    synthesize_dataset(tmp_path, Job(), location_count=1, seconds=0.3)
    (recipe_path := tmp_path / "recipe.toml").write_text('base = "default"')
    content = (tmp_path / name).read_bytes()
    result = run_cli("train", tmp_path, "--recipe", recipe_path, "--out", tmp_path / name, "--overwrite")
    assert (result.status, (tmp_path / name).read_bytes()) == (1, content)
    assert "choose another name" in result.err


def test_cli_demo_foreign_report_fails_before_training(run_cli, tmp_path):
    (tmp_path / "report.html").write_text("my report")
    assert "--overwrite" in run_cli("demo", "--out", tmp_path).err
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
