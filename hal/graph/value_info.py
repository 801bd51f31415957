"""Reads the shape, type, content and quantization of graph values."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array, Dim, QuantParams, TensorDesc, get_integer_range
from hal.graph import metadata_keys


def get_shape(value: ir.Value) -> tuple[Dim, ...] | None:
    """Return the shape of `value`, or None if its rank is unknown."""
    if value.shape is None:
        return None
    return tuple(
        (dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape
    )


def has_static_shape(value: ir.Value) -> bool:
    """Return whether the rank and all dimensions of `value` are known."""
    return value.shape is not None and value.shape.is_static()


def get_dtype(value: ir.Value) -> np.dtype[Any] | None:
    """Return the element type of `value`, or None if it is unknown."""
    dtype = value.dtype
    return dtype.numpy() if dtype else None


def get_constant(value: ir.Value | None) -> Array | None:
    """Return the content of a constant, or None for a computed, fed or omitted value."""
    if value is None or value.const_value is None:
        return None
    array = value.const_value.numpy()
    if value.const_value.dtype == ir.DataType.STRING:
        strings = [t.decode() if isinstance(t, bytes) else t for t in array.ravel().tolist()]
        return np.array(strings, dtype=object).reshape(array.shape)
    return array


def describe_value(value: ir.Value, quant: QuantParams | None = None) -> TensorDesc:
    """Return the descriptor of `value`, with the quantization parameters `quant`."""
    value_type = value.type
    optional = isinstance(value_type, ir.OptionalType)
    sequence = isinstance(
        value_type.elem_type if value_type and optional else value_type, ir.SequenceType
    )
    return TensorDesc(
        name=value.name or "",
        dtype=get_dtype(value),
        shape=None if sequence else get_shape(value),
        layout=value.metadata_props.get(metadata_keys.LAYOUT),
        quant=quant,
        sequence=sequence,
        optional=optional,
    )


def describe_graph_io(value: ir.Value) -> TensorDesc:
    """Return the descriptor of a graph input or output.

    Its quantization is that of its metadata, its QuantizeLinear or its DequantizeLinear nodes.
    """
    if declared_quant := value.metadata_props.get(metadata_keys.QUANT):
        return describe_value(value, QuantParams.model_validate_json(declared_quant))
    producer = value.producer()
    nodes = [producer] if producer else [use.node for use in value.uses() if use.idx == 0]
    op_type = "QuantizeLinear" if producer else "DequantizeLinear"
    candidates = {
        get_quant_params(node) if is_standard_op(node, op_type) else None for node in nodes
    }
    return describe_value(value, candidates.pop() if len(candidates) == 1 else None)


def is_standard_op(node: ir.Node | None, op_type: str) -> bool:
    """Return whether `node` is the operator `op_type` of the default domain."""
    return node is not None and node.op_type == op_type and not node.domain


def get_quant_params(node: ir.Node) -> QuantParams | None:
    """Return the parameters of a QuantizeLinear or DequantizeLinear node.

    Returns None unless they are constant and valid, and the quantized type is an integer type.
    """
    data, scale, zero_point = (*node.inputs, None, None)[:3]
    integers = node.outputs[0] if node.op_type == "QuantizeLinear" else data
    dtype = None if integers is None else get_dtype(integers)
    bounds = None if dtype is None else get_integer_range(dtype)
    scales = get_constant(scale)
    zero_points = np.zeros(1) if zero_point is None else get_constant(zero_point)
    if bounds is None or scales is None or zero_points is None:
        return None
    block_size = node.attributes.get_int("block_size") or None
    axis = node.attributes.get_int("axis", 1) if scales.size > 1 or block_size else None
    if axis is not None and axis < 0 and data is not None and data.shape is not None:
        axis += len(data.shape)
    try:
        return QuantParams.model_validate(
            {
                "scales": scales.astype(np.float64).ravel().tolist(),
                "zero_points": zero_points.astype(np.int64).ravel().tolist(),
                "axis": axis,
                "bits": (bounds[1] - bounds[0]).bit_length(),
                "signed": bounds[0] < 0,
                "block_size": block_size,
            }
        )
    except ValueError:  # For example, a scale of zero. The node is then in no QDQ group.
        return None
