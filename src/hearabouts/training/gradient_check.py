"""Compare a GPU's gradients with the CPU's before training on it, since a backend's fault can be silent.

Apple's backend, for example, has computed wrong gradients in channels-last memory (PyTorch issue 107214).
"""

import copy

import torch
from torch import Tensor, nn

from hearabouts.nn.classifier import Classifier
from hearabouts.nn.layers import MaxFeatureMap
from hearabouts.nn.torch_flags import disable_tf32
from hearabouts.training.hardware import reject_gpu, should_use_bfloat16
from hearabouts.training.recipes.settings import Schedule
from hearabouts.types import Energies

# A network amplifies rounding, so the tolerance grows with the CPU's own error in bfloat16, which is from 0.1 to 1.2.
_MIN_TOLERANCE, _FLOAT32_ERROR_FACTOR, _BFLOAT16_ERROR_FACTOR = 0.1, 0.5, 3
_NORM_FLOOR = 0.05  # of the whole gradient's norm. A bias before batch normalization has only rounding error.
_DETERMINISTIC_TRAINING_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, MaxFeatureMap)


def select_verified_device(
    classifier: Classifier, windows: Energies, device: torch.device, schedule: Schedule
) -> torch.device:
    """Return `device` if its gradients for `windows` agree with the CPU's. Otherwise apply `reject_gpu`."""
    cpu = torch.device("cpu")
    expected = compute_gradients(classifier, windows, cpu, False)
    cpu_error = measure_gradient_error(expected, compute_gradients(classifier, windows, cpu, True))
    tolerances = {False: _MIN_TOLERANCE + _FLOAT32_ERROR_FACTOR * cpu_error}
    if should_use_bfloat16(schedule, device):
        tolerances[True] = _MIN_TOLERANCE + _BFLOAT16_ERROR_FACTOR * cpu_error
    try:
        with disable_tf32():
            errors = {
                uses_bfloat16: measure_gradient_error(
                    expected, compute_gradients(classifier, windows, device, uses_bfloat16)
                )
                for uses_bfloat16 in tolerances
            }
        if not (excessive_errors := [error for key, error in errors.items() if not error <= tolerances[key]]):
            return device
        cause = f"the gradients of {device.type} differ from those of the CPU by {excessive_errors[0]:.0%}"
    except RuntimeError as failure:
        cause = f"a training step fails on {device.type} ({str(failure).splitlines()[0]})"
    reject_gpu(cause, schedule)
    return cpu


def compute_gradients(
    classifier: Classifier, windows: Energies, device: torch.device, uses_bfloat16: bool
) -> list[Tensor]:
    """Return the gradient of each weight in one training step of a copy of `classifier`, without random layers."""
    classifier = copy.deepcopy(classifier).to(device).eval()
    classifier.uses_bfloat16 = uses_bfloat16
    for layer in classifier.modules():
        layer.training = isinstance(layer, _DETERMINISTIC_TRAINING_LAYERS)
    logits, _ = classifier(torch.from_numpy(windows).to(device))
    targets = torch.eye(classifier.class_count, device=device)[torch.arange(len(windows)) % classifier.class_count]
    classifier.problem.compute_loss(logits, targets).backward()
    return [weight.grad.cpu() for weight in classifier.parameters() if weight.grad is not None]


def measure_gradient_error(expected: list[Tensor], actual: list[Tensor]) -> float:
    """Return the largest relative error in the gradient of any one weight tensor."""
    norms = torch.stack([gradient.norm() for gradient in expected])
    errors = torch.stack([(first - second).norm() for first, second in zip(expected, actual, strict=True)])
    return (errors / (norms + _NORM_FLOOR * norms.norm()).clamp(min=1e-30)).max().item()
