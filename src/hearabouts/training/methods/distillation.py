"""Knowledge distillation (Hinton et al. 2015), from saved models, a public encoder or domain adaptation specialists."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self, override

from msgspec.structs import replace

from hearabouts.data.dataset import Clip, Split
from hearabouts.errors import UsageError
from hearabouts.nn.networks.pretrained import Pretrained
from hearabouts.training.methods.base import Method
from hearabouts.training.methods.domain_adaptation import DomainAdaptation
from hearabouts.training.methods.mcd import Mcd
from hearabouts.training.methods.mmd import Mmd
from hearabouts.types import Fraction, PositiveFloat, PositiveInt

if TYPE_CHECKING:
    from hearabouts.execution.job import Job
    from hearabouts.inference.model import Model
    from hearabouts.training.batches import Batch
    from hearabouts.training.learner import Learner
    from hearabouts.training.online_teacher import OnlineTeacher
    from hearabouts.training.recipes.settings import Recipe


class Distillation(Method, frozen=True):
    """Learns from the mean of its teachers' logits, and from the labels."""

    uses_unlabeled_clips: ClassVar[bool] = True

    temperature: PositiveFloat = 2.0
    """Divides the student's and the teachers' logits."""
    label_weight: Fraction = 0.5
    """The weight of the loss on the labels. The teachers get the remainder."""

    @override
    def update(self, batches: Sequence[Batch], learner: Learner) -> None:
        from hearabouts.nn.losses import compute_distillation_terms

        (batch,), classifier = batches, learner.classifier
        logits = classifier.compute_logits(classifier.encode_inputs(batch.inputs))
        label_loss, teacher_loss = compute_distillation_terms(
            logits, batch.teacher_logits, batch.labels, self.temperature, classifier.problem
        )
        learner.record_losses(label_loss=label_loss, teacher_loss=teacher_loss)
        learner.backward_and_step(teacher_loss.lerp(label_loss, self.label_weight))


class Distil(Distillation, tag="distil", frozen=True):
    """Distillation from saved models."""

    teachers: tuple[str, ...] = ()
    """Model files."""

    @override
    def load_teachers(self, classes: Sequence[str]) -> list[Model]:
        from hearabouts.inference.model import load
        from hearabouts.training.teacher_logits import find_class_indices

        if not self.teachers:
            raise UsageError("distillation needs a teacher; give --teacher MODEL")
        models = [load(path) for path in self.teachers]
        for path, model in zip(self.teachers, models, strict=True):
            find_class_indices(model, classes, path)
        return models

    @override
    def list_input_paths(self) -> list[str]:
        return list(self.teachers)

    @override
    def describe_inputs(self) -> object:
        from hearabouts.inference.model import load

        return [load(path).digest for path in self.teachers]

    @override
    def resolve_paths(self) -> Self:
        return replace(self, teachers=tuple(map(os.path.abspath, self.teachers)))

    @override
    def strip_paths(self) -> Self:
        return replace(self, teachers=tuple(Path(path).name for path in self.teachers))


class KdPretrained(Distillation, tag="kd-pretrained", frozen=True):
    """Distillation from the recipe `pretrained`, which is trained first and then receives what the student does."""

    trains_teachers: ClassVar[bool] = True

    label_weight: Fraction = 0.1
    """The weight of the loss on the labels. The teacher gets the remainder."""
    encoder: str = Pretrained().encoder
    """The teacher's `network.encoder`. The student gets its front end."""
    mixtures: Fraction = 0.5
    """The fraction of examples to which another example's sound is added."""
    replay_count: PositiveInt = 4
    """The number of steps that use each augmented batch. 1 gives the most variety, and runs the teacher most often."""

    @override
    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        frontend = self._teacher_network.select_frontend(recipe.frontend)
        return replace(
            recipe, frontend=frontend, scaling=replace(recipe.scaling, square=frontend.spectrum == "magnitude")
        )

    @override
    def build_teacher_recipes(self, recipe: Recipe, clips: Sequence[Clip]) -> dict[str, Recipe]:
        from hearabouts.training.recipes.builtin import RECIPES

        teacher_recipe = replace(
            RECIPES["pretrained"], network=self._teacher_network, frontend=recipe.frontend, windows=recipe.windows
        )
        return {"all devices": teacher_recipe}

    @override
    def build_online_teacher(self, teachers: Sequence[Model], job: Job) -> OnlineTeacher:
        from hearabouts.training.online_teacher import OnlineTeacher

        return OnlineTeacher(teachers[0], self.mixtures, self.replay_count, job)

    @override
    def describe_inputs(self) -> object:
        return self._teacher_network.describe_inputs()

    @override
    def resolve_paths(self) -> Self:
        return replace(self, encoder=self._teacher_network.resolve_paths().encoder)

    @override
    def strip_paths(self) -> Self:
        return replace(self, encoder=self._teacher_network.strip_paths().encoder)

    @property
    def _teacher_network(self) -> Pretrained:
        return Pretrained(self.encoder)


class SpecialistDistillation(Distillation, frozen=True):
    """Trains its own teachers: a general one, and a specialist for each target device (Takeyama et al.)."""

    trains_teachers: ClassVar[bool] = True

    temperature: PositiveFloat = 0.01
    """The paper's value, and the best of 0.01, 1, 2 and 4 on validation data."""
    teacher: DomainAdaptation = Mcd()
    """The teachers' method. Its devices and `target_labels` also restrict the student's data."""

    @override
    def select_clips(self, split: Split) -> Split:
        return self.teacher.select_clips(split)

    @override
    def find_required_devices(self, clips: Sequence[Clip]) -> set[str]:
        return self.teacher.find_required_devices(clips)

    @override
    def build_teacher_recipes(self, recipe: Recipe, clips: Sequence[Clip]) -> dict[str, Recipe]:
        _, targets = self.teacher.assign_devices(clips)
        methods: dict[str, Method] = {"all targets": self.teacher}
        if len(targets) > 1:  # With one target, its specialist is the general teacher.
            methods |= {f"device {target}": replace(self.teacher, targets=(target,)) for target in targets}
        return {key: replace(recipe, name=method.get_name(), method=method) for key, method in methods.items()}


class KdMcd(SpecialistDistillation, tag="kd-mcd", frozen=True):
    """Distillation from MCD teachers, the first paper's proposal."""

    teacher: Mcd = Mcd()
    """The teachers' settings."""


class KdMmd(SpecialistDistillation, tag="kd-mmd", frozen=True):
    """Distillation from MMD teachers."""

    teacher: Mmd = Mmd()
    """The teachers' settings."""
