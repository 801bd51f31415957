"""The table of contrib operators."""

import onnx_ir as ir

from hal.graph.contrib import (
    activations,
    attention,
    group_query_attention,
    normalization,
    quantized,
    rotary,
)
from hal.graph.contrib.definition import ContribOperator

_FAMILIES = (activations, attention, group_query_attention, normalization, quantized, rotary)
CONTRIB_OPERATORS = {
    (operator.domain, operator.op_type): operator
    for family in _FAMILIES
    for operator in family.OPERATORS
}


def get_contrib_operator(node: ir.Node) -> ContribOperator | None:
    """Return the definition of the operator of `node`, or None if it is not in the table."""
    return CONTRIB_OPERATORS.get((node.domain, node.op_type))
