"""Replaces the declared shapes of node outputs by inferred ones.

Declared shapes become stale when an input shape is edited, and engines would trust them.
"""

import onnx_ir as ir

from hal.graph.contrib.operators import get_contrib_operator
from hal.graph.passes.base import graph_pass
from hal.graph.schemas import get_schema
from hal.graph.shape_inference import infer_shapes
from hal.graph.traversal import iter_nodes
from hal.graph.value_info import has_static_shape


@graph_pass
def refresh_shapes(model: ir.Model) -> None:
    """Clear the declared shapes, and infer them again.

    A custom operator has no inference, so its outputs keep their rank, or their whole shape if all
    inputs of the model are static. So does a contrib operator's output that depends on data.
    """
    has_static_inputs = all(map(has_static_shape, model.graph.inputs))
    for node in iter_nodes(model.graph):
        schema = get_schema(node.domain, node.op_type, model.opset_imports.get(node.domain))
        contrib = get_contrib_operator(node)
        for index, value in enumerate(node.outputs):
            is_inferred = schema or (contrib and not (index and contrib.size_input))
            if value.shape is not None and (is_inferred or not has_static_inputs):
                value.shape = None if schema else ir.Shape([None] * len(value.shape))
    infer_shapes(model)
