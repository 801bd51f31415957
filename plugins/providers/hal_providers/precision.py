"""Declines operators that a provider would compute in a narrower type than the model's."""

from __future__ import annotations

import os

import onnx_ir as ir

from hal.plugin import Graph, Op, Options, get_constant, iter_nodes
from hal_cpu.ort import processor
from hal_providers.integers import MAX_EXACT_INTEGER, IntegerRangeAnalysis
from hal_providers.serialization import is_precompiled
from hal_providers.target import Target

QUANTIZATION_OPERATORS = ("QuantizeLinear", "DequantizeLinear")
_PRODUCT_NAMES = ("Conv", "Gemm", "MatMul", "Einsum", "Attention", "LSTM", "GRU", "RNN")
"""Parts of the names of operators that multiply matrices, such as FusedMatMul or DeformConv."""


def find_narrowed_operators(graph: Graph, target: Target, options: Options) -> dict[Op, str]:
    """Return the reason for each of `graph.ops` that would lose precision or range."""
    analysis = None if target.provider.has_exact_integers else IntegerRangeAnalysis(graph.ir.graph)
    reasons = {}
    for op in graph.ops:
        if is_precompiled(op.node):  # its precision was chosen when it was compiled
            continue
        reason = _check_floats(op, target, options) or (analysis and _check_integers(op, analysis))
        if reason := reason or _check_saturation(op, target):
            reasons[op] = reason
    return reasons


def _check_floats(op: Op, target: Target, options: Options) -> str | None:
    nodes = list(iter_nodes(op.nodes))
    dtypes = {value.dtype for node in nodes for value in (*node.inputs, *node.outputs) if value}
    if ir.DataType.DOUBLE in dtypes and not target.provider.has_float64:
        return "it would compute float64 in float32"
    if options.allow_fp16 or op.quantized or op.type in QUANTIZATION_OPERATORS:
        return None
    if ir.DataType.FLOAT not in dtypes:
        return None
    if target.device.type == "npu" and target.provider.name != "cann":
        return "this NPU has no float32: set allow_fp16, or use `hal quantize`"
    uses_tf32 = target.provider.forces_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    float_nodes = (node for node in nodes if not node.op_type.endswith("Integer"))
    if uses_tf32 and any(name in node.op_type for node in float_nodes for name in _PRODUCT_NAMES):
        return "it would multiply in TF32: set allow_fp16, or start with NVIDIA_TF32_OVERRIDE=0"
    return None


def _check_saturation(op: Op, target: Target) -> str | None:
    """Decline an int8 product that OpenVINO would saturate on this CPU.

    Without VNNI, OpenVINO adds pairs of products in int16, which needs 7-bit weights.
    """
    is_openvino_cpu = (target.provider.name, target.device.type) == ("openvino", "cpu")
    if not is_openvino_cpu or op.type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    producers = [value.producer() for value in op.node.inputs[:2] if value]
    integers = [node.inputs[0] for node in producers if node and node.op_type == "DequantizeLinear"]
    if len(integers) < 2 or not processor.saturates_int8():
        return None
    weights = get_constant(integers[1])
    if weights is not None and not ((weights < -64) | (weights > 64)).any():
        return None
    return "its int8 products saturate on a processor without VNNI: quantize with 7-bit weights"


def _check_integers(op: Op, analysis: IntegerRangeAnalysis) -> str | None:
    for node in iter_nodes(op.nodes):
        if value := analysis.find_inexact_value(node):
            return (
                f"it would compute {node.op_type} of {str(value.dtype).lower()} in a narrower "
                f"type, and an operand may exceed {MAX_EXACT_INTEGER:,}"
            )
    return None
