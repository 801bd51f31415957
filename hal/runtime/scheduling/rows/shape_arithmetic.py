"""Evaluates the small tensors from which exporters compute shapes, and tracks index ranges."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.runtime.scheduling.rows import sizes
from hal.runtime.scheduling.rows.sizes import BATCH, MINUS_ONE, ONE, ZERO, Size, create_unknown
from hal.runtime.scheduling.rows.values import (
    MAX_ELEMENT_COUNT,
    ROW_COORDINATES,
    ROW_INDEX,
    AbstractValue,
    IndexRange,
    NodeContext,
    RowDependenceError,
    convert_numbers,
    convert_to_integers,
    create_elements,
)

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_COPYING_OPERATORS = {
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Tile"
}  # fmt: skip


def _compare_less(left: Size, right: Size) -> Size:
    if left.constant is not None and right.constant is not None:
        return Size(int(left.constant < right.constant))
    left_bound, right_bound = sizes.get_lower_bound(left), sizes.get_lower_bound(right)
    if left.constant is not None and right_bound is not None and left.constant < right_bound:
        return ONE
    if right.constant is not None and left_bound is not None and left_bound >= right.constant:
        return ZERO
    return create_unknown(left, right)


def _compare_equal(left: Size, right: Size) -> Size:
    if left == right and not left.is_unknown:
        return ONE
    is_different = ONE in (_compare_less(left, right), _compare_less(right, left))
    return ZERO if is_different else create_unknown(left, right)


def _select_size(condition: Size, if_true: Size, if_false: Size) -> Size:
    if condition.constant is not None:
        return if_true if condition.constant else if_false
    return create_unknown(condition, if_true, if_false)


def _compute_maximum(left: Size, right: Size) -> Size:
    if _compare_less(left, right) == ZERO or _compare_equal(left, right) == ONE:
        return left
    return right if _compare_less(right, left) == ZERO else create_unknown(left, right)


def _compute_remainder(left: Size, right: Size) -> Size:
    if left.constant is not None and left.constant >= 0 and (right.constant or 0) > 0:
        return Size(left.constant % right.coefficient)
    return create_unknown(left, right)


_LOGIC: dict[str, Callable[..., Size]] = {
    "Equal": _compare_equal,
    "Less": _compare_less,
    "Greater": lambda left, right: _compare_less(right, left),
    "Not": lambda operand: _select_size(operand, ZERO, ONE),
    "Where": _select_size,
}
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": sizes.add,
    "Sub": sizes.subtract,
    "Mul": sizes.multiply,
    "Div": sizes.divide,
    "Mod": _compute_remainder,
    "Max": _compute_maximum,
    "Neg": lambda operand: sizes.multiply(operand, MINUS_ONE),
    "Abs": lambda operand: operand if operand.is_nonnegative else create_unknown(operand),
}
_UNTRACKED_ARITHMETIC = {*_ARITHMETIC, "Min", "Floor", "Ceil", "Sqrt", "Pow", "Reciprocal"}


def _cast_size(size: Size, dtype: ir.DataType | None) -> Size:
    is_exact = size in (ZERO, ONE) or (dtype in _INDEX_TYPES and abs(size.coefficient) < 2**31)
    return size if is_exact or dtype == ir.DataType.INT64 else create_unknown(size)


def _slice_elements(context: NodeContext, data: Array) -> Any:
    starts, ends = context.get_constants(1, "starts"), context.get_constants(2, "ends")
    axes = context.get_constants(3, "axes", range(len(starts)))
    steps = context.get_constants(4, default=[1] * len(starts))
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # ONNX clamps a start before the axis to 0, where Python gives an empty reversed slice.
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def _evaluate_elements(context: NodeContext, operands: list[Array]) -> Any:
    op_type, data, dtype = context.node.op_type, operands[0], context.node.outputs[0].dtype
    function = _LOGIC.get(op_type) or (_ARITHMETIC.get(op_type) if dtype in _INDEX_TYPES else None)
    if function or op_type in _UNTRACKED_ARITHMETIC:
        return np.frompyfunc(function or create_unknown, len(operands), 1)(*operands)
    match op_type:
        case "Identity":
            return data
        case "Cast":
            return np.frompyfunc(lambda size: _cast_size(size, dtype), 1, 1)(data)
        case "Concat":
            return np.concatenate(operands, context.get_attribute("axis"))
        case "Gather":
            indices = np.array(convert_to_integers(operands[1].flat), np.int64)
            return data.take(indices.reshape(operands[1].shape), context.get_attribute("axis", 0))
        case "Slice":
            return _slice_elements(context, data)
        case "Reshape" if 0 not in (shape := context.get_constants(1, "shape")):
            return data.reshape(shape)
        case "Transpose":
            return data.transpose(context.get_attribute("perm"))
        case "Unsqueeze":
            return np.expand_dims(data, context.get_constants(1, "axes"))
        case "Squeeze":
            return data.squeeze(tuple(context.get_constants(1, "axes", ())) or None)
        case "ReduceProd" if data.ndim == 1 and dtype in _INDEX_TYPES:
            product = sizes.multiply_all(data)
            if not context.get_attribute("noop_with_empty_axes"):
                return [product] if context.get_attribute("keepdims", 1) else product
        case "ConstantOfShape" if data.size <= 1:
            shape, fill = context.get_constants(0), context.get_attribute("value")
            if sum(shape) <= MAX_ELEMENT_COUNT:
                fill_size = ZERO if fill is None else convert_numbers(fill.numpy()).item()
                return np.full(shape, fill_size, object)
    return None


def fold_elements(context: NodeContext) -> list[AbstractValue] | None:
    """Return a node's outputs if its inputs' elements determine theirs, or else None."""
    node = context.node
    operands = [value.elements for value in context.inputs if value is not None]
    known_operands = [operand for operand in operands if operand is not None]
    if node.domain or not operands or len(known_operands) < len(operands):
        return None
    if "broadcast" in node.attributes:  # before opset 7, which broadcasts differently
        return None
    try:
        if node.op_type == "Split":
            data, axis = known_operands[0], context.get_attribute("axis", 0)
            offsets = np.cumsum(context.get_constants(1, "split", ()))[:-1]
            parts = np.split(data, offsets if offsets.size else len(node.outputs), axis)
            return [create_elements(part) for part in parts]
        result = _evaluate_elements(context, known_operands)
    except (RowDependenceError, ValueError, IndexError, TypeError):  # not constant, or invalid
        return None
    if result is None or np.size(result) > MAX_ELEMENT_COUNT:
        return None
    return [create_elements(result)]


def _get_scalar(value: AbstractValue) -> Size | None:
    elements = value.elements
    return elements.item() if elements is not None and elements.size == 1 else None


def _combine_index_ranges(
    op_type: str, indices: IndexRange | None, other: AbstractValue
) -> IndexRange | None:
    if indices is None or indices.is_first_column:
        return None
    scalar = _get_scalar(other)
    if op_type == "Mul":
        if indices == ROW_INDEX and scalar and scalar.is_nonnegative:
            return IndexRange(ONE, scalar)
    elif scalar == ZERO:
        return indices
    elif indices.bound == ONE and other.indices and not other.depends_on_position:
        return IndexRange(other.indices.bound, indices.row_stride)
    return None


def infer_index_range(context: NodeContext) -> IndexRange | None:
    """Track the indices of `data[arange(batch_size), columns]`, in which each row reads itself."""
    node, inputs = context.node, [value for value in context.inputs if value is not None]
    if node.domain or node.outputs[0].dtype not in _INDEX_TYPES:
        return None
    if node.op_type == "Range":
        start, limit, step = map(_get_scalar, inputs)
        if (start, step) == (ZERO, ONE) and limit and limit.is_nonnegative:
            return ROW_INDEX if limit == BATCH else IndexRange(limit)
    elif node.op_type in ("ArgMax", "ArgMin") and not inputs[0].depends_on_position:
        return IndexRange(context.get_shape()[context.get_attribute("axis", 0)])
    elif node.op_type in (*_COPYING_OPERATORS, "Cast"):
        return None if inputs[0].indices == ROW_COORDINATES else inputs[0].indices
    elif node.op_type in ("Add", "Mul"):
        left, right = inputs
        indices = _combine_index_ranges(node.op_type, left.indices, right)
        return indices or _combine_index_ranges(node.op_type, right.indices, left)
    elif node.op_type == "Concat" and inputs[0].indices == ROW_INDEX:
        shape = context.get_shape()
        is_last_axis = context.get_attribute("axis") in (-1, len(shape) - 1)
        if is_last_axis and shape[-1] == ONE and not any(v.depends_on_position for v in inputs[1:]):
            return ROW_COORDINATES
    return None
