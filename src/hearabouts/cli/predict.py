"""The `predict` command."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import replace
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path

import hearabouts
from hearabouts.cli.options import (
    Channel,
    ClosedSet,
    Cluster,
    Flag,
    MinConfidence,
    ModelOrExportPath,
    Overwrite,
    RecordingDevice,
    expand_wildcards,
    open_cluster,
    select_specialist,
)
from hearabouts.data.dataset import UNKNOWN_DEVICE
from hearabouts.errors import AudioError, HearaboutsError, UsageError
from hearabouts.inference.formats import Format, write_predictions
from hearabouts.inference.inputs import PredictionInputs, resolve_inputs
from hearabouts.inference.model_file import find_export_file
from hearabouts.inference.output_paths import (
    OutputPathResolver,
    group_by_recording,
    infer_output_format,
    validate_prediction_output,
)
from hearabouts.inference.prediction import Prediction
from hearabouts.inference.timeline import DEFAULT_SMOOTHING_SECONDS
from hearabouts.storage.outputs import is_unmodified_output, open_output
from hearabouts.types import PathLike

_log = logging.getLogger(__name__)
type _Results = Iterator[Prediction | AudioError]
type _Writer = Callable[..., None]


def predict(
    model: ModelOrExportPath,
    /,
    *audio: str,
    fold: str | None = None,
    timeline: Flag = False,
    windows: Flag = False,
    format: Format | None = None,
    out: Path | None = None,
    plot: Path | None = None,
    explain: Flag = False,
    overwrite: Overwrite = False,
    channel: Channel = None,
    min_confidence: MinConfidence = 0.0,
    closed_set: ClosedSet = False,
    recording_device: RecordingDevice = None,
    smoothing: float = DEFAULT_SMOOTHING_SECONDS,
    start_time: datetime | None = None,
    cluster: Cluster = None,
) -> None:
    """Predict the acoustic scene of recordings.

    Parameters
    ----------
    audio
        Audio files, directories to search, or one manifest.
    fold
        Predict the test clips of this fold of a manifest or data set, as `evaluate` does.
    timeline
        Divide each recording into scenes. --plot, --start-time and the formats audacity and raven imply it.
    windows
        Write an unsmoothed prediction for each second, or for each half window if that is shorter.
    format
        The output format. By default a table, unless --out ends in .csv, .json, .jsonl, .tsv or .selections.txt,
        or is named like a DCASE submission: NAME.output.csv.
    out
        Write to this file; for the Audacity labels of several recordings, to this directory.
    plot
        Plot the timeline to this image file; for several recordings, to this directory.
    explain
        Add to the plot which bands and times support each label.
    smoothing
        In a timeline, the seconds for which a new scene must be clearly the most probable to become a segment.
    start_time
        The recording's start time, such as 2026-03-14T05:30:00. By default it is read from the file's header or name.
    """
    if not audio:
        raise UsageError("there is nothing to predict; pass a model, then recordings, as in `predict starter walk.wav`")
    if explain and not plot:
        raise UsageError("--explain applies only to the plot; add --plot FILE.png")
    if plot and windows:
        raise UsageError("--plot draws a timeline, not windows; omit --windows")
    audio, format = expand_wildcards(audio), format or infer_output_format(out)
    timeline |= bool(plot) or (not windows and (bool(start_time) or format in ("audacity", "raven")))
    if format == "dcase" and (timeline or windows):
        raise UsageError("a DCASE submission has one line for each file; use --format csv")
    if out and len(audio) > 1 and is_unmodified_output(out):  # A wildcard also matches the previous run's output.
        audio = tuple(path for path in audio if Path(path) != out) or audio
    inputs = resolve_inputs(audio, fold)
    _validate_segment_options(inputs, format, plot)
    is_single_file = len(audio) == 1 and len(inputs.files) <= 1 and not Path(audio[0]).is_dir()
    if format == "audacity" and not out and not is_single_file:
        raise UsageError("an Audacity label file describes one recording; for several, add --out DIRECTORY")
    label_paths = OutputPathResolver(out, inputs, ".txt") if out and format == "audacity" else None
    plot_paths = OutputPathResolver(plot, inputs, ".png") if plot else None
    output_file = None if label_paths and label_paths.is_directory else out
    model = find_export_file(model) or model
    _validate_outputs(output_file, plot_paths, inputs, model, overwrite)

    loaded_model = hearabouts.load(model)
    select_specialist(loaded_model, recording_device, any(clip.device != UNKNOWN_DEVICE for clip in inputs.clips))
    write_results = partial(
        write_predictions,
        card=loaded_model.card,
        format=format,
        timed=timeline or windows or (format == "table" and inputs.has_segments),
        full_precision=bool(inputs.clips) and not (timeline or windows),
    )
    with (
        open_cluster(cluster),
        loaded_model.predict_files(
            inputs,
            timeline=timeline,
            windows=windows,
            channel=channel,
            min_confidence=min_confidence,
            closed_set=closed_set or format == "dcase",  # The challenge has no label for unknown sound.
            recording_device=recording_device,
            smoothing=smoothing,
            start_time=start_time,
            progress=bool(out) or not sys.stdout.isatty() or is_single_file,
        ) as file_results,
    ):
        results = _log_errors(file_results)
        if format == "dcase" and inputs.clips:
            results = _apply_manifest_names(results, inputs)
        if plot_paths:
            devices = dict(zip(inputs.files, (clip.device for clip in inputs.clips), strict=False))

            def plot_recording(recording: str, path: Path, segments: Sequence[Prediction]) -> None:
                specialist = loaded_model.select_specialist(recording_device or devices.get(recording))
                hearabouts.plot_timeline(
                    specialist,
                    recording,
                    path,
                    channel=channel,
                    segments=segments,
                    explain=explain,
                    overwrite=overwrite,
                )

            results = _plot_recordings(results, plot_recording, plot_paths)
        if label_paths:
            _write_label_files(results, write_results, label_paths, [model, *audio], overwrite)
        else:
            # Excel needs the byte-order mark. The readers of the other formats and of pipes would take it for text.
            _write_output(results, write_results, out, "utf-8-sig" if format == "csv" else "utf-8", overwrite)


def _validate_segment_options(inputs: PredictionInputs, format: Format, plot: Path | None) -> None:
    if inputs.has_segments and (plot or format in ("audacity", "raven")):
        option = "--plot" if plot else f"--format {format}"
        raise UsageError(f"{option} needs whole recordings, but the manifest has segments; pass the recordings")
    if inputs.has_segments and format == "dcase":
        raise UsageError("a DCASE submission has no times, but the manifest has segments; use --format csv")


def _validate_outputs(
    output_file: Path | None,
    plot_paths: OutputPathResolver | None,
    inputs: PredictionInputs,
    model: Path,
    overwrite: bool,
) -> None:
    """Validate the outputs that are single files. Those in an output directory are validated as they are written."""
    if output_file and plot_paths:
        resolved_file, plot_files = output_file.resolve(), map(plot_paths.get_path, inputs.files)
        if any(path.resolve().is_relative_to(resolved_file) for path in chain([plot_paths.out], plot_files)):
            raise UsageError(f"--plot {plot_paths.out} conflicts with --out {output_file}; use different names")
    if output_file:
        validate_prediction_output(output_file, inputs, model, overwrite)
    if plot_paths and not plot_paths.is_directory:
        from hearabouts.reports.timeline_plot import infer_image_format

        infer_image_format(plot_paths.out)
        validate_prediction_output(plot_paths.out, inputs, model, overwrite)


def _log_errors(results: _Results) -> _Results:
    for result in results:
        if isinstance(result, AudioError):
            _log.error("%s", result)
        yield result


@contextmanager
def _log_output_failure() -> Iterator[None]:
    """Let a job continue with the next recording if one recording's output is refused."""
    try:
        yield
    except HearaboutsError as error:
        _log.error("%s", error)


