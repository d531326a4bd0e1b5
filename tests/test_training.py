import random
import shutil
import tracemalloc
from collections import Counter
from copy import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import safetensors.torch
import soundfile
import torch
from helpers import (
    SMALL_SETTINGS,
    build_classifier,
    generate_noise,
    read_manifest_rows,
    write_audio,
    write_manifest_rows,
)

import hearabouts
from hearabouts.errors import DataError, ModelError
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import load_or_compute_features
from hearabouts.inference.card import Windowing
from hearabouts.training import batches, loop, onnx_export, pipeline
from hearabouts.training.crops import sample_crops
from hearabouts.training.examples import EpochSampler, Example, split_into_examples
from hearabouts.training.graph_cache import load_or_trace_graph
from hearabouts.training.model_cache import TrainingResult
from hearabouts.training.recipes.registry import METHODS, NETWORKS
from hearabouts.training.recipes.settings import Augmentation
from hearabouts.training.training_data import partition_training_data, prepare_training_data, select_windowing


@pytest.fixture
def fit_calls(monkeypatch):
    """The recipe and the datasets of each call of `fit_classifier`."""
    calls, fit_classifier = [], loop.fit_classifier

    def record_call(datasets, data, recipe, *args, **options):
        calls.append((recipe, datasets))
        return fit_classifier(datasets, data, recipe, *args, **options)

    monkeypatch.setattr(loop, "fit_classifier", record_call)
    return calls


def test_default_model_generalizes_to_unseen_devices(model, scenes_manifest):
    evaluation = hearabouts.evaluate(model, scenes_manifest)
    assert evaluation.unseen_devices == ["camera", "watch"]
    assert min(score.accuracy for score in evaluation.devices.values()) > 0.7


def test_train_depends_only_on_seed_and_restores_rng_state(scenes_manifest, stub_onnx_export):
    rng_state = torch.get_rng_state()
    first, same_seed, other_seed = (
        hearabouts.train(scenes_manifest, epochs=1, seed=seed).artifacts for seed in (1, 1, 2)
    )
    assert first == same_seed
    assert first.weights != other_seed.weights
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("recipe", ["default", "baseline", "kd-mcd"])
def test_train_with_shuffled_test_labels_gives_same_weights(
    scenes_manifest, tmp_path, monkeypatch, recipe, stub_onnx_export
):
    rows = read_manifest_rows(scenes_manifest)
    test_rows = [row for row in rows if row["split"] == "test"]
    for row, label in zip(test_rows, random.Random(0).sample([row["label"] for row in test_rows], 60), strict=True):
        row["label"] = label
    weights = []
    for index, data in enumerate((scenes_manifest, write_manifest_rows(tmp_path / "scrambled.csv", rows))):
        monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / str(index)))
        weights.append(hearabouts.train(data, recipe, epochs=3, settings=SMALL_SETTINGS).artifacts.weights)
    assert weights[0] == weights[1]


def test_predict_matches_saved_torch_classifier_averaged_over_three_windows(scenes_manifest, park_audio_path):
    recipe = hearabouts.load_recipe("lcnn", ["windows.seconds=0.76", "bands=32"], epochs=1)
    model = hearabouts.train(scenes_manifest, recipe)
    classifier = build_classifier(recipe, 38, 5).eval()
    assert not classifier.load_state_dict(safetensors.torch.load(model.artifacts.weights), strict=False).missing_keys
    energies = torch.tensor(load_or_compute_features(park_audio_path, recipe.frontend, Job()).read())
    logits, _ = classifier(torch.stack([energies[start : start + 38] for start in (0, 19, 37)]))
    actual = list(model.predict(park_audio_path).probabilities.values())
    np.testing.assert_allclose(actual, logits.softmax(1).mean(0).detach(), atol=1e-5)


