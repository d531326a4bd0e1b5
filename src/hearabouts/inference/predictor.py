"""Mel energies to probabilities, through a model's encoder and head: for a whole clip, or window by window."""

from collections.abc import Callable, Iterable, Iterator
from copy import replace
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hearabouts.errors import ModelError
from hearabouts.frontend.windows import (
    compute_nonsilent_mask,
    drop_silent_frames,
    iter_weighted_batches,
    iter_windows,
    repeat_pad_frames,
)
from hearabouts.inference.detector import Detector, compute_p_value
from hearabouts.inference.head import Head
from hearabouts.inference.model_file import ModelArtifacts
from hearabouts.inference.problem_types import LABEL_THRESHOLD, select_class_indices
from hearabouts.inference.runtime import EMBEDDING, OnnxEncoder
from hearabouts.text import join_labels
from hearabouts.types import Energies, FloatArray, Seconds

if TYPE_CHECKING:
    from hearabouts.execution.job import Job
    from hearabouts.frontend.cache import Features

MIN_NONSILENT_SECONDS: Seconds = 0.1  # A shorter sound in silence is a click, not a scene.
BATCH_SIZE = 8  # windows
_SLIDING_HOP_SECONDS: Seconds = 1.0


@dataclass(frozen=True)
class ClipOutput:
    """Weighted means over a clip's windows."""

    probabilities: FloatArray
    logits: FloatArray
    embedding: FloatArray
    outlier_score: float
    in_distribution_score: float | None
    """None if the model has no detector."""
    frame_count: int
    """The number of non-silent frames, which is exact up to the length of a window."""

    def to_row(self) -> FloatArray:
        """Return the values that `Predictor.build_output` takes."""
        return np.concatenate([self.probabilities, self.logits, self.embedding, [self.outlier_score]])


@dataclass(frozen=True)
class Span:
    """A range of frames. Silence has no `output`."""

    start: int
    end: int
    output: ClipOutput | None


@dataclass(frozen=True)
class WindowSums:
    """A running weighted mean over windows. Prediction, validation and calibration all average windows with it."""

    value_sums: Any = 0.0
    weight_sums: Any = 0.0
    nonsilent_frame_count: int = 0
    """Counted by `Predictor`, and only up to the length of a window."""

    def add_windows(self, weights: Any, values: FloatArray) -> WindowSums:
        """Return the sums with the rows of `values` added.

        `weights` is a vector for one clip, or a matrix shaped (clips, windows), which may be sparse.
        """
        return replace(
            self,
            value_sums=self.value_sums + weights @ values,
            weight_sums=self.weight_sums + weights @ np.ones((len(values), 1)),
        )

    def compute_means(self) -> FloatArray:
        """Return the mean of each column, which is 0 for a clip without windows."""
        return self.value_sums / np.where(self.weight_sums, self.weight_sums, 1)


