"""Buffers, and strided views of them. Reshapes, transposes, slices and broadcasts move no data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hal.codegen.expressions import FLOAT, VECTOR_WIDTH, DType
from hal.codegen.symbolic import (
    Shape,
    estimate_size,
    is_multiple,
    is_static,
    multiply_sizes,
    require_static,
)
from hal.ops.sizes import Size
from hal.plugin import Array


@dataclass(eq=False)
class Buffer:
    """A one-dimensional array. A target must pad its allocation to whole vectors."""

    dtype: DType
    count: Size
    compute_content: Callable[[], Array] | None = None
    """Returns a constant's elements, in any shape. A support query does not call it."""
    packed_from: View | None = None
    """The constant that this one rearranges, which identifies it without computing it."""
    storage_dtype: DType | None = None
    """Overrides the target's storage type: float16 for float32 values, or packed int8."""


@dataclass(frozen=True)
class View:
    """The element with `indices` is at `offset + sum(indices * strides)` in the buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def from_buffer(cls, buffer: Buffer, shape: Sequence[Size], order: Sequence[int] = ()) -> View:
        """View a whole buffer. `order` lists the axes from the outermost; the default is 0, 1..."""
        strides: list[Size] = [0] * len(shape)
        stride: Size = 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = stride
            stride *= shape[axis]
        return cls(buffer, tuple(shape), tuple(strides))

    @classmethod
    def from_function(
        cls, dtype: DType, shape: Sequence[Size], compute_content: Callable[[], Array]
    ) -> View:
        """Return a constant whose content is computed when it is needed."""
        return cls.from_buffer(Buffer(dtype, multiply_sizes(shape), compute_content), shape)

    @classmethod
    def from_array(cls, array: Array) -> View:
        """Return a constant."""
        return cls.from_function(array.dtype, array.shape, lambda: array)

    @classmethod
    def from_scalar(cls, value: float, dtype: DType = FLOAT) -> View:
        """Return a constant of rank 0."""
        return cls.from_array(np.array(value, dtype))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def count(self) -> Size:
        return multiply_sizes(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether `to_array` works. A dynamic slice or broadcast of a constant is not one."""
        has_content = self.buffer.compute_content is not None
        return has_content and is_static(*self.shape, *self.strides, self.offset)

    @cached_property
    def is_scalar_constant(self) -> bool:
        """Whether all elements are one known number, so that a kernel needs no buffer for it."""
        if self.buffer.compute_content is None or not self.count or not is_static(self.offset):
            return False
        return not any(stride for _, stride in self.merged_axes)

    @property
    def is_whole_buffer(self) -> bool:
        """Whether it covers all of its buffer, in row-major order."""
        is_contiguous = self.merged_axes in ([], [(self.count, 1)])
        return is_contiguous and self.count == self.buffer.count and not self.offset

    @property
    def is_vectorizable(self) -> bool:
        """Whether the last axis can be loaded as aligned vectors."""
        axes = zip(self.shape[:-1], self.strides, strict=False)
        steps = [self.offset, *(stride for size, stride in axes if size != 1)]
        return self.strides[-1] == 1 and all(is_multiple(step, VECTOR_WIDTH) for step in steps)

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(self.rank), key=lambda axis: -abs(estimate_size(self.strides[axis])))

    @cached_property
    def merged_axes(self) -> list[tuple[Size, Size]]:
        """The (size, stride) of its axes, with adjacent ones merged and those of size 1 omitted."""
        axes: list[tuple[Size, Size]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                can_merge = axes and axes[-1][1] == size * stride
                axes.append((size * axes.pop()[0] if can_merge else size, stride))
        return axes

    def to_array(self) -> Array:
        """Return a constant's content."""
        assert self.buffer.compute_content is not None
        flat = np.ascontiguousarray(self.buffer.compute_content()).reshape(-1)
        offset, *layout = require_static((self.offset, *self.shape, *self.strides), "a constant")
        shape, strides = layout[: self.rank], [n * flat.itemsize for n in layout[self.rank :]]
        raw = flat.view(f"V{flat.itemsize}")  # as_strided does not know the types of ml_dtypes
        return as_strided(raw[offset:], shape, strides, writeable=False).view(flat.dtype)

    def to_scalar(self) -> Array:
        """Return the first element of a constant, as an array of rank 0."""
        return self.select_axes(()).to_array()

    def compact(self) -> View:
        """Return a constant in a row-major buffer of its own, and any other view unchanged."""
        if not self.is_constant:
            return self
        return View.from_function(self.dtype, self.shape, self.to_array)

    def select_axes(self, axes: Iterable[int]) -> View:
        """Return these axes in this order, at index 0 of the others."""
        selected = list(axes)
        shape = tuple(self.shape[axis] for axis in selected)
        return View(self.buffer, shape, tuple(self.strides[a] for a in selected), self.offset)

    def move_axis(self, source: int, destination: int) -> View:
        """Like `numpy.moveaxis`."""
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(destination % self.rank, source)
        return self.select_axes(order)

    def insert_axis(self, axis: int, size: Size = 1) -> View:
        """Return the view with a new axis, along which it repeats."""
        return self.expand((size, *self.shape)).move_axis(0, axis)

    def expand(self, shape: Sequence[Size]) -> View:
        """Like `numpy.broadcast_to`, without checking the sizes."""
        strides = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return View(
            self.buffer, tuple(shape), (*[0] * (len(shape) - self.rank), *strides), self.offset
        )

    def slice(self, axis: int, start: Size, count: Size, step: int = 1) -> View:
        """Return `count` indices of one axis."""
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), offset)

    def select_index(self, axis: int, index: Size) -> View:
        """Return one index of an axis, without that axis."""
        other_axes = (other for other in range(self.rank) if other != axis % self.rank)
        return self.slice(axis, index, 1).select_axes(other_axes)

    def reshape(self, shape: Sequence[Size]) -> View | None:
        """Return the same elements in another shape, or None if that requires a copy."""
        if not self.count:
            return View.from_buffer(self.buffer, shape)
        axes, strides = list(self.merged_axes), []
        remaining: Size = 1
        stride: Size = 1
        for size in reversed(shape):
            if remaining == 1 and size != 1 and axes:
                remaining, stride = axes.pop()
            if not is_multiple(remaining, size):
                return None
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        if axes or remaining != 1:
            return None
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))
