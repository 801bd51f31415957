"""Casts to float32 the outputs that a session cannot return in their own type."""

import onnx_ir as ir

from hal.plugin import Graph, graph_pass
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.ort.value_conversion import get_widened_outputs


@graph_pass
def widen_outputs(model: ir.Model) -> None:
    """Cast each such output to float32. The executor casts it back."""
    view = Graph(model)
    inputs, outputs = ([x.desc for x in operands] for operands in (view.inputs, view.outputs))
    editor, widened = GraphEditor(model.graph, "widen"), get_widened_outputs(inputs, outputs)
    for value in [value for value in model.graph.outputs if value.name in widened]:
        identity = editor.detach_consumers(value)
        result, float32 = identity.outputs[0], ir.DataType.FLOAT
        for user, index in list(result.uses()):
            user.replace_input_with(index, value)
        identity.replace_input_with(
            0, editor.insert_typed(identity, "Cast", [value], float32, to=float32)
        )
        result.type = ir.TensorType(float32)
