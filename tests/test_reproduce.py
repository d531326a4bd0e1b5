import csv
import logging
import re
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import SMALL_SETTINGS, build_dcase_dataset, read_manifest_rows, write_manifest_rows

import hearabouts
from hearabouts.errors import DataError, UsageError
from hearabouts.evaluation.intervals import Estimate
from hearabouts.experiments.reproduction.results import assess_claim
from hearabouts.experiments.reproduction.runner import _resolve_rows
from hearabouts.experiments.reproduction.shim import Shim

DEVICES = ("zoom h5", "<b>$x$", "=phone, new", "s4")


@pytest.fixture(autouse=True)
def small_pseudo_labeler(monkeypatch):
    """Each row's model gets a pseudo-labeler, which only `adapt` reads."""
    monkeypatch.setattr("hearabouts.training.adaptation.pseudo_labeler._MAX_BATCH_COUNT", 1)


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("bounds", "sign", "margin", "expected"),
    [
        ((0.01, 0.2), 1, 0, "held"),
        ((0.01, 0.2), -1, 0, "not held"),
        ((0.0, 0.2), 1, 0, "undecided"),
        ((-0.005, 0.2), 1, 0.01, "held"),
        ((None, None), 1, 0, "undecided"),
    ],
)
def test_assess_claim_needs_whole_interval(bounds, sign, margin, expected):
    assert assess_claim("", "", Estimate(0.1, *bounds), sign, margin).verdict == expected


def test_shim_has_13_rows_that_match_their_titles():
    recipes, departures = _resolve_rows(Shim().list_rows(), {})
    for title, recipe in recipes.items():
        assert (recipe.network.get_name(), recipe.schedule.epochs) == (title.split()[0].lower(), 800)
        assert ("se" in recipe.network.attention, "cbam" in recipe.network.attention) == (
            "SE" in title,
            "CBAM" in title,
        )
        assert recipe.augmentation.mixup_alpha == 0.1 * ("mixup" in title)
        assert (recipe.augmentation.mask_bands, recipe.augmentation.mask_frames) == (
            (27, 100) if "Spec" in title else (0, 0)
        )
    assert (len(recipes), departures) == (13, [])
    assert (recipes["ResNet + mixup"], list(recipes.values())[-1]) == tuple(
        map(hearabouts.load_recipe, ("resnet", "lcnn"))
    )


def test_setting_applies_only_to_rows_that_it_does_not_distinguish():
    recipes, departures = _resolve_rows(Shim().list_rows(), {"mixup_alpha": "0.4", "schedule.epochs": 9})
    assert [recipes[title].augmentation.mixup_alpha for title in ("LCNN", "LCNN + mixup")] == [0, 0.4]
    assert set(departures) == {
        "epochs 9 in place of 800",
        "restart_epochs 9 in place of 80",
        "mixup_alpha 0.4 in place of 0.1",
    }
    for key, message in (("attention", "fix the setting"), ("epoch", "did you mean")):
        with pytest.raises(UsageError, match=message):
            _resolve_rows(Shim().list_rows(), {key: "se"})


@pytest.mark.filterwarnings("error")
def test_reproduce_takeyama_with_any_device_names(
    scenes_manifest, tmp_path, in_process_workers, stub_onnx_export, caplog
):
    caplog.set_level(logging.INFO, "hearabouts")
    data, out = build_dcase_dataset(scenes_manifest, tmp_path / "tau", DEVICES), tmp_path / "out"
    result = hearabouts.reproduce_paper("takeyama", data, out, epochs=1, settings=["seconds=1.5", "frontend.bands=16"])
    assert caplog.text.index("The 11 runs will take about") < caplog.text.index("the same command continues")

    def compute_accuracy(title, device):
        (outcomes,) = (run.outcomes for run in result.comparison.results if run.run.title == title)
        return outcomes.is_correct[[clip.device == device for clip in outcomes.clips]].mean()

    (claim,) = (claim for claim in result.claims if claim.paper == "+2.13")
    gains = [compute_accuracy("KD-MCD", device) - compute_accuracy("baseline", device) for device in DEVICES[:3]]
    assert claim.difference.value == pytest.approx(np.mean(gains))
    figure_rows = {row["recipe"]: row for row in read_rows(out / "figure-4.csv")}
    expected = 100 * compute_accuracy(f"MCD for {DEVICES[1]}", DEVICES[2])
    assert float(figure_rows[f"MCD for {DEVICES[1]}"][f"'{DEVICES[2]}"]) == pytest.approx(expected, abs=0.051)
    assert [row["verdict"] for row in read_rows(out / "claims.csv")] == [claim.verdict for claim in result.claims]
    page = (out / "report.html").read_text(encoding="utf-8")
    assert ("epochs 1 in place of 200" in page, "<b>$" in page, page.count("data:image/png")) == (True, False, 2)
    assert all((out / f"figure-{number}.png").read_bytes().startswith(b"\x89PNG") for number in (4, 5))


@pytest.mark.filterwarnings("error")
def test_reproduce_shim_writes_exhibits_and_resumes(
    scenes_manifest, run_cli, tmp_path, in_process_workers, stub_onnx_export
):
    options = [argument for setting in ("seconds=1.5", "frontend.bands=16") for argument in ("--set", setting)]
    rows = [row for row in read_manifest_rows(scenes_manifest) if row["group"].endswith(("-1", "-3"))]
    manifest = write_manifest_rows(tmp_path / "clips.csv", rows)
    arguments = ["reproduce", "shim", manifest, "--epochs", 1, "--out", tmp_path, *options]
    estimate_seconds = Mock(return_value=1.0)  # The test of takeyama runs the real one.
    stub_onnx_export.setattr("hearabouts.training.timing.estimate_training_seconds", estimate_seconds)
    result = run_cli(*arguments)
    assert (result.status, bool(re.search(r"Claims: \d+ held, \d+ not held, \d+ undecided", result.out))) == (0, True)
    ablation, (*pairs, total) = read_rows(tmp_path / "ablation.csv"), read_rows(tmp_path / "confused-pairs.csv")
    assert (len(ablation), ablation[-1]["paper"], ablation[-1]["paper's gain"]) == (13, "70.4", "5.1")
    assert int(total["reduction"]) == sum(int(row["baseline"]) - int(row["proposal"]) for row in pairs)
    assert read_rows(tmp_path / "confused-pairs-paper.csv")[-1] == {
        "classes": "total",
        "baseline": "462",
        "proposal": "396",
        "reduction": "66",
    }
    assert (tmp_path / "t-sne.png").stat().st_size > 10_000
    stub_onnx_export.setattr("hearabouts.training.loop.Trainer", None)  # Neither training nor timing may run again.
    assert (run_cli(*arguments).out, estimate_seconds.call_count) == (result.out, 13)


@pytest.mark.parametrize(
    ("select_row", "message"),
    [
        (lambda row: row | {"device": ""}, "fewer than two"),
        (lambda row: row | {"device": "camera"} if row["split"] == "test" else row, "no scored clip is from phone"),
    ],
)
def test_reproduce_takeyama_without_needed_devices_reports_cause(scenes_manifest, tmp_path, select_row, message):
    manifest = write_manifest_rows(tmp_path / "clips.csv", list(map(select_row, read_manifest_rows(scenes_manifest))))
    with pytest.raises(DataError, match=message):
        hearabouts.reproduce_paper("takeyama", manifest, tmp_path / "out", settings=SMALL_SETTINGS)
