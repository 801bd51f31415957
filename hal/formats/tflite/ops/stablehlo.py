"""StableHLO's gather, scatter, pad and reduce_window, which PyTorch and JAX models contain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from hal.errors import DeclineError
from hal.formats.tflite.context import OperatorContext, normalize_axis, register_converter
from hal.formats.tflite.emitter import Emitter, get_shape


class _Reducer(NamedTuple):
    """The ONNX equivalents of a binary operator."""

    scatter_reduction: str
    reduce_op: str
    elementwise_op: str


_REDUCERS = {
    "ADD": _Reducer("add", "ReduceSum", "Add"),
    **dict.fromkeys(("MUL", "MULTIPLY"), _Reducer("mul", "ReduceProd", "Mul")),
    **dict.fromkeys(("MAXIMUM", "LOGICAL_OR"), _Reducer("max", "ReduceMax", "Max")),
    **dict.fromkeys(("MINIMUM", "LOGICAL_AND"), _Reducer("min", "ReduceMin", "Min")),
}


def _get_reducer(op: OperatorContext) -> _Reducer | None:
    """Return the operator in `op`'s region, or None for an empty one, which keeps the new value."""
    (subgraph_index,) = op.operator.subgraph_indices
    operators = op.scope.session.get_subgraph(subgraph_index).operators
    if not operators:
        return None
    reducer = _REDUCERS.get(operators[0].type.removeprefix("STABLEHLO_"))
    if reducer is None or len(operators) > 1:
        raise DeclineError(f"its region must be one operator out of {', '.join(_REDUCERS)}")
    return reducer


def _get_list_option(op: OperatorContext, name: str) -> list[int]:
    return list(op.options[name] or ())


def _get_widened_input(op: OperatorContext, index: int) -> Value:
    return op.emit.widen_integers(op.get_raw(index))


def _get_scalar_input(op: OperatorContext, index: int) -> Value:
    return op.emit.reshape(_get_widened_input(op, index), [])


def _compute_window_starts(op: OperatorContext, axes: list[int], window: list[int]) -> Value:
    """Return each window's start on the leading axes, up to the last indexed or partial one."""
    emit, starts, rank = op.emit, op.get_int64(1), op[1].rank
    vector_axis = normalize_axis(op.options["index_vector_dim"], rank + 1)
    if vector_axis == rank:
        starts = emit("Unsqueeze", starts, [-1])
    else:
        perm = [*range(vector_axis), *range(vector_axis + 1, rank), vector_axis]
        starts = emit.transpose(starts, perm)
    sizes = enumerate(zip(window, op[0].shape, strict=True))
    partial_axes = [axis for axis, (window_size, size) in sizes if window_size != size]
    leading_axes = list(range(1 + max(0, *axes, *partial_axes)))
    if axes == leading_axes:
        return starts
    columns = [axes.index(axis) if axis in axes else 0 for axis in leading_axes]
    return emit("Mul", emit("Gather", starts, columns, axis=-1), [a in axes for a in leading_axes])


def _expand_window_indices(emit: Emitter, starts: Value, window: list[int]) -> Value:
    """Return the indices in each window, with the shape [*batch, *window, index depth]."""
    emit.state.memory_budget.consume(8 * len(window) * math.prod(window))
    grid = np.moveaxis(np.indices(window, np.int64), 0, -1)
    return emit("Add", emit("Unsqueeze", starts, range(-1 - len(window), -1)), grid)


def _get_batch_rank_and_depth(starts: Value) -> tuple[int, int]:
    """Return the number of batch axes of `starts`, and the length of its index vectors."""
    *batch_shape, depth = get_shape(starts) or (None,)
    if depth is None:
        raise DeclineError("its index vectors must have a static length")
    return len(batch_shape), depth


@register_converter("STABLEHLO_GATHER")
def _convert_gather(op: OperatorContext) -> None:
    """The start of a window that extends past the input is clamped."""
    emit, x, window = op.emit, op.get_raw(0), _get_list_option(op, "slice_sizes")
    starts = _compute_window_starts(op, _get_list_option(op, "start_index_map"), window)
    batch_rank, depth = _get_batch_rank_and_depth(starts)
    max_starts = emit("Sub", emit.get_dims(x, 0, depth), window[:depth])
    starts = emit("Max", emit("Min", starts, max_starts), 0)
    result = emit("GatherND", x, _expand_window_indices(emit, starts, window[:depth]))
    if collapsed_axes := _get_list_option(op, "collapsed_slice_dims"):
        result = emit("Squeeze", result, [batch_rank + axis for axis in collapsed_axes])
    window_axes = _get_list_option(op, "offset_dims")
    batch_axes = [axis for axis in range(batch_rank + len(window_axes)) if axis not in window_axes]
    op.set_output(emit.transpose(result, np.argsort(batch_axes + window_axes).tolist()))


