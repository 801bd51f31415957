"""Slice, gather and scatter operators."""

from __future__ import annotations

import numpy as np
from onnx_ir import Value

from hal.descriptors import is_float
from hal.formats.tflite.context import OperatorContext, normalize_axis, register_converter
from hal.formats.tflite.emitter import SLICE_END, Emitter, create_constant, get_dtype, widen_dtype
from hal.formats.tflite.hybrid import dequantize_blockwise


@register_converter("SLICE")
def _convert_slice(op: OperatorContext) -> None:
    emit, nchw, rank = op.emit, op[0].is_nchw, op[0].rank
    starts, sizes = op.get_int64(1), op.get_int64(2)
    ends = emit("Where", emit("Less", sizes, 0), [SLICE_END], emit("Add", starts, sizes))
    axes = [normalize_axis(axis, rank, nchw) for axis in range(rank)]
    op.set_output(emit("Slice", op.get_raw(0, nchw), starts, ends, axes), nchw)


@register_converter("STRIDED_SLICE")
def _convert_strided_slice(op: OperatorContext) -> None:
    """An *entry* is an index into the begin, end and strides vectors and into the bit masks."""
    emit, rank, strides = op.emit, op[0].rank, op.get_int_list(3, "strides")
    if 0 in strides or len(strides) > 32:
        raise ValueError(f"expected at most 32 nonzero strides, got {strides[:33]}")
    entries, steps = range(len(strides)), np.array(strides)
    ellipsis_mask, shrink_mask, new_axis_mask, begin_mask, end_mask = (
        np.array([op.options[f"{name}_mask"] >> entry & 1 for entry in entries], bool)
        for name in ("ellipsis", "shrink_axis", "new_axis", "begin", "end")
    )
    new_axis_mask &= ~ellipsis_mask
    sliced_axes: dict[int, int] = {}  # Both map an input axis to its entry.
    removed_axes: dict[int, int] = {}
    new_axes: list[int] = []
    axis = 0
    for entry in entries:
        if ellipsis_mask[entry]:
            axis += rank - (len(strides) - 1 - int(new_axis_mask.sum()))
        elif new_axis_mask[entry]:
            new_axes.append(axis - len(removed_axes) + len(new_axes))
        else:
            if shrink_mask[entry]:
                removed_axes[axis] = entry
            elif not (begin_mask[entry] and end_mask[entry] and strides[entry] == 1):
                sliced_axes[axis] = entry
            axis += 1
    nchw = op[0].is_nchw and not (removed_axes or new_axes)
    x, begin, end = op.get_raw(0, nchw), op.get_int64(1), op.get_int64(2)
    if sliced_entries := list(sliced_axes.values()):
        starts = emit("Where", begin_mask, np.where(steps > 0, 0, SLICE_END), begin)
        starts, ends = (emit("Gather", vector, sliced_entries) for vector in (starts, end))
        axes, steps = [normalize_axis(a, rank, nchw) for a in sliced_axes], steps[sliced_entries]
        if op.options["offset"]:  # `ends` is relative to the start after wrapping and clamping.
            sizes = emit("Gather", emit.get_dims(x), axes)
            is_reversed = (steps < 0).astype(np.int64)
            wrapped = emit("Where", emit("Less", starts, 0), emit("Add", starts, sizes), starts)
            clamped = emit(
                "Max", emit("Min", wrapped, emit("Sub", sizes, is_reversed)), -is_reversed
            )
            ends = emit("Add", clamped, ends)
        open_ends = np.where(steps > 0, SLICE_END, -SLICE_END)
        ends = emit("Where", end_mask[sliced_entries], open_ends, ends)
        x = emit("Slice", x, starts, ends, axes, steps)
    for axis, entry in reversed(removed_axes.items()):
        index = np.array(0) if begin_mask[entry] else emit("Gather", begin, np.array(entry))
        x = emit("Gather", x, index, axis=normalize_axis(axis, rank))
    op.set_output(emit("Unsqueeze", x, new_axes) if new_axes else x, nchw)


@register_converter("GATHER")
def _convert_gather(op: OperatorContext) -> None:
    emit, rank, batch_dims = op.emit, op[0].rank, op.options["batch_dims"]
    if not batch_dims:
        nchw = op[0].is_nchw and op[1].rank == 1
        axis = normalize_axis(op.options["axis"], rank, nchw)
        op.set_output(emit("Gather", op.get_raw(0, nchw), op.get_int64(1), axis=axis), nchw)
        return
    axis, indices_rank = normalize_axis(op.options["axis"], rank), op[1].rank
    batch_dims = normalize_axis(batch_dims, indices_rank + 1) - (batch_dims < 0)
    if batch_dims > axis:
        raise ValueError(f"batch_dims {batch_dims} exceeds axis {axis}")
    # GatherND indexes the axis after the batch axes, so `axis` is moved there and back.
    perm = [*range(batch_dims), axis, *range(batch_dims, axis), *range(axis + 1, rank)]
    x = emit.transpose(op.get_raw(0), perm)
    result = emit("GatherND", x, emit("Unsqueeze", op.get_int64(1), [-1]), batch_dims=batch_dims)
    suffix_start = indices_rank + axis - batch_dims
    perm = [
        *range(batch_dims),
        *range(indices_rank, suffix_start),
        *range(batch_dims, indices_rank),
    ]
    perm += range(suffix_start, suffix_start + rank - axis - 1)
    op.set_output(emit.transpose(result, perm))


