"""ONNX to LiteRT, by onnx2tf and LiteRT's quantizer, in an environment of their own that uv builds and caches."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from hearabouts.errors import HearaboutsError
from hearabouts.execution.job import POLL_INTERVAL_SECONDS, Job
from hearabouts.types import Energies

_log = logging.getLogger(__name__)
_SCRIPT_PATH = Path(__file__).with_name("scripts") / "convert_to_litert.py"


def convert_to_litert(graph: onnx.ModelProto, windows: Energies | None, metadata: dict[str, str], job: Job) -> bytes:
    """Return `graph` as a `.tflite` file with `metadata`. With `windows`, its convolutions are calibrated to int8."""
    from uv import find_uv_bin

    _log.info("Converting with onnx2tf. The first time, uv downloads it and its libraries, about 130 MB.")
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        onnx.save(graph, directory / "network.onnx")
        (directory / "metadata.json").write_text(json.dumps(metadata))
        if windows is not None:
            np.save(directory / "windows.npy", windows)
        # The environment is cached by the script's path.
        options = ["--quiet", "--no-project", "--python", sys.executable, "--script", str(_SCRIPT_PATH)]
        with (directory / "log.txt").open("wb") as log_file:
            exit_status = _run_until_cancelled([find_uv_bin(), "run", *options], directory, log_file.fileno(), job)
        if exit_status:
            last_lines = " ".join((directory / "log.txt").read_text(errors="replace").strip().splitlines()[-3:])
            raise HearaboutsError(
                f"the LiteRT converter failed ({' '.join(last_lines.split())[-400:]}); "
                "its first run needs access to PyPI, and it may lack an operator of a custom network"
            )
        return (directory / "network.tflite").read_bytes()


def _run_until_cancelled(command: list[str], directory: Path, log_descriptor: int, job: Job) -> int:
    with subprocess.Popen(command, cwd=directory, stdout=log_descriptor, stderr=log_descriptor) as process:
        try:
            while True:
                job.raise_if_cancelled()
                try:
                    return process.wait(POLL_INTERVAL_SECONDS)
                except subprocess.TimeoutExpired:
                    continue
        finally:
            process.terminate()  # uv passes the signal on to the converter.
