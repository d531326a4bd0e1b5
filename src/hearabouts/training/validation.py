"""Running the torch classifier on held-out clips during training, to validate it and to calibrate it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from hearabouts.data.splits import compute_group_ids
from hearabouts.execution.job import Job
from hearabouts.frontend.cache import Features
from hearabouts.frontend.windows import iter_weighted_batches
from hearabouts.inference.card import Calibration, Validation, Windowing
from hearabouts.nn.classifier import Classifier
from hearabouts.simulation.device_simulator import DeviceSimulator
from hearabouts.simulation.settings import Simulation
from hearabouts.training.callbacks import EpochMetrics
from hearabouts.training.cards import compute_validation
from hearabouts.training.head_fitting import WindowLogits, encode_one_hot, fit_temperature
from hearabouts.training.training_data import TrainingData
from hearabouts.types import Seconds

_BATCH_SIZE = 32  # windows
_CALIBRATION_DEVICES_PER_CLIP = 3
_MAX_CALIBRATION_CLIP_COUNT = 600
_MAX_CALIBRATION_CLIP_SECONDS: Seconds = 10.0


def validate_classifier(
    classifier: Classifier, data: TrainingData, windowing: Windowing, epoch: int, job: Job
) -> tuple[Validation, EpochMetrics]:
    """Return `compute_validation` for the predictions of `classifier`."""
    window_logits = compute_window_logits(classifier, [data.features[clip] for clip in data.validation], windowing, job)
    return compute_validation(window_logits.compute_clip_probabilities(), data, classifier.problem, epoch)


def calibrate_classifier(classifier: Classifier, data: TrainingData, windowing: Windowing, job: Job) -> Calibration:
    """Return the temperature that suits `data.calibration` under simulated devices."""
    clips = data.calibration[:: -(-len(data.calibration) // _MAX_CALIBRATION_CLIP_COUNT)]
    features = [data.features[clip].slice_time(0, _MAX_CALIBRATION_CLIP_SECONDS) for clip in clips]
    simulator = partial(
        DeviceSimulator(Simulation(probability=0.8), features[0].frontend), rng=np.random.default_rng(data.seed)
    )
    logits = compute_window_logits(classifier, features * _CALIBRATION_DEVICES_PER_CLIP, windowing, job, simulator)
    targets = encode_one_hot([clip.label for clip in clips] * _CALIBRATION_DEVICES_PER_CLIP, data.classes)
    return Calibration(len(clips), fit_temperature(logits, targets, len(set(compute_group_ids(clips, data.links)))))


def compute_window_logits(
    classifier: Classifier,
    clip_features: Sequence[Features],
    windowing: Windowing,
    job: Job,
    transform: Callable[[Tensor], Tensor] = torch.clone,
) -> WindowLogits:
    """Return the logits for the windows that prediction would cut. `transform` may simulate a device for each clip."""

    def iter_weighted_windows() -> Iterator[tuple[int, Tensor, float]]:
        for clip_index, features in enumerate(clip_features):
            for windows, weights in iter_weighted_batches(
                features.iter_blocks(), windowing.frames, windowing.hop, keep_silence=windowing.keep_silence
            ):
                frames = torch.from_numpy(windows).to(classifier.device).flatten(0, 1)[None]
                yield from zip([clip_index] * len(windows), transform(frames).view(windows.shape), weights, strict=True)

    was_training = classifier.training
    classifier.eval()
    clip_indices, weights, logits = [], [], [np.zeros((0, classifier.class_count))]
    for batch in job.iter_until_cancelled(batched(iter_weighted_windows(), _BATCH_SIZE, strict=False)):
        clip_indices += [clip_index for clip_index, _, _ in batch]
        weights += [weight for _, _, weight in batch]
        with torch.no_grad():
            logits.append(classifier(torch.stack([window for _, window, _ in batch]))[0].cpu().numpy())
    classifier.train(was_training)
    weight_matrix = csr_array((weights, (clip_indices, range(len(weights)))), (len(clip_features), len(weights)))
    return WindowLogits(np.concatenate(logits), weight_matrix, classifier.problem)
