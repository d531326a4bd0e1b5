"""Examples with their targets, and the augmented batches that a method receives."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hearabouts.data.dataset import Clip
from hearabouts.execution.job import Job
from hearabouts.inference.card import Windowing
from hearabouts.inference.model import Model
from hearabouts.nn.augmentation import apply_freq_mixstyle, apply_mixup, apply_spec_augment, mask_energies
from hearabouts.nn.scaling import InputScaling
from hearabouts.simulation.device_simulator import DeviceSimulator
from hearabouts.training.crops import SILENT_FRAME, sample_crop_indices, sample_crops
from hearabouts.training.distributed import get_rank, get_world_size
from hearabouts.training.examples import EpochSampler, Example, split_into_examples
from hearabouts.training.head_fitting import encode_one_hot
from hearabouts.training.online_teacher import OnlineTeacher
from hearabouts.training.recipes.settings import Augmentation, Recipe
from hearabouts.training.teacher_logits import compute_teacher_logits
from hearabouts.training.training_data import TrainingData
from hearabouts.types import IntArray

_MAX_RESIDENT_FRACTION = 0.25  # of the free memory of a GPU, which other trainings may share


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    """Scaled and augmented, shaped (examples, channels, bands, frames)."""
    labels: Tensor
    """Probabilities of the classes, which are all zero for an unlabeled example."""
    devices: Tensor
    """Probabilities of the devices."""
    teacher_logits: Tensor
    """The mean over the teachers. It has no columns if there is no teacher."""


@dataclass(frozen=True)
class ExampleDataset:
    """The `examples` that one batch of each step is drawn from. The tensors are those of `Batch`, row for row."""

    examples: Sequence[Example]
    batch_size: int
    labels: Tensor
    devices: Tensor
    teacher_logits: Tensor
    online_teacher: OnlineTeacher | None = None
    """If there is one, it gives the teacher's logits for each batch."""

    def exclude_clips(self, clips: Collection[Clip]) -> ExampleDataset:
        """Return the dataset without the examples of `clips`, or unchanged if none would remain."""
        excluded_clips = set(clips)
        indices = [index for index, example in enumerate(self.examples) if example.clip not in excluded_clips]
        if not indices or not excluded_clips:
            return self
        targets = (self.labels[indices], self.devices[indices], self.teacher_logits[indices])
        return ExampleDataset(
            [self.examples[index] for index in indices], self.batch_size, *targets, self.online_teacher
        )


def build_example_dataset(
    clips: Sequence[Clip], batch_size: int, data: TrainingData, recipe: Recipe, teachers: Sequence[Model], job: Job
) -> ExampleDataset:
    """Return the examples of `clips`, with their labels, their devices and the mean logits of `teachers`."""
    examples = split_into_examples(clips, data, recipe.windows.seconds)
    labels = encode_one_hot([example.clip.label for example in examples], data.classes)
    devices = encode_one_hot([example.clip.device for example in examples], data.devices)
    online_teacher = recipe.method.build_online_teacher(teachers, job)
    logits = [compute_teacher_logits(model, examples, data.classes, job) for model in teachers if not online_teacher]
    teacher_logits = np.mean(logits, axis=0) if logits else labels[:, :0]
    label_tensor, device_tensor, logit_tensor = (
        torch.from_numpy(array).float() for array in (labels, devices, teacher_logits)
    )
    return ExampleDataset(examples, batch_size, label_tensor, device_tensor, logit_tensor, online_teacher)


