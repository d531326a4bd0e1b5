"""Google's YAMNet, a MobileNet trained on AudioSet, as an encoder of whole windows and as a tagger.

In the encoder, the convolutions run once over a window, in float32, and not over each of YAMNet's patches of 0.96 s.
The embedding has the statistics of several depths, since the last layer alone has lost the texture that tells scenes
apart.
"""

import io
import zipfile
from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

import numpy as np
from numpy.typing import NDArray

from hearabouts.encoders.base import EncoderGraph, PublicEncoder
from hearabouts.encoders.files import EncoderFile
from hearabouts.execution.job import Job
from hearabouts.frontend.settings import FrontEnd

if TYPE_CHECKING:
    from hearabouts.encoders.tflite_file import Convolution

FRONTEND = FrontEnd(16_000, 512, 400, 160, spectrum="magnitude", bands=64, lowest_hz=125.0, highest_hz=7500.0)
"""The front end that YAMNet was trained on."""
FAST_FRONTEND = replace(FRONTEND, window_size=512, hop_size=320)
"""At half the frame rate, YAMNet takes half the time. It is as accurate on scenes, and less so on short events."""
FILE = EncoderFile(
    "yamnet.tflite",
    4_126_810,
    "10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de",
    (
        "https://storage.googleapis.com/download.tensorflow.org/models/tflite/task_library/audio_classification/"
        "android/lite-model_yamnet_classification_tflite_1.tflite",
        "https://tfhub.dev/google/lite-model/yamnet/classification/tflite/1?lite-format=tflite",
    ),
)
POOLED_LAYER_INDICES = (14, 18, 22)  # among the 27 convolutions; the later ones are left out
_NOTICE = """YAMNet, by Manoj Plakal and Dan Ellis at Google, under the Apache License 2.0
hearabouts converted the weights of google/yamnet (classification, TFLite, version 1) to ONNX, left out the layers and
outputs that it does not use, and added the normalization of the input and the pooling of the outputs.
"""

TAGGER_FRAME_COUNT = 300

