"""The softmax family and BatchNormalization, for which `onnx.reference` ignores the opset."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel


def _adapt_axis_to_opset(function: Callable[[Array, int], Array]) -> Callable[..., Array]:
    """Return a kernel that calls `function(x, axis)` with the semantics of the node's opset.

    Before opset 13, these operators flatten all axes from `axis` on into one.
    """

    def run_kernel(x: Array, *, axis: int, opset: int) -> Array:
        if not x.size:
            return x
        if opset >= 13:
            return function(x, axis)
        return function(x.reshape(math.prod(x.shape[:axis]), -1), 1).reshape(x.shape)

    return run_kernel


@register_kernel("Softmax")
@_adapt_axis_to_opset
def compute_softmax(x: Array, axis: int) -> Any:
    exponentials = x - x.max(axis, keepdims=True)
    np.exp(exponentials, out=exponentials)
    exponentials /= exponentials.sum(axis, np.float64, keepdims=True)
    return exponentials


@register_kernel("LogSoftmax")
@_adapt_axis_to_opset
def compute_log_softmax(x: Array, axis: int) -> Any:
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    shifted = wide - wide.max(axis, keepdims=True)
    others = np.exp(shifted)  # The sum omits the maximum, so that log1p is accurate.
    np.put_along_axis(others, wide.argmax(axis, keepdims=True), 0, axis)
    return (shifted - np.log1p(others.sum(axis, np.float64, keepdims=True))).astype(x.dtype)


@register_kernel("Hardmax")
@_adapt_axis_to_opset
def compute_hardmax(x: Array, axis: int) -> Array:
    y = np.zeros_like(x)
    np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


@register_kernel("BatchNormalization")
def compute_batch_normalization(
    *inputs: Array, epsilon: float, momentum: float, output_count: int, training_mode: int = 0
) -> Any:
    x, scale, bias, mean, variance = inputs
    running_statistics: tuple[Array, ...] = ()
    if training_mode or output_count > 1:
        axes = (0, *range(2, x.ndim))
        pairs = ((mean, x.mean(axes)), (variance, x.var(axes)))
        running_statistics = tuple(old * momentum + new * (1 - momentum) for old, new in pairs)
        mean, variance = (new for _, new in pairs)

    def align_channels(values: Array) -> Array:
        return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))

    multiplier = scale / np.sqrt(variance + epsilon)
    y = (x - align_channels(mean)) * align_channels(multiplier) + align_channels(bias)
    return y.astype(x.dtype, copy=False), *running_statistics