def test_train_samples_calibration_clips_only_after_calibration(scenes_manifest, monkeypatch, stub_onnx_export):
    groups_by_cycle, calibration_clips = [set(), set()], []
    calibrate_classifier = loop.calibrate_classifier

    def record_sampled_groups(examples, *args):
        groups_by_cycle[bool(calibration_clips)].update(example.clip.group for example in examples)
        return sample_crops(examples, *args)

    def record_calibration_clips(classifier, data, *args):
        calibration_clips.extend(data.calibration)
        return calibrate_classifier(classifier, data, *args)

    monkeypatch.setattr(batches, "sample_crops", record_sampled_groups)
    monkeypatch.setattr(loop, "calibrate_classifier", record_calibration_clips)
    model = hearabouts.train(scenes_manifest, epochs=10, settings=SMALL_SETTINGS)
    assert groups_by_cycle[1] - groups_by_cycle[0] == {clip.group for clip in calibration_clips} != set()
    assert safetensors.torch.load(model.artifacts.weights)["temperature"] == model.card.calibration.temperature


def test_export_reuses_cached_graph_only_for_same_layers_and_recomputes_damaged_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path))
    traced_modules, trace_graph = [], onnx_export.trace_graph
    recipe = hearabouts.load_recipe("baseline")
    windows = np.random.default_rng(0).random((2, 50, recipe.frontend.bands), np.float32)
    first, second = (build_classifier(recipe, 50, 3).eval() for _ in range(2))

    def record_trace(module, *args):
        traced_modules.append(module)
        return trace_graph(module, *args)

    def export_encoder(classifier):
        return onnx_export.export_classifier(classifier, windows, False, Job())[0]  # It verifies the outputs.

    monkeypatch.setattr(onnx_export, "trace_graph", record_trace)
    first_encoder, cached_encoder = export_encoder(first), export_encoder(second)
    assert len(traced_modules) == 1 and first_encoder != cached_encoder
    (entry,) = (tmp_path / "graphs").iterdir()
    assert entry.stat().st_size < len(first_encoder) / 10  # no weights
    entry.write_bytes(entry.read_bytes()[:-9])
    assert export_encoder(second) == cached_encoder and len(traced_modules) == 2
    second.scaling.config = replace(second.scaling.config, floor=0.5)
    assert export_encoder(second) != cached_encoder and len(traced_modules) == 3


def test_load_or_trace_graph_works_without_writable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path))
    monkeypatch.setattr("hearabouts.storage.files.os", SimpleNamespace(access=lambda *_: False, W_OK=0))
    graph = onnx.ModelProto(doc_string="traced")
    assert load_or_trace_graph(torch.nn.Identity(), None, lambda: graph, Job().cache) is graph


def test_verify_export_with_different_classifier_raises_error(model):
    frame_count = model.card.windowing.frames
    other_classifier = build_classifier(hearabouts.load_recipe(), frame_count, 5).eval()
    windows = np.ones((2, frame_count, 64), np.float32)
    with pytest.raises(ModelError, match="disagrees"):
        onnx_export.verify_export(other_classifier, model.artifacts.encoder, model.predictor.head, windows)


def test_train_keeping_best_epoch_reports_metrics_of_saved_weights(scenes_manifest, tmp_path):
    rows = [{**row, "split": row["split"].replace("test", "validation")} for row in read_manifest_rows(scenes_manifest)]
    settings = [*SMALL_SETTINGS, "precision=float32", "learning_rate=0.03"]
    model = hearabouts.train(write_manifest_rows(tmp_path / "m.csv", rows), "baseline", epochs=12, settings=settings)
    evaluation = hearabouts.evaluate(model, scenes_manifest)
    assert model.card.validation.accuracy == evaluation.accuracy
    assert model.card.validation.log_loss == pytest.approx(evaluation.log_loss, rel=1e-3)


