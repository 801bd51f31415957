"""MatMulNBits and GatherBlockQuantized. Neither expansion stores its weights as floats."""

import math
import operator

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.errors import DeclineError
from hal.graph import metadata_keys
from hal.graph.contrib.builder import ExpansionBuilder
from hal.graph.contrib.definition import ContribOperator, InputTypes, OutputType, combine_sizes
from hal.graph.contrib.packing import (
    UNSIGNED_TYPES,
    add_tensor,
    create_unsigned_tensor,
    reinterpret_bytes,
    unpack_array,
    unpack_value,
)
from hal.graph.serialization import to_raw_bytes
from hal.graph.value_info import get_constant

_PER_AXIS_OPSET = 13
_BLOCKED_OPSET = 21
_UINT2_OPSET = 25


def _get_bits(builder: ExpansionBuilder) -> int:
    if (bits := builder.attrs.get("bits", 4)) not in UNSIGNED_TYPES:
        raise DeclineError(f"its attribute bits={bits} is not 2, 4 or 8")
    return int(bits)


def _check_element_count(builder: ExpansionBuilder, name: str, expected_count: int) -> None:
    if (count := math.prod(builder.get_static_shape(name))) != expected_count:
        raise DeclineError(
            f"its input {name!r} has {count} elements, but its attributes require {expected_count}"
        )


def _infer_matmul(types: InputTypes) -> list[OutputType]:
    shape = types.get_shape(0)
    return [
        OutputType(types.get_element_type(0), shape and [*shape[:-1], types.get_attribute("N")])
    ]


