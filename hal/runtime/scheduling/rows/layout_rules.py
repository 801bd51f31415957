"""Rules for operators that reshape, select or replicate elements."""

from __future__ import annotations

from hal.runtime.scheduling.rows.sizes import (
    BATCH,
    MINUS_ONE,
    ONE,
    UNKNOWN,
    ZERO,
    Shape,
    Size,
    add,
    create_symbol,
    create_unknown,
    divide_exactly,
    multiply,
    multiply_all,
    subtract,
)
from hal.runtime.scheduling.rows.values import (
    ALL_INPUTS,
    ROW_COORDINATES,
    IndexRange,
    NodeContext,
    RuleTable,
    broadcast_shapes,
    match_dimensions,
    normalize_axis,
    replace_dimension,
    require,
    require_no_batch,
)

RULES = RuleTable()
_END_OF_AXIS = 2**31 - 1
"""Exporters write the largest int32 or int64 for a slice without an end."""


def _convert_to_shape(elements: list[Size]) -> Shape:
    return tuple(size if size.is_nonnegative else create_unknown(size) for size in elements)


def _apply_reshape(context: NodeContext, target: Shape) -> Shape:
    """Find the layout of the target's batch axis that keeps every element in its row."""
    source, source_axis = context.get_shape(), context.get_input(0).batch_axis
    target_axes = [axis for axis, size in enumerate(target) if size.has_batch]
    if source_axis is None and not target_axes:
        return target
    reason = "reshapes the batch axis in a way that can move elements between rows"
    require(source_axis is not None and len(target_axes) == 1, reason)
    assert source_axis is not None
    axis, batch_dimension = target_axes[0], source[source_axis]
    row_size, source_outer = divide_exactly(target[axis], BATCH), batch_dimension.outer or ONE
    prefix = multiply_all((*source[:source_axis], source_outer))
    outer = divide_exactly(prefix, multiply_all(target[:axis]))
    if outer.is_unknown:  # derive it from the other side of the batch axis
        source_inner = divide_exactly(batch_dimension, multiply(source_outer, BATCH))
        suffix = multiply_all((source_inner, *source[source_axis + 1 :]))
        outer = divide_exactly(row_size, divide_exactly(suffix, multiply_all(target[axis + 1 :])))
    require(not divide_exactly(row_size, outer).is_unknown, reason)
    return (*target[:axis], target[axis].with_outer(outer), *target[axis + 1 :])


@RULES.register("Reshape", size_inputs=[1])
def _infer_reshape(context: NodeContext) -> Shape:
    source, target = context.get_shape(), context.get_elements(1, "shape")
    if not context.get_attribute("allowzero"):
        for axis, size in enumerate(source[: len(target)]):
            target[axis] = size.with_outer(ONE) if target[axis] == ZERO else target[axis]
    if MINUS_ONE in target:
        axis = target.index(MINUS_ONE)
        others = multiply_all(_convert_to_shape(target[:axis] + target[axis + 1 :]))
        size = divide_exactly(multiply_all(source), others)
        target[axis] = UNKNOWN if size.is_unknown else size
    return _apply_reshape(context, _convert_to_shape(target))


@RULES.register("Flatten")
def _infer_flatten(context: NodeContext) -> Shape:
    shape, axis = context.get_shape(), context.get_attribute("axis", 1)
    return _apply_reshape(context, (multiply_all(shape[:axis]), multiply_all(shape[axis:])))


@RULES.register("Transpose")
def _infer_transpose(context: NodeContext) -> Shape:
    shape = context.get_shape()
    permutation = context.get_attribute("perm") or reversed(range(len(shape)))
    return tuple(shape[normalize_axis(axis, len(shape))] for axis in permutation)


@RULES.register("Squeeze")
def _infer_squeeze(context: NodeContext) -> Shape:
    shape = context.get_shape()
    axes = {normalize_axis(axis, len(shape)) for axis in context.get_constants(1, "axes", ())}
    if not axes:
        is_static = all(size.constant is not None for size in shape)
        require(is_static, "has no axes, so it removes the batch axis of a single row")
        return tuple(size for size in shape if size != ONE)
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@RULES.register("Unsqueeze")
def _infer_unsqueeze(context: NodeContext) -> Shape:
    shape, axes = list(context.get_shape()), context.get_constants(1, "axes")
    for axis in sorted(normalize_axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, ONE)
    return tuple(shape)


@RULES.register("Expand", size_inputs=[1])
def _infer_expand(context: NodeContext) -> Shape:
    return broadcast_shapes(context.get_shape(), _convert_to_shape(context.get_elements(1)))


