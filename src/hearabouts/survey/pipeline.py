"""From recordings to `report.html` and `label_durations.csv`."""

import csv
import io
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from hearabouts.errors import AudioError, UsageError
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.inputs import InputPaths, resolve_inputs
from hearabouts.inference.model import Model, load
from hearabouts.reports.templating import render_template
from hearabouts.retrieval.index import index_recordings
from hearabouts.retrieval.outputs import validate_archive_output
from hearabouts.storage.outputs import write_output_directory
from hearabouts.survey import page
from hearabouts.survey.durations import LabelDuration, SiteTotals, compute_label_mask, list_labels, remove_overlaps
from hearabouts.survey.examples import ExampleSampler
from hearabouts.survey.health import FaultLog, RecorderFault, iter_schedule_faults, list_zone_names
from hearabouts.survey.sites import group_by_site
from hearabouts.text import escape_csv_cell, format_notebook_html
from hearabouts.types import PathLike

_PAGE_NAME, _TABLE_NAME = "report.html", "label_durations.csv"


@dataclass(frozen=True)
class Survey:
    """The result of `summarize_recordings`.

    Attributes
    ----------
    summary
        The sentences that open the report.
    durations
        A `LabelDuration` for each site, hour and label.
    faults
        A `RecorderFault` for each kind of problem at each site.
    errors
        An `AudioError` for each unreadable file.
    """

    summary: list[str]
    durations: list[LabelDuration] = field(repr=False)
    faults: list[RecorderFault]
    errors: list[AudioError]

    def to_dataframe(self, backend: str | None = None) -> Any:
        """Return `durations` as a data frame.

        Parameters
        ----------
        backend
            "pandas", "polars" or "pyarrow". By default, the first of them that is installed.

        Returns
        -------
        DataFrame
            The columns of `label_durations.csv`.
        """
        from hearabouts.data.data_frames import build_data_frame

        names = [column.name for column in fields(LabelDuration)]
        return build_data_frame({name: [getattr(row, name) for row in self.durations] for name in names}, backend)

    def _repr_html_(self) -> str:
        return format_notebook_html(self.summary, [])


def summarize_recordings(
    model: Model | PathLike,
    audio: InputPaths,
    out: PathLike | None = None,
    *,
    time_zone: str | None = None,
    include_audio: bool = False,
    channel: int | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> Survey:
    """Measure for how long each class was heard, by site, day and hour, and check the recorders.

    Each file's results stay in the cache, so the same call resumes after an interruption, or reads only new files.

    Parameters
    ----------
    model
        A model, the path of a model file or of an export, "sounds" or "starter".
    audio
        Audio files and directories to search, or one data set, as for `Model.predict_files`. A site is a directory, or
        a value of the manifest's column `site`.
    out
        The output directory, for `report.html` and `label_durations.csv`.
    time_zone
        A name such as "Europe/Helsinki", to which the start times that state a zone are converted.
    include_audio
        Whether to embed the audio of the examples in the report.
    channel
        The channel to use, counted from 1. By default the strongest that has a signal.
    overwrite
        Replace files in `out` that hearabouts did not write, or that were edited.
    executor
        Runs the parallel work. By default the call creates threads of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    Survey
        The content of both files.

    Raises
    ------
    HearaboutsError
        If an argument is invalid, or no recording can be read.
    """
    zone, inputs = _load_zone(time_zone), resolve_inputs(audio)
    for name in (_PAGE_NAME, _TABLE_NAME) if out is not None else ():
        validate_archive_output(Path(out or "", name), inputs, [model], overwrite)
    model = load(model)
    labels, faults, totals_by_site = list_labels(model), [], {}
    with Job(executor, progress, cancellation) as job:
        # Only a timeline gives a quiet scene its true share beside a loud one.
        archive = index_recordings(model, inputs, channel, job, "windows" if model.card.is_multi_label else "timeline")
        clips_by_site, sampler = group_by_site(archive.clips, zone), ExampleSampler(len(labels))
        for site, clips in clips_by_site.items():
            totals_by_site[site], fault_log = SiteTotals(labels), FaultLog()
            for clip in job.iter_until_cancelled(clips):
                for rows in remove_overlaps(clip.indexed_clip.iter_blocks()):
                    totals_by_site[site].add_rows(clip, rows, label_mask := compute_label_mask(model, rows))
                    sampler.add_rows(site, clip, rows, label_mask)
                    fault_log.add_rows(clip, rows)
            faults += [*fault_log.iter_faults(site), *iter_schedule_faults(site, clips)]
        durations = [row for site, totals in totals_by_site.items() for row in totals.iter_durations(site)]
        zone_names = list_zone_names([clip for clips in clips_by_site.values() for clip in clips])
        summary = page.summarize_totals(totals_by_site, zone_names, faults, len(archive.errors))
        survey = Survey(summary, durations, faults, archive.errors)
        if out is None:
            return survey
        seconds_by_site = {site: totals.sum_seconds() for site, totals in totals_by_site.items()}
        seconds = np.sum(list(seconds_by_site.values()), axis=0)
        label_indices = page.select_label_indices(seconds)
        examples = sampler.render_examples(label_indices, include_audio, channel, job)
    shown_sites = list(clips_by_site)[: page.MAX_SITE_COUNT]
    html = render_template(
        "survey.html",
        survey=survey,
        card=model.card,
        labels=labels,
        label_indices=label_indices,
        seconds=seconds,
        shares=page.compute_shares(seconds),
        shares_by_site={site: page.compute_shares(seconds_by_site[site]) for site in shown_sites},
        site_count=len(clips_by_site),
        sections=[
            page.build_site_section(site, clips_by_site[site], totals_by_site[site], label_indices)
            for site in shown_sites
        ],
        examples=examples,
        format_share=page.format_share,
    )
    write_output_directory(
        Path(out), {_PAGE_NAME: html.encode(), _TABLE_NAME: _encode_table(durations)}, overwrite=overwrite
    )
    return survey


def _load_zone(name: str | None) -> ZoneInfo | None:
    try:
        return None if name is None else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, TypeError, OSError) as error:
        raise UsageError(
            f"time_zone is {name!r}, which is unknown; pass a name such as Europe/Helsinki or UTC"
        ) from error


def _encode_table(durations: Iterable[LabelDuration]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(column.name for column in fields(LabelDuration))
    for row in durations:
        writer.writerow(escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in vars(row).values())
    return text.getvalue().encode("utf-8-sig")  # Excel needs the byte-order mark.
