"""Tensors as strided views of buffers, so that most shape and layout changes need no copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from hal.plugin import Array
from hal_npu_sim.commands import Shape


@dataclass(eq=False)
class Buffer:
    """A byte range that is assigned one address."""

    array: Array
    """A constant's content. Other buffers' data is never accessed: numpy only computes views."""
    constant: bool = False
    is_host_visible: bool = False
    """Whether the host reads or writes the buffer, which must then be in DRAM."""


@dataclass(frozen=True, eq=False)
class Tensor:
    buffer: Buffer
    array: Array

    @classmethod
    def allocate(
        cls, shape: Shape, dtype: DTypeLike | None, order: Sequence[int] | None = None
    ) -> Tensor:
        """Return a tensor in a new buffer, with its axes in memory in `order`, outermost first."""
        order = range(len(shape)) if order is None else order
        array = np.empty([shape[axis] for axis in order], dtype)
        return cls(Buffer(array), array.transpose(np.argsort(order).tolist()))

    @classmethod
    def from_constant(cls, content: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Return a constant tensor with `content`."""
        array = np.asarray(content, dtype, order="C")
        return cls(Buffer(array, constant=True), array)

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @cached_property
    def offset(self) -> int:
        """The byte offset of the first element in the buffer."""
        return self.array.ctypes.data - self.buffer.array.ctypes.data

    @property
    def order(self) -> list[int]:
        """The axes in memory order, outermost first."""
        strides = self.array.strides
        return sorted(
            range(len(strides)), key=lambda i: (self.shape[i] > 1, -(abs(strides[i]) or np.inf))
        )

    def create_view(self, function: Callable[[Array], Array]) -> Tensor:
        """Return the view that the numpy `function` creates. It must not copy."""
        return Tensor(self.buffer, function(self.array))

    def __getitem__(self, index: Any) -> Tensor:
        return self.create_view(lambda array: array[index])

    def slice_axis(self, axis: int, axis_slice: slice) -> Tensor:
        return self[(slice(None),) * (axis % len(self.shape)) + (axis_slice,)]

    def transpose(self, axes: Sequence[int]) -> Tensor:
        return self.create_view(lambda array: array.transpose(axes))

    def broadcast(self, shape: Shape) -> Tensor:
        return self.create_view(lambda array: np.broadcast_to(array, shape))

    def try_reshape(self, shape: Sequence[int]) -> Tensor | None:
        """Return a view with `shape`, or None if the layout requires a copy."""
        try:
            return self.create_view(lambda array: array.reshape(shape, copy=False))
        except ValueError:
            return None
