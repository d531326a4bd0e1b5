"""An export as a `Model`, which predicts with the export's own network."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, override

import msgspec
import numpy as np
import onnx

from hearabouts.data.synthetic import SCENES, generate_ambience
from hearabouts.errors import HearaboutsError, ModelError, UsageError
from hearabouts.inference.export_metadata import METADATA_KEY, ExportMetadata
from hearabouts.inference.graph_validation import find_unsafe_content
from hearabouts.inference.litert_runtime import LitertNetwork, read_litert_metadata
from hearabouts.inference.model import Model
from hearabouts.inference.model_file import LITERT_SIGNATURE, ModelArtifacts, build_damaged_model_error
from hearabouts.inference.predictor import Predictor
from hearabouts.inference.runtime import ENERGIES, OUTLIER_SCORE, PROBABILITIES, start_session
from hearabouts.types import Energies, FloatArray, Samples

WINDOW_PREFIX = "window/"
"""Of the tensors of the window graph within an export that takes samples."""

_MIN_PROBABILITY = 1e-30
_SCORE_TOLERANCE = 0.02  # The in-distribution score moves in steps of 0.01.
_FRONTEND_TOLERANCE = 0.05  # in the median probe; with int8, a rounding error can move an activation by a whole step


class OnnxNetwork:
    """A window graph in onnxruntime. It is thread-safe, and can be pickled."""

    def __init__(self, graph: bytes) -> None:
        self._graph, self._session = graph, start_session(graph)

    def __reduce__(self) -> tuple[Callable[[bytes], OnnxNetwork], tuple[bytes]]:
        return OnnxNetwork, (self._graph,)

    def run_windows(self, windows: Energies) -> dict[str, FloatArray]:
        """Return each output by name, with a row for each of `windows`."""
        (graph_input,), graph_outputs = self._session.get_inputs(), self._session.get_outputs()
        batches = windows[:, None] if graph_input.shape[0] == 1 else [windows]
        columns = zip(*(self._session.run(None, {graph_input.name: batch}) for batch in batches), strict=True)
        names = (output.name.removeprefix(WINDOW_PREFIX) for output in graph_outputs)
        return dict(zip(names, map(np.concatenate, columns), strict=True))


class _ExportPredictor(Predictor):
    """It has no `encoder`, `head` or `detector`, and its embeddings have no columns."""

    def __init__(self, metadata: ExportMetadata, network: OnnxNetwork | LitertNetwork) -> None:
        self.card, self._network = metadata.card, network
        self.outlier_quantiles = np.array(metadata.outlier_quantiles) if metadata.card.detector else None

    @property
    @override
    def embedding_size(self) -> int:
        return 0

    @override
    def compute_outputs(self, windows: Energies) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        outputs = self._network.run_windows(np.ascontiguousarray(windows, np.float32))
        probabilities = outputs[PROBABILITIES].astype(np.float64)
        scores = outputs[OUTLIER_SCORE] if self.card.detector else np.zeros(len(windows))
        expected_shapes = ((len(windows), len(self.card.classes)), (len(windows),))
        if (probabilities.shape, scores.shape) != expected_shapes or not np.isfinite(probabilities.T + scores).all():
            raise ModelError("the export's network gives NaN, or outputs of the wrong shape; export the model again")
        logits = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
        if self.card.is_multi_label:  # the inverse of the sigmoid, which reaches 1 in float32
            logits -= np.log(np.maximum(1 - probabilities, np.finfo(np.float32).epsneg))
        return probabilities, logits, np.zeros((len(windows), 0)), scores[:, None]


class ExportedModel(Model):
    """What `load` returns for an export. It predicts and can be evaluated, but not be saved, adapted or embedded."""

    def __init__(self, content: bytes, name: str) -> None:
        self._name, self._specialists_by_key = name, {}
        self._content_digest = hashlib.sha256(content).hexdigest()
        if is_litert := content[4:8] == LITERT_SIGNATURE:
            entries = read_litert_metadata(content)
        elif unsafe_content := find_unsafe_content(content):
            raise ModelError(f"{name}: has {unsafe_content}, so it is damaged or not an export; use another file")
        else:
            graph = onnx.load_from_string(content)
            entries = {entry.key: entry.value for entry in graph.metadata_props}
        if METADATA_KEY not in entries:
            raise ModelError(
                f"{name}: has no metadata of hearabouts 0.2 or later; pass the .hear file, or export that again"
            )
        self.metadata = metadata = msgspec.json.decode(entries[METADATA_KEY], type=ExportMetadata)
        self.card, self.digest = metadata.card, metadata.model_digest
        network_content = _extract_window_graph(graph) if metadata.target == "onnx" else content
        self.predictor = _ExportPredictor(metadata, (LitertNetwork if is_litert else OnnxNetwork)(network_content))
        self.predictor.compute_outputs(np.ones((1, self.card.windowing.frames, self.card.frontend.bands), np.float32))
        # Our front end stands in for the graph's own, which holds a whole recording in memory.
        if metadata.target == "onnx" and np.median(compute_export_errors(self, content)) > _FRONTEND_TOLERANCE:
            raise ModelError(f"{name}: its front end differs from the model's, so it was altered; export it again")

    @property
    @override
    def artifacts(self) -> ModelArtifacts:
        self._refuse_call()

    @override
    def embed(self, *args: Any, **options: Any) -> NoReturn:
        self._refuse_call()

    @override
    def info(self) -> dict[str, Any]:
        return super().info() | {"export": {"target": self.metadata.target, "precision": self.metadata.precision}}

    @override
    def _compute_footprint(self) -> dict[str, int]:
        return msgspec.structs.asdict(self.metadata.footprint)

    @property
    @override
    def content_digest(self) -> str:
        return self._content_digest

    def _refuse_call(self) -> NoReturn:
        raise UsageError(f"{self._name}: is an export, which can only predict; pass the .hear file that it came from")


def load_export(path: Path) -> ExportedModel:
    """Load the ONNX or LiteRT file at `path`. Raise `ModelError` if it is damaged or has no metadata."""
    content = path.read_bytes()
    try:
        return ExportedModel(content, str(path))
    except HearaboutsError, MemoryError:
        raise
    except Exception as error:  # The errors of protobuf, flatbuffers and both runtimes share no narrower base.
        raise build_damaged_model_error(path) from error


def _extract_window_graph(standalone_graph: onnx.ModelProto) -> bytes:
    declared_names = {value.name for value in standalone_graph.graph.value_info}
    output_names = [WINDOW_PREFIX + name for name in (PROBABILITIES, OUTLIER_SCORE)]
    return (
        onnx.utils.Extractor(standalone_graph)
        .extract_model([WINDOW_PREFIX + ENERGIES], [name for name in output_names if name in declared_names])
        .SerializeToString()
    )


def compute_export_errors(model: Model, standalone_graph: bytes) -> list[float]:
    """Return, for each probe signal, the largest difference between an output of the graph and that of `model`."""
    session, errors = start_session(standalone_graph), []
    for samples in _iter_probe_signals(model):
        expected = model.predict(samples, model.card.frontend.sample_rate)
        probabilities, *detector_outputs = session.run(None, {session.get_inputs()[0].name: samples})
        differences = np.abs(probabilities - np.array(list((expected.probabilities or {"": 0}).values())))
        if detector_outputs:
            score_error = abs(detector_outputs[0] - (expected.in_distribution_score or 0)) - _SCORE_TOLERANCE
            differences = np.append(differences, score_error)
        errors.append(float(np.nan_to_num(differences, nan=1).max()))
    return errors


def _iter_probe_signals(model: Model) -> Iterator[Samples]:
    """Yield signals shorter and longer than a window, with a DC offset, partly silent and silent."""
    frontend, rng = model.card.frontend, np.random.default_rng(0)
    window_sample_count = model.card.windowing.frames * frontend.hop_size
    for scene, window_count in zip(SCENES, (0.6, 1, 1.05, 1.7, 2.4), strict=True):
        seconds = max(window_count * window_sample_count / frontend.sample_rate, 0.3)
        yield (samples := generate_ambience(scene, seconds, frontend.sample_rate, rng).astype(np.float32))
    yield samples + np.float32(0.01)
    yield np.concatenate([np.zeros(window_sample_count + frontend.sample_rate, np.float32), samples])
    yield np.zeros(frontend.sample_rate, np.float32)
