"""The conventions of the DCASE challenge: subsets, complexity, submissions and metrics."""

import shutil
from copy import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchinfo
from helpers import (
    add_dcase_subsets,
    build_dcase_dataset,
    generate_noise,
    read_manifest_rows,
    write_audio,
    write_manifest_rows,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss

import hearabouts
from hearabouts import nn
from hearabouts.data import duplicates
from hearabouts.execution.job import Job
from hearabouts.inference.complexity import check_dcase_limits, count_clip_macs
from hearabouts.inference.output_paths import infer_output_format
from hearabouts.nn.onnx_conversion import count_macs


@pytest.fixture(scope="module")
def source_directory(scenes_manifest, tmp_path_factory):
    return build_dcase_dataset(scenes_manifest, tmp_path_factory.mktemp("tau"), ("a", "b", "c", "s4"))


@pytest.fixture
def tau_directory(source_directory, tmp_path):
    return shutil.copytree(
        source_directory,
        tmp_path / "tau",
        copy_function=lambda source, target: (
            shutil.copy(source, target) if source.endswith(".csv") else Path(target).hardlink_to(source)
        ),
    )


def list_names(clips):
    return [clip.name for clip in clips]


@pytest.mark.parametrize("list_directory", ["split_setup", "evaluation_setup", "."])
def test_subset_has_official_clips_wherever_its_list_is(tau_directory, list_directory, monkeypatch):
    original_split = hearabouts.load_dataset(tau_directory).split()
    names = add_dcase_subsets(tau_directory, list_directory)
    dataset = hearabouts.load_dataset(tau_directory)
    assert (dataset.problems, dataset.split(), dataset.split(1)) == ((), original_split, original_split)
    splits = [dataset.split(fold) for fold in ("split25", "split25.csv", 25)]
    splits.append(hearabouts.load_dataset(tau_directory / list_directory / "split25.csv").split())
    for split in splits:
        assert (list_names(split.train), list_names(split.test)) == (names["split25"], names["test"])
        assert all(clip.file.exists() and clip.group and clip.device != "unknown" for clip in split.train + split.test)
    monkeypatch.chdir(tau_directory / list_directory)
    assert list_names(hearabouts.load_dataset("split5.csv").split().train) == names["split5"]
    test_clips = hearabouts.load_dataset("test.csv").clips
    assert (list_names(test_clips), all(clip.file.exists() for clip in test_clips)) == (names["test"], True)


def test_subset_without_test_list_uses_first_fold_or_reports_error(tau_directory):
    add_dcase_subsets(tau_directory)
    (tau_directory / "split_setup/test.csv").unlink()
    dataset = hearabouts.load_dataset(tau_directory)
    assert dataset.split("split5").test == dataset.split(1).test
    shutil.rmtree(tau_directory / "evaluation_setup")
    with pytest.raises(hearabouts.HearaboutsError, match=r"no test\.csv"):
        hearabouts.train(tau_directory, fold="split5")


@pytest.mark.parametrize("name", ["meta.csv", "split_setup/test.csv", "split_setup/split50.csv"])
def test_output_never_replaces_table_of_subset(tau_directory, name):
    add_dcase_subsets(tau_directory)
    with pytest.raises(hearabouts.HearaboutsError, match="also an input"):
        hearabouts.train(tau_directory / "split_setup/split5.csv", metrics_log=tau_directory / name, overwrite=True)


def test_compare_on_subset_list_scores_official_test_clips(
    tau_directory, tmp_path, in_process_workers, stub_onnx_export
):
    names = add_dcase_subsets(tau_directory, ".")
    (result,) = hearabouts.compare(tau_directory / "split50.csv", "default", tmp_path / "out", epochs=1).results
    assert (list_names(result.outcomes.clips), result.card.training_clips) == (names["test"], len(names["split50"]))


@pytest.mark.parametrize("network_type", [nn.CPMobile, nn.LCNN, nn.ResNet, nn.DCASE2019CNN])
def test_count_macs_matches_torchinfo(network_type):
    network = network_type(10, seconds=1).eval()
    window = np.ones((network.frame_count, network.frontend.bands), np.float32)
    expected = torchinfo.summary(network, input_data=torch.from_numpy(window[None]), verbose=0).total_mult_adds
    assert count_macs(network, window) == expected


def test_info_of_cp_mobile_on_one_second_clips_gives_official_count(tmp_path, stub_onnx_export):
    for index in range(20):
        write_audio(tmp_path / f"{index % 10}/{index}.wav", generate_noise(1, 44_100, index), 44_100)
    info = hearabouts.train(tmp_path, "cp-mobile", epochs=1).info()
    assert (info["parameters"], info["macs_per_one_second_clip"], info["macs_per_second"]) == (
        61_148,
        29_419_156,
        29_419_156,
    )


@pytest.mark.parametrize(("frame_count", "hop"), [(250, 250), (50, 25), (20, 20), (20, 10)])
def test_count_clip_macs_counts_the_windows_that_prediction_runs(frame_count, hop):
    model, window_counts = hearabouts.load("starter"), []
    card = replace(model.card, windowing=replace(model.card.windowing, frames=frame_count, hop=hop))

    def count_windows(windows):
        window_counts.append(len(windows))
        return [np.ones((len(windows), size)) for size in (8, 8, 1, 1)]

    model.predictor.card, model.predictor.compute_outputs = card, count_windows
    model.predict(generate_noise(1), 16_000)
    assert count_clip_macs(card) == card.macs_per_window * sum(window_counts)


@pytest.mark.parametrize(
    ("byte_count", "mac_count", "expected"), [(128_000, 30_000_000, True), (128_001, 1, False), (1, 30_000_001, False)]
)
def test_check_dcase_limits_at_boundaries(byte_count, mac_count, expected):
    card = replace(hearabouts.load("starter").card, parameter_bytes=byte_count, macs_per_window=mac_count)
    assert check_dcase_limits(card) == {"2022": False, "2023": expected, "2024": expected, "2025": expected}


@pytest.mark.parametrize(
    ("name", "expected"),
    [("A_task1_1.output.csv", "dcase"), ("A_task1_1.output.split_100.CSV", "dcase"), ("output.csv", "csv")],
)
def test_infer_output_format_recognizes_submission_names(name, expected):
    assert infer_output_format(Path(name)) == expected


def test_submission_has_class_in_every_row_despite_min_confidence(run_cli, model_path, park_audio_path, tmp_path):
    silent_path, out = write_audio(tmp_path / "silent.wav", np.zeros(16_000)), tmp_path / "a.output.split_5.csv"
    result = run_cli("predict", model_path, park_audio_path, silent_path, "--min-confidence", 1, "--out", out)
    rows = [line.split("\t") for line in out.read_text().splitlines()[1:]]
    assert ([row[1] for row in rows], rows[1][2:]) == (["park", "cafe"], ["0.2"] * 5)
    assert (result.status, "1 clip without sound" in result.err) == (0, True)


def test_log_loss_by_class_and_device_matches_scikit_learn(model, scenes_manifest):
    evaluation = hearabouts.evaluate(model, scenes_manifest)
    frame = evaluation.to_dataframe("pandas")
    for column, scores in (("label", evaluation.classes), ("device", evaluation.devices)):
        for name, rows in frame.groupby(column):
            probabilities = rows.filter(regex="^p_").to_numpy()
            expected = log_loss(rows["label"], probabilities, labels=list(model.classes))
            assert scores[name].log_loss == pytest.approx(expected)


def test_manifest_column_device_id_names_the_device(scenes_manifest, tmp_path):
    rows = [
        {"filename": row["file"], "label": row["label"], "device_id": row["device"]}
        for row in read_manifest_rows(scenes_manifest)
    ]
    dataset = hearabouts.load_dataset(write_manifest_rows(tmp_path / "clips.csv", rows))
    assert [clip.device for clip in dataset.clips] == [row["device_id"] for row in rows]


@given(st.integers(0, 1000), st.sampled_from([(56,), (256,), (56, 120, 256)]))
def test_duplicate_search_by_hashing_matches_exhaustive_search(seed, lengths):
    rng = np.random.default_rng(seed)
    signs = rng.choice(np.int8([-1, 1]), (300, 256)) * (np.arange(256) < rng.choice(lengths, (300, 1)))
    for original, copy in rng.permutation(300)[:40].reshape(-1, 2):
        length = np.count_nonzero(signs[original])
        signs[copy] = signs[original]
        signs[copy, rng.permutation(length)[: (length - 56) // 10]] *= -1
    expected = set(duplicates._iter_matching_pairs(signs, Job()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(duplicates, "_MAX_EXHAUSTIVE_COUNT", 0)
        assert (set(duplicates._iter_matching_pairs(signs, Job())), len(expected)) == (expected, 20)
