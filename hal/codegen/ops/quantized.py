"""Quantization and dequantization, and the operators that multiply integers exactly."""

from __future__ import annotations

import numpy as np

from hal.codegen.builder import Builder
from hal.codegen.expressions import FLOAT, INT, DType, Expression, Opcode, clamp, select
from hal.codegen.kernels.reduction import ReductionPass
from hal.codegen.ops.convolution import add_bias, compute_convolution
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.indexing import take_indices
from hal.codegen.ops.linear import compute_matmul
from hal.codegen.ops.movement import align_to_axis
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.quantized_weights import create_dequantized_constant
from hal.codegen.symbolic import require_static
from hal.codegen.views import View
from hal.graph import metadata_keys
from hal.plugin import DeclineError, get_integer_range


def _broadcast_parameters(builder: Builder, node: Node, integer_dtype: DType) -> list[View]:
    """Return the scale and the zero point, shaped to broadcast against the input."""
    if get_integer_range(integer_dtype) is None:
        raise DeclineError(f"quantized types must be integers, not {integer_dtype.name}")
    x, block_size = node.x, node.attrs.get("block_size")

    def broadcast_parameter(view: View) -> View:
        if view.count == 1:
            return view.select_axes(())
        if not block_size:
            return align_to_axis(builder, view, node.axis, x.rank)
        (size,) = require_static([x.shape[node.axis]], "an axis that is quantized in blocks")
        blocks = np.arange(size) // block_size
        if not view.is_constant:
            return take_indices(builder, view, {node.axis: blocks})
        shape = view.slice(node.axis, 0, size).shape
        return View.from_function(
            view.dtype, shape, lambda: view.to_array().take(blocks, node.axis)
        )

    zero_point = node.get_input(2) or View.from_scalar(0, integer_dtype)
    return [broadcast_parameter(node.inputs[1]), broadcast_parameter(zero_point)]


def _round_and_saturate(builder: Builder, scaled: View, zero_point: View, dtype: DType) -> View:
    low, high = get_integer_range(dtype) or (0, 0)

    def quantize(x: Expression, zero: Expression) -> Expression:
        return clamp(Opcode.ROUND(x) + zero.cast(FLOAT), low, high).cast(dtype)

    return builder.map(quantize, scaled, zero_point, dtype=dtype)


@register_lowering("QuantizeLinear")
def _lower_quantize(builder: Builder, node: Node) -> View:
    scale, zero_point = _broadcast_parameters(builder, node, node.dtype)
    if node.attrs.get("precision", 0) not in (0, 1) or scale.dtype.kind != "f":
        raise DeclineError("the division by the scale must be in float32 or in the scale's type")
    scaled = builder.map(
        lambda x, s: Opcode.EXACT_DIVIDE(x.cast(FLOAT), s), node.x, scale, dtype=FLOAT
    )
    if not node.attrs.get("precision"):
        scaled = cast_tensor(builder, scaled, scale.dtype)
    return _round_and_saturate(builder, scaled, zero_point, node.dtype)


@register_lowering("DequantizeLinear")
def _lower_dequantize(builder: Builder, node: Node) -> View:
    scale, zero_point = _broadcast_parameters(builder, node, node.x.dtype)
    levels, dtype = _subtract_zero_point(builder, node.x, zero_point), node.dtype
    if not (levels.is_constant and scale.is_constant):
        return builder.map(lambda x, s: x.cast(FLOAT) * s, levels, scale, dtype=dtype)
    floats = View.from_function(
        dtype,
        node.shape,
        lambda: (levels.to_array().astype(FLOAT) * scale.to_array().astype(FLOAT)).astype(dtype),
    )
    block_shape = list(require_static(node.shape, "the shape of a constant"))
    parameters = scale, zero_point
    if scale.rank or zero_point.rank:
        if block_size := node.attrs.get("block_size"):
            block_shape = [1] * len(block_shape)
            parameters = node.inputs[1], node.get_input(2) or zero_point
        block_shape[node.axis] = block_size or 1
    bits = int(node.op.node.metadata_props.get(metadata_keys.WEIGHT_BITS, 0))
    return create_dequantized_constant(floats, node.x, *parameters, block_shape, bits)


