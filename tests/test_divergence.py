import numpy as np
import pytest
import torch
from helpers import SMALL_SETTINGS

import hearabouts
from hearabouts.errors import HearaboutsError
from hearabouts.storage.cache import get_default_cache
from hearabouts.training import checkpoints, onnx_export


@pytest.mark.parametrize(
    ("recipe", "settings", "expected_message"),
    [
        ("default", ["learning_rate=1e6"], r"the loss .* schedule\.learning_rate \(now 1e\+06\)$"),
        ("default", ["weight_decay=1e6"], r"schedule\.weight_decay \(now 1e\+06\)"),
        ("baseline", ["learning_rate=1e6", "epochs=1"], r"a logit .* schedule\.learning_rate"),  # a single step
    ],
)
def test_train_reports_divergence_and_leaves_no_checkpoint(
    scenes_manifest, monkeypatch, recipe, settings, expected_message
):
    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", True)
    checkpoint_directory = get_default_cache().directory / "checkpoints"
    initial_paths = set(checkpoint_directory.glob("*.pt"))
    with pytest.raises(HearaboutsError, match=f"training diverged: .*{expected_message}"):
        hearabouts.train(scenes_manifest, recipe, settings=[*SMALL_SETTINGS, *settings])
    assert set(checkpoint_directory.glob("*.pt")) <= initial_paths


@pytest.mark.parametrize("gain", [1e9, np.inf])
def test_verify_export_with_unstable_weights_reports_divergence(gain):
    starter = hearabouts.load("starter")
    windows = np.ones((2, starter.card.windowing.frames, starter.card.frontend.bands), np.float32)

    def classify_energies(energies):
        return torch.sin(gain * energies[:, 0, : len(starter.classes)]), energies[:, 0]

    with pytest.raises(HearaboutsError, match=r"unstable; lower schedule\.learning_rate"):
        onnx_export.verify_export(classify_energies, starter.artifacts.encoder, starter.predictor.head, windows)
