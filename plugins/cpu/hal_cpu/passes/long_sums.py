"""Bounds the rounding error of long float32 sums.

ONNX Runtime adds terms sequentially, so the relative error grows with their count: up to 1e-4 for
4,096 terms, and 1e-2 for a million. A longer sum runs in two stages, or else in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import get_constant, graph_pass, iter_nodes
from hal_cpu.ort.dataflow import (
    depends_on_layer,
    get_producer_type,
    get_reduced_axes,
    get_static_sizes,
)
from hal_cpu.ort.graph_editor import GraphEditor, replace_operator
from hal_cpu.ort.optimizers.matching import get_size
from hal_cpu.reductions import add_reduction

_FLOAT64 = ir.DataType.DOUBLE
_NARROW_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_MAX_SEQUENTIAL_TERMS = 1 << 12
_MAX_CONTIGUOUS_TERMS = 1 << 14
"""For sums and means over the last axes, whose kernels keep a partial sum in each vector lane."""
_MAX_NORMALIZATION_TERMS = 1 << 18
"""Above any vocabulary size in common use. Such an operator is several times slower in float64."""
_MAX_PRODUCT_TERMS = 1 << 20
"""Matrix products add blocks of 256 terms."""
_LINEAR_REDUCTIONS = {
    "GlobalAveragePool": "ReduceMean",
    "ReduceMean": "ReduceMean",
    "ReduceSum": "ReduceSum",
}
_ELEMENTWISE_TYPES = ("Add", "Cast", "Div", "Mul", "Pow", "Sub")


@graph_pass
def guard_long_sums(model: ir.Model) -> None:
    """Split each long sum into two stages, or compute it in float64."""
    editor = GraphEditor(model.graph, "accumulation")
    for node in list(iter_nodes(model.graph)):
        guard = None if node.domain else _GUARDS.get(node.op_type)
        if guard and node.inputs[0] and node.inputs[0].dtype in _NARROW_TYPES:
            guard(editor, node)


def _count_terms(x: ir.Value, axes: list[int] | slice | None) -> int | None:
    """Return the product of the sizes of `axes`, or None if one of them is dynamic."""
    sizes = get_static_sizes(x)
    if sizes is None or axes is None:
        return None
    selected: Any = sizes[axes] if isinstance(axes, slice) else [sizes[axis] for axis in axes]
    return None if None in selected else math.prod(selected)


def _is_quantized(node: ir.Node) -> bool:
    user_types = {user.op_type for user in node.outputs[0].consumers()}
    is_dequantized = get_producer_type(node.inputs[0]) == "DequantizeLinear"
    return is_dequantized and user_types == {"QuantizeLinear"}


def _compute_in_float64(editor: GraphEditor, node: Any) -> None:
    builder, y = editor.insert_before(node), node.outputs[0]
    dtype = y.dtype or node.inputs[0].dtype
    for index, x in enumerate(node.inputs):
        if x is not None and x.dtype in _NARROW_TYPES:
            node.replace_input_with(index, builder.add("Cast", x, to=_FLOAT64))
    identity = editor.detach_consumers(y)
    y.type = ir.TensorType(_FLOAT64)
    identity.replace_input_with(0, editor.insert_typed(identity, "Cast", [y], dtype, to=dtype))


def _infer_last_size(x: ir.Value) -> int | None:
    """Return an upper bound of the last size of `x`, which shape inference has lost.

    It follows from the weights before `x`, or from the scale of a decomposed normalization after
    it: a size that broadcasts with a static size above 1 is either that size or 1.
    """
    if (square := x.producer()) and square.op_type in ("Mul", "Pow") and square.inputs[0]:
        exponent = get_constant(square.inputs[1])
        if square.inputs[0] is square.inputs[1] or (exponent is not None and exponent.size == 1):
            x = square.inputs[0]
    if size := get_size(x, -1):
        return size
    values = {x}
    for _ in range(5):  # Sub, Div, two Casts and Mul
        consumers = (user for value in values for user in value.consumers())
        users = [user for user in consumers if user.op_type in _ELEMENTWISE_TYPES]
        values = {user.outputs[0] for user in users}
        last_sizes = (get_size(operand, -1, 1) for user in users for operand in user.inputs)
        if bounds := [size for size in last_sizes if size and size > 1]:
            return min(bounds)
    return None


def _guard_reduction(editor: GraphEditor, node: Any) -> None:
    x, axes = node.inputs[0], get_reduced_axes(node)
    sizes, term_count = get_static_sizes(x) or [], _count_terms(x, axes)
    if _is_quantized(node) and (term_count or 0) <= _MAX_NORMALIZATION_TERMS:
        return  # the error is below one 8-bit step
    is_linear = node.op_type in _LINEAR_REDUCTIONS
    is_trailing = bool(axes) and axes == list(range(len(sizes)))[-len(axes or ()) :]
    if term_count is None and _reduces_last_axis(node, axes):
        term_count, is_trailing = _infer_last_size(x), True
    limit = _MAX_CONTIGUOUS_TERMS if is_linear and is_trailing else _MAX_SEQUENTIAL_TERMS
    if term_count is not None and term_count <= limit:
        return
    if is_linear and axes and len(axes) > 1 and x.dtype == ir.DataType.FLOAT:
        stage_counts = [_count_terms(x, stage) for stage in (axes[-1:], axes[:-1])]
        # The dynamic height and width of a feature map are each assumed to be short.
        is_feature_map = len(sizes) == 4 and len(axes) == 2 and depends_on_layer(x)
        if all(is_feature_map if n is None else n <= _MAX_SEQUENTIAL_TERMS for n in stage_counts):
            builder = editor.insert_before(node)
            node.replace_input_with(
                0, add_reduction(builder, _LINEAR_REDUCTIONS[node.op_type], x, axes[-1:])
            )
            return
    if node.op_type.startswith("Global"):
        _expand_global_pool(editor.insert_before(node), node)
    else:
        _compute_in_float64(editor, node)


def _reduces_last_axis(node: Any, axes: list[int] | None) -> bool:
    if axes is not None:
        return axes == [len(get_static_sizes(node.inputs[0]) or ()) - 1]
    constant = get_constant(node.inputs[1]) if len(node.inputs) > 1 else None
    return list(node.attributes.get_ints("axes", ()) if constant is None else constant) == [-1]


def _expand_global_pool(builder: GraphEditor, node: Any) -> None:
    """Replace a global pool with a float64 reduction.

    ONNX Runtime has no float64 kernel for global pools.
    """
    add = builder.add
    x = node.inputs[0]
    if (sizes := get_static_sizes(x)) is None:
        return
    x_float64, axes = add("Cast", x, to=_FLOAT64), list(range(2, len(sizes)))
    if node.op_type == "GlobalAveragePool":
        y = add_reduction(builder, "ReduceMean", x_float64, axes)
    else:
        exponent = node.attributes.get_int("p", 2)
        powers = add("Pow", add("Abs", x_float64), np.array(exponent, np.float64))
        y = add("Pow", add_reduction(builder, "ReduceSum", powers, axes), np.array(1 / exponent))
    replace_operator(node, "Identity", add("Cast", y, to=x.dtype))


def _is_long_normalization(node: Any, axes: slice) -> bool:
    """Return whether `node` sums too many terms over `axes` to be accurate in float32.

    A dynamic size after a layer, such as that of attention scores, is assumed to be short.
    """
    term_count = _count_terms(node.inputs[0], axes)
    if term_count is None:
        return not _is_quantized(node) and not depends_on_layer(node.inputs[0])
    return term_count > _MAX_NORMALIZATION_TERMS


def _guard_normalization(editor: GraphEditor, node: Any) -> None:
    is_softmax = node.op_type.endswith("Softmax")
    is_flattening = is_softmax and editor.opset < 13
    axis = node.attributes.get_int("axis", 1 if is_flattening else -1)
    is_single_axis = node.op_type == "LpNormalization" or (is_softmax and not is_flattening)
    axes = slice(axis, (axis + 1 or None) if is_single_axis else None)
    if len(node.outputs) == 1 and _is_long_normalization(node, axes):
        _compute_in_float64(editor, node)


def _guard_instance_normalization(editor: GraphEditor, node: Any) -> None:
    """Decompose the operator, which has no float64 kernel."""
    x, builder = node.inputs[0], editor.insert_before(node)
    add = builder.add
    if (sizes := get_static_sizes(x)) is None or not _is_long_normalization(node, slice(2, None)):
        return
    axes, x_float64 = list(range(2, len(sizes))), add("Cast", x, to=_FLOAT64)
    scale, bias = (
        add("Reshape", add("Cast", value, to=_FLOAT64), [-1, *[1] * len(axes)])
        for value in node.inputs[1:]
    )
    centered = add("Sub", x_float64, add_reduction(builder, "ReduceMean", x_float64, axes))
    variance = add_reduction(builder, "ReduceMean", add("Mul", centered, centered), axes)
    epsilon = np.array(node.attributes.get_float("epsilon", 1e-5))
    factor = add("Div", scale, add("Sqrt", add("Add", variance, epsilon)))
    y = add("Add", add("Mul", centered, factor), bias)
    replace_operator(node, "Identity", add("Cast", y, to=x.dtype))


def _guard_cumulative_sum(editor: GraphEditor, node: Any) -> None:
    axis = get_constant(node.inputs[1])
    term_count = _count_terms(node.inputs[0], slice(None) if axis is None else [axis.item()])
    if term_count is None or term_count > _MAX_SEQUENTIAL_TERMS:
        _compute_in_float64(editor, node)


def _guard_product(editor: GraphEditor, node: Any) -> None:
    axis = 0 if node.attributes.get_int("transA") else -1
    if (_count_terms(node.inputs[0], [axis]) or 0) > _MAX_PRODUCT_TERMS and not _is_quantized(node):
        _compute_in_float64(editor, node)


def _guard_einsum(editor: GraphEditor, node: Any) -> None:
    """Compute a long sum of a one-operand Einsum in float64.

    With several operands, Einsum runs as matrix products.
    """
    term, _, result = node.attributes.get_string("equation").partition("->")
    if len(node.inputs) == 1 and "->" in node.attributes.get_string("equation"):
        term_count = _count_terms(node.inputs[0], slice(None))
        is_long = term_count is None or term_count > _MAX_SEQUENTIAL_TERMS
        if is_long and set(term) - set(result) - {" "}:
            _compute_in_float64(editor, node)


def _guard_average_pool(editor: GraphEditor, node: Any) -> None:
    """Pool the last axis first. The mean over a box is separable, with any padding."""
    attributes, kernel = node.attributes, node.attributes.get_ints("kernel_shape")
    if len(kernel) < 2 or math.prod(kernel) <= _MAX_CONTIGUOUS_TERMS or _is_quantized(node):
        return
    last_axis_attributes = dict(attributes)
    for name, neutral in {"kernel_shape": 1, "strides": 1, "dilations": 1, "pads": 0}.items():
        if values := attributes.get_ints(name):
            is_last = np.arange(len(values)) % len(kernel) == len(kernel) - 1
            last_axis_attributes[name] = np.where(is_last, values, neutral).tolist()
            attributes.add(ir.AttrInt64s(name, np.where(is_last, neutral, values).tolist()))
    builder = editor.insert_before(node)
    node.replace_input_with(0, builder.add("AveragePool", node.inputs[0], **last_axis_attributes))


_GUARDS: dict[str, Callable[[GraphEditor, Any], None]] = {
    **dict.fromkeys(
        (*_LINEAR_REDUCTIONS, "GlobalLpPool", "ReduceL1", "ReduceL2"), _guard_reduction
    ),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"), _guard_reduction),
    **dict.fromkeys(("LogSoftmax", "LpNormalization", "Softmax"), _guard_normalization),
    **dict.fromkeys(("Gemm", "MatMul"), _guard_product),
    "AveragePool": _guard_average_pool,
    "CumSum": _guard_cumulative_sum,
    "Einsum": _guard_einsum,
    "InstanceNormalization": _guard_instance_normalization,
    "RMSNormalization": _guard_normalization,
}
