"""The windows on which int8 is calibrated, and the check that it keeps the model's decisions."""

import logging
from typing import NamedTuple

import numpy as np

from hearabouts.data.dataset import find_missing_files, raise_errors
from hearabouts.data.features import load_features
from hearabouts.data.layouts import DatasetSource, load_dataset
from hearabouts.errors import DataError, ModelError
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.frontend.windows import drop_silent_frames, repeat_pad_frames
from hearabouts.inference.model import Model
from hearabouts.inference.predictor import BATCH_SIZE, Predictor
from hearabouts.simulation.device_simulator import DeviceSimulator
from hearabouts.simulation.settings import Simulation
from hearabouts.types import Energies, Seconds

_log = logging.getLogger(__name__)
_MAX_CLIP_COUNT = 1000
_WINDOW_COUNT = 400  # for calibration, and as many for the check
_MAX_DRAWS_PER_WINDOW = 20
_MIN_SOUND_SECONDS: Seconds = 30.0
_MAX_REQUIRED_CLASS_COUNT = 10
_SIMULATION = Simulation(probability=0.5)  # so that the ranges also hold on other microphones
_MAX_CHANGED_FRACTION = 0.05


class CalibrationWindows(NamedTuple):
    """Both are shaped (windows, frames, bands), and come from different clips if there are two or more."""

    fitting: Energies
    held_out: Energies


def sample_calibration_windows(
    model: Model, data: DatasetSource, fold: int | str | None, job: Job
) -> CalibrationWindows:
    """Return random windows of the training clips. Raise `DataError` if those do not represent the model's input."""
    dataset, rng, card = load_dataset(data, require_label_column=False), np.random.default_rng(0), model.card
    clips = dataset.split(fold).train
    clips = tuple(clips[index] for index in rng.permutation(len(clips))[:_MAX_CLIP_COUNT])
    raise_errors([*dataset.problems, *find_missing_files(clips).values()])
    features_by_clip, problems = load_features(clips, card.frontend, job)
    for problem in problems:
        _log.error("%s", problem)
    seconds = {features: features.measure_sound_seconds(_MIN_SOUND_SECONDS) for features in features_by_clip.values()}
    if sum(seconds.values()) < _MIN_SOUND_SECONDS:
        raise DataError(
            f"{dataset.format_title(fold)}: its training clips have {sum(seconds.values()):.1f} s of sound, and "
            f"calibration needs {_MIN_SOUND_SECONDS:g} s; pass more recordings, such as the model's training data"
        )
    usable_features = [features for features in seconds if seconds[features]]
    halves = (usable_features[::2], usable_features[1::2] or usable_features)
    windows = CalibrationWindows(*(_sample_windows(half, model.predictor, rng) for half in halves))

    class_count = len({label for labels, _ in _decide_windows(model.predictor, windows.fitting) for label in labels})
    if class_count < min(len(card.classes) // 2 + 1, _MAX_REQUIRED_CLASS_COUNT):
        raise DataError(
            f"{dataset.format_title(fold)}: the model predicts only {class_count} of its {len(card.classes):,} classes "
            "in this data, so int8 could fail on the others; pass recordings of every class"
        )
    return windows


def _sample_windows(clip_features: list[Features], predictor: Predictor, rng: np.random.Generator) -> Energies:
    """A clip counts by the square root of its length, as in training."""
    frame_count, windows = predictor.card.windowing.frames, []
    simulator = DeviceSimulator(_SIMULATION, predictor.card.frontend)
    weights = np.sqrt([features.frame_count for features in clip_features])
    for index in rng.choice(len(clip_features), _WINDOW_COUNT * _MAX_DRAWS_PER_WINDOW, p=weights / weights.sum()):
        start = int(rng.integers(max(clip_features[index].frame_count - frame_count, 0) + 1))
        frames = drop_silent_frames(clip_features[index].read(start, frame_count))
        if len(frames) >= predictor.min_nonsilent_frame_count:
            windows.append(simulator(repeat_pad_frames(frames, frame_count)[None], rng)[0])
            if len(windows) == _WINDOW_COUNT:
                return np.array(windows, np.float32)
    raise DataError("the calibration data is almost all digital silence; pass recordings with sound")


def require_same_decisions(model: Model, exported_model: Model, windows: Energies) -> None:
    """Log how often the two models differ on `windows`, and raise `ModelError` if that is too often."""
    expected, actual = _decide_windows(model.predictor, windows), _decide_windows(exported_model.predictor, windows)
    changed_count = sum(
        label != expected_label or (bool(exported_model.card.detector) and is_unknown != expected_is_unknown)
        for (label, is_unknown), (expected_label, expected_is_unknown) in zip(actual, expected, strict=True)
    )
    figures = f"{changed_count} of {len(windows)} held-out windows ({changed_count / len(windows):.1%})"
    if changed_count > _MAX_CHANGED_FRACTION * len(windows):
        raise ModelError(
            f"int8 changes the label of {figures}, and the limit is {_MAX_CHANGED_FRACTION:.0%}; calibrate on "
            "recordings like the model's training data, or train with --recipe embedded"
        )
    _log.info("int8 changes the label of %s.", figures)


def _decide_windows(predictor: Predictor, windows: Energies) -> list[tuple[set[str], bool]]:
    """Return each window's classes, and whether it is unknown."""
    batches = np.split(windows, range(BATCH_SIZE, len(windows), BATCH_SIZE))
    rows = (row for batch in batches for row in np.concatenate(predictor.compute_outputs(batch), axis=1))
    outputs = (predictor.build_output(row, windows.shape[1]) for row in rows)
    return [(set(predictor.select_classes(output)), predictor.is_unknown(output)) for output in outputs]
