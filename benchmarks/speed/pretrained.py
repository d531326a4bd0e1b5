"""Measure the speed and memory of `pretrained`, as whole processes.

    python -m benchmarks.speed.pretrained DATA

It trains `pretrained` and `default` on fold 1 from an empty cache. It then predicts against the usual YAMNet script,
in alternation three times, and reports the shortest time of each. Last, it predicts one file of ten hours.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.audio import SAMPLE_RATE, concatenate_clips, write_long_audio
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row
from benchmarks.speed.prediction import REPEAT_COUNT, WORKLOADS, time_process, write_workload
from hearabouts.encoders import yamnet
from hearabouts.encoders.files import DIRECTORY_VARIABLE, get_encoder_directory

PEER_COMMAND = (sys.executable, "-m", "benchmarks.peers.plain_yamnet")
WORKLOAD_TITLES = ("500 WAV clips of 10 s", "The same at 44.1 kHz", "The same as FLAC")


def compare_training_times(data: str, directory: Path) -> None:
    print_row("Training", "Seconds", "MB")
    for recipe in ("pretrained", "default"):
        options = ["--recipe", recipe, "--fold", 1, "--out", directory / f"{recipe}.hear"]
        process = measure_process(*HEARABOUTS_COMMAND, "train", data, *options, cache_directory=directory / recipe)
        print_row(recipe, f"{process.seconds:.0f}", f"{process.peak_megabytes:.0f}")


def compare_prediction_times(data: str, model_path: Path, directory: Path) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The peer inherits this, and is faster with it.
    (yamnet_path := directory / yamnet.FILE.name).write_bytes(yamnet.FILE.read_content())
    # The values of the peer's head do not affect its speed.
    np.savez(head_path := directory / "head.npz", weight=np.ones((1024, 8)), bias=np.zeros(8), classes=range(8))
    print_row("Prediction", "`pretrained`, s", "YAMNet script, s", "Ratio")
    for index, title in enumerate(WORKLOAD_TITLES):
        workload = WORKLOADS[title]
        audio = write_workload(directory / str(index), concatenate_clips(data, workload.sample_rate), workload)
        os.sync()
        commands = [
            (*HEARABOUTS_COMMAND, "predict", model_path, audio, "--format", "jsonl"),
            (*PEER_COMMAND, yamnet_path, head_path, audio),
        ]
        times = [[time_process(*command).seconds for command in commands] for _ in range(REPEAT_COUNT)]
        seconds, peer_seconds = np.min(times, axis=0)
        print_row(title, f"{seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / seconds:.1f}")


def measure_long_recording(data: str, model_path: Path, directory: Path) -> None:
    audio = write_long_audio(directory / "long.wav", concatenate_clips(data, SAMPLE_RATE), 10)
    process = measure_process(*HEARABOUTS_COMMAND, "predict", model_path, audio, cache_directory=directory / "cache")
    print_row("One WAV of ten hours", f"{process.seconds:.0f} s", f"{process.peak_megabytes:.0f} MB")


def main(data: str, directory: Path) -> None:
    yamnet.FILE.read_content()  # Each timed process has an empty cache, but must not download this.
    os.environ[DIRECTORY_VARIABLE] = str(get_encoder_directory())
    compare_training_times(data, directory)
    compare_prediction_times(data, directory / "pretrained.hear", directory)
    measure_long_recording(data, directory / "pretrained.hear", directory)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as working_directory:
        main(sys.argv[1], Path(working_directory))
