"""Removes casts to a wider type and back.

ONNX Runtime removes them at every optimization level, but ignores subgraphs that read the result.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import graph_pass
from hal_cpu.ort.graph_editor import GraphEditor, find_nodes, match_producer_chain, replace_operator


@graph_pass
def remove_cast_round_trips(model: ir.Model) -> bool:
    """Replace the second Cast of each lossless round trip with an Identity."""
    modified = False
    for node in find_nodes(model, "Cast"):
        casts: Any = match_producer_chain(node.outputs[0], "Cast", "Cast")
        if casts and not casts[1].domain:
            x, intermediate, y = casts[1].inputs[0], node.inputs[0], node.outputs[0]
            if x.dtype and x.dtype == y.dtype and _is_lossless_cast(x, intermediate):
                replace_operator(node, "Identity", x)
                modified = True
    if modified:
        GraphEditor(model.graph, "casts").remove_unused()
    return modified


def _is_lossless_cast(source: Any, target: Any) -> bool:
    """Compare sizes too, because numpy considers a cast from int64 to float64 safe."""
    old, new = source.dtype.numpy(), target.dtype.numpy()
    return bool(np.can_cast(old, new) and new.itemsize > old.itemsize and new.kind != "O")
