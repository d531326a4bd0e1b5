"""Plot a timeline above its recording's spectrogram."""

import io
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from hearabouts.audio.sources import is_audio_source, open_source
from hearabouts.errors import UsageError
from hearabouts.execution.job import Job
from hearabouts.frontend.filters import compute_band_centers
from hearabouts.frontend.mel import MelStream
from hearabouts.inference.model import Audio, Model, load, open_audio, require_path
from hearabouts.inference.prediction import NO_SIGNAL, SILENCE, UNKNOWN, UNSURE, Prediction
from hearabouts.reports.charts import COLORS, EVIDENCE_COLORMAP
from hearabouts.reports.evidence import compute_evidence_map
from hearabouts.storage.outputs import open_output, validate_output_path
from hearabouts.text import escape_unprintable, format_duration
from hearabouts.types import FloatArray, Hertz, PathLike

_MAX_COLUMN_COUNT = 1600
_HATCHES = ("", "////", "....", "xxxx", "----")
_NON_CLASS_COLORS = {SILENCE: "#ffffff", NO_SIGNAL: "#f6e7c1", UNSURE: "#c4c9cf", UNKNOWN: "#7d8590"}
_TICK_STEPS_SECONDS = (0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 86_400, 432_000)


def infer_image_format(out: PathLike) -> str:
    image_format = Path(out).suffix.lower()[1:]
    if image_format not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:
        raise UsageError(f"{out}: has no supported image extension; end the name in .png, .svg or .pdf")
    return image_format


