"""Integer operators that `onnx.reference` computes in the wrong type."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import Kernel, register_kernel


@register_kernel("ReduceMean")
def compute_reduce_mean(
    x: Array,
    axes_input: Array | None = None,
    *,
    keepdims: int,
    axes: Any = (),
    noop_with_empty_axes: int = 0,
    onnx_kernel: Kernel,
) -> Any:
    """An integer mean is the exact quotient, truncated toward zero."""
    axes = tuple(axes if axes_input is None else axes_input.ravel().tolist())
    if x.dtype.kind not in "iu" or not x.size:
        return onnx_kernel(x) if axes_input is None else onnx_kernel(x, axes_input)
    if not axes and noop_with_empty_axes:
        return x
    totals = np.asarray(x.astype(object).sum(axes or None, keepdims=bool(keepdims)), object)
    magnitudes = np.abs(totals) // (x.size // totals.size)
    return np.asarray(magnitudes * np.sign(totals), object).astype(x.dtype)


@register_kernel("Range")
def compute_range(start: Array, limit: Array, delta: Array, *, onnx_kernel: Kernel) -> Any:
    """`np.arange` computes the length in float64, which is inexact for large integers."""
    if start.dtype.kind != "i":
        return onnx_kernel(start, limit, delta)
    length = len(range(start.item(), limit.item(), delta.item()))
    return np.arange(length, dtype=start.dtype) * delta.item() + start.item()


@register_kernel("ReduceSumSquare")
def compute_reduce_sum_square(x: Array, *axes: Array, onnx_kernel: Kernel) -> Any:
    """numpy sums narrow integers as int64, so the result is cast back."""
    return onnx_kernel(x, *axes)[0].astype(x.dtype, copy=False)
