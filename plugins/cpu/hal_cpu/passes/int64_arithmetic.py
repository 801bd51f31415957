"""Keeps int64 powers, sums and products exact. ONNX Runtime computes them in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import get_constant, graph_pass, iter_nodes
from hal_cpu.ort.dataflow import get_reduced_axes, get_static_sizes, holds_small_integers
from hal_cpu.ort.graph_editor import GraphEditor, replace_operator
from hal_cpu.reductions import add_matching_reduction

_INT64 = ir.DataType.INT64
_MAX_EXPONENT = 63
"""A greater exponent overflows, unless the base is -1, 0 or 1."""
_DIGIT_BASE = np.array(1 << 22, np.int64)
"""Three such digits hold any int64, and float64 adds 2**31 of them exactly."""
_ZERO, _ONE, _TWO = (np.array(number, np.int64) for number in range(3))


@graph_pass
def guard_int64_arithmetic(model: ir.Model) -> None:
    """Rewrite each operator that may round. Shape arithmetic and sums of masks are unchanged."""
    editor = GraphEditor(model.graph, "int64")
    for node in list(iter_nodes(model.graph)):
        build_result = None if node.domain else _BUILDERS.get(node.op_type)
        if build_result and may_round_int64(node):
            replace_operator(node, "Identity", build_result(editor.insert_before(node), node))


def may_round_int64(node: Any) -> bool:
    """Return whether `node` takes int64 values whose result can exceed 2**53."""
    x = node.inputs[0]
    if x.dtype != _INT64:
        return False
    if node.op_type == "ReduceProd":  # a product of sizes is an element count
        return not holds_small_integers(x, allow_narrow_types=False)
    return node.op_type == "Pow" or not holds_small_integers(x, allow_narrow_types=True)


def get_product_lengths(node: Any) -> dict[int, int] | None:
    """Return the size of each axis that a ReduceProd reduces, or None if one is dynamic."""
    axes, sizes = get_reduced_axes(node), get_static_sizes(node.inputs[0]) or []
    lengths: Any = {axis: sizes[axis] for axis in axes or ()}
    return None if axes is None or None in lengths.values() else lengths


def _build_power(builder: GraphEditor, node: Any) -> ir.Value:
    """Use exponentiation by squaring for integer exponents from 0 to `_MAX_EXPONENT`."""
    add = builder.add
    base, exponent = node.inputs
    constant = get_constant(exponent)
    if constant is not None and constant.shape == () and constant.item() in (2, 3):
        return add("Pow", base, exponent)  # the kernel multiplies integers for these
    limit = np.array(_MAX_EXPONENT, np.int64)
    remaining = clipped = add("Clip", add("Cast", exponent, to=_INT64), _ZERO, limit)
    result: Any = _ONE
    square = base
    for _ in range(_MAX_EXPONENT.bit_length()):
        factor = add("Add", add("Mul", add("Mod", remaining, _TWO), add("Sub", square, _ONE)), _ONE)
        result = add("Mul", factor, result)
        remaining, square = add("Div", remaining, _TWO), add("Mul", square, square)
    is_exact = add("Equal", *(add("Cast", x, to=ir.DataType.DOUBLE) for x in (clipped, exponent)))
    if exponent.dtype == _INT64:  # float64 would lose the parity of a large exponent
        parity_limit = np.array(2 * _MAX_EXPONENT + 2, np.int64)
        bounded = add("Clip", exponent, np.asarray(-parity_limit), parity_limit)
        exponent = add("Add", bounded, add("Mod", add("Sub", exponent, bounded), _TWO))
    return add("Where", is_exact, result, add("Pow", base, exponent))


def _build_sum(builder: GraphEditor, node: Any) -> ir.Value:
    """Sum each digit separately, and combine the sums with wrapping int64 arithmetic."""
    add = builder.add
    x = node.inputs[0]
    if node.op_type != "ReduceSum":
        x = add("Abs", x) if node.op_type == "ReduceL1" else add("Mul", x, x)
    digits = []
    for _ in range(2):
        quotient = add("Div", x, _DIGIT_BASE)
        digits.append(add("Sub", x, add("Mul", quotient, _DIGIT_BASE)))
        x = quotient
    total = add_matching_reduction(builder, "ReduceSum", x, node)
    for digit in reversed(digits):
        digit_sum = add_matching_reduction(builder, "ReduceSum", digit, node)
        total = add("Add", add("Mul", total, _DIGIT_BASE), digit_sum)
    return total


def _build_product(builder: GraphEditor, node: Any) -> ir.Value:
    """Multiply the halves of each reduced axis until it has one element."""
    x, lengths = node.inputs[0], get_product_lengths(node)
    if lengths is None or 0 in lengths.values():  # `hal_cpu.kernel_bugs` declines dynamic lengths
        return add_matching_reduction(builder, "ReduceProd", x, node)
    for axis, length in lengths.items():
        odd_factors = []
        while length > 1:
            if length % 2:
                odd_factors.append(builder.add("Gather", x, [length - 1], axis=axis))
            length //= 2
            x = builder.add(
                "Mul", *(_add_slice(builder, x, axis, start, length) for start in (0, length))
            )
        for factor in odd_factors:
            x = builder.add("Mul", x, factor)
    return add_matching_reduction(builder, "ReduceMax", x, node)  # applies keepdims


def _add_slice(builder: GraphEditor, x: ir.Value, axis: int, start: int, length: int) -> ir.Value:
    if builder.opset < 10:
        return builder.add("Slice", x, starts=[start], ends=[start + length], axes=[axis])
    return builder.add("Slice", x, [start], [start + length], [axis])


_BUILDERS: dict[str, Callable[[GraphEditor, Any], ir.Value]] = {
    **dict.fromkeys(("ReduceL1", "ReduceSum", "ReduceSumSquare"), _build_sum),
    "Pow": _build_power,
    "ReduceProd": _build_product,
}
