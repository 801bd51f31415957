"""Converts Constant nodes to initializers.

onnx_ir's `LiftConstantsToInitializersPass` is not equivalent: it skips graph outputs.
"""

import onnx_ir as ir

from hal.graph.builder import create_constant
from hal.graph.passes.base import graph_pass
from hal.graph.traversal import iter_graphs
from hal.graph.value_info import is_standard_op


@graph_pass
def lift_constants(model: ir.Model) -> None:
    """Replace each dense Constant node, in all graphs, by an initializer of its own graph."""
    for graph in iter_graphs(model.graph):
        for node in list(graph):
            if is_standard_op(node, "Constant") and "sparse_value" not in node.attributes:
                _lift_constant(graph, node, is_subgraph=graph is not model.graph)


def replace_with_initializer(graph: ir.Graph, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Replace all uses of `value` by an initializer of the same name that holds `tensor`."""
    initializer = create_constant(tensor, value.name)
    value.replace_all_uses_with(initializer, replace_graph_outputs=True)
    graph.register_initializer(initializer)


def _lift_constant(graph: ir.Graph, node: ir.Node, *, is_subgraph: bool) -> None:
    output = node.outputs[0]
    attribute = node.attributes.get("value")  # The common case, for which get_const_tensor is slow.
    tensor = attribute.value if attribute else ir.convenience.get_const_tensor(output)
    if tensor is None:
        return
    if is_subgraph and output.is_graph_output():  # A subgraph's output must be a node's output.
        initializer = create_constant(tensor, f"{output.name}::value")
        graph.register_initializer(initializer)
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, initializer)
    else:
        replace_with_initializer(graph, output, tensor)
        graph.remove(node)
