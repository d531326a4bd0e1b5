import csv
import shutil
import time
from pathlib import Path

import av
import numpy as np
import soundfile

from hearabouts.audio.recording import open_file

HAS_C_TOOLS = bool(shutil.which("make")) and Path("/usr/include/kissfft").is_dir()
SMALL_SETTINGS = ["windows.seconds=0.4", "frontend.bands=20"]


def generate_noise(seconds=1.0, sample_rate=16_000, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, round(seconds * sample_rate)).astype(np.float32)


def write_audio(path, samples=None, sample_rate=16_000, *, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_noise(seed=seed) if samples is None else samples, sample_rate, **options)
    return path


def encode_audio(path, samples, sample_rate, container_format, codec, bit_rate=128_000):
    with av.open(str(path), "w", format=container_format) as output:
        stream = output.add_stream(codec, rate=sample_rate, layout="mono")
        stream.codec_context.bit_rate = bit_rate
        for start in range(0, len(samples), 4096):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + 4096].astype("f4"), "flt", "mono")
            frame.sample_rate, frame.pts = sample_rate, start
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def read_audio(path):
    recording = open_file(path)
    return np.concatenate(list(recording.blocks)), recording.sample_rate


def read_manifest_rows(manifest):
    """Return the rows of `manifest` with absolute paths, so that a modified copy works in any directory."""
    with manifest.open(newline="", encoding="utf-8-sig") as file:
        return [{**row, "file": str(manifest.parent / row["file"])} for row in csv.DictReader(file)]


def write_manifest_rows(path, rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def build_dcase_dataset(scenes_manifest, directory, devices):
    """Write the synthetic scenes to `directory` in the TAU layout, with their four devices renamed to `devices`."""
    device_names = dict(zip(("studio", "phone", "camera", "watch"), devices, strict=True))
    metadata_rows, rows_by_split = [], {"train": [], "evaluate": [], "test": []}
    for index, row in enumerate(read_manifest_rows(scenes_manifest)):
        samples, sample_rate = soundfile.read(row["file"])
        # The phone's training clips from location 4 get the third device's name, so that there are two targets.
        is_second_target = row["split"] == "train" and row["device"] == "phone" and row["group"].endswith("-4")
        device = devices[2] if is_second_target else device_names[row["device"]]
        file_name = f"audio/{row['label']}-lyon-{index}-{index}-{device}.wav"
        write_audio(directory / file_name, samples, sample_rate, subtype="PCM_24")
        split_row = {"filename": file_name, "scene_label": row["label"]}
        metadata_rows.append({**split_row, "identifier": row["group"], "source_label": device})
        rows_by_split["train" if row["split"] == "train" else "evaluate"].append(split_row)
    rows_by_split["test"] = [{"filename": row["filename"]} for row in rows_by_split["evaluate"]]
    write_manifest_rows(directory / "meta.csv", metadata_rows, "\t")
    for split_name, rows in rows_by_split.items():
        write_manifest_rows(directory / "evaluation_setup" / f"fold1_{split_name}.csv", rows, "\t")
    return directory


def build_classifier(recipe, frame_count, class_count):
    from hearabouts.nn.classifier import Classifier

    return Classifier(
        recipe.network, recipe.scaling, recipe.frontend, frame_count, class_count, recipe.method.head_count
    )


def add_dcase_subsets(directory, list_directory="split_setup"):
    """Write the lists of DCASE 2024 into a result of `build_dcase_dataset`, and return their file names by list."""
    train_lines, test_lines = (
        (directory / f"evaluation_setup/fold1_{name}.csv").read_text().splitlines() for name in ("train", "evaluate")
    )
    steps = {"split5": 6, "split10": 4, "split25": 3, "split50": 2, "split100": 1}
    lines_by_list = {name: train_lines[1::step] for name, step in steps.items()} | {"test": test_lines[1::2]}
    (directory / list_directory).mkdir(exist_ok=True)
    for name, lines in lines_by_list.items():
        (directory / list_directory / f"{name}.csv").write_text("\n".join([train_lines[0], *lines, ""]))
    return {name: [line.split("\t")[0] for line in lines] for name, lines in lines_by_list.items()}


def wait_until(condition, timeout=30):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
