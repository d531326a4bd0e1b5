from pathlib import Path

import numpy as np
import pytest
from helpers import read_manifest_rows, write_audio, write_manifest_rows
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.calibration import calibration_curve

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.errors import DataError
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.metrics import compute_calibration_bins, compute_metrics


@given(st.integers(0, 999), st.integers(2, 6))
def test_compute_metrics_matches_scikit_learn(seed, class_count):
    rng, classes = np.random.default_rng(seed), tuple("abcdef"[:class_count])
    true_labels = [*classes, *rng.choice(classes, 40).tolist()]
    probabilities = rng.dirichlet(np.ones(class_count), len(true_labels))
    predicted_labels = [classes[index] for index in probabilities.argmax(1)]
    evaluation = compute_metrics(
        LabeledPredictions(
            "", "", classes, [Clip(Path(), "", label) for label in true_labels], predicted_labels, probabilities
        )
    )
    assert evaluation.accuracy == pytest.approx(metrics.accuracy_score(true_labels, predicted_labels))
    assert evaluation.macro_accuracy == pytest.approx(metrics.balanced_accuracy_score(true_labels, predicted_labels))
    assert evaluation.log_loss == pytest.approx(metrics.log_loss(true_labels, probabilities))
    matrix = metrics.confusion_matrix(true_labels, predicted_labels)
    assert evaluation.confused_pairs[0].count == np.triu(matrix + matrix.T, 1).max()
    confidence, accuracy, _ = compute_calibration_bins(probabilities.max(1), evaluation.outcomes.is_correct)
    np.testing.assert_allclose(
        (accuracy, confidence),
        calibration_curve(evaluation.outcomes.is_correct, probabilities.max(1), n_bins=10, strategy="uniform"),
    )


@pytest.mark.parametrize(
    ("is_multi_label", "true_label", "expected"),
    [(False, "(none)", {"(none)": 1}), (True, "bus;tram", {"bus": 1, "tram": 1})],
)
def test_compute_metrics_notes_each_clip_with_unknown_labels_once(is_multi_label, true_label, expected):
    clips, probabilities = [Clip(Path(), "", label) for label in ("owl", true_label)], np.array([[0.9, 0.1]] * 2)
    evaluation = compute_metrics(
        LabeledPredictions("", "", ("owl", "rain"), clips, ["owl"] * 2, probabilities, is_multi_label=is_multi_label)
    )
    assert evaluation.unknown_labels == expected
    assert evaluation.notes[0].startswith("Counted as wrong: 1 clip with a label")


def test_score_without_test_split_names_the_cause(tmp_path):
    (path := tmp_path / "clips.csv").write_text("file,label,split\na.wav,park,train\nb.wav,tram,validation\n")
    with pytest.raises(DataError, match="has no test split"):
        hearabouts.score(path, path)


def test_score_reproduces_published_dcase_results(reference_directory):
    evaluation = hearabouts.score(
        reference_directory / "tau2020_predictions/predictions.tsv", reference_directory / "tau2020", fold=1
    )
    assert (evaluation.clips, round(evaluation.log_loss, 3)) == (2968, 1.115)
    assert round(100 * evaluation.accuracy, 2) == round(100 * evaluation.macro_accuracy, 2) == 79.41
    device_percentages = [round(100 * score.accuracy, 2) for score in evaluation.devices.values()]
    assert device_percentages == [86.97, 78.12, 85.11, 80.91, 72.73, 80.30, 79.70, 76.36, 74.55]
    assert [pair.count for pair in evaluation.confused_pairs[:5]] == [80, 58, 56, 55, 48]
    assert evaluation.confused_pairs[0].labels == ("airport", "shopping_mall")
    assert evaluation.unseen_devices == ["s4", "s5", "s6"]
    assert "2 predictions" in evaluation.notes[0]


