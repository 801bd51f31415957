"""Rewrites the SplitToSequence that PyTorch exports for `unbind`.

PyTorch writes `split=1` with `keepdims=0`, for which ONNX Runtime removes the axis. The standard
ignores `keepdims` if there is a `split` input. Without that input, both remove the axis.
"""

import onnx_ir as ir

from hal.graph.passes.base import graph_pass
from hal.graph.traversal import iter_nodes
from hal.graph.value_info import get_constant, is_standard_op


@graph_pass
def canonicalize_unbinds(model: ir.Model) -> None:
    """Remove a scalar `split` input of 1 from each SplitToSequence that has `keepdims=0`."""
    for node in iter_nodes(model.graph):
        if is_standard_op(node, "SplitToSequence") and not node.attributes.get_int("keepdims", 1):
            split = get_constant(node.inputs[1]) if len(node.inputs) > 1 else None
            if split is not None and split.shape == () and split == 1:
                node.resize_inputs(1)
