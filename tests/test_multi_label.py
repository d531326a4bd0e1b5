"""Models that give several labels at once: those that users train, and `sounds`."""

import csv
import io
import json
from copy import replace

import numpy as np
import onnxruntime
import pytest
from helpers import write_audio, write_manifest_rows
from sklearn.metrics import average_precision_score, precision_score, recall_score

import hearabouts
from hearabouts.data.synthetic import generate_ambience
from hearabouts.encoders import yamnet
from hearabouts.execution.job import Job
from hearabouts.frontend.filters import compute_band_centers
from hearabouts.frontend.mel import iter_mel_energies
from hearabouts.inference.occlusion import compute_evidence

SAMPLE_RATE = 32_000
CLASSES = ("high", "low")


def generate_mixture(labels, seconds, rng):
    """Noise, with chirps in a high band for `high` and pulses in a low one for `low`."""
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE + rng.random()
    high = np.sin(2 * np.pi * (rng.uniform(4000, 5000) * times + 20 * np.sin(2 * np.pi * 9 * times)))
    low = np.sin(2 * np.pi * rng.uniform(500, 700) * times) * (np.sin(2 * np.pi * 6 * times) > 0)
    return rng.normal(0, 0.03, len(times)) + 0.1 * (("high" in labels) * high + ("low" in labels) * low)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    directory, rng, rows = tmp_path_factory.mktemp("mixtures"), np.random.default_rng(0), []
    for index, label in enumerate(["high", "low", "low;high", "(none)"] * 12):
        write_audio(directory / f"{index}.wav", generate_mixture(label, 1, rng), SAMPLE_RATE)
        rows.append(
            {"file": f"{index}.wav", "label": label, "group": index, "split": "train" if index < 32 else "test"}
        )
    return write_manifest_rows(directory / "meta.csv", rows)


@pytest.fixture(scope="module")
def trained_path(manifest):
    hearabouts.train(manifest, epochs=150, settings=["windows.seconds=0.5"], out=(path := manifest.with_name("m.hear")))
    return path


@pytest.fixture(scope="module")
def export_path(trained_path):
    hearabouts.export(trained_path, path := trained_path.with_suffix(".onnx"))
    return path


@pytest.fixture(scope="module")
def recording_path(tmp_path_factory):
    rng = np.random.default_rng(1)
    samples = np.concatenate([generate_mixture(label, 3, rng) for label in ("high", "high;low", "low", "")])
    return write_audio(tmp_path_factory.mktemp("long") / "walk.wav", samples, SAMPLE_RATE)


def test_evaluate_multi_label_matches_sklearn(trained_path, manifest, run_cli, tmp_path):
    model, clips = hearabouts.load(trained_path), hearabouts.load_dataset(manifest).split().test
    probabilities = np.array([list(model.predict(clip.file).probabilities.values()) for clip in clips])
    targets = np.array([[name in clip.labels for name in CLASSES] for clip in clips])
    result = json.loads(run_cli("evaluate", trained_path, manifest, "--json", "--html", tmp_path / "r.html").out)
    for name, is_true, scores in zip(CLASSES, targets.T, probabilities.T, strict=True):
        assert [result["classes"][name][key] for key in ("precision", "recall", "average_precision")] == pytest.approx(
            [
                precision_score(is_true, scores >= 0.5),
                recall_score(is_true, scores >= 0.5),
                average_precision_score(is_true, scores),
            ]
        )
    assert result["accuracy"] == ((probabilities >= 0.5) == targets).all(1).mean() > 0.8
    assert "Precision and recall of each class" in (tmp_path / "r.html").read_text()


def test_multi_label_formats_give_each_class_its_time(trained_path, recording_path, run_cli, tmp_path):
    def read_rows(output_format, **options):
        output = run_cli("predict", trained_path, recording_path, "--timeline", "--format", output_format).out
        return list(csv.DictReader(io.StringIO(output), **options))

    segments_by_format = [
        [(row["start"], row["end"], row["labels"]) for row in read_rows("csv")],
        [tuple(row.values()) for row in read_rows("audacity", delimiter="\t", fieldnames="abc")],
        [(row["Begin Time (s)"], row["End Time (s)"], row["Annotation"]) for row in read_rows("raven", delimiter="\t")],
    ]
    times = np.arange(0.25, 12, 0.5)
    for segments in segments_by_format:
        for name, (first, last) in {"high": (0, 6), "low": (3, 9)}.items():
            ranges = [(float(start), float(end)) for start, end, labels in segments if name in labels]
            is_labeled = [any(start < time < end for start, end in ranges) for time in times]
            assert np.mean(is_labeled == ((first < times) & (times < last))) > 0.8
    assert run_cli("predict", trained_path, recording_path, "--plot", tmp_path / "p.png").status == 0


def test_export_multi_label_gives_independent_probabilities(export_path):
    samples = generate_mixture("high;low", 2, np.random.default_rng(2)).astype(np.float32)
    session = onnxruntime.InferenceSession(export_path)
    assert session.run(["probabilities"], {session.get_inputs()[0].name: samples})[0].min() > 0.5
    assert sorted(hearabouts.load(export_path).predict(samples, SAMPLE_RATE, closed_set=True).labels) == list(CLASSES)


