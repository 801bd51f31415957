"""Removes the nodes and initializers of the main graph on which no output depends.

onnx_ir's `RemoveUnusedNodesPass` is not equivalent: it also removes optional outputs, adds an
attribute to BatchNormalization, and misses values that only a removed node's subgraph used.
"""

import onnx_ir as ir

from hal.graph.passes.base import graph_pass
from hal.graph.traversal import get_dependencies, iter_nodes


@graph_pass
def eliminate_dead_code(model: ir.Model) -> bool:
    """Apply `remove_unused_nodes` to the main graph."""
    return remove_unused_nodes(model.graph)


def remove_unused_nodes(graph: ir.Graph) -> bool:
    """Remove dead nodes and initializers from a sorted `graph`. Return whether there were any."""
    live_values, node_count = set(graph.outputs), len(graph)
    for node in reversed(list(graph)):
        if live_values.isdisjoint(node.outputs):
            for dead_node in iter_nodes([node]):
                for index in range(len(dead_node.inputs)):
                    dead_node.replace_input_with(index, None)
            graph.remove(node)
        else:
            live_values.update(get_dependencies(node))
    dead_names = [name for name, value in graph.initializers.items() if value not in live_values]
    for name in dead_names:
        del graph.initializers[name]
    return bool(dead_names) or len(graph) < node_count
