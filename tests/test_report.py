import csv
import io
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pytest
from helpers import generate_noise, read_manifest_rows, write_audio, write_manifest_rows

import hearabouts
from hearabouts.data.dataset import Clip, Dataset
from hearabouts.errors import AudioError
from hearabouts.evaluation.labeled_predictions import LabeledPredictions
from hearabouts.evaluation.metrics import compute_metrics
from hearabouts.execution.job import Job
from hearabouts.experiments.comparison.outputs import ResultWriter
from hearabouts.experiments.comparison.results import build_comparison

MARKUP_NAME = "<b>$x$</b><script>alert(1)</script>"


@pytest.fixture
def report_viewer(browser):
    """A function that opens a report at phone width, and asserts no error, request or horizontal scrolling."""
    page, problems = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on(
        "request",
        lambda request: request.is_navigation_request() or request.url[:5] == "data:" or problems.append(request),
    )

    def open_report(path):
        page.goto(path.as_uri())
        assert problems == []
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        return page

    yield open_report
    page.close()


@pytest.fixture(scope="module")
def mislabeled_manifest(scenes_manifest, tmp_path_factory):
    rows = [
        {
            **row,
            "label": MARKUP_NAME if row["group"] == "park-3" else row["label"],
            "device": row["device"].replace("watch", MARKUP_NAME),
        }
        for row in read_manifest_rows(scenes_manifest)
    ]
    return write_manifest_rows(tmp_path_factory.mktemp("report") / "m.csv", rows)


def test_report_shows_all_sections_and_escapes_names(run_cli, report_viewer, model_path, mislabeled_manifest, tmp_path):
    assert run_cli("evaluate", model_path, mislabeled_manifest, "--html", tmp_path / "r.html").status == 0
    page, evaluation = report_viewer(tmp_path / "r.html"), hearabouts.evaluate(model_path, mislabeled_manifest)
    summary = page.inner_text(".summary")
    assert f"{evaluation.accuracy:.1%} of 60 clips" in summary
    assert " and ".join(evaluation.confused_pairs[0].labels) in summary
    assert f"{MARKUP_NAME} unseen" in page.inner_text("#devices")
    counts = {selector: page.locator(selector).count() for selector in (".omitted", "script", "audio", "figure img")}
    assert counts == {".omitted": 0, "script": 0, "audio": 0, "figure img": 8}
    assert page.locator("#mistakes img").count() > 0
    assert sum(int(cell or 0) for cell in page.locator(".matrix tbody td").all_inner_texts()) == 60
    assert "data:audio" not in page.content()


def test_report_with_include_audio_has_playable_audio(
    run_cli, report_viewer, model_path, mislabeled_manifest, tmp_path
):
    rows = [row for row in read_manifest_rows(mislabeled_manifest) if row["group"] == "park-3"]
    manifest = write_manifest_rows(tmp_path / "m.csv", rows)
    run_cli("evaluate", model_path, manifest, "--html", tmp_path / "r.html", "--include-audio")
    load_script = """audio => new Promise((resolve, reject) => {
        Object.assign(audio, {onloadedmetadata: () => resolve(audio.duration), onerror: reject, preload: "auto"}).load()
    })"""
    assert report_viewer(tmp_path / "r.html").locator("audio").first.evaluate(load_script) == pytest.approx(
        1.5, abs=0.1
    )


@pytest.mark.parametrize("clip_count", [1, 3])
def test_report_of_few_clips_explains_omitted_sections(report_viewer, model, scenes_manifest, tmp_path, clip_count):
    rows = [{"file": row["file"], "label": row["label"]} for row in read_manifest_rows(scenes_manifest)[:clip_count]]
    hearabouts.write_report(
        hearabouts.evaluate(model, write_manifest_rows(tmp_path / "m.csv", rows)), tmp_path / "r.html"
    )
    page = report_viewer(tmp_path / "r.html")
    assert "at least 20" in page.inner_text("#maps")
    assert "two devices" in page.inner_text("#devices")


def test_report_of_labels_only_explains_omitted_sections(run_cli, report_viewer, scenes_manifest, tmp_path):
    (tmp_path / "predictions").write_text(
        "".join(f"{row['file']}\tpark\n" for row in read_manifest_rows(scenes_manifest))
    )
    assert run_cli("score", tmp_path / "predictions", scenes_manifest, "--html", tmp_path / "r.html").status == 0
    page = report_viewer(tmp_path / "r.html")
    assert "no audio" in page.inner_text("#spectra")
    assert "no probabilities" in page.inner_text("#calibration")


