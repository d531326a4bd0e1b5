"""The Fourier transform of release 0.1.0's ONNX export: one matrix product. A peer of `benchmarks.speed.embedded`.

That release cannot open newer models, so this replaces the only part of the export that has changed since.
"""

import numpy as np
import onnx

from hearabouts.deployment.graph_text import append_constants, append_nodes
from hearabouts.frontend.filters import build_analysis_window
from hearabouts.frontend.settings import FrontEnd

_TO_POWER = """
    frame_starts = Range(zero, length, hop_size)
    frame_column = Unsqueeze(frame_starts, axis_1)
    frame_indices = Add(frame_column, taps)
    frames = Gather(padded, frame_indices)
    fourier_components = MatMul(frames, basis)
    squares = Mul(fourier_components, fourier_components)
    real, imaginary = Split<axis = 1, num_outputs = 2>(squares)
    power = Add(real, imaginary)
"""


def append_dense_power_spectra(graph: onnx.GraphProto, frontend: FrontEnd) -> np.ndarray:
    """Stand in for `append_power_spectra`."""
    basis = np.fft.rfft(np.diag(build_analysis_window(frontend, frontend.window_size)), frontend.fft_size)
    integers = {"hop_size": frontend.hop_size, "taps": np.arange(frontend.window_size)}
    append_nodes(graph, _TO_POWER)
    append_constants(graph, integers, {"basis": np.hstack([basis.real, basis.imag])})
    return np.arange(basis.shape[1])
