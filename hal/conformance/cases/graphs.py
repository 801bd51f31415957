"""Graphs of several nodes, which expose bugs in fusion, layout conversion and buffer reuse."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from hal.compare import Tolerance
from hal.conformance.case_builder import CaseBuilder
from hal.conformance.cases import qdq
from hal.conformance.cases.family import register_family
from hal.conformance.distributions import Normal, Permutation, Uniform


def _add_conv(
    case: CaseBuilder,
    x: ir.Value,
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    **attributes: Any,
) -> ir.Value:
    in_channels //= attributes.get("group", 1)
    shape = (out_channels, in_channels, kernel_size, kernel_size)
    weight = case.add_weight(shape, Normal(1.4 / (in_channels**0.5 * kernel_size)))
    bias = case.add_weight((out_channels,), Normal(0.3))
    return case.add("Conv", x, weight, bias, pads=[kernel_size // 2] * 4, **attributes)


def _add_dense(case: CaseBuilder, x: ir.Value, in_channels: int, out_channels: int) -> ir.Value:
    weight = case.add_weight((in_channels, out_channels), Normal(in_channels**-0.5))
    bias = case.add_weight((out_channels,), Normal(0.3))
    return case.add("Add", case.add("MatMul", x, weight), bias)


def _add_batch_norm(case: CaseBuilder, x: ir.Value, channel_count: int) -> ir.Value:
    scale, variance = (case.add_weight((channel_count,), Uniform(0.5, 1.5)) for _ in range(2))
    bias, mean = (case.add_weight((channel_count,)) for _ in range(2))
    return case.add("BatchNormalization", x, scale, bias, mean, variance)


@register_family("fusion", "fusion", group="graph", float32=18)
def build_fusion_pattern(case: CaseBuilder) -> None:
    """A Conv or MatMul with a fusable epilogue. The intermediate value may have other uses."""
    is_convolution = case.choose(True, False)
    x = case.add_input((case.choose_batch_size(), 8, 5, 8))
    y = _add_conv(case, x, 8, 8, case.choose(1, 3)) if is_convolution else _add_dense(case, x, 8, 8)
    epilogue = case.choose("Relu", "Clip", "Sigmoid", "Add", "Sub", "Mul")
    bounds = (np.float32(-0.5), np.float32(1)) if epilogue == "Clip" else ()
    operands = (x, y) if epilogue in ("Add", "Sub", "Mul") else (y, *bounds)
    z = case.add(epilogue, *operands)
    match case.choose("alone", "output", "branch"):
        case "output":
            case.extra_outputs.append(y)
        case "branch":
            case.add("Mul", z, y)


@register_family("branches", "branches", group="graph", float32=12)
def build_random_graph(case: CaseBuilder) -> None:
    """A random graph with shared weights, values that are read twice, and several outputs."""
    shape = (case.choose_batch_size(), 6, 6)
    values = [case.add_input(shape), case.add_input(shape)]
    shared_weight = case.add_weight((6, 6), Normal(0.4))
    op_types = case.choose(
        ("Add", "Mul", "Relu"), ("Add", "MatMul", "Relu"), ("Sub", "Tanh", "Transpose", "MatMul")
    )
    for _ in range(9):
        op_type, recent = str(case.rng.choice(op_types)), values[-4:]
        a, b = (recent[index] for index in case.rng.choice(len(recent), 2, replace=False))
        second = {"Add": b, "Sub": b, "Mul": shared_weight, "MatMul": shared_weight}.get(op_type)
        values.append(
            case.add(op_type, a, second, perm=[0, 2, 1] if op_type == "Transpose" else None)
        )


@register_family("aliases", "aliases", group="graph", float32=4)
def build_aliasing_outputs(case: CaseBuilder) -> None:
    """Outputs that an engine could return as views of an input, a weight or each other."""
    x = case.add_input((4, 6))
    y = case.choose(x, None) or case.add("Add", x, x)
    case.add("Reshape", y, [6, 4])
    case.add(case.choose("Identity", "Flatten"), y)
    if y is not x:
        case.extra_outputs.append(y)


@register_family("shortcuts", "shortcuts", group="graph", float32=12)
def build_unfusable_pair(case: CaseBuilder) -> None:
    """Pairs of nodes that resemble a pattern that optimizers merge, but must not be merged."""
    x = case.add_input((2, 4, 6, 6), Uniform(-3, 1))
    padding, window = case.constant([0, 0, 1, 1] * 2), {"kernel_shape": [3, 3]}
    match case.index:
        case 0 | 1:  # Explicit zeros differ from a pool's implicit padding.
            case.add(("MaxPool", "AveragePool")[case.index], case.add("Pad", x, padding), **window)
        case 2:
            case.add("AveragePool", case.add("Pad", x, padding), pads=[1] * 4, **window)
        case 3:
            _add_conv(case, case.add("Pad", x, padding, np.float32(2)), 4, 4, 3)
        case 4:  # The padding must not be normalized.
            _add_conv(case, _add_batch_norm(case, x, 4), 4, 4, 3)
        case 5:
            case.add("Clip", case.add("Relu", x), np.float32(-2), np.float32(0.5))
        case 6 | 7:
            narrow_type = (TensorProto.INT32, TensorProto.BOOL)[case.index - 6]
            case.add("Cast", case.add("Cast", x, to=narrow_type), to=TensorProto.FLOAT)
        case 8:
            case.add("Transpose", case.add("Transpose", x, perm=[0, 2, 3, 1]), perm=[0, 2, 3, 1])
        case 9:  # Broadcasts along the width, which equals the channel count.
            case.add("Mul", _add_conv(case, x, 4, 6, 1), case.add_weight((6,)))
        case 10:  # Adding zeros still broadcasts.
            case.add("Add", case.add("Relu", x), np.zeros((3, 1, 1, 1, 1), np.float32))
        case 11:
            case.add("Softmax", case.add("Transpose", x, perm=[0, 3, 1, 2]), axis=1)


@register_family("mlp", "mlp", group="graph", float32=3, float16=1)
def build_mlp(case: CaseBuilder) -> None:
    x = case.add_input((case.choose_batch_size(), 20))
    for in_channels, out_channels in ((20, 67), (67, 33)):
        x = case.add("Relu", _add_dense(case, x, in_channels, out_channels))
    _add_dense(case, x, 33, 10)


@register_family("resnet", "resnet", group="graph", float32=2, float16=1)
def build_resnet(case: CaseBuilder) -> None:
    case.choose_opset()
    x = case.add_input((case.choose_batch_size(), 3, 33, 33))
    x = case.add("Relu", _add_batch_norm(case, _add_conv(case, x, 3, 16, 7, strides=[2, 2]), 16))
    x = case.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    residual = _add_conv(case, case.add("Relu", _add_conv(case, x, 16, 16, 3)), 16, 16, 3)
    x = case.add("Relu", case.add("Add", residual, x))
    residual = case.add("Relu", _add_conv(case, x, 16, 24, 3, strides=[2, 2]))
    residual = _add_conv(case, residual, 24, 24, 3)
    x = case.add("Relu", case.add("Add", residual, _add_conv(case, x, 16, 24, 1, strides=[2, 2])))
    x = case.add("Flatten", case.add("GlobalAveragePool", x))
    case.add("Gemm", x, case.add_weight((10, 24), Normal(0.2)), case.add_weight((10,)), transB=1)


@register_family("mobilenet", "mobilenet", group="graph", float32=2)
def build_mobilenet(case: CaseBuilder) -> None:
    x = case.add_input((case.choose_batch_size(), 8, 13, 13))
    y = case.add("HardSwish", _add_conv(case, x, 8, 24, 1))
    y = _add_conv(case, y, 24, 24, case.choose(3, 5), group=24)
    y = case.add("Clip", y, np.float32(0), np.float32(6))
    gate = case.add("HardSigmoid", _add_conv(case, case.add("GlobalAveragePool", y), 24, 24, 1))
    case.add("Add", _add_conv(case, case.add("Mul", y, gate), 24, 8, 1), x)


@register_family("unet", "unet", group="graph", float32=2)
def build_unet(case: CaseBuilder) -> None:
    x = case.add_input((case.choose_batch_size(), 3, 12, 20))
    skip = case.add("LeakyRelu", _add_conv(case, x, 3, 8, 3), alpha=0.1)
    x = _add_conv(case, case.add("AveragePool", skip, kernel_shape=[2, 2], strides=[2, 2]), 8, 8, 3)
    if case.choose(True, False):
        x = case.add("Resize", x, None, np.array([1, 1, 2, 2], np.float32), mode="linear")
    else:
        x = case.add("ConvTranspose", x, case.add_weight((8, 8, 2, 2), Normal(0.3)), strides=[2, 2])
    case.add("Sigmoid", _add_conv(case, case.add("Concat", skip, x, axis=1), 16, 1, 1))


@register_family("transformer", "transformer", group="graph", float32=3)
def build_transformer(case: CaseBuilder) -> None:
    """An encoder layer as exporters write it, with shape arithmetic and a mask."""
    case.opset, batch_size, width = 17, case.choose_batch_size(), 32
    embeddings = case.add_weight((50, width))
    x = case.add("Gather", embeddings, case.add_input((batch_size, 11), Uniform(0, 50), "int64"))
    leading_sizes = case.add("Slice", case.add("Shape", x), [0], [2])
    head_shape = case.add("Concat", leading_sizes, [4, 8], axis=0)

    def add_projection(permutation: list[int]) -> ir.Value:
        heads = case.add("Reshape", _add_dense(case, x, width, width), head_shape)
        return case.add("Transpose", heads, perm=permutation)

    query, key, value = map(add_projection, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    scores = case.add("Div", case.add("MatMul", query, key), np.float32(8**0.5))
    mask = case.add_input((batch_size, 1, 1, 11), Permutation(0, 0, 0, 0, -1e4))
    context = case.add("MatMul", case.add("Softmax", case.add("Add", scores, mask)), value)
    context = case.add("Reshape", case.add("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, -1])
    x = case.add("Add", x, _add_dense(case, context, width, width))
    x = case.add("LayerNormalization", x, case.add_weight((width,)), case.add_weight((width,)))
    y = _add_dense(case, x, width, 48)
    gate = case.add("Add", case.add("Erf", case.add("Div", y, np.float32(2**0.5))), np.float32(1))
    gelu = case.add("Mul", case.add("Mul", y, gate), np.float32(0.5))
    case.add("Add", x, _add_dense(case, gelu, 48, width))


@register_family("quantized_cnn", "quantized-cnn", group="graph", int8=4, uint8=2)
def build_quantized_cnn(case: CaseBuilder) -> None:
    """Integer inputs and outputs. Each layer may add an error of one quantization step."""
    x = qdq.add_input(case, (case.choose_batch_size(), 3, 14, 14))
    a = qdq.add_linear_layer(
        case, "Conv", x, (8, 3, 3, 3), pads=[1] * 4, strides=[2, 2], activation="Relu"
    )
    b = qdq.add_linear_layer(
        case, "Conv", a, (8, 1, 3, 3), pads=[1] * 4, group=8, activation="Clip"
    )
    b = qdq.add_linear_layer(case, "Conv", b, (8, 8, 1, 1), per_channel=case.choose(True, False))
    real_sum = case.add("Add", qdq.add_dequantize(case, a), qdq.add_dequantize(case, b))
    y = qdq.add_quantize(case, real_sum, *qdq.choose_parameters(case, b.rms))
    pooled = case.add("MaxPool", qdq.add_dequantize(case, y), kernel_shape=[2, 2], strides=[2, 2])
    qdq.add_quantize(case, pooled, y.scale, y.zero_point)


@register_family("quantized_mlp", "quantized-mlp", group="graph", int8=2, uint8=2)
def build_quantized_mlp(case: CaseBuilder) -> None:
    """Float inputs and outputs, as quantization tools produce."""
    real = case.add_input((case.choose_batch_size(), 40), dtype=np.float32)
    x = qdq.add_quantize(case, real, *qdq.choose_parameters(case, rms=1))
    x = qdq.add_linear_layer(case, "Gemm", x, (24, 40), transB=1, activation="Relu")
    y = qdq.add_linear_layer(case, "Gemm", x, (10, 24), transB=1)
    qdq.add_dequantize(case, y)
    case.tolerance = Tolerance(absolute=2.01 * y.scale)
