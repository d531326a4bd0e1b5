"""The loss of every step of short trainings, which changes with the arithmetic or the order of random draws."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest

import hearabouts

torch = pytest.importorskip("torch")

LOSSES_PATH = Path(__file__).parent / "fixtures" / "training_losses.json"
RELATIVE_TOLERANCE = 1e-3
COMMON_SETTINGS = ["schedule.accelerator=cpu", "schedule.precision=float32", "schedule.storage=float32"]
SMALL_SETTINGS = ["frontend.bands=16", "windows.seconds=0.5", "schedule.batch_size=16", "method.target_batch_size=8"]
TRAININGS = {
    "default": {"epochs": 8, "settings": COMMON_SETTINGS},
    "dann": {"epochs": 7, "settings": COMMON_SETTINGS + SMALL_SETTINGS},
    "kd-mcd": {"epochs": 2, "settings": COMMON_SETTINGS + SMALL_SETTINGS[:-1]},
}


def record_training(manifest_path, recipe_name, seed=0):
    """Train `recipe_name`, and return the loss of each backward pass and the card's fitted values."""
    losses, original_backward = [], torch.Tensor.backward

    def record_backward(loss, *args, **kwargs):
        losses.append(loss.item())
        return original_backward(loss, *args, **kwargs)

    with patch.object(torch.Tensor, "backward", record_backward):
        info = hearabouts.train(manifest_path, recipe_name, seed=seed, **TRAININGS[recipe_name]).info()
    return {"losses": losses, "calibration": info["calibration"], "validation": info["validation"]}


@pytest.mark.parametrize("recipe_name", TRAININGS)
def test_train_reproduces_recorded_losses(recipe_name, scenes_manifest, stub_onnx_export):
    result, expected = record_training(scenes_manifest, recipe_name), json.loads(LOSSES_PATH.read_bytes())[recipe_name]
    assert result["losses"] == pytest.approx(expected["losses"], rel=RELATIVE_TOLERANCE)
    for section in ("calibration", "validation"):
        assert (result[section] or {}) == pytest.approx(expected[section] or {}, rel=RELATIVE_TOLERANCE)
