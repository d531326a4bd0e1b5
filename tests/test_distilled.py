"""The `distilled` recipe, whose teacher receives the student's augmented batches."""

from collections import Counter
from copy import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.encoders import yamnet
from hearabouts.execution.job import Job
from hearabouts.nn.scaling import InputScaling
from hearabouts.training.examples import EpochSampler, Example
from hearabouts.training.methods.distillation import KdPretrained
from hearabouts.training.online_teacher import OnlineTeacher
from hearabouts.training.recipes.builtin import RECIPES


@pytest.fixture
def short_teacher_schedule(yamnet_directory, monkeypatch):
    recipe = RECIPES["pretrained"]
    monkeypatch.setitem(RECIPES, "pretrained", replace(recipe, schedule=replace(recipe.schedule, effort=0.1)))


def test_train_distilled_learns_from_teacher_on_own_inputs_and_from_unlabeled_clips(
    short_teacher_schedule, scenes_manifest, tmp_path, monkeypatch, stub_onnx_export
):
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["split"] == "train"]
    rows = [{**row, "label": row["label"] * (row["group"][-2:] in ("-0", "-1", "-2"))} for row in rows]
    teachers, last_energies, errors = [], [], []
    build_teacher, scale, update = KdPretrained.build_online_teacher, InputScaling.forward, KdPretrained.update

    def record_teacher(method, models, job):
        teachers.extend(models)
        return build_teacher(method, models, job)

    def record_energies(scaling, energies):
        last_energies[:] = [energies]
        return scale(scaling, energies)

    def check_teacher_logits(method, batches, learner):
        expected = teachers[0].predictor.predict_clip([last_energies[0][-1].numpy()]).logits
        errors.append(np.abs(batches[0].teacher_logits[-1].numpy() - expected).max())
        update(method, batches, learner)

    monkeypatch.setattr(KdPretrained, "build_online_teacher", record_teacher)
    monkeypatch.setattr(InputScaling, "forward", record_energies)
    monkeypatch.setattr(KdPretrained, "update", check_teacher_logits)
    settings = ["label_weight=0", "seconds=0.6", "calibrate=false"]
    model = hearabouts.train(write_manifest_rows(tmp_path / "m.csv", rows), "distilled", epochs=60, settings=settings)
    assert max(errors) < 1e-2
    assert teachers[0].card.training_clips < model.card.training_clips == len(rows)
    assert hearabouts.evaluate(model, scenes_manifest).accuracy > 0.75


def test_init_from_distilled_on_shorter_clips_gives_teacher_same_windows(
    short_teacher_schedule, scenes_manifest, tmp_path, stub_onnx_export
):
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["group"][-2:] in ("-0", "-1")]
    manifest = write_manifest_rows(tmp_path / "m.csv", [row | {"start": 0, "end": 0.4} for row in rows])
    # Only the weights, the settings and the windows matter, so the initial model needs no teacher.
    settings = ["seconds=0.6", "calibrate=false"]
    model = hearabouts.train(scenes_manifest, "distilled", epochs=1, settings=[*settings, "method=supervised"])
    new_model = hearabouts.train(manifest, "distilled", init_from=model, epochs=1, settings=settings)
    assert new_model.card.windowing == model.card.windowing


@pytest.mark.parametrize("probability", [0, 0.5, 1])
def test_mix_crops_adds_power_in_proportion_to_labels(probability):
    model = SimpleNamespace(card=SimpleNamespace(frontend=yamnet.FAST_FRONTEND))
    labels = np.eye(4, dtype=np.float32)[np.arange(400) % 4]
    crops = labels[:, None] * np.geomspace(1e-6, 1e6, 400, dtype=np.float32)[:, None, None]  # one band for each class
    mixtures, mixed_labels = OnlineTeacher(model, probability, 1, Job()).mix_crops(
        crops, labels, np.random.default_rng(0)
    )
    np.testing.assert_allclose(mixtures[:, 0] ** 2 / 4, mixed_labels, atol=1e-5)
    assert np.mean(mixed_labels.max(1) < 1) == pytest.approx(probability, abs=0.07)


@pytest.mark.parametrize(("unlabeled_count", "expected_fraction"), [(10, 0.2), (400, 0.5)])
def test_balanced_sampler_gives_unlabeled_examples_their_share_up_to_half(unlabeled_count, expected_fraction, tmp_path):
    labels = ["a"] * 30 + ["b"] * 5 + ["c"] * 5 + [None] * unlabeled_count
    examples = [
        Example(Clip(tmp_path / str(index), str(index), label=label), 0, 1, None) for index, label in enumerate(labels)
    ]
    counts = Counter(labels[index] for index in EpochSampler(examples, True, [0]).get_indices(0, 4400))
    expected = dict.fromkeys("abc", (1 - expected_fraction) / 3) | {None: expected_fraction}
    assert {label: count / 4400 for label, count in counts.items()} == pytest.approx(expected, abs=0.01)