def test_report_of_25000_clips_and_50_classes_is_under_1500_kb(report_viewer, tmp_path, monkeypatch):
    # t-SNE takes seconds, and the size of a map depends only on its point count.
    monkeypatch.setattr("sklearn.manifold.TSNE.fit_transform", lambda _, embeddings: embeddings[:, :2])
    rng, classes = np.random.default_rng(0), tuple(f"scene number {index}" for index in range(50))
    true_indices = rng.integers(50, size=25_000)
    logits = rng.normal(size=(25_000, 50)) + 3 * np.eye(50)[true_indices]
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    clips = [
        Clip(Path(f"{index}.wav"), f"{index}.wav", classes[class_index], f"d{index % 9}", f"g{index // 40}")
        for index, class_index in enumerate(true_indices)
    ]
    predicted_labels = [classes[index] for index in probabilities.argmax(1)]
    predictions = LabeledPredictions(
        "big", "synthetic", classes, clips, predicted_labels, probabilities, ("d0",), logits.astype(np.float32)
    )
    hearabouts.write_report(compute_metrics(predictions), tmp_path / "r.html")
    assert (tmp_path / "r.html").stat().st_size < 1_500_000
    assert report_viewer(tmp_path / "r.html").locator(".matrix tbody tr").count() == 50


def build_predictions(predicted_labels):
    """Return predictions for four clips of two devices, whose true labels are park, `MARKUP_NAME`, park and so on."""
    classes = ("park", MARKUP_NAME)
    clips = [Clip(Path(f"{index}.wav"), f"{index}.wav", classes[index % 2], "aabb"[index]) for index in range(4)]
    return LabeledPredictions(MARKUP_NAME, "data", classes, clips, predicted_labels, np.full((4, 2), 0.5), ("a",))


def parse_table_rows(fragment):
    root = ElementTree.fromstring(fragment)
    assert root.find(".//script") is None
    return [[cell.text for cell in row] for row in root.iter("tr")]


def test_evaluation_repr_shows_metrics_and_escapes_names():
    evaluation = compute_metrics(build_predictions(["park", MARKUP_NAME, "park", "park"]), [MARKUP_NAME], ["error"])
    assert repr(evaluation) == f"<Evaluation of {MARKUP_NAME} on data: accuracy 75.00% on 4 clips, 1 unreadable>"
    rows = parse_table_rows(evaluation._repr_html_())
    assert ["b (unseen)", "2", "50.00%", "0.693"] in rows
    assert rows[-1] == [f"{MARKUP_NAME} / park", "1"]


@pytest.fixture(scope="module")
def comparison():
    """A comparison of two recipes with accuracies of 50 % and 75 %, built without training."""
    card, recipe = hearabouts.load("starter").card, hearabouts.load_recipe()
    results = [
        SimpleNamespace(
            run=SimpleNamespace(title=title, recipe=recipe, fold=None, seed=0, model_file=Path("model.hear")),
            card=card,
            seconds=1 / 3,
            outcomes=build_predictions(labels),
            notes=[],
            failures=[],
        )
        for title, labels in {"=1": ["park"] * 4, MARKUP_NAME: ["park", MARKUP_NAME, "park", "park"]}.items()
    ]
    return build_comparison(results, Dataset(Path("data"), tuple(results[0].outcomes.clips)), "=1", "test", Job())


def test_comparison_repr_shows_accuracies_and_escapes_names(comparison):
    assert repr(comparison) == f"<Comparison on data: =1 50.0%, {MARKUP_NAME} 75.0%>"
    header, _, row, *_ = parse_table_rows(comparison._repr_html_())
    assert header == ["recipe", "a", "b", "(all)"]
    assert [cell.partition(" [")[0] for cell in row] == [MARKUP_NAME, "100.0", "50.0", "75.0"]


def test_comparison_to_dataframe_has_rows_of_results_csv(comparison, report_viewer, tmp_path, monkeypatch):
    monkeypatch.setattr("hearabouts.experiments.comparison.report._attach_models", lambda result: result.outcomes)
    ResultWriter().write_files(comparison, tmp_path)
    assert f"The most accurate recipe is {MARKUP_NAME}" in report_viewer(tmp_path / "report.html").inner_text("body")
    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    for frame in map(comparison.to_dataframe, ["pandas", "polars"]):
        assert list(frame.columns) == header
        assert frame["difference"].to_list() == [0, 0, 0, 0.5, 0, 0.25]
        for name, cells in zip(header, zip(*rows, strict=True), strict=True):
            if name in ("recipe", "device", "selection"):
                assert frame[name].to_list() == [cell.removeprefix("'") for cell in cells]
            else:
                np.testing.assert_allclose(frame[name].to_list(), [float(cell or "nan") for cell in cells], atol=1e-5)


def test_plot_timeline_of_bytes_and_file_objects_equals_plot_of_samples(tmp_path):
    def plot_pixels(audio, sample_rate=None):
        hearabouts.plot_timeline(model, audio, tmp_path / "plot.png", sample_rate=sample_rate)
        return matplotlib.image.imread(tmp_path / "plot.png")

    model, samples = hearabouts.load("starter"), generate_noise(2)
    content = write_audio(tmp_path / "noise.wav", samples, subtype="FLOAT").read_bytes()
    expected = plot_pixels(samples, 16_000)
    positioned_file = io.BytesIO(b"prefix" + content)
    positioned_file.seek(len(b"prefix"))
    for audio in (content, positioned_file, SimpleNamespace(read=io.BytesIO(content).read)):
        np.testing.assert_array_equal(plot_pixels(audio), expected)
    assert not positioned_file.closed
    with pytest.raises(AudioError, match=r"^upload\.wav: "):
        plot_pixels(SimpleNamespace(name="upload.wav", read=io.BytesIO(b"not audio").read))
