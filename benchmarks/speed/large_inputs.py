"""Measure the time and peak memory of commands on very large generated inputs.

    python -m benchmarks.speed.large_inputs [CASE...]

The cases `format`, `classes`, `model` and `duration` are at the documented limits of audio, classes and model files.
`duration` takes about 20 minutes and 3 GB of disk. The case `tau` is a data set of TAU 2020's size, and a tenth of it.
Its clips of 10 s take 7 GB at 16 kHz in 16 bits, and their features 3 GB more. `tau2022` is likewise of TAU 2022's
size and layout, with clips of 1 s, and takes 14 GB.
"""

import csv
import sys
import tempfile
from collections.abc import Iterator
from copy import replace
from pathlib import Path

import numpy as np
import soundfile

import hearabouts
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row
from hearabouts.audio.recording import MAX_CHANNEL_COUNT, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from hearabouts.data.checks import MAX_CLASS_COUNT
from hearabouts.data.synthetic import SCENES, generate_ambience

type Commands = Iterator[tuple[str, list[object]]]
"""Row titles and command arguments. The commands of one title share a cache."""

TAU_CLIP_COUNT, TAU_TRAINING_CLIP_COUNT, TAU_TEST_CLIP_COUNT = 23_035, 13_962, 2_968
SAMPLE_RATE = 16_000


def write_noise(path: Path, sample_rate: int, channel_count: int, block_seconds: float, block_count: int = 1) -> Path:
    """Write `block_count` copies of one block of 8-bit noise."""
    path.parent.mkdir(parents=True, exist_ok=True)
    block = np.random.default_rng().normal(0, 0.1, (round(block_seconds * sample_rate), channel_count))
    with soundfile.SoundFile(path, "w", sample_rate, channel_count, "PCM_U8") as file:
        for _ in range(block_count):
            file.write(block)
    return path