def plot_timeline(
    model: Model | PathLike,
    audio: Audio,
    out: PathLike,
    *,
    sample_rate: Hertz | None = None,
    channel: int | None = None,
    segments: Iterable[Prediction] = (),
    explain: bool = False,
    overwrite: bool = False,
) -> None:
    """Plot a recording's timeline above its spectrogram, and save it as an image.

    Parameters
    ----------
    model
        A model, the path of a model file, "sounds" or "starter".
    audio
        An audio file as a path, bytes or a binary file object, or an array of samples. A file object is read from
        its current position, need not be seekable, and stays open.
    out
        The image file to write. Its extension, such as .png, .svg or .pdf, selects the format.
    sample_rate
        The sample rate in hertz of an array of samples. Omit it for a file.
    channel
        The channel to use, counted from 1. By default it is selected as in `Model.timeline`.
    segments
        The segments to plot, from `Model.timeline`. By default they are computed with its default settings.
    explain
        Whether to add a panel that shows which bands and times support the label of their segment.
    overwrite
        Whether to replace a file that hearabouts did not write, or that was edited.

    Raises
    ------
    UsageError
        If the extension of `out` is not that of an image format.
    AudioError
        If `audio` cannot be read.
    HearaboutsError
        If `out` is a recording, a model or an input, or needs `overwrite`.
    """
    input_paths = [path for path in (model, audio) if isinstance(path, str | os.PathLike)]
    model = load(model)
    require_path(out, "out")
    image_format, frontend = infer_image_format(out), model.card.frontend
    validate_output_path(out, inputs=input_paths, overwrite=overwrite)
    with Job() as job, _open_rereadable_audio(audio) as rewind_audio:
        segments = list(segments) or list(model.timeline(rewind_audio(), sample_rate, channel=channel))
        duration = segments[-1].end
        stream = MelStream(open_audio(rewind_audio(), sample_rate, channel), frontend, job, channel)
        energies = _downsample_energies(stream, max(frontend.count_frames(duration), 1), frontend.bands)
        evidence = None
        if explain:
            stream = MelStream(open_audio(rewind_audio(), sample_rate, channel), frontend, job, channel)
            labels_by_start = [(segment.start, segment.label) for segment in segments]
            evidence = compute_evidence_map(model.predictor, stream, duration, labels_by_start, job)
    decibels = frontend.to_decibels(energies + 1e-20)

    figure = Figure((12, 4.6 + 2.2 * explain), dpi=130, layout="constrained")
    all_axes = figure.subplots(
        2 + explain, sharex=True, height_ratios=(1 + 2 * model.card.is_multi_label, 6, 4)[: 2 + explain]
    )
    timeline_axes, spectrogram_axes = all_axes[:2]
    max_db = float(np.percentile(decibels, 99.9)) if energies.any() else 0.0
    extent = (0, duration, -0.5, frontend.bands - 0.5)
    spectrogram_axes.imshow(
        decibels.T, "magma", vmin=max_db - 60, vmax=max_db, origin="lower", aspect="auto", extent=extent
    )
    centers_hz = compute_band_centers(frontend)
    ticks_hz = [hz for hz in (250, 500, 1000, 2000, 4000, 8000) if centers_hz[0] < hz < centers_hz[-1]]
    if evidence:
        limit = evidence.limit
        image = all_axes[2].imshow(
            evidence.values.T,
            EVIDENCE_COLORMAP,
            vmin=-limit,
            vmax=limit,
            origin="lower",
            aspect="auto",
            extent=extent,
            interpolation="nearest",
        )
        figure.colorbar(image, label="Evidence for the label (log-odds)", pad=0.01)
    for axes in all_axes[1:]:
        axes.set_yticks(
            np.interp(ticks_hz, centers_hz, np.arange(len(centers_hz))), [f"{hz / 1000:g}" for hz in ticks_hz]
        )
        axes.set_ylabel("Frequency (kHz)")
    spectrogram_axes.vlines([segment.start for segment in segments[1:]], *extent[2:], "white", linewidth=0.6, alpha=0.7)
    _configure_time_axis(all_axes[-1], segments)
    timeline_axes.set_title(escape_unprintable(Path(segments[0].file or "").name), loc="left", parse_math=False)
    handles = _draw_segments(timeline_axes, segments, model.classes, model.card.is_multi_label)
    legend = figure.legend(
        handles, [str(handle.get_label()) for handle in handles], loc="outside lower center", ncols=6, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    with (
        open_output(out, inputs=input_paths, overwrite=overwrite) as file,
        warnings.catch_warnings(action="ignore", category=UserWarning),  # Missing glyphs
    ):
        figure.savefig(file, format=image_format)


@contextmanager
def _open_rereadable_audio(audio: Audio) -> Iterator[Callable[[], Audio]]:
    """Yield a function that returns `audio` from its start on each call, since reading consumes a file object."""
    if not (is_audio_source(audio) and hasattr(audio, "read")):
        yield lambda: audio
        return
    with open_source(audio) as source:

        def create_reader() -> Audio:
            content = source.content.slice_bytes()
            vars(content)["name"] = source.name  # For error messages
            return io.BufferedReader(content)

        yield create_reader


def _downsample_energies(stream: MelStream, frame_count: int, band_count: int) -> FloatArray:
    """Average the `frame_count` frames of `stream` into at most `_MAX_COLUMN_COUNT` columns, in constant memory."""
    column_count, offset = min(_MAX_COLUMN_COUNT, frame_count), 0
    sums, counts = np.zeros((column_count, band_count)), np.zeros((column_count, 1))
    for block in stream:
        frame_columns = np.minimum((offset + np.arange(len(block))) * column_count // frame_count, column_count - 1)
        columns, start_indices, sizes = np.unique(frame_columns, return_index=True, return_counts=True)
        sums[columns] += np.add.reduceat(block, start_indices, dtype=float)
        counts[columns, 0] += sizes
        offset += len(block)
    return sums / np.maximum(counts, 1)


def _draw_segments(axes: Axes, segments: Sequence[Prediction], classes: Sequence[str], has_lanes: bool) -> list[Patch]:
    """Draw `segments` and return the legend's handles. A label's colour depends only on its index in `classes`.

    With `has_lanes`, each label has a row of its own, since several may apply at once.
    """
    handles: list[Patch] = []
    for index, label in enumerate([*classes, *_NON_CLASS_COLORS]):
        if matches := [segment for segment in segments if label in (segment.labels or [segment.display_label])]:
            bars = [(segment.start, segment.end - segment.start) for segment in matches]
            color = _NON_CLASS_COLORS.get(label, COLORS[index % len(COLORS)])
            hatch = "" if label in _NON_CLASS_COLORS else _HATCHES[index // len(COLORS) % len(_HATCHES)]
            axes.broken_barh(bars, (has_lanes * len(handles), 1), facecolor=color, hatch=hatch, hatchcolor="white")
            handles.append(
                Patch(
                    facecolor=color, hatch=hatch, hatchcolor="white", edgecolor="grey", label=escape_unprintable(label)
                )
            )
    axes.set(ylim=(len(handles) if has_lanes else 1, 0), yticks=[])
    axes.tick_params(bottom=False)
    return handles


def _configure_time_axis(axes: Axes, segments: Sequence[Prediction]) -> None:
    clock_start, duration = segments[0].clock_start, segments[-1].end
    step = next((step for step in _TICK_STEPS_SECONDS if duration / step <= 12), duration / 12)
    midnight = clock_start and clock_start.replace(hour=0, minute=0, second=0, microsecond=0)
    seconds_since_midnight = (clock_start - midnight).total_seconds() if clock_start and midnight else 0

    def format_tick(seconds: float, _: int) -> str:
        if not clock_start or step < 1:
            return format_duration(seconds).removesuffix(".0")
        return f"{clock_start + timedelta(seconds=seconds):{'%d %b %H:%M' if duration > 86_400 else '%H:%M:%S'}}"

    axes.set_xticks(np.arange(-seconds_since_midnight % step, duration + 1e-9, step))
    axes.xaxis.set_major_formatter(FuncFormatter(format_tick))
    axes.set(xlim=(0, duration), xlabel=f"Time, from {clock_start:%Y-%m-%d %H:%M:%S}" if clock_start else "Time")
