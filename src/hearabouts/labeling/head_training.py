"""Fit a new head on the encoder of an existing model, and estimate its accuracy on other recordings."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from copy import replace
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from hearabouts.audio.excerpts import EXCERPT_SAMPLE_RATE, read_excerpt
from hearabouts.data.dataset import Clip, Dataset, Split, raise_errors
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.data.splits import compute_group_ids
from hearabouts.encoders.base import EncoderGraph
from hearabouts.errors import AudioError
from hearabouts.evaluation.metrics import ConfusedPair, count_confused_pairs
from hearabouts.execution.job import CancellationToken, Job
from hearabouts.execution.progress import ProgressOption
from hearabouts.inference.model import Model, load
from hearabouts.retrieval.index import read_indexed_seconds
from hearabouts.text import NO_LABELS, format_count, format_truncated_list, join_labels
from hearabouts.training.methods.probe import Probe
from hearabouts.training.probing import fit_probe
from hearabouts.training.recipes.builtin import RECIPES
from hearabouts.training.training_data import TrainingData, prepare_training_data
from hearabouts.types import PathLike, Seconds

_WINDOWS_PER_CLIP, _MAX_WINDOW_COUNT = 8, 2000
_MIN_HELD_OUT_COUNT = 10  # clips
_MIN_EXCERPTED_SECONDS: Seconds = 120.0


@dataclass(frozen=True)
class HeadResult:
    """The result of `train_head`.

    Attributes
    ----------
    model
        The original's encoder, with the new classes.
    accuracy
        On clips whose recording was left out of a fit, heard through simulated devices. None if too few can be.
    held_out_count
        The number of such clips.
    confused_pairs
        The pairs of classes that were confused among them, the most frequent first.
    summary
        A sentence or two on the above.
    """

    model: Model
    accuracy: float | None
    held_out_count: int
    confused_pairs: list[ConfusedPair]
    summary: str


def train_head(
    model: Model | PathLike,
    data: DatasetSource,
    *,
    seed: int = 0,
    executor: Executor | None = None,
    progress: ProgressOption = True,
    cancellation: CancellationToken | None = None,
) -> HeadResult:
    """Fit a head for the classes of a data set on a model's encoder. It takes seconds, and needs no PyTorch.

    Parameters
    ----------
    model
        A model, the path of a model file, "sounds" or "starter". It is not changed.
    data
        A data set in any form that `load_dataset` accepts. Its training split is used.
    seed
        The same seed gives the same model.
    executor
        Runs the parallel work. By default the call creates threads of its own, and stops them on return.
    progress
        True displays progress on stderr, False hides it, and a callback receives each `Progress` report.
    cancellation
        A token that makes the call raise `concurrent.futures.CancelledError`.

    Returns
    -------
    HeadResult
        The new model, and its accuracy by cross-validation over recordings.

    Raises
    ------
    HearaboutsError
        If `data` is invalid, or has fewer than two labels.
    """
    model, dataset = load(model), load_dataset(data)
    raise_errors(dataset.problems)
    card, artifacts, recipe = model.card, model.artifacts, RECIPES["pretrained"]
    clips = [clip for clip in dataset.split().train if clip.label]
    epoch_count = Probe().encode_every * min(max(_MAX_WINDOW_COUNT // max(len(clips), 1), 1), _WINDOWS_PER_CLIP)
    recipe = replace(recipe, name="head", frontend=card.frontend, schedule=replace(recipe.schedule, epochs=epoch_count))
    encoder = EncoderGraph(artifacts.encoder, card.parameters, card.macs_per_window, artifacts.license_text.decode(), 1)
    with Job(executor, progress, cancellation) as job, tempfile.TemporaryDirectory() as directory:
        clips = _excerpt_long_recordings(model, clips, Path(directory), job)
        training_data = prepare_training_data(
            Dataset(dataset.source, tuple(clips), own_split=Split(tuple(clips))), None, recipe, seed, job
        )
        result = fit_probe(training_data, recipe, encoder, card.windowing, job)
    new_model = Model(replace(result.model.artifacts, card=replace(result.model.card, initialized_from=model.digest)))
    testable_clips = _find_testable_clips(training_data)
    probabilities = {clip: row for clip, row in result.held_out_probabilities.items() if clip in testable_clips}
    true_labels = [clip.label or "" for clip in probabilities]
    classes, problem = np.array(new_model.classes), training_data.problem
    labels = [join_labels(classes[problem.decide_targets(row)].tolist()) for row in probabilities.values()]
    if len(labels) < _MIN_HELD_OUT_COUNT or len(set(true_labels)) < 2:
        summary = (
            f"There are too few labels to tell how accurate it is. Label at least {_MIN_HELD_OUT_COUNT} clips, "
            "and each class in two or more recordings."
        )
        return HeadResult(new_model, None, len(labels), [], summary)
    accuracy = float(np.mean(np.equal(labels, true_labels)))
    summary = (
        f"It is right for {accuracy:.0%} of {format_count(len(labels), 'clip')} from recordings that it had not heard."
    )
    if untested_classes := set(new_model.classes).difference(*(clip.labels for clip in probabilities)):
        summary += f" Too few recordings to tell for {format_truncated_list(sorted(untested_classes))}."
    return HeadResult(new_model, accuracy, len(labels), count_confused_pairs(true_labels, labels), summary)


def _find_testable_clips(data: TrainingData) -> set[Clip]:
    """Return the clips whose labels all occur in another group too, so that a fit without their own can learn them."""
    groups_by_label = defaultdict(set)
    for clip, group_id in zip(data.train, compute_group_ids(data.train, data.links), strict=True):
        for label in clip.labels or [NO_LABELS]:
            groups_by_label[label].add(group_id)
    return {clip for clip in data.train if all(len(groups_by_label[label]) > 1 for label in clip.labels or [NO_LABELS])}


def _excerpt_long_recordings(model: Model, clips: Sequence[Clip], directory: Path, job: Job) -> list[Clip]:
    """Copy the segments of each long, indexed recording to a short one in `directory`, to avoid decoding the rest."""
    clips_by_file = defaultdict(list)
    for clip in clips:
        clips_by_file[clip.file].append(clip)

    def excerpt_file(file: Path, _job: Job) -> list[Clip]:
        file_clips, seconds = clips_by_file[file], read_indexed_seconds(model, file, job)
        if seconds < _MIN_EXCERPTED_SECONDS or sum(clip.end - clip.start for clip in file_clips) > seconds / 2:
            return file_clips
        # The directories and the name are evidence of which recordings belong together.
        path = directory.joinpath(*file.absolute().resolve().parts[1:])
        try:
            excerpts = [read_excerpt(file, clip.start, clip.end, seconds) for clip in file_clips]
        except AudioError:
            return file_clips  # Training reports the cause.
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, np.concatenate(excerpts), EXCERPT_SAMPLE_RATE, "FLOAT", format="WAV")
        bounds = np.cumsum([0, *map(len, excerpts)]) / EXCERPT_SAMPLE_RATE
        return [
            replace(clip, file=path, start=start, end=end)
            for clip, start, end in zip(file_clips, bounds, bounds[1:], strict=False)
        ]

    return [
        clip
        for file_clips in job.map_in_order(excerpt_file, list(clips_by_file), "Reading segments")
        for clip in file_clips
    ]
