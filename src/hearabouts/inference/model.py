"""The public `Model` class, and `load`."""

import io
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Set
from concurrent.futures import Executor
from copy import replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from hearabouts.audio.clock import StartTime
from hearabouts.audio.live import Encoding, open_microphone, open_raw_stream
from hearabouts.audio.recording import Recording, open_array, open_file
from hearabouts.audio.sources import AudioSource, is_audio_source
from hearabouts.errors import AudioError, ModelError, UsageError
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.frontend.mel import MelStream
from hearabouts.inference import model_file
from hearabouts.inference.batch_prediction import iter_file_predictions
from hearabouts.inference.complexity import check_dcase_limits, count_clip_macs
from hearabouts.inference.description import describe_card
from hearabouts.inference.inputs import InputPaths, resolve_inputs
from hearabouts.inference.live_smoothing import DEFAULT_DELAY_SECONDS
from hearabouts.inference.prediction import Prediction, PredictionIterator, PredictionList, format_html_table
from hearabouts.inference.predictor import Predictor
from hearabouts.inference.request import Request, iter_predictions, parse_start_time, predict_stream
from hearabouts.inference.timeline import DEFAULT_SMOOTHING_SECONDS
from hearabouts.text import make_name_key
from hearabouts.types import FloatArray, Hertz, PathLike, Seconds

type Audio = AudioSource | ArrayLike


