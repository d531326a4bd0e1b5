import copy
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from scipy.spatial.distance import pdist
from sklearn.metrics.pairwise import rbf_kernel
from torch import nn

from hearabouts import load_recipe
from hearabouts.inference.problem_types import SINGLE_LABEL
from hearabouts.nn import Network
from hearabouts.nn.classifier import Classifier
from hearabouts.nn.losses import DistillationLoss, compute_discrepancy, compute_squared_mmd, reverse_gradient
from hearabouts.training.batches import Batch
from hearabouts.training.learner import Learner


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def test_reverse_gradient_keeps_values_and_negates_gradient():
    values = torch.tensor([1.0, -2.0], requires_grad=True)
    outputs = reverse_gradient(values, 0.5)
    (outputs * torch.tensor([3.0, 4.0])).sum().backward()
    assert (outputs.tolist(), values.grad.tolist()) == ([1, -2], [-1.5, -2])


@given(st.integers(0, 999), st.floats(0, 3))
def test_squared_mmd_matches_scikit_learn_kernels(seed, shift):
    source, target = sample_normal(seed, 9, 4), sample_normal(seed + 1, 5, 4) + shift
    median = np.median(pdist(np.vstack([source, target]), "sqeuclidean"))

    def compute_mean_kernel(left, right):
        kernel = np.mean([rbf_kernel(left, right, 1 / (median * 2.0**power)) for power in range(-2, 3)], axis=0)
        return np.mean(
            [kernel[pair] for pair in itertools.permutations(range(len(left)), 2)] if left is right else kernel
        )

    expected = (
        compute_mean_kernel(source, source)
        + compute_mean_kernel(target, target)
        - 2 * compute_mean_kernel(source, target)
    )
    assert compute_squared_mmd(torch.tensor(source), torch.tensor(target)).item() == pytest.approx(expected, abs=1e-9)


@given(st.integers(0, 999), st.sampled_from([0.01, 1, 2, 4]), st.floats(0, 1))
def test_distillation_loss_matches_hinton_formula(seed, temperature, label_weight):
    student_logits, teacher_logits = sample_normal(seed, 6, 4), sample_normal(seed + 1, 6, 4)
    labels = np.eye(4)[[0, 1, 2, 3, 0, 1]]
    labels[5] = 0  # an unlabeled clip contributes only to the teacher's term
    soft_targets = special.softmax(teacher_logits / temperature, 1)
    teacher_loss = -(soft_targets * special.log_softmax(student_logits / temperature, 1)).sum(1).mean()
    label_loss = -special.log_softmax(student_logits, 1)[range(5), [0, 1, 2, 3, 0]].mean()
    loss = DistillationLoss(temperature, label_weight)
    actual = loss(*map(torch.tensor, (student_logits, teacher_logits, labels)))
    indexed = loss(*map(torch.tensor, (student_logits, teacher_logits, [0, 1, 2, 3, 0, -100])))
    assert indexed.item() == pytest.approx(actual.item())
    expected = (1 - label_weight) * temperature**2 * teacher_loss + label_weight * label_loss
    assert actual.item() == pytest.approx(expected)


def test_discrepancy_equals_mean_absolute_probability_difference():
    first_logits, second_logits = torch.tensor([[0.7, 0.2, 0.1]]).log(), torch.tensor([[0.1, 0.2, 0.7]]).log()
    assert compute_discrepancy(first_logits, second_logits).item() == pytest.approx(1.2 / 3)


def generate_batch(is_target, is_labeled=True, point_count=64):
    """Return points of three classes on a diagonal. `is_target` shifts them across the source's decision boundaries."""
    class_indices = torch.arange(point_count) % 3
    inputs = torch.randn(point_count, 2) * 0.15 + (class_indices[:, None] - 1.0)
    inputs[:, 1] += 0.8 * is_target
    labels = torch.eye(3)[class_indices]
    return Batch(inputs, labels * is_labeled, torch.eye(2)[[int(is_target)] * point_count], 4 * labels)


class PointNetwork(Network, frozen=True):
    def build_encoder(self, shape):
        return nn.Sequential(nn.Flatten(), nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU())


def build_method_and_learner(name, *settings, seed=0):
    torch.manual_seed(seed)
    recipe = load_recipe("mcd", [f"method={name}", *settings])
    classifier = Classifier(PointNetwork(), recipe.scaling, SimpleNamespace(bands=2), 1, 3, recipe.method.head_count)
    return recipe.method, Learner(classifier, recipe.method.build_auxiliary_module(classifier, 2), recipe.schedule, 1)


def find_updated_modules(learner, run_steps):
    """Return the modules that `run_steps` changes, by the paper's names: the encoder G and the heads F1 and F2."""
    initial_state = copy.deepcopy(learner.classifier.state_dict())
    run_steps()
    updated_names = [
        name for name, value in learner.classifier.state_dict().items() if not torch.equal(value, initial_state[name])
    ]
    return {"G" if name.startswith("network") else f"F{int(name.split('.')[1]) + 1}" for name in updated_names}


