"""The usual YAMNet script: librosa, LiteRT, and the mean embedding into a logistic regression.

    python -m benchmarks.peers.plain_yamnet YAMNET_FILE HEAD_FILE AUDIO_DIRECTORY

It processes one file on each core, with patches that do not overlap, which is the fastest usual choice. HEAD_FILE is
an .npz file with `weight`, `bias` and `classes`. Nothing comes from hearabouts.
"""

import json
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import tflite
from ai_edge_litert.interpreter import Interpreter

PATCH_SAMPLE_COUNT = 15_600
EMBEDDING_TENSOR_INDEX = 115


class PlainYamnet:
    def __init__(self, content: bytes) -> None:
        # Reading an inner tensor would require disabling XNNPACK, so the embedding becomes the graph's output.
        patched_content = bytearray(content)
        tflite.Model.GetRootAs(patched_content).Subgraphs(0).OutputsAsNumpy()[0] = EMBEDDING_TENSOR_INDEX
        self._content, self._thread_state = bytes(patched_content), threading.local()

    def embed_files(self, paths: Sequence[Path]) -> np.ndarray:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return np.array(list(pool.map(self._embed_file, paths)))

    def _embed_file(self, path: Path) -> np.ndarray:
        if not hasattr(self._thread_state, "interpreter"):
            self._thread_state.interpreter = Interpreter(model_content=self._content, num_threads=1)
            self._thread_state.interpreter.allocate_tensors()
        interpreter, (samples, _), rows = self._thread_state.interpreter, librosa.load(path, sr=16_000), []
        for patch in np.resize(samples, (max(len(samples) // PATCH_SAMPLE_COUNT, 1), PATCH_SAMPLE_COUNT)):
            interpreter.set_tensor(0, patch)
            interpreter.invoke()
            rows.append(interpreter.get_tensor(EMBEDDING_TENSOR_INDEX).ravel())
        scale, zero_point = interpreter.get_output_details()[0]["quantization"]
        return (np.mean(rows, axis=0) - zero_point) * scale


def fit_classifier(embeddings: np.ndarray, labels: Sequence[str], groups: Sequence[int]) -> Any:
    """Return a logistic regression whose penalty and standardization were chosen by cross-validation over groups."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = Pipeline([("scaler", None), ("regression", LogisticRegression(max_iter=1000))])
    grid = {"regression__alpha": [1, 10, 0.1, 100], "scaler": [None, StandardScaler()]}
    return GridSearchCV(pipeline, grid, cv=StratifiedGroupKFold(3)).fit(embeddings, labels, groups=groups)


def main(yamnet_path: Path, head_path: Path, audio_directory: Path) -> None:
    head, paths = np.load(head_path), sorted(audio_directory.iterdir())
    logits = PlainYamnet(yamnet_path.read_bytes()).embed_files(paths) @ head["weight"] + head["bias"]
    for path, label in zip(paths, head["classes"][logits.argmax(1)], strict=True):
        print(json.dumps({"file": str(path), "label": str(label)}))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
