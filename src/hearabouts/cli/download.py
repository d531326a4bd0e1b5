"""The `download` command."""

import sys
from pathlib import Path

import hearabouts
from hearabouts.cli.display import log
from hearabouts.cli.options import Flag, Overwrite
from hearabouts.data.download import DEFAULT_SERVER_URL, EDITIONS


def download(
    name: str,
    /,
    *,
    out: Path | None = None,
    yes: Flag = False,
    server: str = DEFAULT_SERVER_URL,
    overwrite: Overwrite = False,
) -> None:
    """Download a public data set. Run it again to resume after an interruption.

    Parameters
    ----------
    name
        tau2019, tau2020 or tau2022.
    out
        The output directory. By default it is named after the data set.
    yes
        Skip the confirmation prompt, which appears only if stdin is a terminal.
    server
        The URL of Zenodo, or of a mirror with the same paths.
    """

    def confirm_download() -> bool:
        if yes or not sys.stdin.isatty():
            return True
        print("Accept the licence and download? [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    directory = hearabouts.download(name, out, server=server, confirm=confirm_download, overwrite=overwrite)
    fold = "split25" if EDITIONS[name].has_subsets else "1"
    log.info("Ready: hearabouts train %s --fold %s --out model.hear", directory, fold)
