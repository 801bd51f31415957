"""Rewrites a per-channel PRelu as `Relu(x) - slope * Relu(-x)`, with depthwise convolutions.

On x86, tensors stay in the blocked NCHWc layout between convolutions. PRelu forces a conversion out
of that layout and back, which takes several times as long as the adjacent convolutions.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, get_constant, graph_pass
from hal_cpu.ort import processor
from hal_cpu.ort.dataflow import get_producer_type
from hal_cpu.ort.graph_editor import GraphEditor, find_nodes, replace_operator

_NCHWC_TYPES = ("Add", "Conv", "MaxPool", "Relu")


@graph_pass
def decompose_prelus(model: ir.Model) -> None:
    """Decompose each float32 PRelu whose input can be in the NCHWc layout."""
    editor = GraphEditor(model.graph, "prelu")
    for node in find_nodes(model, "PRelu") if processor.is_x86() else ():
        _decompose_prelu(editor, node)
    if editor.nodes:
        editor.remove_unused()


def _decompose_prelu(editor: GraphEditor, node: Any) -> None:
    x, slope = node.inputs[0], get_constant(node.inputs[1])
    if slope is None or x.dtype != ir.DataType.FLOAT or x.shape is None or len(x.shape) != 4:
        return
    channel_count = slope.size
    is_per_channel = slope.shape[-3:] == (x.shape[1], 1, 1) == (channel_count, 1, 1)
    if not is_per_channel or channel_count % 4 or get_producer_type(x) not in _NCHWC_TYPES:
        return

    def scale_channels(value: ir.Value, factors: Array) -> ir.Value:
        weights = factors.reshape(channel_count, 1, 1, 1)
        return editor.insert_typed(node, "Conv", [value, weights], group=channel_count)

    negated = scale_channels(x, np.full(channel_count, -1, np.float32))
    negative_part = scale_channels(editor.insert_typed(node, "Relu", [negated]), -slope)
    replace_operator(node, "Add", negative_part, editor.insert_typed(node, "Relu", [x]))
