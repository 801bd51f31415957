"""Edits an existing graph in place, for graph passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from hal.plugin import GraphBuilder, iter_nodes


class GraphEditor(GraphBuilder):
    """A `GraphBuilder` that also rewires and removes nodes. `pass_name` makes its names unique."""

    graph: ir.Graph

    def __init__(self, graph: ir.Graph, pass_name: str) -> None:
        super().__init__(graph, prefix=f"hal_cpu::{pass_name}")

    @property
    def opset(self) -> int:
        """The graph's opset of standard operators."""
        return self.graph.opset_imports[""]

    def insert_typed(
        self,
        consumer: ir.Node,
        op_type: str,
        inputs: Sequence[Any],
        dtype: ir.DataType | None = None,
        **attrs: Any,
    ) -> ir.Value:
        """Insert a node before `consumer`. Its output has `dtype`, or the type of `inputs[0]`."""
        output = self.insert_before(consumer).add(op_type, *inputs, **attrs)
        output.type = inputs[0].type if dtype is None else ir.TensorType(dtype)
        return output

    def detach_consumers(self, value: Any) -> ir.Node:
        """Move the name and consumers of `value` to a new Identity of it, and return that node.

        The caller can then insert nodes between `value` and the Identity.
        """
        output = ir.Value(name=value.name, type=value.type, shape=value.shape)
        value.replace_all_uses_with(output, replace_graph_outputs=True)
        value.name, value.shape = self.create_name(), None
        identity = ir.node("Identity", [value], outputs=[output], name=value.name)
        value.producer().append(identity)
        return identity

    def remove_unused(self) -> None:
        """Remove unused nodes and initializers.

        Unlike onnx_ir's `RemoveUnusedNodesPass`, this keeps unused optional outputs.
        """
        for node in reversed(list(iter_nodes(self.graph))):
            if node.graph is not None and not any(map(_is_used, node.outputs)):
                node.graph.remove(node, safe=True)
        for name, value in list(self.graph.initializers.items()):
            if not _is_used(value):
                del self.graph.initializers[name]


def replace_operator(node: ir.Node, op_type: str, *inputs: ir.Value) -> None:
    """Change `node` to `op_type` on `inputs`, without attributes. Its outputs are kept."""
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def match_producer_chain(value: ir.Value | None, *op_types: str) -> list[ir.Node]:
    """Return the producers of `value` along first inputs if they have `op_types`, or else []."""
    nodes = []
    for op_type in op_types:
        node = value.producer() if value is not None else None
        if node is None or node.op_type != op_type:
            return []
        nodes.append(node)
        value = node.inputs[0]
    return nodes


def find_nodes(model: ir.Model, *op_types: str) -> list[ir.Node]:
    """Return the standard operators of `op_types` in `model` and its subgraphs."""
    return [n for n in iter_nodes(model.graph) if n.op_type in op_types and not n.domain]


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
