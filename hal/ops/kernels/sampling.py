"""GridSample, DeformConv and RoiAlign, which interpolate at computed coordinates."""

from __future__ import annotations

import math
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel
from hal.ops.kernels.resize import compute_filter_weights
from hal.ops.kernels.windows import Window


def _reflect_coordinates(coordinates: Array, low: float, high: float) -> Any:
    if not (width := high - low):
        return np.zeros_like(coordinates)
    return high - np.abs((coordinates - low) % (2 * width) - width)


def _compute_taps(
    coordinates: Array, size: int, mode: str, padding: str, align_corners: int = 1
) -> list[Any]:
    """Return the (indices, weights) pair of each interpolation tap along an axis of `size`."""
    bounds = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    if "cubic" not in mode and padding != "zeros":
        if padding == "reflection":
            coordinates = _reflect_coordinates(coordinates, *bounds)
        coordinates = np.clip(coordinates, 0, size - 1)
    if mode == "nearest":
        taps = [(np.rint(coordinates), np.ones_like(coordinates))]
    else:
        radius, cubic_a = (2, -0.75) if "cubic" in mode else (1, None)
        neighbors = (np.floor(coordinates) + offset for offset in range(1 - radius, radius + 1))
        taps = [(tap, compute_filter_weights(tap - coordinates, cubic_a)) for tap in neighbors]
    clipped_taps = []
    for index, weight in taps:
        if padding == "zeros":
            weight = weight * ((index >= 0) & (index < size))
        elif padding == "reflection":
            index = _reflect_coordinates(index, *bounds)
        clipped_taps.append((np.clip(np.nan_to_num(index), 0, size - 1).astype(np.intp), weight))
    return clipped_taps


def _interpolate_images(x: Array, taps_by_axis: list[list[Any]]) -> Array:
    """Interpolate each image of `x` at its own points. The result has its channels last."""
    points_shape = taps_by_axis[0][0][0].shape
    batch = np.arange(len(x)).reshape(-1, *[1] * (len(points_shape) - 1))
    channels_last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    y = np.zeros((*points_shape, x.shape[1]))
    for corner in product(*taps_by_axis):
        indices, weights = zip(*corner, strict=True)
        y += channels_last[batch, *indices] * np.prod(weights, axis=0)[..., None]
    return y


@register_kernel("GridSample")
def compute_grid_sample(
    x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int
) -> Array:
    taps_by_axis = []
    for axis, size in enumerate(x.shape[2:]):
        shifted = grid[..., -1 - axis].astype(np.float64) + 1
        coordinates = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        taps_by_axis.append(_compute_taps(coordinates, size, mode, padding_mode, align_corners))
    return np.moveaxis(_interpolate_images(x, taps_by_axis), -1, 1).astype(x.dtype)


@register_kernel("DeformConv")
def compute_deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Array:
    geometry["kernel_shape"] = w.shape[2:]
    window = Window(x.shape[2:], **geometry)
    rank, image_count = x.ndim - 2, len(x) * offset_group
    pixel_count = math.prod(window.output_shape)
    taps = np.indices(w.shape[2:]).reshape(rank, -1).T * window.dilations - window.pads_begin
    origins = np.indices(window.output_shape).reshape(rank, pixel_count) * window.strides[:, None]
    offset = offset.reshape(image_count, len(taps), rank, pixel_count)
    images = x.reshape(image_count, x.shape[1] // offset_group, *x.shape[2:])
    weights = w.reshape(group, len(w) // group, w.shape[1], len(taps))
    y = np.zeros((len(x), group, len(w) // group, pixel_count))
    for index, tap in enumerate(taps):
        points = (origins + tap[:, None] + offset[:, index]).swapaxes(0, 1)
        axes = zip(points, x.shape[2:], strict=True)
        samples = _interpolate_images(images, [_compute_taps(*a, "linear", "zeros") for a in axes])
        if mask is not None:
            samples *= mask.reshape(image_count, len(taps), pixel_count, 1)[:, index]
        columns = samples.swapaxes(1, 2).reshape(len(x), group, w.shape[1], pixel_count)
        y += weights[..., index] @ columns
    y = y.reshape(len(x), len(w), *window.output_shape)
    return np.asarray(y if bias is None else y + bias.reshape(-1, *[1] * rank), x.dtype)


def _compute_bin_taps(start: Any, length: Any, bin_count: int, ratio: int, size: int) -> list[Any]:
    """Return the taps of a region along one axis, each of shape [bin_count, samples per bin]."""
    sample_count = ratio or max(math.ceil(length / bin_count), 0)
    positions = np.arange(bin_count)[:, None] + (np.arange(sample_count) + 0.5) / sample_count
    coordinates = start + positions * (length / bin_count)
    is_inside = (coordinates >= -1) & (coordinates <= size)
    taps = _compute_taps(coordinates, size, "linear", "border")
    return [(index, weight * is_inside) for index, weight in taps]


@register_kernel("RoiAlign")
def compute_roi_align(
    x: Array,
    regions: Array,
    batch_indices: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",  # The behavior before opset 16.
) -> Array:
    is_half_pixel = coordinate_transformation_mode == "half_pixel"
    corners = (regions * spatial_scale - 0.5 * is_half_pixel).reshape(-1, 2, 2)[..., ::-1]
    starts, lengths = corners[:, 0], corners[:, 1] - corners[:, 0]
    lengths = lengths if is_half_pixel else np.maximum(lengths, 1)
    bins, channels_last = (output_height, output_width), np.moveaxis(x, 1, -1).copy()
    y = np.zeros((len(regions), *bins, x.shape[1]), x.dtype)
    for result, image, start, length in zip(y, batch_indices, starts, lengths, strict=True):
        axes = map(_compute_bin_taps, start, length, bins, [sampling_ratio] * 2, x.shape[2:])
        terms = [
            channels_last[image, row[..., None, None], column]
            * np.multiply.outer(row_weight, column_weight).astype(x.dtype)[..., None]
            for (row, row_weight), (column, column_weight) in product(*axes)
        ]
        if terms[0].size:  # The standard's "max" is the maximum of the weighted neighbors.
            samples = reduce(np.add if mode == "avg" else np.maximum, terms)
            result[...] = samples.mean((1, 3)) if mode == "avg" else samples.max((1, 3))
    return np.moveaxis(y, -1, 1)
