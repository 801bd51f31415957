"""NaN and -inf in maxima, the tail of Sigmoid, long sums, and int64 values above 2**53."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.compare import Tolerance
from hal.conformance.case import CaseData
from hal.conformance.cases.edge.registry import parse_case, register_cases
from hal.descriptors import Array

_LONG_SUM_TOLERANCE = Tolerance(relative=1e-4)
_LARGE_INTEGER = 2**53 + 1


@register_cases("ReduceMax ReduceMin", "nan", "float32 float16", ["rows", "columns", "all"])
def build_nan_reduction(operator: str, dtype: str, variant: str) -> CaseData:
    """Row i and column i have NaN at index i. The last of each has both infinities and no NaN."""
    x = np.where(np.eye(20), np.nan, np.arange(20)).astype(dtype)
    x[-1, -3:] = x[-3:, -1] = np.inf, -np.inf, 1
    x[0, 0] = 0
    axis = {"rows": 1, "columns": 0, "all": None}[variant]
    attributes = "" if axis is None else f"<axes = [{axis}]>"
    reduce = np.max if operator == "ReduceMax" else np.min
    node = f"y = {operator}{attributes}(x)"
    return parse_case(node, {"x": x}, lambda x: reduce(x, axis, keepdims=True))


@register_cases("MaxPool GlobalMaxPool", "nan", variants=["1d", "2d", "3d"])
def build_nan_pool(operator: str, dtype: str, variant: str) -> CaseData:
    rank = int(variant[0])
    windows = np.where(np.eye(16, 2**rank), np.nan, np.arange(2**rank))
    return _build_pool(operator, windows.astype(dtype), rank)


@register_cases("MaxPool GlobalMaxPool", "negative-infinity", variants=["1d", "2d", "3d"])
def build_negative_infinity_pool(operator: str, dtype: str, variant: str) -> CaseData:
    rank = int(variant[0])
    windows = np.where(np.eye(16, 2**rank), 3, -np.inf).astype(dtype)
    windows[-1, 0] = np.finfo(dtype).min
    return _build_pool(operator, windows, rank)


def _build_pool(operator: str, windows: Array, rank: int) -> CaseData:
    """Each row of `windows` becomes a channel that has the size of the kernel."""
    attributes = f"<kernel_shape = {[2] * rank}>" if operator == "MaxPool" else ""
    expected = windows.max(axis=1).reshape(1, -1, *[1] * rank)
    feed = {"x": windows.reshape(1, -1, *[2] * rank)}
    return parse_case(f"y = {operator}{attributes}(x)", feed, lambda x: expected)


@register_cases("MaxPool", "negative-infinity-padded")
def build_padded_pool(_: str, dtype: str) -> CaseData:
    node = "y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)"
    return parse_case(node, {"x": np.full((1, 16, 5, 5), -np.inf, dtype)}, lambda x: x)


@register_cases("Sigmoid", "tail", "float32 float64")
def build_sigmoid_tail(_: str, dtype: str) -> CaseData:
    return parse_case(
        "y = Sigmoid(x)",
        {"x": np.array([-80, -50, -30, -20, -17, -14, -10, 0, 10, 100], dtype)},
        lambda x: (1 / (1 + np.exp(-x.astype(np.float64)))).astype(dtype),
        tolerance=Tolerance(relative=1e-4),
    )


@register_cases("graph", "log-sigmoid")
def build_log_sigmoid(_: str, dtype: str) -> CaseData:
    return parse_case(
        "probability = Sigmoid(x) y = Log(probability)",
        {"x": np.array([-80, -30, -20, -17, -16, -14, 0, 100], dtype)},
        lambda x: -np.logaddexp(0, -x),
        tolerance=Tolerance(absolute=1e-3),
    )


_SUMS: dict[str, Callable[[Array, Any], Array]] = {
    "ReduceL1": lambda x, axes: np.abs(x).sum(axes),
    "ReduceL2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "ReduceMean": lambda x, axes: x.mean(axes),
    "ReduceSum": lambda x, axes: x.sum(axes),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
}
_LONG_SHAPES = {
    "all": ([(1500, 2000)], (0, 1)),
    "columns": ([(1_000_000, 2)], (0,)),
    "dynamic": ([(2, 5), (2, 1_000_000)], (1,)),
}


@register_cases(" ".join(_SUMS), "long-sum", variants=list(_LONG_SHAPES))
def build_long_sum(operator: str, dtype: str, variant: str) -> CaseData:
    """The rounding errors of equal terms do not cancel."""
    shapes, axes = _LONG_SHAPES[variant]
    return parse_case(
        f"y = {operator}<keepdims = 0>(x, axes)",
        [{"x": np.full(shape, 0.3, dtype)} for shape in shapes],
        lambda x: _SUMS[operator](x.astype(np.float64), axes).astype(dtype),
        constants={"axes": np.array(axes, np.int64)},
        opset=18,
        tolerance=_LONG_SUM_TOLERANCE,
    )


@register_cases("GlobalAveragePool", "long-sum")
def build_long_pool(operator: str, dtype: str) -> CaseData:
    feed = {"x": np.full((1, 2, 1000, 1000), 0.3, dtype)}
    node = f"y = {operator}(x)"
    return parse_case(node, feed, lambda x: x[..., :1, :1], tolerance=_LONG_SUM_TOLERANCE)


@register_cases("CumSum", "long-sum")
def build_long_cumulative_sum(_: str, dtype: str) -> CaseData:
    return parse_case(
        "y = CumSum(x, axis)",
        {"x": np.full(200_000, 0.3, dtype)},
        lambda x: (np.arange(1, x.size + 1) * float(x[0])).astype(dtype),
        constants={"axis": np.int64(0)},
        tolerance=_LONG_SUM_TOLERANCE,
    )


@register_cases("Pow", "large-integers", "int64", ["input", "constant"])
def build_integer_power(_: str, dtype: str, variant: str) -> CaseData:
    pairs = [(3, 39), (7, 21), (-3, 39), (_LARGE_INTEGER, 1), (2, 62), (0, 0), (-1, 1001)]
    bases, exponents = np.array(pairs, dtype).T.copy()
    expected = np.array([base**exponent for base, exponent in pairs], dtype)
    feed = {"x": bases}
    constants: dict[str, Array] = {}
    (feed if variant == "input" else constants)["exponent"] = exponents
    return parse_case("y = Pow(x, exponent)", feed, lambda **_: expected, constants=constants)


_INTEGER_REDUCTIONS: dict[str, tuple[list[int], Callable[[list[int]], int]]] = {
    "ReduceL1": ([-_LARGE_INTEGER, 2, 2**60], lambda row: sum(map(abs, row))),
    "ReduceMax": ([_LARGE_INTEGER - 1, _LARGE_INTEGER, 2**31], max),
    "ReduceMean": ([2**60 + 1, 2**60 + 3, 2**60 + 5], lambda row: sum(row) // len(row)),
    "ReduceMin": ([_LARGE_INTEGER + 1, _LARGE_INTEGER, 2**62], min),
    "ReduceProd": ([3**13, -(3**13), 3**13], math.prod),
    "ReduceSum": ([_LARGE_INTEGER, -4, 2**60], sum),
    "ReduceSumSquare": ([2**31 - 1, 2, -6], lambda row: sum(x * x for x in row)),
}


@register_cases(" ".join(_INTEGER_REDUCTIONS), "large-integers", "int64")
def build_integer_reduction(operator: str, dtype: str) -> CaseData:
    row, reduce = _INTEGER_REDUCTIONS[operator]
    return parse_case(
        f"y = {operator}<keepdims = 0>(x, axes)",
        {"x": np.array([row, row[::-1]], dtype)},
        lambda x: np.full(2, reduce(row), dtype),
        constants={"axes": np.array([1], np.int64)},
        opset=18,
    )


_INTEGER_NODES: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "Add": ("Add(a, b)", lambda a, b: a + b),
    "Div": ("Div(a, b)", lambda a, b: a // b),
    "Max": ("Max(a, b)", max),
    "Min": ("Min(a, b)", min),
    "Mod": ("Mod<fmod = 1>(a, b)", lambda a, b: a % b),
    "Sub": ("Sub(a, b)", lambda a, b: a - b),
}


@register_cases(" ".join(_INTEGER_NODES), "large-integers", "int64")
def build_integer_arithmetic(operator: str, dtype: str) -> CaseData:
    node, compute = _INTEGER_NODES[operator]
    left, right = [_LARGE_INTEGER, 2**61 + 1, 2**31, 1], [_LARGE_INTEGER - 1, 7, 1, 2**31]
    feed = {"a": np.array(left, dtype), "b": np.array(right, dtype)}
    return parse_case(f"y = {node}", feed, lambda **_: np.array([*map(compute, left, right)]))


@register_cases("Range", "large-integers", "int64")
def build_integer_range(_: str, dtype: str) -> CaseData:
    bounds = {"start": 0, "limit": 2 * _LARGE_INTEGER + 1, "delta": _LARGE_INTEGER}
    feed = {name: np.array(value, dtype) for name, value in bounds.items()}
    expected = np.array(range(*bounds.values()), dtype)
    return parse_case("y = Range(start, limit, delta)", feed, lambda **_: expected)


@register_cases("Einsum", "large-integers", "int64")
def build_integer_einsum(_: str, dtype: str) -> CaseData:
    feed = {"x": np.array([[_LARGE_INTEGER, 2], [1, 2**60]], dtype)}
    return parse_case('y = Einsum<equation = "ij->i">(x)', feed, lambda x: x.sum(axis=1))
