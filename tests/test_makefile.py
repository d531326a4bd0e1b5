"""How the Makefile manages `.venv`. A stub stands in for uv, so nothing is installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()

pytestmark = pytest.mark.skipif(os.name == "nt" or not shutil.which("make"), reason="needs make and a POSIX shell")


@pytest.fixture
def checkout_directory(tmp_path):
    """A checkout whose `.venv` is up to date by modification times, but has no interpreter."""
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("pyvenv.cfg", ".train"):
        (tmp_path / ".venv" / name).touch()
    return tmp_path


def run_make(directory, *arguments):
    environment = {"PATH": os.environ["PATH"]}  # without the MAKEFLAGS of an outer `make test`
    return subprocess.run(["make", *arguments], cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("version", "expects_rebuild"), [("3.11.7", True), ("3.99.0", True), (None, True), (f"{PYTHON_VERSION}.10", False)]
)
def test_make_rebuilds_venv_unless_python_version_matches(checkout_directory, version, expects_rebuild):
    if version:
        (interpreter := checkout_directory / ".venv/bin/python").write_text(f"#!/bin/sh\necho Python {version}\n")
        interpreter.chmod(0o755)
    output = run_make(checkout_directory, ".venv/.train", "UV=echo").stdout
    assert (f"venv --clear --python {PYTHON_VERSION} " in output) == expects_rebuild
    assert ("pip install" in output) == expects_rebuild


@pytest.mark.parametrize(
    ("variables", "expected_remedy"),
    [(["UV=false"], f"install Python {PYTHON_VERSION}"), (["UV=.uv/bin/uv", "PYTHON=false"], "or install uv")],
)
def test_make_failed_setup_prints_remedy(checkout_directory, variables, expected_remedy):
    result = run_make(checkout_directory, "demo", *variables)
    assert (result.returncode, "pip install" in result.stdout) == (2, False)
    assert expected_remedy in result.stderr