def test_evidence_for_multi_label_class_is_in_its_own_bands(trained_path, export_path):
    def explain_high_class(model):
        samples = generate_mixture("high;low", 0.5, np.random.default_rng(2)).astype(np.float32)
        energies = np.concatenate(list(iter_mel_energies([samples], model.card.frontend)))
        return compute_evidence(model.predictor, energies[: model.card.windowing.frames], 0, Job(), 1)[0]

    model = hearabouts.load(trained_path)
    evidence = explain_high_class(model)
    assert set(evidence.argsort()[-2:]) == {4, 5}  # the groups of bands on either side of 4.5 kHz
    np.testing.assert_allclose(explain_high_class(hearabouts.load(export_path)), evidence, atol=0.01)
    head = model.predictor.head
    only_high = replace(
        model.artifacts,
        card=replace(model.card, classes=("high",)),
        head=replace(head, weight=head.weight[:, :1], bias=head.bias[:1]).to_safetensors(),
    )
    np.testing.assert_allclose(explain_high_class(hearabouts.Model(only_high)), evidence, atol=1e-6)


def test_survey_with_export_equals_survey_with_its_model(export_path, trained_path, recording_path):
    surveys = (hearabouts.summarize_recordings(path, recording_path) for path in (export_path, trained_path))
    actual, expected = ([row.seconds for row in survey.durations] for survey in surveys)
    assert actual == pytest.approx(expected, abs=0.6) and min(expected) > 1


def test_single_label_commands_refuse_multi_label(trained_path, manifest, run_cli, tmp_path):
    for arguments, cause in (
        (["train", manifest, "--recipe", "mcd", "--out", tmp_path / "m.hear"], "needs one class for each clip"),
        (["adapt", trained_path, manifest, "--out", tmp_path / "m.hear"], "several labels at once"),
        (["score", manifest, manifest], "several labels or none"),
    ):
        result = run_cli(*arguments)
        assert result.status and cause in result.err


def test_train_pretrained_on_complete_annotations_finds_one_class(yamnet_directory, recording_path, tmp_path):
    rng = np.random.default_rng(3)
    for index in range(4):
        samples = np.concatenate([generate_mixture(label, 2, rng) for label in ("", "low;high", "high", "low")])
        write_audio(tmp_path / f"{index}.wav", samples, SAMPLE_RATE)
        (tmp_path / f"{index}.txt").write_text("2\t6\towl\n")
    with pytest.raises(hearabouts.HearaboutsError, match="--complete-annotations"):
        hearabouts.train(tmp_path, "pretrained")
    dataset = hearabouts.load_dataset(tmp_path, complete_annotations=True)
    model = hearabouts.train(dataset, "pretrained", epochs=96, settings=["windows.seconds=1"])
    is_owl = [window.probabilities["owl"] >= 0.5 for window in model.windows(recording_path)]
    assert all(is_owl[:11]) and not any(is_owl[12:])


def test_sounds_scores_match_litert(yamnet_directory, tmp_path):
    """The oracle is Google's own model, on sound whose spectrum the normalization hardly changes."""
    interpreter_module = pytest.importorskip("ai_edge_litert.interpreter")
    names = ["Rain", "Bird", "White noise", "Water", "Vehicle", "Speech"]
    (tmp_path / "own.toml").write_text(
        "".join(f'["{name}"]\naudioset = ["{name}"]\nthreshold = 0.5\n' for name in names)
    )
    model, indices = hearabouts.load(tmp_path / "own.toml"), [yamnet.read_class_names().index(name) for name in names]
    interpreter = interpreter_module.Interpreter(model_content=yamnet.FILE.read_content())
    interpreter.allocate_tensors()
    pairs = []
    for scene in ("rain", "park", "street"):
        samples = generate_ambience(scene, 1, 16_000, np.random.default_rng(0))[:16_000].astype(np.float32)
        for _ in range(8):
            energies = np.concatenate(list(iter_mel_energies([samples], yamnet.FRONTEND)))
            gains = np.exp(np.linspace(0, -1, 64)) / energies.mean(0)
            response = np.interp(np.fft.rfftfreq(16_000, 1 / 16_000), compute_band_centers(yamnet.FRONTEND), gains)
            samples = np.fft.irfft(np.fft.rfft(samples) * response).astype(np.float32)
        interpreter.set_tensor(0, samples[:15_600])
        interpreter.invoke()
        expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0, indices]
        pairs += zip(model.predict(samples, 16_000).probabilities.values(), expected, strict=True)
    assert np.abs(np.diff(pairs)).max() < 0.15 < np.max(pairs)


def test_sounds_on_real_recordings_finds_dawn_birds_only(yamnet_directory, reference_directory):
    model, directory = hearabouts.load("sounds"), reference_directory / "forest_day"
    labels = [model.predict(next(directory.glob(f"*_{hour}0000.ogg"))).labels for hour in ("01", "07")]
    assert labels == [[], ["birds"]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[owl]\naudioset = ["Owll"]\n', "did you mean 'Owl'"),
        ("owl = 3\n", "is not a list of sounds"),
        ("", "needs 1 to"),
    ],
)
def test_load_invalid_sound_list_names_the_cause(yamnet_directory, tmp_path, text, expected):
    (tmp_path / "own.toml").write_text(text)
    with pytest.raises(hearabouts.HearaboutsError, match=expected):
        hearabouts.load(tmp_path / "own.toml")
