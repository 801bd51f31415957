"""Resize and Upsample, computed independently of `hal.ops.resize`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from hal.descriptors import Array, get_integer_range
from hal.ops.kernels.evaluator import register_kernel

_NEAREST_MODES: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def compute_filter_weights(distance: Array, cubic_a: float | None) -> Any:
    """Evaluate Keys' cubic filter with the coefficient `cubic_a`, or the linear filter for None."""
    d = np.abs(distance)
    if cubic_a is None:
        return np.maximum(1 - d, 0)
    inner = ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1
    return np.where(d <= 1, inner, np.where(d < 2, cubic_a * (((d - 5) * d + 8) * d - 4), 0))


def _cast_saturating(y: Array, dtype: np.dtype[Any]) -> Array:
    bounds = get_integer_range(dtype) if y.dtype != dtype else None
    return (np.clip(np.rint(y), *bounds) if bounds else y).astype(dtype, copy=False)


def _compute_coordinates(
    mode: str, input_size: int, output_size: int, scale: float, roi: Any
) -> Any:
    """Return the input coordinate of each output index along one axis."""
    indices, last_index = np.arange(output_size, dtype=np.float64), input_size - 1
    match mode:
        case "asymmetric":
            return indices / scale
        case "tf_half_pixel_for_nn":
            return (indices + 0.5) / scale
        case "align_corners":
            return indices * last_index / max(output_size - 1, 1)
        case "tf_crop_and_resize":
            start, end = roi
            positions = indices if output_size > 1 else indices + 0.5
            offsets = positions * last_index / max(output_size - 1, 1)
            return start * last_index + (end - start) * offsets
        case "pytorch_half_pixel" if output_size == 1:
            return indices
        case "half_pixel_symmetric":
            return (input_size - output_size / scale) / 2 + (indices + 0.5) / scale - 0.5
    return (indices + 0.5) / scale - 0.5


def _resolve_sizes_and_scales(
    input_sizes: Array, scales: Array | None, sizes: Array | None, policy: str
) -> Any:
    """Return the output size and the scale of each resized axis."""
    if sizes is None or not sizes.size:
        if scales is None:
            raise ValueError("Resize requires the input 'scales' or 'sizes'")
        return (input_sizes.astype(np.float32) * scales).astype(np.int64), scales.astype(np.float64)
    if policy == "stretch":
        return sizes, sizes / input_sizes
    scale = (min if policy == "not_larger" else max)(sizes / input_sizes)
    return (input_sizes * scale + 0.5).astype(np.int64), np.full(len(input_sizes), scale)


@register_kernel("Resize")
def compute_resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    opset: int,
    mode: str,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str | None = None,
) -> Array:
    if opset < 11:
        roi, scales = None, roi
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    output_sizes, axis_scales = _resolve_sizes_and_scales(
        np.array(x.shape)[axes], scales, sizes, keep_aspect_ratio_policy
    )
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    rois = roi.astype(np.float64).reshape(2, -1).T if is_cropped and roi is not None else axes
    y, is_outside = x, np.False_
    for axis, size, scale, axis_roi in zip(axes, output_sizes, axis_scales, rois, strict=True):
        input_size, broadcast_shape = x.shape[axis], (-1, *[1] * (x.ndim - 1 - axis))
        if scale == 1 and not is_cropped:
            continue
        coordinates = _compute_coordinates(
            coordinate_transformation_mode, input_size, size, scale, axis_roi
        )
        if is_cropped:
            mask = (coordinates < 0) | (coordinates > input_size - 1)
            is_outside = is_outside | mask.reshape(broadcast_shape)
        if mode == "nearest":
            round_nearest = _NEAREST_MODES[nearest_mode or ("floor" if scale >= 1 else "ceil")]
            y = y.take(round_nearest(coordinates).astype(np.intp), axis, mode="clip")
            continue
        filter_scale = min(scale, 1) if antialias else 1
        cubic_a = cubic_coeff_a if mode == "cubic" else None
        radius = math.ceil((2 if mode == "cubic" else 1) / filter_scale)
        taps = np.floor(coordinates).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
        weights = compute_filter_weights((taps - coordinates) * filter_scale, cubic_a)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < input_size))
        weights = (weights / weights.sum(0)).astype(x.dtype if x.dtype.kind == "f" else np.float64)
        terms = (
            y.take(tap, axis, mode="clip") * weight.reshape(broadcast_shape)
            for tap, weight in zip(taps, weights, strict=True)
        )
        y = reduce(np.add, terms)
    y = np.where(is_outside, extrapolation_value, y) if is_cropped else y
    return _cast_saturating(y, x.dtype)


@register_kernel("Upsample")
def compute_upsample(
    x: Array, scales_input: Array | None = None, *, mode: str, scales: Any = None
) -> Array:
    scales = np.array(scales, np.float32) if scales_input is None else scales_input
    return compute_resize(x, scales, opset=10, mode="nearest" if mode == "nearest" else "linear")
