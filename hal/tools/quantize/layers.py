"""Decides from the graph's structure which nodes become integer operators.

Convolutions and matrix products (`LINEAR_OPS`) always do. Other nodes are quantized only where
that keeps data in integers between them, so a CNN is fully quantized, while a transformer's masks
and normalizations stay in float. `per_row` quantizes the dense layers that follow a float node.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from hal.graph import metadata_keys
from hal.graph.value_info import get_constant, is_standard_op
from hal.graph.view import get_user_name

LINEAR_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
ARITHMETIC_OPS = {"Add", "Sub", "Mul"}
_SINGLE_OPERAND_OPS = {
    *("Relu", "Clip", "LeakyRelu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh"),
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"),
    *("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "DepthToSpace", "SpaceToDepth"),
    *("Gather", "Slice", "Split", "Resize", "Softmax", "ArgMax"),
}
_QUANTIZABLE_OPS = LINEAR_OPS | ARITHMETIC_OPS | _SINGLE_OPERAND_OPS | {"Concat", "Pad", "PRelu"}


def get_operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are quantized in the integer form of `node`."""
    inputs = node.inputs[:1] if node.op_type in _SINGLE_OPERAND_OPS else node.inputs
    return [value for value in inputs if value and value.dtype == ir.DataType.FLOAT]


def get_activations(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """Return the non-constant float32 operands and outputs of `nodes`, without duplicates."""
    values = (value for node in nodes for value in (*get_operands(node), *node.outputs))
    activations = (v for v in values if v.dtype == ir.DataType.FLOAT and v.const_value is None)
    return list(dict.fromkeys(activations))


def find_candidates(graph: ir.Graph) -> list[ir.Node]:
    """Return the float32 nodes that have an integer form, except those that emulate integers."""
    emulated = {get_user_name(node) for node in graph if metadata_keys.NOTE in node.metadata_props}
    return [
        node for node in graph if _has_integer_form(node) and get_user_name(node) not in emulated
    ]


def _has_integer_form(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _QUANTIZABLE_OPS:
        return False
    activations = [value for value in get_operands(node) if value.const_value is None]
    if not activations or any(
        is_standard_op(v.producer(), "DequantizeLinear") for v in activations
    ):
        return False
    if node.op_type in LINEAR_OPS - {"MatMul"}:
        biases = [get_constant(value) for value in node.inputs[2:]]
        has_vector_bias = all(bias is not None and bias.ndim == 1 for bias in biases)
        return activations == [node.inputs[0]] and has_vector_bias
    parameters = [v for v in node.inputs[1:] if v] if node.op_type in ("Clip", "Pad") else ()
    if any(value.dtype == ir.DataType.FLOAT and value.const_value is None for value in parameters):
        return False
    return node.op_type != "MaxPool" or len(node.outputs) == 1


def is_conv_or_gemm(node: ir.Node) -> bool:
    """Return whether `node` is a quantizable Conv or Gemm whose input has channels on axis 1."""
    is_channels_first = node.op_type in ("Conv", "Gemm") and not node.attributes.get_int("transA")
    return is_channels_first and _has_integer_form(node)


def is_dense(node: ir.Node) -> bool:
    """Return whether `node` multiplies the last axis of its input by a constant matrix."""
    if node.op_type != "MatMul":
        return node.op_type == "Gemm" and is_conv_or_gemm(node)
    weights = get_constant(node.inputs[1])
    return weights is not None and weights.ndim == 2 and _has_integer_form(node)


def is_activation_matmul(node: ir.Node) -> bool:
    """Return whether `node` is a MatMul of two activations, as in attention."""
    return node.op_type == "MatMul" and all(v.const_value is None for v in get_operands(node))


def get_activation_channel_axis(node: ir.Node) -> int:
    """Return the channel axis of a layer's input and output."""
    return 1 if node.op_type == "Conv" else -1


def get_weight_channel_axis(node: ir.Node) -> int:
    """Return the output-channel axis of a layer's weights."""
    return 0 if node.op_type == "Conv" or node.attributes.get_int("transB") else 1


def reads_only_from(node: ir.Node, producers: Collection[ir.Node]) -> bool:
    """Return whether each operand is a constant, a graph input or an output of `producers`."""
    sources = (value.producer() for value in get_operands(node))
    return all(source is None or source in producers for source in sources)


def find_matmuls_after_float(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Return the dense layers and activation MatMuls that read the output of a float node."""
    integer_nodes: set[ir.Node] = set()
    matmuls = []
    for node in nodes:
        has_integer_inputs = reads_only_from(node, integer_nodes)
        if not has_integer_inputs and (is_dense(node) or is_activation_matmul(node)):
            matmuls.append(node)
        elif node.op_type in LINEAR_OPS or has_integer_inputs:
            integer_nodes.add(node)
    return matmuls


def get_fused_activation(node: ir.Node) -> ir.Node | None:
    """Return the Relu or Clip that is applied to the output of `node` before it is quantized."""
    output = node.outputs[0]
    if node.op_type not in LINEAR_OPS | ARITHMETIC_OPS or output.is_graph_output():
        return None
    consumers = output.consumers()
    if len(consumers) != 1 or consumers[0].graph is not node.graph:
        return None
    return (
        consumers[0]
        if is_standard_op(consumers[0], "Relu") or is_standard_op(consumers[0], "Clip")
        else None
    )


def select_nodes(candidates: Iterable[ir.Node], excluded: Collection[ir.Node]) -> list[ir.Node]:
    """Return the `candidates` to quantize when the `excluded` nodes stay in float."""
    selected: dict[ir.Node, None] = {}
    for node in candidates:
        if node not in excluded and (node.op_type in LINEAR_OPS or reads_only_from(node, selected)):
            selected[node] = None
    fused_nodes = {get_fused_activation(node) for node in selected if node.op_type in LINEAR_OPS}
    # Deselect trailing nodes that only feed float nodes: they would add error and save no time.
    for node in reversed(list(selected)):
        is_final = node.op_type == "ArgMax" or any(v.is_graph_output() for v in node.outputs)
        feeds_selected = any(consumer in selected for consumer in node.successors())
        if not (is_final or feeds_selected or node.op_type in LINEAR_OPS or node in fused_nodes):
            del selected[node]
    return list(selected)
