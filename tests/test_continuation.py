import json
import logging
from copy import replace

import numpy as np
import pytest
import torch
from helpers import read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.errors import DataError, UsageError
from hearabouts.nn import load_module


@pytest.fixture
def relabeled_manifest(scenes_manifest, tmp_path):
    """The phone's clips alone, with `tram` renamed to a new class that sorts first."""
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["device"] == "phone"]
    rows = [row | {"label": row["label"].replace("tram", "bus"), "split": "train"} for row in rows]
    return write_manifest_rows(tmp_path / "phone.csv", rows)


def test_init_from_copies_weights_by_class_name(model, relabeled_manifest, scenes_manifest, stub_onnx_export, caplog):
    with caplog.at_level(logging.WARNING):
        new_model = hearabouts.train(relabeled_manifest, init_from=model, epochs=1, settings=["learning_rate=1e-9"])
    assert "will not know tram" in caplog.text
    assert new_model.classes == ("bus", *model.classes[:-1])
    expected, actual = (dict(load_module(each).named_parameters()) for each in (model, new_model))
    for name, tensor in expected.items():
        is_head = name.startswith("heads.")
        torch.testing.assert_close(actual[name][1:] if is_head else actual[name], tensor[:-1] if is_head else tensor)
    assert (new_model.card.initialized_from, set(new_model.card.devices)) == (model.digest, {"phone", "studio"})
    # The studio's clips are not in the new data, but the weights were trained on them.
    rows = [row | {"split": "test"} for row in read_manifest_rows(scenes_manifest) if row["split"] == "train"]
    assert hearabouts.evaluate(new_model, write_manifest_rows(relabeled_manifest, rows)).is_on_training_clips


def test_init_from_keeps_accuracy_and_does_not_calibrate_on_earlier_training_clips(
    model, scenes_manifest, stub_onnx_export
):
    new_model, fresh_model = (hearabouts.train(scenes_manifest, init_from=each, epochs=1) for each in (model, None))
    accuracy, new_accuracy, fresh_accuracy = (
        hearabouts.evaluate(each, scenes_manifest).accuracy for each in (model, new_model, fresh_model)
    )
    assert new_accuracy > max(accuracy - 0.05, fresh_accuracy + 0.2)
    assert new_model.card.calibration == model.card.calibration


def test_init_from_does_not_keep_softmax_temperature_for_multi_label_data(
    model, scenes_manifest, tmp_path, stub_onnx_export, caplog
):
    rows = [row | {"label": row["label"].replace("tram", "tram;rain")} for row in read_manifest_rows(scenes_manifest)]
    stub_onnx_export.setattr("hearabouts.training.packaging.build_model", lambda result, *_: result.state)
    state = hearabouts.train(write_manifest_rows(tmp_path / "m.csv", rows), init_from=model, epochs=1)
    assert (state.calibration, "not calibrated" in caplog.text) == (None, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"recipe": "baseline"}, "frontend differs"), ({"settings": ["texture_width=8"]}, "sizes differ")],
)
def test_init_from_with_another_network_is_refused(model, scenes_manifest, options, message):
    with pytest.raises(UsageError, match=message):
        hearabouts.train(scenes_manifest, init_from=model, **options)


def test_init_from_never_replaces_its_model(run_cli, model_path, scenes_manifest):
    result = run_cli("train", scenes_manifest, "--init-from", model_path, "--out", model_path)
    assert (result.status, "is also an input" in result.err) == (1, True)


def test_compare_scores_saved_models_as_evaluate_does(
    run_cli, model_path, baseline_model, scenes_manifest, tmp_path, in_process_workers
):
    baseline_model.save(old_path := tmp_path / "old.hear")
    result = run_cli("compare", scenes_manifest, "--model", old_path, model_path, "--out", tmp_path / "out")
    assert result.status == 0, result.err
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["columns"]["(unseen)"] == ["camera", "watch"]
    for row, path in zip(results["rows"], (old_path, model_path), strict=True):
        expected = hearabouts.evaluate(path, scenes_manifest).accuracy
        assert (row["recipe"], row["accuracy"]["(all)"]["value"]) == (str(path), pytest.approx(expected))
    assert not (tmp_path / "out/models").exists()


def test_compare_refuses_a_saved_model_on_its_training_clips(model, scenes_manifest, tmp_path, in_process_workers):
    rows = [row | {"split": "test"} for row in read_manifest_rows(scenes_manifest) if row["split"] == "train"]
    with pytest.raises(DataError, match="was trained on the clips to score"):
        hearabouts.compare(write_manifest_rows(tmp_path / "clips.csv", rows), [model], tmp_path / "out")


def test_info_differs_between_models_with_equal_cards(run_cli, model, tmp_path):
    head = replace(model.predictor.head, bias=np.roll(model.predictor.head.bias, 1))
    texts = set()
    for artifacts in (model.artifacts, replace(model.artifacts, head=head.to_safetensors())):
        hearabouts.Model(artifacts).save(tmp_path / "model.hear")
        texts.add(text := run_cli("info", tmp_path / "model.hear").out)
        assert f"digest      {artifacts.compute_digest()}" in text
        assert "learning_rate=0.004" in text
    assert len(texts) == 2
