"""QuantizeLinear and DequantizeLinear for integer types, in every opset and with saturation."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from hal.descriptors import Array, get_integer_range
from hal.ops.kernels.evaluator import Kernel, register_kernel


def _broadcast_parameters(values: Array, x: Array, axis: int, block_size: int) -> Array:
    """Reshape per-tensor, per-axis or per-block `values` to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return values.take(np.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@register_kernel("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    onnx_kernel: Kernel,
) -> Any:
    default_dtype = tensor_dtype_to_np_dtype(output_dtype) if output_dtype else np.dtype(np.uint8)
    dtype = default_dtype if zero_point is None else zero_point.dtype
    bounds = get_integer_range(dtype)
    if bounds is None:
        return onnx_kernel(x, scale, zero_point)
    if precision:
        x, scale = (value.astype(tensor_dtype_to_np_dtype(precision)) for value in (x, scale))
    levels = np.rint(x / _broadcast_parameters(scale, x, axis, block_size)).astype(np.float32)
    if zero_point is not None:
        levels = levels + _broadcast_parameters(zero_point, x, axis, block_size).astype(np.float32)
    return np.asarray(np.clip(levels, *bounds)).astype(np.int32).astype(dtype)


@register_kernel("DynamicQuantizeLinear")
def quantize_dynamically(x: Array, *, onnx_kernel: Kernel) -> Any:
    """The range always includes 0, so an empty tensor has the parameters of [0]."""
    if x.size:
        return onnx_kernel(x)
    return x.astype(np.uint8), *onnx_kernel(np.zeros(1, x.dtype))[1:]


@register_kernel("DequantizeLinear")
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    levels = x.astype(np.float32)
    if zero_point is not None:
        levels = levels - _broadcast_parameters(zero_point, x, axis, block_size).astype(np.float32)
    y = np.asarray(levels * _broadcast_parameters(scale, x, axis, block_size).astype(np.float32))
    return y.astype(tensor_dtype_to_np_dtype(output_dtype) if output_dtype else scale.dtype)
