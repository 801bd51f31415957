"""The channel table of `Matrix` and `Depthwise` commands: biases, scales and zero points."""

from math import prod

import numpy as np

from hal.plugin import Array, DeclineError, Op, Operand
from hal_npu_sim.compiler.lowering import (
    create_scale,
    dequantize_constant,
    get_parameter,
    get_quantization,
    get_static_shape,
    is_from_tflite,
    require,
)
from hal_npu_sim.compiler.tensors import Tensor


def create_channel_table(
    op: Op, axis: int | None, channel_count: int, depth: int, repeats: int = 1
) -> Tensor:
    """Return the bias, scale and weight zero point of each output channel, packed as a table.

    The weights' channels are along `axis`, and repeat `repeats` times. `depth` is the number of
    products in each sum.
    """
    weights, params = op.inputs[1], op.inputs[1].quant
    if params is None or params.block_size:
        raise DeclineError("its weights need one scale, or one per output channel")
    input_scale = get_quantization(op.inputs[0]).scale
    output_scale = get_quantization(op.outputs[0]).scale
    is_per_tensor = len(params.scales) == 1
    require(is_per_tensor or params.axis == axis, "its weights' scales are not per output channel")
    require(
        is_per_tensor or len(params.scales) * repeats == channel_count,
        "its scales do not match its channel count",
    )
    sum_scales = np.resize(params.scales, channel_count) * input_scale * op.attrs.get("alpha", 1)
    zero_points = np.resize(params.zero_points, channel_count)
    _check_accumulator(weights, zero_points, depth, channel_count // repeats, axis)
    biases = _get_bias(op, sum_scales, output_scale)
    return _pack_table(biases, sum_scales / output_scale, zero_points)


def create_zero_point_table(op: Op, axis: int | None, channel_count: int, depth: int) -> Tensor:
    """Return the table of a MatMulInteger, which holds only the weights' zero points."""
    zero_points = get_zero_points(op, 3)
    require(
        zero_points.shape in ((), (1,), (channel_count,)),
        "its weights' zero points are not per column",
    )
    zero_points = np.resize(zero_points, channel_count)
    _check_accumulator(op.inputs[1], zero_points, depth, channel_count, axis)
    return _pack_table(np.zeros(channel_count, int), np.zeros(channel_count), zero_points)


def get_zero_points(op: Op, index: int) -> Array:
    """Return the zero points in input `index` of a MatMulInteger, or 0 if it is omitted."""
    values = get_parameter(op, "zero point", index)
    return np.asarray(0 if values is None else values)


def create_affine_table(op: Op, gains: Array, offsets: Array) -> tuple[Tensor, Tensor]:
    """Return the weights and the table that compute `gain * x + offset` per channel."""
    gains = gains * get_quantization(op.inputs[0]).scale
    output_scale = get_quantization(op.outputs[0]).scale
    require(np.isfinite(gains + offsets).all(), "its constants are not finite")
    sum_scales = np.maximum(np.abs(gains) / 127, output_scale / 4096)
    biases = _quantize_biases(offsets, sum_scales, output_scale)
    table = _pack_table(biases, sum_scales / output_scale, np.zeros(len(biases), int))
    return Tensor.from_constant(np.rint(gains / sum_scales), np.int8), table


def _pack_table(biases: Array, factors: Array, zero_points: Array) -> Tensor:
    multipliers, exponents = np.array(list(map(create_scale, factors.tolist()))).T
    return Tensor.from_constant([biases, multipliers, exponents << 8 | zero_points & 255], np.int32)


def _check_accumulator(
    weights: Operand, zero_points: Array, depth: int, channel_count: int, axis: int | None
) -> None:
    max_weight_sum = depth * 255
    if max_weight_sum * 255 >= 2**31 and weights.constant is not None:
        rows = np.moveaxis(weights.constant, axis or 0, 0).reshape(channel_count, -1)
        max_weight_sum = max(
            np.abs(row.astype(np.int64) - zero_point).sum()
            for row, zero_point in zip(rows, zero_points, strict=False)
        )
    require(max_weight_sum * 255 < 2**31, "its sums could overflow the int32 accumulators")


def _get_bias(op: Op, sum_scales: Array, output_scale: float) -> Array:
    """Return the bias, quantized to the accumulators' per-channel `sum_scales`."""
    bias = op.input(2)
    if bias is None:
        return np.zeros(len(sum_scales), np.int64)
    if bias.constant is None:
        raise DeclineError("its bias must be constant")
    shape, params = get_static_shape(bias), bias.quant
    require(
        prod(shape[:-1]) == 1 and prod(shape) in (1, len(sum_scales)),
        "its bias must be one row",
    )
    if is_from_tflite(op):  # TFLite's kernels ignore the bias's own scale
        return np.resize(bias.constant, len(sum_scales))
    if params and not params.block_size:  # in float64: float32 has too few bits for an int32
        values = (bias.constant.ravel() - np.array(params.zero_points)) * params.scales
    else:
        values = dequantize_constant(bias).ravel()
    return _quantize_biases(values * op.attrs.get("beta", 1), sum_scales, output_scale)


def _quantize_biases(biases: Array, sum_scales: Array, output_scale: float) -> Array:
    """Quantize real `biases` to int32. The error must be at most `output_scale / 4`."""
    rounded = np.rint(biases / sum_scales).clip(-(2**31), 2**31 - 1)
    error = np.abs(rounded * sum_scales - biases) - np.abs(biases) * 2**-23
    require(
        (error <= output_scale / 4).all(), "its bias does not fit int32 at the accumulators' scale"
    )
    integers: Array = rounded.astype(np.int64)
    return integers
