"""A short training on a new device's examples, and its cross-validation."""

import copy
import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from hearabouts.execution.job import Job
from hearabouts.inference.card import Windowing
from hearabouts.nn.classifier import Classifier
from hearabouts.simulation.settings import Simulation
from hearabouts.training.adaptation.pseudo_labeler import PseudoLabeler, compute_band_moments
from hearabouts.training.batches import ExampleDataset
from hearabouts.training.examples import Example
from hearabouts.training.folds import NO_FOLD, assign_folds, infer_recording_ids
from hearabouts.training.loop import fit_classifier
from hearabouts.training.methods.base import Supervised
from hearabouts.training.recipes.settings import Recipe, Schedule
from hearabouts.training.training_data import TrainingData
from hearabouts.training.validation import compute_window_logits
from hearabouts.types import FloatArray, IntArray

_BATCH_SIZE, _STEP_COUNT, _LEARNING_RATE = 16, 80, 7e-4


@dataclass(frozen=True)
class FineTuner:
    """`targets` has each example's class probabilities, and its label is the most probable class.

    Methods take `indices` into `examples`, and never change `original_classifier`.
    """

    original_classifier: Classifier
    pseudo_labeler: PseudoLabeler | None
    recipe: Recipe
    windowing: Windowing
    data: TrainingData
    examples: Sequence[Example]
    targets: Tensor
    job: Job

    @property
    def class_indices(self) -> IntArray:
        return self.targets.argmax(1).numpy()

    @cached_property
    def recording_ids(self) -> IntArray:
        return infer_recording_ids(self.examples, self.data.links)

    @property
    def tested_indices(self) -> IntArray:
        """The examples that `cross_val_predict` holds out."""
        return np.flatnonzero(self._folds != NO_FOLD)

    def correct_spectrum(self, indices: IntArray, strength: float = 1.0, match_deviation: bool = True) -> Classifier:
        """Return a classifier that maps each band's statistics to the training devices' for the same mix of classes."""
        classifier = copy.deepcopy(self.original_classifier)
        if self.pseudo_labeler:
            (mean, mean_square), (reference_mean, reference_square) = self.compute_moments(indices)
            variance_ratio = (mean_square - mean**2) / (reference_square - reference_mean**2)
            deviation_ratio = variance_ratio.nan_to_num(1).clamp(1 / 9, 9).sqrt() ** int(match_deviation)
            classifier.scaling.correct_bands(reference_mean.lerp(mean, strength), reference_mean, deviation_ratio)
        return classifier

    def compute_moments(self, indices: IntArray) -> tuple[Tensor, Tensor]:
        """Return the mean band moments of the examples, and those of the training data for the same classes."""
        assert self.pseudo_labeler
        return self._moments[indices].mean(0), self.pseudo_labeler.moments[self.class_indices[indices]].mean(0)

    def fine_tune_classifier(self, indices: IntArray) -> Classifier:
        schedule = Schedule(
            epochs=math.ceil(_STEP_COUNT * _BATCH_SIZE / len(indices)),
            batch_size=_BATCH_SIZE,
            balance_classes=True,
            learning_rate=_LEARNING_RATE,
            shape="one_cycle",
            label_smoothing=self.recipe.schedule.label_smoothing,
            accelerator=self.recipe.schedule.accelerator,
        )
        augmentation = replace(self.recipe.augmentation, time_roll=True, simulation=Simulation())
        recipe = replace(self.recipe, method=Supervised(), schedule=schedule, augmentation=augmentation)
        examples, targets = [self.examples[index] for index in indices], self.targets[indices]
        dataset = ExampleDataset(examples, _BATCH_SIZE, targets, targets[:, :0], targets[:, :0])
        classifier = self.correct_spectrum(indices).train()
        return fit_classifier([dataset], self.data, recipe, self.windowing, self.job, None, classifier).classifier

    def predict_proba(self, classifier: Classifier, indices: IntArray) -> FloatArray:
        features = [self.examples[index].features for index in indices]
        return compute_window_logits(classifier, features, self.windowing, self.job).compute_clip_probabilities()

    def cross_val_predict(self) -> FloatArray:
        """Return the probabilities of each of `tested_indices`, from a fine-tuning without its whole recording."""
        folds, probabilities = self._folds, np.zeros(self.targets.shape)
        for fold in np.unique(folds[self.tested_indices]):
            classifier = self.fine_tune_classifier(np.flatnonzero(folds != fold))
            probabilities[folds == fold] = self.predict_proba(classifier, np.flatnonzero(folds == fold))
        return probabilities[self.tested_indices]

    @cached_property
    def _moments(self) -> Tensor:
        return compute_band_moments(self.examples, self.original_classifier.scaling)

    @cached_property
    def _folds(self) -> IntArray:
        return assign_folds(self.recording_ids, self.class_indices)
