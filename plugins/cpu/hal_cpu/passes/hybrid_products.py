"""Runs the matrix products of hybrid TFLite layers on kernels that read integer weights.

Such a layer quantizes each row of its input to 8 bits, and its weights are integers followed by a
Cast and a Mul. ONNX Runtime would fold those into float32, at 4 or 8 times the memory and time.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, Op, get_constant, graph_pass
from hal_cpu.ort.graph_editor import GraphEditor, find_nodes, match_producer_chain, replace_operator

_CONTRIB = "com.microsoft"
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_ONE, _UINT8_ZERO_POINT = np.array(1, np.float32), np.array(128, np.uint8)


@graph_pass
def rewrite_hybrid_products(model: ir.Model) -> None:
    """Replace the float32 product of each hybrid layer with an integer kernel."""
    editor = GraphEditor(model.graph, "hybrid")
    for node in find_nodes(model, "Gemm", "MatMul"):
        if node.inputs[0] and node.inputs[0].dtype == ir.DataType.FLOAT and _is_from_tflite(node):
            _rewrite_product(editor, node)
    if editor.nodes:
        editor.remove_unused()


def _rewrite_product(editor: GraphEditor, node: ir.Node) -> None:
    """Rewrite the Gemm or MatMul `node` if its weights are scaled integers."""
    x, weights, bias = (*node.inputs, None)[:3]
    builder, is_transposed = editor.insert_before(node), node.op_type == "Gemm"
    if blockwise_chain := match_producer_chain(weights, "Reshape", "Mul", "Cast"):
        result = (
            _build_blockwise_product(builder, x, *_get_weights_and_scales(blockwise_chain[1]), bias)
            if is_transposed
            else None
        )
    elif channelwise_chain := match_producer_chain(weights, "Mul", "Cast"):
        integers, scales = _get_weights_and_scales(channelwise_chain[0])
        if integers is None or scales is None or integers.dtype != np.int8:
            return
        if scales.size > 1 and scales.ndim != 1 + is_transposed:  # not per output channel
            return
        result = _build_rowwise_product(
            builder, x, integers.T if is_transposed else integers, scales.reshape(-1), bias
        )
    else:
        return
    if result is not None:
        replace_operator(node, "Identity", result)


def _is_from_tflite(node: ir.Node) -> bool:
    return (Op(node, {}).source or "").startswith("tflite.")


def _get_weights_and_scales(product: ir.Node) -> tuple[Array | None, Array | None]:
    (cast,) = match_producer_chain(product.inputs[0], "Cast")
    return get_constant(cast.inputs[0]), get_constant(product.inputs[1])


def _build_rowwise_product(
    builder: GraphEditor, x: ir.Value | None, weights: Array, scales: Array, bias: ir.Value | None
) -> ir.Value | None:
    """Match the nodes of `hal.formats.tflite.hybrid.emit_dynamic_quantization` before `x`."""
    add = builder.add
    symmetric = match_producer_chain(x, "Mul", "Round", "Mul")
    asymmetric = match_producer_chain(x, "Mul", "Min", "Round", "Mul")
    nodes = symmetric or asymmetric
    if x is None or x.shape is None or not nodes or not _is_from_tflite(nodes[-1]):
        return None
    float_input, step = nodes[-1].inputs[0], nodes[0].inputs[1]
    if asymmetric and all(length == 1 for length in x.shape[:-1]):  # this kernel has a single scale
        fused_bias = bias if bias is not None and bias.shape == weights.shape[1:] else None
        result = add(
            "DynamicQuantizeMatMul", float_input, weights, scales, None, fused_bias, domain=_CONTRIB
        )
        return result if bias is fused_bias else add("Add", result, bias)
    if symmetric:
        quantized = add("QuantizeLinear", nodes[-1].outputs[0], _ONE, _UINT8_ZERO_POINT)
        sums = add(
            "MatMulIntegerToFloat",
            quantized,
            weights,
            _ONE,
            scales,
            _UINT8_ZERO_POINT,
            domain=_CONTRIB,
        )
    elif len(x.shape) == 2:
        # The kernel has no per-row zero points, so their contribution is subtracted afterward.
        zero_points = add("Sub", np.array(255, np.float32), nodes[1].inputs[1])
        offsets = add("Cast", add("Squeeze", zero_points, [1]), to=ir.DataType.UINT8.value)
        quantized = add("QuantizeLinear", float_input, add("Squeeze", step, [1]), offsets, axis=0)
        sums = add("MatMulIntegerToFloat", quantized, weights, _ONE, scales, domain=_CONTRIB)
        column_sums = weights.sum(0, np.int32, keepdims=True).astype(np.float32) * scales
        sums = add("Gemm", zero_points, -column_sums, sums)
    else:
        return None
    result = add("Mul", sums, step)
    return result if bias is None else add("Add", result, bias)


def _build_blockwise_product(
    builder: GraphEditor,
    x: ir.Value | None,
    weights: Array | None,
    scales: Array | None,
    bias: ir.Value | None,
) -> ir.Value | None:
    """Use MatMulNBits in float32. Its faster int8 mode would round the input a second time."""
    if weights is None or scales is None or weights.ndim != 3 or weights.dtype != np.int8:
        return None
    output_count, block_count, block_size = weights.shape
    if block_size not in _BLOCK_SIZES or scales.shape != (output_count, block_count, 1):
        return None
    if weights.min(initial=0) < -8 or weights.max(initial=0) > 7:
        return None
    nibbles = (weights + 8).view(np.uint8)
    packed = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    attributes = {
        "K": block_count * block_size,
        "N": output_count,
        "bits": 4,
        "block_size": block_size,
        "accuracy_level": 1,
    }
    return builder.add(
        "MatMulNBits", x, packed, scales[..., 0], None, None, bias, domain=_CONTRIB, **attributes
    )
