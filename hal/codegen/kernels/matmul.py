"""The description of a matrix product or a convolution. Each target schedules it itself."""

from __future__ import annotations

import math

import numpy as np

from hal.codegen.kernels.kernel import KernelBody
from hal.codegen.kernels.window import Window
from hal.codegen.quantized_weights import QuantizedMatrix
from hal.codegen.symbolic import multiply_sizes, require_static
from hal.codegen.views import Buffer, View
from hal.ops.sizes import Size, ceil_divide
from hal.plugin import Array


class Matmul(KernelBody):
    """`left` [*groups, *rows, *space, depth] times `right` [*groups, *kernel, depth, columns].

    The position of a result is (group, row, column) in a matrix product. In a convolution it is
    (row, group, column), which is channels last, and the rows include the window's outputs. Sums
    have the compute type of `left`.

    If `is_packed`, `right` is [group, panel, tap * depth, `panel_width`], padded with zeros.
    """

    def __init__(self, left: View, right: View, window: Window, panel_width: int) -> None:
        self.left, self.window, self.panel_width = left, window, panel_width
        self.kind, self.dtype = "conv" if window.rank else "matmul", left.dtype
        self.group_rank = right.rank - window.rank - 2
        self.group_count = multiply_sizes(right.shape[: self.group_rank])
        self.depth, self.column_count = right.shape[-2:]
        self.row_axes = left.select_axes(range(self.group_rank, left.rank - window.rank - 1))
        self.row_count = self.row_axes.count * multiply_sizes(window.output_shape)
        self.is_packed = right.is_constant and all(stride for _, stride in right.merged_axes)
        self.right = self._pack_weights(right) if self.is_packed else right
        self.inputs = [left, self.right]
        self.iteration_count = count_matmul_iterations(window.tap_count, self.depth)
        outer = (self.row_count, self.group_count)
        self.extents = (*(outer if window.rank else outer[::-1]), self.column_count)

    @property
    def work(self) -> Size:
        return super().work + multiply_sizes(self.extents) * self.window.tap_count * self.depth

    def _pack_weights(self, weights: View) -> View:
        sizes = self.group_count, self.depth, self.column_count
        group_count, depth, column_count = require_static(sizes, "the shape of packed weights")
        width = self.panel_width
        shape = (group_count, math.ceil(column_count / width), self.window.tap_count * depth, width)

        def compute_panels() -> Array:
            matrix = weights.to_array().reshape(group_count, -1, column_count)
            panels = np.zeros(shape, weights.dtype)
            for index in range(shape[1]):
                columns = matrix[..., index * width : (index + 1) * width]
                panels[:, index, :, : columns.shape[-1]] = columns
            return panels

        storage_dtype = weights.dtype if weights.dtype == np.int8 else None
        buffer = Buffer(weights.dtype, math.prod(shape), compute_panels, weights, storage_dtype)
        return View.from_buffer(buffer, shape)


class QuantizedMatmul(Matmul):
    """A matrix product whose `right` stays quantized. A schedule reads `weights` instead."""

    def __init__(self, left: View, right: View, weights: QuantizedMatrix) -> None:
        super().__init__(left, right, Window(), weights.panel_width)
        self.weights, self.kind = weights, f"matmul int{weights.bits}"
        self.inputs = [left, *weights.views]


def count_matmul_iterations(tap_count: int, depth: Size) -> Size:
    """Return the number of loop iterations that a schedule may run for one result."""
    return 2 * tap_count * (ceil_divide(depth, 4) + 1)