_PATCH_COUNT, _PATCH_FRAME_COUNT = 3, 96
_TAGGER_GAIN = 4  # over the encoder's level; the dense layer was trained on louder sound
_SPECTRUM_SIZE = 2 * FRONTEND.bands - 2
_IR_VERSION, _OPSET_VERSION = 10, 20
_CONSTANTS = {
    "epsilon": 1e-30,
    "band_floor": 3e-3,  # of the RMS energy; it limits the gain of an empty band
    "reference_spectrum": 0.25 * np.exp(np.linspace(0, -0.5, FRONTEND.bands)),  # about that of a quiet recording
    "log_offset": 1e-3,  # YAMNet's own
    "second_difference": [[[1, -2, 1]]],
    "zero": 0,
    "one": 1,
    "six": 6,
    "statistic_floor": 1e-6,  # The square root would magnify the rounding error of a smaller value.
}
# Dividing each band by the square root of its mean halves the device's frequency response in decibels. Removing all
# of it would lose the scene's own spectrum.
_NORMALIZATION = """
    peak = ReduceMax(energies, window_axes)
    divisor = Max(peak, epsilon)
    bounded = Div(energies, divisor)
    squares = Mul(bounded, bounded)
    mean_square = ReduceMean(squares, window_axes)
    nonzero_mean_square = Max(mean_square, epsilon)
    level = Sqrt(nonzero_mean_square)
    relative = Div(bounded, level)
    spectrum = ReduceMean(relative, time_axis)
    floored_spectrum = Add(spectrum, band_floor)
    response = Sqrt(floored_spectrum)
    gain = Div(reference_spectrum, response)
    normalized = Mul(relative, gain)
"""
# A window with an RMS energy below 1 keeps its level. Amplified, a recorder's own noise passes for rain or thunder.
_ATTENUATION = """
    absolute_level = Mul(level, divisor)
    attenuation = Min(absolute_level, one)
    attenuated = Mul(normalized, attenuation)
"""
_LOGARITHM = """
    shifted = Add({input}, log_offset)
    logarithm = Log(shifted)
"""
# Not DequantizeLinear, which onnxruntime would run again for every window.
_CONVOLUTION = """
    steps_{index} = Cast<to = 1>(weight_{index})
    kernel_{index} = Mul(steps_{index}, scale_{index})
    sums_{index} = Conv<strides = [{stride}, {stride}], group = {group_count}, pads = {pads}>(
        maps_{index}, kernel_{index}, bias_{index})
    maps_{next_index} = Clip(sums_{index}, zero, six)
"""
# onnxruntime pools in the convolutions' blocked memory layout, whereas ReduceMean would convert the maps first.
_POOLING = """
    means_{index} = AveragePool<kernel_shape = [{frame_count}, 1]>(maps_{next_index})
    squares_{index} = Mul(maps_{next_index}, maps_{next_index})
    mean_squares_{index} = AveragePool<kernel_shape = [{frame_count}, 1]>(squares_{index})
    squared_means_{index} = Mul(means_{index}, means_{index})
    variances_{index} = Sub(mean_squares_{index}, squared_means_{index})
    floored_variances_{index} = Max(variances_{index}, statistic_floor)
    deviations_{index} = Sqrt(floored_variances_{index})
    moments_{index} = Concat<axis = 1>(means_{index}, deviations_{index})
    statistics_{index} = ReduceMean<keepdims = 0>(moments_{index}, map_axes)
"""
# The spectrum and its peakiness are added because YAMNet hardly encodes the frequency of a steady tone.
_OUTPUT = """
    statistics = Concat<axis = 1>({inputs})
    floored_statistics = Max(statistics, statistic_floor)
    layer_embedding = Sqrt(floored_statistics)
    floored_relative = Add(relative, band_floor)
    band_levels = Log(floored_relative)
    mean_levels = ReduceMean(band_levels, time_axis)
    curvatures = Conv(mean_levels, second_difference)
    peakiness = Abs(curvatures)
    spectrum_row = Concat<axis = 2>(mean_levels, peakiness)
    spectrum_embedding = Squeeze(spectrum_row, time_axis)
    embedding = Concat<axis = 1>(layer_embedding, spectrum_embedding)
"""
_TO_PATCHES = """
    sections = Reshape(logarithm, section_shape)
    maps_0 = Slice(sections, start, patch_end, frame_axis)
"""
# A class has the highest logit of its AudioSet classes, in any patch of the window.
_TO_TAGS = """
    pooled = GlobalAveragePool(maps_27)
    patch_embeddings = Reshape(pooled, patch_shape)
    embedding = ReduceMean<keepdims = 0>(patch_embeddings, time_axis)
    dense_steps = Cast<to = 1>(dense_weight)
    dense_kernel = Mul(dense_steps, dense_scale)
    products = MatMul(patch_embeddings, dense_kernel)
    patch_logits = Add(products, dense_bias)
    audioset_logits = ReduceMax<keepdims = 0>(patch_logits, time_axis)
    member_logits = Gather<axis = 1>(audioset_logits, member_indices)
    group_logits = ReduceMax<keepdims = 0>(member_logits, frame_axis)
    logits = Sub(group_logits, threshold_logits)
"""


class Yamnet(PublicEncoder):
    def __init__(self, frontend: FrontEnd) -> None:
        self._frontend = frontend

    @override
    def load_frontend(self) -> FrontEnd:
        FILE.read_content()  # A missing file is then reported before any audio is read.
        return self._frontend

    @override
    def describe_weights(self) -> object:
        return FILE.sha256

    @override
    def build_graph(self, frame_count: int, job: Job) -> EncoderGraph:
        from hearabouts.encoders.tflite_file import read_convolutions

        layers = read_convolutions(FILE.read_content())[: POOLED_LAYER_INDICES[-1] + 1]
        nodes, tensors, shapes, mac_count = _build_convolutions(layers, frame_count)
        logarithm = _LOGARITHM.format(input="normalized")
        nodes = f"{_NORMALIZATION} {logarithm} maps_0 = Unsqueeze(logarithm, time_axis) {nodes}"
        for index in POOLED_LAYER_INDICES:
            nodes += _POOLING.format(index=index, next_index=index + 1, frame_count=shapes[index][0])
        nodes += _OUTPUT.format(inputs=", ".join(f"statistics_{index}" for index in POOLED_LAYER_INDICES))
        embedding_size = _SPECTRUM_SIZE + sum(2 * len(layers[index].bias) for index in POOLED_LAYER_INDICES)
        graph = _serialize_graph(nodes, tensors, frame_count, f"float[windows, {embedding_size}] embedding")
        parameter_count = sum(layer.weight.size + layer.bias.size for layer in layers)
        return EncoderGraph(
            graph, parameter_count, mac_count, _read_license(), len(POOLED_LAYER_INDICES), _SPECTRUM_SIZE
        )


