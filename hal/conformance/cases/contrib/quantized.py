"""MatMulNBits and GatherBlockQuantized."""

import math
from typing import Any

import numpy as np

from hal.conformance.cases.contrib.registry import NodeData, Run, register_variants, to_float64
from hal.descriptors import Array, to_dtype


def _pack_integers(integers: Array, bits: int) -> Array:
    """Pack the last axis into bytes, starting at the low bits, and pad it with zeros."""
    bit_planes = np.unpackbits(integers.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(bit_planes.reshape(*integers.shape[:-1], -1), -1, "little")


_MATMUL_VARIANTS: dict[str, dict[str, Any]] = {
    **{
        f"{bits}-bits-{name}": {"bits": bits, **options}
        for bits in (2, 4, 8)
        for name, options in {
            "symmetric": {},
            "zero-points": {"zero_point_kind": "packed", "has_bias": True},
            "partial-block": {"zero_point_kind": "packed", "depth": 70, "block_size": 16},
        }.items()
    },
    "float-zero-points": {"zero_point_kind": "float"},
    "float-zero-points-partial-block": {"zero_point_kind": "float", "depth": 70},
    "one-block": {"block_size": 128},
    "large": {"depth": 1024, "width": 300, "block_size": 256},
    "fed-weights": {"zero_point_kind": "packed", "constant_names": ""},
}


@register_variants("MatMulNBits", _MATMUL_VARIANTS, min_opset=13)
def _create_matmul(
    run: Run,
    bits: int = 4,
    depth: int = 96,
    width: int = 21,
    block_size: int = 32,
    zero_point_kind: str = "",
    has_bias: bool = False,
    constant_names: str = "weights scales zero_points bias",
) -> NodeData:
    rng, blocks_shape = run.constant_rng, (width, math.ceil(depth / block_size))
    levels = rng.integers(0, 2**bits, (*blocks_shape, block_size))
    scales = run.create_weight(*blocks_shape, scale=2.0**-bits)
    zero_points: Array = np.full(blocks_shape, 2 ** (bits - 1))
    stored_zero_points = None
    if zero_point_kind == "packed":
        zero_points = rng.integers(0, 2**bits, blocks_shape)
        stored_zero_points = _pack_integers(zero_points, bits)
    elif zero_point_kind == "float":
        stored_zero_points = zero_points = rng.uniform(0, 2**bits, blocks_shape).astype(run.dtype)
    weights = (to_float64(levels) - zero_points[..., None]) * scales[..., None]
    x = run.create_input(run.batch_size, run.length, depth)
    bias = run.create_weight(width) if has_bias else None
    inputs = {
        "x": x,
        "weights": _pack_integers(levels, bits),
        "scales": scales,
        "zero_points": stored_zero_points,
        "g_idx": None,
        "bias": bias,
    }
    y = x @ weights.reshape(width, -1)[:, :depth].T + to_float64(bias)
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": block_size}
    return NodeData(inputs, [y], constant_names, attributes)


_GATHER_VARIANTS: dict[str, dict[str, Any]] = {
    **{f"{bits}-bits-symmetric": {"bits": bits} for bits in (2, 4, 8)},
    **{f"{bits}-bits-zero-points": {"bits": bits, "has_zero_points": True} for bits in (2, 4, 8)},
    "out-of-range": {"index_margin": 20},
    "int4": {"storage": "int4", "index_dtype": "int32"},
    "uint4-zero-points": {"storage": "uint4", "has_zero_points": True},
    "gathered-columns": {"storage": "int4", "has_zero_points": True, "gather_axis": 1},
    "quantized-rows": {"storage": "uint4", "quantize_axis": 0},
}


@register_variants("GatherBlockQuantized", _GATHER_VARIANTS, min_opset=21)
def _create_gather(
    run: Run,
    bits: int = 4,
    storage: str = "uint8",
    has_zero_points: bool = False,
    index_dtype: str = "int64",
    index_margin: int = 0,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> NodeData:
    rng, shape, block_size = run.constant_rng, (37, 40), 16
    low = -8 if storage == "int4" else 0
    blocks = np.arange(shape[quantize_axis]) // block_size
    blocks_shape = [blocks[-1] + 1 if axis == quantize_axis else n for axis, n in enumerate(shape)]
    levels, scales = rng.integers(low, low + 2**bits, shape), run.create_weight(*blocks_shape)
    zero_points = np.full(blocks_shape, 2 ** (bits - 1) if storage == "uint8" else 0)
    if has_zero_points:
        zero_points = rng.integers(low, low + 2**bits, blocks_shape)
    table = to_float64(levels - zero_points.take(blocks, quantize_axis))
    table *= scales.take(blocks, quantize_axis)
    size = shape[gather_axis]
    limit = size + index_margin
    indices = run.input_rng.integers(-limit, limit, (run.batch_size, run.length))
    y = table.take(indices, gather_axis, mode="wrap")
    if index_margin:
        y[(indices < -size) | (indices >= size)] = 0

    def store_integers(integers: Array) -> Array:
        is_packed = storage == "uint8"
        return _pack_integers(integers, bits) if is_packed else integers.astype(to_dtype(storage))

    inputs = {
        "table": store_integers(levels),
        "indices": indices.astype(index_dtype),
        "scales": scales,
        "zero_points": store_integers(zero_points) if has_zero_points else None,
    }
    attributes = {
        "bits": bits,
        "block_size": block_size,
        "gather_axis": gather_axis,
        "quantize_axis": quantize_axis,
    }
    return NodeData(inputs, [y], "table scales zero_points", attributes)
