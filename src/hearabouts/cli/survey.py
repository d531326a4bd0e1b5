"""The `survey` command."""

from pathlib import Path

import hearabouts
from hearabouts.cli.display import print_lines
from hearabouts.cli.options import (
    Channel,
    Cluster,
    Flag,
    ModelOrExportPath,
    Overwrite,
    expand_wildcards,
    log,
    log_errors,
    open_cluster,
)


def survey(
    model: ModelOrExportPath,
    /,
    *audio: str,
    out: Path,
    time_zone: str | None = None,
    include_audio: Flag = False,
    channel: Channel = None,
    overwrite: Overwrite = False,
    cluster: Cluster = None,
) -> None:
    """Report what was heard in recordings, by site, day and hour. After an interruption, the same command resumes.

    Parameters
    ----------
    audio
        Audio files, directories to search, or one manifest. Each directory, or value of a column site, is a site.
    out
        The output directory, for report.html and label_durations.csv.
    time_zone
        Give the hours in this zone, such as Europe/Helsinki. By default they are those of each recorder's clock.
    include_audio
        Embed the audio of the examples in the report.
    """
    with open_cluster(cluster):
        result = hearabouts.summarize_recordings(
            model,
            expand_wildcards(audio),
            out,
            time_zone=time_zone,
            include_audio=include_audio,
            channel=channel,
            overwrite=overwrite,
        )
    log_errors(result.errors)
    print_lines(*result.summary)
    log.info("Wrote %s and %s.", out / "report.html", out / "label_durations.csv")
