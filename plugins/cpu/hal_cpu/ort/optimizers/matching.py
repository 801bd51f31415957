"""Exact pattern matching, and facts about values that preconditions must prove."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, get_constant

Pattern: TypeAlias = "str | float | tuple[Any, ...]"
"""A variable name, a scalar constant, or (operator type, pattern of input 0, ...)."""
Bindings: TypeAlias = dict[str, Any]

_COMMUTATIVE_OPS = ("Add", "Mul")
_BROADCASTING_OPS = ("Add", "Div", "Mul", "Sub")
_SHAPE_PRESERVING_OPS = (
    *("Cast", "DequantizeLinear", "Dropout", "Identity", "LayerNormalization", "Neg"),
    "QuantizeLinear",
)
_MAX_SEARCH_DEPTH = 8


def match_pattern(value: Any, pattern: Pattern, **bindings: Any) -> Bindings | None:
    """Return the value of each variable if `value` is an instance of `pattern`, else None."""
    return next(_iterate_matches(value, pattern, bindings), None)


def _iterate_matches(value: Any, pattern: Pattern, bindings: Bindings) -> Iterator[Bindings]:
    value = skip_copies(value)
    if isinstance(pattern, str):
        if bindings.get(pattern, value) is value:
            yield {**bindings, pattern: value}
    elif not isinstance(pattern, tuple):
        scalar = get_scalar(value)
        if scalar is not None and math.isclose(scalar, pattern, rel_tol=_get_tolerance(value)):
            yield bindings
    elif (node := value.producer()) and node.op_type == pattern[0] and not node.domain:
        is_commutative = node.op_type in _COMMUTATIVE_OPS
        for inputs in (node.inputs, node.inputs[::-1]) if is_commutative else (node.inputs,):
            matches = [bindings]
            for operand, subpattern in zip(inputs, pattern[1:], strict=False):
                matches = [m for old in matches for m in _iterate_matches(operand, subpattern, old)]
            yield from matches


def _get_tolerance(value: ir.Value) -> float:
    return 1e-3 if value.dtype == ir.DataType.FLOAT16 else 1e-6


def skip_copies(value: Any) -> Any:
    """Return the value that `value` copies through Identity nodes and Casts to the same type."""
    while (node := value.producer()) and (
        node.op_type == "Identity" or (node.op_type == "Cast" and not is_conversion(node))
    ):
        value = node.inputs[0]
    return value


def is_conversion(cast: Any) -> bool:
    """Return whether a Cast or CastLike node may change the element type."""
    return bool(cast.inputs[0].dtype is None or cast.inputs[0].dtype != cast.outputs[0].dtype)


def get_input(node: Any, input_index: int) -> Any:
    """Return an optional input, or None if `node` omits it."""
    return node.inputs[input_index] if input_index < len(node.inputs) else None


def resolve_constant(value: Any, depth: int = _MAX_SEARCH_DEPTH) -> Array | None:
    """Return the content of a constant, which exporters often wrap in a Cast or a reshape."""
    if value is None or (node := (value := skip_copies(value)).producer()) is None:
        return get_constant(value)
    if not depth or node.op_type not in ("Cast", "ConstantOfShape", "Squeeze", "Unsqueeze"):
        return None
    if (array := resolve_constant(node.inputs[0], depth - 1)) is None or array.dtype == object:
        return None
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return np.broadcast_to(fill.numpy().reshape(()) if fill else np.float32(0), tuple(array))
    if node.op_type == "Cast":
        with np.errstate(all="ignore"):
            return array.astype(ir.DataType(node.attributes.get_int("to")).numpy())
    return array.reshape(value.shape.numpy()) if value.shape and value.shape.is_static() else None


def get_scalar(value: Any) -> float | None:
    """Return the number in a constant of shape [] or [1], else None."""
    array = resolve_constant(value)
    return float(array.item()) if array is not None and array.shape in ((), (1,)) else None


def get_rank(value: Any) -> int | None:
    """Return the rank, or None if it is unknown."""
    return None if value.shape is None else len(value.shape)


def get_size(value: Any, axis: int, depth: int = _MAX_SEARCH_DEPTH) -> int | None:
    """Return the static size of a negative `axis`, or None if it is not provable.

    Shape inference loses the whole shape after a Reshape to computed sizes, although a later bias
    or weight matrix fixes the last axis.
    """
    sizes = () if value.shape is None else value.shape.dims
    if -len(sizes) <= axis < 0 and isinstance(sizes[axis], int):
        return int(sizes[axis])
    if not depth or (node := value.producer()) is None:
        return None
    if node.op_type in _SHAPE_PRESERVING_OPS and value is node.outputs[0]:
        return get_size(node.inputs[0], axis, depth - 1)
    if node.op_type == "MatMul" and axis == -1 and (get_rank(node.inputs[1]) or 0) > 1:
        return get_size(node.inputs[1], axis, depth - 1)
    if node.op_type == "MatMulNBits" and axis == -1:
        return int(node.attributes.get_int("N"))
    operands = node.inputs if node.op_type in _BROADCASTING_OPS else ()
    operand_sizes = (get_size(operand, axis, depth - 1) for operand in operands)
    return next((size for size in operand_sizes if size not in (None, 1)), None)


def has_empty_axis(node: Any) -> bool:
    """Return whether an operand or the first output of `node` has an axis of static size 0."""
    operand_count = 2 if node.op_type in ("Conv", "Gemm", "MatMul") else 1
    shapes = (value.shape for value in (*node.inputs[:operand_count], node.outputs[0]))
    return any(shape is not None and 0 in shape.dims for shape in shapes)


def has_dtype(node: Any, *dtypes: ir.DataType) -> bool:
    """Return whether the first input of `node` has one of `dtypes`, by default float32.

    An unknown type, which follows ONNX Runtime's own operators, passes: a fused node without a
    kernel for it fails to compile, and the compiler retries without optimizers.
    """
    return node.inputs[0].dtype in (None, *(dtypes or [ir.DataType.FLOAT]))