class Predictor:
    """Cuts mel energies into windows as `card.windowing` says, and runs `encoder` and `head` on them."""

    def __init__(self, artifacts: ModelArtifacts) -> None:
        self.card = card = artifacts.card
        self.encoder, self.head = OnnxEncoder(artifacts.encoder), Head.from_safetensors(card.head, artifacts.head)
        self.detector = Detector.from_safetensors(artifacts.detector) if card.detector else None
        self.outlier_quantiles = self.detector.quantiles if self.detector else None
        input_size, class_count = self.encoder.output_sizes.get(card.head.input), len(card.classes)
        head_shape = (class_count, class_count) if self.head.weight is None else self.head.weight.shape
        if (
            self.encoder.window_shape != (card.windowing.frames, card.frontend.bands)
            or EMBEDDING not in self.encoder.output_sizes
            or head_shape != (input_size, class_count)
            or not all(np.isfinite(tensor).all() for tensor in self.head.tensors.values())
            or (self.detector and self.encoder.output_sizes.get(self._detector_input) != len(self.detector.scale))
        ):
            raise ModelError("the model's encoder, head and detector do not match its card; copy or train it again")

    @property
    def embedding_size(self) -> int:
        return self.encoder.output_sizes[EMBEDDING]

    @property
    def min_nonsilent_frame_count(self) -> int:
        return self.card.frontend.count_frames(MIN_NONSILENT_SECONDS)

    @property
    def sliding_hop(self) -> int:
        """The number of frames between the windows of `predict_windows`."""
        return min(self.card.frontend.count_frames(_SLIDING_HOP_SECONDS), self.card.windowing.frames // 2) or 1

    def predict_clip(self, blocks: Iterable[Energies], initial_sums: WindowSums | None = None) -> ClipOutput | None:
        """Return the means over the windows of `blocks`, or None for silence. `initial_sums` covers earlier windows."""
        sums = self.accumulate_windows(blocks, initial_sums or WindowSums())
        if not sums.weight_sums or sums.nonsilent_frame_count < self.min_nonsilent_frame_count:
            return None
        return self.build_output(sums.compute_means(), sums.nonsilent_frame_count)

    def predict_features(self, features: Features, job: Job) -> ClipOutput | None:
        """Return `predict_clip` for cached `features`. It can be passed to `Job.map_in_order`."""
        return self.predict_clip(job.iter_until_cancelled(features.iter_blocks()))

    def accumulate_windows(self, blocks: Iterable[Energies], initial_sums: WindowSums) -> WindowSums:
        """Return `initial_sums` with the outputs for the windows of `blocks` added."""
        windowing, sums, frame_count = self.card.windowing, initial_sums, initial_sums.nonsilent_frame_count

        def count_nonsilent_frames(block: Energies) -> Energies:
            nonlocal frame_count
            if frame_count < max(windowing.frames, self.min_nonsilent_frame_count):
                frame_count += int(compute_nonsilent_mask(block).sum())
            return block

        blocks = map(count_nonsilent_frames, blocks)
        for windows, weights in iter_weighted_batches(
            blocks, windowing.frames, windowing.hop, keep_silence=windowing.keep_silence, batch_size=BATCH_SIZE
        ):
            sums = sums.add_windows(weights, np.concatenate(self.compute_outputs(windows), axis=1))
        return replace(sums, nonsilent_frame_count=frame_count)

    def predict_windows(
        self,
        blocks: Iterable[Energies],
        correct_window: Callable[[int, Energies], Energies] | None = None,
        hop: int = 0,
    ) -> Iterator[Span]:
        """Yield a window every `hop` or else `sliding_hop` frames, each predicted as a clip of its own.

        `correct_window` receives the start frame and the energies of each window, and returns those to predict.
        """
        windowing = self.card.windowing
        for start, window in iter_windows(blocks, windowing.frames, hop or self.sliding_hop, 0):
            window = correct_window(start, window) if correct_window else window
            output = None
            if (prepared_window := self.prepare_window(window)) is not None:
                values = np.concatenate(self.compute_outputs(prepared_window[None]), axis=1)[0]
                output = self.build_output(values, int(compute_nonsilent_mask(window).sum()))
            yield Span(start, start + len(window), output)

    def prepare_window(self, frames: Energies) -> Energies | None:
        """Return the network's input for up to a window of `frames`, or None if they have too little sound."""
        windowing, nonsilent_frames = self.card.windowing, drop_silent_frames(frames)
        if len(nonsilent_frames) < max(self.min_nonsilent_frame_count, 1):
            return None
        return repeat_pad_frames(frames if windowing.keep_silence else nonsilent_frames, windowing.frames)

    def select_class(self, output: ClipOutput) -> str:
        """Return the most probable class of `output`, whether or not the sound is known."""
        return self.card.classes[int(select_class_indices(output.probabilities))]

    def select_classes(self, output: ClipOutput) -> list[str]:
        """Return every class that applies to `output`, the most probable first."""
        if not self.card.is_multi_label:
            return [self.select_class(output)]
        indices = np.argsort(-output.probabilities, kind="stable")
        return [self.card.classes[index] for index in indices if output.probabilities[index] >= LABEL_THRESHOLD]

    def select_label(self, output: ClipOutput) -> str:
        """Return `select_classes` as a data set would label them."""
        return join_labels(self.select_classes(output))

    def get_threshold(self, output: ClipOutput) -> float:
        """Return the in-distribution score below which `output` is unknown: 0 if a class of other sound claims it."""
        config = self.card.detector
        return config.threshold if config and self.select_class(output) not in config.outlier_classes else 0.0

    def is_unknown(self, output: ClipOutput) -> bool:
        if self.card.is_multi_label and output.probabilities.max() < LABEL_THRESHOLD:
            return True
        return output.in_distribution_score is not None and output.in_distribution_score < self.get_threshold(output)

    def score_labels(self, output: ClipOutput, closed_set: bool) -> FloatArray:
        """Return the probabilities, and a last score for unknown sound. It equals the largest one at the threshold."""
        threshold, p_value = self.get_threshold(output), output.in_distribution_score
        if closed_set or p_value is None or not threshold:
            return np.append(output.probabilities, 0)
        known_weight = min(p_value / (2 * threshold), 1)
        return np.append(output.probabilities * known_weight, output.probabilities.max() * (1 - known_weight))

    def compute_outputs(self, windows: Energies) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return the probabilities, logits, embeddings and outlier scores of `windows`, each with a row per window."""
        outputs = self.encoder.encode_windows(windows)
        logits = self.head.compute_logits(outputs[self.card.head.input])
        scores: FloatArray = np.zeros(len(windows))
        if self.detector:
            scores = self.detector.compute_outlier_scores(outputs[self._detector_input])
        return self.head.problem.activate_array(logits), logits, outputs[EMBEDDING], scores[:, None]

    @property
    def _detector_input(self) -> str:
        return self.card.detector.input if self.card.detector else ""

    def build_output(self, values: FloatArray, frame_count: int) -> ClipOutput:
        """Return the output for one row of `compute_outputs`, concatenated, on `frame_count` frames of sound."""
        count, outlier_score = len(self.card.classes), float(values[-1])
        quantiles, window_fraction = self.outlier_quantiles, frame_count / self.card.windowing.frames
        p_value = None if quantiles is None else compute_p_value(quantiles, outlier_score, window_fraction)
        return ClipOutput(
            values[:count], values[count : 2 * count], values[2 * count : -1], outlier_score, p_value, frame_count
        )