@RULES.register("ConstantOfShape", batched_inputs=(), size_inputs=[0])
def _infer_constant_of_shape(context: NodeContext) -> Shape:
    return _convert_to_shape(context.get_elements(0))


@RULES.register("Tile", size_inputs=[1])
def _infer_tile(context: NodeContext) -> Shape:
    shape, repeats = context.get_shape(), _convert_to_shape(context.get_elements(1))
    require(len(shape) == len(repeats), "needs one repeat count per axis")
    return tuple(
        multiply(size, count).with_outer(
            multiply(size.outer or ONE, count) if size.has_batch else ONE
        )
        for size, count in zip(shape, repeats, strict=True)
    )


@RULES.register("Range", batched_inputs=(), size_inputs=[1])
def _infer_range(context: NodeContext) -> Shape:
    start, limit, step = (context.get_elements(index)[0] for index in range(3))
    if limit.has_batch:
        require((start, limit, step) == (ZERO, BATCH, ONE), "counts along the batch axis")
    return _convert_to_shape([subtract(limit, start) if step == ONE else UNKNOWN])


@RULES.register("Concat", batched_inputs=ALL_INPUTS)
def _infer_concat(context: NodeContext) -> Shape:
    result, *others = context.get_shapes()
    axis = normalize_axis(context.get_attribute("axis", 1), len(result))
    require_no_batch([result[axis]])
    for shape in others:
        require(len(shape) == len(result), "has inputs of different ranks")
        require_no_batch([shape[axis]])
        result = tuple(
            add(left, right) if index == axis else match_dimensions(left, right)
            for index, (left, right) in enumerate(zip(result, shape, strict=True))
        )
    return result


@RULES.register("Split")
def _infer_split(context: NodeContext) -> list[Shape]:
    shape, count = context.get_shape(), len(context.node.outputs)
    axis = normalize_axis(context.get_attribute("axis", 0), len(shape))
    require_no_batch([shape[axis]])
    if context.has_input(1) or context.get_attribute("split"):
        lengths = _convert_to_shape(context.get_elements(1, "split"))
    else:
        lengths = (divide_exactly(shape[axis], Size(count)),) * count
    return [replace_dimension(shape, axis, length) for length in lengths]


@RULES.register("SplitToSequence")
def _infer_split_to_sequence(context: NodeContext) -> Shape:
    """A sequence has the shape of its elements."""
    keeps_axis = context.has_input(1) or context.get_attribute("keepdims", 1)
    axis = context.get_attribute("axis", 0)
    return replace_dimension(context.get_shape(), axis, *[UNKNOWN] * bool(keeps_axis))


@RULES.register("SequenceAt")
def _infer_sequence_at(context: NodeContext) -> Shape:
    """Return the shape of one element.

    A symbolic dimension can differ between the elements of a sequence.
    """
    return tuple(s if s.has_batch or not s.symbols else UNKNOWN for s in context.get_shape())


def _compute_slice_length(size: Size, start: Size, end: Size, step: Size) -> Size:
    is_prefix = (start, step) == (ZERO, ONE)
    if is_prefix and (end == size.with_outer(ONE) or (end.constant or 0) >= _END_OF_AXIS):
        return size
    require_no_batch([size, end])
    if (step.constant or 0) > 0 and None not in (size.constant, start.constant, end.constant):
        indices = range(size.coefficient)[start.constant : end.constant : step.constant]
        return Size(len(indices))
    if is_prefix and size.constant and end.is_nonnegative:
        return create_symbol("minimum", size, end, upper_bound=end)
    return UNKNOWN


@RULES.register("Slice", size_inputs=[2])
def _infer_slice(context: NodeContext) -> Shape:
    shape = list(context.get_shape())
    starts, ends = context.get_elements(1, "starts"), context.get_elements(2, "ends")
    axes = context.get_constants(3, "axes", range(len(starts)))
    steps = context.get_elements(4) if context.has_input(4) else [ONE] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index = normalize_axis(axis, len(shape))
        shape[index] = _compute_slice_length(shape[index], start, end, step)
    return tuple(shape)


