"""Chooses each task's tiling, and the SRAM address of its tile buffers."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from hal_npu_sim import commands as isa
from hal_npu_sim.compiler.memory import Block, find_first_fit, iterate_gaps
from hal_npu_sim.compiler.tasks import Task
from hal_npu_sim.compiler.tensors import Buffer
from hal_npu_sim.compiler.tiling import Tiling, choose_tiling
from hal_npu_sim.hardware import Hardware


class Workspace(NamedTuple):
    """A tiling, whose buffers are laid out consecutively from `address`."""

    tiling: Tiling
    address: int


def plan_workspaces(
    tasks: list[Task], sram: dict[Buffer, Block], hardware: Hardware
) -> Iterator[Workspace | None]:
    """Yield each task's workspace, or None for a DMA task.

    Where it can, a workspace avoids the previous task's SRAM, so that its loads can start early.
    """
    previous_blocks: list[Block] = []
    prefetch_cycles = 0
    for index, task in enumerate(tasks):
        allocated = [
            block for block in sram.values() if block.first_task <= index <= block.last_task
        ]
        if isinstance(task.operation, isa.Dma):
            yield None
        else:
            reservations = (allocated + previous_blocks, allocated)
            prefetch_bytes, free_bytes = (
                max(gap.size for gap in iterate_gaps(blocks, hardware.sram_bytes))
                for blocks in reservations
            )
            estimate = choose_tiling(
                task, sram, hardware, free_bytes, prefetch_bytes, prefetch_cycles
            )
            tiling = estimate.tiling
            address = find_first_fit(
                tiling.total_bytes, reservations[tiling.total_bytes > prefetch_bytes]
            )
            yield Workspace(tiling, address)
            allocated.append(Block(address, tiling.total_bytes))
            prefetch_cycles = estimate.compute_cycles // prod(tiling.tile_counts)
        previous_blocks = allocated
