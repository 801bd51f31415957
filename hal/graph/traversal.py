"""Traverses nodes that may contain subgraphs."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def iter_subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs in the attributes of `node`, such as the branches of If."""
    graphs = []
    for attr in node.attributes.data.values():  # faster than the view of the UserDict
        if attr.type is _GRAPH:
            graphs.append(attr.value)
        elif attr.type is _GRAPHS:
            graphs.extend(attr.value)
    return graphs


def iter_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Return `graph` and all graphs nested in it, in breadth-first order."""
    graphs = [graph]
    for outer in graphs:
        graphs.extend(inner for node in outer for inner in iter_subgraphs(node))
    return graphs


def iter_nodes(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """Yield `nodes` and all nodes nested in them, in depth-first order."""
    for node in nodes:
        yield node
        for graph in iter_subgraphs(node):
            yield from iter_nodes(graph)


def get_dependencies(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, and the outer values that its subgraphs capture."""
    values = [value for value in node.inputs if value is not None]
    for graph in iter_subgraphs(node):
        local_values = {*graph.inputs, *graph.initializers.values()}
        local_values.update(value for inner in graph for value in inner.outputs)
        used_values = [value for inner in graph for value in get_dependencies(inner)] + list(
            graph.outputs
        )
        values += (value for value in used_values if value not in local_values)
    return values


def get_name(item: ir.Value | ir.Node) -> str:
    """Return the name of a value or node. In a normalized graph, each has one."""
    return item.name or ""
