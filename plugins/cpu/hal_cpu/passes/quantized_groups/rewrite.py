"""Rewrites 8-bit QDQ groups for which ONNX Runtime's x86 kernel is slow, missing or wrong.

It has integer kernels for GlobalAveragePool and Add, but none for ReduceMean or Sub.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, Graph, Op, graph_pass
from hal_cpu.ort import processor
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.passes.quantized_groups.convolutions import rewrite_convolution
from hal_cpu.passes.quantized_groups.editing import (
    are_per_tensor_8_bit,
    detach_output,
    get_dequantize_inputs,
    replace_dequantize,
)

_MAX_SHORT_ROW_LENGTH = 8
_MAX_TILED_ROWS = 1 << 13


@graph_pass
def rewrite_quantized_groups(model: ir.Model) -> None:
    """Replace each such group with one that computes the same integers."""
    if not processor.is_x86() or all(node.op_type != "DequantizeLinear" for node in model.graph):
        return
    editor = GraphEditor(model.graph, "quantized_groups")
    for op in reversed(Graph(model).ops):  # a rewrite invalidates the views of later operators
        if op.domain or not op.quantized or not are_per_tensor_8_bit(op.inputs[0], op.outputs[0]):
            continue
        if op.type == "Conv" and not processor.saturates_int8():  # it produces int8 weights
            rewrite_convolution(editor, op)
        elif op.type == "ReduceMean":
            _convert_mean_to_pool(editor, op)
        elif op.type in ("Add", "Mul", "Sub"):
            _rewrite_constant_operand(editor, op)


def _convert_mean_to_pool(editor: GraphEditor, op: Op) -> None:
    axes_input = op.input(1)
    axes = op.attrs.get("axes") if axes_input is None else axes_input.constant
    if axes is None or len(op.inputs[0].shape or ()) != 4 or sorted(np.mod(axes, 4)) != [2, 3]:
        return
    keepdims = op.attrs["keepdims"]
    op.node.op_type = "GlobalAveragePool"
    op.node.resize_inputs(1)
    op.node.attributes.clear()
    if not keepdims:
        identity = detach_output(editor, op)
        identity.replace_input_with(0, editor.insert_typed(identity, "Flatten", identity.inputs))


def _rewrite_constant_operand(editor: GraphEditor, op: Op) -> None:
    """Replace Sub with Add, and tile a constant with short rows, on which the kernel is slow."""
    x, other = op.inputs
    array: Array | None = other.constant
    if array is None or not are_per_tensor_8_bit(other) or x.dtype != array.dtype:
        return
    scale = get_dequantize_inputs(op, 1)[1]
    zero_point = np.array(other.quant.zero_points[0]).astype(array.dtype)
    row_count, row_length = (None, None, *(x.shape or ()))[-2:]
    is_short = (
        1 < array.size <= _MAX_SHORT_ROW_LENGTH and array.shape[-1] == array.size == row_length
    )
    if is_short and isinstance(row_count, int) and row_count <= _MAX_TILED_ROWS:
        array = np.tile(array, (row_count, 1))
    elif op.type != "Sub":
        return
    if op.type == "Sub":  # inverting every bit of both negates their difference
        op.node.op_type, array, zero_point = "Add", ~array, ~zero_point
    replace_dequantize(editor, op, 1, [editor.constant(array), scale, editor.constant(zero_point)])
