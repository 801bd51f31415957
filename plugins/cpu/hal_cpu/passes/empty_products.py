"""Keeps an inner dimension of 0 from reaching ONNX Runtime's integer products and convolutions.

Those kernels then leave the output buffer unwritten, which exposes the data of a previous run.
If the inner dimension is 0 at run time, the guard appends one term whose value is zero.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from hal.plugin import graph_pass, iter_nodes
from hal_cpu.ort.dataflow import MOVEMENT_TYPES, get_producer_type, get_static_sizes, walk_upstream
from hal_cpu.ort.graph_editor import GraphEditor

MIN_PADDING_OPSET = 11
"""The first opset in which Pad takes integers, and pads that are computed at run time."""


class _InputIndices(NamedTuple):
    right_operand: int
    left_zero_point: int | None = None


INTEGER_PRODUCTS = {
    "ConvInteger": _InputIndices(1, 2),
    "DynamicQuantizeMatMul": _InputIndices(1),
    "MatMulInteger": _InputIndices(1, 2),
    "MatMulIntegerToFloat": _InputIndices(1, 4),
    "QGemm": _InputIndices(3, 2),
    "QLinearConv": _InputIndices(3, 2),
    "QLinearMatMul": _InputIndices(3, 2),
}
_FUSIBLE_PRODUCTS = dict.fromkeys(("Conv", "Gemm", "MatMul"), _InputIndices(1))
"""ONNX Runtime fuses these with a DequantizeLinear before them into integer kernels."""
_PRODUCTS = INTEGER_PRODUCTS | _FUSIBLE_PRODUCTS


@graph_pass
def guard_empty_products(model: ir.Model) -> None:
    """Guard each product whose inner dimension is not statically positive."""
    editor = GraphEditor(model.graph, "empty_products")
    products = [node for node in iter_nodes(model.graph) if may_have_empty_reduction(node)]
    for node in products:
        builder = editor.insert_before(node)
        if node.op_type in INTEGER_PRODUCTS:
            _pad_integer_operands(builder, node)
        elif editor.opset >= MIN_PADDING_OPSET and all(map(_can_pad_integers, node.inputs[:2])):
            _pad_dequantized_operands(builder, node)
        else:
            _prevent_fusion(builder, node)
    if products:
        editor.remove_unused()


def may_have_empty_reduction(node: Any) -> bool:
    """Return whether `node` is a product whose inner dimension is not known to be positive."""
    if node.domain not in ("", "com.microsoft") or node.op_type not in _PRODUCTS:
        return False
    operands = node.inputs[0], node.inputs[_PRODUCTS[node.op_type].right_operand]
    for operand, axis in zip(operands, _get_inner_axes(node), strict=True):
        sizes = get_static_sizes(operand)
        if sizes and sizes[max(axis, -len(sizes))]:
            return False
    return True


def _get_inner_axes(node: ir.Node) -> tuple[int, int]:
    """Return the reduced axis of each operand. For a vector, -2 means its only axis."""
    if "Conv" in node.op_type:
        return 1, 1
    attributes = node.attributes
    return -2 if attributes.get_int("transA") else -1, -1 if attributes.get_int("transB") else -2


def _can_pad_integers(value: Any) -> bool:
    if get_producer_type(value) != "DequantizeLinear":
        return False
    integers, scale = value.producer().inputs[:2]
    is_8_bit = integers.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    return is_8_bit and get_static_sizes(scale) in ([], [1])


def _pad_integer_operands(builder: GraphEditor, node: Any) -> None:
    right_index, zero_index = INTEGER_PRODUCTS[node.op_type]
    zero_point = dict(enumerate(node.inputs)).get(zero_index or -1)
    left, right = _pad_operands(builder, node, node.inputs[0], node.inputs[right_index], zero_point)
    node.replace_input_with(0, left)
    node.replace_input_with(right_index, right)


def _pad_dequantized_operands(builder: GraphEditor, node: Any) -> None:
    """Pad before new DequantizeLinear nodes, so that ONNX Runtime still fuses the group."""
    sources = [value.producer() for value in node.inputs[:2]]
    zero_point = dict(enumerate(sources[0].inputs)).get(2)
    padded = _pad_operands(builder, node, sources[0].inputs[0], sources[1].inputs[0], zero_point)
    for index, (source, integers) in enumerate(zip(sources, padded, strict=True)):
        inputs, attributes = source.inputs[1:], source.attributes
        value = builder.add(source.op_type, integers, *inputs, domain=source.domain, **attributes)
        value.type = source.outputs[0].type
        node.replace_input_with(index, value)


def _pad_operands(
    builder: GraphEditor,
    node: ir.Node,
    left: ir.Value,
    right: ir.Value,
    zero_point: ir.Value | None,
) -> tuple[ir.Value, ir.Value]:
    """Pad `left` with its `zero_point`, which makes the value that pads `right` irrelevant."""
    add = builder.add
    left_axis, right_axis = _get_inner_axes(node)
    inner_size = add("Gather", add("Shape", left), [left_axis])
    is_empty = add("Cast", add("Equal", inner_size, [0]), to=ir.DataType.INT64)
    if zero_point is not None and get_static_sizes(zero_point) != []:
        zero_point = add("Gather", add("Reshape", zero_point, [-1]), np.array(0, np.int64))
    group_count = node.attributes.get_int("group", 1)
    padded_left = add(
        "Pad",
        left,
        add("Mul", is_empty, _build_pads(builder, left, left_axis, group_count)),
        zero_point,
    )
    padded_right = add(
        "Pad", right, add("Mul", is_empty, _build_pads(builder, right, right_axis, 1))
    )
    padded_left.type, padded_right.type = left.type, right.type
    return padded_left, padded_right


def _build_pads(builder: GraphEditor, x: ir.Value, axis: int, count: int) -> Any:
    """Return the `pads` input of a Pad that appends `count` elements to `axis` of `x`."""
    add = builder.add
    if sizes := get_static_sizes(x):
        ends = [0] * len(sizes)
        ends[max(axis, -len(sizes))] = count
        return [0] * len(sizes) + ends
    zeros = add("Mul", add("Shape", x), [0])
    is_vector = add("Cast", add("Equal", add("Shape", zeros), [1]), to=ir.DataType.INT64)
    index = add("Add", is_vector, [axis]) if axis == -2 else [axis]
    return add("Concat", zeros, add("ScatterElements", zeros, index, [count]), axis=0)


def _prevent_fusion(builder: GraphEditor, node: Any) -> None:
    """Negate each dequantized operand twice, so that the correct float kernel runs."""

    def get_sources(producer: ir.Node) -> Any:
        propagates = producer.op_type in MOVEMENT_TYPES or producer.op_type in ("Cast", "MaxPool")
        return producer.inputs[:1] if propagates else ()

    for index, operand in enumerate(node.inputs[:2]):
        ancestors = walk_upstream(operand, get_sources)
        if any(get_producer_type(value) == "DequantizeLinear" for value, _ in ancestors):
            node.replace_input_with(index, builder.add("Neg", builder.add("Neg", operand)))
