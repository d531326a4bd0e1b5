"""An exported `.tflite` network, run by LiteRT."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from hearabouts.errors import require_extra
from hearabouts.inference.runtime import ENERGIES
from hearabouts.types import Energies, FloatArray


def read_litert_metadata(content: bytes) -> dict[str, str]:
    model = tflite.Model.GetRootAs(content)
    entries = [model.Metadata(index) for index in range(model.MetadataLength())]
    buffers = {entry.Name().decode(): model.Buffers(entry.Buffer()) for entry in entries}
    return {name: bytes(buffer.DataAsNumpy()).decode(errors="replace") for name, buffer in buffers.items()}


class LitertNetwork:
    """Thread-safe, with an interpreter for each thread, and can be pickled."""

    def __init__(self, content: bytes) -> None:
        require_extra("litert")
        self._content, self._thread_state = content, threading.local()

    def __reduce__(self) -> tuple[Callable[[bytes], LitertNetwork], tuple[bytes]]:
        return LitertNetwork, (self._content,)

    def run_windows(self, windows: Energies) -> dict[str, FloatArray]:
        """Return each output by name, with a row for each of `windows`."""
        if not hasattr(self._thread_state, "run_window"):
            self._thread_state.run_window = self._start_interpreter()
        outputs = [self._thread_state.run_window(**{ENERGIES: window[None]}) for window in windows]
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    def _start_interpreter(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        # The built-in kernels are those that every platform has. The XNNPACK delegate would also print to stderr.
        resolver_type = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(model_content=self._content, experimental_op_resolver_type=resolver_type)
        return interpreter.get_signature_runner()