@register_converter("GATHER_ND")
def _convert_gather_nd(op: OperatorContext) -> None:
    op.set_output(op.emit("GatherND", op.get_raw(0), op.get_int64(1)))


@register_converter("EMBEDDING_LOOKUP")
def _convert_embedding_lookup(op: OperatorContext) -> None:
    """Only the gathered rows of a quantized table are dequantized."""
    emit, ids, quant = op.emit, op.get_raw(0), op[1].quant
    if (block_quant := op[1].info.block_quant) and block_quant.block_shape[0] == 1:
        table = op.scope.subgraph.tensors[op.operator.inputs[1]]
        op.set_output(dequantize_blockwise(emit, table, op.scope.session.load_constant, ids))
        return
    rows = emit("Gather", op.get_raw(1), ids)
    if quant and is_float(np.dtype(op.outputs[0].dtype)):
        # LiteRT reads the bytes as int8 regardless of their type, and ignores zero points.
        rows = emit.cast(emit.cast(rows, np.int8), np.float32)
        scales_shape = [-1 if axis == quant.axis else 1 for axis in range(op[1].rank)]
        scales = create_constant(quant.scales.reshape(scales_shape))
        rows = emit("Mul", rows, emit("Gather", scales, ids) if quant.axis == 0 else scales)
    op.set_output(rows)


@register_converter("WHERE")
def _convert_where(op: OperatorContext) -> None:
    emit = op.emit
    op.set_output(emit.transpose(emit("NonZero", emit.cast(op.get_raw(0), bool)), (1, 0)))


def _emit_scatter(
    emit: Emitter, fill_value: Value, shape: Value, indices: Value, updates: Value, reduction: str
) -> Value:
    """Scatter `updates` into a tensor of `shape` that is filled with `fill_value`."""
    dtype = widen_dtype(get_dtype(updates))
    data = emit("Expand", emit.cast(fill_value, dtype), shape)
    return emit("ScatterND", data, indices, emit.cast(updates, dtype), reduction=reduction)


@register_converter("SCATTER_ND")
def _convert_scatter_nd(op: OperatorContext) -> None:
    emit, updates, zero_point = op.emit, op.get_raw(1), 0
    if (quant := op.outputs[0].quant) and (zero_point := int(quant.zero_points[0])):
        updates = emit("Sub", emit.cast(updates, np.int32), zero_point)
    fill_value = create_constant(np.array(zero_point))
    op.set_output(_emit_scatter(emit, fill_value, op.get_int64(2), op.get_int64(0), updates, "add"))


@register_converter("SPARSE_TO_DENSE")
def _convert_sparse_to_dense(op: OperatorContext) -> None:
    emit, indices = op.emit, op.get_int64(0)
    if op[0].rank < 2:
        indices = emit.reshape(indices, [-1, 1])
    values = emit("Expand", op.get_raw(2), emit.get_dims(indices, 0, 1))
    op.set_output(_emit_scatter(emit, op.get_raw(3), op.get_int64(1), indices, values, "none"))


_SEGMENT_REDUCTIONS = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}


@register_converter("SEGMENT_SUM", *(f"UNSORTED_SEGMENT_{name}" for name in _SEGMENT_REDUCTIONS))
def _convert_segment_reduction(op: OperatorContext) -> None:
    emit, data, ids = op.emit, op.get_raw(0), op.get_int64(1)
    reduction, dtype = _SEGMENT_REDUCTIONS[op.type.rpartition("_")[2]], get_dtype(data)
    limits = np.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)
    identities = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}
    if op.type == "SEGMENT_SUM":
        segment_count = emit("Add", emit("ReduceMax", ids), 1)
    else:
        segment_count = emit.make_vector(op.get_raw(2))
    identity = create_constant(np.array(identities[reduction], dtype))
    is_ignored = emit("Less", ids, 0)
    if op[0].rank > op[1].rank:
        is_ignored = emit("Unsqueeze", is_ignored, range(op[1].rank, op[0].rank))
    shape = emit.make_vector(segment_count, emit.get_dims(data, op[1].rank))
    indices = emit("Unsqueeze", emit("Max", ids, 0), [-1])
    updates = emit.select(is_ignored, identity, data)
    op.set_output(_emit_scatter(emit, identity, shape, indices, updates, reduction))


@register_converter("DYNAMIC_UPDATE_SLICE")
def _convert_dynamic_update_slice(op: OperatorContext) -> None:
    """Along each axis that the update does not span, concatenate it with the data around it."""
    emit, data, update = op.emit, op.get_raw(0), op.get_raw(1)
    max_starts = emit("Sub", emit.get_dims(data), emit.get_dims(update))
    starts = emit("Min", emit("Max", op.get_int64(2), 0), max_starts)
    ends = emit("Add", starts, emit.get_dims(update))
    enclosing_slices = []
    for axis, (data_size, update_size) in enumerate(zip(op[0].shape, op[1].shape, strict=True)):
        if data_size is None or data_size != update_size:
            start, end = (emit.slice_axis(vector, 0, axis, axis + 1) for vector in (starts, ends))
            enclosing_slices.append((axis, data, start, end))
            data = emit.slice_axis(data, axis, start, end)
    for axis, data, start, end in reversed(enclosing_slices):
        before = emit.slice_axis(data, axis, 0, start)
        after = emit.slice_axis(data, axis, end, SLICE_END)
        update = emit("Concat", before, update, after, axis=axis)
    # Shape inference cannot derive that the concatenation has the shape of the input.
    op.set_output(emit("Reshape", update, emit.get_dims(op.get_raw(0)), allowzero=1))
