"""Measure the wall time and peak memory of a process on Unix, and print results as Markdown rows."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

HEARABOUTS_COMMAND = (sys.executable, "-m", "hearabouts")

# A small intermediate process, because a child inherits its parent's peak memory.
_LAUNCHER_CODE = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start_time, usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float
    """The peak resident memory of the largest process."""
    stdout: str


def measure_process(*command: object, cache_directory: Path, stdin: IO[bytes] | None = None) -> Measurement:
    """Run `command` with `cache_directory` as its cache. If it fails, exit with its stderr."""
    environment = os.environ | {"HEARABOUTS_CACHE": str(cache_directory), "HEARABOUTS_QUIET": "1"}
    launcher = [sys.executable, "-S", "-c", _LAUNCHER_CODE, *map(str, command)]
    process = subprocess.run(launcher, stdin=stdin, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr)
    seconds, max_rss = map(float, process.stderr.split()[-2:])
    return Measurement(seconds, max_rss * (1e-6 if sys.platform == "darwin" else 1.024e-3), process.stdout)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
