"""The one training loop, for every network and method."""

import copy
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from hearabouts.execution.job import Job
from hearabouts.frontend.windows import drop_silent_frames
from hearabouts.inference.card import Calibration, Validation, Windowing
from hearabouts.nn.classifier import Classifier
from hearabouts.training.batches import Batch, BatchLoader, ExampleDataset
from hearabouts.training.callbacks import Callback, EpochMetrics, ignore_metrics
from hearabouts.training.checkpoints import Checkpoint
from hearabouts.training.continuation import copy_initial_weights, get_inherited_calibration
from hearabouts.training.crops import sample_probe_windows
from hearabouts.training.cuda_graph import GraphedUpdate
from hearabouts.training.distributed import get_rank, get_world_size
from hearabouts.training.distributed.sync_batch_norm import synchronize_batch_norm
from hearabouts.training.examples import count_epochs
from hearabouts.training.gradient_check import select_verified_device
from hearabouts.training.hardware import configure_torch, seed_torch, select_torch_device, should_use_bfloat16
from hearabouts.training.learner import Learner
from hearabouts.training.loss_monitor import DivergenceError, LossMonitor, LossSums, StepLosses, build_divergence_error
from hearabouts.training.recipes.settings import Recipe
from hearabouts.training.training_data import TrainingData
from hearabouts.training.validation import calibrate_classifier, validate_classifier
from hearabouts.types import Seconds

_log = logging.getLogger(__name__)
_CALIBRATION_CYCLE_FRACTION = 0.35  # of the steps
_MAX_VALIDATION_COUNT = 50  # where validation only draws the curve, and selects no epoch
_MAX_LOGIT = 1e4  # In float32, a probability already rounds to 0 at a difference of about 100.


class TrainerState(msgspec.Struct):
    """The completed steps and their duration, the metrics so far, the selected validation and the calibration."""

    step_count: int = 0
    seconds: Seconds = 0.0
    validation: Validation | None = None
    calibration: Calibration | None = None
    history: list[EpochMetrics] = []
    loss_sums: LossSums = msgspec.field(default_factory=LossSums)


@dataclass(frozen=True)
class FitResult:
    classifier: Classifier
    epoch_count: int
    state: TrainerState


def fit_classifier(
    datasets: Sequence[ExampleDataset],
    data: TrainingData,
    recipe: Recipe,
    windowing: Windowing,
    job: Job,
    checkpoint: Checkpoint | None = None,
    initial_classifier: Classifier | None = None,
    callback: Callback = ignore_metrics,
) -> FitResult:
    """Train a new classifier, or `initial_classifier` in place. An epoch is one pass over the first of `datasets`.

    `callback` receives the metrics of every epoch, including those that `checkpoint` restores.
    """
    device, start_time = select_torch_device(recipe.schedule), time.perf_counter()
    with configure_torch(data.seed, device, job):
        trainer = build_trainer(datasets, data, recipe, windowing, device, job, initial_classifier)
        classifier = trainer.learner.classifier
        if checkpoint and (state_dict := checkpoint.load_state()):
            trainer.load_state_dict(state_dict)
        state, start_time = trainer.state, start_time - trainer.state.seconds
        with (
            synchronize_batch_norm(trainer.learner.modules),
            job.track_progress(
                f"Training {recipe.name}", trainer.total_step_count, state.step_count
            ) as report_progress,
        ):
            try:
                for metrics in state.history:
                    callback(metrics)
                for step_count, new_metrics in trainer.run_remaining_steps():
                    state.seconds = time.perf_counter() - start_time
                    if checkpoint and (checkpoint.is_due or step_count == trainer.total_step_count):
                        checkpoint.save_state(trainer.state_dict())
                    for metrics in new_metrics:
                        callback(metrics)
                    report_progress(step_count)
            except DivergenceError:
                if checkpoint:
                    checkpoint.discard()
                raise
    if recipe.schedule.calibrate:
        state.calibration = state.calibration or get_inherited_calibration(data)
    classifier.uses_bfloat16 = False
    classifier.cpu().temperature.fill_(state.calibration.temperature if state.calibration else 1)
    return FitResult(classifier.eval(), trainer.epoch_count, state)


