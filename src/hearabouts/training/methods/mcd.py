"""Maximum classifier discrepancy (Saito et al. 2018), with the target labels of Takeyama et al."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, override

from hearabouts.training.methods.domain_adaptation import DomainAdaptation
from hearabouts.types import PositiveInt

if TYPE_CHECKING:
    from torch import Tensor

    from hearabouts.nn.classifier import Classifier
    from hearabouts.training.batches import Batch
    from hearabouts.training.learner import Learner


class Mcd(DomainAdaptation, tag="mcd", frozen=True):
    """Trains two heads to disagree on the target devices, and the encoder to make them agree."""

    head_count: ClassVar[int] = 2

    generator_steps: PositiveInt = 2
    """The number of encoder updates for each update of the heads."""

    @override
    def update(self, batches: Sequence[Batch], learner: Learner) -> None:
        source, target = batches
        self.fit_source(source, learner)
        # Step 2 does not change the encoder, so this forward pass also serves the first update of step 3.
        target_embedding = learner.classifier.encode_inputs(target.inputs)
        self.maximize_discrepancy(source, target_embedding, learner)
        self.minimize_discrepancy(target_embedding, target.labels, learner)
        for _ in range(self.generator_steps - 1):
            self.minimize_discrepancy(learner.classifier.encode_inputs(target.inputs), target.labels, learner)

    def fit_source(self, source: Batch, learner: Learner) -> None:
        """Step 1: update the encoder and both heads on the labels of `source`."""
        classifier = learner.classifier
        logits = _compute_head_logits(classifier, classifier.encode_inputs(source.inputs))
        label_loss = _compute_label_loss(classifier, logits, source.labels)
        learner.record_losses(source_loss=label_loss)
        learner.backward_and_step(label_loss)

    def maximize_discrepancy(self, source: Batch, target_embedding: Tensor, learner: Learner) -> None:
        """Step 2: update the heads to disagree on `target_embedding`, and to stay correct on `source`."""
        import torch

        classifier = learner.classifier
        with torch.no_grad():
            source_embedding = classifier.encode_inputs(source.inputs)
        discrepancy = _compute_discrepancy(classifier, _compute_head_logits(classifier, target_embedding.detach()))
        label_loss = _compute_label_loss(classifier, _compute_head_logits(classifier, source_embedding), source.labels)
        learner.record_losses(discrepancy=discrepancy)
        learner.backward_and_step(label_loss - discrepancy, only=classifier.heads)

    def minimize_discrepancy(self, target_embedding: Tensor, labels: Tensor, learner: Learner) -> None:
        """Step 3: update the encoder so that the heads agree on `target_embedding`, and predict its `labels`."""
        classifier = learner.classifier
        logits = _compute_head_logits(classifier, target_embedding)
        discrepancy, label_loss = (
            _compute_discrepancy(classifier, logits),
            _compute_label_loss(classifier, logits, labels),
        )
        learner.record_losses(discrepancy=discrepancy, target_loss=label_loss)
        learner.backward_and_step(discrepancy + label_loss, only=classifier.network)


def _compute_head_logits(classifier: Classifier, embedding: Tensor) -> tuple[Tensor, Tensor]:
    first_head, second_head = classifier.heads
    return first_head(embedding), second_head(embedding)


def _compute_discrepancy(classifier: Classifier, logits: tuple[Tensor, Tensor]) -> Tensor:
    from hearabouts.nn.losses import compute_discrepancy

    return compute_discrepancy(*logits, classifier.problem)


def _compute_label_loss(classifier: Classifier, logits: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
    return classifier.problem.compute_loss(logits[0], labels) + classifier.problem.compute_loss(logits[1], labels)