class Model:
    """A trained classifier, as `hearabouts.load` and `hearabouts.train` return it. Threads can share it.

    Attributes
    ----------
    card
        The model's metadata. `info` returns it as a dictionary.
    """

    def __init__(self, artifacts: model_file.ModelArtifacts) -> None:
        self._artifacts = artifacts
        self.card = artifacts.card
        self.predictor = Predictor(artifacts)
        specialists = list(map(Model, artifacts.specialists))
        if any((model.classes, model.card.frontend) != (self.classes, self.card.frontend) for model in specialists):
            raise ModelError("a specialist has other classes or another front end; copy or train the model again")
        for specialist in specialists:  # The file records the training clips once, in the general model's card.
            specialist.card = replace(
                specialist.card,
                training_checksums=self.card.training_checksums,
                training_fingerprints=self.card.training_fingerprints,
            )
        self._specialists_by_key = dict(zip(map(make_name_key, self.card.specialists), specialists, strict=True))

    def __repr__(self) -> str:
        return f"<hearabouts.Model {self.card.recipe}: {', '.join(self.classes)}>"

    def _repr_html_(self) -> str:
        rows = list(describe_card(self.card).items())
        return format_html_table("hearabouts.Model", (), rows, len(rows))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of a prediction's `probabilities`."""
        return self.card.classes

    @property
    def artifacts(self) -> model_file.ModelArtifacts:
        """The members of the model file. They are not part of the stable interface."""
        return self._artifacts

    @cached_property
    def digest(self) -> str:
        """A hash of the model's content, which is equal for equal models. An export has that of its model."""
        return self.artifacts.compute_digest()

    def info(self) -> dict[str, Any]:
        """Return the model card.

        Returns
        -------
        dict
            The object that `hearabouts info --json` prints.
        """
        card = msgspec.json.decode(msgspec.json.encode(self.card))
        del card["training_checksums"], card["training_fingerprints"], card["learning_curve"]
        return card | {
            "macs_per_one_second_clip": count_clip_macs(self.card),
            "dcase_limits": check_dcase_limits(self.card),
            "footprint": self._compute_footprint(),
            "digest": self.digest,
        }

    def select_specialist(self, recording_device: str | None) -> Model:
        """Return the model to use for the recordings of one device.

        Parameters
        ----------
        recording_device
            The device's name, in any case. `info()["specialists"]` lists those that have a specialist.

        Returns
        -------
        Model
            That device's specialist or, if there is none, this model, which is the general one.
        """
        if not isinstance(recording_device, str | None):
            raise UsageError(f"recording_device must be a name, got {type(recording_device).__name__}; pass a str")
        return self._specialists_by_key.get(make_name_key(recording_device or ""), self)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model file atomically.

        Parameters
        ----------
        path
            The file to write, usually `NAME.hear`.
        overwrite
            Whether to replace a file that hearabouts did not write, or that was edited. A recording is never replaced.

        Raises
        ------
        HearaboutsError
            If `path` cannot be written, or must not be replaced.
        """
        require_path(path, "path")
        model_file.write_model_file(path, self.artifacts, overwrite=overwrite)

    def predict(
        self,
        audio: Audio,
        sample_rate: Hertz | None = None,
        *,
        channel: int | None = None,
        min_confidence: float = 0.0,
        closed_set: bool = False,
        recording_device: str | None = None,
        cancellation: CancellationToken | None = None,
    ) -> Prediction:
        """Predict the scene of a whole recording.

        Parameters
        ----------
        audio
            An audio file, as a path, as bytes or as a binary file object; or an array of samples. A file object is read
            from its current position, and is not closed. Samples are floats with full scale 1 or PCM integers, shaped
            (frames,), (frames, channels), (1, frames) or (2, frames).
        sample_rate
            The sample rate in Hz. It is required for samples, and not allowed for an audio file.
        channel
            The channel to use, counted from 1. By default the strongest that has a signal.
        min_confidence
            The probability below which the label is `(unsure)`.
        closed_set
            Whether to give the most probable class even to unknown sound, and never the label `(unknown)`.
        recording_device
            The name of the device that made the recording. Its specialist is used, if the model has one.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.

        Returns
        -------
        Prediction
            Its `file` is None unless `audio` is a path.

        Raises
        ------
        HearaboutsError
            If an argument is invalid, or `audio` is unreadable or shorter than 0.25 s.
        """
        request = Request("whole", channel, min_confidence, closed_set=closed_set)
        model = self.select_specialist(recording_device)
        (prediction,) = model._iter_predictions(audio, sample_rate, request, Job(cancellation=cancellation))
        return prediction

    def predict_batch(
        self,
        clips: Iterable[Audio],
        sample_rate: Hertz | None = None,
        *,
        channel: int | None = None,
        min_confidence: float = 0.0,
        closed_set: bool = False,
        executor: Executor | None = None,
        progress: ProgressOption = False,
        cancellation: CancellationToken | None = None,
    ) -> PredictionList:
        """Call `predict` for each of several clips, in parallel.

        Parameters
        ----------
        clips
            An array shaped (clips, samples), or a list of what `predict` takes as `audio`, of any lengths.
        sample_rate
            The sample rate in Hz. It is required for samples, and not allowed for an audio file.
        channel
            The channel to use, counted from 1. By default the strongest that has a signal.
        min_confidence
            The probability below which the label is `(unsure)`.
        closed_set
            Whether to give the most probable class even to unknown sound, and never the label `(unknown)`.
        executor
            Runs the parallel work. By default the call creates threads or processes of its own, and stops them on
            return.
        progress
            True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.

        Returns
        -------
        PredictionList
            A list in the order of `clips`.

        Raises
        ------
        HearaboutsError
            If an argument is invalid, or a clip cannot be used. The message then gives the clip's index.
        """
        request = Request("whole", channel, min_confidence, closed_set=closed_set)
        if not _is_collection(clips):
            raise UsageError(f"clips must be a stack or a list of clips, got {type(clips).__name__}; pass a list")
        if isinstance(clips, np.ndarray) and clips.ndim == 1 and clips.dtype.kind in "fiu":
            raise UsageError(f"clips has shape {clips.shape}, which is one clip; pass [clips], or call predict")

        def predict_clip(indexed_clip: tuple[int, Audio], job: Job) -> Prediction:
            index, clip = indexed_clip
            try:
                (prediction,) = self._iter_predictions(clip, sample_rate, request, job)
            except AudioError as error:
                raise AudioError(f"clips[{index}]", error.cause) from error
            return prediction

        with Job(executor, progress, cancellation) as job:
            return PredictionList(
                job.map_in_order(predict_clip, list(enumerate(clips)), "Predicting"),
                self.classes,
                self.card.is_multi_label,
            )

    def timeline(
        self,
        audio: Audio,
        sample_rate: Hertz | None = None,
        *,
        channel: int | None = None,
        min_confidence: float = 0.0,
        closed_set: bool = False,
        smoothing: Seconds = DEFAULT_SMOOTHING_SECONDS,
        start_time: datetime | str | None = None,
        cancellation: CancellationToken | None = None,
    ) -> PredictionIterator[Prediction]:
        """Divide a recording of any length into segments of one scene or of silence, in constant memory.

        Parameters
        ----------
        audio
            A path, bytes, a binary file object or an array of samples, as for `predict`. A file object must stay open
            until the results have been read.
        sample_rate
            The sample rate in Hz. It is required for samples, and not allowed for an audio file.
        channel
            The channel to use, counted from 1. By default the strongest that has a signal.
        min_confidence
            The probability below which the label is `(unsure)`.
        closed_set
            Whether to give the most probable class even to unknown sound, and never the label `(unknown)`.
        smoothing
            In a timeline, the seconds for which a new scene must be clearly the most probable to become a segment.
        start_time
            The clock time at which the recording starts, as a datetime or ISO 8601 text. By default it is read from
            the file's header, or else from its name, such as `20260314_053000.wav`.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.

        Returns
        -------
        PredictionIterator
            Contiguous segments. Each is yielded as soon as the next one is final.

        Raises
        ------
        HearaboutsError
            If an argument is invalid, or `audio` is unreadable or shorter than 0.25 s.
        """
        request = Request("timeline", channel, min_confidence, smoothing, parse_start_time(start_time), closed_set)
        job = Job(cancellation=cancellation)
        return self._wrap_results(self._iter_predictions(audio, sample_rate, request, job), request, job)

    def windows(
        self,
        audio: Audio,
        sample_rate: Hertz | None = None,
        *,
        channel: int | None = None,
        min_confidence: float = 0.0,
        closed_set: bool = False,
        cancellation: CancellationToken | None = None,
    ) -> PredictionIterator[Prediction]:
        """Predict overlapping windows of a recording without smoothing.

        Parameters
        ----------
        audio
            A path, bytes, a binary file object or an array of samples, as for `predict`. A file object must stay open
            until the results have been read.
        sample_rate
            The sample rate in Hz. It is required for samples, and not allowed for an audio file.
        channel
            The channel to use, counted from 1. By default the strongest that has a signal.
        min_confidence
            The probability below which the label is `(unsure)`.
        closed_set
            Whether to give the most probable class even to unknown sound, and never the label `(unknown)`.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.

        Returns
        -------
        PredictionIterator
            A prediction for every second, or for every half window if that is shorter.

        Raises
        ------
        HearaboutsError
            If an argument is invalid, or `audio` is unreadable or shorter than 0.25 s.
        """
        request, job = (
            Request("windows", channel, min_confidence, closed_set=closed_set),
            Job(cancellation=cancellation),
        )
        return self._wrap_results(self._iter_predictions(audio, sample_rate, request, job), request, job)

    def listen(
        self,
        stream: IO[bytes] | None = None,
        sample_rate: Hertz | None = None,
        *,
        encoding: Encoding = "s16le",
        channels: int = 1,
        channel: int | None = None,
        device: int | str | None = None,
        min_confidence: float = 0.0,
        closed_set: bool = False,
        smoothing: Seconds = DEFAULT_DELAY_SECONDS,
        cancellation: CancellationToken | None = None,
    ) -> PredictionIterator[Prediction]:
        """Predict the windows of live audio, from a microphone or from a stream of raw samples.

        Parameters
        ----------
        stream
            A binary file object of interleaved samples without a header. By default, a microphone is used.
        sample_rate
            The sample rate in Hz. It is required with `stream`; a microphone has a default.
        encoding
            The encoding of the samples in `stream`.
        channels
            The number of channels in the input.
        channel
            The channel to use, counted from 1. By default the strongest that has a signal.
        device
            A microphone's index, or a substring of its name. By default, the system's default microphone.
        min_confidence
            The probability below which the label is `(unsure)`.
        closed_set
            Whether to give the most probable class even to unknown sound, and never the label `(unknown)`.
        smoothing
            The seconds within which the label follows a clear change of scene. Shorter changes are mostly ignored.
            0 gives the unsmoothed predictions of `windows`.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.

        Returns
        -------
        PredictionIterator
            A prediction for each window, as soon as its last sample has arrived. For a microphone they have clock
            times, and continue until the iterator is closed.

        Raises
        ------
        HearaboutsError
            If an argument is invalid, or the microphone or `stream` cannot be read.
        """
        request = Request("smoothed_windows", channel, min_confidence, smoothing, closed_set=closed_set)
        job = Job(cancellation=cancellation)
        if not isinstance(channels, Integral):
            raise UsageError(f"channels must be an integer, got {channels!r}; pass 1 for mono")
        if stream is not None and (isinstance(stream, io.TextIOBase) or not hasattr(stream, "read")):
            raise UsageError(f"stream must be a binary file, got {type(stream).__name__}; for a path, call windows")
        if stream is None:
            recording = open_microphone(device, sample_rate, max(channels, channel or 1))
            request = replace(request, start_time=StartTime(datetime.now().astimezone(), "system_clock"))
        else:
            recording = open_raw_stream(stream, _require_sample_rate(sample_rate), channels, encoding)
        return self._wrap_results(iter_predictions(self.predictor, recording, None, request, job), request, job)

    def predict_files(
        self,
        paths: InputPaths,
        *,
        fold: int | str | None = None,
        timeline: bool = False,
        windows: bool = False,
        channel: int | None = None,
        min_confidence: float = 0.0,
        closed_set: bool = False,
        recording_device: str | None = None,
        smoothing: Seconds = DEFAULT_SMOOTHING_SECONDS,
        start_time: datetime | str | None = None,
        executor: Executor | None = None,
        progress: ProgressOption = True,
        cancellation: CancellationToken | None = None,
    ) -> PredictionIterator[Prediction | AudioError]:
        """Predict many files in parallel. After an interruption, the same call resumes.

        Parameters
        ----------
        paths
            Audio files and directories to search; or one data set, as a manifest, a data frame or the result of
            `load_dataset`. A data set needs no labels, and its clips are predicted from their `start` to their `end`.
        fold
            Predict only the test clips of this fold of the data set. A directory is then read as a data set.
        timeline
            Whether to give the segments of each file, as `timeline` does.
        windows
            Whether to give the windows of each file, as `windows` does.
        channel
            The channel to use, counted from 1. By default the strongest that has a signal.
        min_confidence
            The probability below which the label is `(unsure)`.
        closed_set
            Whether to give the most probable class even to unknown sound, and never the label `(unknown)`.
        recording_device
            The device that made all the recordings, whose specialist is used if the model has one. By default, each
            clip of a data set gets the specialist for its own device.
        smoothing
            In a timeline, the seconds for which a new scene must be clearly the most probable to become a segment.
        start_time
            As for `timeline`, and only for a single recording.
        executor
            Runs the parallel work. By default the call creates threads or processes of its own, and stops them on
            return.
        progress
            True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.

        Returns
        -------
        PredictionIterator
            The results in the order of `paths`. For an unreadable file, iteration yields an `AudioError` and continues,
            whereas `to_dataframe` logs the error and omits the file. Both add the error to `errors`.

        Raises
        ------
        HearaboutsError
            If an argument or the manifest is invalid.
        """
        if timeline and windows:
            raise UsageError("timeline and windows are mutually exclusive; pass only one of them")
        request = Request(
            "timeline" if timeline else "windows" if windows else "whole",
            channel,
            min_confidence,
            smoothing,
            parse_start_time(start_time),
            closed_set,
        )
        inputs = resolve_inputs(paths, fold)
        if start_time and len(set(inputs.files)) > 1:
            raise UsageError(
                f"start_time applies to one recording, got {len(set(inputs.files)):,}; "
                "put the times in the file names, as in 20260314_053000.wav"
            )
        job = Job(executor, progress, cancellation)
        models = [self.select_specialist(recording_device)] * len(inputs.files)
        if self.card.specialists and inputs.clips and recording_device is None:
            models = [self.select_specialist(clip.device) for clip in inputs.clips]
        predictors = [model.predictor for model in models]
        if not inputs.has_segments:
            results = iter_file_predictions(predictors, self.content_digest, inputs, request, job)
        elif channel is not None:
            raise UsageError("a manifest's segments use the automatic channel, as in `evaluate`; omit --channel")
        else:
            from hearabouts.inference.segment_prediction import predict_segments

            results = predict_segments(predictors, inputs.clips, request, job)
        return self._wrap_results(results, request, job)

    def embed(
        self,
        audio: Audio,
        sample_rate: Hertz | None = None,
        *,
        channel: int | None = None,
        cancellation: CancellationToken | None = None,
    ) -> FloatArray:
        """Compute the encoder's embedding, averaged over the windows of a recording.

        Parameters
        ----------
        audio
            A path, bytes, a binary file object or an array of samples, as for `predict`.
        sample_rate
            The sample rate in Hz. It is required for samples, and not allowed for an audio file.
        channel
            The channel to use, counted from 1. By default the strongest that has a signal.
        cancellation
            A token that makes the call raise `concurrent.futures.CancelledError`.

        Returns
        -------
        numpy.ndarray
            A vector of float32.

        Raises
        ------
        HearaboutsError
            If an argument is invalid, or `audio` is unreadable, too short, silent or without signal.
        """
        request = Request(channel=channel)
        recording = open_audio(audio, sample_rate, request.channel)
        stream = MelStream(recording, self.card.frontend, Job(cancellation=cancellation), request.channel)
        output = predict_stream(self.predictor, recording, stream)
        if output is None:
            has_no_signal = stream.quality_log.summarize_range(0, stream.seconds).has_no_signal
            cause = "has no signal" if has_no_signal else "is digital silence"
            raise AudioError(recording.name, f"{cause}, with no embedding; use a recording with sound")
        return output.embedding.astype(np.float32)

    def _compute_footprint(self) -> dict[str, int]:
        from hearabouts.inference.footprint import compute_model_footprint  # It imports onnx, which is slow.

        return msgspec.structs.asdict(compute_model_footprint(self.artifacts.encoder, self.predictor))

    @property
    def content_digest(self) -> str:
        """A hash of all that decides the predictions, which differs between a model and its exports."""
        return self.digest

    def _iter_predictions(
        self, audio: Audio, sample_rate: Hertz | None, request: Request, job: Job
    ) -> Iterator[Prediction]:
        file = os.fsdecode(audio) if isinstance(audio, str | os.PathLike) else None
        return iter_predictions(self.predictor, open_audio(audio, sample_rate, request.channel), file, request, job)

    def _wrap_results[Result: Prediction | AudioError](
        self, results: Iterator[Result], request: Request, job: Job
    ) -> PredictionIterator[Result]:
        def iter_results() -> Generator[Result]:
            with job:
                yield from results

        return PredictionIterator(iter_results(), self.classes, request.detail != "whole", self.card.is_multi_label)


def open_audio(audio: Audio, sample_rate: Hertz | None, channel: int | None) -> Recording:
    """Open `audio` as `Model.predict` documents it. Raise `UsageError` for any other type or a wrong `sample_rate`."""
    # With a sample rate, these buffers are arrays of samples, as NumPy reads them.
    if is_audio_source(audio) and (sample_rate is None or not isinstance(audio, bytearray | memoryview)):
        if sample_rate is not None:
            raise UsageError(
                f"sample_rate is {sample_rate!r}, but an audio file states its own; pass it only with an array"
            )
        return open_file(audio)
    samples: Any = audio
    if isinstance(samples, list | tuple | Set) and any(map(is_audio_source, islice(samples, 1))):
        raise UsageError(
            "audio must be one recording, got a list of files; call predict_files for paths, or else predict_batch"
        )
    if isinstance(samples, Mapping | Iterator) or not (np.iterable(samples) or hasattr(samples, "__array__")):
        raise UsageError(
            f"audio must be a path, bytes, a binary file or an array of samples, got {type(audio).__name__}; pass one"
        )
    return open_array(samples, _require_sample_rate(sample_rate), is_channel_selected=channel is not None)


def _is_collection(clips: object) -> bool:
    """Return whether `clips` is an ordered iterable. Text, bytes and file objects are iterable, but are one clip."""
    return not is_audio_source(clips) and not isinstance(clips, Mapping | Set) and np.iterable(clips)


def _require_sample_rate(sample_rate: Hertz | None) -> Hertz:
    if sample_rate is None:
        raise UsageError("sample_rate is required for raw samples; pass it in Hz, such as 48_000")
    return sample_rate


def require_path(value: object, parameter_name: str) -> None:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{parameter_name} must be a file name, got {type(value).__name__}; pass a str or a Path")


def _is_built_in_name(path: PathLike, name: str) -> bool:
    """A file or an export's directory with that name takes precedence."""
    return os.fspath(path) == name and not Path(path).is_file() and not model_file.find_export_file(path)


