"""Converts between onnx_ir and protobuf, with large weights held separately.

This avoids copying the weights, and protobuf's limit of 2 GB.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import serde

from hal.descriptors import Array
from hal.storage.atomic_write import write_atomically
from hal.storage.hashing import compute_digest

INLINE_BYTES = 1024
"""Constants up to this size stay in the protobuf, where shape inference can read them."""

_PROTOBUF_LIMIT = 1900 << 20
_ALIGNMENT = 64


def serialize_without_weights(
    model: ir.Model, *, value_info: bool = True
) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Return `model` with its large weights marked as external, and those weights by `location`.

    Unless `value_info` is set, the types and shapes of intermediate values are omitted.
    """
    proto = onnx.ModelProto(ir_version=model.ir_version, producer_name=model.producer_name)
    onnx.helper.set_model_props(proto, model.metadata_props)
    for domain, version in model.opset_imports.items():
        proto.opset_import.add(domain=domain, version=version)
    graph = proto.graph
    graph.name = model.graph.name or "graph"
    for values, field in ((model.graph.inputs, graph.input), (model.graph.outputs, graph.output)):
        for value in values:
            serde.serialize_value_into(field.add(), value)
    weights: dict[str, ir.TensorProtocol] = {}
    for name, value in model.graph.initializers.items():
        tensor, initializer = value.const_value, graph.initializer.add()
        assert tensor is not None
        if tensor.dtype == ir.DataType.STRING or tensor.nbytes <= INLINE_BYTES:
            serde.serialize_tensor_into(initializer, tensor)
        else:
            location = f"weight{len(weights)}"
            weights[location] = tensor
            initializer.data_type = tensor.dtype.value
            initializer.dims.extend(tensor.shape.numpy())
            initializer.data_location = onnx.TensorProto.EXTERNAL
            initializer.external_data.add(key="location", value=location)
        initializer.name = name
    for node in model.graph:
        serde.serialize_node_into(graph.node.add(), node)
        for value in node.outputs if value_info else ():
            if value.name and value.type and not value.is_graph_output():
                serde.serialize_value_into(graph.value_info.add(), value)
    return proto, weights


def deserialize_with_weights(
    proto: onnx.ModelProto, weights: Mapping[str, ir.TensorProtocol]
) -> ir.Model:
    """Return the model for a result of `serialize_without_weights`."""
    model = serde.deserialize_model(proto)
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = weights[str(value.const_value.location)]
    return model


def to_raw_bytes(tensor: ir.TensorProtocol) -> Array:
    """Return the bytes of `tensor` in ONNX's storage format, as a view where possible."""
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def tensor_from_bytes(data: Array, dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    """Return the tensor for a result of `to_raw_bytes`."""
    if dtype.bitwidth < 8:
        proto = onnx.TensorProto(data_type=dtype.value, dims=shape, raw_data=data.tobytes())
        return serde.deserialize_tensor(proto)
    return ir.Tensor(np.require(data.view(dtype.numpy()).reshape(shape), requirements="A"), dtype)


def compute_graph_digest(model: ir.Model) -> str:
    """Return a hash of the graph and its weights."""
    proto, weights = serialize_without_weights(model)
    hashes = [compute_digest(to_raw_bytes(tensor)) for tensor in weights.values()]
    return compute_digest(proto.SerializeToString(deterministic=True), *hashes)


def pack_model(model: ir.Model) -> tuple[bytes, dict[str, Array]]:
    """Return the serialized graph, and the bytes of each large weight by its location."""
    proto, weights = serialize_without_weights(model)
    return proto.SerializeToString(), {name: to_raw_bytes(t) for name, t in weights.items()}


def unpack_model(graph: bytes, weights: Mapping[str, Any]) -> ir.Model:
    """Return the model for a result of `pack_model`."""
    proto = onnx.ModelProto.FromString(graph)
    tensors = {
        location: tensor_from_bytes(
            np.frombuffer(weights[location], np.uint8),
            ir.DataType(initializer.data_type),
            tuple(initializer.dims),
        )
        for initializer, location in _iter_external_tensors(proto)
    }
    return deserialize_with_weights(proto, tensors)


def list_output_paths(model: ir.Model, path: Path, *, external_data: bool = False) -> list[Path]:
    """Return the files that `save_onnx` writes: `path`, then the weights file if there is one."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    byte_count = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    has_weights_file = external_data or byte_count >= _PROTOBUF_LIMIT
    return [path, Path(f"{path}.data")] if has_weights_file else [path]


def save_onnx(model: ir.Model, path: Path, *, external_data: bool = False) -> None:
    """Write `model` to `path`. No file is replaced until all are complete.

    With `external_data`, or if the weights exceed protobuf's limit, they go to `<path>.data`.
    """
    proto, weights = serialize_without_weights(model)
    output_paths = list_output_paths(model, path, external_data=external_data)
    with ExitStack() as stack:
        temporary_paths = [stack.enter_context(write_atomically(output)) for output in output_paths]
        if len(output_paths) == 1:
            for initializer, location in _iter_external_tensors(proto):
                initializer.ClearField("external_data")
                initializer.ClearField("data_location")
                initializer.raw_data = weights[location].tobytes()
        else:
            with temporary_paths[1].open("wb") as file:
                for initializer, location in _iter_external_tensors(proto):
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    initializer.external_data[0].value = output_paths[1].name
                    initializer.external_data.add(key="offset", value=str(file.tell()))
                    length = file.write(to_raw_bytes(weights[location]).data)
                    initializer.external_data.add(key="length", value=str(length))
        temporary_paths[0].write_bytes(proto.SerializeToString())


def _iter_external_tensors(proto: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, str]]:
    for initializer in proto.graph.initializer:
        if initializer.external_data:
            yield initializer, initializer.external_data[0].value
