"""Pooling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.ops.window import WindowAxis, create_window_attributes
from hal.webnn.arguments import Ints, check_enum, parse_integers
from hal.webnn.datatypes import ALL_TYPES, BYTE_TYPES, FLOAT_TYPES, cast_number, validate_shape
from hal.webnn.emitter import Emitter
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec
from hal.webnn.operators.windows import (
    MLInputOperandLayout,
    compute_output_sizes,
    get_layout_permutation,
    parse_window_axes,
    permute_shape,
)

MLRoundingType = Literal["floor", "ceil"]


def _count_input_elements(axis: WindowAxis, input_size: int) -> Array:
    """Return the number of input elements, excluding padding, in each window along `axis`."""
    starts = np.arange(axis.count_windows(input_size)) * axis.stride - axis.pad_begin
    first = np.maximum(0, -(starts // axis.dilation))
    last = np.minimum(axis.kernel_size - 1, (input_size - 1 - starts) // axis.dilation)
    counts: Array = np.maximum(0, last - first + 1)
    return counts


@dataclass(frozen=True)
class _Pool:
    """Emits a pool of an NCHW input whose height and width are `input_sizes`."""

    emitter: Emitter
    data_type: str
    axes: list[WindowAxis]
    input_sizes: Ints

    def emit_average(self, x: ir.Value) -> ir.Value:
        emitter = self.emitter
        if all(
            axis.kernel_size == axis.extent == size and not (axis.pad_begin or axis.pad_end)
            for axis, size in zip(self.axes, self.input_sizes, strict=True)
        ):
            return emitter.add("GlobalAveragePool", x)
        if self._can_use_onnx_pool():
            return emitter.add_node("AveragePool", [x], create_window_attributes(self.axes))[0]
        x = emitter.add_cast(x, self.data_type, "float32")
        sums = self._reduce_slices(x, "Add", np.zeros((), np.float32))
        counts = self._count_window_elements().clip(1).astype(np.float32)
        return emitter.add_cast(emitter.add("Div", sums, counts), "float32", self.data_type)

    def emit_l2(self, x: ir.Value) -> ir.Value:
        emitter = self.emitter
        x = emitter.add_cast(x, self.data_type, "float32")
        squares = emitter.add("Mul", x, x)
        if self._can_use_onnx_pool():  # more backends support AveragePool than LpPool
            attrs = {"count_include_pad": 1} | create_window_attributes(self.axes)
            (means,) = emitter.add_node("AveragePool", [squares], attrs)
            kernel_area = math.prod(axis.kernel_size for axis in self.axes)
            sums = emitter.add("Mul", means, np.array(kernel_area, np.float32))
        else:
            sums = self._reduce_slices(squares, "Add", np.zeros((), np.float32))
        return emitter.add_cast(emitter.add("Sqrt", sums), "float32", self.data_type)

    def emit_max(self, x: ir.Value) -> ir.Value:
        if self._can_use_onnx_pool() and self.data_type in (*FLOAT_TYPES, *BYTE_TYPES):
            return self.emitter.add_node("MaxPool", [x], create_window_attributes(self.axes))[0]
        x = self._reduce_slices(x, "Max", cast_number("", -math.inf, self.data_type))
        has_input = self._count_window_elements() > 0
        if has_input.all():
            return x
        return self.emitter.add("Where", has_input, x, np.zeros((), self.data_type))

    def _can_use_onnx_pool(self) -> bool:
        """Backends require each pad to be smaller than the kernel, and no window to be empty."""
        return all(
            max(axis.pad_begin, axis.pad_end) < axis.kernel_size
            and (axis.dilation == 1 or _count_input_elements(axis, size).all())
            for axis, size in zip(self.axes, self.input_sizes, strict=True)
        )

    def _count_window_elements(self) -> Array:
        return np.outer(*map(_count_input_elements, self.axes, self.input_sizes))

    def _reduce_slices(self, x: ir.Value, op_type: str, pad_value: Array) -> ir.Value:
        """Pool by combining one strided slice for each kernel row, and then for each column.

        This supports every window and data type. `op_type` is the binary operator that combines.
        """
        emit, (height, width) = self.emitter.add, self.axes
        pads = 0, 0, height.pad_begin, width.pad_begin, 0, 0, height.pad_end, width.pad_end
        x = emit("Pad", x, pads, pad_value)
        for index, axis, size in zip((2, 3), self.axes, self.input_sizes, strict=True):
            length = (axis.count_windows(size) - 1) * axis.stride + 1
            slices = [
                emit("Slice", x, [start], [start + length], [index], [axis.stride])
                for start in range(0, axis.extent, axis.dilation)
            ]
            x = reduce(partial(emit, op_type), slices)
        return x


class PoolingOperators(BuilderBase):
    def _emit_pool(
        self,
        emit: Callable[[_Pool, ir.Value], ir.Value],
        input: MLOperand,
        window_options: tuple[Ints | None, Ints, Ints, Ints],
        layout: MLInputOperandLayout,
        rounding: MLRoundingType,
        output_sizes: Ints | None,
    ) -> MLOperand:
        """Validate a pool's options, and call `emit` on the input in NCHW layout."""
        check_enum("layout", layout, MLInputOperandLayout)
        check_enum("output_shape_rounding", rounding, MLRoundingType)
        batch_size, channel_count, *input_sizes = permute_shape(input.shape, layout, "nchw")
        kernel, padding, strides, dilations = window_options
        kernel = input_sizes if kernel is None else kernel
        kernel = parse_integers("window_dimensions", kernel, 2, minimum=1)
        axes = parse_window_axes(kernel, padding, strides, dilations)
        if output_sizes is None:
            sizes = compute_output_sizes(axes, input_sizes, round_up=rounding == "ceil")
        else:
            sizes = list(parse_integers("output_sizes", output_sizes, 2, minimum=1))
            ceil = compute_output_sizes(axes, input_sizes, round_up=True)
            if sizes != ceil and sizes != (floor := compute_output_sizes(axes, input_sizes)):
                raise ValidationError(
                    f"output_sizes {sizes} is neither {floor}, rounded down, nor {ceil}, rounded up"
                )
        shape = permute_shape((batch_size, channel_count, *sizes), "nchw", layout)
        validate_shape(shape, "the output shape")
        # ONNX's ceil_mode drops a last window that starts in the padding, so extend the padding.
        for index, (axis, input_size) in enumerate(zip(axes, input_sizes, strict=True)):
            pad_end = (sizes[index] - 1) * axis.stride + axis.extent - input_size - axis.pad_begin
            axes[index] = axis._replace(pad_end=max(axis.pad_end, pad_end))
        emitter = self._emitter
        value = emitter.add_transpose(input, get_layout_permutation(layout, "nchw"))
        value = emit(_Pool(emitter, input.data_type, axes, input_sizes), value)
        value = emitter.add_transpose(value, get_layout_permutation("nchw", layout))
        return self._create_result(value, input, shape)

    @define_operator(input=OperandSpec(FLOAT_TYPES, 4))
    def average_pool2d(
        self,
        input: MLOperand,
        *,
        window_dimensions: Ints | None = None,
        padding: Ints = (0, 0, 0, 0),
        strides: Ints = (1, 1),
        dilations: Ints = (1, 1),
        layout: MLInputOperandLayout = "nchw",
        output_shape_rounding: MLRoundingType = "floor",
        output_sizes: Ints | None = None,
        label: str = "",
    ) -> MLOperand:
        """Return the mean of each window, excluding `padding`: [top, bottom, left, right].

        The window defaults to the input's height and width. `output_sizes` overrides the rounding.
        """
        window = window_dimensions, padding, strides, dilations
        return self._emit_pool(
            _Pool.emit_average, input, window, layout, output_shape_rounding, output_sizes
        )

    @define_operator(input=OperandSpec(FLOAT_TYPES, 4))
    def l2_pool2d(
        self,
        input: MLOperand,
        *,
        window_dimensions: Ints | None = None,
        padding: Ints = (0, 0, 0, 0),
        strides: Ints = (1, 1),
        dilations: Ints = (1, 1),
        layout: MLInputOperandLayout = "nchw",
        output_shape_rounding: MLRoundingType = "floor",
        output_sizes: Ints | None = None,
        label: str = "",
    ) -> MLOperand:
        """Return the L2 norm of each window. The options are those of `average_pool2d`."""
        window = window_dimensions, padding, strides, dilations
        return self._emit_pool(
            _Pool.emit_l2, input, window, layout, output_shape_rounding, output_sizes
        )

    @define_operator(input=OperandSpec(ALL_TYPES, 4))
    def max_pool2d(
        self,
        input: MLOperand,
        *,
        window_dimensions: Ints | None = None,
        padding: Ints = (0, 0, 0, 0),
        strides: Ints = (1, 1),
        dilations: Ints = (1, 1),
        layout: MLInputOperandLayout = "nchw",
        output_shape_rounding: MLRoundingType = "floor",
        output_sizes: Ints | None = None,
        label: str = "",
    ) -> MLOperand:
        """Return the maximum of each window. The options are those of `average_pool2d`."""
        window = window_dimensions, padding, strides, dilations
        return self._emit_pool(
            _Pool.emit_max, input, window, layout, output_shape_rounding, output_sizes
        )