class ResidentFeatures:
    """The features of `examples` as one tensor on `device`, from which a batch is cut in one operation."""

    def __init__(self, examples: Sequence[Example], device: torch.device) -> None:
        self._masks = [example.nonsilent_mask for example in examples]
        self._offsets = np.cumsum([0, *map(len, self._masks)])
        # The last row, whose index is `SILENT_FRAME`, stays zero.
        self._energies = torch.zeros(self._offsets[-1] + 1, examples[0].features.frontend.bands, device=device)
        for example, (start, end) in zip(examples, pairwise(self._offsets), strict=True):
            self._energies[start:end] = torch.tensor(example.features.read())

    def sample_crops(
        self, indices: IntArray, windowing: Windowing, augmentation: Augmentation, rng: np.random.Generator
    ) -> Tensor:
        """Return what `crops.sample_crops` does for the examples with `indices`."""
        masks, band_count = [self._masks[index] for index in indices], self._energies.shape[1]
        frames, bands = sample_crop_indices(masks, band_count, windowing, augmentation, rng)
        rows = np.where(frames == SILENT_FRAME, SILENT_FRAME, frames + self._offsets[indices, None])
        device = self._energies.device
        return self._energies[
            torch.as_tensor(rows[..., None], device=device), torch.as_tensor(bands[:, None], device=device)
        ]


def _fits_in_gpu_memory(examples: Sequence[Example], device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    byte_count = 4 * examples[0].features.frontend.bands * sum(example.features.frame_count for example in examples)
    return byte_count < _MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]


class BatchLoader:
    """Augments on the device of `scaling`. Under torchrun, each rank loads its own shard."""

    def __init__(
        self,
        dataset: ExampleDataset,
        recipe: Recipe,
        windowing: Windowing,
        scaling: InputScaling,
        seed: Sequence[int],
        step_count: int,
    ) -> None:
        self._dataset, self._recipe, self._windowing, self._scaling = dataset, recipe, windowing, scaling
        self._sampler = EpochSampler(dataset.examples, recipe.schedule.balance_classes, seed)
        self._device = scaling.mean.device
        self._simulator = DeviceSimulator(recipe.augmentation.simulation, recipe.frontend)
        self._seed, self._step_count = seed, step_count
        self._online_logits: dict[int, Tensor] = {}
        is_resident = not dataset.online_teacher and _fits_in_gpu_memory(dataset.examples, self._device)
        self._resident_features = ResidentFeatures(dataset.examples, self._device) if is_resident else None

    def load_batch(self, step: int, rng: np.random.Generator) -> Batch:
        dataset, config = self._dataset, self._recipe.augmentation
        teacher, sound_rng = dataset.online_teacher, rng
        if teacher:  # The same sound then returns several times, with other masks.
            step %= -(-self._step_count // teacher.replay_count)
            sound_rng = np.random.default_rng([*self._seed, step, get_rank(), 2])
        shard_size = max(-(-dataset.batch_size // get_world_size()), 2)
        indices = self._sampler.get_indices((step * get_world_size() + get_rank()) * shard_size, shard_size)
        class_probabilities, teacher_logits = dataset.labels[indices].numpy(), dataset.teacher_logits[indices]
        if self._resident_features:
            energies = self._resident_features.sample_crops(indices, self._windowing, config, sound_rng)
        else:
            crops = sample_crops([dataset.examples[index] for index in indices], self._windowing, config, sound_rng)
            if teacher:
                crops, class_probabilities = teacher.mix_crops(crops, class_probabilities, sound_rng)
            energies = torch.from_numpy(crops).to(self._device)
        energies = self._simulator(energies, sound_rng)
        if teacher:
            if step not in self._online_logits:
                self._online_logits[step] = torch.from_numpy(teacher.compute_logits(energies.cpu().numpy()))
            teacher_logits = self._online_logits[step]
        labels, devices, teacher_logits = (
            torch.as_tensor(targets, device=self._device)
            for targets in (class_probabilities, dataset.devices[indices], teacher_logits)
        )
        if config.mask_energies:
            energies = mask_energies(energies, config.mask_bands, config.mask_frames)
        inputs = apply_freq_mixstyle(self._scaling(energies), config.mixstyle, config.mixstyle_alpha, rng)
        if not config.mask_energies:
            inputs = apply_spec_augment(inputs, config.mask_bands, config.mask_frames)
        labels = labels.lerp(labels.mean(1, keepdim=True), self._recipe.schedule.label_smoothing)
        return Batch(*apply_mixup((inputs, labels, devices, teacher_logits), config.mixup_alpha, rng))
