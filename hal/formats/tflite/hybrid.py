"""Hybrid operators, which have integer weights and dynamically quantize their float input.

A weight matrix stays an integer initializer, followed by a Cast and a Mul. Any engine can fold
these two nodes, and an engine with integer kernels can match them instead.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from hal.descriptors import Array
from hal.errors import DeclineError
from hal.formats.tflite.emitter import Emitter, get_shape, set_type
from hal.formats.tflite.records import TensorInfo
from hal.formats.tflite.tensors import Tensor
from hal.graph import metadata_keys


def emit_dynamic_quantization(
    emit: Emitter, x: Value, asymmetric: bool, axes: Sequence[int]
) -> Value:
    """Quantize `x` to int8 by its range over `axes`, as LiteRT does, and dequantize it again."""
    tiny = float(np.finfo(np.float32).tiny)
    if not asymmetric:
        max_abs = emit("Max", emit("ReduceMax", emit("Abs", x), axes), 127 * tiny)
        levels = emit("Round", emit("Mul", x, emit("Div", np.array(127, np.float32), max_abs)))
        return emit("Mul", levels, emit("Div", max_abs, 127))
    low = emit("Min", emit("ReduceMin", x, axes), 0)
    high = emit("Max", emit("ReduceMax", x, axes), 0)
    scale = emit("Max", emit("Div", emit("Sub", high, low), 255), tiny)
    max_level = emit("Add", emit("Round", emit("Div", low, scale)), 255)
    levels = emit("Round", emit("Mul", x, emit("Reciprocal", scale)))
    return emit("Mul", emit("Min", levels, max_level), scale)


def match_dynamic_quantization(last_node: ir.Node) -> Value | None:
    """Return the `x` of the `emit_dynamic_quantization` that ends at `last_node`, if one does."""
    origin, op_types = last_node.metadata_props.get(metadata_keys.ORIGIN), []
    node: ir.Node | None = last_node
    while (
        origin and node and node.inputs and node.metadata_props.get(metadata_keys.ORIGIN) == origin
    ):
        op_types.append(node.op_type)
        value = node.inputs[0]
        if op_types in (["Mul", "Round", "Mul"], ["Mul", "Min", "Round", "Mul"]):
            return value
        node = value.producer() if value and len(op_types) < 4 else None
    return None


def dequantize_weights(
    emit: Emitter, integers: Value, scales: Value | Array, zero_points: Value | None = None
) -> Value:
    """Emit `(integers - zero_points) * scales` in float32, without folding it."""
    attrs = {"to": ir.DataType.FLOAT.value}
    (value,) = emit.add_untyped("Cast", [integers], attrs, auxiliary=True)
    set_type(value, np.dtype(np.float32), get_shape(integers))
    if zero_points is not None:
        value = emit("Sub", value, zero_points, auxiliary=True)
    return emit("Mul", value, scales, auxiliary=True)


def dequantize_blockwise(
    emit: Emitter,
    info: TensorInfo,
    load_constant: Callable[[TensorInfo], Tensor],
    row_indices: Value | None = None,
) -> Value:
    """Emit the dequantization of the blockwise constant `info`, or of its `row_indices` only."""
    quant = info.block_quant
    assert quant is not None
    mismatch = f"tensor {info.name!r} of shape {info.shape} has the block shape {quant.block_shape}"
    if len(quant.block_shape) != len(info.shape) or min(quant.block_shape) < 1:
        raise ValueError(mismatch)
    blocked_shape: list[int] = []
    scales_shape: list[int] = []
    for size, block in zip(info.shape, quant.block_shape, strict=True):
        if size % block:
            raise DeclineError(f"{mismatch}, and partial blocks are not supported")
        blocked_shape += [size // block, block][: 1 + (block > 1)]
        scales_shape += [size // block, 1][: 1 + (block > 1)]

    def load_rows(source: TensorInfo, shape: list[int]) -> Value:
        value = load_constant(source).native_value
        if source is not info:
            value = emit.cast(value, np.float32)
        value = emit.reshape(value, shape)
        return value if row_indices is None else emit("Gather", value, row_indices)

    zero_points = load_rows(quant.zero_points, scales_shape) if quant.zero_points else None
    integers, scales = load_rows(info, blocked_shape), load_rows(quant.scales, scales_shape)
    weights = dequantize_weights(emit, integers, scales, zero_points)
    return emit("Reshape", weights, [-1, *info.shape[1:]], auxiliary=True)
