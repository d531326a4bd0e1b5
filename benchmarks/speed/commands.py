"""Measure the time and peak memory of each command on a small and a large input, and the time of its Python call.

    python -m benchmarks.speed.commands DATA

The large input is DATA's first fold, and the small one is 40 synthetic clips of 4 s. Every measurement starts with an
empty cache. A command is timed as a whole process. A Python call is timed from after `import hearabouts`, so its time
includes the libraries that the call imports.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import hearabouts
from benchmarks.common.audio import SAMPLE_RATE, concatenate_clips, read_mono, write_audio
from benchmarks.common.download_server import serve_archives
from benchmarks.common.measurement import HEARABOUTS_COMMAND, Measurement, measure_process, print_row
from hearabouts.data.recorders import Recorder
from hearabouts.data.synthetic import synthesize_dataset
from hearabouts.execution.job import Job

CALLS_BY_COMMAND = {
    "check {data}": "h.check({data!r})",
    "train {data} --fold 1 --epochs 10 --out {model}": "h.train({data!r}, fold=1, epochs=10, out={model!r})",
    "train {data} --fold 1 --recipe pretrained --out {pretrained}": "h.train({data!r}, 'pretrained', fold=1)",
    "info {model}": "h.load({model!r}).info()",
    "recipes default": "h.load_recipe().to_toml()",
    "cache": "h.cache_info()",
    "predict {model} {clip}": "h.load({model!r}).predict({clip!r})",
    "predict {model} {audio} --out {predictions}": "list(h.load({model!r}).predict_files({audio!r}))",
    "predict {model} {long} --timeline": "list(h.load({model!r}).timeline({long!r}))",
    "listen {model} --rate 48000": "list(h.load({model!r}).listen(open({raw!r}, 'rb'), 48000))",
    "survey {model} {audio} --out {survey}": "h.summarize_recordings({model!r}, {audio!r}, {survey!r})",
    "embed {model} {audio} --out {npz}": "h.extract_embeddings({model!r}, {audio!r}, {npz!r})",
    "search {model} {clip} {audio}": "h.find_similar_segments({model!r}, {clip!r}, {audio!r})",
    "suggest {model} {audio} --out {labels}": "h.select_segments_to_label({model!r}, {audio!r}, 24, {labels!r})",
    "export {model} --out {onnx}": "h.export({model!r}, {onnx!r})",
    "export {embedded} --target embedded --calibration-data {data} --fold 1 --out {c}": (
        "h.export({embedded!r}, {c!r}, target='embedded', calibration_data={data!r}, fold=1)"
    ),
    "evaluate {model} {data} --fold 1": "h.evaluate({model!r}, {data!r}, fold=1)",
    "evaluate {model} {data} --fold 1 --html {report}": (
        "h.write_report(h.evaluate({model!r}, {data!r}, fold=1), {report!r})"
    ),
    "score {predictions} {data} --fold 1": "h.score({predictions!r}, {data!r}, fold=1)",
    "adapt {baseline} {sample} --out {adapted}": "h.adapt({baseline!r}, {sample!r})",
    "compare {data} --recipe default baseline --fold 1 --epochs 2 --out {out}": (
        "h.compare({data!r}, ['default', 'baseline'], {out!r}, folds=[1], epochs=2)"
    ),
    "demo {data} --epochs 10 --out {out}": "h.run_demo({data!r}, {out!r}, epochs=10)",
}
TIMER_TEMPLATE = "import time, hearabouts as h; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
FILE_NAMES = {
    "model": "model.hear",
    "baseline": "baseline.hear",
    "pretrained": "pretrained.hear",
    "embedded": "embedded.hear",
    "c": "c",
    "adapted": "adapted.hear",
    "onnx": "model.onnx",
    "predictions": "predictions.tsv",
    "report": "report.html",
    "survey": "survey",
    "npz": "embeddings.npz",
    "labels": "labels.csv",
    "out": "out",
    "long": "long.wav",
    "raw": "raw",
    "sample": "sample",
}
NARROWBAND_DEVICE = Recorder(low_cut_hz=600, high_cut_hz=7000, gain_db=-25)


def prepare_inputs(data: Path, directory: Path, recording_minutes: float) -> dict[str, str]:
    """Write the commands' inputs to `directory`, and return the path for each placeholder of `CALLS_BY_COMMAND`."""
    dataset = hearabouts.load_dataset(data)
    paths = {placeholder: directory / name for placeholder, name in FILE_NAMES.items()}
    paths |= {"data": data, "clip": dataset.clips[0].file, "audio": dataset.clips[0].file.parent}
    samples = np.resize(concatenate_clips(data), round(recording_minutes * 60 * SAMPLE_RATE))
    write_audio(paths["long"], samples)
    (samples * 2**15).astype("<i2").tofile(paths["raw"])
    hearabouts.train(data, "baseline", fold=1, epochs=20, settings=["schedule.batch_size=16"], out=paths["baseline"])
    hearabouts.train(data, "embedded", fold=1, epochs=30, out=paths["embedded"])
    rng, clips = np.random.default_rng(0), dataset.split(1).train
    for index in rng.permutation(len(clips))[:100]:
        recording = NARROWBAND_DEVICE.record_waveform(read_mono(clips[index].file), SAMPLE_RATE, rng)
        write_audio(paths["sample"] / f"{index}.wav", recording)
    return {placeholder: str(path) for placeholder, path in paths.items()}


