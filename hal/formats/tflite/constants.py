"""Decodes constant tensors: dense, bit-packed, sparse and string."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np

from hal.descriptors import Array, get_integer_range
from hal.formats.tflite.budget import Budget
from hal.formats.tflite.records import Quantization, Sparsity, TensorInfo


def decode_constant(tensor: TensorInfo, budget: Budget) -> Array:
    """Return a constant as a dense array. Integers narrower than 8 bits are widened to 8."""
    if tensor.dtype is None or min(tensor.shape, default=0) < 0:
        raise ValueError(f"constant {tensor.name!r} has no element type or no static shape")
    data = np.empty(0, np.uint8) if tensor.data is None else tensor.data
    count = math.prod(tensor.shape)
    budget.consume(count * tensor.dtype.itemsize)
    if tensor.dtype.kind == "O":
        budget.consume(data.size)
        values = _decode_strings(data.tobytes(), count)
    else:
        values = _decode_numbers(data, tensor.dtype)
    if tensor.sparsity:
        return _densify_values(values, tensor.shape, tensor.sparsity, budget)
    if values.size < count:
        raise ValueError(f"tensor {tensor.name!r} has {values.size} values, expected {count}")
    return np.require(values[:count], requirements="A").reshape(tensor.shape)


def dequantize_array(integers: Array, quant: Quantization) -> Array:
    """Return `(integers - zero_points) * scales` in float32."""
    shape = [-1 if axis == quant.axis else 1 for axis in range(integers.ndim)]
    scales = quant.scales.astype(np.float32).reshape(shape)
    zero_points = quant.zero_points.astype(np.float32).reshape(shape)
    return np.asarray((integers.astype(np.float32) - zero_points) * scales)


def _decode_numbers(data: Array, dtype: np.dtype[Any]) -> Array:
    low, high = get_integer_range(dtype) or (0, 255)
    bits = (high - low).bit_length()
    if bits < 8:  # The first element of each byte is in its lowest bits.
        shifted = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (shifted.view(np.int8 if low else np.uint8) >> (8 - bits)).reshape(-1)
    if dtype.kind == "b":
        return np.asarray(data != 0)
    return data[: data.size - data.size % dtype.itemsize].view(dtype)


def _decode_strings(data: bytes, count: int) -> Array:
    """Decode the layout: an int32 count, `count + 1` int32 offsets, then the UTF-8 bytes."""
    offsets = np.frombuffer(data, "<i4", count + 1, 4).tolist() if count else []
    if offsets != sorted(offsets) or min(offsets, default=0) < 0:
        raise ValueError("a string tensor's offsets are negative or not ascending")
    strings = [data[start:end].decode(errors="replace") for start, end in pairwise(offsets)]
    return np.array(strings, object)


def _densify_values(
    values: Array, shape: tuple[int, ...], sparsity: Sparsity, budget: Budget
) -> Array:
    rank, order = len(shape), sparsity.traversal_order
    level_count = rank + len(sparsity.block_map)
    if sorted(order) != list(range(level_count)) or len(sparsity.levels) != level_count:
        raise ValueError(f"a sparse tensor's levels do not match its shape {list(shape)}")
    sizes = list(shape)
    for block_axis, axis in enumerate(sparsity.block_map, rank):
        block = sparsity.levels[order.index(block_axis)]
        if not (isinstance(block, int) and block > 0 and 0 <= axis < rank) or sizes[axis] % block:
            raise ValueError(f"a sparse tensor's blocks do not divide its shape {list(shape)}")
        sizes[axis] //= block
        sizes.append(block)
    offsets = np.zeros(1, np.int64)  # The flat index of each value, with axes in traversal order.
    for axis, level in zip(order, sparsity.levels, strict=True):
        if isinstance(level, int):
            budget.consume(offsets.nbytes * sizes[axis])
            offsets = (offsets[:, None] * sizes[axis] + np.arange(sizes[axis])).reshape(-1)
            continue
        budget.consume(8 * (level[0].size + level[1].size))
        segments, indices = (vector.astype(np.int64) for vector in level)
        counts = np.diff(segments)
        if counts.sum() != indices.size or (counts < 0).any():
            raise ValueError("a sparse tensor's segments do not match its indices")
        if ((indices < 0) | (indices >= sizes[axis])).any():
            raise ValueError(f"a sparse tensor has an index outside its shape {list(shape)}")
        offsets = np.repeat(offsets, counts) * sizes[axis] + indices
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[offsets] = values[: offsets.size]
    # Move each block axis next to the axis that it subdivides.
    parent_axes = [*range(rank), *sparsity.block_map]
    output_order = sorted(range(level_count), key=lambda axis: (parent_axes[axis], axis))
    dense = dense.reshape([sizes[axis] for axis in order])
    return dense.transpose([order.index(axis) for axis in output_order]).reshape(shape)