def iter_mixtures(clip_count: int, seconds: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield scenes and their samples. Each mixes two random excerpts, so that none is a duplicate."""
    rng = np.random.default_rng(0)
    sources = {
        scene: [generate_ambience(scene, 40, SAMPLE_RATE, rng).astype(np.float32) for _ in range(4)] for scene in SCENES
    }
    for index in range(clip_count):
        scene = list(SCENES)[index % len(SCENES)]
        starts = rng.integers(30 * SAMPLE_RATE, size=2)
        excerpts = [sources[scene][rng.integers(4)][start : start + seconds * SAMPLE_RATE] for start in starts]
        yield scene, (sum(excerpts) * 2**14).astype(np.int16)


def write_tau_clips(directory: Path) -> list[tuple[str, ...]]:
    """Write the clips and return their manifest rows."""
    ranks = np.random.default_rng(0).permutation(TAU_CLIP_COUNT)
    rows = []
    for index, (rank, (scene, samples)) in enumerate(zip(ranks, iter_mixtures(TAU_CLIP_COUNT, 10), strict=True)):
        soundfile.write(directory / f"{index}.wav", samples, SAMPLE_RATE)
        test_rank = rank - TAU_TRAINING_CLIP_COUNT
        split = "train" if test_rank < 0 else "test" if test_rank < TAU_TEST_CLIP_COUNT else ""
        rows.append(
            (f"{index}.wav", scene, "abc"[index % 3], f"{split}{scene}{index // 200}", split, "1" * bool(split))
        )
    return rows


def prepare_format(directory: Path) -> Commands:
    path = write_noise(directory / "a.wav", MAX_SAMPLE_RATE, MAX_CHANNEL_COUNT, 0.1, 200)
    yield "format", ["predict", "starter", path]


def prepare_classes(directory: Path) -> Commands:
    for index in range(2 * MAX_CLASS_COUNT):
        write_noise(directory / f"data/{index // 2}/{index}.wav", SAMPLE_RATE, 1, 1)
    yield "classes", ["train", directory / "data", "--epochs", 1, "--out", directory / "model.hear"]


def prepare_model(directory: Path) -> Commands:
    model_path = directory / "model.hear"
    hearabouts.Model(replace(hearabouts.load("starter").artifacts, weights=bytes(2_000_000_000))).save(model_path)
    yield "model", ["predict", model_path, write_noise(directory / "a.wav", SAMPLE_RATE, 1, 10)]


def prepare_duration(directory: Path) -> Commands:
    yield "duration", ["predict", "starter", write_noise(directory / "a.wav", MIN_SAMPLE_RATE, 1, 3600, 31 * 24)]


def prepare_tau(directory: Path) -> Commands:
    rows, model_path = write_tau_clips(directory), directory / "model.hear"
    for clip_count in (TAU_CLIP_COUNT // 10, TAU_CLIP_COUNT):
        title, manifest = f"{clip_count:,} clips", directory / f"{clip_count}.csv"
        with manifest.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("file", "label", "device", "group", "split", "fold"), *rows[:clip_count]])
        yield title, ["check", manifest]
        yield title, ["train", manifest, "--epochs", 3, "--out", model_path]
        yield title, ["evaluate", model_path, manifest]


def write_tau_2022_dataset(directory: Path, scale: int) -> None:
    """Write `scale` times TAU 2020's number of clips, in TAU 2022's layout and with all of its lists."""
    (directory / "audio").mkdir(parents=True)
    rows = []
    for index, (scene, samples) in enumerate(iter_mixtures(scale * TAU_CLIP_COUNT, 1)):
        device = ("a", "a", "a", "a", "b", "c", "s1")[index % 7]
        rows.append(
            (f"audio/{scene}-lyon-{index // 500}-{index}-0-{device}.wav", scene, f"lyon-{index // 500}", device)
        )
        soundfile.write(directory / rows[-1][0], samples, SAMPLE_RATE)
    training_rows, test_rows = rows[: scale * TAU_TRAINING_CLIP_COUNT], rows[-scale * TAU_TEST_CLIP_COUNT :]
    lists = {
        "evaluation_setup/fold1_train": training_rows,
        "evaluation_setup/fold1_evaluate": test_rows,
        "split_setup/test": test_rows,
    }
    lists |= {
        f"split_setup/split{percent}": training_rows[: len(training_rows) * percent // 100]
        for percent in (5, 10, 25, 50, 100)
    }
    header = ("filename", "scene_label", "identifier", "source_label")
    for name, list_rows in {"meta": rows, **lists}.items():
        (path := directory / f"{name}.csv").parent.mkdir(exist_ok=True)
        column_count = 4 if name == "meta" else 2
        path.write_text("".join("\t".join(row[:column_count]) + "\n" for row in [header, *list_rows]), encoding="utf-8")


def prepare_tau_2022(directory: Path) -> Commands:
    model_path, submission_path = directory / "model.hear", directory / "system.output.csv"
    for scale in (1, 10):
        title, data, fold = f"{scale * TAU_CLIP_COUNT:,} clips", directory / str(scale), ["--fold", "split100"]
        write_tau_2022_dataset(data, scale)
        yield title, ["check", data]
        yield title, ["train", data, *fold, "--epochs", 1, "--out", model_path]
        yield title, ["evaluate", model_path, data, *fold]
        yield title, ["predict", model_path, data, *fold, "--out", submission_path]
        yield title, ["score", submission_path, data, *fold]


CASES = {
    "format": prepare_format,
    "classes": prepare_classes,
    "model": prepare_model,
    "duration": prepare_duration,
    "tau": prepare_tau,
    "tau2022": prepare_tau_2022,
}


def main(case_names: list[str]) -> None:
    for name in case_names or CASES:
        with tempfile.TemporaryDirectory() as directory:
            for title, args in CASES[name](Path(directory)):
                process = measure_process(*HEARABOUTS_COMMAND, *args, cache_directory=Path(directory, f"cache {title}"))
                print_row(title, args[0], f"{process.seconds:,.1f} s", f"{process.peak_megabytes:,.0f} MB")


if __name__ == "__main__":
    if not CASES.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    main(sys.argv[1:])
