"""The typed expressions of the kernel IR.

Operators on an `Expression` build new ones, and a Python number takes the other operand's type.
`==` is identity: use `Opcode.EQUAL`. Integer arithmetic wraps around, and division truncates.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np

from hal.ops.sizes import Size, SizeExpression
from hal.plugin import get_integer_range

DType = np.dtype[Any]
FLOAT: DType = np.dtype(np.float32)
INT: DType = np.dtype(np.int32)
UINT: DType = np.dtype(np.uint32)
BOOL: DType = np.dtype(np.bool_)
INDEX = UINT
"""The type of indices. A negative index wraps around, so one comparison checks both bounds."""
VECTOR_WIDTH = 4


class Opcode(Enum):
    """An operation. Calling a member builds an expression: `Opcode.EXP(x)`."""

    CONSTANT = auto()
    """`value` is a number."""
    SCALAR = auto()
    """`value` is a numpy scalar from the model. A renderer may pass it as an argument."""
    ARGUMENT = auto()
    """`value` is a `Size`. A renderer must pass it as an argument unless it is an int."""
    VARIABLE = auto()
    """`value` is a name."""
    LOAD = auto()
    """`value` is a `Buffer` or a `LocalArray`. The operands are (index) or (index, mask, default).

    Where the mask is false, memory is not accessed. A vector's index counts whole vectors.
    """
    UNDEFINED = auto()
    """Any value: the default of a load whose result is discarded where its mask is false."""
    CAST = auto()
    """Floats truncate toward zero, integers extend by the operand's sign, and nonzero is true."""
    VECTOR = auto()
    EXTRACT = auto()
    """`value` is the lane."""
    SELECT = auto()
    """(condition, value if true, value if false). Both values are evaluated."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    """Of floats, it may have an error of a few ULP."""
    REMAINDER = auto()
    """Of unsigned integers."""
    NEGATE = auto()
    """Of floats and signed integers."""
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    """The count of a shift has the type `UINT`, and is taken modulo the operand's width."""
    MIN = auto()
    MAX = auto()
    """With `MIN`: unspecified if an operand is NaN."""
    ABS = auto()

    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    IS_NAN = auto()
    IS_INFINITE = auto()

    OPTIMIZATION_BARRIER = auto()
    """The identity on floats. No arithmetic may be reassociated or contracted across it."""
    SORT_KEY = auto()
    """An int32 that orders as its float operand does, with NaN above all numbers."""
    ROUND_TO_FLOAT16 = auto()
    EXACT_DIVIDE = auto()
    EXACT_SQRT = auto()
    """With `EXACT_DIVIDE`: correctly rounded."""
    ROUND = auto()
    """To the nearest integer, ties to even."""
    FLOOR = auto()
    CEIL = auto()
    SIGN = auto()
    SQRT = auto()
    POW = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    ERF = auto()
    GELU = auto()
    SIN = auto()
    COS = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()

    def __call__(self, *operands: Value) -> Expression:
        """Apply an operation whose operands have one type. A scalar broadcasts to a vector."""
        expressions = _unify_types(operands)
        first = expressions[0]
        if first.dtype == INDEX and (folded := _fold_index_operation(self, expressions)):
            return folded
        dtype = BOOL if self in _PREDICATES else INT if self is Opcode.SORT_KEY else first.dtype
        return Expression(self, dtype, expressions, lanes=max(x.lanes for x in expressions))


_PREDICATES = {
    Opcode.EQUAL,
    Opcode.NOT_EQUAL,
    Opcode.LESS,
    Opcode.LESS_EQUAL,
    Opcode.IS_NAN,
    Opcode.IS_INFINITE,
}
_FOLDED_OPERATIONS = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.floordiv,
    Opcode.REMAINDER: operator.mod,
}


def _define_operator(
    opcode: Opcode, reflected: bool = False
) -> Callable[[Expression, Value], Expression]:
    return lambda self, other: opcode(other, self) if reflected else opcode(self, other)


@dataclass(eq=False, slots=True)
class Expression:
    """A node of an expression tree. It is never modified."""

    opcode: Opcode
    dtype: DType
    """A compute type: see `get_compute_dtype`."""
    operands: tuple[Expression, ...] = ()
    value: Any = None
    lanes: int = 1
    """1 for a scalar, or `VECTOR_WIDTH`."""

    __add__ = _define_operator(Opcode.ADD)
    __radd__ = _define_operator(Opcode.ADD, reflected=True)
    __sub__ = _define_operator(Opcode.SUBTRACT)
    __rsub__ = _define_operator(Opcode.SUBTRACT, reflected=True)
    __mul__ = _define_operator(Opcode.MULTIPLY)
    __rmul__ = _define_operator(Opcode.MULTIPLY, reflected=True)
    __truediv__ = _define_operator(Opcode.DIVIDE)
    __rtruediv__ = _define_operator(Opcode.DIVIDE, reflected=True)
    __floordiv__ = _define_operator(Opcode.DIVIDE)
    __mod__ = _define_operator(Opcode.REMAINDER)
    __and__ = _define_operator(Opcode.AND)
    __or__ = _define_operator(Opcode.OR)
    __xor__ = _define_operator(Opcode.XOR)
    __lt__ = _define_operator(Opcode.LESS)
    __le__ = _define_operator(Opcode.LESS_EQUAL)
    __gt__ = _define_operator(Opcode.LESS, reflected=True)
    __ge__ = _define_operator(Opcode.LESS_EQUAL, reflected=True)

    def __neg__(self) -> Expression:
        return Opcode.SUBTRACT(0, self) if self.dtype.kind == "u" else Opcode.NEGATE(self)

    def __invert__(self) -> Expression:
        return Opcode.NOT(self)

    def __abs__(self) -> Expression:
        return Opcode.ABS(self)

    def __lshift__(self, count: Value) -> Expression:
        return Expression(Opcode.SHIFT_LEFT, self.dtype, (self, to_expression(count)))

    def __rshift__(self, count: Value) -> Expression:
        return Expression(Opcode.SHIFT_RIGHT, self.dtype, (self, to_expression(count)))

    def cast(self, dtype: DType) -> Expression:
        """Convert to the compute type of `dtype`, without narrowing to `dtype` itself."""
        dtype = get_compute_dtype(dtype)
        if dtype == self.dtype:
            return self
        return Expression(Opcode.CAST, dtype, (self,), lanes=self.lanes)

    def extract(self, lane: int) -> Expression:
        """Return one lane of a vector."""
        return Expression(Opcode.EXTRACT, self.dtype, (self,), lane)

    def depends_on(self, variable: Expression) -> bool:
        """Return whether `variable` occurs in this expression."""
        return self is variable or any(x.depends_on(variable) for x in self.operands)


