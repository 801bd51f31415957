"""Gives each node of the main graph a unique name, which plans and errors show to the user."""

import onnx_ir as ir

from hal.graph.passes.base import graph_pass


@graph_pass
def name_nodes(model: ir.Model) -> None:
    """Name unnamed and duplicate nodes by their index. Run it before any pass that moves nodes."""
    reserved_names = {node.name for node in model.graph}
    seen_names: set[str] = set()
    for index, node in enumerate(model.graph):
        name = node.name
        if not name or name in seen_names:
            name = f"{name or node.op_type}_{index}"
            while name in reserved_names:
                name += "_"
            node.name = name
            reserved_names.add(name)
        seen_names.add(name)
