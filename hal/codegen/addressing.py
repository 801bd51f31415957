"""Index expressions: from a kernel's position to the address of a view's element, and its load."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hal.codegen.expressions import (
    INDEX,
    Expression,
    Opcode,
    Value,
    get_compute_dtype,
    select,
    to_expression,
)
from hal.codegen.symbolic import is_multiple, may_be_less, multiply_sizes
from hal.codegen.views import View
from hal.ops.sizes import Size

Position = Sequence[tuple[Expression, Size]]
"""A row-major linear index as mixed-radix digits: (digit, extent) pairs, outermost first."""


def sum_products(terms: Iterable[tuple[Value, Size]]) -> Expression:
    """Return the sum of (index, stride) products."""
    products = (to_expression(index) * stride for index, stride in terms)
    return sum(products, to_expression(0))


def unravel_position(position: Position, shape: Sequence[Size]) -> list[Expression]:
    """Return an element's index on each axis. Digits that cannot affect an index are omitted."""
    indices, total_count = [], multiply_sizes(shape)
    inner_count: Size = 1
    for size in reversed(shape):
        if size == 1:
            indices.append(to_expression(0))
            continue
        terms: list[tuple[Expression, Size]] = []
        digit_stride: Size = 1
        unit: Size = 1
        bound: Size = 1
        for digit, extent in reversed(position):
            if extent == 1:
                continue
            if not terms and is_multiple(inner_count, digit_stride * extent):
                unit = digit_stride * extent
            elif not is_multiple(digit_stride, inner_count * size):
                terms.append((digit, digit_stride // unit))
                bound = digit_stride * extent
            digit_stride *= extent
        index = sum_products(reversed(terms)) // (inner_count // unit)
        inner_count *= size
        can_overflow = may_be_less(inner_count, bound) and may_be_less(inner_count, total_count)
        indices.append(index % size if can_overflow else index)
    return indices[::-1]


def compute_relative_address(view: View, position: Position) -> Expression:
    """Return the distance from the view's first element to the one at `position`."""
    indices = unravel_position(position, [size for size, _ in view.merged_axes])
    return sum_products(zip(indices, (stride for _, stride in view.merged_axes), strict=True))


def compute_address(view: View, position: Position) -> Expression:
    """Return the address of the view's element at `position`."""
    return compute_relative_address(view, position) + _get_offset(view)


def compute_element_address(view: View, indices: Sequence[Value]) -> Expression:
    """Return the address of the element with these `indices`."""
    return sum_products(zip(indices, view.strides, strict=True)) + _get_offset(view)


def _get_offset(view: View) -> Value:
    """The offset is an argument, so that the slices of a tensor share their code."""
    return Expression(Opcode.ARGUMENT, INDEX, (), view.offset) if view.offset else 0


def load(
    view: View,
    address: Expression,
    mask: Expression | None = None,
    default: Value | None = None,
    lanes: int = 1,
) -> Expression:
    """Load from the view's buffer. The address of a vector counts whole vectors.

    `address` must be in range wherever `mask` is true, or always if there is no mask. Where `mask`
    is false the result is `default`, or undefined if that is None.
    """
    dtype = get_compute_dtype(view.dtype)
    if view.is_scalar_constant and lanes == 1:
        scalar = Expression(Opcode.SCALAR, dtype, (), view.to_scalar())
        return select(mask, scalar, default) if mask and default is not None else scalar
    if mask is None:
        return Expression(Opcode.LOAD, dtype, (address,), view.buffer, lanes)
    if default is None:
        default = Expression(Opcode.UNDEFINED, dtype, lanes=lanes)
    operands = address, mask, to_expression(default, dtype, lanes)
    return Expression(Opcode.LOAD, dtype, operands, view.buffer, lanes)


def load_element(
    view: View,
    indices: Sequence[Value],
    mask: Expression | None = None,
    default: Value | None = None,
) -> Expression:
    """Load the element with these `indices`. See `load`."""
    return load(view, compute_element_address(view, indices), mask, default)
