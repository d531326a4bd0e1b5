"""Tests of `hearabouts.cluster` and `--cluster`, with a Dask scheduler and workers on the loopback interface."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest
from distributed import LocalCluster
from helpers import SMALL_SETTINGS

import hearabouts
from hearabouts.execution import dask_executor


@pytest.fixture(scope="module")
def local_cluster():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
    ) as cluster:
        yield cluster


@pytest.fixture
def working_directory(scenes_manifest, tmp_path, monkeypatch):
    """Change to a copy of the data set, so that relative paths do not resolve in the workers' working directory."""
    monkeypatch.chdir(shutil.copytree(scenes_manifest.parent, tmp_path / "set"))
    return tmp_path


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "cache"))


@pytest.mark.usefixtures("empty_cache")
def test_predict_files_on_cluster_with_killed_worker_matches_local_results(
    local_cluster, model, working_directory, monkeypatch
):
    expected = list(model.predict_files("audio", timeline=True))
    monkeypatch.setattr("hearabouts.inference.batch_prediction.open_file", None)  # only workers can read files
    with hearabouts.cluster(local_cluster.scheduler_address):
        actual = []
        for result in model.predict_files("audio", timeline=True):
            actual.append(result)
            if len(actual) == 40:
                os.kill(local_cluster.workers[0].pid, 9)
    assert actual == expected


@pytest.mark.usefixtures("empty_cache")
def test_check_on_cluster_writes_features_to_client_cache(local_cluster, run_cli, working_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("hearabouts.frontend.cache.open_file", None)
        remote_result = run_cli("check", "manifest.csv", "--json", "--cluster", local_cluster.scheduler_address)
    assert len(list(working_directory.glob("cache/features/*.mel"))) == 120
    assert remote_result == run_cli("check", "manifest.csv", "--json")


@pytest.mark.usefixtures("empty_cache")
def test_survey_on_cluster_matches_local_survey(local_cluster, run_cli, working_directory, monkeypatch):
    files = sorted(Path("audio").iterdir())[:8]
    with monkeypatch.context() as patch:
        patch.setattr("hearabouts.retrieval.index.open_file", None)
        run_cli("survey", "starter", *files, "--out", "remote", "--cluster", local_cluster.scheduler_address)
    hearabouts.clear_cache()
    run_cli("survey", "starter", *files, "--out", "local")
    assert Path("remote/label_durations.csv").read_bytes() == Path("local/label_durations.csv").read_bytes()


def test_compare_on_cluster_gives_same_model_as_local_training(local_cluster, run_cli, working_directory, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CORES", "1")
    small_options = [argument for setting in SMALL_SETTINGS for argument in ("--set", setting)]
    remote_options = ("--out", "remote", "--cluster", local_cluster.scheduler_address)
    command = ("compare", "manifest.csv", "--recipe", "baseline", "--epochs", "2", *small_options, *remote_options)
    assert run_cli(*command).status == 0
    local_model = hearabouts.train("manifest.csv", "baseline", epochs=2, settings=SMALL_SETTINGS)
    (row,) = json.loads((working_directory / "set/remote/results.json").read_bytes())["rows"]
    remote_model = hearabouts.load(working_directory / "set/remote" / row["runs"][0]["model"])
    assert remote_model.artifacts == local_model.artifacts


def test_predict_with_unreachable_scheduler_prints_single_line_error(run_cli, model_path, park_audio_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        result = run_cli("predict", model_path, park_audio_path, "--cluster", address)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "no Dask scheduler answers" in result.err
