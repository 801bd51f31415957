"""Operators along axes: reductions, Softmax, LogSoftmax, Hardmax, CumSum and TopK."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from hal.conformance.case_builder import DYNAMIC, CaseBuilder, Shape
from hal.conformance.cases.family import register_family
from hal.conformance.distributions import Distribution, Normal, Permutation, Uniform
from hal.descriptors import is_float

_SHAPES_AND_AXES: tuple[tuple[Shape, list[int] | None], ...] = (
    ((3, 5, 7), [-1]),
    ((DYNAMIC, 9, 7, 5), [2, 3]),
    ((4, 5, 6), [0, 2]),
    ((3, 4, 5), None),
    ((3, 1031), [1]),
    ((259, 7), [0]),
    ((2, 1, 3, 4, 5), [-2, 1]),
    ((0, 4), [1]),
)
_LONG_AXIS_SIZE = 70_001
"""Exceeds the 65,535 iterations after which some drivers silently terminate a loop."""


def add_reduction(
    case: CaseBuilder, x: ir.Value, axes: list[int] | None, **attributes: int | None
) -> ir.Value:
    """Add the reduction `case.op_type`, with `axes` as an attribute or an input, by opset."""
    if case.opset < (13 if case.op_type == "ReduceSum" else 18):
        return case.add(case.op_type, x, axes=axes, **attributes)
    return case.add(
        case.op_type, x, None if axes is None else case.constant(axes, np.int64), **attributes
    )


def _get_distribution(case: CaseBuilder) -> Distribution | None:
    if case.op_type == "ReduceProd":
        return Uniform(0.9, 1.1) if is_float(case.dtype) else Permutation(1, 1, 1, -1, 2)
    return (
        Uniform(0.1 if case.op_type == "ReduceLogSum" else -2, 3) if is_float(case.dtype) else None
    )


@register_family(
    "reduction", "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", float32=8
)
@register_family(
    "reduction", "ReduceMax ReduceMin ReduceProd ReduceSum", float32=8, float16=1, int32=2, int64=1
)
@register_family("reduction", "ReduceMean", float32=16, float16=2, float64=1)
def build_reduction(case: CaseBuilder) -> None:
    case.choose_opset()
    shape, axes = _SHAPES_AND_AXES[case.index % len(_SHAPES_AND_AXES)]
    x = case.add_input(shape, _get_distribution(case))
    add_reduction(case, x, axes, keepdims=case.choose(None, 0))


@register_family(
    "no_axes", "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", float32=1
)
@register_family("no_axes", "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum", float32=1)
def build_reduction_without_axes(case: CaseBuilder) -> None:
    x = case.add_input((3, 4), _get_distribution(case))
    add_reduction(case, x, case.choose(None, []), noop_with_empty_axes=1)


@register_family("empty_set", "ReduceMax ReduceMin ReduceProd ReduceSum", kind="special", float32=1)
def build_empty_reduction(case: CaseBuilder) -> None:
    add_reduction(case, case.add_input((2, 0, 3)), [1], keepdims=case.choose(0, 1))


@register_family("far_from_zero", "ReduceLogSumExp ReduceMax", kind="special", float32=2)
def build_large_magnitude_reduction(case: CaseBuilder) -> None:
    x = case.add_input((3, 9), Uniform(*case.choose((500, 600), (-600, -500))))
    add_reduction(case, x, [1])


@register_family("long_reduction", "ReduceMax ReduceMean ReduceSum", kind="large", float32=1)
def build_long_reduction(case: CaseBuilder) -> None:
    x = case.add_input(
        (2, _LONG_AXIS_SIZE),
        lambda rng, shape: rng.random(shape) + np.arange(_LONG_AXIS_SIZE) / _LONG_AXIS_SIZE,
    )
    add_reduction(case, x, [1])


@register_family("arg_extreme", "ArgMax ArgMin", float32=8, int32=2, uint8=1)
def build_arg_reduction(case: CaseBuilder) -> None:
    """The input has ties, which `select_last_index` resolves."""
    case.choose_opset(12)
    shape, axes = _SHAPES_AND_AXES[case.index]
    x = case.add_input(shape, Permutation(*range(11)))
    case.add(
        case.op_type,
        x,
        axis=axes and axes[0],
        keepdims=case.choose(None, 0),
        select_last_index=case.choose(None, 1),
    )


@register_family("softmax", "LogSoftmax Softmax", float32=16, float16=2, float64=1)
@register_family("softmax", "Hardmax", float32=4)
def build_softmax(case: CaseBuilder) -> None:
    case.choose_opset()
    shape, axes = _SHAPES_AND_AXES[case.index % len(_SHAPES_AND_AXES)]
    case.add(case.op_type, case.add_input(shape, Normal(3)), axis=axes and axes[0])


@register_family("extreme_logits", "LogSoftmax Softmax", kind="special", float32=3)
def build_extreme_logits(case: CaseBuilder) -> None:
    """Logits that overflow a naive exp, and the -inf of an attention mask."""
    mean, mask_value = case.choose((1000, 0), (-1000, 0), (0, -math.inf))
    mask = np.where(np.arange(13) % 3 == 0, mask_value, 0)
    x = case.add_input((4, 13), lambda rng, shape: rng.normal(mean, 2, shape) + mask)
    case.add(case.op_type, x)


@register_family("long_softmax", "Softmax", kind="large", float32=1)
def build_long_softmax(case: CaseBuilder) -> None:
    x = case.add_input(
        (1, _LONG_AXIS_SIZE),
        lambda rng, shape: rng.normal(0, 2, shape) + np.arange(_LONG_AXIS_SIZE) / 9e3,
    )
    case.add(case.op_type, x)


@register_family("cumulative", "CumSum", float32=6, int32=2, int64=1)
def build_cumulative_sum(case: CaseBuilder) -> None:
    case.opset = 14
    shape, axes = _SHAPES_AND_AXES[case.index]
    axis = case.constant(axes[0] if axes else 0)
    x = case.add_input(shape, _get_distribution(case))
    case.add(case.op_type, x, axis, exclusive=case.choose(None, 1), reverse=case.choose(None, 1))


@register_family("top_k", "TopK", float32=6, int32=1)
def build_top_k(case: CaseBuilder) -> None:
    """The input has ties, in which the lower index ranks first. `sorted=0` only with k = 1."""
    shape, axes = _SHAPES_AND_AXES[case.index]
    k = case.choose(1, 3, 3)
    x, sorted_flag = case.add_input(shape, Permutation(*range(23))), 0 if k == 1 else None
    case.add_multi_output(
        "TopK",
        2,
        x,
        case.constant([k]),
        axis=axes and axes[0],
        largest=case.choose(None, 0),
        sorted=sorted_flag,
    )
