"""Build a validation set for developing recipes, without the test clips or the test devices of a fold.

    python -m benchmarks.datasets.validation_devices DATA FOLD OUTPUT_DIRECTORY

The training split of FOLD is divided by group into three folds. The test clips of each are listed as recorded and
through four random devices, drawn anew for every clip. `hearabouts compare OUTPUT_DIRECTORY ...` runs the three folds.
"""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile

import hearabouts
from benchmarks.common.audio import read_mono
from benchmarks.common.comparison import find_main_device
from hearabouts.data.dataset import Clip
from hearabouts.data.recorders import Recorder
from hearabouts.data.splits import split_by_group

SAMPLE_RATE = 44_100
RANDOM_DEVICE_COUNT = 4


def split_into_thirds(clips: Sequence[Clip]) -> list[list[Clip]]:
    remaining_clips, first_third = split_by_group(clips, 1 / 3, seed=0)
    return [first_third, *split_by_group(remaining_clips, 1 / 2, seed=0)]


def main(data: str, fold: str, output_directory: Path) -> None:
    clips = hearabouts.load_dataset(data).split(fold).train
    main_device = find_main_device(clips)
    rng = np.random.default_rng(0)
    (output_directory / "audio").mkdir(parents=True, exist_ok=True)
    rows = [("file", "label", "device", "group", "fold", "split")]
    for fold_number, held_out_clips in enumerate(split_into_thirds(clips), 1):
        rows += [
            (clip.file.absolute(), clip.label, clip.device, clip.group, fold_number, "train")
            for clip in clips
            if clip not in held_out_clips
        ]
        for clip in (clip for clip in held_out_clips if clip.device == main_device):
            rows.append((clip.file.absolute(), clip.label, main_device, clip.group, fold_number, "test"))
            samples = read_mono(clip.file, SAMPLE_RATE)
            for _ in range(RANDOM_DEVICE_COUNT):
                name = f"audio/{len(rows)}.wav"
                soundfile.write(
                    output_directory / name,
                    Recorder.create_random(rng).record_waveform(samples, SAMPLE_RATE, rng),
                    SAMPLE_RATE,
                )
                rows.append((name, clip.label, "random", clip.group, fold_number, "test"))
    with (output_directory / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
