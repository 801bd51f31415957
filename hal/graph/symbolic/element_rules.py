"""Evaluates shape arithmetic: the elements of small tensors, as sizes.

Floating-point arithmetic is tracked only while it is exact. The exception is a quotient that is
then rounded to an integer: with a numerator below `_FLOAT_LIMIT`, rounding the quotient to float32
cannot move it to or across an integer.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.graph.symbolic.guards import Guards, UnresolvedError
from hal.graph.symbolic.node import Ratio, SymbolicNode, map_elements
from hal.ops.kernels import evaluate_node
from hal.ops.sizes import (
    Size,
    ceil_divide,
    compute_lower_bound,
    divide_exactly,
    max_size,
    min_size,
)

_FLOAT_LIMIT = (1 << 24) - 1
"""float32 represents every integer up to this magnitude."""
_INT32_LIMIT = (1 << 31) - 1
_FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
INTEGER_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
"""The types whose elements are sizes. A boolean is 0 or 1."""


def infer_elements(node: SymbolicNode, output_shape: Sequence[int]) -> Array:
    """Return the elements of the node's only output. Raises `UnresolvedError`."""
    dtype = node.op.node.outputs[0].dtype
    rule = _RULES.get(node.op.type)
    if rule is None or dtype not in (*INTEGER_TYPES, *_FLOAT_TYPES):
        raise UnresolvedError(f"the elements of {node.op.type} are not tracked")
    elements = np.asarray(rule(node, output_shape), object).reshape(output_shape)
    for element in elements.flat:
        if isinstance(element, Ratio):
            _require_magnitude(node.guards, element.numerator, _FLOAT_LIMIT)
        elif dtype == ir.DataType.INT32:
            _require_magnitude(node.guards, element, _INT32_LIMIT)
    return elements


def scale_size(guards: Guards, size: Size, scale: Ratio) -> Size:
    """Return `floor(size * scale)`, as floating-point arithmetic computes it."""
    product = _multiply_ratios(guards, Ratio(size), scale)
    _require_magnitude(guards, product.numerator, _FLOAT_LIMIT)
    return product.numerator // product.denominator


def _require_magnitude(guards: Guards, size: Size, limit: int) -> None:
    guards.require_at_most(size, limit)
    guards.require_at_most(-limit, size)


def _require_exact(*ratios: Ratio) -> None:
    for ratio in ratios:
        if not isinstance(ratio.denominator, int) or ratio.denominator.bit_count() != 1:
            raise UnresolvedError(f"a quotient by {ratio.denominator} has a rounding error")


def _multiply_ratios(guards: Guards, left: Ratio, right: Ratio) -> Ratio:
    _require_exact(left, right)
    return Ratio(left.numerator * right.numerator, left.denominator * right.denominator)


def _add_ratios(guards: Guards, left: Ratio, right: Ratio, sign: int = 1) -> Ratio:
    _require_exact(left, right)
    numerator = left.numerator * right.denominator + sign * right.numerator * left.denominator
    return Ratio(numerator, left.denominator * right.denominator)


def _divide_ratios(guards: Guards, left: Ratio, right: Ratio) -> Ratio:
    _require_exact(left, right)
    guards.require_at_most(1, right.numerator)
    numerator, denominator = left.numerator * right.denominator, left.denominator * right.numerator
    quotient = divide_exactly(numerator, denominator)
    return Ratio(numerator, denominator) if quotient is None else Ratio(quotient)