def build_trainer(
    datasets: Sequence[ExampleDataset],
    data: TrainingData,
    recipe: Recipe,
    windowing: Windowing,
    device: torch.device,
    job: Job,
    initial_classifier: Classifier | None = None,
) -> Trainer:
    """Return a trainer on `device`, or on the CPU if `device` is automatic and computes wrong gradients."""
    classifier = initial_classifier or _initialize_classifier(datasets, data, recipe, windowing, job)
    if device.type != "cpu":
        windows = sample_probe_windows(datasets[0].examples, windowing)
        device = select_verified_device(classifier, windows, device, recipe.schedule)
    classifier.to(device).uses_bfloat16 = should_use_bfloat16(recipe.schedule, device)
    return Trainer(classifier, datasets, data, recipe, windowing, job)


def _initialize_classifier(
    datasets: Sequence[ExampleDataset], data: TrainingData, recipe: Recipe, windowing: Windowing, job: Job
) -> Classifier:
    classifier = Classifier(
        recipe.network, recipe.scaling, recipe.frontend, windowing.frames, len(data.classes), recipe.method.head_count
    )
    classifier.problem = data.problem
    if data.initial_model:
        copy_initial_weights(classifier, data, recipe)
        return classifier
    energies = job.iter_until_cancelled(example.features.read() for dataset in datasets for example in dataset.examples)
    classifier.scaling.fit_statistics(
        map(torch.tensor, energies if windowing.keep_silence else map(drop_silent_frames, energies))
    )
    return classifier


def _load_batches(loaders: Sequence[BatchLoader], step: int, rng: np.random.Generator) -> list[Batch]:
    return [loader.load_batch(step, rng) for loader in loaders]


