"""Element-wise operators."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Mapping
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from hal.codegen.builder import Builder, get_accumulator_dtype
from hal.codegen.expressions import (
    BOOL,
    FLOAT,
    INT,
    UINT,
    DType,
    Expression,
    Formula,
    Opcode,
    clamp,
    clip,
    copy_value,
    propagate_nan,
    select,
    to_expression,
    wrap_integer,
)
from hal.codegen.kernels.reduction import ReductionKind, create_combiner
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.views import View
from hal.plugin import DeclineError, get_integer_range, is_float

# A formula's keyword-only parameters are the operator's attributes.
_FORMULAS: dict[str, Formula] = {
    "Abs": Opcode.ABS,
    "Add": Opcode.ADD,
    "And": Opcode.AND,
    "BitwiseAnd": Opcode.AND,
    "BitwiseNot": Opcode.NOT,
    "BitwiseOr": Opcode.OR,
    "BitwiseXor": Opcode.XOR,
    "Div": Opcode.DIVIDE,
    "Equal": Opcode.EQUAL,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": Opcode.LESS,
    "LessOrEqual": Opcode.LESS_EQUAL,
    "Mul": Opcode.MULTIPLY,
    "Neg": Opcode.NEGATE,
    "Not": Opcode.NOT,
    "Or": Opcode.OR,
    "PRelu": lambda x, slope: select(x < 0, x * slope, x),
    "Relu": lambda x: propagate_nan(x, Opcode.MAX(x, 0)),
    "Sign": lambda x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "Sub": Opcode.SUBTRACT,
    "Where": select,
    "Xor": Opcode.NOT_EQUAL,
}
_FLOAT_FORMULAS: dict[str, Formula] = {
    "Acos": Opcode.ACOS,
    "Acosh": Opcode.ACOSH,
    "Asin": Opcode.ASIN,
    "Asinh": Opcode.ASINH,
    "Atan": Opcode.ATAN,
    "Atanh": Opcode.ATANH,
    "Ceil": Opcode.CEIL,
    "Celu": lambda x, *, alpha: select(x > 0, x, alpha * Opcode.EXPM1(x / alpha)),
    "Cos": Opcode.COS,
    "Cosh": Opcode.COSH,
    "Div": Opcode.EXACT_DIVIDE,
    "Elu": lambda x, *, alpha: select(x < 0, alpha * Opcode.EXPM1(x), x),
    "Erf": Opcode.ERF,
    "Exp": Opcode.EXP,
    "Expm1": Opcode.EXPM1,
    "Floor": Opcode.FLOOR,
    "HardSigmoid": lambda x, *, alpha, beta: clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "IsNaN": Opcode.IS_NAN,
    "LeakyRelu": lambda x, *, alpha: select(x < 0, alpha * x, x),
    "Log": Opcode.LOG,
    "Log1p": Opcode.LOG1P,
    "Mish": lambda x: x * Opcode.TANH(Opcode.SOFTPLUS(x)),
    "Reciprocal": lambda x: Opcode.EXACT_DIVIDE(1, x),
    "Round": Opcode.ROUND,
    "Selu": lambda x, *, alpha, gamma: gamma * select(x > 0, x, alpha * Opcode.EXPM1(x)),
    "Shrink": lambda x, *, bias, lambd: select(
        x < -lambd, x + bias, select(x > lambd, x - bias, 0)
    ),
    "Sigmoid": Opcode.SIGMOID,
    "Sign": lambda x: propagate_nan(x, Opcode.SIGN(x)),
    "Sin": Opcode.SIN,
    "Sinh": Opcode.SINH,
    "Softplus": Opcode.SOFTPLUS,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": Opcode.EXACT_SQRT,
    "Swish": lambda x, *, alpha: x * Opcode.SIGMOID(alpha * x),
    "Tan": lambda x: Opcode.SIN(x) / Opcode.COS(x),
    "Tanh": Opcode.TANH,
    "ThresholdedRelu": lambda x, *, alpha: select(x > alpha, x, 0),
}
_SMALL_POWERS: dict[float, Formula] = {
    1: copy_value,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: _FLOAT_FORMULAS["Reciprocal"],
}


def get_formula(op_type: str, attrs: Mapping[str, Any], dtype: DType) -> Formula:
    """Return the formula of an operator in the tables above, for operands of `dtype`."""
    formula = _FORMULAS.get(op_type)
    if dtype.kind == "f":
        formula = _FLOAT_FORMULAS.get(op_type, formula)
    if formula is None:
        raise DeclineError(f"{op_type} is not supported for {dtype.name}")
    return partial(formula, **{name: attrs[name] for name in _get_attribute_names(formula)})


@cache
def _get_attribute_names(formula: Formula) -> list[str]:
    return inspect.getfullargspec(formula).kwonlyargs


@register_lowering(*_FLOAT_FORMULAS, *_FORMULAS)
def _lower_from_table(builder: Builder, node: Node) -> View:
    formula, dtype = get_formula(node.type, node.attrs, node.inputs[-1].dtype), node.dtype
    return builder.map(lambda *xs: wrap_integer(formula(*xs), dtype), *node.inputs, dtype=dtype)


@register_lowering("Gelu")
def _lower_gelu(builder: Builder, node: Node) -> View:
    if node.attrs["approximate"] != "tanh":
        return builder.map(Opcode.GELU, node.x)
    return builder.map(
        lambda x: x * Opcode.SIGMOID(1.59576912 * (x + 0.044715 * x * x * x)), node.x
    )


@register_lowering("IsInf")
def _lower_is_inf(builder: Builder, node: Node) -> View:
    signs = [to_expression(node.attrs[f"detect_{sign}"], BOOL) for sign in ("positive", "negative")]
    return builder.map(lambda x: Opcode.IS_INFINITE(x) & select(x > 0, *signs), node.x, dtype=BOOL)


@register_lowering("Sum", "Mean", "Max", "Min")
def _lower_variadic(builder: Builder, node: Node) -> View:
    kind: ReductionKind = "max" if node.type == "Max" else "min" if node.type == "Min" else "sum"
    combine, dtype = create_combiner(kind, node.dtype).combine, get_accumulator_dtype(node.dtype)
    result = reduce(lambda x, y: builder.map(combine, x, y, dtype=dtype), node.inputs)
    if node.type != "Mean":
        return builder.map(copy_value, result, dtype=node.dtype)
    return builder.map(lambda x: Opcode.EXACT_DIVIDE(x, len(node.inputs)), result, dtype=node.dtype)


@register_lowering("Clip")
def _lower_clip(builder: Builder, node: Node) -> View:
    defaults = get_integer_range(node.dtype) or (-math.inf, math.inf)
    bounds = (
        (node.get_input(index) or View.from_scalar(default, node.dtype)).select_axes(())
        for index, default in enumerate(defaults, 1)
    )
    return builder.map(clip, node.x, *bounds)


@register_lowering("Pow")
def _lower_pow(builder: Builder, node: Node) -> View:
    base, exponent = node.inputs
    constant = float(exponent.to_scalar()) if exponent.is_scalar_constant else math.nan
    if constant in _SMALL_POWERS and (constant > 0 or base.dtype.kind == "f"):
        return builder.map(_SMALL_POWERS[constant], builder.broadcast(base, node.shape))
    if base.dtype.kind != "f":
        raise DeclineError("Pow of integers supports only the constant exponents 1, 2 and 3")
    return builder.map(Opcode.POW, base, cast_tensor(builder, exponent, FLOAT))


@register_lowering("Mod")
def _lower_mod(builder: Builder, node: Node) -> View:
    if node.dtype.kind == "f":
        raise DeclineError("Mod of floats is not supported, because it would not be exact")
    remainder = builder.map(lambda x, y: x - x // y * y, *node.inputs)
    if node.attrs["fmod"]:
        return remainder

    def take_divisor_sign(x: Expression, divisor: Expression) -> Expression:
        return select(Opcode.NOT_EQUAL(x, 0) & Opcode.NOT_EQUAL(x < 0, divisor < 0), x + divisor, x)

    return builder.map(take_divisor_sign, remainder, node.inputs[1])


@register_lowering("BitShift")
def _lower_bit_shift(builder: Builder, node: Node) -> View:
    bit_count = node.dtype.itemsize * 8

    def shift(x: Expression, count: Expression) -> Expression:
        is_in_range = (count >= 0) & (count < bit_count)
        if node.attrs["direction"] == "LEFT":
            return select(is_in_range, wrap_integer(x << count.cast(UINT), node.dtype), 0)
        return select(is_in_range, x >> count.cast(UINT), (x >> bit_count - 1) >> 1)

    return builder.map(shift, *node.inputs)


@register_lowering("Cast", "CastLike")
def _lower_cast(builder: Builder, node: Node) -> View:
    return cast_tensor(builder, node.x, node.dtype)


def cast_tensor(builder: Builder, x: View, dtype: DType) -> View:
    """Convert `x` to `dtype`, as ONNX's Cast does."""
    if x.dtype == dtype:
        return x
    get_storage_dtype = builder.target.get_storage_dtype
    if get_storage_dtype(dtype) is None or (
        get_storage_dtype(x.dtype) is None and not is_float(x.dtype)
    ):
        raise DeclineError(f"a cast from {x.dtype.name} to {dtype.name} is not supported")
    if x.dtype.kind == "f" and dtype.kind == "V":
        raise DeclineError(f"engines differ on floats that are out of the range of {dtype.name}")
    if x.is_constant:
        return View.from_function(dtype, x.shape, lambda: x.to_array().astype(dtype))

    def convert(value: Expression) -> Expression:
        if dtype == np.float16:
            return Opcode.ROUND_TO_FLOAT16(value.cast(FLOAT))
        if value.dtype == FLOAT and dtype.kind != "b" and dtype.itemsize < 4:
            value = value.cast(INT)
        return wrap_integer(value.cast(dtype), dtype)

    return builder.map(convert, x, dtype=dtype)