def measure_command(command: str, paths: dict[str, str]) -> list[str]:
    with tempfile.TemporaryDirectory() as directory, Path(paths["raw"]).open("rb") as stdin:
        args = (argument.format(**paths) for argument in command.split())
        process = measure_process(*HEARABOUTS_COMMAND, *args, cache_directory=Path(directory, "1"), stdin=stdin)
        return format_cells(process, time_call(CALLS_BY_COMMAND[command].format(**paths), Path(directory, "2")))


def measure_download(audio_directory: str) -> list[str]:
    with (
        tempfile.TemporaryDirectory() as directory,
        serve_archives(Path(audio_directory), Path(directory, "server")) as mirror,
    ):
        os.sync()
        process = measure_process(*mirror.build_download_command(Path(directory, "1")), cache_directory=Path(directory))
        code = f"exec({mirror.setup_code!r}); h.download('tau2020', {f'{directory}/2'!r}, server={mirror.url!r})"
        return format_cells(process, time_call(code, Path(directory)))


def time_call(code: str, cache_directory: Path) -> float:
    """Return the seconds that `code` takes in a new interpreter, which has imported hearabouts as `h`."""
    return float(
        measure_process(sys.executable, "-c", TIMER_TEMPLATE.format(code), cache_directory=cache_directory).stdout
    )


def format_cells(process: Measurement, call_seconds: float) -> list[str]:
    return [f"{process.seconds:.2f}", f"{call_seconds:.2f}", f"{process.peak_megabytes:.0f}"]


def main(data: Path, directory: Path) -> None:
    with Job() as job:
        synthetic_manifest = synthesize_dataset(directory / "synthetic", job, location_count=4)
    small_paths = prepare_inputs(synthetic_manifest, directory / "small", 0.5)
    large_paths = prepare_inputs(data, directory / "large", 30)
    print_row("Command", "Small, s", "Python, s", "MB", "Large, s", "Python, s", "MB")
    for command in CALLS_BY_COMMAND:
        title = command.format_map({placeholder: placeholder.upper() for placeholder in small_paths})
        print_row(f"`{title}`", *measure_command(command, small_paths), *measure_command(command, large_paths))
    print_row("`download NAME`", *measure_download(small_paths["audio"]), *measure_download(large_paths["audio"]))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as working_directory:
        main(Path(sys.argv[1]), Path(working_directory))
