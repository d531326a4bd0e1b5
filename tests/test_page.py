"""The server's page, in Chromium."""

import csv
import json
import os

import numpy as np
import pytest
from helpers import write_audio
from playwright.sync_api import expect

import hearabouts
from hearabouts.data.synthetic import generate_ambience

expect.set_options(timeout=30_000)


@pytest.fixture
def open_page(browser):
    """A function that opens a tab. No tab may raise, request another origin, or scroll sideways."""
    problems, pages = [], []

    def open_url(url, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", problems.append)
        origin = url.partition("/#")[0]
        page.on("request", lambda request: origin in request.url or problems.append(request.url))
        page.goto(url)
        return page

    yield open_url
    for page in pages:
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.close()
    assert problems == []


def read_download(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name).click()
    return download.value.path()


def get_segment_name(page, previous_name=None):
    """Wait until the page takes keys for a segment other than `previous_name`. `expect` would poll too slowly."""
    script = """async (previousName) => {
        for (const deadline = Date.now() + 30_000; Date.now() < deadline; await new Promise((r) => setTimeout(r, 10))) {
            const [segment, name] = ["segment", "segment-name"].map((id) => document.getElementById(id));
            if (segment.ariaBusy === "false" && name.checkVisibility() && name.innerText !== previousName) {
                return name.innerText;
            }
        }
        throw new Error(`no segment followed ${previousName}`);
    }"""
    return page.evaluate(script, previous_name)


def label_segment(page, *keys, new_class=None):
    """Press `keys`, or type `new_class`, and wait for the next segment."""
    name = get_segment_name(page)
    if new_class:
        page.keyboard.press("n")
        page.keyboard.type(new_class)
    for key in keys or ["Enter"]:
        page.keyboard.press(key)
    get_segment_name(page, name)


def read_labels(directory):
    return [row["label"] for row in csv.DictReader((directory / "labels.csv").read_text("utf-8-sig").splitlines())]


def test_try_view_predicts_plays_and_downloads_with_a_token(start_server, open_page, tmp_path):
    rng, url = np.random.default_rng(0), start_server("starter", token="a-long-secret")
    samples = np.concatenate([generate_ambience("rain", 6, 192_000, rng), np.zeros(384_000)])
    path = write_audio(tmp_path / "<b>walk.wav", samples, 192_000, subtype="PCM_24")
    page = open_page(url, viewport={"width": 360, "height": 700})
    page.get_by_label("Token").fill("a-long-secret")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Drop a recording here")).to_be_visible()

    page.locator("#file").set_input_files({"name": "notes.wav", "mimeType": "audio/wav", "buffer": b"text"})
    expect(page.get_by_role("alert")).to_contain_text("notes.wav: ")
    page.locator("#file").set_input_files(path)
    expect(page.get_by_role("heading", name="<b>walk.wav")).to_be_visible()
    expected = [segment.display_label for segment in hearabouts.load("starter").timeline(path)]
    expect(page.locator(".lane button")).to_have_text(expected)
    page.locator(".lane button").first.click()
    expect(page.locator("#result-cursor")).to_be_visible()
    assert page.locator("#result-audio").evaluate("audio => audio.currentTime >= 0 && !audio.error")
    assert len(json.loads(read_download(page, "Download JSON").read_text())["segments"]) == len(expected)
    assert (
        read_download(page, "Download CSV").read_text("utf-8-sig").startswith('file,start,end,label,confidence\n"<b>')
    )

    page.get_by_role("button", name="Record from the microphone").click()
    page.get_by_role("button", name="Stop recording (0:01)").click()
    expect(page.get_by_role("heading", name="microphone")).to_be_visible()
    page.get_by_role("link", name="Label it").click()
    expect(page.get_by_text("There are no recordings to label")).to_be_visible()


def test_label_view_leads_from_no_labels_to_a_downloaded_model(
    start_server, open_page, unlabeled_directory, park_audio_path
):
    page, keys = open_page(start_server("starter", unlabeled_directory)), {}
    for _ in range(15):
        if (scene := get_segment_name(page)[:4]) in keys:
            label_segment(page, keys[scene])
        else:
            label_segment(page, new_class=scene)
            keys[scene] = str(len(keys) + 1)
    page.keyboard.press("r")
    expect(page.locator("#training-text")).to_contain_text("of 15 clips from recordings that it had not heard")
    model = hearabouts.load(read_download(page, "Download the model"))
    assert model.classes == ("park", "rain", "tram") and model.predict(park_audio_path, closed_set=True).label == "park"
    label_segment(page, "s")
    scene = get_segment_name(page)[:4]
    label_segment(page, "a")
    assert read_labels(unlabeled_directory)[15:] == [scene]


def test_label_view_undoes_combines_and_resolves_conflicts(start_server, open_page, unlabeled_directory):
    url = start_server("starter", unlabeled_directory)
    page, other_page = open_page(url), open_page(url, viewport={"width": 360, "height": 700}, color_scheme="dark")
    assert get_segment_name(other_page) == get_segment_name(page)
    label_segment(page, new_class="<i>owl")
    other_page.get_by_label("New class").fill("wind")
    other_page.keyboard.press("Enter")
    expect(other_page.get_by_role("alert")).to_contain_text("now labelled '<i>owl'")

    name = get_segment_name(page)
    page.keyboard.press("m")
    expect(page.locator("#saved")).to_contain_text("The next 5")
    label_segment(page, new_class="rain")
    assert get_segment_name(page)[:4] == name[:4]
    label_segment(page, "Shift+Digit1", "Digit2", "Enter")
    label_segment(page, "0")
    assert read_labels(unlabeled_directory) == ["<i>owl", "rain", "<i>owl;rain", "(none)"]
    for _ in range(3):
        label_segment(page, "u")
    assert (get_segment_name(page), read_labels(unlabeled_directory)) == (name, ["<i>owl"])

    os.truncate(unlabeled_directory / "labels.csv", 0)
    page.reload()
    page.get_by_role("button", name="Put them back").click()
    expect(page.locator("#counts")).to_contain_text("1 of 30 clips")
    expect(page.get_by_role("button", name="<i>owl (1)")).to_be_visible()
