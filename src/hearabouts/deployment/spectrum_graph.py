"""The power spectra of a signal's frames, in ONNX's text format.

The Fourier transform is one step of the Cooley-Tukey algorithm, as two matrix products, which every runtime has. With
a frame as a matrix of R rows, the first transforms its columns, and the second gives the bins r, r + R, ... from row r.
The graph builds the second matrix itself, so that the file stays small; runtimes do that once, when they load it.
"""

import math

import numpy as np
import onnx

from hearabouts.deployment.graph_text import append_constants, append_nodes
from hearabouts.frontend.filters import build_analysis_window
from hearabouts.frontend.settings import FrontEnd
from hearabouts.types import IntArray

# Frames consist of whole blocks, which are faster to gather than samples.
_TO_POWER = """
    min_padded_length = Add(length, window_size)
    block_count = Div(min_padded_length, block_size)
    used_length = Mul(block_count, block_sizes)
    used_samples = Slice(padded, axis_0, used_length)
    blocks = Reshape(used_samples, blocks_shape)
    frame_starts = Range(zero, length, hop_size)
    first_blocks = Div(frame_starts, block_size)
    first_block_column = Unsqueeze(first_blocks, axis_1)
    block_indices = Add(first_block_column, block_offsets)
    frame_blocks = Gather(blocks, block_indices)
    frames = Flatten(frame_blocks)

    windowed_frames = Mul(frames, analysis_window)
    fft_inputs = Pad(windowed_frames, fft_padding)
    matrices = Reshape(fft_inputs, matrices_shape)
    column_spectra = MatMul(column_basis, matrices)
    complex_rows = Reshape(column_spectra, complex_rows_shape)
    rows = Transpose<perm = [1, 0, 2]>(complex_rows)

    tap_phases = Mul(row_taps, row_bins)
    input_phases = Add(tap_phases, input_part_phases)
    unwrapped_phases = Add(input_phases, output_part_phases)
    wrapped_phases = Mod(unwrapped_phases, phases_per_turn)
    phases = Cast<to = 1>(wrapped_phases)
    angles = Mul(phases, radians_per_phase)
    row_bases = Cos(angles)
    row_spectra = MatMul(rows, row_bases)

    squares = Mul(row_spectra, row_spectra)
    squares_by_frame = Transpose<perm = [1, 0, 2]>(squares)
    real_squares, imaginary_squares = Split<axis = 2, num_outputs = 2>(squares_by_frame)
    row_powers = Add(real_squares, imaginary_squares)
    power = Flatten(row_powers)
"""


def append_power_spectra(graph: onnx.GraphProto, frontend: FrontEnd) -> IntArray:
    """Append the nodes from `padded` and `length` to `frames` and `power`. Return each column's FFT bin.

    Some of those bins are above half the sample rate. The nodes use the constants `zero`, `axis_0`, `axis_1` and
    `window_size`.
    """
    fft_size, block_size = frontend.fft_size, math.gcd(frontend.hop_size, frontend.window_size)
    row_count = max(divisor for divisor in range(1, math.isqrt(fft_size) + 1) if fft_size % divisor == 0)
    column_count, row_indices = fft_size // row_count, np.arange(row_count)
    bins = row_indices[:, None] + row_count * np.arange(column_count // 2 + 1)
    column_basis = np.fft.fft(np.eye(row_count))
    # A complex row has its real parts, then its imaginary parts. These differ in phase by a quarter turn, or fft_size.
    integers = {
        "hop_size": frontend.hop_size,
        "block_size": block_size,
        "block_sizes": [block_size],
        "blocks_shape": [-1, block_size],
        "block_offsets": np.arange(frontend.window_size // block_size),
        "fft_padding": [0, 0, 0, fft_size - frontend.window_size],
        "matrices_shape": [-1, row_count, column_count],
        "complex_rows_shape": [-1, row_count, 2 * column_count],
        "row_taps": np.tile(4 * np.arange(column_count), 2)[:, None],
        "row_bins": np.tile(bins, 2)[:, None],
        "input_part_phases": np.repeat([0, 3 * fft_size], column_count)[:, None],
        "output_part_phases": np.repeat([0, fft_size], bins.shape[1]),
        "phases_per_turn": 4 * fft_size,
    }
    floats = {
        "analysis_window": build_analysis_window(frontend, frontend.window_size),
        "column_basis": np.hstack([column_basis.real, column_basis.imag]).reshape(-1, row_count),
        "radians_per_phase": np.pi / (2 * fft_size),
    }
    append_nodes(graph, _TO_POWER)
    append_constants(graph, integers, floats)
    return bins.ravel()
