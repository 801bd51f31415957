"""Applies the scales of a Resize whose output has the shape of its input.

ONNX Runtime then copies the input, although a scale such as 1.1 moves every coordinate.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Op, graph_pass, iter_nodes
from hal_cpu.branching import wrap_in_if
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.ort.resize import get_resized_axes, get_scales_input, may_copy_input

_FLOAT32 = ir.DataType.FLOAT
_OUTER_SCALES = np.array([1, 1, 2], np.float32)


@graph_pass
def guard_equal_size_resizes(model: ir.Model) -> None:
    """Wrap each Resize whose scales may leave the shape unchanged in an If."""
    editor, opsets = GraphEditor(model.graph, "equal_size"), dict(model.opset_imports)
    for node in list(iter_nodes(model.graph)):
        if node.domain or node.op_type not in ("Resize", "Upsample"):
            continue
        op = Op(node, opsets)
        if may_copy_input(op) and get_resized_axes(op):
            condition = _build_condition(editor.insert_before(node), op)
            wrap_in_if(editor, node, condition, _resize_each_axis)


def _build_condition(builder: GraphEditor, op: Op) -> ir.Value:
    """Return true if the kernel is correct: a size changes, no scale exceeds 1, or x is empty."""
    add = builder.add
    x, scales = op.inputs[0].value, get_scales_input(op)
    sizes = add("Cast", add("Gather", add("Shape", x), get_resized_axes(op)), to=_FLOAT32)
    changes = add("Abs", add("Sub", add("Floor", add("Mul", sizes, scales)), sizes))
    zero, one = np.zeros((), np.float32), np.ones((), np.float32)
    changes_size = add("Greater", add("ReduceMax", changes, keepdims=0), zero)
    upscales = add("Greater", add("ReduceMax", scales, keepdims=0), one)
    has_elements = add("Cast", add("Size", x), to=ir.DataType.BOOL)
    return add("Or", changes_size, add("Not", add("And", upscales, has_elements)))


def _resize_each_axis(builder: GraphEditor, node: Any) -> Iterator[ir.Value]:
    """Resize one axis at a time, and double an extra axis of size 1 so that the shape changes."""
    add = builder.add
    op = Op(node, dict(builder.graph.opset_imports))
    x, scales, rank = node.inputs[0], get_scales_input(op), len(op.inputs[0].shape)
    attributes = {name: value for name, value in node.attributes.items() if name != "axes"}
    roi = [np.zeros(0, np.float32)] if op.opset >= 11 else []
    for index, axis in enumerate(get_resized_axes(op)):
        permutation = list(range(rank))
        permutation[axis], permutation[-1] = rank - 1, axis
        transposed = add("Transpose", x, perm=permutation)
        length = add("Gather", add("Shape", x), [axis])
        rows = add("Reshape", transposed, add("Concat", [1, -1, 1], length, axis=0))
        row_scales = add("Concat", _OUTER_SCALES, add("Gather", scales, [index]), axis=0)
        doubled = add(node.op_type, rows, *roi, row_scales, **attributes)
        resized = add("Reshape", add("Gather", doubled, [0], axis=2), add("Shape", transposed))
        x = add("Transpose", resized, perm=permutation)
    yield x
