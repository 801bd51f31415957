"""Assigns buffer addresses, in SRAM where they fit and otherwise in DRAM, reusing both."""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hal_npu_sim.compiler.tasks import Task
from hal_npu_sim.compiler.tensors import Buffer
from hal_npu_sim.compiler.tiling import align_size, count_min_bytes, count_unsplit_bytes

_WORKSPACE_DIVISOR = 4
"""Resident tensors leave a quarter of the SRAM for tiles, if a task can use that much."""


class Block(NamedTuple):
    """An address range that is allocated from `first_task` to `last_task`, inclusive."""

    address: int
    size: int
    first_task: int = 0
    last_task: int = 0

    @property
    def end(self) -> int:
        return self.address + self.size


def iterate_gaps(allocated: Iterable[Block], capacity: int) -> Iterator[Block]:
    """Yield the free address ranges in ascending order."""
    address = 0
    for block in [*sorted(allocated), Block(capacity, 0)]:
        if block.address >= address:
            yield Block(address, block.address - address)
        address = max(address, block.end)


def find_first_fit(size: int, allocated: Iterable[Block]) -> int:
    return next(gap.address for gap in iterate_gaps(allocated, sys.maxsize) if gap.size >= size)


def plan_memory(
    tasks: list[Task], host_buffers: list[Buffer], sram_bytes: int
) -> tuple[dict[Buffer, Block], dict[Buffer, Block]]:
    """Return the blocks in SRAM and those in DRAM. Buffers are allocated largest first."""
    lifetimes = dict.fromkeys(host_buffers, (0, len(tasks)))
    for index, task in enumerate(tasks):
        for buffer in (access.tensor.buffer for access in task.accesses):
            if not (buffer.constant or buffer.is_host_visible):
                lifetimes[buffer] = lifetimes.get(buffer, (index,))[0], index
    workspace_sizes = [
        max(count_min_bytes(task), min(count_unsplit_bytes(task), sram_bytes // _WORKSPACE_DIVISOR))
        for task in tasks
    ]
    sram: dict[Buffer, Block] = {}
    dram: dict[Buffer, Block] = {}
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.array.nbytes):
        size, (first, last) = align_size(buffer.array.nbytes), lifetimes[buffer]
        limit = 0 if buffer.is_host_visible else sram_bytes - max(workspace_sizes[first : last + 1])
        for blocks in (sram, dram):
            overlapping = (
                block
                for block in blocks.values()
                if block.first_task <= last and first <= block.last_task
            )
            address = find_first_fit(size, overlapping)
            if blocks is dram or address + size <= limit:
                blocks[buffer] = Block(address, size, first, last)
                break
    return sram, dram
