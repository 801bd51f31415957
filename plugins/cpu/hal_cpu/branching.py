"""Moves a node into an If, so that other nodes handle the inputs on which its kernel fails."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

from hal_cpu.ort.graph_editor import GraphEditor

FallbackBuilder = Callable[[GraphEditor, Any], Iterable[ir.Value]]
"""Takes a node, adds the nodes that replace it and returns a value for each named output."""


def wrap_in_if(
    editor: GraphEditor, node: Any, condition: ir.Value, build_fallback: FallbackBuilder
) -> None:
    """Run `node` if `condition` is true, and the nodes of `build_fallback` otherwise."""
    outputs = [output for output in node.outputs if output.name]
    if_node = ir.Node("", "If", [condition], num_outputs=len(outputs), name=editor.create_name())
    node.graph.insert_before(node, if_node)
    for old, new in zip(outputs, if_node.outputs, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, old.shape = editor.create_name(), None
    node.graph.remove(node)
    else_branch = ir.Graph([], [], nodes=[], name=editor.create_name())
    else_branch.outputs.extend(list(build_fallback(editor.append_to(else_branch), node)))
    then_branch = ir.Graph([], outputs, nodes=[node], name=editor.create_name())
    if_node.attributes.add(ir.AttrGraph("then_branch", then_branch))
    if_node.attributes.add(ir.AttrGraph("else_branch", else_branch))
