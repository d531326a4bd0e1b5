"""Kill the commands that write files at random times, and fill their disk. Requires Linux.

    unshare --map-root-user --mount python -m benchmarks.robustness.fault_injection [KILL_COUNT [FULL_DISK_COUNT]]

After each fault, every file under a final name must have its previous or its expected content, and a rerun must give
the expected result. A run that succeeds despite the fault is not counted. The output and the cache are on a small
tmpfs, which the script mounts in the private mount namespace that `unshare` creates.
"""

import csv
import functools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import hearabouts
from benchmarks.common.download_server import serve_archives
from benchmarks.common.measurement import HEARABOUTS_COMMAND, print_row
from hearabouts.data.synthetic import synthesize_dataset
from hearabouts.execution.job import Job
from hearabouts.storage.outputs import record_output

type Fault = Callable[[subprocess.Popen], None]

PREVIOUS_CONTENT = b"an earlier result"


def read_outputs(directory: Path) -> dict[Path, object]:
    """Return the reproducible content of each output file. It excludes the training times in a comparison's tables."""
    contents: dict[Path, object] = {}
    for path in directory.rglob("*.*"):
        is_hidden = any(name.startswith(".") for name in path.relative_to(directory).parts)
        if path.is_file() and path.suffix != ".partial" and not is_hidden:
            content: object = path.read_bytes()
            if content != PREVIOUS_CONTENT and path.name == "results.csv":
                content = [row[:8] for row in csv.reader(path.read_text().splitlines())]
            elif content != PREVIOUS_CONTENT and path.stem in ("results", "report"):
                content = path.read_bytes().split()[-1], path.read_bytes().count(b"\n")
            contents[path.relative_to(directory)] = content
    return contents


