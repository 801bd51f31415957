"""Rewrites QLinear operators (ONNX's and ONNX Runtime's) as the QDQ groups that compile."""

from typing import Any

import numpy as np

from hal.plugin import Mapper, Op

_FLOAT_OP_TYPES = {
    ("", "QLinearConv"): "Conv",
    ("", "QLinearMatMul"): "MatMul",
    ("com.microsoft", "QGemm"): "Gemm",
    **{
        ("com.microsoft", f"QLinear{name}"): name
        for name in (
            *("Add", "Mul", "Concat", "LeakyRelu", "Sigmoid", "Softmax"),
            *("AveragePool", "GlobalAveragePool"),
        )
    },
}


def convert_to_qdq(op: Op, mapper: Mapper) -> Any:
    """Return the value that replaces the output of `op`, or None if it cannot be rewritten."""
    op_type, attrs = _FLOAT_OP_TYPES.get((op.domain, op.type)), dict(op.node.attributes)
    if op_type is None or op.attrs.get("channels_last"):
        return None
    attrs.pop("channels_last", None)
    mapper.opset = 13
    if "opset" in attrs and attrs.pop("opset").value < 13:
        return None  # before opset 13, Softmax flattens its input
    # Each operand is followed by its scale and zero point. The output's scale and zero point come
    # first in Concat, after the bias in Gemm, and directly after the operands otherwise.
    inputs: list[Any] = [*op.inputs, *[None] * 9]
    if op_type == "Concat":
        operands, bias, output_quant = op.inputs[2:], None, inputs[:2]
    elif op_type == "Gemm":
        operands, bias, output_quant = inputs[:6], inputs[6], inputs[7:9]
    else:
        end = 6 if op_type in ("Conv", "MatMul", "Add", "Mul") else 3
        operands, output_quant, bias = inputs[:end], inputs[end : end + 2], inputs[8]
    has_dynamic_bias_scale = bias and (inputs[1].constant is None or inputs[4].constant is None)
    if output_quant[0] is None or has_dynamic_bias_scale:
        return None
    # Only weights have per-channel scales.
    axis = 0 if op_type == "Conv" or op.attrs.get("transB") else -1
    values = [
        mapper.add("DequantizeLinear", *operands[i : i + 3], axis=axis if i else 1)
        for i in range(0, len(operands), 3)
    ]
    if bias:
        bias_scales = np.squeeze(inputs[1].constant * inputs[4].constant * op.attrs.get("alpha", 1))
        values.append(mapper.add("DequantizeLinear", bias, mapper.constant(bias_scales), axis=-1))
    zero_point = output_quant[1] or mapper.constant(0, operands[0].dtype)
    (result,) = mapper.add_node(op_type, values, attrs)
    return mapper.add("QuantizeLinear", result, output_quant[0], zero_point)
