"""Convolutions and integer matrix products, computed as BLAS matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel
from hal.ops.kernels.windows import Window, create_trailing_slices

_MAX_IM2COL_ELEMENTS = 1 << 21
"""The number of patch elements that are copied for one matrix product."""


def _convolve(x: Array, w: Array, group: int = 1, **geometry: Any) -> Array:
    geometry["kernel_shape"] = w.shape[2:]
    window = Window(x.shape[2:], **geometry)
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"weights {w.shape} with group={group} cannot read {x.shape[1]} channels")
    depth, (height, *row_shape) = math.prod(w.shape[1:]), window.output_shape
    weights = w.reshape(group, len(w) // group, depth)
    y = np.empty((len(x), len(w), *window.output_shape), x.dtype)
    patches = window.view_patches(window.pad_input(x, 0))
    tile_rows = max(_MAX_IM2COL_ELEMENTS // max(group * depth * math.prod(row_shape), 1), 1)
    tile_images = max(tile_rows // max(height, 1), 1)
    for image, row in product(range(0, len(x), tile_images), range(0, height, tile_rows)):
        rows = (slice(row, row + tile_rows), *[slice(None)] * len(row_shape))
        tile: Any = (slice(image, image + tile_images), ..., *rows)
        result = y[tile]
        columns = patches[tile].reshape(len(result), group, depth, math.prod(result.shape[2:]))
        result[...] = (weights @ columns).reshape(result.shape)
    return y


def _reshape_per_channel(values: Array, rank: int) -> Array:
    """Reshape `values` to broadcast along the first of `rank` trailing axes."""
    return values.reshape(-1, *[1] * (rank - 1))


def _reshape_per_row(values: Array | None) -> Any:
    """Reshape a vector of quantization parameters to broadcast along the rows of a matrix."""
    if values is None or values.ndim != 1 or values.size <= 1:
        return values
    return values[:, None]


def _subtract_zero_point(integers: Array, zero_point: Array | None) -> Array:
    """Subtract in float64, in which products and sums of 8-bit integers are exact."""
    offset = 0 if zero_point is None else zero_point.astype(np.float64)
    centered: Array = integers.astype(np.float64) - offset
    return centered


def _requantize(accumulator: Array, multiplier: Array, zero_point: Array) -> Array:
    limits = np.iinfo(zero_point.dtype)
    rounded = np.rint(accumulator * multiplier) + zero_point.item()
    return np.asarray(np.clip(rounded, limits.min, limits.max)).astype(zero_point.dtype)


@register_kernel("Conv")
def compute_conv(x: Array, w: Array, bias: Array | None = None, **attributes: Any) -> Array:
    y = _convolve(x, w, **attributes)
    if bias is not None:
        y += _reshape_per_channel(bias, x.ndim - 1)
    return y


@register_kernel("ConvInteger")
def compute_conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attributes: Any
) -> Array:
    w_zero = None if w_zero is None else _reshape_per_channel(w_zero, w.ndim)
    x, w = _subtract_zero_point(x, x_zero), _subtract_zero_point(w, w_zero)
    return _convolve(x, w, **attributes).astype(np.int32)


@register_kernel("QLinearConv")
def compute_qlinear_conv(*inputs: Array, **attributes: Any) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    accumulator = compute_conv_integer(x, w, x_zero, w_zero, **attributes)
    if bias and bias[0] is not None:
        accumulator += _reshape_per_channel(bias[0], x.ndim - 1)
    multiplier = x_scale.astype(np.float64) * _reshape_per_channel(w_scale, x.ndim - 1) / y_scale
    return _requantize(accumulator, multiplier, y_zero)


def _multiply_integers(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Any:
    return _subtract_zero_point(a, _reshape_per_row(a_zero)) @ _subtract_zero_point(b, b_zero)


@register_kernel("MatMulInteger")
def compute_matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return np.asarray(_multiply_integers(a, b, a_zero, b_zero)).astype(np.int32)


@register_kernel("QLinearMatMul")
def compute_qlinear_matmul(*inputs: Array) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    scale = _reshape_per_row(a_scale).astype(np.float64) * b_scale.astype(np.float64)
    accumulator = _multiply_integers(a, b, a_zero, b_zero)
    return _requantize(accumulator, scale / float(y_scale.item()), y_zero)


@register_kernel("ConvTranspose")
def compute_conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Any:
    rank, sizes, kernel_shape = x.ndim - 2, np.array(x.shape[2:]), np.array(w.shape[2:])
    stride, dilation = np.array(strides or [1] * rank), np.array(dilations or [1] * rank)
    full_shape = (sizes - 1) * stride + (kernel_shape - 1) * dilation + 1 + (output_padding or 0)
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    pads_begin, pads_end = np.reshape(pads, (2, -1))
    if output_shape or auto_pad.startswith("SAME"):
        total = full_shape - (output_shape[-rank:] or sizes * stride)
        pads_begin = (np.maximum(total, 0) + (auto_pad != "SAME_UPPER")) // 2
        pads_end = total - pads_begin
    batch_size, channel_count, depth = len(x), w.shape[1] * group, len(w) // group
    weights = w.reshape(group, depth, math.prod(w.shape[1:])).swapaxes(1, 2)
    columns = weights @ x.reshape(batch_size, group, depth, math.prod(sizes))
    columns = columns.reshape(batch_size, channel_count, math.prod(kernel_shape), *sizes)
    output_end = full_shape - pads_end
    y = np.zeros((batch_size, channel_count, *np.maximum(full_shape, output_end)), x.dtype)
    for index, tap in enumerate(product(*map(range, kernel_shape))):
        start = tap * dilation
        stop = start + (sizes - 1) * stride + 1
        y[create_trailing_slices(start, stop, stride)] += columns[:, :, index]
    y = y[create_trailing_slices(pads_begin, output_end)]
    return y if bias is None else y + _reshape_per_channel(bias, rank + 1)
