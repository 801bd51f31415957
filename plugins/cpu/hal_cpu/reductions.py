"""Adds reductions in the form that the graph's opset requires."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from hal_cpu.ort.graph_editor import GraphEditor


def add_reduction(
    builder: GraphEditor, op_type: str, x: ir.Value, axes: Sequence[int], keepdims: int = 1
) -> ir.Value:
    """Add the Reduce operator `op_type` over `axes`, which must not be empty."""
    if builder.opset >= (13 if op_type == "ReduceSum" else 18):
        return builder.add(op_type, x, axes, keepdims=keepdims)
    return builder.add(op_type, x, axes=axes, keepdims=keepdims)


def add_matching_reduction(
    builder: GraphEditor, op_type: str, x: ir.Value, node: ir.Node
) -> ir.Value:
    """Add the Reduce operator `op_type` with the axes and `keepdims` of the Reduce `node`."""
    if axes := node.attributes.get_ints("axes"):
        return add_reduction(builder, op_type, x, axes, node.attributes.get_int("keepdims", 1))
    attributes: Any = {name: value for name, value in node.attributes.items() if name != "axes"}
    return builder.add(op_type, x, *node.inputs[1:], **attributes)