@register_converter("STABLEHLO_SCATTER")
def _convert_scatter(op: OperatorContext) -> None:
    """Out-of-bounds updates are dropped."""
    emit, x, reducer = op.emit, _get_widened_input(op, 0), _get_reducer(op)
    window_axes = _get_list_option(op, "update_window_dims")
    batch_axes = [axis for axis in range(op[2].rank) if axis not in window_axes]
    window = [size for axis in window_axes if (size := op[2].shape[axis]) is not None]
    if len(window) < len(window_axes):
        raise DeclineError("its update window must have a static shape")
    for axis in _get_list_option(op, "inserted_window_dims"):
        window.insert(axis, 1)
    starts = _compute_window_starts(
        op, _get_list_option(op, "scatter_dims_to_operand_dims"), window
    )
    _, depth = _get_batch_rank_and_depth(starts)
    indices = emit.reshape(_expand_window_indices(emit, starts, window[:depth]), [-1, depth])
    updates = emit.transpose(_get_widened_input(op, 2), batch_axes + window_axes)
    updates = emit.reshape(updates, [-1, *window[depth:]])
    margins = emit("Min", emit("Add", indices, 1), emit("Sub", emit.get_dims(x, 0, depth), indices))
    is_in_bounds = emit("Greater", emit("ReduceMin", margins, [1], keepdims=0), 0)
    indices, updates = (emit("Compress", v, is_in_bounds, axis=0) for v in (indices, updates))
    reduction = reducer and reducer.scatter_reduction
    op.set_output(emit("ScatterND", x, indices, updates, reduction=reduction))


def _pad_and_dilate(
    op: OperatorContext,
    pad_value: Value,
    low: Sequence[int],
    high: Sequence[int],
    interior: Sequence[int],
) -> Value:
    """Pad input 0 at its edges and between its elements. Negative edge padding crops."""
    emit, x, rank = op.emit, _get_widened_input(op, 0), op[0].rank
    if not len(low) == len(high) == len(interior) == rank or min(interior, default=0) < 0:
        raise ValueError(f"its paddings must have {rank} entries, and interior ones must be >= 0")
    for axis, gap in enumerate(interior):
        if gap:
            shape = emit(
                "Mul", emit.get_dims(x), [gap + 1 if a == axis else 1 for a in range(rank)]
            )
            pads = [gap if index == rank + axis + 2 else 0 for index in range(2 * rank + 2)]
            x = emit.reshape(emit("Pad", emit("Unsqueeze", x, [axis + 1]), pads, pad_value), shape)
            x = emit.slice_axis(x, axis, 0, -gap)
    return emit("Pad", x, [*low, *high], pad_value) if any((*low, *high)) else x


@register_converter("STABLEHLO_PAD")
def _convert_pad(op: OperatorContext) -> None:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    paddings = (_get_list_option(op, name) for name in names)
    op.set_output(_pad_and_dilate(op, _get_scalar_input(op, 1), *paddings))


@register_converter("DILATE")
def _convert_dilate(op: OperatorContext) -> None:
    interior = [dilation - 1 for dilation in op.get_int_list(1, "dilations")]
    zeros = [0] * len(interior)
    op.set_output(_pad_and_dilate(op, _get_scalar_input(op, 2), zeros, zeros, interior))


@register_converter("STABLEHLO_REDUCE_WINDOW")
def _convert_reduce_window(op: OperatorContext) -> None:
    """The reduction is separable, so the window is reduced along one axis at a time."""
    emit, rank, reducer, initial = op.emit, op[0].rank, _get_reducer(op), _get_scalar_input(op, 1)
    if reducer is None:
        raise ValueError("its body subgraph has no operator")
    names = ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    *geometry, base_dilations = (_get_list_option(op, name) or [1] * rank for name in names)
    pads = _get_list_option(op, "padding") or [0] * (2 * rank)
    x = _pad_and_dilate(op, initial, pads[::2], pads[1::2], [base - 1 for base in base_dilations])
    for axis, (width, stride, dilation) in enumerate(zip(*geometry, strict=True)):
        if min(width, stride, dilation) < 1:
            raise ValueError(f"window size, stride and dilation of axis {axis} must be positive")
        if (width, stride) != (1, 1):
            emit.state.memory_budget.consume(8 * width)
            size = emit.reshape(emit.get_dims(x, axis, axis + 1), [])
            end = emit("Sub", size, (width - 1) * dilation)
            starts = emit("Unsqueeze", emit("Range", np.array(0, np.int64), end, stride), [1])
            windows = emit("Gather", x, emit("Add", starts, np.arange(width) * dilation), axis=axis)
            x = emit(reducer.reduce_op, windows, [axis + 1], keepdims=0)
    op.set_output(emit(reducer.elementwise_op, x, initial))
