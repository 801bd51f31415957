"""Reads ONNX models from bytes, a `ModelProto` or an `onnx_ir.Model`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from hal.descriptors import Array
from hal.errors import ModelError
from hal.formats.ep_context import embed_context_binaries
from hal.formats.external_data import ReadFile, load_external_tensors
from hal.formats.protobuf_parser import parse_in_place
from hal.graph import limits
from hal.graph.copying import copy_model, copy_tensor
from hal.graph.model import Model
from hal.graph.normalization import translate_model_errors
from hal.graph.serialization import tensor_from_bytes
from hal.graph.shape_inference import contains_map
from hal.graph.validation import check_nodes


def parse_model(data: Array, name: str) -> ir.Model:
    """Return the graph in a file's `data`. This modifies `data`; the weights are views of it."""
    has_onnx_prefix = data[0] == 0x08  # The tag of ir_version, which is serialized first.
    try:
        proto, weights = parse_in_place(data)
        if not proto.HasField("graph") or not (proto.opset_import or proto.ir_version < 3):
            raise DecodeError("its graph or its list of opsets is missing")
    except DecodeError as error:
        if not has_onnx_prefix:
            raise ModelError(f"{name} is neither an ONNX nor a TFLite model") from error
        raise ModelError(
            f"{name} starts like an ONNX model, but is truncated or corrupt at "
            f"{len(data):,} bytes, or exceeds protobuf's nesting limit. Download or copy it again"
        ) from error
    _check_proto(proto, name, weights)
    return _deserialize_model(proto, name, weights)


def import_proto(proto: onnx.ModelProto, name: str) -> ir.Model:
    """Return the graph of a caller's `proto`. It shares no memory with `proto`."""
    _check_proto(proto, name, {})
    private_proto = onnx.ModelProto()
    private_proto.CopyFrom(proto)
    return _deserialize_model(private_proto, name, {})


def import_ir(model: ir.Model, name: str) -> ir.Model:
    """Return a copy of a caller's `model`. External tensors remain for `create_model` to read."""
    with translate_model_errors(name):
        limits.check_size(model)
        return copy_model(
            model,
            lambda tensor: tensor if isinstance(tensor, ir.ExternalTensor) else copy_tensor(tensor),
        )


def _check_proto(proto: onnx.ModelProto, name: str, weights: Mapping[str, Array]) -> None:
    """Check the limits and the tensors of `proto`, before anything is allocated for them."""
    with translate_model_errors(name):
        dense_byte_count = sum(map(_get_dense_byte_count, proto.graph.sparse_initializer))
        limits.check_unstored_bytes(dense_byte_count, "sparse weights")
        for tensor in _iter_nested_tensors(proto):
            _check_tensor_size(tensor, None)
        for tensor in proto.graph.initializer:
            _check_tensor_size(tensor, weights.get(tensor.name))


def _iter_nested_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield tensor attributes and subgraph initializers. Raises `ValueError` for too many nodes."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    node_count = 0
    for body in bodies:
        node_count += len(body.node)
        limits.check_node_count(node_count)
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
                yield attribute.t
            elif attribute.type in (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS):
                for graph in (attribute.g, *attribute.graphs):
                    bodies.append(graph)
                    yield from graph.initializer


def _deserialize_model(proto: onnx.ModelProto, name: str, weights: Mapping[str, Array]) -> ir.Model:
    """Return the graph of `proto`, taking ownership of it. `weights` fill empty initializers."""
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        if contains_map(info.type):
            info.ClearField("type")
    if not proto.opset_import and proto.ir_version < 3:
        proto.opset_import.add(domain="", version=1)
    with translate_model_errors(name):
        dense_tensors = {}
        for sparse in proto.graph.sparse_initializer:
            values = sparse.values
            dense_tensors[values.name] = _densify_tensor(sparse)
            proto.graph.initializer.add(
                name=values.name, data_type=values.data_type, dims=sparse.dims
            )
        model = ir.serde.deserialize_model(proto)
        for key, value in model.graph.initializers.items():
            if key in dense_tensors:
                value.const_value = dense_tensors[key]
            elif key in weights and (placeholder := value.const_value) is not None:
                value.const_value = tensor_from_bytes(
                    weights[key], placeholder.dtype, placeholder.shape.numpy()
                )
    return model


def _check_tensor_size(tensor: onnx.TensorProto, data: Array | None) -> None:
    """Check that `tensor` stores all elements of its shape, or engines would read out of bounds."""
    count, dtype = limits.check_shape(tensor.name, tensor.dims), ir.DataType(tensor.data_type)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    if data is not None or tensor.HasField("raw_data"):
        is_complete = len(tensor.raw_data if data is None else data) == -(
            -count * dtype.bitwidth // 8
        )
    else:
        stored_count = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        is_complete = count <= stored_count * (1 if dtype.is_string() or dtype.bitwidth >= 8 else 4)
    if not is_complete:
        raise ValueError(f"the weights {tensor.name!r} do not fill their shape {list(tensor.dims)}")


def _get_dense_byte_count(sparse: onnx.SparseTensorProto) -> int:
    item_size = ir.DataType(sparse.values.data_type).numpy().itemsize
    return limits.check_shape(sparse.values.name, sparse.dims) * item_size


def _densify_tensor(sparse: onnx.SparseTensorProto) -> ir.TensorProtocol:
    name, shape = sparse.values.name, tuple(sparse.dims)
    for tensor in (sparse.values, sparse.indices):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(f"sparse initializer {name!r} has external data, which is unsupported")
        _check_tensor_size(tensor, None)
    values, indices = (
        ir.serde.deserialize_tensor(tensor).numpy() for tensor in (sparse.values, sparse.indices)
    )
    if indices.shape not in ((values.size,), (values.size, len(shape))):
        raise ValueError(
            f"sparse initializer {name!r} has {values.size} values, "
            f"but indices of shape {list(indices.shape)}"
        )
    if (indices < 0).any():
        raise ValueError(f"sparse initializer {name!r} has a negative index")
    is_string = values.dtype.kind in "OS"
    dense = np.full(shape, b"", object) if is_string else np.zeros(shape, values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return ir.StringTensor(dense, name=name) if is_string else ir.Tensor(dense, name=name)


def create_model(graph: ir.Model, name: str, read_file: ReadFile | None) -> Model:
    """Read the external data of a user's `graph`, normalize it, and validate its nodes.

    Without `read_file`, an external tensor is read from its `base_dir`.
    """
    with translate_model_errors(name):
        weights_paths = load_external_tensors(graph, name, read_file)
        embed_context_binaries(graph, name, read_file)
    model = Model.from_ir(graph, name)
    model.source_files = dict.fromkeys(weights_paths)
    with translate_model_errors(name):
        check_nodes(graph)
    return model
