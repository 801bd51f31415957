"""Pointwise operators that `onnx.reference` computes slowly or in the wrong type."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel

_ERF_RESOLUTION = 512
"""Table entries per unit. Three Taylor terms around the nearest entry are accurate to 1e-9."""
_ERF_LIMIT = 4
_CHUNK_SIZE = 1 << 14
"""A chunk of this many elements and its temporaries fit in the processor's cache."""


@cache
def _build_erf_table() -> tuple[Array, Array]:
    """Return erf and its derivative at equally spaced points."""
    points = (
        np.arange(-_ERF_LIMIT * _ERF_RESOLUTION, _ERF_LIMIT * _ERF_RESOLUTION + 1) / _ERF_RESOLUTION
    )
    return np.array(list(map(math.erf, points))), np.exp(-(points**2)) * 2 / math.sqrt(math.pi)


@register_kernel("Erf")
def compute_erf(x: Array) -> Array:
    if x.dtype != np.float32:
        return np.array(list(map(math.erf, x.ravel().tolist())), x.dtype).reshape(x.shape)
    flat = x.ravel()
    y = np.empty_like(flat)
    for start in range(0, len(flat), _CHUNK_SIZE):
        y[start : start + _CHUNK_SIZE] = _interpolate_erf(flat[start : start + _CHUNK_SIZE])
    return y.reshape(x.shape)


def _interpolate_erf(x: Array) -> Any:
    values, slopes = _build_erf_table()
    clipped = np.clip(x, -_ERF_LIMIT, _ERF_LIMIT)
    nearest = np.rint(clipped * _ERF_RESOLUTION)
    index = nearest.astype(np.intp) + _ERF_LIMIT * _ERF_RESOLUTION
    point = nearest / _ERF_RESOLUTION
    delta = clipped - point  # This is exact, and propagates NaN.
    series = delta * (1 - delta * (point - delta * (2 * point * point - 1) / 3))
    return values.take(index, mode="clip") + slopes.take(index, mode="clip") * series


@register_kernel("Pow")
def compute_pow(x: Array, y: Array) -> Any:
    if x.dtype == np.float32 and y.shape in ((), (1,) * x.ndim) and y.item() in (2, 3):
        return x * x if y.item() == 2 else x * x * x  # numpy is slow for a negative base
    if x.dtype.kind != "i":
        return np.power(x, y).astype(x.dtype, copy=False)
    # numpy rejects a negative integer exponent, and rounds to float64 for a float exponent.
    is_natural = (y >= 0) & (y == y.astype(np.int64))
    exact = np.power(x.astype(np.int64), np.where(is_natural, y, 0).astype(np.int64))
    rounded = np.power(x.astype(np.float64), y.astype(np.float64)).astype(np.int64)
    return np.where(is_natural, exact, rounded).astype(x.dtype)


@register_kernel("Softsign")
def compute_softsign(x: Array) -> Any:
    return x / (1 + np.abs(x))
