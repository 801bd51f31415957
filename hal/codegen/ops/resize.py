"""Resize. Each mode becomes a table of indices and weights for each axis."""

from __future__ import annotations

import math

import numpy as np

from hal.codegen.addressing import load_element
from hal.codegen.builder import Builder
from hal.codegen.expressions import FLOAT, INDEX, INT, Expression, clamp, select, to_expression
from hal.codegen.kernels.indexed import Indexed
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.indexing import take_indices
from hal.codegen.ops.movement import align_to_axis, merge_axes
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.statements import FunctionBuilder
from hal.codegen.symbolic import is_static, multiply_sizes, require_static
from hal.codegen.views import View
from hal.ops.sizes import Size, divide_exactly
from hal.plugin import Array, DeclineError, compute_nearest_indices, compute_source_coordinates

_SAMPLE_SIZE = 4
"""Stands in for a dynamic size where the mapping of indices does not depend on the size."""
_SIZE_DEPENDENT_MODES = ("align_corners", "tf_crop_and_resize")


@register_lowering("Resize")
def _lower_resize(builder: Builder, node: Node) -> View:
    x, mode = node.x, node.attrs["mode"]
    if mode != "nearest" and x.dtype.kind != "f":
        raise DeclineError(f"only floats can be interpolated, not {x.dtype.name}")
    if not x.count or not multiply_sizes(node.shape):
        raise DeclineError("an empty tensor cannot be resized")
    axes = [axis % x.rank for axis in node.attrs.get("axes") or range(x.rank)]
    coordinate_mode = node.attrs["coordinate_transformation_mode"]
    is_cropped = coordinate_mode == "tf_crop_and_resize"
    roi = node.get_constant("roi", 1) if is_cropped else None
    nearest_tables, repeat_counts, outside_masks = {}, {}, {}
    for n, (axis, scale) in enumerate(zip(axes, _get_scales(node, axes), strict=True)):
        sizes = x.shape[axis], node.shape[axis]
        size, output_size = _get_table_sizes(sizes, scale, coordinate_mode)
        axis_roi = (roi[n], roi[n + len(axes)]) if roi else (0, 1)
        coordinates = compute_source_coordinates(
            coordinate_mode, size, output_size, scale, axis_roi
        )
        if np.array_equal(coordinates, np.arange(size)):
            continue
        if is_cropped:
            outside_masks[axis] = (coordinates < 0) | (coordinates > size - 1)
        if mode == "nearest":
            table = compute_nearest_indices(coordinates, node.attrs["nearest_mode"], size)
            if np.array_equal(table, np.arange(size).repeat(output_size // size)):
                repeat_counts[axis] = output_size // size
                continue
            require_static(sizes, "an axis whose nearest indices are not a repetition")
            nearest_tables[axis] = table
        else:
            if node.attrs["exclude_outside"]:
                require_static(sizes, "an axis that is interpolated with exclude_outside")
            taps = _compute_taps(node, coordinates, size, scale)
            x = _interpolate_axis(builder, x, axis, sizes[1], *taps)
    x = take_indices(builder, x, nearest_tables) if nearest_tables else x
    x = _repeat_elements(builder, x, repeat_counts) if repeat_counts else x
    for axis, mask in outside_masks.items():
        fill = View.from_scalar(node.attrs["extrapolation_value"], x.dtype)
        is_outside = align_to_axis(builder, View.from_array(mask), axis, x.rank)
        x = builder.map(lambda value, f, outside: select(outside, f, value), x, fill, is_outside)
    return cast_tensor(builder, x, node.dtype)


def _get_scales(node: Node, axes: list[int]) -> list[float | None]:
    """Return the scale of each axis. None means the ratio of its sizes."""
    sizes = node.get_sizes("sizes", 3)
    if not sizes:
        return list(node.get_constant("scales", 2))
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return [None] * len(axes)
    input_sizes = require_static((node.x.shape[a] for a in axes), "an aspect ratio to keep")
    scales = np.divide(require_static(sizes, "an aspect ratio to keep"), input_sizes).tolist()
    return [min(scales) if policy == "not_larger" else max(scales)] * len(axes)


def _get_table_sizes(
    sizes: tuple[Size, Size], scale: float | None, coordinate_mode: str
) -> tuple[int, ...]:
    """Return an axis' input and output size, or samples if it is scaled by a constant integer."""
    factor = None if is_static(*sizes) else divide_exactly(sizes[1], sizes[0])
    if isinstance(factor, int) and scale in (None, factor):
        is_unchanged = factor == 1 and coordinate_mode == "align_corners"
        if is_unchanged or coordinate_mode not in _SIZE_DEPENDENT_MODES:
            return _SAMPLE_SIZE, _SAMPLE_SIZE * factor
    return require_static(sizes, "an axis that is not scaled by an integer")


def _compute_taps(
    node: Node, coordinates: Array, size: int, scale: float | None
) -> tuple[Array, Array]:
    """Return the unclamped input indices of each output, and their weights."""
    scale = len(coordinates) / size if scale is None else scale
    filter_scale = min(scale, 1) if node.attrs.get("antialias") else 1
    is_cubic, a = node.attrs["mode"] == "cubic", node.attrs["cubic_coeff_a"]
    radius = math.ceil((2 if is_cubic else 1) / filter_scale)
    indices = np.floor(coordinates)[:, None] + np.arange(1 - radius, radius + 1)
    d = np.abs(indices - coordinates[:, None]) * filter_scale
    weights = np.maximum(1 - d, 0)
    if is_cubic:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    if node.attrs["exclude_outside"]:
        weights = weights * ((indices >= 0) & (indices < size))
    totals = weights.sum(axis=1, keepdims=True)
    return indices, weights / np.where(totals, totals, 1)


def _interpolate_axis(
    builder: Builder, x: View, axis: int, output_size: Size, indices: Array, weights: Array
) -> View:
    """The tables of a dynamic axis are periodic, and describe `_SAMPLE_SIZE` input elements."""
    size, tap_count = x.shape[axis], indices.shape[1]
    period = len(indices) // _SAMPLE_SIZE
    if isinstance(size, int):
        indices = np.clip(indices, 0, size - 1)
    index_table = View.from_array(indices.astype(INT))
    weight_table = View.from_array(weights.astype(FLOAT))
    shape = x.slice(axis, 0, output_size).shape

    def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
        row = position[axis] if is_static(size) else position[axis] % period
        result = code.declare("result", to_expression(0, FLOAT))
        with code.loop("tap", tap_count) as tap:
            index = load_element(index_table, [row, tap])
            if not is_static(size):
                index = clamp(index + (position[axis] // period).cast(INT), 0, size - 1)
            index = code.bind("source", index.cast(INDEX))
            value = load_element(x, [*position[:axis], index, *position[axis + 1 :]])
            code.assign(result, result + value * load_element(weight_table, [row, tap]))
        return result

    inputs = [x, index_table, weight_table]
    body = Indexed(
        "resize", FLOAT, shape, emit_element, inputs, order=x.order, iteration_count=tap_count
    )
    return builder.compute_indexed(body)


def _repeat_elements(builder: Builder, x: View, repeat_counts: dict[int, int]) -> View:
    blocks, shape = x, list(x.shape)
    for axis, count in sorted(repeat_counts.items(), reverse=True):
        blocks = blocks.insert_axis(axis + 1, count)
        shape[axis] *= count
    return merge_axes(builder, blocks, shape, x.order)
