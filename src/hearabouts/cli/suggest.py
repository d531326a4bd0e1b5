"""The `suggest` command."""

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


def suggest(
    model: ModelPath,
    /,
    *audio: str,
    out: Path,
    segment_count: int = 24,
    labels: Path | None = None,
    seed: int = 0,
    channel: Channel = None,
    overwrite: Overwrite = False,
    cluster: Cluster = None,
) -> None:
    """Choose the segments of recordings that are most worth labelling.

    Parameters
    ----------
    audio
        Audio files, directories to search, or one manifest.
    out
        The CSV file to write: a manifest with an empty label for each segment.
    segment_count
        The number of segments.
    labels
        A manifest or a data set with what is already labelled, which is skipped.
    seed
        The random seed. The same seed gives the same segments.
    """
    with open_cluster(cluster):
        segments = hearabouts.select_segments_to_label(
            model,
            expand_wildcards(audio),
            segment_count,
            out,
            labels=labels,
            seed=seed,
            channel=channel,
            overwrite=overwrite,
        )
    log_errors(segments.errors)
    log.info("Wrote %s: %s. Fill in its column label, then train on it.", out, format_count(len(segments), "segment"))
