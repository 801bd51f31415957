"""Parses an ONNX file without copying its large weights, which protobuf would copy twice."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

from hal.descriptors import Array

_MIN_IN_PLACE_BYTES = 1 << 16
_ALIGNMENT = 8  # The tags and lengths before a large weight occupy at least this many bytes.
_VARINT, _LENGTH_DELIMITED = 0, 2
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER


def parse_in_place(data: Array) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Return the model with its large initializers empty, and their bytes as views of `data`.

    This modifies `data`: weights are shifted by a few bytes to align them. Raises `DecodeError`.
    """
    view, model, spans = data.data, onnx.ModelProto(), {}
    for graph in _merge_except_large_fields(model, view, (0, len(view)), _GRAPH):
        for initializer in _merge_except_large_fields(model.graph, view, graph, _INITIALIZER):
            tensor = model.graph.initializer.add()
            for raw in list(_merge_except_large_fields(tensor, view, initializer, _RAW_DATA)):
                spans[tensor.name] = raw
    weights = {}
    for name, (start, end) in spans.items():
        if shift := (data.ctypes.data + start) % _ALIGNMENT:
            view[start - shift : end - shift] = view[start:end]
        weights[name] = data[start - shift : end - shift]
    return model, weights


def _merge_except_large_fields(
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    view: memoryview,
    span: tuple[int, int],
    field_number: int,
) -> Iterator[tuple[int, int]]:
    """Parse `span` into `message`. Skip large fields of `field_number`, and yield their spans."""
    position, end = merged_until, _ = span
    while position < end:
        start = position
        tag, position = _read_varint(view, position, end)
        if tag & 7 == _VARINT:
            position = _read_varint(view, position, end)[1]
        elif tag & 7 != _LENGTH_DELIMITED:  # These messages have no field of another wire type.
            break
        else:
            length, content_start = _read_varint(view, position, end)
            position = content_start + length
            if tag >> 3 == field_number and length >= _MIN_IN_PLACE_BYTES and position <= end:
                message.MergeFromString(view[merged_until:start])  # type: ignore[arg-type]
                merged_until = position
                yield content_start, position
    message.MergeFromString(view[merged_until:end])  # type: ignore[arg-type]


def _read_varint(view: memoryview, position: int, end: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(view[position : min(position + 10, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError("truncated varint")
