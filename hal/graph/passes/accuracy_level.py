"""Makes MatMulNBits compute in float32."""

import onnx_ir as ir

from hal.graph.passes.base import graph_pass
from hal.graph.traversal import iter_nodes

_FLOAT32_ACCURACY_LEVELS = (0, 1)


@graph_pass
def reset_accuracy_levels(model: ir.Model) -> bool:
    """Reset each `accuracy_level` that lets an engine round activations to 16 or 8 bits."""
    nodes = [
        node
        for node in iter_nodes(model.graph)
        if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")
        and node.attributes.get_int("accuracy_level", 0) not in _FLOAT32_ACCURACY_LEVELS
    ]
    for node in nodes:
        node.attributes.add(ir.AttrInt64("accuracy_level", 0))
    return bool(nodes)
