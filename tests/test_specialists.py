"""A general model and a specialist for each known device, in one file."""

import json
import zipfile
from copy import replace

import numpy as np
import pytest
from helpers import SMALL_SETTINGS, read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.errors import DataError, ModelError, UsageError


@pytest.fixture(scope="module")
def specialized_path(model, tmp_path_factory):
    """Its specialist for `Camera` always predicts tram."""
    head = model.predictor.head
    tram_head = replace(head, bias=head.bias + np.float32([0, 0, 0, 0, 1000]))
    artifacts = model.artifacts.add_specialist("Camera", replace(model.artifacts, head=tram_head.to_safetensors()))
    hearabouts.Model(artifacts).save(path := tmp_path_factory.mktemp("specialists") / "model.hear")
    return path


def test_specialist_stores_only_members_that_differ(specialized_path):
    with zipfile.ZipFile(specialized_path) as archive:
        assert [name for name in archive.namelist() if "/" in name] == [
            "specialists/0/card.json",
            "specialists/0/head.safetensors",
        ]


@pytest.mark.parametrize("has_segments", [False, True])
def test_manifest_selects_specialist_and_other_devices_are_unchanged(
    model, specialized_path, scenes_manifest, tmp_path, has_segments
):
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["split"] == "test"][:12]
    manifest = write_manifest_rows(
        tmp_path / "m.csv", [row | ({"start": 0, "end": 1} if has_segments else {}) for row in rows]
    )
    specialized_model = hearabouts.load(specialized_path)
    predictions = list(specialized_model.predict_files(manifest, closed_set=True))
    for row, prediction, original in zip(
        rows, predictions, model.predict_files(manifest, closed_set=True), strict=True
    ):
        assert prediction.label == "tram" if row["device"] == "camera" else prediction == original
    evaluation = hearabouts.evaluate(specialized_model, manifest)
    assert (evaluation.outcomes.predicted_labels, evaluation.unseen_devices) == (
        [item.label for item in predictions],
        ["watch"],
    )


@pytest.mark.parametrize(
    ("options", "expected_label", "expected_message"),
    [
        (["--recording-device", "camera "], "tram", ""),
        (["--recording-device", "camra"], "park", "only for Camera"),
        ([], "park", "general model"),
    ],
)
def test_predict_recording_device_selects_specialist(
    run_cli, specialized_path, park_audio_path, options, expected_label, expected_message
):
    result = run_cli("predict", specialized_path, park_audio_path, "--format", "jsonl", "--closed-set", *options)
    assert (json.loads(result.out)["label"], expected_message in result.err) == (expected_label, True)


def test_load_rejects_specialist_with_other_classes(model, tmp_path):
    specialist = replace(model.artifacts, card=replace(model.card, classes=model.classes[::-1]))
    with pytest.raises(ModelError, match="other classes"):
        hearabouts.Model(model.artifacts.add_specialist("a", specialist))


def test_train_specialists_keeps_general_model_and_fits_each_device(scenes_manifest, stub_onnx_export):
    history, settings = [], [*SMALL_SETTINGS, "batch_size=16"]
    general = hearabouts.train(scenes_manifest, epochs=6, settings=settings)
    model = hearabouts.train(
        scenes_manifest, epochs=6, settings=[*settings, "specialists=true"], callbacks=[history.append]
    )
    assert (model.artifacts.weights, model.card.specialists) == (general.artifacts.weights, ("phone", "studio"))
    assert [metrics.get("specialist") for metrics in history] == [None] * 6 + [1, 1, 2, 2]
    specialists = list(map(model.select_specialist, model.card.specialists))
    assert [specialist.card.adapted.clips for specialist in specialists] == [15, 45]
    assert len({candidate.artifacts.weights for candidate in (model, *specialists)}) == 3


def test_specialists_need_named_devices(model, scenes_manifest, tmp_path):
    manifest = write_manifest_rows(
        tmp_path / "m.csv", [row | {"device": ""} for row in read_manifest_rows(scenes_manifest)]
    )
    with pytest.raises(DataError, match="no named device"):
        hearabouts.train(manifest, settings=["specialists=true"])
    with pytest.raises(UsageError, match="--device"):
        hearabouts.adapt(model, manifest, specialist=True)


def test_adapt_specialist_changes_only_its_device(
    run_cli, model, specialized_path, scenes_manifest, park_audio_path, tmp_path
):
    swapped_labels = {"park": "rain", "rain": "park"}
    rows = [
        row | {"label": swapped_labels.get(row["label"], row["label"])}
        for row in read_manifest_rows(scenes_manifest)
        if row["device"] == "studio"
    ]
    manifest, out = write_manifest_rows(tmp_path / "m.csv", rows), tmp_path / "new.hear"
    result = run_cli("adapt", specialized_path, manifest, "--specialist", "--accelerator", "cpu", "--out", out)
    assert (result.status, "may have lost" in result.err) == (0, False)
    adapted_model, expected = hearabouts.load(out), model.predict(park_audio_path)
    assert (adapted_model.card.specialists, adapted_model.predict(park_audio_path)) == (("Camera", "studio"), expected)
    assert (
        adapted_model.predict(park_audio_path, recording_device="studio").probabilities["rain"]
        > 2 * expected.probabilities["rain"]
    )
