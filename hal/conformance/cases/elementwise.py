"""Elementwise operators: shapes, broadcasting, types and special values."""

from __future__ import annotations

from math import inf, nan
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from hal.conformance.case_builder import DYNAMIC, CaseBuilder, Shape
from hal.conformance.cases.family import register_family
from hal.conformance.distributions import Distribution, Permutation, Uniform
from hal.descriptors import is_float

_SHAPES: tuple[Shape, ...] = ((3, 5, 7), (), (2, 0, 3), (1031,), (DYNAMIC, 3, 17, 19))
BROADCAST_SHAPES: tuple[tuple[Shape, Shape], ...] = (
    ((2, 3, 5, 7), (2, 3, 5, 7)),
    ((DYNAMIC, 6, 5, 7), (6, 1, 1)),
    ((3, 1, 5), (4, 1)),
    ((67, 131), (131,)),
    ((5, 33), ()),
    ((1,), (2, 3, 9)),
    ((2, 1, 3, 1, 2), (1, 4, 1, 5, 2)),
    ((0, 3), (1, 3)),
)
_INPUT_RANGES = {
    **dict.fromkeys(("Acos", "Asin", "Atanh", "Log1p"), (-0.98, 0.98)),
    **dict.fromkeys(("Log", "Reciprocal", "Sqrt"), (0.01, 50)),
    "Acosh": (1.05, 50),
    "Tan": (-1.4, 1.4),
}
_ATTRIBUTES: dict[str, dict[str, tuple[Any, ...]]] = {
    "Celu": {"alpha": (None, 0.5, 2.5)},
    "Elu": {"alpha": (None, 0.3, 2.0)},
    "Gelu": {"approximate": (None, "tanh")},
    "HardSigmoid": {"alpha": (None, 1 / 6, 0.7), "beta": (None, 0.25)},
    "IsInf": {"detect_negative": (None, 0), "detect_positive": (None, 0, 1)},
    "LeakyRelu": {"alpha": (None, 0.2, 1.5)},
    "Selu": {"alpha": (None, 1.25), "gamma": (None, 0.5, 3.0)},
    "Shrink": {"bias": (None, 0.25), "lambd": (None, 1.5, 0.125)},
    "Swish": {"alpha": (None, 1.702)},
    "ThresholdedRelu": {"alpha": (None, -0.5, 2.0)},
}
_MIN_OPSETS = {
    "Celu": 12,
    "Gelu": 20,
    "HardSwish": 14,
    "Mish": 18,
    "Swish": 24,
    "Expm1": 29,
    "Log1p": 29,
}
_FLOAT_UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid
    HardSwish Identity LeakyRelu Log Log1p Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
