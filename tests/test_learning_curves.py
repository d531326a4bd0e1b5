import json
from statistics import fmean

import pytest
import torch
from helpers import SMALL_SETTINGS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import hearabouts
from hearabouts.errors import HearaboutsError, UsageError
from hearabouts.training import checkpoints
from hearabouts.training.callbacks import summarize_history

pytestmark = pytest.mark.usefixtures("stub_onnx_export")


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("recipe", "weights"),
    [("dann", {"label_loss": 1, "adversary_loss": 1}), ("mmd weight=3", {"label_loss": 1, "mmd": 3})],
)
def test_loss_equals_weighted_sum_of_reported_terms(scenes_manifest, recipe, weights):
    (name, *settings), history = recipe.split(), []
    model = hearabouts.train(
        scenes_manifest, name, epochs=3, settings=[*SMALL_SETTINGS, *settings], callbacks=[history.append]
    )
    assert [metrics["epoch"] for metrics in history] == [1, 2, 3]  # although a batch is larger than the data
    for metrics in history:
        assert metrics["loss"] == pytest.approx(
            sum(weight * metrics[term] for term, weight in weights.items()), rel=1e-5
        )
    assert max(metrics["validation_accuracy"] for metrics in history) == model.card.validation.accuracy


def test_metrics_log_has_teachers_then_student_and_matches_tensorboard(run_cli, scenes_manifest, tmp_path):
    options = [argument for setting in [*SMALL_SETTINGS, "batch_size=8"] for argument in ("--set", setting)]
    options += [
        "--metrics-log",
        tmp_path / "log.jsonl",
        "--tensorboard",
        tmp_path / "events",
        "--out",
        tmp_path / "m.hear",
    ]
    assert run_cli("train", scenes_manifest, "--recipe", "kd-mcd", "--epochs", 2, *options).status == 0
    history = read_log(tmp_path / "log.jsonl")
    assert [(metrics.get("teacher"), metrics["epoch"]) for metrics in history] == [(1, 1), (1, 2), (None, 1), (None, 2)]
    assert {"discrepancy", "source_loss", "target_loss", "validation_accuracy/studio"} <= history[0].keys()
    assert history[-1]["loss"] == pytest.approx((history[-1]["label_loss"] + history[-1]["teacher_loss"]) / 2)
    events = EventAccumulator(str(tmp_path / "events")).Reload().Tensors("teacher 1/discrepancy")
    assert [make_ndarray(event.tensor_proto).item() for event in events] == pytest.approx(
        [metrics["discrepancy"] for metrics in history[:2]]
    )
    assert run_cli("evaluate", tmp_path / "m.hear", scenes_manifest, "--html", tmp_path / "r.html").status == 0
    assert "teacher loss" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_loss_and_learning_rate_are_those_of_the_optimizer(scenes_manifest, monkeypatch):
    losses, rates, history, backward, step = [], [], [], torch.Tensor.backward, torch.optim.AdamW.step
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: (losses.append(loss.item()), backward(loss)))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: (rates.append(self.param_groups[0]["lr"]), step(self)))
    hearabouts.train(
        scenes_manifest,
        epochs=3,
        settings=[*SMALL_SETTINGS, "batch_size=20", "accelerator=cpu"],
        callbacks=[history.append],
    )
    assert [metrics["loss"] for metrics in history] == pytest.approx(
        [fmean(losses[end - 3 : end]) for end in (3, 6, 9)]
    )
    assert [(metrics["step"], metrics["learning_rate"]) for metrics in history] == [
        (end, rates[end - 1]) for end in (3, 6, 9)
    ]


def test_metrics_log_is_live_and_complete_after_resuming(scenes_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", True)
    path, expected = tmp_path / "log.jsonl", []
    options = {"epochs": 4, "settings": SMALL_SETTINGS}
    hearabouts.train(scenes_manifest, **options, callbacks=[expected.append])

    def interrupt(metrics):
        assert read_log(path)[-1] == metrics
        if metrics["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hearabouts.train(scenes_manifest, **options, metrics_log=path, callbacks=[interrupt])
    hearabouts.train(scenes_manifest, **options, metrics_log=path)
    assert read_log(path) == expected


def test_metrics_log_keeps_other_files_and_survives_failed_start(scenes_manifest, tmp_path):
    (path := tmp_path / "notes.jsonl").write_text("mine")
    for options, message in [
        ({}, "not written by hearabouts"),
        ({"overwrite": True, "fold": "none"}, "no fold"),
        ({"overwrite": True, "out": path}, "both the model and"),
    ]:
        with pytest.raises(HearaboutsError, match=message):
            hearabouts.train(scenes_manifest, metrics_log=path, **options)
    assert path.read_text() == "mine"
    with pytest.raises(UsageError, match="list of functions"):
        hearabouts.train(scenes_manifest, callbacks=print)


def test_summarize_history_averages_to_bounded_size():
    curve = summarize_history([{"epoch": epoch, "step": 2 * epoch, "loss": epoch} for epoch in range(1, 301)])
    assert (len(curve), curve[0], curve[-1]) == (
        100,
        {"epoch": 3, "step": 6, "loss": 2},
        {"epoch": 300, "step": 600, "loss": 299},
    )