class Trainer:
    """Each step's random numbers follow from the seed and the step alone, so training can resume at any step."""

    def __init__(
        self,
        classifier: Classifier,
        datasets: Sequence[ExampleDataset],
        data: TrainingData,
        recipe: Recipe,
        windowing: Windowing,
        job: Job,
    ) -> None:
        self._datasets, self._data, self._recipe, self._windowing, self._job = datasets, data, recipe, windowing, job
        schedule, example_count = recipe.schedule, len(datasets[0].examples)
        self.epoch_count = count_epochs(schedule, example_count)
        self.total_step_count = math.ceil(self.epoch_count * example_count / datasets[0].batch_size)
        has_calibration_cycle = bool(data.calibration) and not data.validation
        self._calibration_step_count = int(_CALIBRATION_CYCLE_FRACTION * self.total_step_count) * has_calibration_cycle
        auxiliary_module = recipe.method.build_auxiliary_module(classifier, datasets[0].devices.shape[1])
        self.learner = Learner(classifier, auxiliary_module, schedule, self.epoch_count)
        self.state = TrainerState()
        self._loss_monitor = LossMonitor(schedule, self.state.loss_sums)
        self._best_weights: dict[str, Any] | None = None
        self.validation_interval = 1 if schedule.keep == "best" else math.ceil(self.epoch_count / _MAX_VALIDATION_COUNT)
        """In epochs."""

    def run_remaining_steps(self) -> Iterator[tuple[int, list[EpochMetrics]]]:
        """After each step, yield the step count and the metrics of the epochs that it has completed.

        To calibrate without losing training data, a first cycle leaves out the calibration clips and a second uses all.
        """
        seed, classifier = self._data.seed, self.learner.classifier
        graph = GraphedUpdate(self._update_weights) if self._is_capturable else None
        reduced_datasets = [dataset.exclude_clips(self._data.calibration) for dataset in self._datasets]
        for cycle, datasets in (
            (range(self._calibration_step_count), reduced_datasets),
            (range(self._calibration_step_count, self.total_step_count), self._datasets),
        ):
            if not (remaining_steps := range(max(cycle.start, self.state.step_count), cycle.stop)):
                continue
            loaders = [
                BatchLoader(
                    dataset, self._recipe, self._windowing, classifier.scaling, [seed, cycle.start, index], len(cycle)
                )
                for index, dataset in enumerate(datasets)
            ]
            for step in remaining_steps:
                rng = np.random.default_rng([seed, step, get_rank()])
                seed_torch(int(rng.integers(2**63)), classifier.device)
                self.learner.update_learning_rate((step - cycle.start) / len(cycle))
                load_batches = partial(_load_batches, loaders, step - cycle.start, rng)
                batches = graph.load_batches(load_batches) if graph else load_batches()
                self._loss_monitor.add_step((graph or self._update_weights)(batches))
                if step + 1 == cycle.stop:
                    self._loss_monitor.read_pending_steps()
                    self._require_bounded_logits(batches[0])
                self.state.step_count = step + 1
                yield step + 1, self._finish_step(step + 1)

    def state_dict(self) -> dict[str, Any]:
        self._loss_monitor.read_pending_steps()
        trainer_state = msgspec.to_builtins(self.state)
        return {"learner": self.learner.state_dict(), "trainer": trainer_state, "best_weights": self._best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.learner.load_state_dict(state_dict["learner"])
        self.state, self._best_weights = (
            msgspec.convert(state_dict["trainer"], TrainerState),
            state_dict["best_weights"],
        )
        self._loss_monitor = LossMonitor(self._recipe.schedule, self.state.loss_sums)
        _log.info("Continuing an interrupted training from %d%%.", 100 * self.state.step_count // self.total_step_count)

    @property
    def _is_capturable(self) -> bool:
        """A user's network or method may have host-side state or control flow, which a replay would skip."""
        is_builtin = self._recipe.network.is_builtin() and self._recipe.method.is_builtin()
        return self.learner.classifier.device.type == "cuda" and is_builtin and get_world_size() == 1

    def _update_weights(self, batches: Sequence[Batch]) -> StepLosses:
        self._recipe.method.update(batches, self.learner)
        return self.learner.pop_losses()

    @torch.no_grad()
    def _require_bounded_logits(self, batch: Batch) -> None:
        """Detect divergence in a cycle's last step, or in the running statistics, which no loss would reveal."""
        classifier = self.learner.classifier
        max_logit = classifier.compute_logits(classifier.eval().encode_inputs(batch.inputs[:2])).abs().max().item()
        classifier.train()
        if not max_logit < _MAX_LOGIT:
            raise build_divergence_error(f"a logit is {max_logit:.3g}", self._recipe.schedule)

    def _finish_step(self, step_count: int) -> list[EpochMetrics]:
        """Return the metrics of the completed epochs. A batch that is larger than the data completes several."""
        epoch, previous_epoch = (n * self.epoch_count // self.total_step_count for n in (step_count, step_count - 1))
        losses = self._loss_monitor.pop_means() if epoch > previous_epoch else {}
        is_validation_due = epoch // self.validation_interval > previous_epoch // self.validation_interval
        validation_metrics = self._validate_and_calibrate(step_count, epoch, is_validation_due)
        metrics = {"step": step_count, **losses, "learning_rate": self.learner.learning_rate, **validation_metrics}
        new_metrics = [{"epoch": number, **metrics} for number in range(previous_epoch + 1, epoch + 1)]
        self.state.history += new_metrics
        return new_metrics

    def _validate_and_calibrate(self, step_count: int, epoch: int, is_validation_due: bool) -> EpochMetrics:
        classifier, data, state = self.learner.classifier, self._data, self.state
        is_last_step, ends_first_cycle = step_count == self.total_step_count, step_count == self._calibration_step_count
        should_validate = bool(data.validation) and (is_validation_due or is_last_step)
        if should_validate or ends_first_cycle or is_last_step:
            self._recipe.method.finalize_classifier(self.learner)
        metrics: EpochMetrics = {}
        if get_rank():
            return metrics
        if should_validate:
            (result, metrics), best = (
                validate_classifier(classifier, data, self._windowing, epoch, self._job),
                state.validation,
            )
            if self._recipe.schedule.keep == "last":
                state.validation = result
            elif best is None or (result.accuracy, -result.log_loss) > (best.accuracy, -best.log_loss):
                state.validation, self._best_weights = result, copy.deepcopy(classifier.state_dict())
        if is_last_step and self._best_weights:
            classifier.load_state_dict(self._best_weights)
        if data.calibration and (is_last_step if data.validation else ends_first_cycle):
            state.calibration = calibrate_classifier(classifier, data, self._windowing, self._job)
        return metrics