@pytest.mark.parametrize(
    "network", [name for name, network in NETWORKS.items() if name not in ("patchwise", "pretrained")]
)
def test_train_supports_every_method_with_every_network(
    scenes_manifest, model, model_path, tmp_path, monkeypatch, network, stub_onnx_export
):
    """Only the last model is exported. Teachers are stubbed with `model`, since their methods are tested directly.

    `compact` stands for `patchwise`, whose heads and branches are the same.
    """
    monkeypatch.setattr(pipeline, "load_or_train_model", lambda *args: TrainingResult(model, 0))
    data = write_manifest_rows(
        tmp_path / "few.csv", [row for row in read_manifest_rows(scenes_manifest) if row["group"][-2:] in ("-0", "-1")]
    )
    settings = [*SMALL_SETTINGS, f"network={network}", "schedule.batch_size=4", "validation=0", "keep=last"]
    settings += ["blocks=1,1,1", "attention=se+cbam"] if network == "resnet" else []
    methods = [method for method in METHODS if method not in ("probe", "kd-pretrained")]
    weights_by_method = {}
    for method in reversed(methods):
        if method == methods[0]:
            stub_onnx_export.undo()
        teachers = [model_path] if method == "distil" else []
        trained_model = hearabouts.train(
            data, "lcnn", epochs=1, settings=[*settings, f"method={method}"], teachers=teachers
        )
        assert trained_model.card.settings["network"]["name"] == network
        assert trained_model.card.settings["method"]["name"] == method
        weights_by_method[method] = trained_model.artifacts.weights
    assert weights_by_method.pop("kd-mmd") == weights_by_method["kd-mcd"]
    assert len(set(weights_by_method.values())) == len(weights_by_method)


def test_distillation_from_teacher_with_other_frontend_learns_from_unlabeled_clips(
    scenes_manifest, model_path, tmp_path, stub_onnx_export
):
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["split"] == "train"]
    wrong_labels = dict(zip(labels := ["cafe", "park", "rain", "street", "tram"], labels[1:] + labels[:1], strict=True))
    # The few labels are all wrong, so only the teacher's logits can make the student accurate.
    rows = [{**row, "label": wrong_labels[row["label"]] * row["group"].endswith("-1")} for row in rows]
    settings = ["method=distil", "label_weight=0", "bands=32", "frontend.sample_rate=24000", "probability=0"]
    student = hearabouts.train(
        write_manifest_rows(tmp_path / "m.csv", rows), epochs=40, settings=settings, teachers=[model_path]
    )
    assert hearabouts.evaluate(student, scenes_manifest).devices["studio"].accuracy > 0.7
    assert student.card.settings["method"]["teachers"] == ["scenes.hear"]


def test_distillation_from_teacher_without_a_class_raises_error(scenes_manifest, model_path, tmp_path):
    rows = [{**row, "label": row["label"].replace("park", "beach")} for row in read_manifest_rows(scenes_manifest)]
    with pytest.raises(ModelError, match=r"scenes.hear: does not know beach"):
        hearabouts.train(write_manifest_rows(tmp_path / "m.csv", rows), teachers=[model_path])


@pytest.fixture
def four_device_manifest(scenes_manifest, tmp_path):
    """A manifest of training clips from four devices, in which the camera's clips have no labels."""
    rows = [
        {**row, "split": "train", "label": row["label"] * (row["device"] != "camera")}
        for row in read_manifest_rows(scenes_manifest)
    ]
    return write_manifest_rows(tmp_path / "four.csv", rows)


def test_kd_mcd_trains_one_teacher_per_target_and_reuses_them(four_device_manifest, fit_calls, stub_onnx_export):
    model = hearabouts.train(four_device_manifest, "kd-mcd", epochs=1, settings=SMALL_SETTINGS)
    devices_by_call = [sorted({example.clip.device for example in datasets[-1].examples}) for _, datasets in fit_calls]
    assert devices_by_call == [["camera", "phone", "watch"], ["camera"], ["phone"], ["watch"], list(model.card.devices)]
    assert model.card.parameters < 116_000
    fit_calls.clear()
    hearabouts.train(four_device_manifest, "kd-mcd", epochs=1, settings=[*SMALL_SETTINGS, "temperature=2"])
    assert [recipe.name for recipe, _ in fit_calls] == ["kd-mcd"]


