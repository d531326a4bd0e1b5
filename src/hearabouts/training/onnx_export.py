"""A torch classifier to the encoder and the head of a model file, verified against the classifier."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import replace
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from hearabouts.deployment.quantization import convert_to_float16, quantize_weights
from hearabouts.errors import ModelError
from hearabouts.execution.job import Job
from hearabouts.inference.head import Head, HeadConfig
from hearabouts.inference.runtime import EMBEDDING, LOGITS, STATISTICS, OnnxEncoder
from hearabouts.nn.classifier import Classifier, pool_embedding
from hearabouts.nn.onnx_conversion import optimize_graph, trace_graph
from hearabouts.training.graph_cache import load_or_trace_graph
from hearabouts.types import Energies, FloatArray

_FLOAT32_TOLERANCE, _FLOAT16_TOLERANCE = 2e-3, 5e-2  # relative to the largest output
_LINEARITY_TOLERANCE = 1e-4
_JACOBIAN_BATCH_SIZE = 64  # classes


def export_classifier(
    classifier: Classifier, windows: Energies, use_float16: bool, job: Job, statistics_layer: nn.Module | None = None
) -> tuple[bytes, Head]:
    """Return the ONNX encoder and the head. Raise `ModelError` unless they agree with `classifier` on `windows`.

    The output of `statistics_layer`, a part of `classifier`, becomes an output of the encoder.
    """
    head = extract_head(classifier)
    module = _EncoderModule(classifier, head.config.input == LOGITS, statistics_layer)
    graph = optimize_graph(_build_graph(module, windows, job))
    encoder: bytes = graph.SerializeToString(deterministic=True)
    verify_export(classifier, encoder, head, windows)
    if use_float16:
        quantize_weights(graph, "float16")
        encoder = graph.SerializeToString(deterministic=True)
        head = head if head.weight is None else replace(head, weight=convert_to_float16(head.weight))
        try:
            verify_export(classifier, encoder, head, windows, _FLOAT16_TOLERANCE)
        except ModelError as error:
            raise ModelError(
                "float16 weights change this network's outputs too much; "
                "set schedule.storage=float32, or lower schedule.learning_rate"
            ) from error
    return encoder, head


def extract_head(classifier: Classifier) -> Head:
    """Return the heads of `classifier`, which must be in evaluation mode, as one linear map of the embedding.

    The map is their Jacobian at zero, so it covers any arrangement of linear layers, batch normalization and averaging.
    Heads that differ from it, such as those with a hidden layer, stay in the encoder, and the result reads its logits.
    """
    config = HeadConfig(classifier.problem.name, temperature=classifier.temperature.item())
    weight_rows, shape = [], classifier.encoder_output_shape
    with torch.enable_grad():
        for class_indices in torch.arange(classifier.class_count).split(_JACOBIAN_BATCH_SIZE):
            zeros = torch.zeros(len(class_indices), *shape, requires_grad=True)
            logits = classifier.compute_logits(zeros)
            (gradient,) = torch.autograd.grad(logits.gather(1, class_indices[:, None]).sum(), zeros)
            weight_rows.append(pool_embedding(gradient.double()) * shape[1:].numel())
    weight, bias = torch.cat(weight_rows).T.float(), logits[0].detach()
    with torch.no_grad():
        inputs = 10 * torch.randn(8, *shape, generator=torch.Generator().manual_seed(0))
        expected, actual = classifier.compute_logits(inputs), pool_embedding(inputs) @ weight + bias
    if _are_close([expected.numpy()], [actual.numpy()], _LINEARITY_TOLERANCE):
        return Head(config, weight.numpy(), bias.numpy())
    return Head(replace(config, input="logits"))


def verify_export(
    classifier: Classifier, encoder: bytes, head: Head, windows: Energies, tolerance: float = _FLOAT32_TOLERANCE
) -> None:
    """Raise `ModelError` unless `encoder` and `head` give the logits and embeddings of `classifier` for `windows`."""
    # Silent frames too, since they reveal a floor that the export has lost.
    probes = np.concatenate([windows, windows[:1] * (np.arange(windows.shape[1]) % 2)[:, None]], dtype=np.float32)
    expected = _run_classifier(classifier, probes)
    if all(np.isfinite(output).all() for output in expected):
        outputs = OnnxEncoder(encoder).encode_windows(probes)
        if _are_close(expected, [head.compute_logits(outputs[head.config.input]), outputs[EMBEDDING]], tolerance):
            return
        # If a rounding error in the input also moves the outputs, the weights are at fault and not the export.
        if _are_close(expected, _run_classifier(classifier, np.nextafter(probes, 2 * probes)), tolerance / 10):
            raise ModelError("the exported network disagrees with the trained one; please report this fault")
    raise ModelError("training diverged: the network is numerically unstable; lower schedule.learning_rate")


class _EncoderModule(nn.Module):
    def __init__(self, classifier: Classifier, has_logits: bool, statistics_layer: nn.Module | None) -> None:
        super().__init__()
        self.classifier, self._statistics_layers = classifier, [] if statistics_layer is None else [statistics_layer]
        self.output_names = [EMBEDDING] + [LOGITS] * has_logits + [STATISTICS] * len(self._statistics_layers)

    def forward(self, energies: Tensor) -> list[Tensor]:
        statistics: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self._statistics_layers:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: statistics.append(output)))
            encoder_output = self.classifier.encode_energies(energies)
        logits = [self.classifier.compute_logits(encoder_output)] if LOGITS in self.output_names else []
        return [pool_embedding(encoder_output), *logits, *statistics]


def _build_graph(module: _EncoderModule, windows: Energies, job: Job) -> onnx.ModelProto:
    network, scaling = module.classifier.network_config, module.classifier.scaling
    trace_module = partial(trace_graph, module, windows, module.output_names, job)
    if not network.is_builtin():  # A user's layers may depend on any state.
        return trace_module()
    description = [network, scaling.config, scaling.has_correction, windows.shape[1:], module.output_names]
    return load_or_trace_graph(module, description, trace_module, job.cache)


@torch.no_grad()
def _run_classifier(classifier: Classifier, windows: Energies) -> list[FloatArray]:
    return [output.numpy() for output in classifier(torch.from_numpy(windows))]


def _are_close(expected: Sequence[FloatArray], actual: Sequence[FloatArray], tolerance: float) -> bool:
    return all(
        np.abs(reference - output).max() <= tolerance * max(np.abs(reference).max(), 1)
        for reference, output in zip(expected, actual, strict=True)
    )