def is_starter_name(path: PathLike) -> bool:
    return _is_built_in_name(path, "starter")


def is_sounds_name(path: PathLike) -> bool:
    """Return whether `path` names the model `sounds`, or a file with other groups of AudioSet's classes."""
    return _is_built_in_name(path, "sounds") or (Path(path).suffix.lower() == ".toml" and Path(path).is_file())


def load(path: PathLike | Model) -> Model:
    """Load a model file, or the result of `export`.

    Parameters
    ----------
    path
        A model file; "starter" or "sounds" for a ready-made model, unless a file or an export has that name; or a TOML
        file that groups AudioSet's classes. A `Model` is returned unchanged. An export's file or directory gives a
        model that predicts with the export's own network, and that cannot be saved, adapted or exported again.

    Returns
    -------
    Model
        The model, ready to predict.

    Raises
    ------
    HearaboutsError
        If the file is missing, damaged, not a model, or from a newer release.
    """
    if isinstance(path, Model):
        return path
    require_path(path, "model")
    if is_starter_name(path):
        path = Path(__file__).with_name("starter.hear")
    if is_sounds_name(path):
        from hearabouts.inference import sounds

        classes = sounds.read_sound_classes(sounds.DEFINITION_PATH if os.fspath(path) == "sounds" else Path(path))
        return Model(sounds.build_sounds_artifacts(classes, os.fspath(path)))
    if export_path := model_file.find_export_file(path):
        from hearabouts.inference.exported_model import load_export

        return load_export(export_path)
    artifacts = model_file.read_model_file(path)
    try:
        return Model(artifacts)
    except Exception as error:  # onnxruntime's errors share no narrower base class.
        raise model_file.build_damaged_model_error(path) from error
