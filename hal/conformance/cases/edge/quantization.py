"""Valid quantized graphs whose parameters differ from those that integer kernels assume."""

from __future__ import annotations

import numpy as np

from hal.conformance.case import CaseData
from hal.conformance.cases.edge.registry import parse_case, register_cases
from hal.descriptors import to_dtype

_WEIGHTS = np.array([[1, 2], [3, 4]], np.int8)


@register_cases("graph", "dequantized-value-in-subgraph", "uint8")
def build_captured_value(_: str, dtype: str) -> CaseData:
    return parse_case(
        """real = DequantizeLinear(x, scale, zero) row = Unsqueeze(real, axes)
        y = If(negate) <then_branch = negating () => (float[1, 3] a) { a = Neg(row) },
            else_branch = rectifying () => (float[1, 3] b) { b = Relu(row) }>""",
        [{"x": np.array([0, 5, 10], dtype), "negate": np.array(flag)} for flag in (True, False)],
        lambda x, negate: np.array([[1, -1.5, -4] if negate else [0, 1.5, 4]], np.float32),
        constants={"scale": np.float32(0.5), "zero": np.array(2, dtype), "axes": [np.int64(0)]},
    )


@register_cases("graph", "dequantize-without-zero-point", "int32 int8")
def build_default_zero_point(_: str, dtype: str) -> CaseData:
    return parse_case(
        "real = DequantizeLinear(x, scale) y = Reshape(real, shape)",
        {"x": np.array([-5000, -2, 100, 5000]).astype(dtype)},
        lambda x: x.reshape(2, 2).astype(np.float32) / 2,
        constants={"scale": np.float32(0.5), "shape": np.array([2, 2], np.int64)},
    )


@register_cases("graph", "negative-scale", "uint8 int8", ["ArgMax", "MaxPool"])
def build_negative_scale(_: str, dtype: str, operator: str) -> CaseData:
    """The smallest integer has the largest real value."""
    if operator == "ArgMax":
        nodes, expected = "y = ArgMax<axis = 2>(real)", np.array([[[1]]], np.int64)
    else:
        nodes = "pooled = MaxPool<kernel_shape = [4]>(real) y = QuantizeLinear(pooled, scale, zero)"
        expected = np.array([[[3]]], dtype)
    return parse_case(
        f"real = DequantizeLinear(x, scale, zero) {nodes}",
        {"x": np.array([[[20, 3, 50, 9]]], dtype)},
        lambda x: expected,
        constants={"scale": np.float32(-0.5), "zero": np.array(10, dtype)},
    )


@register_cases("graph", "per-axis-scales", "uint8 int8", ["activation-rows", "weight-rows"])
def build_per_axis_product(_: str, dtype: str, variant: str) -> CaseData:
    row_scales, unit_scale = np.array([1, 4], np.float32), np.array(1, np.float32)
    scales = (row_scales, unit_scale) if variant == "activation-rows" else (unit_scale, row_scales)
    constants = {"w": _WEIGHTS, "x_scale": scales[0], "w_scale": scales[1]}
    constants |= {
        "x_zero": np.zeros_like(scales[0], dtype),
        "w_zero": np.zeros_like(scales[1], "i1"),
    }
    return parse_case(
        """left = DequantizeLinear<axis = 0>(x, x_scale, x_zero)
        right = DequantizeLinear<axis = 0>(w, w_scale, w_zero) y = MatMul(left, right)""",
        {"x": np.array([[2, 3], [5, 7]], dtype)},
        lambda x: (x * scales[0].reshape(-1, 1)) @ (_WEIGHTS * scales[1].reshape(-1, 1)),
        constants=constants,
    )


@register_cases("graph", "bias-scale", "uint8 int8", ["Gemm", "Conv"])
def build_independent_bias_scale(_: str, dtype: str, operator: str) -> CaseData:
    """The bias has the scale 2, where integer kernels assume the product of the other two."""
    spatial = (1, 1) if operator == "Conv" else ()
    constants = {"w": _WEIGHTS.T.reshape(2, 2, 1, 1) if spatial else _WEIGHTS}
    constants |= {"b": np.array([10, 20], np.int32), "b_scale": np.array(2, np.float32)}
    constants |= {"scale": np.array(0.5, np.float32), "zero": np.array(0, dtype)}
    return parse_case(
        f"""left = DequantizeLinear(x, scale, zero) right = DequantizeLinear(w, scale, w_zero)
        bias = DequantizeLinear(b, b_scale) product = {operator}(left, right, bias)
        y = QuantizeLinear(product, scale, zero)""",
        {"x": np.array([2, 4], dtype).reshape(1, 2, *spatial)},
        lambda x: ((x.ravel() @ _WEIGHTS / 4 + [20, 40]) * 2).astype(dtype).reshape(x.shape),
        constants=constants | {"w_zero": np.array(0, np.int8)},
    )


@register_cases("graph", "relu-before-quantize", "int4 int8 int16")
def build_relu_before_quantize(_: str, dtype: str) -> CaseData:
    """Quantization does not clamp at 0 unless the zero point is the smallest integer."""
    return parse_case(
        """rectified = Relu(x) quantized = QuantizeLinear(rectified, scale, zero)
        y = DequantizeLinear(quantized, scale, zero)""",
        {"x": np.array([-3, -1, 0.5, 2], np.float32)},
        lambda x: np.maximum(x, 0),
        constants={"scale": np.float32(0.5), "zero": np.zeros((), to_dtype(dtype))},
        opset=21,
    )
