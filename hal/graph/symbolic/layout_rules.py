"""The output shapes of operators that move or generate elements."""

import math
from collections.abc import Callable

from hal.graph.symbolic.guards import Guards, UnresolvedError
from hal.graph.symbolic.node import Ratio, SymbolicNode
from hal.ops.sizes import Size, ceil_divide, compute_lower_bound, max_size, min_size

_UNBOUNDED_INDEX = (1 << 31) - 1
"""A Slice bound of at least this magnitude stands for the end of the axis."""
_MAX_UNCLAMPED_INDEX = 4
"""A Slice bound up to this magnitude is assumed to lie in the axis, as in `x[:, -1:]`."""


def _infer_reshape(node: SymbolicNode) -> list[Size]:
    input_shape, shape, guards = node.get_shape(), node.get_list(1), node.guards
    allows_zero = node.op.attrs.get("allowzero", 0)
    for axis, size in enumerate(shape):
        if size == 0 and not allows_zero:
            shape[axis] = input_shape[axis]
        elif size != -1 and input_shape[axis : axis + 1] != [size]:
            guards.require_at_most(1 - allows_zero, size)  # 0 and -1 have other meanings.
    element_count = math.prod(input_shape)
    if -1 in shape:
        axis = shape.index(-1)
        divisor = math.prod(shape[:axis] + shape[axis + 1 :])
        guards.require_at_most(1, divisor)
        shape[axis] = element_count // divisor
    guards.require_equal(element_count, math.prod(shape))
    return shape


def _infer_flatten(node: SymbolicNode) -> list[Size]:
    shape, axis = node.get_shape(), node.op.attrs["axis"]
    return [math.prod(shape[:axis]), math.prod(shape[axis:])]


def _infer_squeeze(node: SymbolicNode) -> list[Size]:
    shape = node.get_shape()
    axes = node.get_integers(1, "axes", default=[])
    if not axes:
        if node.has_input(1):
            raise UnresolvedError("engines disagree about Squeeze with empty axes")
        for size in shape:
            if not isinstance(size, int):
                node.guards.require_at_most(2, size)
        return [size for size in shape if size != 1]
    for axis in axes:
        node.guards.require_equal(shape[axis], 1)
    axes = [axis % len(shape) for axis in axes]
    return [size for axis, size in enumerate(shape) if axis not in axes]


def _infer_concat(node: SymbolicNode) -> list[Size]:
    shapes = node.get_shapes()
    result, concat_axis = shapes[0], node.op.attrs["axis"] % len(shapes[0])
    for shape in shapes[1:]:
        result = [
            left + right if axis == concat_axis else node.guards.require_equal(left, right)
            for axis, (left, right) in enumerate(zip(result, shape, strict=True))
        ]
    return result


def infer_split(node: SymbolicNode) -> list[list[Size]]:
    """Return the shape of each output of a Split."""
    shape, output_count = node.get_shape(), len(node.op.node.outputs)
    axis = node.op.attrs["axis"] % len(shape)
    sizes = node.get_list(1, "split", default=[])
    if not sizes:
        sizes = [ceil_divide(shape[axis], output_count)] * output_count
        if "num_outputs" in node.op.attrs:
            sizes[-1] = shape[axis] - sum(sizes[:-1])
    node.guards.require_equal(shape[axis], sum(sizes))
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


def _infer_slice(node: SymbolicNode) -> list[Size | None]:
    shape = node.get_shape()
    has_bounds = "starts" in node.op.attrs or (node.has_elements(1) and node.has_elements(2))
    starts = node.get_list(1, "starts") if has_bounds else []
    axis_count = len(starts) if has_bounds else node.get_shape(1)[0]
    if not isinstance(axis_count, int):
        raise UnresolvedError("the number of axes is not constant")
    axes = node.get_integers(3, "axes", default=range(axis_count))
    if not has_bounds:
        axes = [axis % len(shape) for axis in axes]
        return [None if axis in axes else size for axis, size in enumerate(shape)]
    steps = node.get_integers(4, default=[1] * axis_count)
    for axis, start, end, step in zip(axes, starts, node.get_list(2, "ends"), steps, strict=True):
        size, is_reversed = shape[axis], step < 0
        if is_reversed:  # Engines disagree about a start before the axis, or an end far after it.
            node.guards.require_at_most(1, size)
            node.guards.require_at_most(-size, start)
            node.guards.require_at_most(end, _UNBOUNDED_INDEX - 1)
        start = _clamp_index(node.guards, start, size, 0, size - is_reversed)
        end = _clamp_index(node.guards, end, size, -is_reversed, size - is_reversed)
        shape[axis] = _count_steps(node.guards, start, end, step)
    return [*shape]


def _clamp_index(guards: Guards, index: Size, size: Size, minimum: Size, maximum: Size) -> Size:
    """Return a Slice bound, counted from the start of the axis and clamped.

    A bound that is computed from a shape usually lies in the axis. A guard then replaces the clamp,
    so that the result equals the sizes from which the model computed it.
    """
    if isinstance(index, int):
        is_negative = index < 0
        if abs(index) >= _UNBOUNDED_INDEX:
            guards.require_at_most(size, _UNBOUNDED_INDEX - 1)
            return minimum if is_negative else maximum
        if abs(index) > _MAX_UNCLAMPED_INDEX or isinstance(size, int):
            return max_size(index + size, minimum) if is_negative else min_size(index, maximum)
    else:
        is_negative = compute_lower_bound(-index) >= 0
        guards.require_at_most(*(index, -1) if is_negative else (0, index))
    if is_negative:
        if compute_lower_bound(minimum - index - size) >= 0:
            return minimum
        guards.require_at_most(minimum, index + size)
        return index + size
    if compute_lower_bound(index - maximum) >= 0:
        return maximum
    guards.require_at_most(index, maximum)
    return index


