"""Operators that only rearrange elements. Most return a view, and emit no kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hal.codegen.builder import Builder
from hal.codegen.expressions import BOOL, copy_value
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.symbolic import estimate_size, is_static, multiply_sizes
from hal.codegen.views import View
from hal.ops.sizes import Size, floor_divide, max_size, min_size
from hal.plugin import DeclineError


@register_lowering("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _lower_reshape(builder: Builder, node: Node) -> View:
    return builder.reshape(node.x, node.shape)


@register_lowering("Dropout")
def _lower_dropout(builder: Builder, node: Node) -> list[View]:
    if any(node.get_constant("training_mode", 2, ())):
        raise DeclineError("training mode is not supported")
    return [node.x, View.from_scalar(True, BOOL).expand(node.shape)]


@register_lowering("ConstantOfShape")
def _lower_constant_of_shape(builder: Builder, node: Node) -> View:
    value = np.asarray(node.attrs.get("value", 0), node.dtype)
    return View.from_array(value.reshape(())).expand(node.shape)


@register_lowering("Transpose")
def _lower_transpose(builder: Builder, node: Node) -> View:
    return node.x.select_axes(node.attrs.get("perm") or reversed(range(node.x.rank)))


@register_lowering("Expand")
def _lower_expand(builder: Builder, node: Node) -> View:
    return builder.broadcast(node.x, node.shape)


@register_lowering("Tile")
def _lower_tile(builder: Builder, node: Node) -> View:
    view = node.x
    for axis in reversed(range(view.rank)):
        view = view.insert_axis(axis, floor_divide(node.shape[axis], view.shape[axis]))
    return builder.reshape(view, node.shape)


@register_lowering("Slice")
def _lower_slice(builder: Builder, node: Node) -> View:
    view, starts = node.x, node.get_sizes("starts", 1, ())
    axes = node.get_constant("axes", 3, range(len(starts)))
    steps = node.get_constant("steps", 4, [1] * len(starts))
    for axis, start, step in zip(axes, starts, steps, strict=True):
        size, count = view.shape[axis], node.shape[axis]
        is_from_end = min_size(max_size(-start, 0), 1)
        first = max_size(start + size * is_from_end, 0)
        if step < 0 or is_static(first, size):  # otherwise the slice is empty if this matters
            first = min_size(first, size - 1)
        view = view.slice(axis, first, count, 1 if count in (0, 1) else step)
    return view


@register_lowering("Split")
def _lower_split(builder: Builder, node: Node) -> list[View]:
    if None in node.op.outputs:
        raise DeclineError("one of its outputs is omitted")
    sizes = [output.sizes[node.axis] for output in node.op.outputs]
    return [node.x.slice(node.axis, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


@register_lowering("Concat")
def _lower_concat(builder: Builder, node: Node) -> View:
    return concatenate(builder, node.inputs, node.axis)


def concatenate(builder: Builder, parts: Sequence[View], axis: int) -> View:
    """Emit one copy for each part, which fusion moves into the kernel that produces the part."""
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    largest = max(parts, key=lambda part: (not part.is_constant, estimate_size(part.count)))
    order = largest.order if largest.shape[axis] not in (0, 1) else ()
    result = builder.allocate(largest.dtype, shape, order)
    start: Size = 0
    for part in parts:
        builder.assign(result.slice(axis, start, part.shape[axis]), copy_value, part)
        start += part.shape[axis]
    return result


def merge_axes(builder: Builder, view: View, shape: Sequence[Size], order: Sequence[int]) -> View:
    """Copy `view` to a `shape` that merges adjacent axes, with this `order` in memory."""
    result = builder.allocate(view.dtype, shape, order)
    destination = result.reshape(view.shape)
    if destination is None:  # only the forms of dynamic sizes can prevent splitting axes
        return builder.reshape(view, shape)
    builder.assign(destination, copy_value, view)
    return result


@register_lowering("DepthToSpace")
def _lower_depth_to_space(builder: Builder, node: Node) -> View:
    (n, _, h, w), c, size = node.x.shape, node.shape[1], node.attrs["blocksize"]
    if node.attrs["mode"] == "DCR":
        blocks = builder.reshape(node.x, (n, size, size, c, h, w)).select_axes((0, 3, 4, 1, 5, 2))
    else:
        blocks = builder.reshape(node.x, (n, c, size, size, h, w)).select_axes((0, 1, 4, 2, 5, 3))
    return merge_axes(builder, blocks, node.shape, node.x.order)


@register_lowering("SpaceToDepth")
def _lower_space_to_depth(builder: Builder, node: Node) -> View:
    (n, _, h, w), c, size = node.shape, node.x.shape[1], node.attrs["blocksize"]
    order = (0, 3, 5, 1, 2, 4) if node.attrs.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = builder.reshape(node.x, (n, c, h, size, w, size)).select_axes(order)
    return merge_axes(builder, blocks, node.shape, node.x.order)


def flatten_to_matrix(builder: Builder, view: View, axis: int) -> View:
    """Return a matrix whose columns are the axes from `axis` on."""
    shape = multiply_sizes(view.shape[:axis]), multiply_sizes(view.shape[axis:])
    return builder.reshape(view, shape)


def align_to_axis(builder: Builder, vector: View, axis: int, rank: int) -> View:
    """Reshape a vector or a scalar so that it broadcasts along `axis` of a tensor of `rank`."""
    return builder.reshape(vector, [vector.count if a == axis % rank else 1 for a in range(rank)])