@RULES.register("Pad")
def _infer_pad(context: NodeContext) -> Shape:
    shape, pads = context.get_shape(), context.get_elements(1, "pads")
    axes = context.get_constants(3, default=range(len(shape)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (before, after) != (ZERO, ZERO):
            shape = replace_dimension(shape, axis, add(add(shape[axis], before), after))
    return shape


@RULES.register("Resize Upsample", size_inputs=[3])
def _infer_resize(context: NodeContext) -> Shape:
    shape, batch_axis = context.get_shape(), context.get_input(0).batch_axis
    transformation = context.get_attribute("coordinate_transformation_mode", "")
    require(not transformation.startswith("tf_"), f"can shift rows in mode {transformation!r}")
    # For other ranks, kernels interpolate along every axis, and a zero weight propagates a NaN.
    mode = context.get_attribute("mode", "nearest")
    image_ranks = (4, 5) if mode == "linear" else (4,)
    is_separate = mode == "nearest" or (batch_axis == 0 and len(shape) in image_ranks)
    require(is_separate, "interpolates along the batch axis")
    has_sizes = context.has_input(3) and context.get_shape(3) != (ZERO,)
    parameters = context.get_elements(3 if has_sizes else 1 if context.opset < 11 else 2, "scales")
    is_exact = context.get_attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    axes = context.get_attribute("axes", range(len(shape)))
    for axis, parameter in zip(axes, _convert_to_shape(parameters), strict=True):
        size = parameter if has_sizes else multiply(shape[axis], parameter)
        if not (is_exact and size == shape[axis].with_outer(ONE)):
            require_no_batch([size])
            shape = replace_dimension(shape, axis, size if is_exact else UNKNOWN)
    return shape


def is_row_local_lookup(context: NodeContext) -> bool:
    """Return whether a node indexes the batch axis of its data with each row's own index."""
    node = context.node
    if node.domain or node.op_type not in ("Gather", "GatherND", "ScatterND"):
        return False
    shape, indices = context.get_shape(), context.get_input(1).indices
    if node.op_type != "Gather":
        has_batch_dims = context.get_attribute("batch_dims", 0)
        return indices == ROW_COORDINATES and shape[0] == BATCH and not has_batch_dims
    size = shape[normalize_axis(context.get_attribute("axis", 0), len(shape))]
    stride = divide_exactly(size, BATCH)
    return (
        size.outer is None
        and stride.is_nonnegative
        and stride != ZERO
        and indices in (IndexRange(stride, stride), IndexRange(ONE, stride))
    )


@RULES.register("Gather", batched_inputs=[0, 1])
def _infer_gather(context: NodeContext) -> Shape:
    shape, axis = list(context.get_shape()), context.get_attribute("axis", 0)
    if is_row_local_lookup(context):
        shape[axis] = ONE
    return replace_dimension(tuple(shape), axis, *context.get_shape(1))


@RULES.register("GatherElements ScatterElements", batched_inputs=ALL_INPUTS)
def _infer_element_lookup(context: NodeContext) -> Shape:
    data, *others = context.get_shapes()
    is_gather = context.node.op_type == "GatherElements"
    axis = normalize_axis(context.get_attribute("axis", 0), len(data))
    require_no_batch([data[axis]])
    for shape in others:
        for index, (left, right) in enumerate(zip(data, shape, strict=True)):
            # An index tensor may be smaller than the data, so equality is not checked at run time.
            if (left.has_batch or right.has_batch) and not (is_gather and index == axis):
                require(left == right, "pairs the batch axis with a different axis")
    return others[0] if is_gather else data


@RULES.register("GatherND", batched_inputs=[0, 1])
def _infer_gather_nd(context: NodeContext) -> Shape:
    data, indices = context.get_shapes()
    first = context.get_attribute("batch_dims", 0)
    require(indices[-1].constant is not None, "has index tuples of unknown length")
    require(first < len(indices), "has more batch_dims than index axes")
    end = first + indices[-1].coefficient
    require_no_batch(data[first + is_row_local_lookup(context) : end])
    leading = map(match_dimensions, data[:first], indices)
    return (*leading, *indices[first:-1], *data[end:])


@RULES.register("ScatterND", batched_inputs=ALL_INPUTS)
def _infer_scatter_nd(context: NodeContext) -> Shape:
    data, indices, updates = context.get_shapes()
    if all(value.is_shared for value in context.inputs if value):
        return data
    require(is_row_local_lookup(context), "can write to other rows")
    for left, right in zip(indices[:-1], updates, strict=False):
        match_dimensions(left, right)
    return data


@RULES.register("OneHot")
def _infer_one_hot(context: NodeContext) -> Shape:
    shape = context.get_shape()
    axis = normalize_axis(context.get_attribute("axis", -1), len(shape) + 1)
    return (*shape[:axis], *_convert_to_shape(context.get_elements(1)), *shape[axis:])


@RULES.register("ReverseSequence", batched_inputs=[0, 1])
def _infer_reverse_sequence(context: NodeContext) -> Shape:
    shape = context.get_shape()
    require_no_batch([shape[context.get_attribute("time_axis", 0)]])
    match_dimensions(shape[context.get_attribute("batch_axis", 1)], context.get_shape(1)[0])
    return shape
