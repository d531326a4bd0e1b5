"""Domain-adversarial training (Ganin and Lempitsky 2015)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, override

from hearabouts.training.methods.domain_adaptation import DomainAdaptation
from hearabouts.types import NonNegativeFloat

if TYPE_CHECKING:
    from torch import nn

    from hearabouts.nn.classifier import Classifier
    from hearabouts.training.batches import Batch
    from hearabouts.training.learner import Learner


class Dann(DomainAdaptation, tag="dann", frozen=True):
    """Trains a device classifier on the embeddings, and the encoder against it through a gradient reversal."""

    weight: NonNegativeFloat = 1.0
    """The final scale of the reversed gradient."""

    @override
    def build_auxiliary_module(self, classifier: Classifier, device_count: int) -> nn.Module:
        from torch import nn

        return nn.Sequential(nn.Linear(classifier.embedding_size, 100), nn.ReLU(), nn.Linear(100, device_count))

    @override
    def update(self, batches: Sequence[Batch], learner: Learner) -> None:
        import torch

        from hearabouts.inference.problem_types import SINGLE_LABEL
        from hearabouts.nn.losses import reverse_gradient

        embeddings, label_loss = learner.compute_embeddings_and_loss(batches)
        # The paper's ramp, since the device classifier's gradient is noise early in training.
        gradient_scale = self.weight * (5 * learner.cycle_fraction).tanh()
        device_logits = learner.auxiliary_module(reverse_gradient(embeddings, gradient_scale))
        device_loss = SINGLE_LABEL.compute_loss(device_logits, torch.cat([batch.devices for batch in batches]))
        learner.record_losses(label_loss=label_loss, adversary_loss=device_loss)
        learner.backward_and_step(label_loss + device_loss)
