"""Tracks data hazards: which command of the other queue each command must wait for."""

from dataclasses import dataclass, field

import numpy as np

from hal_npu_sim.commands import Allocation
from hal_npu_sim.compiler.tiling import ALIGNMENT

COMPUTE_QUEUE, DMA_QUEUE = range(2)


@dataclass(eq=False)
class Slot:
    """An allocated block of SRAM, with each queue's last command that accessed and wrote it."""

    address: int
    size: int
    last_access: list[int]
    last_write: list[int] = field(default_factory=lambda: [-1, -1])
    first_access: dict[int, int] = field(default_factory=dict)


class HazardTracker:
    """Tracks SRAM only: DRAM is accessed by the in-order DMA queue alone."""

    def __init__(self, sram_bytes: int) -> None:
        self.allocations: list[Allocation] = []
        self._access_ends = np.zeros((2, sram_bytes // ALIGNMENT), np.int32)
        """For each queue and aligned address, one plus the index of the last command to use it."""

    def _get_cell_range(self, address: int, size: int) -> slice:
        return slice(address // ALIGNMENT, (address + size) // ALIGNMENT)

    def open_slot(self, address: int, size: int) -> Slot:
        """Return a new slot, whose first write waits for earlier users of its addresses."""
        access_ends = self._access_ends[:, self._get_cell_range(address, size)]
        return Slot(address, size, (access_ends.max(axis=1, initial=0) - 1).tolist())

    def close_slot(self, slot: Slot) -> None:
        cells = self._get_cell_range(slot.address, slot.size)
        self._access_ends[:, cells] = [[index + 1] for index in slot.last_access]
        if slot.first_access:
            last_commands = (slot.last_access[queue] for queue in slot.first_access)
            commands = {*slot.first_access.values(), *last_commands}
            self.allocations.append(Allocation(slot.address, slot.size, tuple(sorted(commands))))

    def record_command(self, index: int, queue: int, reads: list[Slot], writes: list[Slot]) -> int:
        """Record command `index`, and return the index of the command that it waits for, or -1."""
        other_queue = 1 - queue
        waits = [slot.last_write[other_queue] for slot in reads]
        waits += [slot.last_access[other_queue] for slot in writes]
        for slot in reads + writes:
            slot.last_access[queue] = index
            slot.first_access.setdefault(queue, index)
        for slot in writes:
            slot.last_write[queue] = index
        return max(waits, default=-1)
