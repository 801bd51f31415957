"""Passes a graph to ONNX Runtime without copying its weights."""

from typing import Any

from hal.plugin import Array, Graph, serialize_without_weights, to_raw_bytes

_MAX_IR_VERSION = 11
"""Later versions only add types, and older builds of ONNX Runtime reject their number."""


def serialize_for_session(graph: Graph, session_options: Any) -> tuple[bytes, list[Array]]:
    """Return the serialized model and its weight buffers, and add those to `session_options`.

    The caller must keep the buffers alive until the session is created.
    """
    # ONNX Runtime trusts declared shapes, so only those of the inputs are written.
    proto, weights = serialize_without_weights(graph.ir, value_info=False)
    for output in proto.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    proto.ir_version = min(proto.ir_version, _MAX_IR_VERSION)
    buffers = [to_raw_bytes(tensor) for tensor in weights.values()]
    if buffers:
        sizes = [buffer.size for buffer in buffers]
        session_options.add_external_initializers_from_files_in_memory(
            list(weights), buffers, sizes
        )
    return proto.SerializeToString(), buffers
