"""Keeps constant folding from turning quantized weights into floats."""

import onnx_ir as ir

from hal.graph import metadata_keys
from hal.graph.passes.base import graph_pass
from hal.graph.qdq_groups import find_qdq_groups
from hal.graph.value_info import is_standard_op

_WEIGHT_INPUTS = {("MatMul", 1), ("Gemm", 1), ("Gather", 0)}


@graph_pass
def mark_packed_weights(model: ir.Model) -> bool:
    """Set `WEIGHT_BITS` on each DequantizeLinear of a matrix that only products and lookups use."""
    candidates = {
        node: levels.dtype.bitwidth
        for node in model.graph
        if is_standard_op(node, "DequantizeLinear")
        and all(value is None or value.const_value is not None for value in node.inputs)
        and (data := node.inputs[0]) is not None
        and (levels := data.const_value) is not None
        and levels.dtype.is_integer()
        and levels.dtype.bitwidth <= 8
        and len(levels.shape) == 2
        and node.outputs[0].dtype == ir.DataType.FLOAT
        and _is_used_as_weights(node.outputs[0])
    }
    for group in find_qdq_groups(model.graph).values() if candidates else ():
        for node in group.input_nodes:  # A group is never folded, and a mark would dissolve it.
            candidates.pop(node, None)
    for node, bits in candidates.items():
        node.metadata_props.setdefault(metadata_keys.WEIGHT_BITS, str(bits))
    return bool(candidates)


def _is_used_as_weights(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        _is_used_as_weights(node.outputs[0])
        if is_standard_op(node, "Transpose")
        else node.graph is value.graph
        and (node.op_type, index) in _WEIGHT_INPUTS
        and any(x is not None and x.const_value is None and x is not value for x in node.inputs)
        for node, index in value.uses()
    )