def _count_steps(guards: Guards, start: Size, end: Size, step: int) -> Size:
    """Return `len(range(start, end, step))`, assuming that the range is not inverted."""
    distance = end - start if step > 0 else start - end
    if compute_lower_bound(-distance) >= 0:
        return 0
    guards.require_at_most(0, distance)
    return ceil_divide(distance, abs(step))


def _infer_range(node: SymbolicNode) -> list[Size]:
    bounds = []
    for index in range(3):
        [bound] = node.get_list(index)
        if isinstance(bound, Ratio) and bound.denominator != 1:
            raise UnresolvedError("the length of a fractional Range depends on rounding")
        bounds.append(bound.numerator if isinstance(bound, Ratio) else bound)
    start, end, step = bounds
    if not isinstance(step, int) or not step:
        raise UnresolvedError(f"the step is {step}")
    return [_count_steps(node.guards, start, end, step)]


def _infer_pad(node: SymbolicNode) -> list[Size]:
    shape, pads = node.get_shape(), node.get_list(1, "pads")
    axes = node.get_integers(3, default=range(len(shape)))
    mode = node.op.attrs["mode"]
    for axis, begin, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        remaining = shape[axis] + min_size(begin, 0) + min_size(end, 0)
        if mode != "constant" and (begin, end) != (0, 0):
            node.guards.require_at_most(1, remaining)
        shape[axis] += begin + end
    return shape


def _infer_tile(node: SymbolicNode) -> list[Size]:
    return [size * count for size, count in zip(node.get_shape(), node.get_list(1), strict=True)]


def _infer_top_k(node: SymbolicNode) -> list[Size | None]:
    shape: list[Size | None] = [*node.get_shape()]
    axis = node.op.attrs["axis"]
    if "k" in node.op.attrs or node.has_elements(1):
        [count] = node.get_list(1, "k")
        shape[axis] = count
        node.guards.require_at_most(count, node.get_shape()[axis])
    else:
        shape[axis] = None
    return shape


def _infer_one_hot(node: SymbolicNode) -> list[Size]:
    shape, [depth] = node.get_shape(), node.get_list(1)
    if isinstance(depth, Ratio):
        depth = depth.numerator // depth.denominator
    shape.insert(node.op.attrs["axis"] % (len(shape) + 1), depth)
    return shape


def _infer_block_move(node: SymbolicNode) -> list[Size]:
    batch, channels, height, width = node.get_shape()
    block = node.op.attrs["blocksize"]
    if node.op.type == "DepthToSpace":
        node.guards.require_equal(channels % block**2, 0)
        return [batch, channels // block**2, height * block, width * block]
    node.guards.require_equal(height % block, 0)
    node.guards.require_equal(width % block, 0)
    return [batch, channels * block**2, height // block, width // block]


def _infer_indexed_elements(node: SymbolicNode) -> list[Size]:
    """Return the output shape of GatherElements or ScatterElements, whose indices fit the data."""
    data_shape, index_shape, *update_shapes = node.get_shapes()
    for axis, (size, index_size) in enumerate(zip(data_shape, index_shape, strict=True)):
        if axis != node.op.attrs["axis"] % len(data_shape):
            node.guards.require_at_most(index_size, size)
    for shape in update_shapes:
        node.guards.require_equal_shapes(index_shape, shape)
    return data_shape if update_shapes else index_shape


def _infer_indexed_slices(node: SymbolicNode) -> list[Size]:
    """Return the output shape of GatherND or ScatterND, whose updates match the selected slices."""
    data_shape, [*index_shape, index_rank], *update_shapes = node.get_shapes()
    if not isinstance(index_rank, int):
        raise UnresolvedError("the last dimension of the indices is not constant")
    batch_rank = node.op.attrs.get("batch_dims", 0)
    node.guards.require_equal_shapes(data_shape[:batch_rank], index_shape[:batch_rank])
    slices_shape = index_shape + data_shape[batch_rank + index_rank :]
    for shape in update_shapes:
        node.guards.require_equal_shapes(slices_shape, shape)
    return data_shape if update_shapes else slices_shape


LAYOUT_RULES: dict[str, Callable[[SymbolicNode], list[Size] | list[Size | None]]] = {
    "Concat": _infer_concat,
    "ConstantOfShape": lambda node: node.get_list(0),
    "DepthToSpace": _infer_block_move,
    "Expand": lambda node: node.guards.broadcast_shapes(node.get_shape(), node.get_list(1)),
    "Flatten": _infer_flatten,
    "GatherElements": _infer_indexed_elements,
    "GatherND": _infer_indexed_slices,
    "OneHot": _infer_one_hot,
    "Pad": _infer_pad,
    "Range": _infer_range,
    "Reshape": _infer_reshape,
    "ScatterElements": _infer_indexed_elements,
    "ScatterND": _infer_indexed_slices,
    "Slice": _infer_slice,
    "SpaceToDepth": _infer_block_move,
    "Squeeze": _infer_squeeze,
    "Tile": _infer_tile,
    "TopK": _infer_top_k,
}
"""Each rule returns the shape of all outputs, with None for a size that depends on data."""
