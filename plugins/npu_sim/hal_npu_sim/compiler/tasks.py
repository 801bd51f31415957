"""A task is one operation over a loop nest, which the tiler may split along its axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from hal.plugin import Array
from hal_npu_sim.commands import Operation, Shape
from hal_npu_sim.compiler.tensors import Tensor


class WindowIndexMap(NamedTuple):
    """Index i of the task's `axis` reads `extent` elements starting at `i * stride + start`."""

    axis: int
    stride: int = 1
    extent: int = 1
    start: int = 0

    def compute_span(self, low: int, high: int) -> tuple[int, int]:
        """Return the element range for indices [low, high). It may extend into the padding."""
        return low * self.stride + self.start, (high - 1) * self.stride + self.start + self.extent

    def compute_max_length(self, tile_length: int) -> int:
        """Return the maximum number of elements that a tile of `tile_length` indices reads."""
        return (tile_length - 1) * self.stride + self.extent

    def compute_origin(self, low: int) -> int:
        """Return the element that a command for the indices from `low` treats as offset 0."""
        return low * self.stride + self.start


class TableIndexMap(NamedTuple):
    """Index i of the task's `axis` reads elements `lower[i]` to `upper[i]`, both nondecreasing."""

    axis: int
    lower: Array
    upper: Array

    def compute_span(self, low: int, high: int) -> tuple[int, int]:
        return int(self.lower[low]), int(self.upper[high - 1]) + 1

    def compute_max_length(self, tile_length: int) -> int:
        starts = np.arange(0, len(self.lower), tile_length)
        ends = np.minimum(starts + tile_length, len(self.lower)) - 1
        return int((self.upper[ends] - self.lower[starts]).max()) + 1

    def compute_origin(self, low: int) -> int:
        return 0


IndexMap = WindowIndexMap | TableIndexMap


class Access:
    """A tensor, indexed along each axis by a task axis, an `IndexMap`, or None for all of it."""

    def __init__(
        self, tensor: Tensor, *index_maps: int | IndexMap | None, packed: bool = False
    ) -> None:
        self.tensor = tensor
        self.index_maps = [WindowIndexMap(m) if isinstance(m, int) else m for m in index_maps]
        self._windows = {i: m for i, m in enumerate(index_maps) if isinstance(m, IndexMap)}
        self.axes = {index_map.axis for index_map in self.index_maps if index_map}
        is_contiguous = (
            tensor.shape[-1:] <= (1,) or tensor.array.strides[-1] == tensor.dtype.itemsize
        )
        self.in_place = is_contiguous and not packed
        """Whether a command can use the tensor's layout in SRAM. If not, DMA packs each tile."""

    def compute_max_tile_shape(self, tile: Sequence[int]) -> Shape:
        """Return the shape of the tensor's largest tile, for task tiles of shape `tile`."""
        return tuple(
            min(size, index_map.compute_max_length(tile[index_map.axis])) if index_map else size
            for index_map, size in zip(self.index_maps, self.tensor.shape, strict=True)
        )

    def compute_tile_bounds(self, ranges: Sequence[tuple[int, int]]) -> tuple[Shape, Shape]:
        """Return the start index and shape of the tile that these `ranges` of the task access."""
        start, shape = [], []
        for index_map, size in zip(self.index_maps, self.tensor.shape, strict=True):
            low, high = index_map.compute_span(*ranges[index_map.axis]) if index_map else (0, size)
            low = min(max(low, 0), size - 1)
            start.append(low)
            shape.append(max(min(high, size) - low, 0))
        return tuple(start), tuple(shape)

    def compute_origin(self, ranges: Sequence[tuple[int, int]], start: Shape) -> Shape:
        """Return a command's `origin`, for the tile that begins at `start`."""
        return tuple(
            window.compute_origin(ranges[window.axis][0]) - start[i]
            for i, window in self._windows.items()
        )


@dataclass
class Task:
    """An operation over a loop nest: the output's axes, followed by those of `reduced_shape`."""

    layer: int
    operation: Operation
    reads: list[Access]
    output: Tensor
    reduced_shape: Shape = ()
    outer_rank: int = 0
    """The number of leading axes that are iterated one index at a time, outside the commands."""
    unsplit_rank: int = 0
    """The number of trailing output axes that cannot be split."""

    def __post_init__(self) -> None:
        rank = len(self.output.shape)
        self.sizes = (*self.output.shape, *self.reduced_shape)
        self.write = Access(self.output, *range(rank))
        self.accesses = [*self.reads, self.write]
        self.splittable_axes = [
            axis
            for axis in range(self.outer_rank, len(self.sizes))
            if not rank - self.unsplit_rank <= axis < rank
        ]

    def count_tiles(self, tile: Sequence[int]) -> list[int]:
        """Return the number of tiles along each axis."""
        return [ceil(size / length) for size, length in zip(self.sizes, tile, strict=True)]
