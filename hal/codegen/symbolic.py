"""Compile-time decisions about sizes that may be known only at run time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from hal.ops.sizes import Size, SizeExpression, compile_sizes, divide_exactly
from hal.plugin import DeclineError

Shape = tuple[Size, ...]

_TYPICAL_DIMENSION = 128


class DynamicSizeError(DeclineError):
    """Declines an operator that could be lowered if one of its sizes were static."""


def is_static(*sizes: Size) -> bool:
    """Return whether all `sizes` are known at compile time."""
    return not any(isinstance(size, SizeExpression) for size in sizes)


def require_static(sizes: Iterable[Size], description: str) -> tuple[int, ...]:
    """Return `sizes` as integers, or decline. `description` names them in the error message."""
    values = []
    for size in sizes:
        if isinstance(size, SizeExpression):
            raise DynamicSizeError(f"{description} must be static, but depends on {size}")
        values.append(size)
    return tuple(values)


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    """Return the product of `sizes`."""
    factors: Iterable[Any] = sizes
    product: Size = math.prod(factors)
    return product


def is_multiple(size: Size, divisor: Size) -> bool:
    """Return whether `divisor` divides `size` for all values of the dimensions."""
    if isinstance(size, SizeExpression) or isinstance(divisor, SizeExpression):
        return divide_exactly(size, divisor) is not None
    return divisor != 0 and size % divisor == 0


def may_be_less(left: Size, right: Size) -> bool:
    """Return False only if `left >= right` holds whenever both are positive."""
    difference = left - right
    return (
        not is_multiple(left, right) if isinstance(difference, SizeExpression) else difference < 0
    )


def estimate_size(size: Size) -> int:
    """Return a typical value of `size`. Only performance may depend on the result."""
    return _evaluate_typical_size(size) if isinstance(size, SizeExpression) else size


@lru_cache(maxsize=4096)
def _evaluate_typical_size(size: SizeExpression) -> int:
    return compile_sizes([str(size)])(defaultdict(lambda: _TYPICAL_DIMENSION))[0]


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """Return the broadcast shape. `Builder.broadcast` checks that each operand agrees with it."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1 or (size != 1 and is_static(size)):
                result[axis] = size
    return tuple(result)
