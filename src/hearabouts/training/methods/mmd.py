"""Adaptation by maximum mean discrepancy (Long et al. 2015)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, override

from hearabouts.training.methods.domain_adaptation import DomainAdaptation
from hearabouts.types import NonNegativeFloat

if TYPE_CHECKING:
    from hearabouts.training.batches import Batch
    from hearabouts.training.learner import Learner


class Mmd(DomainAdaptation, tag="mmd", frozen=True):
    """Adds a kernel distance between the source and target embeddings to the loss."""

    weight: NonNegativeFloat = 1.0
    """The weight of the squared distance."""

    @override
    def update(self, batches: Sequence[Batch], learner: Learner) -> None:
        from hearabouts.nn.losses import compute_squared_mmd

        embeddings, label_loss = learner.compute_embeddings_and_loss(batches)
        source, target = embeddings.split([len(batch.inputs) for batch in batches])
        squared_mmd = compute_squared_mmd(source, target)
        learner.record_losses(label_loss=label_loss, mmd=squared_mmd)
        learner.backward_and_step(label_loss + self.weight * squared_mmd)