Value: TypeAlias = Expression | Size | float
Formula: TypeAlias = Callable[..., Expression]
"""Builds the expression of one element from those of its operands."""


@cache
def get_compute_dtype(dtype: DType) -> DType:
    """Return the type of expressions on `dtype`: bool, float32, or a 32- or 64-bit integer."""
    if dtype.kind == "b":
        return BOOL
    bounds = get_integer_range(dtype)
    if bounds is None:
        return FLOAT
    return dtype if dtype.itemsize == 8 else INT if bounds[0] else UINT


def to_expression(value: Value, dtype: DType = INDEX, lanes: int = 1) -> Expression:
    """Return a number or a `Size` as an expression of `dtype`, and an expression unchanged."""
    if isinstance(value, Expression):
        return value
    if isinstance(value, SizeExpression):
        return Expression(Opcode.ARGUMENT, INT if dtype != INDEX else INDEX, (), value).cast(dtype)
    dtype = get_compute_dtype(dtype)
    number = int(value) % 2**32 if dtype == INDEX else value
    return Expression(Opcode.CONSTANT, dtype, (), number, lanes)


def select(condition: Expression, if_true: Value, if_false: Value) -> Expression:
    """Return a `SELECT`. At least one of the two values must be an expression."""
    first, second = _unify_types((if_true, if_false))
    return Expression(Opcode.SELECT, first.dtype, (condition, first, second), lanes=first.lanes)


def create_vector(elements: Iterable[Value]) -> Expression:
    """Return a vector of `VECTOR_WIDTH` scalars."""
    expressions = _unify_types(tuple(elements))
    return Expression(Opcode.VECTOR, expressions[0].dtype, expressions, lanes=len(expressions))


def join_conditions(conditions: Iterable[Expression | None]) -> Expression | None:
    """Return the conjunction of `conditions`. None stands for true, in the result too."""
    present = list(filter(None, conditions))
    return reduce(Opcode.AND, present) if present else None


def propagate_nan(x: Expression, result: Expression) -> Expression:
    """Return `x` where it is NaN, and `result` elsewhere."""
    return select(Opcode.IS_NAN(x), x, result) if x.dtype == FLOAT else result


def clamp(x: Expression, low: Value, high: Value) -> Expression:
    """Limit `x` to a range. The result is unspecified if `x` is NaN."""
    return Opcode.MIN(Opcode.MAX(x, low), high)


def clip(x: Expression, low: Value, high: Value) -> Expression:
    """Limit `x` to a range, and preserve NaN."""
    return propagate_nan(x, clamp(x, low, high))


def wrap_integer(x: Expression, dtype: DType) -> Expression:
    """Make a result that was computed in 32 bits overflow as the narrower `dtype` does."""
    bounds = get_integer_range(dtype)
    unused_bits = 32 - (bounds[1] - bounds[0]).bit_length() if bounds else 0
    return (x << unused_bits) >> unused_bits if unused_bits > 0 else x


def copy_value(x: Expression) -> Expression:
    """The formula of a copy."""
    return x


def _unify_types(values: tuple[Value, ...]) -> tuple[Expression, ...]:
    dtype = next((x.dtype for x in values if isinstance(x, Expression)), INDEX)
    expressions = tuple([to_expression(value, dtype) for value in values])
    for expression in expressions:
        if expression.dtype != dtype:
            raise TypeError(f"operands have different types: {dtype} and {expression.dtype}")
    return expressions


def _fold_index_operation(opcode: Opcode, operands: tuple[Expression, ...]) -> Expression | None:
    if opcode not in _FOLDED_OPERATIONS:
        return None
    left, right = (x.value if x.opcode is Opcode.CONSTANT else None for x in operands)
    if left is not None and right:
        return to_expression(_FOLDED_OPERATIONS[opcode](left, right))
    if opcode in (Opcode.ADD, Opcode.SUBTRACT):
        return (
            operands[0]
            if right == 0
            else operands[1]
            if (left, opcode) == (0, Opcode.ADD)
            else None
        )
    if left == 0 or (opcode, right) in ((Opcode.MULTIPLY, 0), (Opcode.REMAINDER, 1)):
        return to_expression(0)
    return operands[0] if right == 1 else None
