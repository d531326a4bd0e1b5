"""The hooks through which the pipeline and the training loop use a method, and the plain supervised method."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, override

from hearabouts.data.dataset import Clip, Split
from hearabouts.errors import UsageError
from hearabouts.nn.config import ComponentConfig, Network

if TYPE_CHECKING:
    from torch import nn

    from hearabouts.execution.job import Job
    from hearabouts.inference.model import Model
    from hearabouts.nn.classifier import Classifier
    from hearabouts.training.batches import Batch
    from hearabouts.training.learner import Learner
    from hearabouts.training.online_teacher import OnlineTeacher
    from hearabouts.training.recipes.settings import Recipe


class Method(ComponentConfig, frozen=True):
    """A way to train any network. Only `update` is required. The hooks are in the order in which they are called."""

    head_count: ClassVar[int] = 1
    uses_unlabeled_clips: ClassVar[bool] = False
    supports_multi_label: ClassVar[bool] = False
    """Whether it can train on clips with several labels, or none. A row of zeros is then not an unlabeled example."""
    trains_teachers: ClassVar[bool] = False
    """Whether `build_teacher_recipes` returns any. `compare` runs such methods last, to reuse cached teachers."""

    def validate_network(self, network: Network) -> None:
        """Raise `UsageError` if this method cannot train `network`."""
        if network.has_frozen_encoder:
            raise UsageError(
                f"setting method: {self.get_name()} trains an encoder, but that of the network {network.get_name()} is "
                "frozen; set method=probe, or choose another network"
            )

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with any settings that this method dictates."""
        return recipe

    def select_clips(self, split: Split) -> Split:
        """Return `split` without the training and validation clips or labels that this method must not see."""
        return split

    def find_required_devices(self, clips: Sequence[Clip]) -> set[str]:
        """Return the devices that must keep training clips when some of `clips` are held out."""
        return set()

    def load_teachers(self, classes: Sequence[str]) -> list[Model]:
        """Return saved models whose mean logits become `Batch.teacher_logits`."""
        return []

    def build_teacher_recipes(self, recipe: Recipe, clips: Sequence[Clip]) -> dict[str, Recipe]:
        """Return, by a description, the recipes of further teachers. They are trained first, on the same data."""
        return {}

    def build_online_teacher(self, teachers: Sequence[Model], job: Job) -> OnlineTeacher | None:
        """Return a teacher that receives each augmented batch, or None for `teachers` to predict each example once."""
        return None

    def partition_clips(self, clips: Sequence[Clip], batch_size: int) -> list[tuple[list[Clip], int]]:
        """Return the clips and the size of each batch that `update` receives. The first entry defines an epoch."""
        return [(list(clips), batch_size)]

    def build_auxiliary_module(self, classifier: Classifier, device_count: int) -> nn.Module | None:
        """Return layers that are trained with `classifier` but not saved. They become `Learner.auxiliary_module`."""
        return None

    def update(self, batches: Sequence[Batch], learner: Learner) -> None:
        """Take one training step on `batches`, with one or more calls of `learner.backward_and_step`."""
        raise NotImplementedError(f"{self.get_name()} must define update(self, batches, learner)")

    def finalize_classifier(self, learner: Learner) -> None:
        """Make `learner.classifier` ready to predict. This is called before each validation, calibration and export."""


class Supervised(Method, tag="supervised", frozen=True):
    """The loss on the labels, with all devices pooled. On a frozen encoder it is `probe`."""

    supports_multi_label: ClassVar[bool] = True

    @override
    def validate_network(self, network: Network) -> None:
        pass

    @override
    def update(self, batches: Sequence[Batch], learner: Learner) -> None:
        _, loss = learner.compute_embeddings_and_loss(batches)
        learner.backward_and_step(loss)
