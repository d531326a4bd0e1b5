"""Label a data set's recordings on the page of `serve sounds`, retrain, and score the downloaded model.

    python -m benchmarks.speed.labeling_page DATA [LABEL_COUNT] [SCREENSHOT]

The server gets copies of the recordings without their labels. Chromium presses the key of each one's true label.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

import hearabouts
from benchmarks.common.measurement import HEARABOUTS_COMMAND
from benchmarks.common.server import run_server
from hearabouts.data.dataset import Clip

_READY_SCRIPT = """name => document.getElementById("segment").ariaBusy === "false"
    && document.getElementById("segment-name").textContent !== name"""


def label_segments(page: Page, clips_by_name: dict[str, Clip], count: int) -> tuple[list[Clip], list[float]]:
    """Return the labeled clips, and the seconds from each label until the next segment is shown."""
    keys, clips, delays = {}, [], []
    for _ in range(count):
        text = page.locator("#segment-name").text_content()
        clips.append(clip := clips_by_name[text.rpartition(", ")[0]])
        if clip.label not in keys:
            page.get_by_label("New class").fill(clip.label)
        start_time = time.perf_counter()
        page.keyboard.press(keys.get(clip.label, "Enter"))
        page.wait_for_function(_READY_SCRIPT, arg=text)
        delays.append(time.perf_counter() - start_time)
        keys.setdefault(clip.label, str(len(keys) + 1))
    return clips, delays


def main(directory: Path, data: str, label_count: str = "48", screenshot: str = "") -> None:
    clips_by_name = {clip.file.name: clip for clip in hearabouts.load_dataset(data).clips}
    for clip in clips_by_name.values():
        shutil.copy(clip.file, directory)
    with (
        run_server(*HEARABOUTS_COMMAND, "serve", "sounds", "--audio-directory", directory) as (_, port),
        sync_playwright() as playwright,
    ):
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1060, "height": 760}
        )
        page.set_default_timeout(600_000)
        page.goto(f"http://127.0.0.1:{port}")
        page.wait_for_function(_READY_SCRIPT, arg="")
        clips, delays = label_segments(page, clips_by_name, int(label_count))
        start_time = time.perf_counter()
        page.keyboard.press("r")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download the model").click()
        print(f"Next segment: median {np.median(delays):.2f} s, longest {max(delays):.2f} s.")
        print(f"Retraining: {time.perf_counter() - start_time:.1f} s. {page.locator('#training-text').text_content()}")
        model = hearabouts.load(download.value.path())
        if screenshot:
            page.screenshot(path=screenshot, full_page=True)
    groups = {clip.group for clip in clips}
    other_clips = [clip for clip in clips_by_name.values() if clip not in clips]
    for title, test_clips in (
        ("other clips", other_clips),
        ("clips of other recordings", [clip for clip in other_clips if clip.group not in groups]),
    ):
        labels = (
            prediction.label for prediction in model.predict_batch([clip.file for clip in test_clips], closed_set=True)
        )
        accuracy = np.mean([label == clip.label for label, clip in zip(labels, test_clips, strict=True)])
        print(f"{accuracy:.1%} of {len(test_clips)} {title}.")


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), *sys.argv[1:])
