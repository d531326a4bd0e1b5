import numpy as np
import pytest
from helpers import read_manifest_rows, write_audio, write_manifest_rows

import hearabouts
from hearabouts.data.synthetic import generate_ambience


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """A clip labelled park: 4 s of park, 2 s of rain, 2 s of zeros and a remainder. And 1 s of rain."""
    directory, rng = tmp_path_factory.mktemp("pieces"), np.random.default_rng(3)
    park, rain = (generate_ambience(scene, 4, 32_000, rng) for scene in ("park", "rain"))
    write_audio(directory / "long.wav", np.concatenate([park, rain[:64_000], np.zeros(64_000), rain[-32_000:]]), 32_000)
    write_audio(directory / "short.wav", rain[64_000:96_000], 32_000)
    rows = [{"file": "long.wav", "label": "park"}, {"file": "short.wav", "label": "rain"}]
    return write_manifest_rows(directory / "clips.csv", rows)


def test_clip_seconds_scores_each_whole_piece_with_sound(model, manifest):
    evaluation = hearabouts.evaluate(model, manifest, clip_seconds=2)
    outcomes = evaluation.outcomes
    assert [(clip.start, clip.end) for clip in outcomes.clips] == [(0, 2), (2, 4), (4, 6), (0, 1)]
    assert (outcomes.predicted_labels, evaluation.accuracy) == (["park", "park", "rain", "rain"], 0.75)
    assert len({clip.group for clip in outcomes.clips}) == 2  # The pieces of a clip are not independent.
    assert "scored whole: 1 clip" in evaluation.notes[0]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--clip-seconds", "2", "--min-accuracy", "0.75"], 0, ""),
        (["--clip-seconds", "2", "--min-accuracy", "0.76", "--json"], 1, "0.7500 is below --min-accuracy 0.76"),
        (["--min-accuracy", "80"], 2, "a fraction such as 0.8"),
        (["--clip-seconds", "0"], 2, "at least 0.25"),
        (["--clip-seconds", "nan"], 2, "at least 0.25"),
    ],
)
def test_evaluate_min_accuracy_sets_exit_status(run_cli, model_path, manifest, arguments, status, message):
    result = run_cli("evaluate", model_path, manifest, *arguments)
    assert (result.status, message in result.err) == (status, True)


def test_min_accuracy_fails_on_training_clips(run_cli, model_path, scenes_manifest, tmp_path):
    rows = [row | {"split": "test"} for row in read_manifest_rows(scenes_manifest) if row["split"] == "train"]
    result = run_cli("evaluate", model_path, write_manifest_rows(tmp_path / "clips.csv", rows), "--min-accuracy", "0.1")
    assert (result.status, "own training clips" in result.err) == (1, True)


def test_duration_curve_approaches_accuracy_of_pieces(model, scenes_manifest):
    from hearabouts.execution.job import Job
    from hearabouts.reports.duration_curve import measure_duration_curve

    evaluation = hearabouts.evaluate(model, scenes_manifest, clip_seconds=0.25)
    with Job() as job:
        accuracies = dict(measure_duration_curve(evaluation.outcomes, job).rows)
    assert list(accuracies) == [0.25, 0.5, 1]
    assert accuracies[0.25] == pytest.approx(evaluation.accuracy, abs=0.08)
    assert accuracies[1] == pytest.approx(hearabouts.evaluate(model, scenes_manifest, clip_seconds=1).accuracy)
