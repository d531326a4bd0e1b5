# /// script
# dependencies = ["litert-quantizer==0.11.0", "onnx2tf==2.6.9"]
#
# [tool.uv]
# # onnx2tf pins releases that have no build for Python 3.14. Its excluded libraries serve features that we do not use.
# override-dependencies = [
#     "ai-edge-litert==2.3.0",
#     "flatbuffers==26.12.11",
#     "ml-dtypes==0.7.0",
#     "numpy==2.6.0",
#     "onnx==1.24.0",
#     "onnxruntime==1.32.0",
#     "protobuf==7.37.1",
#     "psutil==7.2.2",
# ]
# exclude-dependencies = ["h5py", "onnxoptimizer", "onnxscript", "onnxsim", "opencv-python", "pytest", "setuptools"]
# ///
"""Convert `network.onnx` in the working directory to `network.tflite`. `litert_conversion` runs it under uv."""

import json
from pathlib import Path

import numpy as np
import onnx2tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from litert_quantizer import calibrator, quantizer, recipe_manager
from litert_quantizer.utils import qsv_utils

INPUT_NAME = "energies"


def quantize_convolutions(content: bytes, windows: np.ndarray) -> bytes:
    recipe = recipe_manager.RecipeManager()
    for operator in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        recipe.add_static_config(".*", operator, activation_num_bits=8, weight_num_bits=8)
    # The default, a moving average of each window's extremes, would clip about half of the windows.
    ranges = calibrator.Calibrator(content, num_threads=1, qsv_update_func=qsv_utils.min_max_update)
    ranges.calibrate({"serving_default": [{INPUT_NAME: window[None]} for window in windows]}, recipe)
    result = quantizer.Quantizer(content, recipe.get_quantization_recipe()).quantize(ranges.get_model_qsvs())
    return bytes(result.quantized_model)


def add_metadata(content: bytes, entries: dict[str, str]) -> bytes:
    model = flatbuffer_utils.convert_bytearray_to_object(bytearray(content))
    model.metadata, model.buffers = [], list(model.buffers or ())
    for index, buffer in enumerate(model.buffers):
        # The quantizer appends a large model's weights to the flatbuffer, at offsets that rewriting it would break.
        if buffer.offset and buffer.size:
            model.buffers[index] = schema.BufferT(np.frombuffer(content, np.uint8, buffer.size, buffer.offset))
    for name, text in entries.items():
        model.metadata.append(schema.MetadataT(name, len(model.buffers)))
        model.buffers.append(schema.BufferT(np.frombuffer(text.encode(), np.uint8)))
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def main() -> None:
    onnx2tf.convert(
        input_onnx_file_path="network.onnx",
        output_folder_path="converted",
        keep_shape_absolutely_input_names=[INPUT_NAME],
        not_use_onnxsim=True,
        verbosity="error",
    )
    content = Path("converted/network_float32.tflite").read_bytes()
    if Path("windows.npy").exists():
        content = quantize_convolutions(content, np.load("windows.npy"))
    Path("network.tflite").write_bytes(add_metadata(content, json.loads(Path("metadata.json").read_text())))


if __name__ == "__main__":
    main()
