"""The Sphinx configuration of the manual, which `make docs` builds.

The source directory is the repository's root, so the same relative links work here and on a repository host.
"""

import shutil
import sys
from pathlib import Path

from sphinx.application import Sphinx

import hearabouts

sys.path.insert(0, str(Path(__file__).parent))

project = "hearabouts"
release = hearabouts.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generate_reference"]

root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "**/node_modules"]
myst_heading_anchors = 4
# Pygments has no lexer for CSV, and parses a line of output that starts with `#` as a command.
suppress_warnings = ["misc.highlighting_failure"]

default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_mock_imports = ["torch", "safetensors.torch"]
add_module_names = False
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # The default style cannot parse `start, end`.
python_maximum_signature_line_length = 88

html_theme = "furo"  # uses the system's fonts and loads nothing from the network
html_title = f"{project} {release}"
html_copy_source = False
html_show_copyright = False

_PAGES_BY_SECTION = {
    "Getting started": ["docs/install", "docs/tutorial", "docs/first-days", "docs/glossary"],
    "How-to guides": [
        "docs/data",
        "docs/commands",
        "docs/python",
        "docs/field",
        "docs/survey",
        "docs/server",
        "docs/unknown",
        "docs/export",
        "docs/embedded",
        "docs/scale",
    ],
    "Research": ["docs/papers", "docs/curves", "docs/dcase", "docs/pytorch", "docs/extending"],
    "Reference": [
        "docs/reference/api",
        "docs/reference/nn",
        "docs/reference/cli",
        "docs/reference/settings",
        "docs/model-format",
    ],
    "Background": ["docs/methods", "docs/benchmarks", "docs/credits"],
    "Development": ["docs/architecture", "CONTRIBUTING", "CHANGELOG"],
}


def _append_navigation(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Add the sidebar's directives to the README at build time, since a repository host would show them as code."""
    if page_name == root_doc:
        for section, page_names in _PAGES_BY_SECTION.items():
            source[0] += "\n".join(["\n```{toctree}", ":hidden:", f":caption: {section}\n", *page_names, "```\n"])


def _write_index_page(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", _append_navigation)
    app.connect("build-finished", _write_index_page)
