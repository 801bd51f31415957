"""Pooling, vectorized over all outputs for each kernel index."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import numpy as np

from hal.descriptors import Array, get_integer_range
from hal.ops.kernels.evaluator import register_kernel
from hal.ops.kernels.windows import Window


def _sum_windows(window: Window, padded: Array) -> Array:
    leading_shape = padded.shape[: -len(window.output_shape)]
    total = np.zeros((*leading_shape, *window.output_shape), np.float64)
    for tap in window.iterate_taps(padded):
        total += tap
    return total.astype(padded.dtype)


@register_kernel("MaxPool")
def compute_max_pool(
    x: Array, *, output_count: int, storage_order: int = 0, **geometry: Any
) -> Any:
    window = Window(x.shape[2:], **geometry)
    minimum, _ = get_integer_range(x.dtype) or (-math.inf, None)
    padded = window.pad_input(x, minimum)
    y = reduce(np.maximum, window.iterate_taps(padded))
    if output_count == 1:
        return y
    plane_size = math.prod(x.shape[2:])
    indices = np.arange(plane_size).reshape(x.shape[2:], order="F" if storage_order else "C")
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * indices.ndim)
    argmax = np.full(y.shape, -1, np.int64)
    index_taps = window.iterate_taps(window.pad_input(indices, -1))
    for values, index in zip(window.iterate_taps(padded), index_taps, strict=True):
        # Select the first maximum or NaN.
        argmax = np.where((argmax < 0) & ((values == y) | (values != values)), index, argmax)
    return y, argmax + planes * plane_size


@register_kernel("AveragePool")
def compute_average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Any:
    window = Window(x.shape[2:], **geometry)
    # The standard does not say whether ceil_mode's overhang counts as padding. Its test case for a
    # dilated window counts it. PyTorch, whose windows are never dilated, does not.
    counts_overhang = count_include_pad and (window.dilations > 1).any()
    ones = np.ones(x.shape[2:], x.dtype)
    mask = window.pad_input(ones, count_include_pad, overhang_fill=counts_overhang)
    return _sum_windows(window, window.pad_input(x, 0)) / _sum_windows(window, mask)


@register_kernel("GlobalAveragePool")
def compute_global_average_pool(x: Array) -> Any:
    return x.sum(tuple(range(2, x.ndim)), keepdims=True) / math.prod(x.shape[2:])


@register_kernel("LpPool")
def compute_lp_pool(x: Array, *, p: float = 2, **geometry: Any) -> Any:
    window = Window(x.shape[2:], **geometry)
    return _sum_windows(window, window.pad_input(np.abs(x) ** p, 0)) ** (1 / p)
