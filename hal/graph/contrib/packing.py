"""Integers of 2, 4 or 8 bits that are packed in bytes, with the first one in the low bits."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.graph.builder import create_constant
from hal.graph.contrib.builder import ExpansionBuilder

UNSIGNED_TYPES = {2: ir.DataType.UINT2, 4: ir.DataType.UINT4, 8: ir.DataType.UINT8}


def unpack_array(packed: Array, bits: int) -> Array:
    """Return uint8 integers, whose last axis is `8 // bits` times as long as that of `packed`."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields: Array = (packed[..., None] >> shifts) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def unpack_value(
    builder: ExpansionBuilder, packed: ir.Value, bits: int, rank: int, byte_count: int
) -> ir.Value:
    """The same in the graph, as floats. `packed` has this `rank` and `byte_count` columns."""
    values = builder.cast(packed, np.float32)
    if bits == 8:
        return values
    factors = np.exp2(-np.arange(0, 8, bits), dtype=np.float32)
    column = builder.add_with_axes("Unsqueeze", values, [rank])
    shifted = builder.add("Floor", builder.add("Mul", column, factors))
    high_bits = builder.add("Floor", builder.add("Mul", shifted, 2.0**-bits))
    fields = builder.add("Sub", shifted, builder.add("Mul", high_bits, 2.0**bits))
    return builder.reshape(fields, [*[0] * (rank - 1), byte_count * 8 // bits])


def create_unsigned_tensor(integers: Array, bits: int) -> ir.TensorProtocol:
    """Return uint8 `integers` as a tensor of the unsigned type with this many `bits`."""
    dtype = UNSIGNED_TYPES[bits]
    return ir.Tensor(np.ascontiguousarray(integers).view(dtype.numpy()), dtype)


def reinterpret_bytes(
    packed: Array, bits: int, storage_bits: int, shape: Sequence[int]
) -> ir.TensorProtocol:
    """Return the integers in `packed` as a tensor whose type has `storage_bits`.

    If that equals `bits`, the tensor shares the memory. Otherwise it is converted on each read.
    """
    dtype = UNSIGNED_TYPES[storage_bits]
    if bits == storage_bits < 8:
        return ir.PackedTensor(packed.reshape(math.prod(shape) * bits // 8), dtype, shape=shape)
    if bits == storage_bits:
        return ir.Tensor(packed.reshape(shape))
    return ir.LazyTensor(
        lambda: create_unsigned_tensor(unpack_array(packed, bits).reshape(shape), storage_bits),
        dtype,
        ir.Shape(shape),
    )


def add_tensor(builder: ExpansionBuilder, tensor: ir.TensorProtocol) -> ir.Value:
    """Add `tensor` as a constant without reading it."""
    value = create_constant(tensor, builder.create_name())
    assert builder.graph is not None
    builder.graph.register_initializer(value)
    return value
