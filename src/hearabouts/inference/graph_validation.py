"""Checks that an ONNX graph is self-contained, before onnxruntime opens any file that it names.

onnxruntime has no option that forbids external data, and prediction does not depend on the `onnx` package, so this
module reads the protobuf wire format. The field numbers are those of onnx.proto.
"""

from collections.abc import Iterator

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # bytes, by wire type
_METADATA_KEY, _NODE_DOMAIN, _TENSOR_EXTERNAL_DATA, _TENSOR_DATA_LOCATION = 1, 7, 13, 14
_STANDARD_DOMAINS = (memoryview(b""), memoryview(b"ai.onnx"))
_ORT_CONFIG_KEY = memoryview(b"ort_config")
# For each message type, the fields that can lead to a node, a tensor or the model's metadata.
_CHILD_TYPES: dict[str, dict[int, str]] = {
    "Model": {7: "Graph", 14: "Metadata", 20: "TrainingInfo", 25: "Function"},
    "TrainingInfo": {1: "Graph", 2: "Graph"},
    "Function": {7: "Node", 11: "Attribute"},
    "Graph": {1: "Node", 5: "Tensor", 15: "SparseTensor"},
    "Node": {5: "Attribute"},
    "Attribute": {5: "Tensor", 6: "Graph", 10: "Tensor", 11: "Graph", 22: "SparseTensor", 23: "SparseTensor"},
    "Tensor": {},
    "Metadata": {},
}


def find_unsafe_content(network: bytes) -> str | None:
    """Describe a part of `network` that could open another file or expand on loading, or return None.

    Raise `ValueError` or `IndexError` if `network` is not a protobuf message.
    """
    pending = [("Model", memoryview(network))]
    while pending:
        message_type, message = pending.pop()
        if message_type == "SparseTensor":  # onnxruntime would allocate the dense tensor, whatever its size.
            return "a sparse tensor"
        child_types = _CHILD_TYPES[message_type]
        for number, value in _iter_fields(message):
            if number in child_types and isinstance(value, memoryview):
                pending.append((child_types[number], value))
            elif message_type == "Tensor" and number in (_TENSOR_EXTERNAL_DATA, _TENSOR_DATA_LOCATION) and value:
                return "external data, which is stored in another file"
            elif message_type == "Node" and number == _NODE_DOMAIN and value not in _STANDARD_DOMAINS:
                return "an operator outside the ONNX standard"  # com.microsoft.EPContext, for one, names a file.
            elif message_type == "Metadata" and number == _METADATA_KEY and value == _ORT_CONFIG_KEY:
                return "options for onnxruntime"  # With ORT_LOAD_CONFIG_FROM_MODEL=1, they can write a profile.
    return None


def _iter_fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield the number and the value of each varint or length-delimited field."""
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        number, wire_type = divmod(tag & 0xFFFF_FFFF, 8)  # Protobuf's parser also ignores the higher bits.
        if wire_type == _VARINT:
            value, offset = _read_varint(message, offset)
            yield number, value
        elif wire_type == _LENGTH_DELIMITED:
            length, offset = _read_varint(message, offset)
            yield number, message[offset : offset + length]
            offset += length
        elif wire_type in _FIXED_SIZES:
            offset += _FIXED_SIZES[wire_type]
        else:
            raise ValueError(f"ONNX does not use wire type {wire_type}")
    if offset > len(message):
        raise ValueError("a field extends past the end of its message")


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the value at `offset` and the offset after it."""
    if (byte := message[offset]) < 0x80:  # Nearly every tag and length.
        return byte, offset + 1
    value = 0
    for shift in range(0, 64, 7):
        byte = message[offset]
        offset += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, offset
    raise ValueError("a varint is longer than 10 bytes")
