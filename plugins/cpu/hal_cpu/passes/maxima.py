"""Makes maxima and minima propagate NaN, and max pools return -inf.

ONNX Runtime drops NaN at most indices of a reduction, and starts a pool at the lowest finite float.
The guards use only operators of opset 7, except where the guarded node needs a later one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import graph_pass, iter_nodes
from hal_cpu.ort.dataflow import (
    get_producer_type,
    is_floating_point,
    is_inside_tflite_layer,
    may_be_nonfinite,
)
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.reductions import add_matching_reduction, add_reduction

_FLOAT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_NONNEGATIVE_TYPES = ("Abs", "Exp", "Relu", "Sigmoid", "Softmax")


@graph_pass
def guard_maxima(model: ir.Model) -> None:
    """Correct the result of each maximum or minimum that NaN or -inf can reach."""
    editor = GraphEditor(model.graph, "maxima")
    for node in [node for node in iter_nodes(model.graph) if _needs_guard(node)]:
        _GUARDS[node.op_type](editor, node)


def _needs_guard(node: Any) -> bool:
    if node.domain or node.op_type not in _GUARDS or not is_floating_point(node.inputs[0]):
        return False
    if node.op_type.startswith("Scatter"):
        return node.attributes.get_string("reduction") in ("max", "min")
    if node.op_type.startswith("Reduce"):
        is_dequantized = get_producer_type(node.inputs[0]) == "DequantizeLinear"
        return not (is_dequantized or is_inside_tflite_layer(node) or _is_quantization_range(node))
    return may_be_nonfinite(node.inputs[0])  # these guards take several times the node's time


def _is_quantization_range(node: Any) -> bool:
    """Return whether the result becomes the scale with which the input itself is quantized.

    Quantizing NaN is undefined, and this reduction precedes each dynamically quantized layer.
    """
    values = set(node.outputs)
    for _ in range(3):  # Mul by the step, Max with the other bound, and Div
        users = {user for value in values for user in value.consumers()}
        for user in users:
            if user.op_type == "Div" and user.inputs[0] is node.inputs[0]:
                return {q.op_type for q in user.outputs[0].consumers()} == {"QuantizeLinear"}
        values = {user.outputs[0] for user in users if user.op_type in ("Max", "Mul")}
    return False


def _replace_output(
    editor: GraphEditor, output: ir.Value, build_result: Callable[[GraphEditor], ir.Value]
) -> None:
    """Connect the consumers of `output` to the value that `build_result` computes from it."""
    identity = editor.detach_consumers(output)
    identity.replace_input_with(0, build_result(editor.insert_before(identity)))


def _propagate_nan(builder: GraphEditor, y: ir.Value, magnitude: ir.Value) -> ir.Value:
    """Return NaN where the non-negative `magnitude` is NaN, and `y` elsewhere."""
    return builder.add("Sub", y, builder.add("Relu", builder.add("Neg", magnitude)))


def _guard_reduction(editor: GraphEditor, node: Any) -> None:
    """Make the reduction `node` return NaN wherever one of its terms is NaN.

    A sum of magnitudes is NaN if and only if one of its terms is.
    """
    x, y = node.inputs[0], node.outputs[0]

    def build_result(builder: GraphEditor) -> ir.Value:
        magnitudes = x if get_producer_type(x) in _NONNEGATIVE_TYPES else builder.add("Abs", x)
        return _propagate_nan(
            builder, y, add_matching_reduction(builder, "ReduceSum", magnitudes, node)
        )

    _replace_output(editor, y, build_result)


def _guard_scatter(editor: GraphEditor, node: Any) -> None:
    (data, indices, updates), y = node.inputs, node.outputs[0]

    def build_result(builder: GraphEditor) -> ir.Value:
        add = builder.add
        old, new = (add("Cast", add("Abs", x), to=_FLOAT32) for x in (data, updates))
        sums = add(node.op_type, old, indices, new, **{**node.attributes, "reduction": "add"})
        return _propagate_nan(builder, y, add("Cast", sums, to=y.dtype))

    _replace_output(editor, y, build_result)


def _classify_elements(builder: GraphEditor, x: Any) -> tuple[ir.Value, ir.Value]:
    """Return two float32 masks of `x`: its elements above -inf, and its NaN elements."""
    add = builder.add
    infinity = np.array(np.inf, x.dtype.numpy())
    above_lowest = add("Greater", x, np.asarray(-infinity))
    is_nan = add("Not", add("Or", above_lowest, add("Less", x, infinity)))
    return add("Cast", above_lowest, to=_FLOAT32), add("Cast", is_nan, to=_FLOAT32)


def _select_indices(
    builder: GraphEditor, mask: ir.Value, selected: ir.Value, other: ir.Value
) -> ir.Value:
    """Return `selected` where `mask` is 1 and `other` where it is 0."""
    add = builder.add
    return add("Add", other, add("Mul", add("Cast", mask, to=_INT64), add("Sub", selected, other)))


def _guard_arg_reduction(editor: GraphEditor, node: Any) -> None:
    """Select the index of a NaN where there is one, as numpy and PyTorch do."""
    indices, attributes = node.outputs[0], node.attributes

    def build_result(builder: GraphEditor) -> ir.Value:
        _, is_nan = _classify_elements(builder, node.inputs[0])
        axes, keepdims = [attributes.get_int("axis", 0)], attributes.get_int("keepdims", 1)
        has_nan = add_reduction(builder, "ReduceMax", is_nan, axes, keepdims)
        return _select_indices(
            builder, has_nan, builder.add("ArgMax", is_nan, **attributes), indices
        )

    _replace_output(editor, indices, build_result)


def _guard_pool(editor: GraphEditor, node: Any) -> None:
    """Pool the category of each element too: 0 for -inf, 2 for NaN, and 1 for any other value."""
    builder, x, y = editor.insert_before(node), node.inputs[0], node.outputs[0]
    add = builder.add
    above_lowest, is_nan = _classify_elements(builder, x)
    categories = add("Add", above_lowest, add("Add", is_nan, is_nan))
    category = add(node.op_type, categories, **node.attributes)
    has_value, has_nan = (
        add("Cast", add("Greater", category, np.array(bound, np.float32)), to=x.dtype)
        for bound in (0.5, 1.5)
    )

    def build_values(builder: GraphEditor) -> ir.Value:
        # The lowest float divided by 0 is -inf, and the square root of -1 is NaN.
        add = builder.add
        return add("Add", add("Div", y, has_value), add("Sqrt", add("Neg", has_nan)))

    def build_indices(builder: GraphEditor) -> ir.Value:
        category_pool: Any = category.producer()
        category_pool.resize_outputs(2)
        category_pool.outputs[1].name = editor.create_name()
        is_ordinary = builder.add("Sub", has_value, has_nan)
        return _select_indices(builder, is_ordinary, node.outputs[1], category_pool.outputs[1])

    _replace_output(editor, y, build_values)
    if len(node.outputs) > 1 and node.outputs[1].name:
        _replace_output(editor, node.outputs[1], build_indices)


_GUARDS: dict[str, Callable[[GraphEditor, Any], None]] = {
    **dict.fromkeys(("ArgMax", "ArgMin"), _guard_arg_reduction),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool"), _guard_pool),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _guard_reduction),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _guard_scatter),
}