@pytest.mark.parametrize("output_format", ["dcase", "csv"])
def test_score_of_own_predictions_equals_evaluate(run_cli, model_path, scenes_manifest, tmp_path, output_format):
    assert (
        run_cli(
            "predict", model_path, scenes_manifest.parent, "--format", output_format, "--out", tmp_path / "predictions"
        ).status
        == 0
    )
    scored, evaluated = (
        hearabouts.score(tmp_path / "predictions", scenes_manifest),
        hearabouts.evaluate(model_path, scenes_manifest),
    )
    assert scored.confused_pairs == evaluated.confused_pairs
    for device, score in evaluated.devices.items():
        assert vars(scored.devices[device]) == pytest.approx(vars(score), rel=1e-3)
    assert scored.log_loss == pytest.approx(evaluated.log_loss, rel=1e-3)


@pytest.fixture
def manifest_path(tmp_path):
    (tmp_path / "manifest.csv").write_text("file,label\naudio/x/1.wav,park\naudio/y/1.wav,tram\n")
    return tmp_path / "manifest.csv"


def test_score_reads_headerless_dcase_2019_submission(manifest_path, tmp_path):
    (tmp_path / "predictions").write_text("x/1.wav\tPark\nC:\\data\\audio\\y\\1.wav\tbus\n")
    evaluation = hearabouts.score(tmp_path / "predictions", manifest_path)
    assert (evaluation.accuracy, evaluation.log_loss) == (0.5, None)


def test_score_does_not_renormalize_over_dataset_classes(manifest_path, tmp_path):
    (tmp_path / "predictions").write_text("file,label,park,tram,bus\nx/1.wav,park,.5,.1,.4\ny/1.wav,tram,.1,.5,.4\n")
    assert hearabouts.score(tmp_path / "predictions", manifest_path).log_loss == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x/1.wav\tpark\n", "no prediction for 1 test clip, such as audio/y/1.wav"),
        ("1.wav\tpark\n", "row 1: '1.wav' matches 2 files"),
        ("x/1.wav\tpark\ny/1.wav\tpark\nx/1.wav\ttram\n", "row 3: contradicts"),
        ("file,label,park,tram\nx/1.wav,park,1,0\ny/1.wav,park,nan,0\n", "row 3: park is 'nan'"),
    ],
)
def test_score_rejects_invalid_submission(manifest_path, tmp_path, content, cause):
    (tmp_path / "predictions").write_text(content)
    with pytest.raises(DataError, match=cause):
        hearabouts.score(tmp_path / "predictions", manifest_path)


def test_evaluate_counts_unknown_labels_silence_and_unreadable_files(model, park_audio_path, tmp_path):
    (tmp_path / "broken.wav").write_text("no")
    labels = {
        park_audio_path: "PARK",
        park_audio_path.with_name("park-7-studio.wav"): "beach",
        write_audio(tmp_path / "silent.wav", np.zeros(16_000)): "park",
        tmp_path / "broken.wav": "park",
    }
    evaluation = hearabouts.evaluate(
        model, write_manifest_rows(tmp_path / "m.csv", [{"file": file, "label": labels[file]} for file in labels])
    )
    assert (evaluation.clips, evaluation.accuracy, evaluation.unknown_labels) == (3, 1 / 3, {"beach": 1})
    assert "row 5" in evaluation.failures[0]
    assert np.isfinite(evaluation.log_loss)


def test_evaluate_notes_training_clips(model, scenes_manifest, tmp_path):
    def evaluate_splits(*split_names):
        rows = [row | {"split": "test"} for row in read_manifest_rows(scenes_manifest) if row["split"] in split_names]
        return hearabouts.evaluate(model, write_manifest_rows(tmp_path / "clips.csv", rows))

    mixed, held_out, training = evaluate_splits("train", "test"), evaluate_splits("test"), evaluate_splits("train")
    assert "trained on 60 of these 120 clips" in mixed.notes[0]
    assert not held_out.notes
    assert [result.is_on_training_clips for result in (mixed, held_out, training)] == [False, False, True]
    assert "is_on_training_clips" not in training.to_dict()