def run_command(
    command: list[object], mount_point: Path, delay_seconds: float | None = None, inject_fault: Fault | None = None
) -> tuple[int, str]:
    """Run `command`, call `inject_fault` after `delay_seconds`, and return the exit status and stderr."""
    environment = os.environ | {"HEARABOUTS_CACHE": str(mount_point / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    options = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    # A new process group, so that SIGINT can go to the workers too, as it does on Ctrl-C.
    with subprocess.Popen(list(map(str, command)), process_group=0, **options) as process:
        try:
            process.wait(delay_seconds)
        except subprocess.TimeoutExpired:
            inject_fault(process)
        stderr = process.communicate(timeout=300)[1]
    (mount_point / "filler").unlink(missing_ok=True)
    return process.returncode, stderr


def kill_process(process: subprocess.Popen) -> None:
    signal_number = random.choice((signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT))
    if signal_number == signal.SIGINT:
        os.killpg(process.pid, signal_number)
    else:
        process.send_signal(signal_number)


def fill_disk(mount_point: Path, process: subprocess.Popen) -> None:
    with suppress(OSError), (mount_point / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))


def inject_faults(
    commands: dict[str, list[object]], output_directory: Path, kill_count: int = 30, full_disk_count: int = 12
) -> None:
    """Print a row for each fault. `commands` write to `output_directory`, whose parent is the tmpfs."""
    mount_point, expected_outputs, durations = output_directory.parent, {}, {}

    def reset_disk(name: str) -> None:
        for directory in (output_directory, mount_point / "cache"):
            shutil.rmtree(directory, ignore_errors=True)
        for path in expected_outputs.get(name, ()) if name != "download" else ():  # `download` replaces no file
            (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / path).write_bytes(PREVIOUS_CONTENT)
            record_output(output_directory / path)

    def verify_recovery(name: str, stderr: str) -> str:
        outputs, expected = read_outputs(output_directory), expected_outputs[name]
        assert "Traceback" not in stderr, stderr
        assert outputs.keys() <= expected.keys(), f"{name}: unexpected files {outputs.keys() - expected.keys()}"
        assert name == "download" or outputs.keys() == expected.keys(), (
            f"{name}: lost {expected.keys() - outputs.keys()}"
        )
        for path, content in outputs.items():
            assert content in (PREVIOUS_CONTENT, expected[path]), f"{name}: {path} is partly written"
        status, stderr = run_command(commands[name], mount_point)
        assert (status, read_outputs(output_directory)) == (0, expected), f"{name}: the rerun differs: {stderr}"
        return "resumed, correct" if "Continuing" in stderr else "correct"

    for name, command in commands.items():
        reset_disk(name)
        start_time, (status, stderr) = time.monotonic(), run_command(command, mount_point)
        assert not status, stderr
        expected_outputs[name], durations[name] = read_outputs(output_directory), time.monotonic() - start_time

    random.seed(0)
    print_row("Command", "Fault at", "Status", "Last message", "Rerun")
    for fault, fault_count in (
        (kill_process, kill_count),
        (functools.partial(fill_disk, mount_point), full_disk_count),
    ):
        for name in islice(cycle(commands), fault_count):
            status = 0
            while not status:
                reset_disk(name)
                delay_seconds = random.uniform(0, durations[name])
                status, stderr = run_command(commands[name], mount_point, delay_seconds, fault)
                assert status or read_outputs(output_directory) == expected_outputs[name], (
                    f"{name}: status 0, but wrong output"
                )
            assert fault is kill_process or status == 1, f"{name}: a full disk gave status {status}: {stderr}"
            message = stderr.strip().rpartition("\n")[2].replace(str(mount_point), "") if status > 0 else ""
            print_row(
                name, f"{delay_seconds:.1f} of {durations[name]:.1f} s", status, message, verify_recovery(name, stderr)
            )


def main(directory: Path, output_directory: Path, *fault_counts: int) -> None:
    with Job() as job:
        manifest = synthesize_dataset(directory / "small", job, location_count=8, seconds=3)
        large_directory = synthesize_dataset(directory / "large", job, location_count=40).parent
    hearabouts.train(manifest, "embedded", epochs=60, out=(model_path := directory / "embedded.hear"))
    args_by_command = {
        "train": [manifest, "--epochs", 300, "--out", output_directory / "model.hear"],
        "predict": ["starter", *[large_directory] * 4, "--timeline", "--out", output_directory / "all.csv"],
        "survey": ["starter", large_directory / "audio", "--out", output_directory],
        "embed": ["starter", large_directory / "audio", "--out", output_directory / "all.npz"],
        "suggest": ["starter", large_directory / "audio", "--out", output_directory / "labels.csv"],
        "search": [
            "starter",
            next(manifest.parent.rglob("*.wav")),
            large_directory,
            "--out",
            output_directory / "a.csv",
        ],
        "export": [model_path, "--out", output_directory / "model.onnx"],
        "export to C": [model_path, "--target", "embedded", "--calibration-data", manifest, "--out", output_directory],
        "train pretrained": [manifest, "--recipe", "pretrained", "--out", output_directory / "model.hear"],
        "adapt": [model_path, manifest, "--device", "phone", "--out", output_directory / "model.hear"],
        "evaluate": [model_path, large_directory, "--html", output_directory / "report.html"],
        "compare": [manifest, "--recipe", "default", "mcd", "--epochs", 100, "--out", output_directory],
    }
    commands = {name: [*HEARABOUTS_COMMAND, name.split()[0], *args] for name, args in args_by_command.items()}
    with serve_archives(large_directory / "audio", directory / "server") as mirror:
        commands["download"] = mirror.build_download_command(output_directory)
        inject_faults(commands, output_directory, *fault_counts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory, tempfile.TemporaryDirectory() as tmpfs_directory:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "none", tmpfs_directory], check=True)
        try:
            main(Path(working_directory), Path(tmpfs_directory, "out"), *map(int, sys.argv[1:]))
        finally:
            subprocess.run(["umount", "--lazy", tmpfs_directory], check=True)
