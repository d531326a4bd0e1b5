"""Eviction, leases and errors of the disk cache."""

import errno
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from helpers import write_audio

ACQUIRE_LEASE_SCRIPT = """
from hearabouts.execution.job import Job
(job := Job()).acquire_cache_lease()
print(flush=True)
input()
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start_check_process(data_path):
    return subprocess.Popen([sys.executable, "-m", "hearabouts", "check", data_path, "--json"], stdout=subprocess.PIPE)


def write_cache_entry(cache_directory, kind, index, age_seconds):
    path = cache_directory / kind / f"{index:032}.{'mel' if kind == 'features' else 'pt'}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(100_000))
    os.utime(path, (path.stat().st_mtime - age_seconds,) * 2)
    return path


def test_check_concurrent_processes_with_zero_cache_limit_agree(scenes_manifest, cache_directory, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE_GB", "0")
    processes = [start_check_process(scenes_manifest) for _ in range(2)]
    first_report, second_report = (json.loads(process.communicate()[0]) for process in processes)
    assert first_report == second_report
    assert (first_report["clips"], first_report["problems"]) == (120, [])


def test_eviction_removes_oldest_features_and_no_foreign_files(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE_GB", "0.00035")
    entry_paths = [
        write_cache_entry(cache_directory, "checkpoints", 0, 900),
        *(write_cache_entry(cache_directory, "features", index, 100 * index) for index in (1, 2, 3, 4)),
    ]
    (cache_directory / "features/thesis.mel").write_text("foreign content")
    start_check_process(write_audio(tmp_path / "set/a/clip.wav").parents[1]).communicate()
    assert [path.exists() for path in entry_paths] == [True, True, True, False, False]
    assert (cache_directory / "features/thesis.mel").exists()


def test_cache_lease_protects_entries_from_eviction_and_clearing(run_cli, cache_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE_GB", "0")
    command = [sys.executable, "-c", ACQUIRE_LEASE_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        leased_path = write_cache_entry(cache_directory, "features", 1, 0)
        stale_path = write_cache_entry(cache_directory, "features", 2, 60)
        start_check_process(write_audio(tmp_path / "set/a/clip.wav").parents[1]).communicate()
        assert (leased_path.exists(), stale_path.exists()) == (True, False)
        assert "another run is using it" in run_cli("cache", "--clear").err
        process.kill()
    assert json.loads(run_cli("cache", "--json").out)["kinds"]["features"]["files"] == 2
    assert json.loads(run_cli("cache", "--clear", "--json").out)["kinds"]["features"] == {"files": 0, "bytes": 0}


@pytest.mark.parametrize("blocked_name", ["", "leases", "features"])
def test_check_unwritable_cache_error_names_environment_variable(run_cli, cache_directory, tmp_path, blocked_name):
    (cache_directory / blocked_name).parent.mkdir(exist_ok=True)
    (cache_directory / blocked_name).touch()
    recording_path = write_audio(tmp_path / "set/a/clip.wav")
    result = run_cli("check", tmp_path / "set")
    assert (result.status, result.err.count("\n"), "set HEARABOUTS_CACHE" in result.err) == (1, 1, True)
    assert run_cli("predict", "starter", recording_path).status == 0


def test_check_full_cache_error_names_environment_variable(run_cli, cache_directory, tmp_path, monkeypatch):
    write_audio(tmp_path / "set/a/clip.wav")
    monkeypatch.setattr("pathlib.Path.replace", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert "(No space left on device); set HEARABOUTS_CACHE" in run_cli("check", tmp_path / "set").err
