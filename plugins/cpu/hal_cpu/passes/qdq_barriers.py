"""Keeps ONNX Runtime from fusing the QDQ groups that violate its kernels' assumptions."""

from typing import Any

import onnx_ir as ir

from hal.plugin import graph_pass
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.ort.optimizers.accumulators import rescale_overflowing_channels
from hal_cpu.ort.optimizers.graph_index import GraphIndex
from hal_cpu.ort.optimizers.qdq_groups import find_quantizers, find_unfusible_inputs
from hal_cpu.ort.optimizers.qdq_parameters import read_parameters

_MIN_PER_AXIS_OPSET = 13


@graph_pass
def isolate_unfusible_groups(model: ir.Model) -> None:
    """Insert a Sum of one term, which no optimizer removes, before each unfusible operator."""
    index, editor = GraphIndex(model.graph), GraphEditor(model.graph, "barrier")
    if not index.get_nodes("DequantizeLinear"):
        return
    for node in index.get_nodes("Conv", "Gemm") if editor.opset >= _MIN_PER_AXIS_OPSET else ():
        outputs: list[Any] = [read_parameters(each) for each in find_quantizers(index, node)]
        if outputs and all(outputs):
            rescale_overflowing_channels(editor, node, min(each.scale for each in outputs))
    for node in index.nodes:
        for input_index in find_unfusible_inputs(index, node):
            value: Any = node.inputs[input_index]
            barrier = editor.insert_typed(node, "Sum", [value])
            barrier.shape = value.shape
            node.replace_input_with(input_index, barrier)
    editor.remove_unused()
