"""Schedules a matrix product, or a convolution as a product that gathers its left operand.

One generator emits every tiling. The right operand is loaded as vectors of four columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from hal.codegen.addressing import (
    compute_address,
    compute_relative_address,
    load,
    sum_products,
    unravel_position,
)
from hal.codegen.expressions import (
    Expression,
    Opcode,
    Value,
    create_vector,
    join_conditions,
    select,
    to_expression,
)
from hal.codegen.kernels.matmul import Matmul
from hal.codegen.statements import EXTENT, GROUP_INDEX, THREAD_INDEX, FunctionBuilder, Grid
from hal.codegen.symbolic import multiply_sizes
from hal.codegen.views import View
from hal.plugin import ceil_divide
from hal_gpu.tilings import STAGED_VECTORS, Tiling


class _Row(NamedTuple):
    """A row of the left operand, before a tap is chosen."""

    address: Expression
    output: list[Expression]
    is_in_range: Expression


class _Tap(NamedTuple):
    """The elements of the left operand under one tap of a row."""

    address: Expression
    is_inside: Expression | None
    is_in_range: Expression


class _Column(NamedTuple):
    """A column of the right operand. The address of packed weights counts vectors."""

    address: Expression
    column: Expression


def schedule_matmul(matmul: Matmul, tiling: Tiling, code: FunctionBuilder) -> Grid:
    """Emit the body of `matmul`, and return its grid."""
    return MatmulSchedule(matmul, tiling, code).emit()


class MatmulSchedule:
    """Emits one thread's part of a product. The thread holds `tiling.rows` rows of sums."""

    def __init__(self, matmul: Matmul, tiling: Tiling, code: FunctionBuilder) -> None:
        self._matmul, self._tiling, self._code = matmul, tiling, code
        self._zero = to_expression(0, matmul.dtype, lanes=4)
        height, width = tiling.block
        column_blocks = ceil_divide(matmul.column_count, width)
        self._groups_per_row_block = column_blocks * matmul.group_count
        self._block_column = code.bind("block_column", GROUP_INDEX % column_blocks * width)
        self._group = code.bind("matrix", GROUP_INDEX // column_blocks % matmul.group_count)
        self._block_row = code.bind("block_row", GROUP_INDEX // self._groups_per_row_block * height)
        thread_shape = tiling.split_k, tiling.threads_m, tiling.threads_n
        indices = unravel_position([(THREAD_INDEX, tiling.threads)], thread_shape)
        self._layer, self._m, self._n = map(code.bind, ("layer", "m", "n"), indices)
        self._row = code.bind("row", self._block_row + self._m)
        self._column = code.bind("column", self._block_column + self._n * 4)
        vector_count = tiling.columns // 4
        if isinstance(matmul.column_count, int):  # omit vectors that are past the last column
            vector_count = min(
                vector_count, math.ceil(matmul.column_count / (4 * tiling.threads_n))
            )
        self._sums = [
            [code.declare("sum", self._zero) for _ in range(vector_count)]
            for _ in range(tiling.rows)
        ]

    def emit(self) -> Grid:
        """Emit the loops over the depth, and the calls of the epilogue."""
        tiling, row_count = self._tiling, self._matmul.row_count
        (self._emit_staged_loop if tiling.shared else self._emit_direct_loop)()
        (self._emit_layer_reduction if tiling.split_k > 1 else self._emit_results)()
        group_count = ceil_divide(row_count, tiling.block[0]) * self._groups_per_row_block
        return Grid(group_count, tiling.threads, row_count)

    def _emit_direct_loop(self) -> None:
        """Each thread loads its own operands. Layers take the vectors of depth in turn."""
        code, tiling, depth = self._code, self._tiling, self._matmul.depth
        vector_depth = depth // 4 * 4
        rows = [self._locate_row(self._row + i * tiling.threads_m) for i in range(tiling.rows)]
        column = self._locate_column(self._column)
        with code.loop("tap", self._matmul.window.tap_count) as tap:
            taps = [self._locate_tap(row, tap) for row in rows]

            def emit_step(k: Expression, count: int) -> None:
                lefts = [self._load_left(left, k, [None] * count) for left in taps]
                start = self._locate_depth(column, tap, k)
                for j in range(len(self._sums[0])):
                    rights = [
                        self._load_right(start, q, 4 * j * tiling.threads_n) for q in range(count)
                    ]
                    self._accumulate(j, lefts, rights)

            if vector_depth:
                with code.loop("k", vector_depth, self._layer * 4, 4 * tiling.split_k) as k:
                    emit_step(k, 4)
            if remainder := depth - vector_depth:
                with code.branch(Opcode.EQUAL(self._layer, 0) if tiling.split_k > 1 else None):
                    if isinstance(remainder, int):
                        emit_step(to_expression(vector_depth), remainder)
                    else:
                        with code.loop("k", depth, vector_depth) as k:
                            emit_step(k, 1)

    def _emit_staged_loop(self) -> None:
        """The threads fill workgroup memory together, and then load their operands from it."""
        code, tiling, matmul = self._code, self._tiling, self._matmul
        (height, width), threads = tiling.block, tiling.threads
        lefts = code.allocate_local_array("lefts", matmul.dtype, height * STAGED_VECTORS, 4)
        rights = code.allocate_local_array("rights", matmul.dtype, width * STAGED_VECTORS, 4)
        vectors_per_tap, vectors_per_line = ceil_divide(matmul.depth, 4), width // 4
        vector_count = matmul.window.tap_count * vectors_per_tap
        rows = [
            self._locate_row(self._block_row + (THREAD_INDEX + n) // STAGED_VECTORS)
            for n in range(0, lefts.count, threads)
        ]
        column = self._locate_column(self._block_column + THREAD_INDEX % vectors_per_line * 4)
        with code.loop("stage", vector_count, step=STAGED_VECTORS) as stage:
            vector = code.bind("vector", stage + THREAD_INDEX % STAGED_VECTORS)
            k = code.bind("k", vector % vectors_per_tap * 4)
            masks = [(k + q < matmul.depth) & (vector < vector_count) for q in range(4)]
            masks = [code.bind("is_valid", mask) for mask in masks]
            for n, row in enumerate(rows):
                value = self._load_left(self._locate_tap(row, vector // vectors_per_tap), k, masks)
                value = create_vector(select(m, value.extract(q), 0) for q, m in enumerate(masks))
                code.store(lefts, THREAD_INDEX + n * threads, value)
            for n in range(0, rights.count, threads):
                line = code.bind("line", stage * 4 + (THREAD_INDEX + n) // vectors_per_line)
                k = code.bind("k", line % (vectors_per_tap * 4))
                mask = (k < matmul.depth) & (line < vector_count * 4)
                start = self._locate_depth(column, line // (vectors_per_tap * 4), k)
                value = select(mask, self._load_right(start, 0, 0, mask), self._zero)
                code.store(rights, THREAD_INDEX + n, value)
            code.synchronize()
            with code.loop("v", STAGED_VECTORS) as v:
                left_vectors = [
                    code.bind(
                        "a", lefts.load((self._m + i * tiling.threads_m) * STAGED_VECTORS + v)
                    )
                    for i in range(tiling.rows)
                ]
                for j in range(len(self._sums[0])):
                    offsets = (q * vectors_per_line + j * tiling.threads_n for q in range(4))
                    right_vectors = [
                        code.bind("b", rights.load(v * width + self._n + n)) for n in offsets
                    ]
                    self._accumulate(j, left_vectors, right_vectors)
            code.synchronize()

    def _accumulate(self, j: int, lefts: list[Expression], rights: list[Expression]) -> None:
        for sums, left in zip(self._sums, lefts, strict=True):
            for q, right in enumerate(rights):
                self._code.assign(sums[j], sums[j] + left.extract(q) * right)

    def _emit_layer_reduction(self) -> None:
        """The first layer adds the other layers' sums to its own, and emits the results."""
        code, tiling = self._code, self._tiling
        threads, layer_size = tiling.threads, tiling.threads_m * tiling.threads_n
        partial = code.allocate_local_array("partial", self._matmul.dtype, tiling.shared_vectors, 4)
        sums = [total for row in self._sums for total in row]
        for n, total in enumerate(sums):
            code.store(partial, THREAD_INDEX + n * threads, total)
        code.synchronize()
        with code.branch(Opcode.EQUAL(self._layer, 0)):
            with code.loop("other", threads, THREAD_INDEX + layer_size, layer_size) as other:
                for n, total in enumerate(sums):
                    code.assign(total, total + partial.load(other + n * threads))
            self._emit_results()

    def _emit_results(self) -> None:
        """Loop over the rows and shift the sums up, to inline the epilogue only once a column."""
        code, tiling, column_count = self._code, self._tiling, self._matmul.column_count
        height, width = tiling.block
        end = Opcode.MIN(self._block_row + height, EXTENT)
        with code.loop("result_row", end, self._row, tiling.threads_m) as row:
            position = (row, self._group) if self._matmul.window.rank else (self._group, row)
            for j, total in enumerate(self._sums[0]):
                for q in range(4):
                    offset, needs_check = 4 * j * tiling.threads_n + q, True
                    if isinstance(column_count, int):
                        if offset >= column_count:
                            break
                        last_block_width = (column_count - 1) % width + 1
                        needs_check = offset + 4 * (tiling.threads_n - 1) >= last_block_width
                    column = self._column + offset
                    with code.branch(column < column_count if needs_check else None):
                        code.call_epilogue(total.extract(q), *position, column)
            for upper, lower in pairwise(self._sums):
                for destination, source in zip(upper, lower, strict=True):
                    code.assign(destination, source)

    def _locate_group(self, view: View) -> Expression:
        group_axes = view.select_axes(range(self._matmul.group_rank))
        return compute_address(group_axes, [(self._group, self._matmul.group_count)])

    def _locate_row(self, row: Expression) -> _Row:
        code, matmul = self._code, self._matmul
        row, output_shape = code.bind("row", row), matmul.window.output_shape
        pixel_count = multiply_sizes(output_shape)
        position = [(row // pixel_count, matmul.row_axes.count)]
        address = self._locate_group(matmul.left) + compute_relative_address(
            matmul.row_axes, position
        )
        output = unravel_position([(row % pixel_count, pixel_count)], output_shape)
        output = [code.bind("output", index) for index in output]
        return _Row(code.bind("address", address), output, row < EXTENT)

    def _locate_tap(self, row: _Row, tap: Expression) -> _Tap:
        window = self._matmul.window
        tap_indices = unravel_position([(tap, window.tap_count)], window.kernel_shape)
        indices, is_inside = window.locate_input(self._code, row.output, tap_indices)
        strides = self._matmul.left.strides[-1 - window.rank : -1]
        address = row.address + sum_products(zip(indices, strides, strict=True))
        return _Tap(self._code.bind("address", address), is_inside, row.is_in_range)

    def _load_left(
        self, tap: _Tap, k: Expression, masks: Sequence[Expression | None]
    ) -> Expression:
        """Load one element from depth `k` on for each of `masks`. Padding is 0."""
        left = self._matmul.left
        masks = [join_conditions([tap.is_inside, tap.is_in_range, mask]) for mask in masks]
        value = _load_vector(left, tap.address + k * left.strides[-1], masks)
        return self._code.bind(
            "a", select(tap.is_inside, value, self._zero) if tap.is_inside else value
        )

    def _locate_column(self, column: Expression) -> _Column:
        column, right, width = (
            self._code.bind("column", column),
            self._matmul.right,
            self._matmul.panel_width,
        )
        if self._matmul.is_packed:
            group_stride, panel_stride = (stride // 4 for stride in right.strides[:2])
            address = (
                self._group * group_stride + column // width * panel_stride + column % width // 4
            )
        else:
            address = self._locate_group(right) + column * right.strides[-1]
        return _Column(self._code.bind("address", address), column)

    def _locate_depth(self, start: _Column, tap: Expression, k: Expression) -> _Column:
        """Advance a column to depth `k` of `tap`."""
        matmul, right = self._matmul, self._matmul.right
        if matmul.is_packed:
            vectors_per_line = matmul.panel_width // 4
            offset = tap * (matmul.depth * vectors_per_line) + k * vectors_per_line
        else:
            kernel_axes = right.select_axes(range(matmul.group_rank, right.rank - 2))
            offset = compute_relative_address(kernel_axes, [(tap, matmul.window.tap_count)])
            offset += k * right.strides[-2]
        return start._replace(address=self._code.bind("address", start.address + offset))

    def _load_right(
        self, start: _Column, depth_offset: int, column_offset: int, mask: Expression | None = None
    ) -> Expression:
        """Load the four columns that are at these offsets from `start`."""
        matmul, right = self._matmul, self._matmul.right
        masks = [
            join_conditions([mask, start.column + (column_offset + q) < matmul.column_count])
            for q in range(4)
        ]
        if matmul.is_packed:
            panel, column = divmod(column_offset, matmul.panel_width)
            offset = panel * right.strides[1] + column + depth_offset * matmul.panel_width
            return self._code.bind("b", load(right, start.address + offset // 4, masks[0], lanes=4))
        offset = depth_offset * right.strides[-2] + column_offset * right.strides[-1]
        return self._code.bind("b", _load_vector(right, start.address + offset, masks))


def _load_vector(view: View, address: Expression, masks: Sequence[Expression | None]) -> Expression:
    """Load one element along the last axis for each of `masks`. The other lanes are undefined."""
    if view.is_vectorizable and not view.is_scalar_constant:
        return load(view, address // 4, masks[0], lanes=4)
    elements: list[Value] = [
        load(view, address + q * view.strides[-1], mask) for q, mask in enumerate(masks)
    ]
    return create_vector(elements + [0] * (4 - len(elements)))
