"""Copies a graph so that modifying one side cannot affect the other.

`onnx_ir.Model.clone` is not enough: it shares tensors, types and attributes with the original.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial

import numpy as np
import onnx_ir as ir

from hal.graph import limits
from hal.graph.serialization import tensor_from_bytes, to_raw_bytes
from hal.graph.traversal import iter_graphs

TensorTransform = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def copy_model(model: ir.Model, transform: TensorTransform) -> ir.Model:
    """Return a copy of `model` that shares only what `transform` shares of each tensor."""
    result = model.clone()
    for graph in _list_graphs(result):
        node_outputs = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *node_outputs):
            value.type = _copy_type(value.type)
            if not value.is_initializer():  # An optimizer's annotation, which ONNX does not store.
                value.const_value = None
    for attributes in _iter_attribute_maps(result):
        for name, attribute in list(attributes.items()):
            has_type = attribute.type in (ir.AttributeType.TYPE_PROTO, ir.AttributeType.TYPE_PROTOS)
            attributes[name] = copy.deepcopy(attribute) if has_type else copy.copy(attribute)
    replace_tensors(result, transform)
    return result


def replace_tensors(model: ir.Model, transform: TensorTransform) -> None:
    """Apply `transform` in place, once to each distinct initializer and tensor attribute."""
    # The original is stored too, so that its id is not reused.
    replacements: dict[int, tuple[ir.TensorProtocol, ir.TensorProtocol]] = {}

    def get_replacement(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) not in replacements:
            replacements[id(tensor)] = tensor, transform(tensor)
        return replacements[id(tensor)][1]

    for graph in _list_graphs(model):
        for name, initializer in graph.initializers.items():
            if initializer.const_value is None:
                raise ValueError(f"initializer {name!r} has no data")
            initializer.const_value = get_replacement(initializer.const_value)
    for attributes in _iter_attribute_maps(model):
        for attribute in list(attributes.values()):
            name, value = attribute.name, attribute.value
            if attribute.type is ir.AttributeType.TENSOR and value is not None:
                if (replacement := get_replacement(value)) is not value:
                    attributes[name] = ir.AttrTensor(name, replacement)
            elif attribute.type is ir.AttributeType.TENSORS and value is not None:
                attributes[name] = ir.AttrTensors(name, list(map(get_replacement, value)))


def copy_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a tensor that owns a copy of the current data of `tensor`."""
    shape = tensor.shape.numpy()
    limits.check_shape(tensor.name or "", shape)
    result: ir.TensorProtocol
    if tensor.dtype == ir.DataType.STRING:
        items = tensor.numpy().ravel().tolist()
        strings = [item.encode() if isinstance(item, str) else bytes(item) for item in items]
        result = ir.StringTensor(strings, shape=ir.Shape(shape))
    elif tensor.dtype.bitwidth < 8:
        result = tensor_from_bytes(to_raw_bytes(tensor), tensor.dtype, shape)
    else:
        result = ir.Tensor(np.array(tensor.numpy(), order="C").reshape(shape), tensor.dtype)
    result.name = tensor.name
    return result


def create_read_only_view(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a tensor that reads the data of `tensor`, cannot write it and stores no copy."""
    if tensor.dtype == ir.DataType.STRING:  # Only a StringTensor can be serialized.
        return copy_tensor(tensor)
    if isinstance(tensor, ir.Tensor):
        array = np.broadcast_to(tensor.numpy(), tensor.shape.numpy())  # The result is read-only.
        return ir.Tensor(array, tensor.dtype, name=tensor.name)
    shape = ir.Shape(tensor.shape.numpy())
    return ir.LazyTensor(partial(_decode_read_only, tensor), tensor.dtype, shape, name=tensor.name)


def _decode_read_only(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return create_read_only_view(ir.Tensor(tensor.numpy(), tensor.dtype))


def _copy_type(value_type: ir.TypeProtocol | None) -> ir.TypeProtocol | None:
    if type(value_type) is ir.TensorType:  # The common case, for which deepcopy is slow.
        return ir.TensorType(value_type.dtype, denotation=value_type.denotation)
    return copy.deepcopy(value_type)


def _list_graphs(model: ir.Model) -> list[ir.Graph]:
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    return [graph for root in roots for graph in iter_graphs(root)]


def _iter_attribute_maps(model: ir.Model) -> Iterator[MutableMapping[str, ir.Attr]]:
    """Yield the attributes of each node, and the default attributes of each function."""
    yield from (node.attributes for graph in _list_graphs(model) for node in graph)
    yield from (function.attributes for function in model.functions.values())
