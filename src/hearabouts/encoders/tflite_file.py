"""Reading the convolutions of a quantized TFLite file, without a TFLite runtime."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from numpy.typing import NDArray

from hearabouts.types import FloatArray


@dataclass(frozen=True)
class Convolution:
    """A convolution with TensorFlow's "same" padding."""

    weight: NDArray[np.int8]
    """Shaped (output channels, input channels of one group, height, width), as in ONNX."""
    scale: FloatArray
    """For each output channel, the value of one step of `weight`."""
    bias: FloatArray
    stride: int
    group_count: int


def read_convolutions(content: bytes) -> list[Convolution]:
    """Return the convolutions of the file `content` in their order, with a later dense layer as one of 1 x 1.

    They must have int8 weights and square strides.
    """
    model = tflite.Model.GetRootAs(content)
    convolutions: list[Convolution] = []
    graph = model.Subgraphs(0)

    def read_tensor(index: int, dtype: str) -> tuple[Any, FloatArray]:
        tensor = graph.Tensors(index)
        values = model.Buffers(tensor.Buffer()).DataAsNumpy().view(dtype).reshape(tensor.ShapeAsNumpy())
        return values, tensor.Quantization().ScaleAsNumpy()  # The specification fixes their zero points at 0.

    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        code = model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()
        is_depthwise = code == tflite.BuiltinOperator.DEPTHWISE_CONV_2D
        if code == tflite.BuiltinOperator.FULLY_CONNECTED and convolutions:
            (weight, scale), (bias, bias_scale) = (
                read_tensor(operator.Inputs(1), "i1"),
                read_tensor(operator.Inputs(2), "<i4"),
            )
            scales = np.resize(scale, len(weight))
            convolutions.append(
                Convolution(weight[..., None, None], scales, bias.astype(np.float32) * bias_scale, 1, 1)
            )
        if not is_depthwise and code != tflite.BuiltinOperator.CONV_2D:
            continue
        options = tflite.DepthwiseConv2DOptions() if is_depthwise else tflite.Conv2DOptions()
        options.Init(operator.BuiltinOptions().Bytes, operator.BuiltinOptions().Pos)
        weight, scale = read_tensor(operator.Inputs(1), "i1")
        bias, bias_scale = read_tensor(operator.Inputs(2), "<i4")
        weight = np.ascontiguousarray(weight.transpose((3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2)))
        group_count = len(weight) if is_depthwise else 1
        convolutions.append(
            Convolution(weight, scale, bias.astype(np.float32) * bias_scale, options.StrideH(), group_count)
        )
    return convolutions
