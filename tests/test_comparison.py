import csv
import json
import shutil
import statistics
from copy import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_SETTINGS, read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.data.dataset import Split
from hearabouts.errors import DataError, HearaboutsError, UsageError
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.output_directory import format_model_path
from hearabouts.experiments.comparison.tables import build_comparison_tables, describe_comparison
from hearabouts.inference.model_file import read_model_file
from hearabouts.storage.cache import get_default_cache
from hearabouts.training import pipeline
from hearabouts.training.model_cache import TrainingResult, compute_source_digest, compute_training_digest
from hearabouts.training.training_data import prepare_training_data

SMALL_OPTIONS = [argument for setting in SMALL_SETTINGS for argument in ("--set", setting)]
RECIPES = ["baseline", "mcd targets=phone epochs=4 name==1|<b>"]
REPOSITORY_ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def two_fold_manifest(scenes_manifest, tmp_path_factory):
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["device"] in ("studio", "phone")]
    rows = [{**row, "split": "", "fold": int(row["group"].split("-")[1]) // 6 + 1} for row in rows]
    return write_manifest_rows(tmp_path_factory.mktemp("folds") / "folds.csv", rows)


@pytest.fixture(scope="module")
def comparison_and_directory(two_fold_manifest):
    output_directory = two_fold_manifest.with_name("out")
    comparison = hearabouts.compare(
        two_fold_manifest, RECIPES, output_directory, seeds=2, epochs=3, settings=SMALL_SETTINGS
    )
    return comparison, output_directory


def test_compare_accuracy_matches_separate_evaluation_of_each_model(comparison_and_directory, two_fold_manifest):
    comparison, output_directory = comparison_and_directory
    assert (comparison.folds, comparison.clips, comparison.groups) == (["1", "2"], 90, 60)
    for row in comparison.rows:
        scores = [
            hearabouts.evaluate(output_directory / run["model"], two_fold_manifest, fold=run["fold"]).devices["phone"]
            for run in row.runs
        ]
        accuracy = row.accuracy["phone"]
        expected = np.average([score.accuracy for score in scores], weights=[score.clips for score in scores])
        assert accuracy.value == pytest.approx(expected)
        assert accuracy.low < accuracy.value < accuracy.high
        reference_accuracy = comparison.rows[0].accuracy["phone"]
        assert row.difference["phone"].value == pytest.approx(accuracy.value - reference_accuracy.value)
        assert (len(scores), row.selection) == (4, "best validation epoch")


def test_compare_writes_accuracy_and_escaped_title_in_every_format(comparison_and_directory):
    comparison, output_directory = comparison_and_directory
    accuracy = comparison.rows[1].accuracy["(all)"].value
    results = json.loads((output_directory / "results.json").read_text())
    assert results["rows"][1]["accuracy"]["(all)"]["value"] == accuracy
    last_row = list(csv.DictReader((output_directory / "results.csv").read_text(encoding="utf-8-sig").splitlines()))[-1]
    assert (last_row["recipe"], float(last_row["accuracy"])) == ("'=1|<b>", pytest.approx(accuracy, abs=1e-5))
    assert "| =1\\|\\<b\\> |" in (output_directory / "results.md").read_text()
    assert "=1|&lt;b&gt;" in (output_directory / "report.html").read_text(encoding="utf-8")


def test_compare_rerun_trains_only_uncached_run(
    run_cli, comparison_and_directory, two_fold_manifest, tmp_path, in_process_workers, monkeypatch
):
    monkeypatch.setenv("HEARABOUTS_CORES", "1")  # as for the worker process that trained the original

    def get_entry_mtime_ns(cached_model_path):
        return cached_model_path.with_suffix(".seconds").stat().st_mtime_ns

    comparison, output_directory = comparison_and_directory
    expected_artifacts = hearabouts.load(output_directory / comparison.rows[1].runs[0]["model"]).artifacts
    mtimes_by_path = {
        path: get_entry_mtime_ns(path) for path in (get_default_cache().directory / "models").glob("*.hear")
    }
    (deleted_path,) = (path for path in mtimes_by_path if read_model_file(path) == expected_artifacts)
    deleted_path.unlink()
    options = ["--recipe", *RECIPES, "--seeds", 2, "--epochs", 3, "--out", tmp_path, *SMALL_OPTIONS]
    result = run_cli("compare", two_fold_manifest, *options)
    assert [path for path, mtime_ns in mtimes_by_path.items() if get_entry_mtime_ns(path) != mtime_ns] == [deleted_path]
    assert hearabouts.load(deleted_path).artifacts == expected_artifacts
    assert f"{100 * comparison.rows[1].accuracy['(all)'].value:.1f} [" in result.out


def test_compare_progress_excludes_cached_runs(
    comparison_and_directory, two_fold_manifest, tmp_path, monkeypatch, in_process_workers
):
    reports = []
    hearabouts.compare(
        two_fold_manifest, RECIPES[:1], tmp_path, epochs=3, settings=SMALL_SETTINGS, progress=reports.append
    )
    assert {report.completed for report in reports if report.stage == "Comparing"} == {0}


@pytest.mark.parametrize("has_validation_rows", [False, True])
def test_compare_on_validation_scores_clips_that_training_never_receives(
    scenes_manifest, tmp_path, stub_training, stub_report, has_validation_rows
):
    rows = [
        {**row, "file": row["file"] + ".gone" * (row["split"] == "test")} for row in read_manifest_rows(scenes_manifest)
    ]
    for row in rows:
        if has_validation_rows and row["split"] == "train" and row["group"].endswith("-1"):
            row["split"] = "validation"
    data = write_manifest_rows(tmp_path / "m.csv", rows)
    comparison = hearabouts.compare(data, ["baseline", "default"], tmp_path, seeds=2, on="validation")
    (scored_groups,) = {frozenset(clip.group for clip in result.outcomes.clips) for result in comparison.results}
    assert scored_groups
    held_out_flags = [
        (bool(training_data.validation), bool(training_data.calibration)) for training_data in stub_training
    ]
    assert held_out_flags == [(True, False)] * 2 + [(False, True)] * 2
    for training_data in stub_training:
        assert scored_groups.isdisjoint(clip.group for clip in training_data.features)


def test_compare_invalid_recipes_raise_before_training(scenes_manifest, tmp_path):
    with pytest.raises(DataError, match="did you mean 'phone'"):
        hearabouts.compare(scenes_manifest, ["baseline", "mcd targets=fone"], tmp_path / "out")
    with pytest.raises(UsageError, match="two rows"):
        hearabouts.compare(scenes_manifest, ["mcd", "mcd"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_compare_shows_spread_over_seeds_in_every_format(comparison_and_directory):
    comparison, output_directory = comparison_and_directory
    row = comparison.rows[1]
    weights = [len(result.outcomes.clips) for result in comparison.results[:4:2]]
    expected = [np.average([run["accuracy"] for run in row.runs[seed::2]], weights=weights) for seed in (0, 1)]
    assert row.accuracy_by_seed["(all)"] == pytest.approx(expected)
    text = f"{100 * min(expected):.1f} to {100 * max(expected):.1f}, SD {100 * statistics.stdev(expected):.1f}"
    assert all(text in (output_directory / name).read_text(encoding="utf-8") for name in ("results.md", "report.html"))
    last_row = list(csv.DictReader((output_directory / "results.csv").read_text(encoding="utf-8-sig").splitlines()))[-1]
    assert float(last_row["seed_deviation"]) == pytest.approx(statistics.stdev(expected), abs=1e-5)
    assert (output_directory / "results.csv").read_bytes().startswith(b"\xef\xbb\xbfrecipe,")
    assert "leave out the variance" in describe_comparison(replace(comparison, seeds=1))


def test_compare_and_info_give_the_same_size(run_cli, comparison_and_directory):
    comparison, output_directory = comparison_and_directory
    row = comparison.rows[0]
    assert f"in {row.size_bytes:,} bytes" in run_cli("info", output_directory / row.runs[0]["model"]).out
    assert f"| {row.size_bytes:,} |" in (output_directory / "results.md").read_text()


@pytest.mark.parametrize(
    ("recipe", "devices", "expected_message"),
    [
        ("baselin", None, "did you mean 'baseline'"),
        ("baseline", ["studio", "fone"], "did you mean 'phone'"),
        ("baseline", "phone", r"devices=\['phone'\]"),
        ("baseline", [], "is empty"),
    ],
)
def test_difference_rejects_invalid_names_with_hint(comparison_and_directory, recipe, devices, expected_message):
    comparison, _ = comparison_and_directory
    title = comparison.rows[1].recipe
    with pytest.raises(UsageError, match=expected_message):
        comparison.difference(title, recipe, devices)
    assert comparison.difference(title, "baseline", ["Phone"]) == comparison.rows[1].difference["phone"]


def test_model_paths_differ_for_similar_fold_names():
    folds = [None, "1", "東京", "大阪", "a", "A", "a b", "a/b", "a-b", "../a", "é", "e\u0301"]
    folds += ["x" * 300, "x" * 300 + "y"]
    paths = [format_model_path(1, "名" * 300, fold, 0) for fold in folds]
    assert len({path.name.casefold() for path in paths}) == len(folds)
    assert all(path.parent == Path("models") and len(path.name.encode()) <= 255 for path in paths)
    assert format_model_path(2, "mcd targets=b", "1", 0).name == "2-mcd-targets-b-fold1-seed0.hear"


@pytest.fixture
def stub_training(model, monkeypatch, in_process_workers):
    """Give every run `model` without its training fingerprints. Return a list that collects each `TrainingData`."""
    received_data = []
    card = replace(model.card, training_checksums=(), training_fingerprints=b"")
    stub_model = hearabouts.Model(replace(model.artifacts, card=card))

    def load_stub_model(training_data, recipe, job):
        received_data.append(training_data)
        return TrainingResult(stub_model, 0.0)

    monkeypatch.setattr("hearabouts.experiments.comparison.runs.load_or_train_model", load_stub_model)
    return received_data


@pytest.fixture
def stub_report(monkeypatch):
    """Skip rendering report.html, which takes most of a second."""
    monkeypatch.setattr(
        "hearabouts.experiments.comparison.outputs.write_comparison_report", lambda comparison, path: path.touch()
    )


def test_compare_counts_devices_as_unseen_by_fold(scenes_manifest, tmp_path, stub_training):
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["device"] == "studio"]
    for index, row in enumerate(rows):
        phone_index = index % 12
        device = "shared" if phone_index >= 10 else f"phone{phone_index}"
        row.update(split="", device=device, group=phone_index, fold=phone_index % 2 + 1)
    comparison = hearabouts.compare(write_manifest_rows(tmp_path / "m.csv", rows), "default", tmp_path)
    phones = [f"phone{index}" for index in range(10)]
    assert comparison.columns["(unseen)"] == phones
    summary, by_device, _ = build_comparison_tables(comparison)
    assert summary.header == ["recipe", "(unseen)", "(all)"]
    assert [row[0] for row in by_device.rows] == [*phones, "shared"]
    assert "marked unseen" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_compare_scoring_training_clips_adds_note_or_raises_error(
    scenes_manifest, model, tmp_path, monkeypatch, in_process_workers, stub_report
):
    monkeypatch.setattr(
        "hearabouts.experiments.comparison.runs.load_or_train_model", lambda *arguments: TrainingResult(model, 0.0)
    )
    dataset = hearabouts.load_dataset(scenes_manifest)
    train_clips, test_clips = dataset.split().train, dataset.split().test
    comparison = hearabouts.compare(
        replace(dataset, own_split=Split(train_clips, (), test_clips + train_clips[:2])), "default", tmp_path
    )
    assert comparison.clips == len(test_clips)
    assert "trained on 2 of these" in describe_comparison(comparison)
    with pytest.raises(DataError, match="are the training clips"):
        hearabouts.compare(replace(dataset, own_split=Split(train_clips, (), train_clips)), "default", tmp_path)


def test_compare_notes_teacher_that_was_trained_on_scored_clips(
    scenes_manifest, model_path, tmp_path, stub_training, stub_report
):
    dataset = hearabouts.load_dataset(scenes_manifest)
    split = Split(dataset.split().test, (), dataset.split().train[:7])
    recipe = hearabouts.load_recipe(teachers=model_path)
    comparison = hearabouts.compare(replace(dataset, own_split=split), {"student": recipe}, tmp_path)
    assert "A teacher of student was trained on 7 scored clips" in describe_comparison(comparison)


def test_compare_report_scores_multi_label_model_as_evaluate_does(
    scenes_manifest, model, tmp_path, monkeypatch, in_process_workers
):
    card = replace(model.card, head=replace(model.card.head, problem="multi_label"))
    model, evaluations = hearabouts.Model(replace(model.artifacts, card=card)), []
    monkeypatch.setattr(
        "hearabouts.experiments.comparison.report.write_report",
        lambda evaluation, path, preface: (evaluations.append(evaluation), path.touch()),
    )
    hearabouts.compare(scenes_manifest, [model], tmp_path)
    actual, expected = evaluations[0].to_dict(), hearabouts.evaluate(model, scenes_manifest).to_dict()
    assert all(actual[key] == expected[key] for key in ("classes", "log_loss", "open_set"))


def test_compare_refuses_edited_output_before_training(scenes_manifest, tmp_path, stub_training, stub_report):
    for _ in range(2):
        hearabouts.compare(scenes_manifest, "default", tmp_path)
    (tmp_path / "results.md").write_text("my notes")
    with pytest.raises(HearaboutsError, match=r"results\.md.*--overwrite"):
        hearabouts.compare(scenes_manifest, "default", tmp_path)
    assert (len(stub_training), (tmp_path / "results.md").read_text()) == (2, "my notes")
    hearabouts.compare(scenes_manifest, "default", tmp_path, overwrite=True)
    assert "| default |" in (tmp_path / "results.md").read_text()
    assert not list(tmp_path.glob(".*"))
    manifest = write_manifest_rows(tmp_path / "results.csv", read_manifest_rows(scenes_manifest))
    with pytest.raises(HearaboutsError, match="also an input"):
        hearabouts.compare(manifest, "default", tmp_path, overwrite=True)


def test_second_job_and_failed_job_leave_output_directory_unchanged(
    scenes_manifest, tmp_path, monkeypatch, stub_training, stub_report
):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def start_second_job(comparison, path):
        hearabouts.compare(scenes_manifest, "baseline", tmp_path)

    hearabouts.compare(scenes_manifest, "default", tmp_path)
    expected = read_files()
    monkeypatch.setattr(
        "hearabouts.experiments.comparison.runs.load_or_train_model",
        lambda *arguments: TrainingResult(hearabouts.load("starter"), 0.0),
    )
    monkeypatch.setattr("hearabouts.experiments.comparison.outputs.write_comparison_report", start_second_job)
    with pytest.raises(HearaboutsError, match="another comparison"):
        hearabouts.compare(scenes_manifest, "default", tmp_path)
    assert read_files() == expected


@pytest.fixture(scope="module")
def training_data(scenes_manifest):
    dataset = hearabouts.load_dataset(scenes_manifest)
    return prepare_training_data(dataset, None, hearabouts.load_recipe("default"), 0, Job())


def test_training_digest_depends_on_local_encoder_content(training_data, whisper_directory, tmp_path):
    encoder_directory = shutil.copytree(whisper_directory, tmp_path / "encoder")
    recipe = hearabouts.load_recipe("pretrained", {"network.encoder": str(encoder_directory)})
    original_digest = compute_training_digest(training_data, recipe)
    weights = (encoder_directory / "model.safetensors").read_bytes()
    (encoder_directory / "model.safetensors").write_bytes(weights)
    assert compute_training_digest(training_data, recipe) == original_digest
    (encoder_directory / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    assert compute_training_digest(training_data, recipe) != original_digest


def test_training_digest_depends_on_groups_source_and_torch_version(training_data, monkeypatch):
    recipe = hearabouts.load_recipe("default")
    regrouped_clips = {clip: replace(clip, group=clip.label) for clip in training_data.features}
    regrouped_data = replace(
        training_data,
        train=[regrouped_clips[clip] for clip in training_data.train],
        calibration=[regrouped_clips[clip] for clip in training_data.calibration],
        features={regrouped_clips[clip]: features for clip, features in training_data.features.items()},
    )
    digests = {compute_training_digest(training_data, recipe), compute_training_digest(regrouped_data, recipe)}
    monkeypatch.setattr(torch, "__version__", "99.0")
    digests.add(compute_training_digest(training_data, recipe))
    monkeypatch.setattr("hearabouts.training.model_cache._SOURCE_DIGEST", "edited")
    assert len(digests | {compute_training_digest(training_data, recipe)}) == 4


@pytest.mark.parametrize(("module", "is_relevant"), [("nn/networks/lcnn.py", True), ("cli/info.py", False)])
def test_source_digest_depends_only_on_training_code(tmp_path, module, is_relevant):
    original_directory = Path(hearabouts.__file__).parent
    directory = shutil.copytree(original_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    with (directory / module).open("a") as file:
        file.write("WIDTH = 2\n")
    assert (compute_source_digest(directory) != compute_source_digest(original_directory)) == is_relevant


def test_model_cache_replaces_damaged_entry(training_data, model, monkeypatch):
    def train_stub_model(training_data, recipe, save_result, job, callback):
        save_result(result := TrainingResult(model, 1.0))
        return result

    monkeypatch.setattr(pipeline, "train_model", train_stub_model)
    recipe = hearabouts.load_recipe("default", epochs=12345)
    pipeline.load_or_train_model(training_data, recipe, Job())
    entry_path = get_default_cache().directory / "models" / f"{compute_training_digest(training_data, recipe)}.hear"
    entry_path.write_bytes(b"damaged")
    assert [pipeline.load_or_train_model(training_data, recipe, Job()).is_cached for _ in range(2)] == [False, True]