"""


def _add_unary_node(case: CaseBuilder, shape: Shape, distribution: Distribution | None) -> None:
    case.choose_opset(_MIN_OPSETS.get(case.op_type, 11 if case.dtype == np.float32 else 20))
    attributes = {
        name: case.choose(*values) for name, values in _ATTRIBUTES.get(case.op_type, {}).items()
    }
    case.add(case.op_type, case.add_input(shape, distribution), **attributes)


@register_family("unary", "Celu", float32=5)
@register_family("unary", _FLOAT_UNARY, float32=5, float16=1)
@register_family("unary", "Abs Neg Relu Sign", int8=1, int32=2, int64=1, float64=1)
@register_family("unary", "Exp Log Sqrt Sigmoid Tanh", float64=1)
@register_family("unary", "BitwiseNot Identity", uint8=1, int32=1)
@register_family("unary", "Not Identity", bool=5)
def build_unary(case: CaseBuilder) -> None:
    distribution = (
        Uniform(*_INPUT_RANGES.get(case.op_type, (-6, 6))) if is_float(case.dtype) else None
    )
    _add_unary_node(case, _SHAPES[case.index], distribution)


@register_family(
    "unary_special",
    "Abs Ceil Erf Exp Floor Identity Log Neg Reciprocal Round Sigmoid Sqrt Tanh",
    kind="special",
    float32=1,
)
@register_family("unary_special", "IsInf IsNaN", kind="special", float32=6, float16=1)
def build_unary_special_values(case: CaseBuilder) -> None:
    """Signed zeros, infinities, NaN and ties, whose results IEEE 754 or ONNX specifies."""
    _add_unary_node(
        case, (3, 11), Permutation(0.0, -0.0, inf, -inf, nan, 0.5, 1.5, 2.5, -0.5, -2.5, 200, -200)
    )


@register_family(
    "saturating",
    "Atan Elu Erf Gelu HardSwish Mish Relu Selu Sigmoid Softplus Softsign Tanh",
    kind="special",
    float32=2,
)
def build_saturating_function(case: CaseBuilder) -> None:
    """Inputs at which a naive formula overflows, although the result is finite."""
    _add_unary_node(
        case, (25,), Permutation(0, 1e-20, 20, -20, 50, -50, 100, -100, 1e4, -1e4, 1e9, -1e9)
    )


def _add_binary_node(
    case: CaseBuilder,
    left_distribution: Distribution | None,
    right_distribution: Distribution | None,
    **attributes: Any,
) -> None:
    case.choose_opset(
        18 if case.op_type.startswith("Bitwise") else 12 if case.dtype == np.float32 else 14
    )
    left_shape, right_shape = BROADCAST_SHAPES[case.index]
    x = case.add_input(left_shape, left_distribution)
    case.add(case.op_type, x, case.add_operand(right_shape, right_distribution), **attributes)


@register_family("binary", "Add Mul Sub", float32=8, float16=2, float64=1, int32=3, int64=2)
@register_family("binary", "Max Min", float32=8, float16=1, int32=2, int64=1, int8=1, uint8=1)
@register_family("binary", "And Or Xor", bool=4)
@register_family("binary", "BitwiseAnd BitwiseOr BitwiseXor", int32=2, uint8=1)
def build_binary(case: CaseBuilder) -> None:
    _add_binary_node(case, None, None)


@register_family(
    "comparison",
    "Equal Greater GreaterOrEqual Less LessOrEqual",
    float32=6,
    float16=1,
    int32=2,
    int64=1,
)
def build_comparison(case: CaseBuilder) -> None:
    _add_binary_node(case, Permutation(-2, -1, 0, 1, 2), Permutation(-1, 0, 1))


@register_family("division", "Div", float32=8, float16=2, float64=1, int32=3, int64=2)
@register_family("division", "Mod", float32=3, int32=4, int64=2)
def build_division(case: CaseBuilder) -> None:
    """Operands of both signs: integer Div truncates, and `fmod` selects the sign of Mod."""
    fmod = (
        {"fmod": 1 if is_float(case.dtype) else case.choose(0, 1)} if case.op_type == "Mod" else {}
    )
    _add_binary_node(case, None, Permutation(3, -2, 7, -5, 1), **fmod)


@register_family("power", "Pow", float32=8, float16=1)
def build_power(case: CaseBuilder) -> None:
    _add_binary_node(case, Uniform(0.1, 4), Uniform(-2, 3))


@register_family("whole_power", "Pow", kind="special", float32=4, int32=1)
def build_integer_exponent(case: CaseBuilder) -> None:
    """Negative bases and zero, for which exp(y log x) is incorrect."""
    exponent = (
        case.constant(case.choose(2, 3), case.dtype)
        if case.index % 2
        else case.add_input((21,), Permutation(0, 1, 2, 3))
    )
    case.add("Pow", case.add_input((21,), Permutation(-3, -2, -1, 0, 2, 5)), exponent)


@register_family("binary_special", "Add Div Equal Greater Less Mul Sub", kind="special", float32=1)
def build_binary_special_values(case: CaseBuilder) -> None:
    distribution = Permutation(0.0, -0.0, 1, -3, inf, -inf, nan)
    case.add(case.op_type, case.add_input((7, 1), distribution), case.add_input((7,), distribution))


@register_family("wide_integers", "Add Equal Greater Max Min Sub", kind="special", int32=1, int64=1)
def build_large_integers(case: CaseBuilder) -> None:
    """Values that a conversion to float, or to a narrower integer, would change."""
    large_value = int(np.iinfo(case.dtype).max) // 4
    distribution = Permutation(large_value, large_value - 1, -large_value, 1 - large_value, 1, -1)
    case.add(case.op_type, case.add_input((6, 1), distribution), case.add_input((6,), distribution))


@register_family("variadic", "Max Mean Min Sum", float32=3)
def build_variadic(case: CaseBuilder) -> None:
    shapes = ((4, 3, 5), (3, 1), (5,), (4, 1, 1))[: case.choose(1, 3, 4)]
    case.add(case.op_type, *map(case.add_input, shapes))


@register_family("shift", "BitShift", uint8=2, uint32=2)
def build_bit_shift(case: CaseBuilder) -> None:
    _add_binary_node(case, None, Uniform(0, 8), direction=case.choose("LEFT", "RIGHT"))


@register_family("prelu", "PRelu", float32=4, float16=1)
def build_prelu(case: CaseBuilder) -> None:
    slope_shape = case.choose((5, 1, 1), (1,), (9,), (1, 5, 7, 9))
    x = case.add_input((case.choose_batch_size(), 5, 7, 9))
    case.add("PRelu", x, case.add_operand(slope_shape))


@register_family("where", "Where", float32=8, float16=1, int32=1, int64=2)
def build_where(case: CaseBuilder) -> None:
    left_shape, right_shape = BROADCAST_SHAPES[case.index]
    distribution = (
        Permutation(1.5, -inf, nan, -2) if is_float(case.dtype) and case.index == 2 else None
    )
    condition = case.add_input(case.choose(left_shape, right_shape), dtype=bool)
    case.add(
        "Where", condition, case.add_input(left_shape, distribution), case.add_operand(right_shape)
    )


@register_family("clip", "Clip", float32=8, float16=1, int32=2, int8=1)
def build_clip(case: CaseBuilder) -> None:
    case.choose_opset(11 if case.dtype == np.float32 else 12)
    bounds = case.choose((0, 6), (-1, None), (None, 1), (2, -2))
    limits = [
        None if bound is None else case.add_operand((), Permutation(bound)) for bound in bounds
    ]
    case.add("Clip", case.add_input(_SHAPES[case.index % len(_SHAPES)], Uniform(-9, 9)), *limits)


@register_family("cast", "Cast", float32=7, float16=7, int8=7, uint8=7, int32=7, int64=7, bool=7)
def build_cast(case: CaseBuilder) -> None:
    """Only values in the range of the target type: ONNX leaves the others undefined."""
    target_dtype = np.dtype(
        case.choose("float32", "float16", "int8", "uint8", "int32", "int64", "bool")
    )
    is_signed = target_dtype.kind != "u" and case.dtype.kind not in "ub"
    distribution = Permutation(
        0, 0.5, 1, 1.5, 2.7, 99.9, 127, *((-0.6, -1, -2.5, -100.2) if is_signed else ())
    )
    case.choose_opset()
    x = case.add_input((5, 7), distribution)
    case.add("Cast", x, to=np_dtype_to_tensor_dtype(target_dtype))


@register_family("many_elements", "Add Relu", kind="large", float32=1)
def build_large_tensor(case: CaseBuilder) -> None:
    """More elements than 65,535 workgroups of 64 threads cover."""
    x = case.add_input((1, 4_200_001), Uniform(-1, 1))
    case.add(case.op_type, *[x, x][: 2 if case.op_type == "Add" else 1])
