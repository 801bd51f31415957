"""Computes Sigmoid from Exp where its relative error can reach a result.

ONNX Runtime's kernel has an absolute error of 1e-7, so it returns 0 below about -18. The exact form
takes three times as long, so an activation that only feeds further layers keeps the kernel.
"""

from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import graph_pass, iter_nodes
from hal_cpu.ort.dataflow import LAYER_TYPES, is_floating_point, is_inside_tflite_layer
from hal_cpu.ort.graph_editor import GraphEditor, replace_operator

_ABSORBING_TYPES = LAYER_TYPES | {"QuantizeLinear", "Shape", "Sigmoid", "Size", "Softmax"}
"""Their results depend only on the absolute error of an input."""
_SUM_TYPES = ("Add", "Sub", "Sum")


class _Precision(IntEnum):
    """The accuracy that the consumers of a value need."""

    ABSOLUTE = 0
    RELATIVE = 1
    SUBNORMAL = 2
    """Relative, for subnormal results too: their logarithm must be finite."""


@graph_pass
def guard_sigmoids(model: ir.Model) -> None:
    """Expand each Sigmoid whose consumers need a small relative error."""
    nodes = list(iter_nodes(model.graph))
    sigmoids = [node for node in nodes if (node.domain, node.op_type) == ("", "Sigmoid")]
    if not sigmoids:
        return
    editor = GraphEditor(model.graph, "sigmoid")
    for_probabilities = _compute_precisions(nodes, _ABSORBING_TYPES)
    for_activations = _compute_precisions(nodes, _ABSORBING_TYPES | {*_SUM_TYPES})
    for node in sigmoids:
        precision = (for_activations if _is_silu(node) else for_probabilities)[node]
        if precision and is_floating_point(node.inputs[0]) and not is_inside_tflite_layer(node):
            _expand_sigmoid(editor.insert_before(node), node, precision)


def _is_silu(node: ir.Node) -> bool:
    """Return whether the Sigmoid only gates its own input. A residual sum absorbs that error."""
    y = node.outputs[0]
    gates_input = (
        user.op_type == "Mul" and node.inputs[0] in user.inputs for user in y.consumers()
    )
    return not y.is_graph_output() and all(gates_input)


def _compute_precisions(
    nodes: list[ir.Node], absorbing_types: frozenset[str]
) -> dict[ir.Node, _Precision]:
    """Return the precision that the outputs of each node need. `nodes` are in topological order."""
    precisions: dict[ir.Node, _Precision] = {}

    def get_input_precision(user: ir.Node) -> _Precision:
        if user.op_type in ("Log", "ReduceLogSum"):
            return _Precision.SUBNORMAL
        if user.op_type in ("Div", "Loop", "Reciprocal", "Scan", "Sqrt"):
            return max(precisions[user], _Precision.RELATIVE)
        return _Precision.ABSOLUTE if user.op_type in absorbing_types else precisions[user]

    for node in reversed(nodes):
        is_output = any(value.is_graph_output() for value in node.outputs)
        users = (user for value in node.outputs for user in value.consumers())
        precisions[node] = max([_Precision(is_output), *map(get_input_precision, users)])
    return precisions


def _expand_sigmoid(builder: GraphEditor, node: Any, precision: _Precision) -> None:
    add = builder.add
    x, dtype = node.inputs[0], node.inputs[0].dtype
    compute_dtype = dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    if compute_dtype != dtype:
        x = add("Cast", x, to=compute_dtype)
    one = np.ones((), compute_dtype.numpy())
    if precision == _Precision.SUBNORMAL:  # exp(min(x, 0)) / (1 + exp(-|x|)) cannot overflow
        numerator = add("Exp", add("Neg", add("Relu", add("Neg", x))))
        y = add("Div", numerator, add("Add", add("Exp", add("Neg", add("Abs", x))), one))
    else:
        y = add("Reciprocal", add("Add", add("Exp", add("Neg", x)), one))
    replace_operator(node, "Identity", y if compute_dtype == dtype else add("Cast", y, to=dtype))
