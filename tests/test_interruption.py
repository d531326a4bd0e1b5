import logging
from types import SimpleNamespace

import pytest
from helpers import SMALL_SETTINGS, read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.storage.cache import get_default_cache
from hearabouts.training import checkpoints
from hearabouts.training.learner import Learner


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", True)
    caplog.set_level(logging.INFO, "hearabouts")


@pytest.fixture
def step_counter(monkeypatch):
    """Counts the training steps in `count`, and raises `KeyboardInterrupt` at each step in `interrupt_at`."""
    counter, update_learning_rate = SimpleNamespace(count=0, interrupt_at=()), Learner.update_learning_rate

    def count_step(learner, cycle_fraction):
        counter.count += 1
        if counter.count in counter.interrupt_at:
            raise KeyboardInterrupt
        update_learning_rate(learner, cycle_fraction)

    monkeypatch.setattr(Learner, "update_learning_rate", count_step)
    return counter


@pytest.mark.parametrize("recipe", ["default", "mcd", "kd-mmd"])
def test_train_resumed_after_interruption_gives_same_model(
    scenes_manifest, step_counter, tmp_path, monkeypatch, recipe, stub_onnx_export
):
    settings = [*SMALL_SETTINGS, "schedule.batch_size=16"]
    expected = hearabouts.train(scenes_manifest, recipe, epochs=4, settings=settings)
    monkeypatch.setenv("HEARABOUTS_CACHE", str(tmp_path / "second"))
    total_step_count, step_counter.count = step_counter.count, 0
    step_counter.interrupt_at = (3, total_step_count - 2)
    for _ in step_counter.interrupt_at:
        with pytest.raises(KeyboardInterrupt):
            hearabouts.train(scenes_manifest, recipe, epochs=4, settings=settings)
    resumed = hearabouts.train(scenes_manifest, recipe, epochs=4, settings=settings)
    assert (resumed.card, resumed.artifacts.weights) == (expected.card, expected.artifacts.weights)
    assert repr(resumed.card) == repr(expected.card)  # 1 equals 1.0, but the files would differ.
    assert step_counter.count == total_step_count + 2
    assert not list(tmp_path.glob("*/checkpoints/*"))


@pytest.mark.parametrize("change", ["data", "settings", "damage"])
def test_train_with_stale_or_damaged_checkpoint_restarts_and_logs_it(
    scenes_manifest, step_counter, tmp_path, caplog, change, stub_onnx_export
):
    data = write_manifest_rows(tmp_path / "m.csv", read_manifest_rows(scenes_manifest))
    step_counter.interrupt_at = (3,)
    with pytest.raises(KeyboardInterrupt):
        hearabouts.train(data, epochs=2, settings=SMALL_SETTINGS)
    if change == "data":
        write_manifest_rows(data, read_manifest_rows(scenes_manifest)[1:])
    elif change == "damage":
        (checkpoint_path,) = tmp_path.glob("cache/checkpoints/*.pt")
        content = checkpoint_path.read_bytes()
        checkpoint_path.write_bytes(content[:90_000] + bytes(100) + content[90_100:])
    hearabouts.train(data, epochs=2, settings=[*SMALL_SETTINGS, f"masks={0.1 if change == 'settings' else 0.2}"])
    assert "starts afresh" in caplog.text
    assert step_counter.count == 3 + 4


def test_train_with_full_disk_at_save_reports_error_and_keeps_checkpoint(
    run_cli, scenes_manifest, step_counter, tmp_path, stub_onnx_export
):
    def raise_disk_full(path, artifacts, *, overwrite):
        raise OSError(28, "No space left on device", str(path))

    command = ("train", scenes_manifest, "--epochs", "2", "--out", tmp_path / "m.hear")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hearabouts.inference.model_file.write_model_file", raise_disk_full)
        result = run_cli(*command)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "m.hear: No space left" in result.err
    step_count = step_counter.count
    assert (run_cli(*command).status, step_counter.count) == (0, step_count)


def test_unwritable_checkpoint_warns_once_and_does_not_raise(tmp_path, caplog):
    (tmp_path / "cache").touch()
    checkpoint = checkpoints.Checkpoint(get_default_cache(), "0" * 32, "data")
    assert checkpoint.load_state() is None
    checkpoint.save_state({"step": 1})
    checkpoint.save_state({"step": 2})
    checkpoint.discard()
    assert caplog.text.count("HEARABOUTS_CACHE") == 1
