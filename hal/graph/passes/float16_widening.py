"""Makes a model compute its float16 values in float32."""

import numpy as np
import onnx_ir as ir

from hal.graph.builder import GraphBuilder
from hal.graph.passes.base import graph_pass
from hal.graph.traversal import get_name, iter_graphs, iter_nodes

_FLOAT16, _FLOAT32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


@graph_pass
def widen_float16(model: ir.Model) -> bool:
    """Widen all float16 values. Casts preserve the names and types of the inputs and outputs."""
    graph, float16_type = model.graph, ir.TensorType(_FLOAT16)
    values = [
        value
        for scope in iter_graphs(graph)
        for group in (scope.inputs, scope.initializers.values(), *(node.outputs for node in scope))
        for value in group
        if value.type == float16_type
    ]
    if not values:
        return False
    input_indices, output_indices = (
        [index for index, value in enumerate(side) if value.type == float16_type]
        for side in (graph.inputs, graph.outputs)
    )
    for value in values:
        value.type = ir.TensorType(_FLOAT32)
        if value.const_value is not None:
            value.const_value = _widen_tensor(value.const_value)
    for node in iter_nodes(graph):
        for attribute in list(node.attributes.values()):
            if attribute.name in _DTYPE_ATTRIBUTES and attribute.value == _FLOAT16:
                node.attributes.add(ir.AttrInt64(attribute.name, _FLOAT32.value))
            elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype == _FLOAT16:
                node.attributes.add(ir.AttrTensor(attribute.name, _widen_tensor(attribute.value)))
    narrow_inputs = {}
    for index in input_indices:
        wide = graph.inputs[index]
        graph.inputs[index] = narrow_inputs[wide] = narrow = _split_off_float16_value(wide)
        _add_cast(graph, narrow, wide)
    for index in output_indices:
        wide = graph.outputs[index]
        if wide in narrow_inputs:
            graph.outputs[index] = narrow_inputs[wide]
        else:
            graph.outputs[index] = narrow = _split_off_float16_value(wide)
            _add_cast(graph, wide, narrow)
    graph.sort()
    return True


def _widen_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def _split_off_float16_value(wide: ir.Value) -> ir.Value:
    """Rename `wide`, and return a float16 value with its former name."""
    name = get_name(wide)
    wide.name = f"{name}::float32"
    return ir.Value(name=name, type=ir.TensorType(_FLOAT16), shape=wide.shape)


def _add_cast(graph: ir.Graph, source: ir.Value, result: ir.Value) -> None:
    attributes, name = {"to": int(result.dtype or 0)}, f"{result.name}::cast"
    GraphBuilder(graph).add_node("Cast", [source], attributes, outputs=[result], name=name)
