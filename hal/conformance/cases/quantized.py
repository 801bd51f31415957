"""QDQ groups, per tensor and per channel, and the operators with integer operands."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.helper import np_dtype_to_tensor_dtype

from hal.compare import Tolerance
from hal.conformance.case_builder import CaseBuilder
from hal.conformance.cases import qdq
from hal.conformance.cases.elementwise import BROADCAST_SHAPES
from hal.conformance.cases.family import register_family
from hal.conformance.cases.reductions import add_reduction
from hal.conformance.cases.windows import choose_channels, choose_pool_window, choose_window
from hal.conformance.distributions import Normal, Permutation, Uniform


def _choose_layer_options(case: CaseBuilder) -> dict[str, Any]:
    return {
        "per_channel": case.choose(True, False),
        "activation": case.choose(None, None, "Relu", "Clip"),
    }


@register_family("conv", "Conv", group="quantized", int8=42, uint8=14)
def build_conv(case: CaseBuilder) -> None:
    case.choose_opset(13)
    sizes, attributes = choose_window(case, case.choose(2, 2, 2, 2, 2, 1))
    group, in_channels, out_channels = choose_channels(case)
    x = qdq.add_input(case, (case.choose_batch_size(), group * in_channels, *sizes))
    shape = (group * out_channels, in_channels, *attributes["kernel_shape"])
    qdq.add_linear_layer(
        case, "Conv", x, shape, group=group, **_choose_layer_options(case), **attributes
    )


@register_family("wide_conv", "Conv", group="quantized", kind="large", int8=2, uint8=1)
def build_large_conv(case: CaseBuilder) -> None:
    size, in_channels, out_channels, kernel_size = ((19, 67, 70, 3), (9, 1030, 35, 1))[case.index]
    x = qdq.add_input(case, (1, in_channels, size, size + 2))
    shape = (out_channels, in_channels, kernel_size, kernel_size)
    qdq.add_linear_layer(case, "Conv", x, shape, pads=[kernel_size // 2] * 4)


@register_family("dense", "Gemm MatMul", group="quantized", int8=12, uint8=6)
def build_dense(case: CaseBuilder) -> None:
    case.choose_opset(13)
    rows, depth, columns = case.choose((1, 64, 10), (5, 7, 3), (67, 131, 69), (3, 1030, 70))
    is_transposed = case.op_type == "Gemm" and case.choose(True, False)
    is_batched = case.op_type == "MatMul" and case.choose(True, False)
    batch_shape = (case.choose_batch_size(),) if is_batched else ()
    x = qdq.add_input(case, (*batch_shape, rows, depth))
    shape = (columns, depth) if is_transposed else (depth, columns)
    options = _choose_layer_options(case)
    options |= {"transB": 1} if is_transposed else {"axis": 1}
    qdq.add_linear_layer(case, case.op_type, x, shape, **options)


@register_family("two_activations", "MatMul", group="quantized", int8=2, uint8=1)
def build_activation_matmul(case: CaseBuilder) -> None:
    a, b = qdq.add_input(case, (2, 3, 9, 16)), qdq.add_input(case, (2, 3, 16, 11))
    real = case.add("MatMul", qdq.add_dequantize(case, a), qdq.add_dequantize(case, b))
    qdq.add_quantize(case, real, *qdq.choose_parameters(case, 4 * a.rms * b.rms))


@register_family("binary", "Add Mul Sub", group="quantized", int8=7, uint8=3)
def build_binary(case: CaseBuilder) -> None:
    left_shape, right_shape = BROADCAST_SHAPES[case.index]
    a, b = qdq.add_input(case, left_shape), qdq.add_input(case, right_shape, case.choose(1, 0.3, 2))
    if case.choose(False, False, True):
        b.value = case.add_weight(right_shape)
    real = case.add(case.op_type, qdq.add_dequantize(case, a), qdq.add_dequantize(case, b))
    rms = a.rms * b.rms if case.op_type == "Mul" else math.hypot(a.rms, b.rms)
    real = qdq.add_activation(case, real, case.choose(None, None, "Relu"), 0)
    qdq.add_quantize(case, real, *qdq.choose_parameters(case, rms))


def _add_output_quantize(case: CaseBuilder, x: qdq.QuantizedValue, real: ir.Value) -> None:
    """Quantize with the parameters of `x`, as converters do for data movement, or with new ones."""
    is_same_scale = case.choose(True, True, False)
    parameters = (x.scale, x.zero_point) if is_same_scale else qdq.choose_parameters(case, x.rms)
    qdq.add_quantize(case, real, *parameters)


@register_family("pool", "AveragePool MaxPool", group="quantized", int8=16, uint8=4)
def build_pool(case: CaseBuilder) -> None:
    case.choose_opset(13)
    sizes, attributes = choose_pool_window(case, 2)
    x = qdq.add_input(case, (case.choose_batch_size(), case.choose(3, 16, 19), *sizes))
    _add_output_quantize(case, x, case.add(case.op_type, qdq.add_dequantize(case, x), **attributes))


@register_family("mean", "GlobalAveragePool ReduceMean", group="quantized", int8=4, uint8=2)
def build_mean(case: CaseBuilder) -> None:
    case.choose_opset(13)
    x = qdq.add_input(case, (case.choose_batch_size(), 35, *case.choose((7, 7), (3, 5), (25, 5))))
    real = qdq.add_dequantize(case, x)
    if case.op_type == "ReduceMean":
        axes = case.choose([2, 3], [1, 2], [-1])
        real = add_reduction(case, real, axes, keepdims=case.choose(None, 0))
    else:
        real = case.add(case.op_type, real)
    _add_output_quantize(case, x, real)


@register_family(
    "activation",
    "HardSwish LeakyRelu Relu Sigmoid Softmax Tanh",
    group="quantized",
    int8=3,
    uint8=2,
)
def build_activation(case: CaseBuilder) -> None:
    x = qdq.add_input(
        case, (case.choose_batch_size(), *case.choose((12,), (31, 10), (1001,))), case.choose(1, 3)
    )
    attributes = {"alpha": case.choose(None, 0.2)} if case.op_type == "LeakyRelu" else {}
    real = case.add(case.op_type, qdq.add_dequantize(case, x), **attributes)
    min_integer = int(np.iinfo(case.dtype).min)
    fixed_parameters = {
        "Sigmoid": (1 / 256, min_integer),
        "Softmax": (1 / 256, min_integer),
        "Tanh": (1 / 128, min_integer + 128),
    }
    qdq.add_quantize(
        case, real, *fixed_parameters.get(case.op_type, qdq.choose_parameters(case, x.rms))
    )


@register_family(
    "movement",
    "Concat Flatten Identity Pad Reshape Resize Slice Transpose",
    group="quantized",
    int8=3,
    uint8=2,
)
def build_data_movement(case: CaseBuilder) -> None:
    x = qdq.add_input(case, (case.choose_batch_size(), 4, 6, 10))
    real = qdq.add_dequantize(case, x)
    match case.op_type:
        case "Concat":
            other = qdq.QuantizedValue(x.value, *qdq.choose_parameters(case, rms=1))
            real = case.add(
                case.op_type, real, qdq.add_dequantize(case, other), axis=case.choose(1, -1)
            )
        case "Pad":  # The real value 0 is the zero point.
            real = case.add(case.op_type, real, [0, 0, 1, 2, 0, 1, 0, 3])
        case "Reshape":
            real = case.add(case.op_type, real, [0, -1, 5])
        case "Resize":
            scales = case.constant([1, 1, 2, 2], np.float32)
            real = case.add(case.op_type, real, None, scales, mode=case.choose("nearest", "linear"))
        case "Slice":
            real = case.add(case.op_type, real, [1, 0], [5, 9], [2, 3], [1, 2])
        case "Transpose":
            real = case.add(case.op_type, real, perm=[0, 2, 3, 1])
        case "Flatten":
            real = case.add(case.op_type, real)
    _add_output_quantize(case, x, real)


def _add_parameters(
    case: CaseBuilder, shape: tuple[int, ...], dtype: str
) -> tuple[list[ir.Value | None], dict[str, Any]]:
    """Add a per-tensor, per-axis or blockwise scale and zero point. Also return the attributes."""
    axis, block_size = case.choose(
        (None, None), (None, None), (0, None), (-1, None), (1, None), (1, 4)
    )
    parameter_shape: tuple[int, ...] = () if axis is None else (shape[axis],)
    if block_size:
        parameter_shape = shape[0], math.ceil(shape[1] / block_size), *shape[2:]
    scale = case.add_weight(parameter_shape, Uniform(0.01, 0.05), np.float32)
    zero_point = case.add_weight(parameter_shape, Uniform(0, 1 if dtype == "int32" else 100), dtype)
    case.opset = 21 if block_size else case.opset
    return [scale, zero_point], {"axis": axis, "block_size": block_size}


@register_family("quantize", "QuantizeLinear", float32=12)
def build_quantize(case: CaseBuilder) -> None:
    case.choose_opset(13)
    dtype = case.choose("int8", "uint8")
    inputs, attributes = _add_parameters(case, (5, 7, 9), dtype)
    if case.opset >= 21 and case.choose(True, False):
        inputs[1], attributes["output_dtype"] = None, np_dtype_to_tensor_dtype(np.dtype(dtype))
    case.add(case.op_type, case.add_input((5, 7, 9), Normal(2)), *inputs, **attributes)


@register_family("ties", "QuantizeLinear", kind="special", float32=4)
def build_quantize_ties(case: CaseBuilder) -> None:
    """With a power-of-two scale, results are exact: ties round to even, large values saturate."""
    case.tolerance = Tolerance()
    tie_values = (np.arange(-20, 20) / 8).tolist()
    x = case.add_input(
        (50,), Permutation(*tie_values, 0.06, -0.19, 40, -40, 1e6, -1e6, 1e12, -1e12)
    )
    zero_point = case.constant(case.choose(0, 3), case.choose("int8", "uint8"))
    case.add(case.op_type, x, np.float32(0.25), zero_point)


@register_family("dequantize", "DequantizeLinear", int8=6, uint8=6, int32=2)
def build_dequantize(case: CaseBuilder) -> None:
    case.choose_opset(13)
    inputs, attributes = _add_parameters(case, (5, 7, 9), case.dtype.name)
    if case.index == 5:
        case.opset, attributes["output_dtype"] = 23, np_dtype_to_tensor_dtype(np.dtype(np.float16))
    case.add(case.op_type, case.add_input((5, 7, 9)), *inputs, **attributes)


@register_family("dynamic_quantize", "DynamicQuantizeLinear", float32=3)
def build_dynamic_quantize(case: CaseBuilder) -> None:
    x = case.add_input(
        (case.choose_batch_size(), 7, 33), Uniform(*case.choose((-1, 3), (1, 2), (-4, -1)))
    )
    case.add_multi_output(case.op_type, 3, x)


@register_family(
    "integer_products", "ConvInteger MatMulInteger QLinearConv QLinearMatMul", uint8=8, int8=4
)
def build_integer_product(case: CaseBuilder) -> None:
    """Operands span their full range, so the sum of two products can overflow 16 bits."""
    attributes: dict[str, Any] = {}
    if "Conv" in case.op_type:
        sizes, attributes = choose_window(case, 2)
        attributes["group"], in_channels, out_channels = choose_channels(case)
        channel_count = attributes["group"] * out_channels
        input_shape = (2, attributes["group"] * in_channels, *sizes)
        weight_shape = (channel_count, in_channels, *attributes["kernel_shape"])
    else:
        input_shape, weight_shape = case.choose(((5, 7), (7, 3)), ((2, 33, 131), (131, 69)))
        channel_count = weight_shape[1]
    x = qdq.add_input(case, input_shape)
    weight_dtype = np.dtype(case.choose("int8", case.dtype.name))
    limits, parameter_shape = np.iinfo(weight_dtype), case.choose((), (channel_count,))
    w = case.add_operand(weight_shape, Uniform(limits.min, limits.max + 1), weight_dtype)
    x_zero_point = case.dtype.type(x.zero_point)
    w_zero_point = np.full(parameter_shape, 0 if limits.min else 120, weight_dtype)
    if "Integer" in case.op_type:
        case.add(case.op_type, x.value, w, x_zero_point, w_zero_point, **attributes)
        return
    scales = case.add_weight(parameter_shape, Uniform(0.5, 1.5), np.float32)
    y_scale, y_zero_point = qdq.choose_parameters(
        case, x.rms * 73 * (math.prod(weight_shape) / channel_count) ** 0.5
    )
    inputs: list[Any] = [x.value, np.float32(x.scale), x_zero_point, w, scales, w_zero_point]
    inputs += np.float32(y_scale), case.dtype.type(y_zero_point)
    if "Conv" in case.op_type:
        inputs.append(case.add_weight((channel_count,), Normal(3000), np.int32))
    case.add(case.op_type, *inputs, **attributes)