def _subtract_zero_point(builder: Builder, x: View, zero_point: View | None) -> View:
    """Return the difference as int32."""
    zero = zero_point or View.from_scalar(0, INT)
    if x.is_constant and zero.is_constant:
        return View.from_function(
            INT, x.shape, lambda: x.to_array().astype(INT) - zero.to_array().astype(INT)
        )
    return builder.map(lambda a, b: a.cast(INT) - b.cast(INT), x, zero, dtype=INT)


def _squeeze_scalar(view: View) -> View:
    return view.select_axes(()) if view.count == 1 else view


def _align_to_rows(view: View) -> View:
    """A vector of parameters of a left operand has one element for each row."""
    return view.insert_axis(1) if view.rank == 1 and view.count != 1 else _squeeze_scalar(view)


def _multiply_integers(
    builder: Builder, node: Node, right: View, left_zero: View | None, right_zero: View | None
) -> View:
    left = _subtract_zero_point(builder, node.x, left_zero and _align_to_rows(left_zero))
    zero, is_matmul = right_zero and _squeeze_scalar(right_zero), "MatMul" in node.type
    if right.dtype != np.int8 or (zero and (not zero.is_constant or zero.to_array().any())):
        if zero and not is_matmul:
            zero = align_to_axis(builder, zero, 0, right.rank)
        right = _subtract_zero_point(builder, right, zero)
    if is_matmul:
        return compute_matmul(builder, left, right)
    return compute_convolution(builder, node, left, right)


@register_lowering("MatMulInteger", "ConvInteger")
def _lower_integer_product(builder: Builder, node: Node) -> View:
    return _multiply_integers(builder, node, node.inputs[1], node.get_input(2), node.get_input(3))


@register_lowering("QLinearMatMul", "QLinearConv")
def _lower_qlinear_product(builder: Builder, node: Node) -> View:
    x, x_scale, x_zero, weights, weight_scale, weight_zero, y_scale, y_zero = node.inputs[:8]
    if not all(get_integer_range(dtype) for dtype in (x.dtype, weights.dtype, node.dtype)):
        raise DeclineError(f"{node.type} is supported only for integers")
    sums = _multiply_integers(builder, node, weights, x_zero, weight_zero)
    sums = add_bias(builder, sums, node.get_input(8))
    if node.type == "QLinearConv":
        weight_scale = align_to_axis(builder, weight_scale, 1, sums.rank)
    scaled = builder.map(
        lambda total, left, right, output: (
            total.cast(FLOAT) * Opcode.EXACT_DIVIDE(left * right, output)
        ),
        sums,
        _align_to_rows(x_scale),
        _squeeze_scalar(weight_scale),
        _align_to_rows(y_scale),
        dtype=FLOAT,
    )
    return _round_and_saturate(builder, scaled, _align_to_rows(y_zero), node.dtype)


@register_lowering("DynamicQuantizeLinear")
def _lower_dynamic_quantize(builder: Builder, node: Node) -> list[View]:
    x, axes, divide = node.x, range(node.x.rank), Opcode.EXACT_DIVIDE
    low = builder.reduce(ReductionPass("min", finalize=lambda m: Opcode.MIN(m, 0)), axes, x)
    low, high = low.select_axes(()), builder.reduce(ReductionPass("max"), axes, x).select_axes(())
    span = builder.map(lambda maximum, minimum: Opcode.MAX(maximum, 0) - minimum, high, low)
    scale = builder.map(lambda s: select(Opcode.EQUAL(s, 0), 1, divide(s, 255)), span)
    offset = builder.map(lambda minimum, s: divide(-minimum, s), low, scale)
    zero_point = _round_and_saturate(builder, offset, View.from_scalar(0), node.dtype)
    y = _round_and_saturate(builder, builder.map(divide, x, scale), zero_point, node.dtype)
    return [y, scale, zero_point]
