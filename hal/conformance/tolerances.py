"""Compares a backend's outputs with the expected ones, with tolerances by operator and dtype."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from hal.compare import Tolerance, compare_values
from hal.conformance.case import CaseData, RunOutputs
from hal.descriptors import get_integer_range
from hal.errors import BackendError


def _parse_op_types(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT_OPS = _parse_op_types("""
    Abs And ArgMax ArgMin BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike
    Ceil CenterCropPad Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Equal
    Expand EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool Greater GreaterOrEqual
    Hardmax Identity IsInf IsNaN Less LessOrEqual Max MaxPool MaxUnpool Min Neg NonZero Not OneHot
    Or Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Round Shape Sign Size Slice SpaceToDepth
    Split Squeeze ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Where Xor
""")
_SINGLE_ROUNDING_OPS = _parse_op_types(
    "Add DequantizeLinear Div LeakyRelu Mul PRelu Reciprocal Sqrt Sub"
)
_ELEMENTARY_FUNCTION_OPS = _parse_op_types("""
    Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Expm1 Gelu HardSigmoid HardSwish Log
    Log1p Mish Mod Pow Selu Shrink Sigmoid Sin Sinh Softplus Softsign Swish Tan Tanh
""")
_REQUANTIZING_OPS = _parse_op_types(
    "DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear Resize"
)

# For each dtype: operators that round once, elementary functions, and those that accumulate terms.
_TOLERANCES = {
    "float64": (
        Tolerance(relative=1e-15),
        Tolerance(relative=1e-11, absolute=1e-12),
        Tolerance(of_largest=1e-11, absolute=1e-13),
    ),
    "float32": (
        Tolerance(relative=5e-7),
        Tolerance(relative=2e-5, absolute=2e-6),
        Tolerance(of_largest=5e-5, absolute=5e-7),
    ),
    "float16": (
        Tolerance(relative=2e-3, absolute=6.2e-5),  # Subnormals may be flushed to zero.
        Tolerance(relative=4e-3, absolute=1e-3),
        Tolerance(of_largest=8e-3, absolute=5e-4),
    ),
    "bfloat16": (
        Tolerance(relative=1.6e-2),
        Tolerance(relative=3.2e-2, absolute=8e-3),
        Tolerance(of_largest=6.4e-2, absolute=4e-3),
    ),
}
FLOAT16_TOLERANCE = _TOLERANCES["float16"][2]

_MAX_OFF_BY_ONE_FRACTION = 0.35
"""Rounding modes differ on ties, at most a quarter of the elements. Truncation differs on half."""
_MIN_ELEMENTS_FOR_FRACTION = 200


def _get_operator_tolerance(op_types: Sequence[str], dtype: np.dtype[Any]) -> Tolerance:
    """Return the tolerance for an output of `dtype`, in a graph of `op_types`."""
    inexact_ops = [name for name in op_types if name not in _EXACT_OPS]
    if get_integer_range(dtype) and dtype.itemsize <= 2:
        return Tolerance(absolute=sum(name in _REQUANTIZING_OPS for name in inexact_ops))
    if not inexact_ops or dtype.name not in _TOLERANCES:
        return Tolerance()
    single_rounding, elementary, accumulating = _TOLERANCES[dtype.name]
    only_op = inexact_ops[0] if len(inexact_ops) == 1 else None
    if only_op in _SINGLE_ROUNDING_OPS:
        return single_rounding
    return elementary if only_op in _ELEMENTARY_FUNCTION_OPS else accumulating


def check_outputs(case: CaseData, runs: RunOutputs) -> None:
    """Raise `BackendError` unless `runs` has the expected outputs for each feed of `case`."""
    op_types = list(_iter_op_types(case.model.graph))
    names = [output.name for output in case.model.graph.output]
    for run_number, outputs in enumerate(zip(runs, case.compute_expected(), strict=True), 1):
        for name, actual, expected in zip(names, *outputs, strict=True):
            if mismatch := _describe_mismatch(case, op_types, actual, expected):
                raise BackendError(f"output {name!r} of run {run_number}: {mismatch}")


def _describe_mismatch(
    case: CaseData, op_types: list[str], actual: Any, expected: Any
) -> str | None:
    sample = expected[0] if isinstance(expected, list) and expected else expected
    dtype = np.asarray(sample).dtype
    tolerance = operator_tolerance = _get_operator_tolerance(op_types, dtype)
    if case.tolerance and not case.onnx_outputs:
        tolerance = case.tolerance
    elif case.tolerance and operator_tolerance != Tolerance() and not get_integer_range(dtype):
        # Some of onnx's values are literals with four digits, so use the looser tolerance.
        onnx_tolerance = dict(case.tolerance)
        tolerance = Tolerance(
            **{field: max(value, onnx_tolerance[field]) for field, value in operator_tolerance}
        )
    difference = compare_values(actual, expected, tolerance)
    if not difference.ok:
        return f"{difference}{_describe_worst_element(actual, expected)}"
    allows_one_step = get_integer_range(dtype) and tolerance.absolute == 1
    if allows_one_step and difference.count >= _MIN_ELEMENTS_FOR_FRACTION:
        fraction = np.mean(actual != expected)
        if fraction > _MAX_OFF_BY_ONE_FRACTION:
            return f"{fraction:.0%} of the elements are off by one: it does not round to nearest"
    return None


def _describe_worst_element(actual: Any, expected: Any) -> str:
    """Return the index and values of the largest error, or "" if the arrays are not comparable."""
    are_real_arrays = all(
        isinstance(a, np.ndarray) and a.dtype.kind not in "OUc" for a in (actual, expected)
    )
    if not are_real_arrays or actual.shape != expected.shape or not actual.size:
        return ""
    with np.errstate(all="ignore"):
        actual_float, expected_float = actual.astype(np.float64), expected.astype(np.float64)
        is_equal = (actual == expected) | (np.isnan(actual_float) & np.isnan(expected_float))
        error = np.where(
            is_equal, -1, np.abs(actual_float - expected_float) / (1 + np.abs(expected_float))
        )
    index = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))  # NaN is largest.
    return f"; at {list(index)} expected {expected[index]!s}, got {actual[index]!s}"


def _iter_op_types(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _iter_op_types(attribute.g)
