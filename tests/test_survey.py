"""`survey`, on generated cards whose shares and faults are known."""

import csv
from datetime import date, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import write_audio

import hearabouts
from hearabouts.data.dataset import Clip
from hearabouts.data.synthetic import generate_ambience
from hearabouts.survey.durations import SiteTotals
from hearabouts.survey.health import _find_gaps
from hearabouts.survey.page import summarize_totals
from hearabouts.survey.sites import _name_sites

SAMPLE_RATE = 32_000
SITE = "<b>=pond"


@pytest.fixture(scope="module")
def card(scenes_manifest, tmp_path_factory):
    """12 s each hour, in which rain lasts 3 s longer each time. One recording is missing, and one is dither."""
    directory, rng = tmp_path_factory.mktemp("card"), np.random.default_rng(0)
    park, rain = (generate_ambience(scene, 12, SAMPLE_RATE, rng) for scene in ("park", "rain"))
    for hour in (0, 1, 2, 3, 4, 7, 8):
        split_index = min(3 * hour, 12) * SAMPLE_RATE
        samples = np.concatenate([rain[:split_index], park[split_index:]])
        samples = rng.integers(-1, 2, len(samples)) / 32_768 if hour == 7 else samples
        write_audio(directory / SITE / "20260501" / f"20260501_{hour:02}0000.WAV", samples, SAMPLE_RATE)
    write_audio(directory / "meadow/20260501_235954Z.wav", rain, SAMPLE_RATE)
    write_audio(directory / "meadow/19700101_000000.wav", np.clip(30 * rain, -1, 1), SAMPLE_RATE)
    (directory / "meadow/broken.wav").write_text("text")
    return directory


def test_survey_gives_true_shares_and_faults(model_path, card, run_cli, tmp_path):
    result = run_cli("survey", model_path, card, "--out", tmp_path)
    assert result.status == 1 and "broken.wav" in result.err and "the commonest was rain" in result.out
    with (tmp_path / "label_durations.csv").open(encoding="utf-8-sig") as file:
        rows = {tuple(row[:4]): tuple(row[4:]) for row in csv.reader(file)}
    assert rows.pop(("site", "date", "hour", "label")) == ("seconds", "time_fraction")
    shares = [float(rows[SITE, "2026-05-01", str(hour), "rain"][1]) for hour in (0, 1, 2, 3, 4, 8)]
    assert shares == pytest.approx([0, 0.25, 0.5, 0.75, 1, 1], abs=0.05)
    assert [key[3] for key in rows if key[2] == "7"] == ["(no signal)"]
    assert rows["meadow", "2026-05-01", "23", "rain"] == rows["meadow", "2026-05-02", "0", "rain"] == ("6.0", "1.0")
    assert ("meadow", "", "", "rain") in rows
    faults = {
        (fault.site, fault.kind): fault.message for fault in hearabouts.summarize_recordings(model_path, card).faults
    }
    assert faults.keys() == {(SITE, "no_signal"), (SITE, "gap"), ("meadow", "clock"), ("meadow", "clipped")}
    assert "2026-05-01 04:00 to 07:00" in faults[SITE, "gap"] and "07:00:00 to 07:00:12" in faults[SITE, "no_signal"]


def test_survey_page_fits_a_phone_and_keeps_names_as_text(model_path, card, browser, tmp_path):
    hearabouts.summarize_recordings(model_path, card, tmp_path, include_audio=True)
    page, requests = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.get_by_role("heading", name=SITE).is_visible()
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 50).length") >= 4
    assert page.locator("audio").count() and all(url.startswith(("file:", "data:")) for url in requests)


def test_survey_manifest_uses_site_column_segments_and_time_zone(model, card, tmp_path):
    (tmp_path / "m.csv").write_text(f"file,Site,start,end\n{card}/meadow/20260501_235954Z.wav,North,2,8\n")
    survey = hearabouts.summarize_recordings(model, tmp_path / "m.csv", time_zone="Europe/Helsinki")
    assert [(row.site, row.date, row.hour, row.seconds) for row in survey.durations if row.seconds] == [
        ("North", date(2026, 5, 2), 2, 4),
        ("North", date(2026, 5, 2), 3, 2),
    ]
    with pytest.raises(hearabouts.HearaboutsError, match="such as Europe/Helsinki"):
        hearabouts.summarize_recordings(model, card, time_zone="Helsinki")


