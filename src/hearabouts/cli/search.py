"""The `search` command."""

import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import hearabouts
from hearabouts.cli.options import Channel, Cluster, ModelPath, Overwrite, expand_wildcards, log_errors, open_cluster
from hearabouts.inference.inputs import resolve_inputs
from hearabouts.inference.output_paths import infer_output_format
from hearabouts.retrieval.outputs import validate_archive_output, write_segments
from hearabouts.storage.outputs import open_output
from hearabouts.text import escape_unprintable, format_duration


def search(
    model: ModelPath,
    clip: Path,
    /,
    *audio: str,
    top_k: int = 10,
    format: Literal["table", "csv", "jsonl"] | None = None,
    out: Path | None = None,
    channel: Channel = None,
    overwrite: Overwrite = False,
    cluster: Cluster = None,
) -> None:
    """Find the segments of recordings that sound most like a clip.

    Parameters
    ----------
    clip
        An audio file with an example of the sound.
    audio
        Audio files, directories to search, or one manifest.
    top_k
        The number of segments.
    format
        The output format. By default a table, unless --out ends in .csv, .json or .jsonl.
    out
        Write to this file.
    """
    inputs, inferred_format = resolve_inputs(expand_wildcards(audio)), format or infer_output_format(out)
    validate_archive_output(out, inputs, [model, clip], overwrite)
    with open_cluster(cluster):
        segments = hearabouts.find_similar_segments(model, clip, inputs, top_k, channel=channel)
    log_errors(segments.errors)
    encoding = "utf-8-sig" if inferred_format == "csv" else "utf-8"
    with open_output(out, encoding=encoding, overwrite=overwrite) if out else nullcontext(sys.stdout) as file:
        if inferred_format == "csv":
            write_segments(segments, file, out.parent if out else Path(), "similarity")
        elif inferred_format == "jsonl":
            file.writelines(f"{json.dumps(asdict(segment))}\n" for segment in segments)
        else:
            file.write(f"similarity  {'start':>10}  {'end':>10}  file\n")
            for segment in segments:
                times = "  ".join(f"{format_duration(seconds):>10}" for seconds in (segment.start, segment.end))
                file.write(f"{segment.similarity:10.3f}  {times}  {escape_unprintable(segment.file)}\n")
