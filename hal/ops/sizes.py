"""Integer expressions over named dimensions, such as `past + sequence` or `(height + 1)//2`.

A size is an int or a polynomial whose factors are symbols, floor divisions, minima and maxima. A
symbol is a non-negative integer. Every operation returns a normal form, and an int if the result is
constant. Sizes that compare equal have equal values; the converse holds for plain polynomials. The
value of an expression is unspecified where one of its divisors is 0.

`str(size)` is the serialized form, which onnx_ir's `SymbolicDim` parses too. This module is on the
warm path, so it imports only the standard library.
"""

from __future__ import annotations

import ast
import keyword
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, SupportsIndex, TypeAlias

_MAX_PROOF_DEPTH = 8
"""The number of nested divisions, minima and maxima that `compute_lower_bound` expands."""


@dataclass(frozen=True, order=True)
class _Factor:
    text: str
    kind: Literal["symbol", "//", "min", "max"] = field(default="symbol", compare=False)
    operands: tuple[Size, ...] = field(default=(), compare=False)


_Monomial: TypeAlias = tuple[_Factor, ...]
_Terms: TypeAlias = Mapping[_Monomial, int]


class SizeExpression:
    """An immutable size that is not constant. Start from `create_symbol` or `parse_size`.

    It supports `+`, `-`, `*`, `//` and `%` with Python's semantics. `==` compares normal forms. It
    has no ordering: use `min_size`, `max_size` or `compute_lower_bound`.
    """

    __slots__ = ("_terms", "_text")

    def __init__(self, terms: _Terms) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: (not term[0], term[0])))
        self._text = " + ".join(map(_format_term, self._terms.items())).replace("+ -", "- ")

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SizeExpression) and self._text == other._text

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, SizeExpression | int) and not _is_integer_scalar(other):
            return NotImplemented
        return _sum_terms([*self._terms.items(), *_get_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, SizeExpression | int) and not _is_integer_scalar(other):
            return NotImplemented
        return _sum_terms(
            (tuple(sorted(left + right)), left_coefficient * right_coefficient)
            for left, left_coefficient in self._terms.items()
            for right, right_coefficient in _get_terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self


Size: TypeAlias = int | SizeExpression


def is_symbol_name(name: str) -> bool:
    """Return whether `name` is an ASCII identifier that the serialized form does not reserve."""
    is_reserved = keyword.iskeyword(name) or name in ("min", "max")
    return name.isascii() and name.isidentifier() and not is_reserved


def create_symbol(name: str) -> SizeExpression:
    """Return the size of the dimension `name`."""
    if not is_symbol_name(name):
        raise ValueError(f"symbol name {name!r} is reserved or is not an ASCII identifier")
    return _wrap_factor(_Factor(name))


def get_symbols(size: Size) -> set[str]:
    """Return the names of the symbols in `size`."""
    names: set[str] = set()
    for factor in {factor for monomial in _get_terms(size) for factor in monomial}:
        names.update(*map(get_symbols, factor.operands) if factor.operands else [[factor.text]])
    return names


def floor_divide(dividend: Size, divisor: Size) -> Size:
    """Return `dividend // divisor`, or 0 if `divisor` is 0."""
    if not isinstance(divisor, SizeExpression):
        if not isinstance(dividend, SizeExpression):
            return int(dividend // divisor) if divisor else 0
        if divisor <= 0:
            return floor_divide(-dividend, -divisor) if divisor else 0
        return _divide_by_constant(dividend, int(divisor))
    common_divisor = math.gcd(*divisor._terms.values())
    quotient = divide_exactly(dividend, divisor // common_divisor)
    if quotient is not None:
        return quotient // common_divisor
    return _create_division(dividend, divisor)


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    """Return the quotient, rounded up. `divisor` must be positive."""
    quotient = divide_exactly(dividend, divisor)
    return floor_divide(dividend + divisor - 1, divisor) if quotient is None else quotient


def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """Return the quotient if `divisor` divides `dividend` as a polynomial, or else None."""
    if divisor == 0:
        return None
    divisor_monomial, divisor_coefficient = _get_leading_term(divisor)
    quotient: Size = 0
    while dividend != 0:
        monomial, coefficient = _get_leading_term(dividend)
        factors = Counter(monomial)
        factors.subtract(divisor_monomial)
        if coefficient % divisor_coefficient or min(factors.values(), default=0) < 0:
            return None
        term = _sum_terms([(tuple(factors.elements()), coefficient // divisor_coefficient)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def min_size(left: Size, right: Size) -> Size:
    """Return the smaller of two sizes."""
    return _create_extremum("min", left, right)


def max_size(left: Size, right: Size) -> Size:
    """Return the larger of two sizes."""
    return _create_extremum("max", left, right)


def compute_lower_bound(size: Size) -> float:
    """Return an integer that `size` is never less than, or `-math.inf` if none is proved."""
    return _compute_lower_bound(size, _MAX_PROOF_DEPTH)


def compile_sizes(texts: Iterable[str]) -> Callable[[Mapping[str, int]], list[int]]:
    """Return a function that maps the symbols' values to the values of the serialized sizes.

    Raises:
        ValueError: A text is not a serialized size.
    """
    evaluators = list(map(_compile_text, texts))
    return lambda values: [evaluate(values) for evaluate in evaluators]


def substitute_symbols(size: Size, replacements: Mapping[str, Size]) -> Size:
    """Return `size` with the symbols that `replacements` names replaced."""
    names = get_symbols(size)
    if names.isdisjoint(replacements):
        return size
    values = {name: replacements.get(name, create_symbol(name)) for name in names}
    result: Size = _compile_text(str(size))(values)
    return result


@lru_cache(maxsize=4096)
def parse_size(text: str) -> Size:
    """Return the size whose serialized form is `text`. Raises ValueError if there is none."""
    size: Size = _compile_text(text)(_SymbolFactory())
    return size


class _SymbolFactory(dict[str, Size]):
    def __missing__(self, name: str) -> Size:
        return create_symbol(name)


def _is_integer_scalar(value: object) -> bool:
    return isinstance(value, SupportsIndex) and not isinstance(value, Iterable)


def _get_terms(size: Size) -> _Terms:
    if isinstance(size, SizeExpression):
        return size._terms
    return {(): operator.index(size)} if size else {}


def _get_leading_term(size: Size) -> tuple[_Monomial, int]:
    return max(_get_terms(size).items(), key=lambda term: (len(term[0]), term[0]))


def _sum_terms(terms: Iterable[tuple[_Monomial, int]]) -> Size:
    totals: dict[_Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    totals = {monomial: coefficient for monomial, coefficient in totals.items() if coefficient}
    return SizeExpression(totals) if any(totals) else totals.get((), 0)


def _wrap_factor(factor: _Factor) -> SizeExpression:
    return SizeExpression({(factor,): 1})


def _format_term(term: tuple[_Monomial, int]) -> str:
    monomial, coefficient = term
    texts = [factor.text for factor in monomial]
    if abs(coefficient) != 1 or not texts:
        texts.insert(0, str(abs(coefficient)))
    return "-" * (coefficient < 0) + "*".join(texts)


def _create_division(dividend: Size, divisor: Size) -> Size:
    texts = [text if text.isalnum() else f"({text})" for text in (str(dividend), str(divisor))]
    return _wrap_factor(_Factor("({}//{})".format(*texts), "//", (dividend, divisor)))


def _divide_by_constant(dividend: SizeExpression, divisor: int) -> Size:
    terms = dividend._terms.items()
    quotient = _sum_terms((monomial, coefficient // divisor) for monomial, coefficient in terms)
    remainder = _sum_terms((monomial, coefficient % divisor) for monomial, coefficient in terms)
    if isinstance(remainder, int):
        return quotient
    terms = remainder._terms.items()
    common = math.gcd(divisor, *(coefficient for monomial, coefficient in terms if monomial))
    if common > 1:
        reduced = _sum_terms((monomial, coefficient // common) for monomial, coefficient in terms)
        return quotient + reduced // (divisor // common)
    for monomial, coefficient in terms:
        if coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "//":
            inner_dividend, inner_divisor = monomial[0].operands
            if isinstance(inner_divisor, int):  # (a//b + c)//d == (a + b*c)//(b*d)
                addend = (remainder - _wrap_factor(monomial[0])) * inner_divisor
                return quotient + (inner_dividend + addend) // (inner_divisor * divisor)
    return quotient + _create_division(remainder, divisor)


def _create_extremum(kind: Literal["min", "max"], left: Size, right: Size) -> Size:
    for smaller, larger in ((left, right), (right, left)):
        if compute_lower_bound(larger - smaller) >= 0:
            return smaller if kind == "min" else larger
    left, right = sorted((left, right), key=str)
    return _wrap_factor(_Factor(f"{kind}({left}, {right})", kind, (left, right)))


def _compute_lower_bound(size: Size, depth: int) -> float:
    if not isinstance(size, SizeExpression):
        return int(size)
    if not depth:
        return -math.inf
    expandable = [
        monomial[0]
        for monomial in size._terms
        if len(monomial) == 1
        and monomial[0].operands
        and (monomial[0].kind != "//" or isinstance(monomial[0].operands[1], int))
    ]
    bound = sum(_compute_term_bound(*term, depth - 1) for term in size._terms.items())
    if not expandable:
        return bound
    factor = max(expandable, key=lambda factor: len(factor.text))
    return max(bound, _compute_expanded_bound(size, factor, depth))


def _compute_expanded_bound(size: SizeExpression, factor: _Factor, depth: int) -> float:
    """Replace the term that is a multiple of `factor` by terms of its operands."""
    coefficient = size._terms[factor,]
    other_terms = size - coefficient * _wrap_factor(factor)
    dividend, divisor = factor.operands
    if factor.kind == "//" and isinstance(divisor, int):
        # divisor * (dividend // divisor) is dividend minus a remainder in range(divisor).
        bound = _compute_lower_bound(divisor * other_terms + coefficient * dividend, depth - 1)
        bound -= max(coefficient, 0) * (divisor - 1)
        return bound if bound == -math.inf else -(-bound // divisor)
    bounds = [
        _compute_lower_bound(other_terms + coefficient * operand, depth - 1)
        for operand in factor.operands
    ]
    return min(bounds) if (factor.kind == "min") == (coefficient > 0) else max(bounds)


def _compute_term_bound(monomial: _Monomial, coefficient: int, depth: int) -> float:
    if coefficient < 0 and monomial:
        return -math.inf
    product: float = coefficient
    for factor in monomial:
        bounds = [_compute_lower_bound(operand, depth) for operand in factor.operands] or [0]
        bound = max(bounds) if factor.kind == "max" else min(bounds)
        if bound < 0:
            return -math.inf
        product *= 0 if factor.kind == "//" else bound
    return product


_Evaluator: TypeAlias = Callable[[Mapping[str, Any]], Any]
_BINARY_OPERATIONS: dict[object, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floor_divide,
    "min": min_size,
    "max": max_size,
}


@lru_cache(maxsize=4096)
def _compile_text(text: str) -> _Evaluator:
    """Build closures from the syntax tree. The text may come from a file, so it is never run."""
    try:
        return _compile_node(ast.parse(text, mode="eval").body)
    except (SyntaxError, KeyError, RecursionError, MemoryError) as error:
        raise ValueError(f"{text[:200]!r} is not a size expression") from error


def _compile_node(node: ast.expr) -> _Evaluator:
    match node:
        case ast.Constant(value=int(constant)):
            return lambda _: constant
        case ast.Name(id=name):
            return operator.itemgetter(name)
        case ast.UnaryOp(op=ast.USub(), operand=right):
            left: ast.expr = ast.Constant(0)
            operation = _BINARY_OPERATIONS[ast.Sub]
        case ast.BinOp(left=left, right=right):
            operation = _BINARY_OPERATIONS[type(node.op)]
        case ast.Call(func=ast.Name(id=name), args=[left, right], keywords=[]):
            operation = _BINARY_OPERATIONS[name]
        case _:
            raise SyntaxError(f"unsupported syntax {type(node).__name__}")
    evaluate_left, evaluate_right = _compile_node(left), _compile_node(right)
    return lambda values: operation(evaluate_left(values), evaluate_right(values))
