"""Sorts the nodes topologically.

Unlike onnx_ir's `TopologicalSortPass`, it names an undefined value or the nodes of a cycle, and
skips the sort if the nodes are in order.
"""

import graphlib
from itertools import chain

import onnx_ir as ir

from hal.errors import format_names
from hal.graph.passes.base import graph_pass
from hal.graph.traversal import get_dependencies, get_name


@graph_pass
def sort_nodes(model: ir.Model) -> bool:
    """Sort the nodes. Raises `ValueError` for a cycle or an undefined value."""
    graph, is_sorted = model.graph, True
    defined_values = {*graph.inputs, *graph.initializers.values()}
    for node in graph:
        is_sorted = is_sorted and defined_values.issuperset(get_dependencies(node))
        defined_values.update(node.outputs)
    for value in chain(graph.outputs, *map(get_dependencies, () if is_sorted else graph)):
        if value not in defined_values:
            raise ValueError(
                f"{value.name!r} is used, but no node, input or initializer defines it"
            )
    if is_sorted:
        return False
    producers = {node: [p for v in get_dependencies(node) if (p := v.producer())] for node in graph}
    try:
        graphlib.TopologicalSorter(producers).prepare()
    except graphlib.CycleError as error:
        cycle = format_names(map(get_name, error.args[1][1:]))
        raise ValueError(f"its graph has a cycle through the nodes {cycle}") from None
    graph.sort()
    return True
