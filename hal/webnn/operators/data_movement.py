"""Operators that rearrange, slice or extend a tensor without arithmetic."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Literal

import numpy as np

from hal.webnn.arguments import (
    LONG_MAX,
    Ints,
    check_broadcastable,
    check_enum,
    parse_axes,
    parse_axis,
    parse_integer,
    parse_integers,
    replace_axis,
)
from hal.webnn.datatypes import ALL_TYPES, cast_number
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec

MLPaddingMode = Literal["constant", "edge", "reflection"]

_MAX_TENSOR_COUNT = 8192
"""The maximum number of inputs of `concat`, and of outputs of `split`."""


class DataMovementOperators(BuilderBase):
    @define_operator(inputs=OperandSpec(min_rank=1, is_list=True))
    def concat(self, inputs: Sequence[MLOperand], axis: int, *, label: str = "") -> MLOperand:
        """Concatenate `inputs` along `axis`. Their types and all other sizes must be equal."""
        parse_integer("the number of inputs", len(inputs), 1, _MAX_TENSOR_COUNT)
        first = inputs[0]
        axis = parse_axis(axis, len(first.shape))
        expected = first.data_type, len(first.shape), replace_axis(first.shape, axis)
        for index, other in enumerate(inputs):
            if (other.data_type, len(other.shape), replace_axis(other.shape, axis)) != expected:
                raise ValidationError(
                    f"inputs[{index}] is {other!r}, which cannot be concatenated with {first!r} "
                    f"along axis {axis}"
                )
        shape = replace_axis(first.shape, axis, sum(other.shape[axis] for other in inputs))
        return self._create_result(self._emitter.add("Concat", *inputs, axis=axis), first, shape)

    @define_operator(input=ALL_TYPES)
    def expand(self, input: MLOperand, new_shape: Ints, *, label: str = "") -> MLOperand:
        """Broadcast the input to `new_shape`."""
        shape = parse_integers("new_shape", new_shape, minimum=1)
        check_broadcastable("input", input.shape, shape)
        if not shape:
            return self._emit_unary("Identity", input)
        return self._create_result(self._emitter.add("Expand", input, shape), input, shape)

    @define_operator(input=ALL_TYPES)
    def pad(
        self,
        input: MLOperand,
        beginning_padding: Ints,
        ending_padding: Ints,
        *,
        mode: MLPaddingMode = "constant",
        value: float = 0,
        label: str = "",
    ) -> MLOperand:
        """Add elements at the beginning and the end of each axis.

        The mode "constant" fills with `value`, "edge" repeats the edge element, and "reflection"
        mirrors the input without repeating the edge element.
        """
        pad_begin = parse_integers("beginning_padding", beginning_padding, len(input.shape))
        pad_end = parse_integers("ending_padding", ending_padding, len(input.shape))
        check_enum("mode", mode, MLPaddingMode)
        fill_value = cast_number("value", value, input.data_type)
        axes = list(zip(input.shape, pad_begin, pad_end, strict=True))
        if mode == "reflection" and any(max(pads) >= size for size, *pads in axes):
            raise ValidationError(
                f"reflection padding must be shorter than its axis of the input {list(input.shape)}"
            )
        if not axes:
            return self._emit_unary("Identity", input)
        padded = self._emitter.add(
            "Pad",
            input,
            pad_begin + pad_end,
            fill_value if mode == "constant" else None,
            mode="reflect" if mode == "reflection" else mode,
        )
        return self._create_result(padded, input, map(sum, axes))

    @define_operator(input=ALL_TYPES)
    def reshape(self, input: MLOperand, new_shape: Ints, *, label: str = "") -> MLOperand:
        """Reshape the input to `new_shape`, in row-major order. A size of -1 is not allowed."""
        shape = parse_integers("new_shape", new_shape, minimum=1)
        if math.prod(shape) != math.prod(input.shape):
            raise ValidationError(
                f"new_shape {list(shape)} has {math.prod(shape)} elements, "
                f"but the input {list(input.shape)} has {math.prod(input.shape)}"
            )
        return self._create_result(self._emitter.add("Reshape", input, shape), input, shape)

    @define_operator(input=ALL_TYPES)
    def reverse(self, input: MLOperand, *, axes: Ints | None = None, label: str = "") -> MLOperand:
        """Reverse the input along `axes` (default: all)."""
        rank = len(input.shape)
        axes = parse_axes(range(rank) if axes is None else axes, rank)
        if not axes:
            return self._emit_unary("Identity", input)
        starts = steps = [-1] * len(axes)
        ends = [-input.shape[axis] - 1 for axis in axes]
        return self._create_result(
            self._emitter.add("Slice", input, starts, ends, axes, steps), input
        )

    @define_operator(input=ALL_TYPES)
    def slice(
        self,
        input: MLOperand,
        starts: Ints,
        sizes: Ints,
        *,
        strides: Ints | None = None,
        label: str = "",
    ) -> MLOperand:
        """Return input[start : start + size : stride] on each axis."""
        rank = len(input.shape)
        starts = parse_integers("starts", starts, rank)
        sizes = parse_integers("sizes", sizes, rank, minimum=1)
        strides = parse_integers(
            "strides", [1] * rank if strides is None else strides, rank, minimum=1
        )
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        if any(end > size for end, size in zip(ends, input.shape, strict=True)):
            raise ValidationError(
                f"starts {list(starts)} and sizes {list(sizes)} exceed the input shape "
                f"{list(input.shape)}"
            )
        if not rank:
            return self._emit_unary("Identity", input)
        value = self._emitter.add("Slice", input, starts, ends, range(rank), strides)
        shape = (-(-size // stride) for size, stride in zip(sizes, strides, strict=True))
        return self._create_result(value, input, shape)

    @define_operator(input=OperandSpec(min_rank=1))
    def split(
        self, input: MLOperand, splits: int | Ints, *, axis: int = 0, label: str = ""
    ) -> list[MLOperand]:
        """Split the input along `axis`. `splits` is a count of equal parts, or their sizes."""
        axis = parse_axis(axis, len(input.shape))
        axis_size = input.shape[axis]
        if isinstance(splits, Integral):
            count = parse_integer("splits", splits, 1, _MAX_TENSOR_COUNT)
            sizes = (axis_size // count,) * count
        else:
            sizes = parse_integers("splits", splits, minimum=1)
            parse_integer("the number of splits", len(sizes), 1, _MAX_TENSOR_COUNT)
        if sum(sizes) != axis_size:
            raise ValidationError(f"splits {splits} does not divide the axis size {axis_size}")
        parts = self._emitter.add_node("Split", (input, sizes), {"axis": axis}, outputs=len(sizes))
        return [
            self._create_result(part, input, replace_axis(input.shape, axis, size))
            for part, size in zip(parts, sizes, strict=True)
        ]

    @define_operator(input=ALL_TYPES)
    def tile(self, input: MLOperand, repetitions: Ints, *, label: str = "") -> MLOperand:
        """Repeat the input `repetitions[axis]` times along each axis."""
        counts = parse_integers("repetitions", repetitions, len(input.shape), minimum=1)
        if not counts:
            return self._emit_unary("Identity", input)
        shape = (size * count for size, count in zip(input.shape, counts, strict=True))
        return self._create_result(self._emitter.add("Tile", input, counts), input, shape)

    @define_operator(input=ALL_TYPES)
    def transpose(
        self, input: MLOperand, *, permutation: Ints | None = None, label: str = ""
    ) -> MLOperand:
        """Permute the axes of the input. By default, their order is reversed."""
        rank = len(input.shape)
        permutation = range(rank)[::-1] if permutation is None else permutation
        permutation = parse_axes(permutation, rank, "permutation", rank)
        if not permutation:
            return self._emit_unary("Identity", input)
        shape = (input.shape[axis] for axis in permutation)
        return self._create_result(
            self._emitter.add("Transpose", input, perm=permutation), input, shape
        )

    @define_operator(input=OperandSpec(min_rank=2))
    def triangular(
        self, input: MLOperand, *, upper: bool = True, diagonal: int = 0, label: str = ""
    ) -> MLOperand:
        """Return the upper or lower triangle of each matrix, with zeros elsewhere.

        `diagonal` is the offset of the triangle's boundary above the main diagonal, inclusive.
        """
        offset = np.array(parse_integer("diagonal", diagonal, -LONG_MAX - 1, LONG_MAX), np.int64)
        return self._create_result(
            self._emitter.add("Trilu", input, offset, upper=int(bool(upper))), input
        )
