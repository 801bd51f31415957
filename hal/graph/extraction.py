"""Copies nodes into a separate model. Values are matched by name, and weights are shared."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from hal.graph.traversal import get_name, iter_subgraphs
from hal.graph.view import Op


def extract_nodes(
    nodes: Iterable[ir.Node],
    outputs: Iterable[str],
    opsets: Mapping[str, int],
    ir_version: int,
    inputs: Iterable[str] | None = None,
) -> ir.Model:
    """Copy `nodes` into a new model, whose inputs are the values that they use but do not produce.

    `inputs`, if given, sets the order of those. The nodes may come from several graphs. A duplicate
    node is copied once.
    """
    copier = _NodeCopier()
    unique_nodes = list({tuple(map(get_name, node.outputs)): node for node in nodes}.values())
    copies = copier.copy_nodes(unique_nodes)
    if inputs is None:
        inputs = [get_name(value) for value in copier.free_values if value.const_value is None]
    graph = ir.Graph(
        [copier.values[name] for name in inputs],
        [copier.values[name] for name in outputs],
        nodes=copies,
        initializers=[value for value in copier.free_values if value.const_value is not None],
        opset_imports=dict(opsets),
        name="part",
    )
    if copier.needs_sorting:
        graph.sort()
    return ir.Model(graph, ir_version=ir_version)


def extract_op(op: Op, ir_version: int) -> ir.Model:
    """Return a model that contains only `op`."""
    return extract_nodes(op.nodes, map(get_name, op.writes), op.opsets, ir_version)


class _NodeCopier:
    def __init__(self) -> None:
        self.values: dict[str, ir.Value] = {}
        self.free_values: list[ir.Value] = []
        """The copies of values that are used, but not defined, by the copied nodes."""
        self.needs_sorting = False
        self._pending_names: set[str] = set()

    def copy_nodes(self, nodes: list[ir.Node]) -> list[ir.Node]:
        outputs = [[self._define_value(value) for value in node.outputs] for node in nodes]
        self._pending_names.update(get_name(value) for values in outputs for value in values)
        return list(map(self._copy_node, nodes, outputs))

    def _copy_node(self, node: ir.Node, outputs: list[ir.Value]) -> ir.Node:
        attributes = list(node.attributes.values())
        copy = ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else self._resolve_value(value) for value in node.inputs],
            list(map(self._copy_attribute, attributes)) if iter_subgraphs(node) else attributes,
            outputs=outputs,
            name=node.name,
            metadata_props=dict(node.metadata_props) or None,
        )
        self._pending_names.difference_update(map(get_name, outputs))
        return copy

    def _copy_attribute(self, attr: ir.Attr) -> ir.Attr:
        if attr.type is ir.AttributeType.GRAPH:
            return ir.AttrGraph(attr.name, self._copy_graph(attr.value))
        if attr.type is ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(attr.name, [self._copy_graph(graph) for graph in attr.value])
        return attr

    def _copy_graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._define_value(value) for value in graph.inputs]
        initializers = [self._define_value(value) for value in graph.initializers.values()]
        nodes = self.copy_nodes(list(graph))
        outputs = [self._resolve_value(value) for value in graph.outputs]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)

    def _define_value(self, value: ir.Value) -> ir.Value:
        copy = self.values[get_name(value)] = ir.Value(
            name=value.name,
            type=value.type,
            shape=value.shape,
            const_value=value.const_value,
            metadata_props=dict(value.metadata_props) or None,
        )
        return copy

    def _resolve_value(self, value: ir.Value) -> ir.Value:
        name = get_name(value)
        self.needs_sorting = self.needs_sorting or name in self._pending_names
        if name not in self.values:
            self.free_values.append(self._define_value(value))
        return self.values[name]
