"""Assigns each buffer to an allocation. Buffers whose lifetimes do not overlap share one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import xxhash

from hal.codegen.expressions import DType
from hal.codegen.kernels.kernel import Kernel
from hal.codegen.symbolic import estimate_size
from hal.codegen.target import Target
from hal.codegen.views import Buffer, View
from hal.ops.sizes import Size
from hal.plugin import Array


@dataclass
class Allocation:
    """A separate block of memory. No kernel both reads and writes one through two buffers."""

    byte_sizes: list[Size]
    """The distinct sizes of its buffers. It must be as large as the largest."""
    digest: str | None = None
    """The hash of a constant's content."""


class MemoryPlan:
    """The allocations of a list of kernels."""

    def __init__(
        self, kernels: Sequence[Kernel], external_buffers: Sequence[Buffer], target: Target
    ) -> None:
        """`external_buffers`, which the host reads or writes, share with no other buffer."""
        self.allocations: list[Allocation] = []
        self.allocation_indices: dict[Buffer, int] = {}
        self.constants: dict[str, Callable[[], Array]] = {}
        """By digest, a function that returns each constant's bytes in its storage type."""
        self._target = target
        self._constant_indices: dict[str, int] = {}
        self._compute_digest = cache(_compute_digest)
        self._free_indices: list[int] = []
        for buffer in external_buffers:
            self._allocate(buffer)
        uses = [dict.fromkeys((*kernel.inputs, *kernel.outputs)) for kernel in kernels]
        last_uses = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
        last_uses |= dict.fromkeys(external_buffers, len(uses))
        for index, buffers in enumerate(uses):
            for buffer in buffers:
                self._allocate(buffer)
            self._free_indices += (
                self.allocation_indices[buffer]
                for buffer in buffers
                if last_uses[buffer] == index and not buffer.compute_content
            )

    def _allocate(self, buffer: Buffer) -> None:
        if buffer in self.allocation_indices:
            return
        dtype = self._target.get_element_dtype(buffer)
        size = buffer.count * dtype.itemsize
        if buffer.compute_content:
            index = self._allocate_constant(buffer, dtype, size)
        elif self._free_indices:
            # Take the smallest that is large enough, or else the largest, which then grows.
            excess = {
                index: max(map(estimate_size, self.allocations[index].byte_sizes))
                - estimate_size(size)
                for index in self._free_indices
            }
            index = min(excess, key=lambda index: (excess[index] < 0, abs(excess[index])))
            self._free_indices.remove(index)
            if size not in self.allocations[index].byte_sizes:
                self.allocations[index].byte_sizes.append(size)
        else:
            index = len(self.allocations)
            self.allocations.append(Allocation([size]))
        self.allocation_indices[buffer] = index

    def _allocate_constant(self, buffer: Buffer, dtype: DType, size: Size) -> int:
        source = buffer.packed_from or View.from_buffer(buffer, ())
        layout = source.shape, source.strides, source.offset, buffer.count, dtype.name
        key = f"{self._compute_digest(source.buffer)} {layout}"
        digest = xxhash.xxh3_128_hexdigest(key.encode())
        if digest not in self._constant_indices:
            self._constant_indices[digest] = len(self.allocations)
            self.allocations.append(Allocation([size], digest))
            self.constants[digest] = partial(_to_bytes, buffer, dtype)
        return self._constant_indices[digest]


def _to_bytes(buffer: Buffer, dtype: DType) -> Array:
    assert buffer.compute_content is not None
    return np.ascontiguousarray(buffer.compute_content(), dtype).reshape(-1).view(np.uint8)


def _compute_digest(buffer: Buffer) -> str:
    return f"{buffer.dtype} {xxhash.xxh3_128_hexdigest(_to_bytes(buffer, buffer.dtype).data)}"