@pytest.mark.parametrize("day", [date(2026, 3, 29), date(2026, 10, 25)])
def test_survey_across_a_daylight_saving_change_reports_no_fault(tmp_path, day):
    for time in ("0020", "0040", "0100", "0120"):
        write_audio(tmp_path / f"{day:%Y%m%d}_{time}00Z.wav")
    survey = hearabouts.summarize_recordings("starter", tmp_path, time_zone="Europe/Helsinki")
    assert (survey.faults, {row.hour for row in survey.durations}) == ([], {2, 4} if day.month == 3 else {3})


def test_survey_warns_that_time_zone_skips_clocks_without_one(run_cli, tmp_path):
    write_audio(tmp_path / "20260501_050000.wav")
    result = run_cli("survey", "starter", tmp_path, "--time-zone", "Europe/Helsinki", "--out", tmp_path)
    assert "the clock of 1 recording states no time zone" in result.err


@pytest.mark.parametrize(
    ("zone_names", "ending"),
    [
        (["no stated zone"], "03:00 (0%)."),
        (["UTC"], "are in UTC; --time-zone gives local ones."),
        (["Europe/Helsinki"], "are in Europe/Helsinki."),
        (["UTC", "UTC+02:00"], "different time zones (UTC, UTC+02:00)."),
    ],
)
def test_summary_names_the_time_zone_and_compares_no_stray_clip(zone_names, ending):
    labels, hours = ["birds", "(unknown)"], (0, 1, 2, 5, 6, 7)
    seconds_by_hour = {datetime(2026, 5, 1, hour): 600.0 * np.array([hour > 3, hour < 3, 1, 0, 0]) for hour in hours}
    stray_totals = SiteTotals(labels, {None: np.array([3.0, 0, 3, 0, 0])})
    summary = summarize_totals({"pond": SiteTotals(labels, seconds_by_hour), "card": stray_totals}, zone_names, [], 0)
    assert summary[1].startswith("It was heard most from 05:00 to 08:00") and summary[1].endswith(ending)
    assert not any("highest" in sentence for sentence in summary)


def test_survey_triggered_file_counts_only_recorded_time(yamnet_directory, reference_directory):
    survey = hearabouts.summarize_recordings("sounds", reference_directory / "recorders/20250601_050000T.WAV")
    rows = {row.label: row for row in survey.durations}
    assert rows["(silence)"].seconds == pytest.approx(600, abs=0.5)
    assert [rows[label].time_fraction for label in ("birds", "rain")] == pytest.approx([0.5, 0.5], abs=0.2)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("/card/20260501 /card/2026-05-02", "card card"),
        ("/p/north/Data /p/south/2026/05/01 /p/south/2026/05/02", "north south south"),
        ("/p/2025/a /p/2026/a /p", "2025/a 2026/a p"),
        ("/p/1 /p/2", "1 2"),
        ("/data /data/20260501", "data data"),
        ("/p/caf\udce9", "caf\\udce9"),
    ],
)
def test_name_sites_ignores_recorder_directories(directories, expected):
    assert _name_sites([Clip(Path(directory, "a.wav"), "") for directory in directories.split()]) == expected.split()


def test_find_gaps_ignores_a_daily_schedule():
    starts = [
        datetime(2026, 5, day, hour, minute) for day in range(1, 6) for hour in (5, 6, 20) for minute in (0, 20, 40)
    ]
    starts.remove(datetime(2026, 5, 3, 6, 0))
    pauses = [(start + timedelta(minutes=1), end) for start, end in pairwise(starts)]
    assert _find_gaps(pauses) == [(datetime(2026, 5, 3, 5, 41), datetime(2026, 5, 3, 6, 20))]