def _expand_matmul(builder: ExpansionBuilder) -> list[ir.Value]:
    builder.require_defaults(weight_prepacked=0)
    depth, width, block_size = map(builder.get_positive_attribute, ("K", "N", "block_size"))
    bits, block_count = _get_bits(builder), math.ceil(depth / block_size)
    if block_size * bits % 8:
        raise DeclineError(f"its attribute block_size={block_size} does not fill whole bytes")
    if "g_idx" in builder.inputs:
        groups = get_constant(builder.inputs["g_idx"])
        if groups is None or not np.array_equal(groups[:depth], np.arange(depth) // block_size):
            raise DeclineError("its input 'g_idx' reorders the blocks, which is not supported")
    _check_element_count(builder, "B", width * block_count * block_size * bits // 8)
    _check_element_count(builder, "scales", width * block_count)
    zero_points = builder.inputs.get("zero_points")
    is_packed = zero_points is not None and zero_points.dtype == ir.DataType.UINT8
    if zero_points is not None:
        column_count = math.ceil(block_count * bits / 8) if is_packed else block_count
        _check_element_count(builder, "zero_points", width * column_count)
        zero_points = builder.reshape(zero_points, [width, column_count])

    # DequantizeLinear subtracts constant integer zero points, or else the midpoint.
    midpoint = 2 ** (bits - 1)
    integer_zero_points = np.full((width, block_count), midpoint, np.uint8)
    if is_packed and (packed := get_constant(builder.inputs["zero_points"])) is not None:
        integer_zero_points = unpack_array(packed.reshape(width, -1), bits)[:, :block_count]
        zero_points = None
    elif is_packed and zero_points is not None:
        unpacked = unpack_value(builder, zero_points, bits, 2, column_count)
        zero_points = builder.slice(unpacked, 1, 0, block_count)

    x = builder.widen(builder.inputs["A"])
    scales = _read_matrix(builder, "scales", width)
    weights = _dequantize_weights(builder, scales, integer_zero_points, bits, block_size)
    if depth % block_size:
        weights = builder.slice(weights, 1, 0, depth)
    product = builder.add("MatMul", x, builder.add("Transpose", weights, perm=[1, 0]))
    if zero_points is not None:
        # Other zero points shift all weights of a block alike, so a smaller product applies them.
        offsets = builder.add("Sub", float(midpoint), builder.widen(zero_points))
        shifts = builder.add("Transpose", builder.add("Mul", offsets, scales), perm=[1, 0])
        block_sums = _sum_blocks(builder, x, depth, block_size)
        product = builder.add("Add", product, builder.add("MatMul", block_sums, shifts))
    return [builder.add_bias(product)]


def _read_matrix(builder: ExpansionBuilder, name: str, row_count: int) -> ir.Value:
    """Return an input as a float32 matrix. For a constant, no node has to be folded."""
    if (array := get_constant(builder.inputs[name])) is not None:
        return builder.constant(array.reshape(row_count, -1), np.float32)
    return builder.reshape(builder.widen(builder.inputs[name]), [row_count, -1])


def _dequantize_weights(
    builder: ExpansionBuilder,
    scales: ir.Value,
    zero_points: Array,
    bits: int,
    block_size: int,
) -> ir.Value:
    """Return the input B as floats of shape [N, K rounded up to whole blocks]."""
    width, block_count = zero_points.shape
    shape, packed = [width, block_count * block_size], get_constant(builder.inputs["B"])
    if packed is None:
        byte_count = block_size * bits // 8
        blocks = builder.reshape(builder.inputs["B"], [width, block_count, byte_count])
        levels = unpack_value(builder, blocks, bits, 3, byte_count)
        centered = builder.add("Sub", levels, zero_points[..., None].astype(np.float32))
        block_scales = builder.reshape(scales, [0, 0, 1])
        return builder.reshape(builder.add("Mul", centered, block_scales), shape)
    if builder.opset < _PER_AXIS_OPSET:
        raise DeclineError(
            f"its input 'B' can stay packed only from opset {_PER_AXIS_OPSET}, "
            f"and the backend compiles this model in opset {builder.opset}"
        )
    if builder.opset >= _BLOCKED_OPSET:
        storage_bits = bits if builder.opset >= _UINT2_OPSET else max(bits, 4)
        levels_shape, attrs = shape, {"axis": 1, "block_size": block_size}
    else:  # Each block is a row with its own scale.
        storage_bits, levels_shape, attrs = 8, [width * block_count, block_size], {"axis": 0}
        scales, zero_points = builder.reshape(scales, [-1]), zero_points.reshape(-1)
    weights = builder.add_node(
        "DequantizeLinear",
        [
            add_tensor(builder, reinterpret_bytes(packed, bits, storage_bits, levels_shape)),
            scales,
            add_tensor(builder, create_unsigned_tensor(zero_points, storage_bits)),
        ],
        attrs,
    )[0]
    node = weights.producer()
    assert node is not None
    node.metadata_props[metadata_keys.WEIGHT_BITS] = str(bits)
    return weights if levels_shape == shape else builder.reshape(weights, shape)


def _sum_blocks(builder: ExpansionBuilder, x: ir.Value, depth: int, block_size: int) -> ir.Value:
    """Return the sum of each block of the last axis of `x`, which is the input A."""
    rank = builder.get_rank("A")
    if padding := -depth % block_size:
        x = builder.add("Pad", x, [*[0] * (2 * rank - 1), padding])
    blocks = builder.reshape(x, [*[0] * (rank - 1), (depth + padding) // block_size, block_size])
    return builder.add_with_axes("ReduceSum", blocks, [rank], keepdims=0)


def _infer_gather(types: InputTypes) -> list[OutputType]:
    shape, indices_shape = types.get_shape(0), types.get_shape(1)
    if shape is None or indices_shape is None:
        return [OutputType(types.get_element_type(2), None)]
    if types.get_element_type(0) == ir.DataType.UINT8:
        shape[-1] = combine_sizes(operator.mul, shape[-1], 8 // types.get_attribute("bits", 4))
    axis = types.get_attribute("gather_axis", 0) % len(shape)
    return [OutputType(types.get_element_type(2), shape[:axis] + indices_shape + shape[axis + 1 :])]


def _expand_gather(builder: ExpansionBuilder) -> list[ir.Value]:
    """Gather the packed rows and their parameters, and dequantize only those."""
    data, shape = builder.inputs["data"], list(builder.get_static_shape("data"))
    if data.dtype not in (ir.DataType.UINT8, ir.DataType.INT4, ir.DataType.UINT4):
        raise DeclineError(f"the type {data.dtype} of its input 'data' is not supported")
    bits, block_size = _get_bits(builder), builder.attrs.get("block_size", 128)
    axes = builder.attrs.get("gather_axis", 0), builder.attrs.get("quantize_axis", 1)
    if block_size < 1 or not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise DeclineError(
            "its attribute 'block_size', 'gather_axis' or 'quantize_axis' is invalid"
        )
    gather_axis, quantize_axis = (axis % len(shape) for axis in axes)
    is_bytes = data.dtype == ir.DataType.UINT8
    if is_bytes:
        if gather_axis or not 0 < quantize_axis == len(shape) - 1:
            raise DeclineError("uint8 data requires gather_axis=0, and the last 'quantize_axis'")
        shape[-1] *= 8 // bits
    block_indices = np.arange(shape[quantize_axis], dtype=np.int32) // block_size
    block_count = math.ceil(shape[quantize_axis] / block_size)
    _check_element_count(
        builder,
        "scales",
        math.prod(shape[:quantize_axis] + shape[quantize_axis + 1 :]) * block_count,
    )
    indices, is_in_range = _normalize_indices(builder, shape[gather_axis])
    index_rank = builder.get_rank("indices")

    levels = _gather_integers(builder, "data", indices, gather_axis, bits)
    if gather_axis == quantize_axis:
        indices = builder.add("Div", indices, block_size)

    def repeat_per_element(parameters: ir.Value) -> ir.Value:
        if gather_axis == quantize_axis:
            return parameters
        axis = quantize_axis + (index_rank - 1 if quantize_axis > gather_axis else 0)
        return builder.add("Gather", parameters, block_indices, axis=axis)

    if "zero_points" in builder.inputs:
        zero_points = _gather_integers(builder, "zero_points", indices, gather_axis, bits)
        levels = builder.add("Sub", levels, repeat_per_element(zero_points))
    elif is_bytes:
        levels = builder.add("Sub", levels, 2.0 ** (bits - 1))
    scales = builder.add("Gather", builder.inputs["scales"], indices, axis=gather_axis)
    result = builder.add("Mul", levels, repeat_per_element(builder.widen(scales)))
    if trailing_axes := range(index_rank, index_rank + len(shape) - gather_axis - 1):
        is_in_range = builder.add_with_axes("Unsqueeze", is_in_range, trailing_axes)
    return [builder.add("Where", is_in_range, result, 0.0)]


def _normalize_indices(builder: ExpansionBuilder, size: int) -> tuple[ir.Value, ir.Value]:
    """Return int32 indices from 0 to `size - 1`, and whether each original one was in range."""
    indices = builder.inputs["indices"]
    dtype = np.int64 if indices.dtype == ir.DataType.INT64 else np.int32
    is_in_range = builder.add(
        "And",
        builder.add("Greater", indices, dtype(-size - 1)),
        builder.add("Less", indices, dtype(size)),
    )
    indices = builder.add("Where", is_in_range, builder.cast(indices, np.int32), 0)
    wrapped = builder.add("Add", indices, size)
    return builder.add("Where", builder.add("Less", indices, 0), wrapped, indices), is_in_range


def _gather_integers(
    builder: ExpansionBuilder, name: str, indices: ir.Value, axis: int, bits: int
) -> ir.Value:
    """Gather from the input `name`, and return the integers as floats."""
    table, shape = builder.inputs[name], builder.get_static_shape(name)
    rank, byte_count = len(shape) + builder.get_rank("indices") - 1, shape[-1]
    is_signed = table.dtype == ir.DataType.INT4
    if table.dtype != ir.DataType.UINT8:  # Gather has no 4-bit types.
        if (tensor := table.const_value) is None:
            raise DeclineError(f"its 4-bit input {name!r} is not a constant")
        if shape[-1] % 2 or axis == len(shape) - 1:  # A byte would span two rows.
            widened = tensor.numpy().astype(np.int8)
            return builder.cast(builder.add("Gather", widened, indices, axis=axis), np.float32)
        bits, byte_count = 4, shape[-1] // 2
        table = builder.constant(to_raw_bytes(tensor).reshape(*shape[:-1], byte_count))
    rows = builder.add("Gather", table, indices, axis=axis)
    integers = unpack_value(builder, rows, bits, rank, byte_count)
    if not is_signed:
        return integers
    is_negative = builder.add("Greater", integers, 7.0)
    return builder.add("Where", is_negative, builder.add("Sub", integers, 16.0), integers)


OPERATORS = (
    ContribOperator(
        "MatMulNBits",
        "A B scales zero_points? g_idx? bias?",
        "K N accuracy_level bits block_size weight_prepacked",
        _infer_matmul,
        _expand_matmul,
        has_packed_weights=True,
    ),
    ContribOperator(
        "GatherBlockQuantized",
        "data indices scales zero_points?",
        "bits block_size gather_axis quantize_axis",
        _infer_gather,
        _expand_gather,
        has_packed_weights=True,
    ),
)
