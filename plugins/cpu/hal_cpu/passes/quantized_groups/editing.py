"""Reads and replaces the parts of a QDQ group."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from hal.plugin import Op, Operand
from hal_cpu.ort.graph_editor import GraphEditor


def are_per_tensor_8_bit(*operands: Operand | None) -> bool:
    """Return whether all `operands` are 8-bit integers with a single scale."""
    quants = [operand and operand.quant for operand in operands]
    return all(quant and quant.bits == 8 and quant.axis is None for quant in quants)


def get_dequantize_inputs(op: Op, index: int) -> list[ir.Value | None]:
    """Return the inputs of the DequantizeLinear before input `index` of the group `op`."""
    dequantized = op.node.inputs[index]
    node = dequantized.producer() if dequantized else None
    return list(node.inputs) if node else []


def replace_dequantize(
    editor: GraphEditor, op: Op, index: int, inputs: list[ir.Value | None], **attrs: Any
) -> None:
    """Connect a new DequantizeLinear to input `index`. Other groups may share the old one."""
    dequantized = editor.insert_typed(
        op.node, "DequantizeLinear", inputs, ir.DataType.FLOAT, **attrs
    )
    op.node.replace_input_with(index, dequantized)


def detach_output(editor: GraphEditor, op: Op) -> ir.Node:
    """Clear the output shapes of `op`. The caller restores the shape before the returned node."""
    identity = editor.detach_consumers(op.outputs[0].value)
    for node in op.nodes[op.nodes.index(op.node) :]:
        node.outputs[0].shape = None
    return identity
