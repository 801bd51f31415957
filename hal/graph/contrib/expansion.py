"""Replaces contrib operators by standard ONNX operators."""

import onnx_ir as ir

from hal.errors import DeclineError
from hal.graph.contrib.builder import MIN_OPSET, ExpansionBuilder
from hal.graph.contrib.definition import ContribOperator
from hal.graph.contrib.operators import get_contrib_operator
from hal.graph.extraction import extract_op
from hal.graph.opset_conversion import ConversionFailure, convert_to_opset
from hal.graph.traversal import iter_nodes
from hal.graph.view import Op

_DESCRIPTION = "expanded into standard operators"


def list_contrib_operators(op: Op) -> list[ContribOperator]:
    """Return the contrib operators of `op` itself, of its group and of its subgraphs."""
    return list(filter(None, map(get_contrib_operator, iter_nodes(op.nodes))))


def expand_contrib_nodes(op: Op, ir_version: int, opset: int) -> tuple[ir.Model, str]:
    """Return a model of `op` without contrib operators, and a description for the plan.

    The model is in `opset`, or in `MIN_OPSET` if that is newer. Raises `DeclineError` for a form
    that has no expansion.
    """
    model = convert_to_opset(extract_op(op, ir_version), max(opset, MIN_OPSET))
    if isinstance(model, ConversionFailure):
        raise DeclineError(model.reason)
    description = _DESCRIPTION
    if any(node.attributes.get_int("accuracy_level", 0) > 1 for node in iter_nodes(model.graph)):
        description += ", which compute exactly where accuracy_level allows rounded activations"
    for index, node in enumerate(list(iter_nodes(model.graph))):
        if operator := get_contrib_operator(node):
            inputs = _bind_inputs(operator, node)
            builder = ExpansionBuilder(model.graph, node, inputs, f"hal::contrib{index}")
            _replace_node(operator, builder.insert_before(node))
    return model, description


def _bind_inputs(operator: ContribOperator, node: ir.Node) -> dict[str, ir.Value]:
    names = operator.inputs.replace("?", "").split()
    inputs = {}
    for index, value in enumerate(node.inputs):
        if value is not None:
            if index >= len(names):
                raise DeclineError(f"its input at index {index} is not supported")
            if value.dtype is None:
                raise DeclineError(f"the type of its input {names[index]!r} is unknown")
            inputs[names[index]] = value
    return inputs


def _replace_node(operator: ContribOperator, builder: ExpansionBuilder) -> None:
    node = builder.node
    builder.require_inputs(*(name for name in operator.inputs.split() if not name.endswith("?")))
    if unknown_names := sorted(builder.attrs.keys() - set(operator.attributes.split())):
        raise DeclineError(f"its attribute {unknown_names[0]!r} is not supported")
    results = operator.expand(builder)
    for index, output in enumerate(node.outputs):
        if not output.name:
            continue
        if index >= len(results):
            raise DeclineError(f"its output at index {index} is not supported")
        if output.dtype is None:
            raise DeclineError(f"the type of its output at index {index} is unknown")
        result = results[index]
        if output.dtype.numpy() != (result.dtype.numpy() if result.dtype else builder.float_dtype):
            result = builder.cast(result, output.dtype.numpy())
        elif result in node.inputs:
            result = builder.add("Identity", result)
        result.name, result.type, result.shape = output.name, output.type, output.shape
        output.replace_all_uses_with(result, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