def test_partition_training_data_selects_named_devices_and_hides_target_labels(four_device_manifest):
    recipe = hearabouts.load_recipe("mmd", ["source=Phone", "targets=watch", "target_labels=false"])
    training_data, ((source_clips, _), (target_clips, _)) = partition_training_data(
        prepare_training_data(hearabouts.load_dataset(four_device_manifest), None, recipe, 0, Job()), recipe
    )
    assert {clip.device for clip in source_clips + training_data.validation} == {"phone"}
    assert {(clip.device, clip.label) for clip in target_clips} == {("watch", None)}


@pytest.mark.parametrize("recipe", ["kd-mcd", "kd-mmd"])
def test_student_receives_no_hidden_label_or_device(four_device_manifest, tmp_path, recipe):
    recipe = hearabouts.load_recipe(recipe, ["source=studio", "targets=phone", "target_labels=false"])
    rows = read_manifest_rows(four_device_manifest)
    relabeled_rows = [row if row["device"] == "studio" else row | {"label": "beach"} for row in rows]
    training_data, relabeled_data = (
        partition_training_data(prepare_training_data(hearabouts.load_dataset(path), None, recipe, 0, Job()), recipe)[0]
        for path in (four_device_manifest, write_manifest_rows(tmp_path / "relabeled.csv", relabeled_rows))
    )
    assert {(clip.device, bool(clip.label)) for clip in training_data.train} == {("studio", True), ("phone", False)}
    assert {clip.device for clip in training_data.validation} == {"studio"}
    assert replace(relabeled_data, source=training_data.source) == training_data


@pytest.mark.parametrize("recipe", ["dann", "mmd", "mcd", "kd-mmd", "kd-mcd"])
def test_domain_adaptation_with_one_device_raises_error_with_remedy(scenes_manifest, tmp_path, recipe):
    rows = [{"file": row["file"], "label": row["label"]} for row in read_manifest_rows(scenes_manifest)]
    with pytest.raises(DataError, match=r"only one; list a second device's clips.*'device' column"):
        hearabouts.train(write_manifest_rows(tmp_path / "one.csv", rows), recipe)


def test_train_on_irregular_directory_succeeds_and_lists_bad_files(
    run_cli, park_audio_path, tmp_path, stub_onnx_export
):
    (tmp_path / "set/park").mkdir(parents=True)
    for index in range(8):
        shutil.copy(park_audio_path.with_name(f"park-{index}-studio.wav"), tmp_path / "set/park")
    write_audio(tmp_path / "set/hiss/long.wav", generate_noise(95))
    write_audio(tmp_path / "set/hiss/short.wav", generate_noise(0.3, seed=1))
    write_audio(tmp_path / "set/hiss/silent.wav", np.zeros(16_000))
    write_audio(tmp_path / "set/hiss/nan.wav", np.full(16_000, np.nan), subtype="FLOAT")
    result = run_cli("train", tmp_path / "set", "--out", tmp_path / "m.hear", "--epochs", "40")
    assert result.status == 1
    assert "nan.wav: NaN" in result.err
    assert "silent.wav: is digital silence" in result.err
    model = hearabouts.load(tmp_path / "m.hear")
    assert model.predict(generate_noise(2, seed=5), 16_000).label == "hiss"
    assert model.predict(*soundfile.read(park_audio_path)).label == "park"

    recipe = hearabouts.load_recipe()
    training_data = prepare_training_data(hearabouts.load_dataset(tmp_path / "set"), None, recipe, 0, Job())
    examples = split_into_examples(training_data.train, training_data, recipe.windows.seconds)
    assert sum(example.features.frame_count for example in examples if example.clip.name == "hiss/long.wav") == 95 * 50
    uniform_indices, balanced_indices = (
        EpochSampler(examples, balance_classes, [0]).get_indices(0, 1800) for balance_classes in (False, True)
    )
    assert set(Counter(uniform_indices).values()) == {100}
    assert Counter(examples[index].clip.label for index in balanced_indices) == {"hiss": 900, "park": 900}


