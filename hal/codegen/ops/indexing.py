"""Operators that read or write at computed indices. An index out of range raises `InputError`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hal.codegen.addressing import compute_element_address, load, load_element, unravel_position
from hal.codegen.builder import Builder
from hal.codegen.expressions import (
    BOOL,
    INDEX,
    INT,
    UINT,
    Expression,
    Opcode,
    Value,
    clamp,
    copy_value,
    join_conditions,
    select,
    wrap_integer,
)
from hal.codegen.kernels.indexed import Indexed
from hal.codegen.kernels.reduction import Accumulator, ReductionKind, create_combiner
from hal.codegen.ops.movement import align_to_axis
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.quantized_weights import QuantizedMatrix, find_packed_table
from hal.codegen.statements import FunctionBuilder
from hal.codegen.symbolic import estimate_size, require_static
from hal.codegen.views import View
from hal.ops.sizes import Size, max_size, min_size
from hal.plugin import Array, DeclineError

_SCATTER_REDUCTIONS: dict[str, ReductionKind] = {
    "add": "sum",
    "mul": "product",
    "max": "max",
    "min": "min",
}


class _CheckedIndices:
    """A tensor of indices, which may be negative to count from the end."""

    def __init__(self, builder: Builder, view: View, sizes: Sequence[Size]) -> None:
        self.view = view
        if view.is_constant:  # so that the target needs no int64
            self.view = View.from_array(np.clip(view.to_array(), -(2**31), 2**31 - 1).astype(INT))
        self._error_buffer = builder.error_buffer
        bounds = " and ".join(f"{-size}..{size - 1}" for size in sizes)
        message = f"an index is out of range; it must be within {bounds}"
        self._error_code = builder.register_error(message)

    def load(self, code: FunctionBuilder, position: Sequence[Value], size: Size) -> Expression:
        """Return one index, clamped to `range(size)`. One that is out of range sets the error."""
        index = code.bind("index", load_element(self.view, position))
        index = code.bind("index", select(index < 0, index + size, index))
        with code.branch((index < 0) | (index >= size)):
            code.store(self._error_buffer, 0, self._error_code)
        return code.bind("index", clamp(index, 0, max_size(size - 1, 0)).cast(INDEX))


def _gather_elements(
    builder: Builder,
    node: Node,
    indices: _CheckedIndices,
    locate: Callable[[FunctionBuilder, list[Expression]], list[Expression]],
) -> View:
    def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
        return load_element(node.x, locate(code, position))

    inputs, outputs = [node.x, indices.view], [builder.error_buffer]
    body = Indexed("gather", node.dtype, node.shape, emit_element, inputs, outputs=outputs)
    return builder.compute_indexed(body)


@register_lowering("Gather")
def _lower_gather(builder: Builder, node: Node) -> View:
    (data, index_view), axis = node.inputs, node.axis
    size, end = data.shape[axis], axis + index_view.rank
    if index_view.is_scalar_constant and isinstance(size, int):
        constant = int(index_view.to_scalar())
        if -size <= constant < size:
            shape = [1 if axis <= a < end else n for a, n in enumerate(node.shape)]
            return builder.reshape(data.slice(axis, constant % size, 1), shape).expand(node.shape)
    indices = _CheckedIndices(builder, index_view, [size])
    table = None if axis else find_packed_table(data, builder.target.weight_panel_width)
    if (
        table
        and estimate_size(table.words.count) * UINT.itemsize <= builder.target.max_buffer_bytes
    ):
        return _gather_packed_rows(builder, node, table, indices)

    def gather_part(part: View, first_row: int, earlier: View | None) -> View:
        def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
            row = indices.load(code, position[axis:end], size) - first_row
            source = [*position[:axis], row, *position[end:]]
            mask = None if part is data else row < part.shape[axis]
            default = load_element(earlier, position) if earlier else None
            return load_element(part, source, mask, default)

        inputs, outputs = [part, indices.view, *filter(None, [earlier])], [builder.error_buffer]
        body = Indexed("gather", node.dtype, node.shape, emit_element, inputs, outputs=outputs)
        return builder.compute_indexed(body)

    # A constant table that is too large for one buffer is looked up one part after another.
    item_bytes = builder.target.get_element_dtype(data.buffer).itemsize
    row_bytes = max(estimate_size(data.slice(axis, 0, 1).count) * item_bytes, 1)
    max_rows = max(builder.target.max_buffer_bytes // row_bytes, 1)
    if not data.is_constant or not isinstance(size, int) or size <= max_rows:
        return gather_part(data, 0, None)
    result = gather_part(data.slice(axis, 0, max_rows).compact(), 0, None)
    for first_row in range(max_rows, size, max_rows):
        part = data.slice(axis, first_row, min(max_rows, size - first_row)).compact()
        result = gather_part(part, first_row, result)
    return result


def _gather_packed_rows(
    builder: Builder, node: Node, table: QuantizedMatrix, indices: _CheckedIndices
) -> View:
    def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
        row = indices.load(code, position[:-1], table.column_count)
        return table.load_weight(position[-1], row).cast(node.dtype)

    inputs, outputs = [*table.views, indices.view], [builder.error_buffer]
    body = Indexed("gather", node.dtype, node.shape, emit_element, inputs, outputs=outputs)
    return builder.compute_indexed(body)


@register_lowering("GatherElements")
def _lower_gather_elements(builder: Builder, node: Node) -> View:
    axis, size = node.axis, node.x.shape[node.axis]
    indices = _CheckedIndices(builder, node.inputs[1], [size])
    _require_within(builder, node.shape, node.x.shape, axis)

    def locate(code: FunctionBuilder, position: list[Expression]) -> list[Expression]:
        return [*position[:axis], indices.load(code, position, size), *position[axis + 1 :]]

    return _gather_elements(builder, node, indices, locate)


def _require_within(
    builder: Builder, shape: Sequence[Size], data_shape: Sequence[Size], indexed_axis: int
) -> None:
    for axis, (size, limit) in enumerate(zip(shape, data_shape, strict=True)):
        if axis != indexed_axis:
            builder.require_at_most(size, limit, f"the size of the indices on axis {axis}")


@register_lowering("GatherND")
def _lower_gather_nd(builder: Builder, node: Node) -> View:
    data, index_view = node.inputs
    batch_rank, outer_rank = node.attrs.get("batch_dims", 0), index_view.rank - 1
    (index_length,) = require_static(index_view.shape[-1:], "the last axis of the indices")
    sizes = data.shape[batch_rank : batch_rank + index_length]
    indices = _CheckedIndices(builder, index_view, sizes)
    for size, limit in zip(index_view.shape[:batch_rank], data.shape, strict=False):
        builder.require_at_most(size, limit, "a batch size of the indices")

    def locate(code: FunctionBuilder, position: list[Expression]) -> list[Expression]:
        outer = position[:outer_rank]
        loaded = [indices.load(code, [*outer, n], size) for n, size in enumerate(sizes)]
        return [*position[:batch_rank], *loaded, *position[outer_rank:]]

    return _gather_elements(builder, node, indices, locate)


@register_lowering("ScatterElements", "ScatterND")
def _lower_scatter(builder: Builder, node: Node) -> View:
    """With a reduction, one thread applies in order all updates that could collide."""
    data, index_view, updates = node.inputs
    if not updates.count:
        return data
    is_elements, reduction = node.type == "ScatterElements", node.attrs.get("reduction", "none")
    kind = _SCATTER_REDUCTIONS.get(reduction)
    if reduction != "none" and (kind is None or data.dtype.kind == "b"):
        raise DeclineError(f"the reduction {reduction!r} is not supported for {data.dtype.name}")
    result = builder.map(copy_value, data)
    if is_elements:
        start, end = node.axis, node.axis + 1
        sizes, expected_shape = data.shape[start:end], index_view.shape
        _require_within(builder, updates.shape, data.shape, start)
    else:
        start, end = 0, index_view.rank - 1
        (index_length,) = require_static(index_view.shape[-1:], "the last axis of the indices")
        sizes = data.shape[:index_length]
        expected_shape = index_view.shape[:-1] + data.shape[index_length:]
    for size, expected in zip(updates.shape, expected_shape, strict=False):
        builder.require_equal(size, expected)
    for size in sizes:
        builder.require_at_most(1, size, "the minimum size of an axis that is scattered to")
    indices = _CheckedIndices(builder, index_view, sizes)
    serial = updates.select_axes(range(start, end) if kind else ())

    def emit_element(code: FunctionBuilder, position: list[Expression]) -> None:
        with code.loop("update", serial.count) as update:
            serial_indices = unravel_position([(update, serial.count)], serial.shape)
            position[start : start + serial.rank] = serial_indices
            loaded = [
                indices.load(code, position if is_elements else [*position[:end], n], size)
                for n, size in enumerate(sizes)
            ]
            destination = [*position[:start], *loaded, *position[end:]]
            address = code.bind("address", compute_element_address(result, destination))
            value = code.bind("value", load_element(updates, position))
            if kind:
                combine = create_combiner(kind, data.dtype).combine
                previous = code.bind("previous", load(result, address))
                value = wrap_integer(combine(previous, value), data.dtype)
            code.store(result.buffer, address, value)

    shape = [1 if start <= a < start + serial.rank else n for a, n in enumerate(updates.shape)]
    inputs, outputs = [indices.view, updates], [result.buffer, builder.error_buffer]
    builder.add_kernel(
        Indexed(
            "scatter",
            data.dtype,
            shape,
            emit_element,
            inputs,
            outputs=outputs,
            iteration_count=serial.count,
        )
    )
    return result


@register_lowering("TensorScatter")
def _lower_tensor_scatter(builder: Builder, node: Node) -> View:
    (past, update), axis = node.inputs[:2], node.axis
    size, count = past.shape[axis], update.shape[axis]
    if not update.count:
        return past
    starts = _saturate_to_int32(builder, node.get_input(2) or View.from_scalar(0, INT))
    starts = builder.broadcast(starts, past.shape[:1])
    update = builder.broadcast(update, past.slice(axis, 0, count).shape)
    max_start = 2**30 - 1 if node.attrs["mode"] == "circular" else size - count
    message = f"a write index is out of range; it must be within 0..{max_start}"
    error_code = builder.register_error(message)

    def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
        start = code.bind("start", load_element(starts, position[:1]))
        with code.branch((start < 0) | (start > max_start)):
            code.store(builder.error_buffer, 0, error_code)
        k = code.bind("k", (position[axis] + size - start.cast(INDEX) % size) % size)
        source = [*position[:axis], k, *position[axis + 1 :]]
        return load_element(update, source, k < count, load_element(past, position))

    inputs, outputs = [past, update, starts], [builder.error_buffer]
    body = Indexed("scatter", past.dtype, past.shape, emit_element, inputs, outputs=outputs)
    return builder.compute_indexed(body)


def take_indices(builder: Builder, x: View, tables: Mapping[int, Array]) -> View:
    """Index some axes of `x`, each with its own constant table of valid indices."""
    views = {axis: View.from_array(table.astype(INDEX)) for axis, table in tables.items()}
    shape = [views[axis].count if axis in views else size for axis, size in enumerate(x.shape)]

    def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
        source = [load_element(views[a], [i]) if a in views else i for a, i in enumerate(position)]
        return load_element(x, source)

    body = Indexed("gather", x.dtype, shape, emit_element, [x, *views.values()], order=x.order)
    return builder.compute_indexed(body)


@register_lowering("Pad")
def _lower_pad(builder: Builder, node: Node) -> View:
    x, pads = node.x, node.get_sizes("pads", 1, ())
    axes = [axis % x.rank for axis in node.get_constant("axes", 3, range(x.rank))]
    widths = {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        cropped_size = max_size(x.shape[axis] + min_size(before, 0) + min_size(after, 0), 0)
        x = x.slice(axis, max_size(-before, 0), cropped_size)
        if any(width := (max_size(before, 0), max_size(after, 0))):
            widths[axis] = width
    mode = node.attrs["mode"]
    fill = (node.get_input(2) or View.from_scalar(0, x.dtype)).select_axes(())
    if not widths:
        return x
    if mode != "constant":
        if not x.count:
            raise DeclineError(f"an empty tensor cannot be padded in the mode {mode!r}")
        tables = {}
        for axis, width in widths.items():
            size, *padding = require_static((x.shape[axis], *width), f"an axis padded by {mode!r}")
            tables[axis] = np.pad(np.arange(size), padding, mode)
        return take_indices(builder, x, tables)
    if not x.count:
        return fill.expand(node.shape)

    def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
        for axis, (before, _) in widths.items():
            position[axis] = code.bind("source", position[axis] - before)
        is_inside = join_conditions(position[axis] < x.shape[axis] for axis in widths)
        return load_element(x, position, is_inside, load_element(fill, []))

    body = Indexed("pad", x.dtype, node.shape, emit_element, [x, fill], order=x.order)
    return builder.compute_indexed(body)


def create_axis_indices(builder: Builder, size: Size, axis: int, rank: int) -> View:
    """Return 0, 1, 2... as int32, along one axis of a tensor of `rank`."""
    return align_to_axis(builder, builder.create_range(size), axis, rank)


def _saturate_to_int32(builder: Builder, x: View) -> View:
    """Return an int32 tensor that compares with sizes as `x` does."""
    if x.is_constant:
        values = np.clip(x.to_array().astype(np.float64), -(2**30), 2**30)
        return View.from_array(values.astype(INT))
    low = 0 if x.dtype.kind == "u" else -(2**30)
    return builder.map(lambda value: clamp(value, low, 2**30).cast(INT), x, dtype=INT)


@register_lowering("Range")
def _lower_range(builder: Builder, node: Node) -> View:
    start, _, delta = (view.select_axes(()) for view in node.inputs)
    return builder.map(
        lambda index, first, step: first + index.cast(node.dtype) * step,
        builder.create_range(node.shape[0]),
        start,
        delta,
        dtype=node.dtype,
    )


@register_lowering("Trilu")
def _lower_trilu(builder: Builder, node: Node) -> View:
    rows, columns = (create_axis_indices(builder, node.shape[axis], axis, 2) for axis in (-2, -1))
    diagonal = (node.get_input(1) or View.from_scalar(0, INT)).select_axes(())

    def mask_element(
        x: Expression, row: Expression, column: Expression, k: Expression
    ) -> Expression:
        return select(column - row >= k if node.attrs["upper"] else column - row <= k, x, 0)

    return builder.map(mask_element, node.x, rows, columns, _saturate_to_int32(builder, diagonal))


@register_lowering("OneHot")
def _lower_one_hot(builder: Builder, node: Node) -> View:
    rank = len(node.shape)
    axis, values = node.attrs["axis"] % rank, node.inputs[2]
    depth = node.shape[axis]
    is_hot = builder.map(
        lambda index, label: Opcode.EQUAL(index, label) | Opcode.EQUAL(index + depth, label),
        _saturate_to_int32(builder, node.x).insert_axis(axis),
        create_axis_indices(builder, depth, axis, rank),
        dtype=BOOL,
    )
    on_value, off_value = values.select_index(0, 1), values.select_index(0, 0)
    return builder.map(select, is_hot, on_value, off_value, dtype=values.dtype)


@register_lowering("CumSum", "CumProd")
def _lower_cumulative(builder: Builder, node: Node) -> View:
    x, (axis,) = node.x, node.get_constant("axis", 1)
    length, rows = x.shape[axis], x.move_axis(axis, -1)
    combiner = create_combiner("sum" if node.type == "CumSum" else "product", x.dtype)
    row_count = rows.select_index(-1, 0).count

    def emit_row(code: FunctionBuilder, position: list[Expression]) -> None:
        (row,) = position
        row_indices = unravel_position([(row, row_count)], rows.shape[:-1])
        row_indices = [code.bind("i", index) for index in row_indices]
        accumulator = Accumulator(code, combiner, length)
        with code.loop("step", length) as step:
            k = code.bind("k", length - 1 - step if node.attrs["reverse"] else step)
            if node.attrs["exclusive"]:
                code.call_epilogue(accumulator.value, row * length + k)
            accumulator.add_term(load_element(rows, [*row_indices, k]), step)
            if not node.attrs["exclusive"]:
                code.call_epilogue(accumulator.value, row * length + k)

    body = Indexed("scan", x.dtype, [row_count], emit_row, [x], iteration_count=length)
    body.extents = (x.count,)
    return builder.compute(body, x.dtype, rows.shape).move_axis(-1, axis)
