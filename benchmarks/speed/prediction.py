"""Compare the speed of `predict` with that of a librosa and PyTorch script, as whole processes.

    python -m benchmarks.speed.prediction DATA DEFAULT_MODEL BASELINE_MODEL CP_MOBILE_MODEL

The files are in the page cache. The last row is a loop over arrays within one process, after a warm-up.
The programs run in alternation three times, and the shortest time of each is reported.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hearabouts
from benchmarks.common.audio import SAMPLE_RATE, concatenate_clips, write_audio, write_long_audio
from benchmarks.common.measurement import HEARABOUTS_COMMAND, measure_process, print_row
from benchmarks.peers.plain_prediction import PlainPredictor


class Workload(NamedTuple):
    clip_count: int = 500
    clip_seconds: int = 10
    suffix: str = ".wav"
    sample_rate: int = SAMPLE_RATE


class TimedLabels(NamedTuple):
    seconds: float
    labels: list[str]


PEER_COMMAND = (sys.executable, "-m", "benchmarks.peers.plain_prediction")
DECODER_COMMAND = (sys.executable, "-m", "benchmarks.peers.plain_decoding")
WORKLOADS = {
    "500 WAV clips of 10 s": Workload(),
    "The same at 44.1 kHz": Workload(sample_rate=44_100),
    "The same as FLAC": Workload(suffix=".flac"),
    "The same as MP3": Workload(suffix=".mp3"),
    "The same as M4A": Workload(suffix=".m4a"),
    "500 WAV clips of 1 s": Workload(clip_seconds=1),
    "One clip, from a cold start": Workload(clip_count=1),
}
REPEAT_COUNT = 3
DISTINCT_CLIP_COUNT = 50  # The other clips are copies, because encoding is slow.


def write_workload(directory: Path, samples: np.ndarray, workload: Workload) -> Path:
    frame_count = workload.clip_seconds * workload.sample_rate
    for index in range(workload.clip_count):
        path = directory / f"{index:03}{workload.suffix}"
        if index < DISTINCT_CLIP_COUNT:
            excerpt = samples.take(np.arange(frame_count) + index * frame_count, mode="wrap")
            write_audio(path, excerpt, workload.sample_rate)
        else:
            shutil.copy(path.with_stem(f"{index % DISTINCT_CLIP_COUNT:03}"), path)
    return directory


def select_class(probabilities: dict[str, float] | None) -> str | None:
    """The peer has no detector, so it is compared with the most probable class and not with `(unknown)`."""
    return max(probabilities, key=probabilities.__getitem__) if probabilities else None


def time_process(*command: object) -> TimedLabels:
    with tempfile.TemporaryDirectory() as directory:
        process = measure_process(*command, cache_directory=Path(directory))
    rows = map(json.loads, process.stdout.splitlines())
    return TimedLabels(process.seconds, [select_class(row.get("probabilities")) or row["label"] for row in rows])


def time_loop(predict_label: Callable[[np.ndarray], str], arrays: list[np.ndarray]) -> TimedLabels:
    predict_label(arrays[0])
    start_time, labels = time.perf_counter(), list(map(predict_label, arrays))
    return TimedLabels(time.perf_counter() - start_time, labels)


def compare_prediction_times(title: str, timers: list[Callable[[], TimedLabels]]) -> None:
    """Print one row. `timers` run hearabouts with `default` and `baseline`, then the peer with those and CP-Mobile.

    A sixth one only decodes.
    """
    repeats = [[timer() for timer in timers] for _ in range(REPEAT_COUNT)]
    default, baseline, peer_default, peer_baseline, peer_cp_mobile, *decoder = map(min, zip(*repeats, strict=True))
    pairs = [(default, peer_cp_mobile), (default, peer_default), (baseline, peer_baseline)]
    ratios = [f"{peer_run.seconds / run.seconds:.1f}" for run, peer_run in pairs]
    agreement = np.mean([np.equal(run.labels, peer_run.labels) for run, peer_run in pairs[1:]])
    times = [f"{run.seconds:.2f}" for run in (*decoder, default, baseline)]
    print_row(title, *[""] * (not decoder), *times, *ratios, f"{agreement:.0%}")


def main(data: str, model_paths: list[str], directory: Path) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The peer inherits this, and is faster with it.
    samples_by_rate = {sample_rate: concatenate_clips(data, sample_rate) for sample_rate in (SAMPLE_RATE, 44_100)}
    inputs = {
        title: write_workload(directory / str(index), samples_by_rate[workload.sample_rate], workload)
        for index, (title, workload) in enumerate(WORKLOADS.items())
    }
    inputs["One WAV of an hour"] = write_long_audio(directory / "long.wav", samples_by_rate[SAMPLE_RATE], 1)
    os.sync()  # Otherwise the write-back of these files would slow whichever program runs first.
    ratio_titles = ["Against CP-Mobile", "Same `default`", "Same `baseline`"]
    print_row("Input", "Decoding, s", "`default`, s", "`baseline`, s", *ratio_titles, "Same labels")
    for title, audio in inputs.items():
        commands = [(*HEARABOUTS_COMMAND, "predict", path, audio, "--format", "jsonl") for path in model_paths[:2]]
        commands += [(*PEER_COMMAND, path, audio) for path in model_paths] + [(*DECODER_COMMAND, audio)]
        compare_prediction_times(title, [partial(time_process, *command) for command in commands])
    arrays = list(np.resize(samples_by_rate[SAMPLE_RATE], (100, 10 * SAMPLE_RATE)))
    models = map(hearabouts.load, model_paths[:2])
    predictors = [
        lambda samples, model=model: select_class(model.predict(samples, SAMPLE_RATE).probabilities) for model in models
    ]
    predictors += [partial(PlainPredictor(path).predict_samples, sample_rate=SAMPLE_RATE) for path in model_paths]
    timers = [partial(time_loop, predictor, arrays) for predictor in predictors]
    compare_prediction_times("100 arrays of 10 s, in Python", timers)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as working_directory:
        main(sys.argv[1], sys.argv[2:], Path(working_directory))
