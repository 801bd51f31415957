"""Static analyses that limit each guard to the graphs that can reach its kernel bug."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Op, get_constant

LAYER_TYPES = frozenset(
    {"Attention", "Conv", "ConvTranspose", "FusedConv", "FusedMatMul", "GRU", "Gemm", "LSTM"}
    | {"MatMul", "MatMulNBits", "RNN"}
)
"""Operators whose output elements are weighted sums of many input elements."""
PRODUCT_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
"""Operators that multiply their first input by the weights in their second."""
MOVEMENT_TYPES = frozenset(
    {"Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"}
    | {"Transpose", "Unsqueeze"}
)
"""Operators whose output elements are copies of elements of their first input."""
_NONFINITE_SOURCES = {"Acos", "Acosh", "Asin", "Atanh", "Log", "LogSoftmax", "Pow", "Reciprocal"}
_NONFINITE_SOURCES |= {"ConstantOfShape", "If", "Loop", "ReduceLogSum", "Scan", "Sqrt"}
_SHAPE_ARITHMETIC = {"Add", "Cast", "Concat", "Div", "Max", "Min", "Mul", "ReduceProd", "Sub"}
_MAX_SMALL_CONSTANT = 2**31


def get_producer_type(value: ir.Value | None) -> str | None:
    """Return the operator type of the node that computes `value`, if there is one."""
    producer = value.producer() if value is not None else None
    return producer.op_type if producer else None


def is_inside_tflite_layer(node: ir.Node) -> bool:
    """Return whether `node` is a Sigmoid or reduction inside a larger TFLite operator."""
    source = Op(node, {}).source or ""
    return source.startswith("tflite.") and not any(n in source for n in ("LOGISTIC", "REDUCE"))


def get_static_sizes(value: Any) -> list[int | None] | None:
    """Return the shape of `value` with None for each dynamic size, or None for an unknown rank."""
    while value.shape is None and get_producer_type(value) in ("DequantizeLinear", "Identity"):
        value = value.producer().inputs[0]  # passes add these nodes without a shape
    if value.shape is None:
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def walk_upstream(
    value: ir.Value, get_sources: Callable[[ir.Node], Any]
) -> Iterator[tuple[Any, Any]]:
    """Yield `value` and its ancestors once each, with their producers (None for graph inputs).

    `get_sources` returns the inputs of a node at which the traversal continues.
    """
    pending, visited = [value], {value}
    while pending:
        producer = (current := pending.pop()).producer()
        yield current, producer
        for source in get_sources(producer) if producer else ():
            if source is not None and source not in visited:
                visited.add(source)
                pending.append(source)


def is_floating_point(value: ir.Value | None) -> bool:
    """Return whether `value` is known to have a floating-point type."""
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def may_be_nonfinite(value: ir.Value) -> bool:
    """Return whether NaN or an infinity can reach `value` without passing through a layer."""

    def get_sources(node: ir.Node) -> list[ir.Value | None]:
        if node.op_type in LAYER_TYPES or node.op_type == "DequantizeLinear":
            return []
        if node.op_type == "Resize":  # its other inputs are coordinates
            return [node.inputs[0]]
        return [x for x in node.inputs if x and (x.dtype is None or is_floating_point(x))]

    for source, producer in walk_upstream(value, get_sources):
        if producer is None:
            constant = get_constant(source)
            if constant is None or not np.isfinite(constant).all():
                return True
        elif producer.op_type == "Div":
            divisor = get_constant(producer.inputs[1])
            if divisor is None or not divisor.all():
                return True
        elif producer.op_type in _NONFINITE_SOURCES:
            return True
    return False


def depends_on_layer(value: ir.Value) -> bool:
    """Return whether `value` is computed from the output of one of `LAYER_TYPES`."""
    ancestors = walk_upstream(value, lambda node: node.inputs)
    return any(producer and producer.op_type in LAYER_TYPES for _, producer in ancestors)


def holds_small_integers(value: ir.Value, *, allow_narrow_types: bool) -> bool:
    """Return whether `value` is computed only from tensor sizes and 32-bit constants.

    With `allow_narrow_types`, booleans and 8-bit integers count too.
    """

    def is_narrow(source: ir.Value) -> bool:
        return allow_narrow_types and source.dtype is not None and source.dtype.itemsize == 1

    def get_sources(node: ir.Node) -> Any:
        if is_narrow(node.outputs[0]):
            return ()
        if node.op_type in MOVEMENT_TYPES:
            return node.inputs[:1]
        return node.inputs if node.op_type in _SHAPE_ARITHMETIC else ()

    for source, producer in walk_upstream(value, get_sources):
        if (constant := get_constant(source)) is not None:
            if (
                constant.dtype.kind == "O"
                or (abs(constant.astype(float)) >= _MAX_SMALL_CONSTANT).any()
            ):
                return False
        elif not is_narrow(source):
            is_size = producer and producer.op_type in ("Shape", "Size")
            if not (is_size or (producer and get_sources(producer))):
                return False
    return True


def get_reduced_axes(node: Any) -> list[int] | None:
    """Return the sorted, non-negative axes of a Reduce operator or global pool, if known."""
    if (sizes := get_static_sizes(node.inputs[0])) is None:
        return None
    if node.op_type.startswith("Global"):
        return list(range(2, len(sizes)))
    axes = node.attributes.get_ints("axes", ())
    if len(node.inputs) > 1 and node.inputs[1] is not None:
        if (constant := get_constant(node.inputs[1])) is None:
            return None
        axes = constant.ravel().tolist()
    if not axes and not node.attributes.get_int("noop_with_empty_axes"):
        return list(range(len(sizes)))
    return sorted({axis % max(len(sizes), 1) for axis in axes}) if sizes else []