def test_prepare_training_data_keeps_features_on_disk(tmp_path):
    for seed in range(4):
        write_audio(tmp_path / f"{seed % 2}/{seed}.wav", generate_noise(600, 8000, seed), 8000)
    recipe = hearabouts.load_recipe("default", ["frontend.sample_rate=8000", "hop_size=80", "bands=128", "seconds=1"])
    tracemalloc.start()
    training_data = prepare_training_data(hearabouts.load_dataset(tmp_path), None, recipe, 0, Job())
    examples = split_into_examples(training_data.train, training_data, recipe.windows.seconds)
    windowing = select_windowing(training_data, recipe)
    sample_crops(examples[:32], windowing, recipe.augmentation, np.random.default_rng(0))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < sum(example.features.read().nbytes for example in examples) / 5


def test_sample_crops_stretches_and_shifts_within_limits():
    recipe = hearabouts.load_recipe()
    ramps = np.add.outer(1000 * np.arange(1, 201), np.arange(64)).astype(np.float32)
    example = Example(None, 0, 4, SimpleNamespace(read=lambda: ramps, frontend=recipe.frontend))
    augmentation = Augmentation(time_stretch=0.5, band_shift=2)
    crops = sample_crops([example] * 300, Windowing(101, 101, False), augmentation, np.random.default_rng(0))[:, :, 30]
    speeds = (crops[:, -1] - crops[:, 0]) / 100_000
    assert (speeds.min(), speeds.max()) == pytest.approx((2**-0.5, 2**0.5), abs=0.03)
    assert set((crops % 1000).ravel()) == {28, 29, 30, 31, 32}


def test_sample_crops_with_swapped_silence_makes_silence_independent_of_class():
    recipe, rng = hearabouts.load_recipe(), np.random.default_rng(0)
    class_energies = [np.full((100, 64), level, np.float32) for level in (1, 2)]
    class_energies[0][30:] = 0
    class_indices = rng.integers(2, size=2000)
    examples = [
        Example(None, 0, 2, SimpleNamespace(read=energies.copy, frontend=recipe.frontend))
        for energies in class_energies
    ]
    crops = sample_crops(
        [examples[index] for index in class_indices], Windowing(100, 100, False), recipe.augmentation, rng
    )
    for index in range(2):
        assert set(np.unique(crops[class_indices == index])) == {0, index + 1}
        assert (crops[class_indices == index] == 0).mean() == pytest.approx(0.7 / 2, abs=0.04)


@pytest.mark.parametrize("recipe", ["default", "baseline"])
def test_train_on_padded_clips_excludes_silence_from_inputs(tmp_path, recipe, stub_onnx_export):
    for seed in range(8):
        padding_mask = np.arange(32_000) < 9000 if seed % 2 else 1
        write_audio(tmp_path / f"{seed % 2}/{seed}.wav", generate_noise(2, seed=seed) * padding_mask)
    model = hearabouts.train(tmp_path, recipe, epochs=1, settings=SMALL_SETTINGS)
    assert not model.card.windowing.keep_silence
    assert safetensors.torch.load(model.artifacts.weights)["scaling.mean"].min() > -12  # ln(floor) is -36 in baseline


def test_train_warns_when_device_is_confounded_with_class(scenes_manifest, tmp_path, caplog, stub_onnx_export):
    rows = [{**row, "device": row["label"]} for row in read_manifest_rows(scenes_manifest)]
    hearabouts.train(write_manifest_rows(tmp_path / "confounded.csv", rows), epochs=1, settings=SMALL_SETTINGS)
    assert "may learn the device" in caplog.text
