"""A model's encoder: mel energies to embeddings, run by onnxruntime."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np

from hearabouts.errors import ModelError
from hearabouts.types import Energies, FloatArray

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import
import onnxruntime

ENERGIES, EMBEDDING, LOGITS, STATISTICS = "energies", "embedding", "logits", "statistics"
"""The names of the encoder's input and outputs."""
PROBABILITIES, OUTLIER_SCORE = "probabilities", "outlier_score"
"""The names of the outputs of an exported network."""


def start_session(graph: bytes, folded_path: Path | None = None) -> onnxruntime.InferenceSession:
    """Return a single-threaded CPU session for the serialized ONNX `graph`.

    With `folded_path`, it makes only the optimizations that keep the operators standard, and saves the result there.
    """
    onnxruntime.disable_telemetry_events()  # in case the host program imported onnxruntime first
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if folded_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_path)
    # Otherwise four bytes of `graph` select onnxruntime's own format, which graph_validation does not read.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=False)


class OnnxEncoder:
    """Thread-safe, and can be pickled. Each call uses one core, since files run in parallel."""

    def __init__(self, graph: bytes) -> None:
        self._graph, self._session = graph, start_session(graph)
        self.window_shape = tuple(self._session.get_inputs()[0].shape[1:])
        """(frames, bands)"""
        self.output_sizes: dict[str, int] = {output.name: output.shape[1] for output in self._session.get_outputs()}

    def __reduce__(self) -> tuple[Callable[[bytes], OnnxEncoder], tuple[bytes]]:
        return _load_cached_encoder, (self._graph,)

    def encode_windows(self, windows: Energies) -> dict[str, FloatArray]:
        """Return each output by name, with a row for each of `windows`, which is shaped (windows, frames, bands)."""
        try:
            outputs = dict(zip(self.output_sizes, self._session.run(None, {ENERGIES: windows}), strict=True))
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise ModelError("the model's encoder is damaged, or lacks memory; copy or train it again") from error
        for name, output in outputs.items():
            # onnxruntime does not enforce the output shapes that a graph declares.
            if output.shape != (expected_shape := (len(windows), self.output_sizes[name])):
                raise ModelError(
                    f"the model's encoder is damaged: its output '{name}' is shaped {output.shape}, "
                    f"not {expected_shape}; copy or train it again"
                )
            if output.dtype != np.float32 or not np.isfinite(output).all():
                raise ModelError(
                    f"the model's encoder gives NaN, infinite or non-float32 values in '{name}'; copy or train it again"
                )
        return outputs


@lru_cache(1)
def _load_cached_encoder(graph: bytes) -> OnnxEncoder:
    """A worker process receives the same model with every file."""
    return OnnxEncoder(graph)