def _write_output(results: _Results, write_results: _Writer, out: Path | None, encoding: str, overwrite: bool) -> None:
    """Write `results` to `out` or stdout. If all are errors, write nothing, so that an existing `out` is kept."""
    first_results = []
    for result in results:
        first_results.append(result)
        if isinstance(result, Prediction):
            break
    else:
        return
    with (
        open_output(out, encoding=encoding, streaming=True, overwrite=overwrite) if out else nullcontext(sys.stdout)
    ) as file:
        write_results(chain(first_results, results), out=file)


def _write_label_files(
    results: _Results,
    write_results: _Writer,
    paths: OutputPathResolver,
    input_paths: Sequence[PathLike],
    overwrite: bool,
) -> None:
    for recording, segments in group_by_recording(results):
        if recording:
            with (
                _log_output_failure(),
                paths.claim_path(recording) as path,
                open_output(path, encoding="utf-8", inputs=input_paths, overwrite=overwrite) as file,
            ):
                write_results(segments, out=file)


def _apply_manifest_names(results: _Results, inputs: PredictionInputs) -> _Results:
    names = {file: clip.name for file, clip in zip(inputs.files, inputs.clips, strict=True)}
    return (replace(result, file=names[result.file or ""]) for result in results if isinstance(result, Prediction))


def _plot_recordings(
    results: _Results, plot_recording: Callable[[str, Path, Sequence[Prediction]], None], paths: OutputPathResolver
) -> _Results:
    for recording, group in group_by_recording(results):
        recording_results = list(group)
        if recording:
            segments = [result for result in recording_results if isinstance(result, Prediction)]
            with _log_output_failure(), paths.claim_path(recording) as path:
                plot_recording(recording, path, segments)
        yield from recording_results