def read_class_names() -> list[str]:
    """Return the names of AudioSet's 521 classes, in the order of YAMNet's outputs. Its file is also a zip."""
    with zipfile.ZipFile(io.BytesIO(FILE.read_content())) as archive:
        return archive.read("yamnet_label_list.txt").decode().splitlines()


def build_tagger_graph(groups: Sequence[Sequence[int]], thresholds: Sequence[float]) -> EncoderGraph:
    """Return a graph to `embedding`, and to `logits` that are 0 where a group of classes scores its threshold."""
    from hearabouts.encoders.tflite_file import read_convolutions

    *layers, dense_layer = read_convolutions(FILE.read_content())
    nodes, tensors, _, mac_count = _build_convolutions(layers, _PATCH_FRAME_COUNT)
    # Repeating a group's members makes all groups equally large, and keeps their maxima.
    members = np.array([np.resize(group, max(map(len, groups))) for group in groups])
    class_indices, member_indices = np.unique(members, return_inverse=True)
    dense_weight, scores = dense_layer.weight[class_indices, :, 0, 0].T, np.array(thresholds)
    tensors |= {
        "reference_spectrum": _TAGGER_GAIN * tensors["reference_spectrum"],
        "section_shape": np.array([-1, 1, TAGGER_FRAME_COUNT // _PATCH_COUNT, FRONTEND.bands]),
        "patch_shape": np.array([-1, _PATCH_COUNT, len(dense_weight)]),
        "start": np.array([0]),
        "patch_end": np.array([_PATCH_FRAME_COUNT]),
        "frame_axis": np.array([2]),
        "dense_weight": dense_weight,
        "dense_scale": dense_layer.scale[class_indices],
        "dense_bias": dense_layer.bias[class_indices],
        "member_indices": member_indices,
        "threshold_logits": np.log(scores / (1 - scores)).astype(np.float32),
    }
    outputs = f"float[windows, {len(dense_weight)}] embedding, float[windows, {len(groups)}] logits"
    nodes = _NORMALIZATION + _ATTENUATION + _LOGARITHM.format(input="attenuated") + _TO_PATCHES + nodes + _TO_TAGS
    graph = _serialize_graph(nodes, tensors, TAGGER_FRAME_COUNT, outputs)
    parameter_count = sum(layer.weight.size + layer.bias.size for layer in layers) + dense_weight.size
    return EncoderGraph(graph, parameter_count, _PATCH_COUNT * (mac_count + dense_weight.size), _read_license(), 1)


def _build_convolutions(
    layers: Sequence[Convolution], frame_count: int
) -> tuple[str, dict[str, NDArray[Any]], list[NDArray[Any]], int]:
    """Return the nodes from `maps_0`, all constants, each layer's output shape, and the multiply-accumulates."""
    tensors: dict[str, NDArray[Any]] = {name: np.array(value, np.float32) for name, value in _CONSTANTS.items()}
    tensors |= {"window_axes": np.array([1, 2]), "time_axis": np.array([1]), "map_axes": np.array([2, 3])}
    nodes, shapes, mac_count = "", [np.array([frame_count, FRONTEND.bands])], 0
    for index, layer in enumerate(layers):
        shapes.append(-(-shapes[-1] // layer.stride))
        padding = np.maximum((shapes[-1] - 1) * layer.stride + layer.weight.shape[2:] - shapes[-2], 0)
        pads = [*(padding // 2).tolist(), *(padding - padding // 2).tolist()]
        nodes += _CONVOLUTION.format(
            index=index, next_index=index + 1, stride=layer.stride, group_count=layer.group_count, pads=pads
        )
        tensors[f"weight_{index}"], tensors[f"bias_{index}"] = layer.weight, layer.bias
        tensors[f"scale_{index}"] = layer.scale.reshape(-1, 1, 1, 1)
        mac_count += layer.weight.size * int(shapes[-1].prod())
    return nodes, tensors, shapes[1:], mac_count


def _serialize_graph(nodes: str, tensors: dict[str, NDArray[Any]], frame_count: int, outputs: str) -> bytes:
    import onnx

    model = onnx.parser.parse_model(
        f'<ir_version: {_IR_VERSION}, opset_import: ["": {_OPSET_VERSION}]> yamnet '
        f"(float[windows, {frame_count}, {FRONTEND.bands}] energies) => ({outputs}) {{ {nodes} }}"
    )
    used_names = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(tensors[name], name) for name in tensors if name in used_names
    )
    return model.SerializeToString(deterministic=True)


def _read_license() -> str:
    return _NOTICE + Path(__file__).with_name("apache-2.0.txt").read_text(encoding="utf-8")