def test_mcd_steps_update_own_modules_and_raise_then_lower_discrepancy():
    method, learner = build_method_and_learner("mcd", "learning_rate=0.01")
    source, target = generate_batch(is_target=False), generate_batch(is_target=True, is_labeled=False)
    encode_inputs = learner.classifier.encode_inputs

    def measure_discrepancy():
        return compute_discrepancy(*(head(encode_inputs(target.inputs)) for head in learner.classifier.heads)).item()

    def repeat_step(run_step, step_count):
        return find_updated_modules(learner, lambda: [run_step() for _ in range(step_count)])

    def maximize_discrepancy():
        method.maximize_discrepancy(source, encode_inputs(target.inputs), learner)

    def minimize_discrepancy():
        method.minimize_discrepancy(encode_inputs(target.inputs), target.labels, learner)

    assert repeat_step(lambda: method.fit_source(source, learner), 100) == {"G", "F1", "F2"}
    fitted_discrepancy = measure_discrepancy()
    assert repeat_step(maximize_discrepancy, 50) == {"F1", "F2"}
    maximized_discrepancy = measure_discrepancy()
    assert repeat_step(minimize_discrepancy, 50) == {"G"}
    assert maximized_discrepancy > 2 * max(fitted_discrepancy, measure_discrepancy())


def test_mcd_update_with_shared_forward_pass_matches_reference_steps():
    method, learner = build_method_and_learner("mcd", "learning_rate=0.01")
    reference = copy.deepcopy(learner.classifier)
    encoder, (first_head, second_head) = reference.network, reference.heads
    encoder_optimizer = torch.optim.Adam(encoder.parameters(), 0.01)
    head_optimizer = torch.optim.Adam(reference.heads.parameters(), 0.01)

    def backward_and_step(loss, *optimizers):
        reference.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()

    def compute_label_loss(batch):
        return sum(
            nn.functional.cross_entropy(head(encoder(batch.inputs)), batch.labels) for head in (first_head, second_head)
        )

    def compute_head_distance(batch):
        return nn.functional.l1_loss(
            first_head(encoder(batch.inputs)).softmax(1), second_head(encoder(batch.inputs)).softmax(1)
        )

    for _ in range(3):
        source, target = generate_batch(is_target=False), generate_batch(is_target=True)
        method.update([source, target], learner)
        backward_and_step(compute_label_loss(source), encoder_optimizer, head_optimizer)
        backward_and_step(compute_label_loss(source) - compute_head_distance(target), head_optimizer)
        for _ in range(2):
            backward_and_step(compute_head_distance(target) + compute_label_loss(target), encoder_optimizer)
    torch.testing.assert_close(learner.classifier.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def measure_target_error(method_name, seed):
    method, learner = build_method_and_learner(method_name, "learning_rate=0.005", seed=seed)
    for step in range(300):
        learner.update_learning_rate(step / 300)
        source, target = generate_batch(is_target=False), generate_batch(is_target=True, is_labeled=False)
        if method_name == "distil":  # one batch, in which the target rows have teacher logits but no labels
            source = Batch(*map(torch.cat, zip(vars(source).values(), vars(target).values(), strict=True)))
        method.update([source] if method_name in ("supervised", "distil") else [source, target], learner)
    test_batch = generate_batch(is_target=True, point_count=600)
    logits = learner.classifier.compute_logits(learner.classifier.encode_inputs(test_batch.inputs))
    return (logits.argmax(1) != test_batch.labels.argmax(1)).float().mean().item()


@pytest.fixture(scope="module")
def source_only_error():
    return np.median([measure_target_error("supervised", seed) for seed in range(3)])


@pytest.mark.parametrize("name", ["dann", "mmd", "distil"])
def test_method_halves_target_error_without_target_labels(source_only_error, name):
    # The median, since an adversarial method occasionally aligns a whole class with its neighbor.
    assert np.median([measure_target_error(name, seed) for seed in range(3)]) < source_only_error / 2


def test_mcd_can_remove_target_error_without_target_labels(source_only_error):
    """MCD either solves this shift or aligns a whole class with its neighbor, each for about half of all seeds."""
    assert source_only_error > 0.1
    solved_seeds = (seed for seed in range(10) if measure_target_error("mcd", seed) < 0.01)
    assert len(list(itertools.islice(solved_seeds, 2))) == 2


def test_compute_loss_ignores_unlabeled_rows():
    logits = torch.tensor(sample_normal(0, 5, 3), requires_grad=True)
    targets = torch.eye(3, dtype=torch.float64)[[2, 0, 1, 0, 0]] * torch.tensor([1, 1, 0, 1, 0])[:, None]
    expected = nn.functional.cross_entropy(logits, torch.tensor([2, 0, -1, 0, -1]), ignore_index=-1)
    actual = SINGLE_LABEL.compute_loss(logits, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))
