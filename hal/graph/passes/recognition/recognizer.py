"""Replaces the matches of all patterns in a graph."""

from collections.abc import Callable, Container, Iterator

import onnx_ir as ir

from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.passes.recognition.attention import match_attention
from hal.graph.passes.recognition.matching import Match, ReplacementBuilder, get_inputs
from hal.graph.passes.recognition.normalization import match_normalization
from hal.graph.passes.recognition.rotary import match_rotary_embedding
from hal.graph.traversal import get_name
from hal.graph.view import Graph, Op, get_user_name

_REPLACEMENT_OPSETS = {"": 23}
"""The first opset that has all of the recognized operators."""
_MIN_OPSET = 7
"""Earlier opsets broadcast by attributes."""


class _ReplacementOp(Op):
    """A new node, which reports the user's nodes that it replaces."""

    def __init__(self, node: ir.Node, user_names: list[str]) -> None:
        super().__init__(node, _REPLACEMENT_OPSETS)
        self._user_names = user_names

    @property
    def user_names(self) -> list[str]:
        return self._user_names


def recognize_operators(graph: Graph, accept: Callable[[Op], bool]) -> Graph:
    """Return `graph` with decomposed attention, normalization and rotary embedding as operators.

    A pattern is replaced if `accept` returns True for each new operator. Those have opset 23,
    whatever `graph.opset` is. `graph.ir` is modified, so do not use `graph` afterward.
    """
    if graph.opset < _MIN_OPSET:
        return graph
    nodes = {node: index for index, node in enumerate(graph.ir.graph)}
    builder = ReplacementBuilder(graph.ir.graph)
    new_ops: dict[ir.Node, Op] = {}
    replaced_nodes: set[ir.Node] = set()
    for node in nodes:
        for match in () if node in replaced_nodes else _iter_matches(node, graph.opset):
            matched_nodes, last_node = match.collect_nodes(), match.output.producer()
            if last_node is None or match.has_shared_intermediates():
                continue
            if any(matched not in nodes or matched in replaced_nodes for matched in matched_nodes):
                continue
            names = dict.fromkeys(map(get_user_name, sorted(matched_nodes, key=nodes.__getitem__)))
            output = match.build(builder.insert_before(last_node))
            added_nodes = _collect_added_nodes(output, nodes, new_ops)
            ops = {added: _ReplacementOp(added, list(names)) for added in added_nodes}
            if all(map(accept, ops.values())):
                _replace_value(match.output, output)
                new_ops |= ops
                replaced_nodes |= matched_nodes
                break
    if not builder.nodes:
        return graph
    remove_unused_nodes(graph.ir.graph)
    ops_in_order = Graph(graph.ir, grouped=any(op.quantized for op in graph.ops)).ops
    return Graph(graph.ir, [new_ops.get(op.node, op) for op in ops_in_order])


def _iter_matches(node: ir.Node, opset: int) -> Iterator[Match]:
    # Other types round each intermediate value differently from the standard operators.
    if node.domain or node.outputs[0].dtype != ir.DataType.FLOAT:
        return
    if node.op_type == "Softmax":
        yield from match_attention(node, opset)
    elif node.op_type in ("Div", "Mul"):
        yield from match_normalization(node)
    elif node.op_type == "Add":
        yield from match_rotary_embedding(node)


def _collect_added_nodes(output: ir.Value, *known_nodes: Container[ir.Node]) -> list[ir.Node]:
    """Return the nodes between `output` and the known nodes."""
    nodes = [node] if (node := output.producer()) else []
    for node in nodes:
        producers = dict.fromkeys(value.producer() for value in get_inputs(node))
        nodes += (p for p in producers if p and all(p not in x for x in (nodes, *known_nodes)))
    return nodes


def _replace_value(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the name and all uses of `old`."""
    old.name, new.name = get_name(new), get_name(old)
    new.metadata_props.update(old.metadata_props)
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
