"""The `embed` command."""

from pathlib import Path

import hearabouts
from hearabouts.cli.options import (
    Channel,
    Cluster,
    ModelPath,
    Overwrite,
    expand_wildcards,
    log,
    log_errors,
    open_cluster,
)
from hearabouts.text import format_count


def embed(
    model: ModelPath,
    /,
    *audio: str,
    out: Path,
    channel: Channel = None,
    overwrite: Overwrite = False,
    cluster: Cluster = None,
) -> None:
    """Write the embedding of every window of recordings.

    Parameters
    ----------
    audio
        Audio files, directories to search, or one manifest.
    out
        The .npz file to write, with the arrays file, start, end and embedding.
    """
    with open_cluster(cluster):
        result = hearabouts.extract_embeddings(
            model, expand_wildcards(audio), out, channel=channel, overwrite=overwrite
        )
    log_errors(result.errors)
    row_count, size = result.embedding.shape
    log.info("Wrote %s: %s of %s.", out, format_count(row_count, "embedding"), format_count(size, "value"))