def _divide_toward_zero(guards: Guards, dividend: Size, divisor: Size) -> Size:
    guards.require_at_most(1, divisor)
    if (quotient := divide_exactly(dividend, divisor)) is not None:
        return quotient
    if compute_lower_bound(-dividend) >= 0:
        return -(-dividend // divisor)
    guards.require_at_most(0, dividend)
    return dividend // divisor


def _compute_modulo(node: SymbolicNode, dividend: Size, divisor: Size) -> Size:
    if node.op.attrs.get("fmod"):
        return dividend - _divide_toward_zero(node.guards, dividend, divisor) * divisor
    node.guards.require_at_most(1, divisor)
    return dividend % divisor


def _compute_less(left: Size, right: Size) -> Size:
    return min_size(max_size(right - left, 0), 1)


def _compute_equal(node: SymbolicNode, left: Size, right: Size) -> Size:
    # Exporters compare the target shape of an Expand with -1.
    for constant, size in ((left, right), (right, left)):
        is_marker = isinstance(constant, int) and constant < 0 and not isinstance(size, int)
        if is_marker and compute_lower_bound(-size) < 0:
            node.guards.require_at_most(0, size)
            return 0
    return 1 - _compute_less(left, right) - _compute_less(right, left)


def _cast_element(node: SymbolicNode, element: Size | Ratio) -> Size | Ratio:
    dtype = node.op.node.outputs[0].dtype
    if dtype in _FLOAT_TYPES:
        return element if isinstance(element, Ratio) else Ratio(element)
    ratio = element if isinstance(element, Ratio) else Ratio(element)
    if dtype == ir.DataType.BOOL:
        return 1 - _compute_equal(node, ratio.numerator, 0)
    return _divide_toward_zero(node.guards, ratio.numerator, ratio.denominator)


_INTEGER_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Abs": lambda _, a: max_size(a, -a),
    "Add": lambda _, a, b: a + b,
    "And": lambda _, a, b: a * b,
    "Div": lambda node, a, b: _divide_toward_zero(node.guards, a, b),
    "Equal": _compute_equal,
    "Greater": lambda _, a, b: _compute_less(b, a),
    "GreaterOrEqual": lambda _, a, b: 1 - _compute_less(a, b),
    "Less": lambda _, a, b: _compute_less(a, b),
    "LessOrEqual": lambda _, a, b: 1 - _compute_less(b, a),
    "Max": lambda _, *sizes: reduce(max_size, sizes),
    "Min": lambda _, *sizes: reduce(min_size, sizes),
    "Mod": _compute_modulo,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Not": lambda _, a: 1 - a,
    "Or": lambda _, a, b: max_size(a, b),
    "Sub": lambda _, a, b: a - b,
    "Where": lambda _, condition, a, b: condition * a + (1 - condition) * b,
}
_FLOAT_FUNCTIONS: dict[str, Callable[..., Ratio]] = {
    "Add": _add_ratios,
    "Ceil": lambda _, a: Ratio(ceil_divide(a.numerator, a.denominator)),
    "Div": _divide_ratios,
    "Floor": lambda _, a: Ratio(a.numerator // a.denominator),
    "Mul": _multiply_ratios,
    "Neg": lambda _, a: Ratio(-a.numerator, a.denominator),
    "Sub": partial(_add_ratios, sign=-1),
}


def _apply_elementwise(node: SymbolicNode, shape: Sequence[int]) -> Array:
    op_type = node.op.type

    def compute_element(*elements: Any) -> Size | Ratio:
        ratio_count = sum(isinstance(element, Ratio) for element in elements)
        if ratio_count == len(elements) and op_type in _FLOAT_FUNCTIONS:
            return _FLOAT_FUNCTIONS[op_type](node.guards, *elements)
        # A constant such as INT64_MAX, which marks the end of a Slice, could overflow.
        may_overflow = op_type in ("Add", "Mul", "Sub") and any(
            isinstance(element, int) and abs(element) > _INT32_LIMIT for element in elements
        )
        if ratio_count or may_overflow or op_type not in _INTEGER_FUNCTIONS:
            raise UnresolvedError(f"{op_type} of {elements} is not tracked")
        return _INTEGER_FUNCTIONS[op_type](node, *elements)

    return map_elements(compute_element, *map(node.get_elements, range(len(node.op.inputs))))


def _move_elements(node: SymbolicNode, shape: Sequence[int]) -> Array:
    """Run the operator's kernel on the indices of the elements."""
    table: list[Size | Ratio] = []
    feed = {}
    for index, operand in enumerate(node.op.inputs):
        if operand is None:
            continue
        if index == 0 or node.op.type == "Concat":
            elements = node.get_elements(index)
            feed[operand.name] = np.arange(elements.size).reshape(elements.shape) + len(table)
            table += elements.flat
        elif operand.is_constant and operand.name not in feed:
            feed[operand.name] = operand.constant
        else:
            raise UnresolvedError(f"input {index} is not constant")
    [indices] = evaluate_node(ir.serde.serialize_node(node.op.node), node.op.opsets, feed)
    return np.asarray(np.array(table, object)[indices], object)


def _reduce_elements(
    function: Callable[[list[Size]], Size], node: SymbolicNode, shape: Sequence[int]
) -> Size:
    elements = node.get_list(0)
    if math.prod(shape) != 1 or not elements or isinstance(elements[0], Ratio):
        raise UnresolvedError("only a reduction of all elements of an integer tensor is tracked")
    return function(elements)


def _generate_range(node: SymbolicNode, shape: Sequence[int]) -> list[Size]:
    [start], [step] = node.get_list(0), node.get_integers(2)
    return [start + index * step for index in range(shape[0])]


_RULES: dict[str, Callable[[SymbolicNode, Sequence[int]], Any]] = {
    **dict.fromkeys([*_INTEGER_FUNCTIONS, *_FLOAT_FUNCTIONS], _apply_elementwise),
    **dict.fromkeys(["Concat", "Gather", "Slice", "Tile", "Transpose"], _move_elements),
    **dict.fromkeys(
        ["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"],
        lambda node, _: node.get_elements(),
    ),
    **dict.fromkeys(
        ["Cast", "CastLike"],
        lambda node, _: map_elements(partial(_cast_element, node), node.get_elements()),
    ),
    "Expand": lambda node, shape: np.broadcast_to(node.get_elements(), shape),
    "Range": _generate_range,
    "ReduceMax": partial(_reduce_elements, partial(reduce, max_size)),
    "ReduceMin": partial(_reduce_elements, partial(reduce, min_size)),
    "ReduceProd": partial(_reduce_elements, math.prod),
    "ReduceSum": partial(_reduce_elements, sum),
    "Shape": lambda node, _: node.get_shape()[
        node.op.attrs.get("start") : node.op.attrs.get("end")
    ],
    "Size": lambda node, _: math.prod(node.get_shape()),
}
