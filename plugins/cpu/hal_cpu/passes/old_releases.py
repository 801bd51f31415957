"""Avoids kernel bugs that ONNX Runtime 1.24 has and 1.32 does not."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import get_constant, graph_pass, iter_nodes
from hal_cpu.ort.dataflow import get_static_sizes, holds_small_integers, may_be_nonfinite
from hal_cpu.ort.graph_editor import GraphEditor, replace_operator
from hal_cpu.ort.session import ort

_FIRST_VERIFIED_RELEASE = (1, 32)


def is_old_release() -> bool:
    """Return whether the installed ONNX Runtime may have the kernel bugs of release 1.24."""
    return tuple(map(int, ort.__version__.split(".")[:2])) < _FIRST_VERIFIED_RELEASE


def has_large_int64_input(node: Any) -> bool:
    """Return whether `node` can compare int64 values that differ in bit 31."""
    return node.inputs[0].dtype == ir.DataType.INT64 and not all(
        holds_small_integers(x, allow_narrow_types=True) for x in node.inputs if x
    )


@graph_pass
def guard_old_release(model: ir.Model) -> None:
    """Rewrite the affected nodes, if `is_old_release`."""
    if not is_old_release():
        return
    editor = GraphEditor(model.graph, "old_release")
    for node in [node for node in iter_nodes(model.graph) if not node.domain]:
        if node.op_type == "Resize" or node.op_type.startswith("Reduce"):
            _normalize_axes(editor, node)
        elif node.op_type in ("Clip", "Max", "Min") and has_large_int64_input(node):
            _select_with_where(editor.insert_before(node), node)
        elif node.op_type == "Erf" and node.inputs[0] and may_be_nonfinite(node.inputs[0]):
            _propagate_nan(editor, node)


def _normalize_axes(editor: GraphEditor, node: Any) -> None:
    """Replace the negative axes of `node` with non-negative ones.

    A negative axis crashes Resize, and is ignored by a reduction of an empty tensor.
    """
    if not (sizes := get_static_sizes(node.inputs[0])):
        return
    if axes := node.attributes.get_ints("axes"):
        node.attributes.add(ir.AttrInt64s("axes", [axis % len(sizes) for axis in axes]))
    elif node.op_type != "Resize" and len(node.inputs) > 1:
        constant = get_constant(node.inputs[1])
        if constant is not None and (constant < 0).any():
            node.replace_input_with(1, editor.constant(np.mod(constant, len(sizes))))


def _select_with_where(builder: GraphEditor, node: Any) -> None:
    result, *bounds = node.inputs
    for index, bound in enumerate(bounds):
        if bound is not None:
            is_lower_bound = node.op_type == "Max" or (node.op_type == "Clip" and index == 0)
            exceeds = builder.add("Less" if is_lower_bound else "Greater", result, bound)
            result = builder.add("Where", exceeds, bound, result)
    replace_operator(node, "Identity", result)


def _propagate_nan(editor: GraphEditor, node: Any) -> None:
    """Erf returns 1 for NaN. Relu(-|x|) is NaN for NaN, and 0 for any other value."""
    y = node.outputs[0]
    identity = editor.detach_consumers(y)
    add = editor.insert_before(identity).add
    identity.replace_input_with(
        0, add("Sub", y, add("Relu", add("Neg", add("Abs", node.inputs[0]))))
    )
