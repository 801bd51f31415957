"""Finds QDQ groups: DequantizeLinear, an operator, an optional Relu or Clip, QuantizeLinear."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from hal.descriptors import QuantParams
from hal.graph import metadata_keys
from hal.graph.traversal import iter_subgraphs
from hal.graph.value_info import get_constant, get_quant_params, is_standard_op

QuantizedValue = tuple[ir.Value | None, QuantParams | None]

_UNGROUPED_OPERATORS = {"DequantizeLinear", "Shape", "Size", "Cast", "CastLike"}


@dataclass
class QdqGroup:
    """One quantized operator. Its DequantizeLinear nodes may also belong to other groups."""

    main: ir.Node
    input_nodes: list[ir.Node] = field(default_factory=list)
    """The DequantizeLinear nodes."""
    output_nodes: list[ir.Node] = field(default_factory=list)
    """The activation and the QuantizeLinear nodes."""
    inputs: list[QuantizedValue] = field(default_factory=list)
    outputs: list[QuantizedValue] = field(default_factory=list)
    activation: tuple[float, float] | None = None

    @property
    def nodes(self) -> list[ir.Node]:
        """All nodes of the group, in topological order."""
        return [*dict.fromkeys(self.input_nodes), self.main, *self.output_nodes]


def find_qdq_groups(graph: ir.Graph) -> dict[ir.Node, QdqGroup]:
    """Return the QDQ groups of `graph` by their main nodes.

    A DequantizeLinear that feeds a QuantizeLinear directly is also a group, whose main node is the
    QuantizeLinear.
    """
    dequantized = {
        node.outputs[0]: (node, quant)
        for node in graph
        if is_standard_op(node, "DequantizeLinear")
        and metadata_keys.WEIGHT_BITS not in node.metadata_props
        and (quant := get_quant_params(node))
    }
    groups = {}
    for node in graph if dequantized else ():
        has_dequantized_input = not dequantized.keys().isdisjoint(node.inputs)
        if has_dequantized_input and (group := _match_group(node, dequantized)):
            groups[node] = group
    return groups


def _match_group(
    node: ir.Node, dequantized: dict[ir.Value, tuple[ir.Node, QuantParams]]
) -> QdqGroup | None:
    if node.op_type in _UNGROUPED_OPERATORS or iter_subgraphs(node):
        return None
    group = QdqGroup(node)
    is_requantization = is_standard_op(node, "QuantizeLinear")
    for value in node.inputs[:1] if is_requantization else node.inputs:
        if value is not None and value in dequantized:
            dequantize_node, quant = dequantized[value]
            group.input_nodes.append(dequantize_node)
            group.inputs.append((dequantize_node.inputs[0], quant))
        elif value is None or value.const_value is not None or not _may_be_float(value):
            group.inputs.append((value, None))
        else:
            return None
    if is_requantization:
        group.outputs.append((node.outputs[0], get_quant_params(node)))
        return group if group.outputs[0][1] else None
    return group if all(_match_output(group, value) for value in node.outputs) else None


def _match_output(group: QdqGroup, value: ir.Value) -> bool:
    """Add an output of the main node to `group`. Return False if it is an unquantized float."""
    if not _may_be_float(value) or not (value.uses() or value.is_graph_output()):
        group.outputs.append((value, None))
        return True
    consumer = _get_sole_consumer(value)
    if consumer and len(group.main.outputs) == 1 and (bounds := _get_activation_bounds(consumer)):
        group.activation = bounds
        group.output_nodes.append(consumer)
        consumer = _get_sole_consumer(consumer.outputs[0])
    is_quantized = is_standard_op(consumer, "QuantizeLinear")
    if not (consumer and is_quantized and (quant := get_quant_params(consumer))):
        return False
    group.output_nodes.append(consumer)
    group.outputs.append((consumer.outputs[0], quant))
    return True


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _get_sole_consumer(value: ir.Value) -> ir.Node | None:
    uses = list(value.uses())
    if value.is_graph_output() or len(uses) != 1 or uses[0].idx != 0:
        return None
    return uses[0].node if uses[0].node.graph is value.graph else None


def _get_activation_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the bounds of a Relu or of a Clip with constant bounds, or else None."""
    if is_standard_op(node, "Relu"):
        return 0.0, math.inf
    if not is_standard_op(node, "Clip"):
        return None
    bounds = [
        node.attributes.get_float("min", -math.inf),
        node.attributes.get_float("max", math.inf),
    ]
    for index, value in enumerate(node.inputs[1:3]):
        if value is not None:
            if (constant := get_constant(value)) is None or constant.size != 1:
                return None
            bounds[index] = float(constant.item())
    return bounds[0], bounds[1]
