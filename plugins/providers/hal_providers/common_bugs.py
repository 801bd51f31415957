"""Bugs that more than one provider has, and the record that describes a bug."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hal.plugin import Mapper, Op, is_float
from hal_cpu.ort.dataflow import get_reduced_axes, get_static_sizes
from hal_cpu.ort.optimizers.matching import get_size
from hal_providers.rewrites import flatten_softmax, guard_nonfinite, needs_nonfinite_guard

SUM_TYPES = ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceMean", "ReduceSum", "ReduceSumSquare")


class KnownBug(NamedTuple):
    """An operator form that a provider accepts, and then fails on or computes incorrectly."""

    op_types: tuple[str, ...]
    applies: Callable[[Op], Any]
    description: str
    """Completes "the X provider ...", with {} for the operator's type."""
    rewrite: Callable[[Op, Mapper], Any] | None = None
    domain: str = ""


def count_float_summands(op: Op) -> int | None:
    """Return the number of floats summed for one output element, or None if it is dynamic."""
    x = op.inputs[0]
    if op.quantized or x.dtype is None or not is_float(x.dtype):
        return 0
    if list(op.attrs.get("axes", ())) == [-1]:  # normalizations, whose input often has no shape
        return get_size(x.value, -1)
    sizes: Any = get_static_sizes(x.value)
    if op.type == "CumSum":
        axes = None if (axis := op.inputs[1].constant) is None else axis.ravel().tolist()
    else:
        axes = get_reduced_axes(op.node)
    if sizes is None or axes is None or any(sizes[axis] is None for axis in axes):
        return None
    return int(math.prod(sizes[axis] for axis in axes))


def _infer_rank(value: Any, depth: int = 6) -> int | None:
    """Return the rank of `value`, derived from up to `depth` levels of producers, or None.

    Before opset 14, shape inference loses the rank at a Reshape to computed sizes.
    """
    if value.shape is not None:
        return len(value.shape)
    if not depth or (node := value.producer()) is None:
        return None
    if node.op_type == "Transpose":
        return len(node.attributes.get_ints("perm", ())) or None
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "Where", "MatMul"):
        return None
    ranks: list[Any] = [_infer_rank(operand, depth - 1) for operand in node.inputs]
    is_known = None not in ranks and (node.op_type != "MatMul" or min(ranks) > 1)
    return max(ranks) if is_known else None


def _spans_several_axes(op: Op) -> bool:
    rank = _infer_rank(op.inputs[0].value) or 0
    return op.opset < 13 and op.attrs["axis"] not in (-1, rank - 1)


COMMON_BUGS = (
    KnownBug(
        ("DequantizeLinear",),
        lambda op: op.outputs[0].dtype != op.inputs[1].dtype,
        "has no {} whose output type differs from the type of its scale",
    ),
    KnownBug(("ReduceLogSumExp",), lambda op: True, "overflows in {}"),
    KnownBug(
        ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"),
        lambda op: op.attrs.get("noop_with_empty_axes"),
        "skips all of {} with noop_with_empty_axes",
    ),
    KnownBug(("Softmax",), _spans_several_axes, "fails on {} over several axes", flatten_softmax),
    KnownBug(
        ("GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"),
        needs_nonfinite_guard,
        "drops NaN or -inf in {}",
        guard_nonfinite,
    ),
)
"""WebGPU and OpenVINO both have these."""
