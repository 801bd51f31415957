"""Validation of arguments that are not operands, and shape arithmetic.

Each `parse_` function returns its argument as a built-in type, or raises `ValidationError` with a
message that calls the argument `name`.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from hal.errors import format_choices
from hal.webnn.errors import ValidationError

Shape = tuple[int, ...]
Ints = Sequence[int]

UNSIGNED_LONG_MAX = 2**32 - 1
LONG_MAX = 2**31 - 1


def parse_integer(
    name: str, value: object, minimum: int = 0, maximum: int = UNSIGNED_LONG_MAX
) -> int:
    """Return `value` as an integer from `minimum` to `maximum`, inclusive."""
    is_integer = isinstance(value, int | Integral) and not isinstance(value, bool)
    if is_integer and minimum <= (number := int(value)) <= maximum:  # type: ignore[call-overload]
        return int(number)
    raise ValidationError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")


def parse_list(name: str, value: object, length: int | None = None) -> Sequence[Any]:
    """Return a list, tuple, range or 1-D array as a sequence, checking `length` unless None."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise ValidationError(f"{name} must be a list, not {value!r}")
    if length is not None and len(value) != length:
        raise ValidationError(f"{name} must have {length} items, not {len(value)}")
    return value


def parse_integers(name: str, value: object, length: int | None = None, minimum: int = 0) -> Shape:
    """Return `value` as a tuple of integers, each at least `minimum`."""
    items = parse_list(name, value, length)
    return tuple(parse_integer(f"each item of {name}", item, minimum) for item in items)


def parse_axis(value: object, rank: int, name: str = "axis") -> int:
    """Return `value` as an axis in `range(rank)`."""
    if not rank:
        raise ValidationError(f"{name} is {value!r}, but a scalar has no axes")
    return parse_integer(name, value, 0, rank - 1)


def parse_axes(value: object, rank: int, name: str = "axes", length: int | None = None) -> Shape:
    """Return `value` as a tuple of distinct axes in `range(rank)`."""
    items = parse_list(name, value, length)
    axes = tuple(parse_axis(item, rank, f"each item of {name}") for item in items)
    if len(set(axes)) < len(axes):
        raise ValidationError(f"{name} {list(axes)} contains an axis twice")
    return axes


def parse_finite_number(name: str, value: object) -> float:
    """Return `value` as a float that is neither infinite nor NaN."""
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValidationError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def check_enum(name: str, value: object, enum: Any) -> None:
    """Raise unless `value` is one of the strings of the `Literal` type `enum`."""
    valid_values = get_args(enum)
    if not isinstance(value, str) or value not in valid_values:
        raise ValidationError(f"unknown {name} {value!r}; {format_choices(value, valid_values)}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the result of broadcasting `shapes` bidirectionally."""
    rank = max(map(len, shapes))
    axis_sizes = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    if any(len(set(sizes) - {1}) > 1 for sizes in axis_sizes):
        description = " and ".join(str(list(shape)) for shape in shapes)
        raise ValidationError(f"the shapes {description} cannot be broadcast together")
    return tuple(map(max, axis_sizes))


def check_broadcastable(name: str, shape: Shape, target: Shape) -> None:
    """Raise unless `shape` broadcasts unidirectionally to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, expected) for size, expected in pairs):
        raise ValidationError(f"{name} {list(shape)} cannot be broadcast to {list(target)}")


def replace_axis(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return `shape` with the dimension `axis` replaced by zero or more `sizes`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
