"""Measure timelines of one and ten hours, their boundary error at known scene changes, and the cost of `listen`.

    python -m benchmarks.speed.long_recordings DATA MODEL

MODEL must have been trained on DATA's first fold.
"""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

import hearabouts
from benchmarks.common.audio import SAMPLE_RATE, concatenate_clips, read_mono, write_long_audio
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row

LISTEN_SECONDS, STARTUP_SECONDS = 30, 3
BLOCKS_PER_SECOND = 50


def measure_long_files(samples: np.ndarray, model_path: str, directory: Path) -> None:
    for hours in (1, 10):
        command = [*HEARABOUTS_COMMAND, "predict", model_path, write_long_audio(directory / "long.wav", samples, hours)]
        for options in ((), ("--timeline",), ("--plot", directory / "long.png")):
            process = measure_process(*command, *options, cache_directory=directory)
            print_row(
                f"{hours} h", *options[:1] or [""], f"{process.seconds:.1f} s", f"{process.peak_megabytes:.0f} MB"
            )


def measure_boundary_errors(data: str, model: hearabouts.Model) -> None:
    """Use the test recordings that `model` classifies correctly, concatenated in random order at equal RMS level."""
    clips_by_recording = defaultdict(list)
    for clip in hearabouts.load_dataset(data).split(1).test:
        clips_by_recording[clip.label, clip.group, clip.device].append(clip)
    labels, recordings = [], []
    for (label, _, _), clips in clips_by_recording.items():
        samples = np.concatenate([read_mono(clip.file) for clip in clips])
        if len(samples) >= 20 * SAMPLE_RATE and model.predict(samples, SAMPLE_RATE).label == label:
            labels.append(label)
            recordings.append(samples / samples.std())
    rng = np.random.default_rng(0)
    order = rng.permutation(len(recordings))
    labels, recordings = np.array(labels)[order], [recordings[index][rng.integers(SAMPLE_RATE) :] for index in order]
    end_times = np.cumsum([len(samples) / SAMPLE_RATE for samples in recordings])
    true_boundaries = end_times[:-1][labels[:-1] != labels[1:]]
    for smoothing_seconds in (0, 8):
        segments = model.timeline(np.concatenate(recordings), SAMPLE_RATE, smoothing=smoothing_seconds)
        predicted_boundaries = np.array([segment.start for segment in segments][1:])
        errors = np.abs(true_boundaries[:, None] - predicted_boundaries).min(1)
        print(
            f"Smoothing {smoothing_seconds} s: {len(predicted_boundaries)} boundaries for {len(true_boundaries)} "
            f"changes; median error {np.median(errors):.1f} s, {np.mean(errors <= 3):.0%} within 3 s"
        )


def measure_listen(samples: np.ndarray, model_path: str) -> None:
    """Write `samples` to `listen` in real time, in blocks of 20 ms as a recorder does."""
    pcm = (samples[: (STARTUP_SECONDS + LISTEN_SECONDS) * SAMPLE_RATE] * 2**15).astype("<i2")
    for output_format in ("jsonl", "live"):
        command = [*HEARABOUTS_COMMAND, "listen", model_path, "--rate", str(SAMPLE_RATE), "--format", output_format]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as process:
            monitor = psutil.Process(process.pid)
            for index, block in enumerate(pcm.reshape(-1, SAMPLE_RATE // BLOCKS_PER_SECOND)):
                if index == STARTUP_SECONDS * BLOCKS_PER_SECOND:
                    monitor.cpu_percent()  # Starts the interval that the next call reports.
                process.stdin.write(block.tobytes())
                time.sleep(1 / BLOCKS_PER_SECOND)
            cpu_percent, megabytes = monitor.cpu_percent(), monitor.memory_info().rss / 1e6
            print(f"listen, {output_format}: {cpu_percent:.2f} % of a core, {megabytes:.0f} MB")


def main(data: str, model_path: str) -> None:
    samples = concatenate_clips(data)
    with tempfile.TemporaryDirectory() as directory:
        measure_long_files(samples, model_path, Path(directory))
    measure_boundary_errors(data, hearabouts.load(model_path))
    measure_listen(samples, model_path)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
