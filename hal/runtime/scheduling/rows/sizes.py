"""Symbolic integers: tensor dimensions, and the elements of shape tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce

_MAX_SYMBOL_COUNT = 16


@dataclass(frozen=True, order=True)
class Symbol:
    """A non-negative integer that is the same for a single request and for its batch."""

    key: int
    addends: tuple[Size, ...] = field(default=(), compare=False, repr=False)
    """The two terms whose sum this is."""
    upper_bound: Size | None = field(default=None, compare=False, repr=False)
    """If set, the symbol is the minimum of `upper_bound` and a positive constant."""


@dataclass(frozen=True)
class Size:
    """The product `coefficient * prod(symbols) * batch_size ** batch_power`."""

    coefficient: int
    symbols: tuple[Symbol, ...] = ()
    batch_power: int = 0
    is_unknown: bool = False
    """Any number. `batch_power` then only tells whether it depends on the batch size."""
    outer: Size | None = None
    """For an axis that flattens `(outer, batch_size, inner)`, the size `outer`. None means 1."""

    @property
    def has_batch(self) -> bool:
        """Whether it depends on the batch size."""
        return self.batch_power > 0

    @property
    def constant(self) -> int | None:
        """Its value, if that is known."""
        return None if self.symbols or self.has_batch or self.is_unknown else self.coefficient

    @property
    def symbol(self) -> Symbol | None:
        """The symbol, if it equals exactly one."""
        return self.symbols[0] if self.symbols and self == Size(1, self.symbols[:1]) else None

    @property
    def is_nonnegative(self) -> bool:
        """Whether it is known not to be negative."""
        return self.coefficient >= 0 and not self.is_unknown

    def with_outer(self, outer: Size) -> Size:
        """Return the same size with another layout."""
        return replace(self, outer=None if outer == ONE else outer)


Shape = tuple[Size, ...]

ZERO, ONE, MINUS_ONE = Size(0), Size(1), Size(-1)
BATCH = Size(1, batch_power=1)
UNKNOWN = Size(1, is_unknown=True)


def create_symbol(
    *identity: object, addends: tuple[Size, ...] = (), upper_bound: Size | None = None
) -> Size:
    """Return a symbolic size, which is equal to every other one with the same `identity`."""
    return Size(1, (Symbol(hash(repr(identity)), addends, upper_bound),))


def create_unknown(*operands: Size) -> Size:
    """Return the result of an untracked computation on `operands`."""
    return replace(UNKNOWN, batch_power=int(any(operand.has_batch for operand in operands)))


def multiply(left: Size, right: Size) -> Size:
    """Return the product, without a layout."""
    coefficient = left.coefficient * right.coefficient
    symbols = tuple(sorted(left.symbols + right.symbols))
    is_too_large = len(symbols) > _MAX_SYMBOL_COUNT or abs(coefficient) >= 2**63
    if left.is_unknown or right.is_unknown or is_too_large:
        return create_unknown(left, right)
    return Size(coefficient, symbols, left.batch_power + right.batch_power) if coefficient else ZERO


def multiply_all(sizes: Iterable[Size]) -> Size:
    """Return the product of `sizes`."""
    return reduce(multiply, sizes, ONE)


def divide_exactly(left: Size, right: Size) -> Size:
    """Return the quotient if it is an integer for all values of the symbols, or else an unknown."""
    remaining = Counter(left.symbols)
    remaining.subtract(right.symbols)
    batch_power = left.batch_power - right.batch_power
    if (
        left.is_unknown
        or right.is_unknown
        or not right.coefficient
        or left.coefficient % right.coefficient
        or min([batch_power, *remaining.values()]) < 0
    ):
        return create_unknown(left, right)
    return Size(left.coefficient // right.coefficient, tuple(remaining.elements()), batch_power)


def divide(left: Size, right: Size) -> Size:
    """Return the truncated quotient."""
    quotient = divide_exactly(left, right)
    if quotient != UNKNOWN or not (left.is_nonnegative and right.is_nonnegative):
        return quotient
    if left.constant is not None and right.constant:
        return Size(left.constant // right.constant)
    return create_symbol("quotient", left, right)


def add(left: Size, right: Size) -> Size:
    """Return the sum."""
    if ZERO in (left, right):
        return right if left == ZERO else left
    if replace(left, coefficient=1) == replace(right, coefficient=1):
        return multiply(replace(left, coefficient=1), Size(left.coefficient + right.coefficient))
    if all(size.is_nonnegative and not size.has_batch for size in (left, right)):
        return create_symbol("sum", *sorted(map(repr, (left, right))), addends=(left, right))
    return create_unknown(left, right)


def subtract(left: Size, right: Size) -> Size:
    """Return the difference."""
    if left.symbol and right in (addends := left.symbol.addends):
        return addends[1 - addends.index(right)]
    return add(left, multiply(right, MINUS_ONE))


def get_lower_bound(size: Size) -> int | None:
    """Return a number that `size` is never less than. A batch has at least one row."""
    if size.symbols or size.has_batch or size.is_unknown:
        return (0 if size.symbols else size.coefficient) if size.is_nonnegative else None
    return size.coefficient
