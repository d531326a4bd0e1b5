"""Check that the benchmarks still match the library, without running them. They are not type-checked."""

import importlib
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULE_PATHS = {
    f"{path.parent.name}.{path.stem}": path
    for path in sorted(ROOT.glob("benchmarks/*/*.py"))
    if path.stem != "__init__"
}


@pytest.mark.parametrize("name", MODULE_PATHS)
def test_benchmark_import_has_no_side_effects(name, capsys, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)  # Some scripts set it, but only when they are run.
    importlib.import_module(f"benchmarks.{name}")
    assert "OPENBLAS_NUM_THREADS" not in os.environ
    assert capsys.readouterr().out == ""


def test_benchmark_docs_name_exactly_the_existing_scripts():
    scripts = {name for name, path in MODULE_PATHS.items() if '"__main__"' in path.read_text(encoding="utf-8")}
    readme = (ROOT / "benchmarks/README.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([\w.]+)`", readme, re.MULTILINE)) == scripts
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        assert set(re.findall(r"-m benchmarks\.([a-z_]+\.[a-z_]+)", page.read_text(encoding="utf-8"))) <= scripts, page


def test_download_server_setup_code_redirects_download(tmp_path):
    """The setup code is a string that patches internals, so an import does not check it."""
    from benchmarks.common.download_server import serve_archives
    from benchmarks.common.measurement import measure_process

    (tmp_path / "audio").mkdir()
    (tmp_path / "audio/a.wav").write_bytes(b"samples")
    with serve_archives(tmp_path / "audio", tmp_path / "server") as mirror:
        measure_process(*mirror.build_download_command(tmp_path / "out"), cache_directory=tmp_path / "cache")
    assert (tmp_path / "out/audio/a.wav").read_bytes() == b"samples"
