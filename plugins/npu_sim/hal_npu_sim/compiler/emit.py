"""Emits the command stream from tasks: for each tile, its loads, computation and store."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np

from hal import BackendError
from hal_npu_sim import commands as isa
from hal_npu_sim.commands import Command, Partial, Region, Shape, Stream
from hal_npu_sim.compiler.hazards import COMPUTE_QUEUE, DMA_QUEUE, HazardTracker, Slot
from hal_npu_sim.compiler.lowering import Lowering
from hal_npu_sim.compiler.memory import Block, plan_memory
from hal_npu_sim.compiler.schedule import Workspace, plan_workspaces
from hal_npu_sim.compiler.tasks import Access, Task
from hal_npu_sim.compiler.tensors import Buffer, Tensor
from hal_npu_sim.compiler.tiling import Tiling, align_size
from hal_npu_sim.hardware import Hardware

MAX_COMMANDS = 500_000


def emit_stream(
    lowering: Lowering, inputs: list[Tensor], outputs: list[Tensor], hardware: Hardware
) -> tuple[Stream, bytearray]:
    """Return the command stream, and the content of its `weights` memory."""
    host_buffers = [tensor.buffer for tensor in (*inputs, *outputs)]
    sram, dram = plan_memory(lowering.tasks, host_buffers, hardware.sram_bytes)
    emitter = _Emitter(hardware, sram, dram)
    workspaces = list(plan_workspaces(lowering.tasks, sram, hardware))
    command_count = sum(space.tiling.count_commands() if space else 1 for space in workspaces)
    if command_count > MAX_COMMANDS:
        raise BackendError(
            f"tiles for {hardware.sram_kib} KiB of SRAM take {command_count:,} commands, and the "
            f"limit is {MAX_COMMANDS:,}; raise the hint sram_kib, or use a smaller batch"
        )
    for index, (task, workspace) in enumerate(zip(lowering.tasks, workspaces, strict=True)):
        emitter.emit_task(index, task, workspace)
    stream = Stream.model_construct(
        hardware=hardware,
        dram_bytes=max(block.end for block in dram.values()),
        inputs=[emitter.locate(tensor).region for tensor in inputs],
        outputs=[emitter.locate(tensor).region for tensor in outputs],
        layers=lowering.layers,
        allocations=emitter.hazards.allocations,
        commands=emitter.commands,
    )
    return stream, emitter.weights


class _Location(NamedTuple):
    """A region, and its slot if it is in SRAM."""

    region: Region
    slot: Slot | None = None

    def drop_leading_axes(self, axis_count: int) -> _Location:
        memory, address, dtype, shape, strides = self.region
        region = Region(memory, address, dtype, shape[axis_count:], strides[axis_count:])
        return _Location(region, self.slot)


_TYPE_NAMES: dict[np.dtype[Any], Any] = {
    np.dtype(name): name for name in ("int8", "uint8", "int32", "int64", "float32")
}


def _locate_packed_tile(slot: Slot, dtype: np.dtype[Any], shape: Shape) -> _Location:
    strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return _Location(Region("sram", slot.address, _TYPE_NAMES[dtype], shape, strides), slot)


class _Emitter:
    def __init__(
        self, hardware: Hardware, sram: dict[Buffer, Block], dram: dict[Buffer, Block]
    ) -> None:
        self.hardware, self.sram, self.dram = hardware, sram, dram
        self.hazards = HazardTracker(hardware.sram_bytes)
        self.commands: list[Command] = []
        self.weights = bytearray()
        self._constant_regions: dict[object, Region] = {}
        self._live_slots: dict[Buffer, Slot] = {}
        self._layer = 0
        self._last_dma = -1

    def emit_task(self, index: int, task: Task, workspace: Workspace | None) -> None:
        self._layer, output_buffer = task.layer, task.output.buffer
        if output_buffer in self.sram and output_buffer not in self._live_slots:
            self._live_slots[output_buffer] = self.hazards.open_slot(*self.sram[output_buffer][:2])
        if workspace:
            self._emit_tiled_task(*workspace)
        else:
            self._emit_dma(self.locate(task.reads[0].tensor), self.locate(task.output))
        for buffer in list(self._live_slots):
            if self.sram[buffer].last_task == index:
                self.hazards.close_slot(self._live_slots.pop(buffer))

    def _emit_tiled_task(self, tiling: Tiling, address: int) -> None:
        slots: list[deque[Slot]] = []
        sizes = [*tiling.buffer_sizes, tiling.accumulator_bytes]
        for size, buffer_count in zip(sizes, [*tiling.buffer_counts, 1], strict=True):
            slots.append(
                deque(self.hazards.open_slot(address + i * size, size) for i in range(buffer_count))
            )
            address += size * buffer_count
        self._emit_tiles(tiling, dict(zip(tiling.staged, slots, strict=False)), slots[-1][0])
        for slot in chain(*slots):
            self.hazards.close_slot(slot)

    def _emit_tiles(
        self, tiling: Tiling, buffers: dict[Access, deque[Slot]], accumulator_slot: Slot
    ) -> None:
        task, rank = tiling.task, len(tiling.task.output.shape)
        current_tiles: dict[Access, tuple[tuple[Shape, Shape], _Location]] = {}
        pending_store: tuple[_Location, _Location] | None = None
        barrier = self._last_dma  # tasks compute sequentially, but their loads are prefetched
        for ranges in tiling.iterate_ranges():
            is_first = all(low == 0 for low, _ in ranges[rank:])
            is_last = tuple(high for _, high in ranges[rank:]) == task.reduced_shape
            for access in task.accesses:
                bounds = access.compute_tile_bounds(ranges)
                if access in current_tiles and current_tiles[access][0] == bounds:
                    continue
                if access in buffers:
                    buffers[access].rotate()
                    location = _locate_packed_tile(
                        buffers[access][0], access.tensor.dtype, bounds[1]
                    )
                    if access is not task.write and 0 not in bounds[1]:
                        self._emit_dma(self.locate(access.tensor, *bounds), location)
                else:
                    location = self.locate(access.tensor, *bounds)
                current_tiles[access] = bounds, location
            if pending_store:
                # The previous tile's store follows this tile's loads, so that it cannot block them.
                self._emit_dma(*pending_store)
            *reads, write = (
                current_tiles[access][1].drop_leading_axes(task.outer_rank)
                for access in task.accesses
            )
            partial = None
            if tiling.accumulator_bytes:
                sums = _locate_packed_tile(accumulator_slot, np.dtype(np.int32), write.region.shape)
                partial = Partial(sums.region, is_first, is_last)
            origin = task.reads[0].compute_origin(ranges, current_tiles[task.reads[0]][0][0])
            writes = [write.slot, accumulator_slot if partial else None]
            waits = max(self._record_accesses(COMPUTE_QUEUE, reads, writes), barrier)
            regions = tuple(location.region for location in reads)
            self.commands.append(
                Command(self._layer, task.operation, regions, write.region, waits, origin, partial)
            )
            bounds, location = current_tiles[task.write]
            pending_store = None
            if is_last and task.write in buffers:
                pending_store = location, self.locate(task.output, *bounds)
        if pending_store:
            self._emit_dma(*pending_store)

    def _emit_dma(self, source: _Location, target: _Location) -> None:
        waits = self._record_accesses(DMA_QUEUE, [source], [target.slot])
        self._last_dma = len(self.commands)
        self.commands.append(
            Command(self._layer, isa.Dma(), (source.region,), target.region, waits)
        )

    def _record_accesses(
        self, queue: int, reads: list[_Location], writes: Sequence[Slot | None]
    ) -> int:
        slots = [location.slot for location in reads if location.slot]
        return self.hazards.record_command(
            len(self.commands), queue, slots, list(filter(None, writes))
        )

    def locate(self, tensor: Tensor, start: Shape = (), shape: Shape | None = None) -> _Location:
        """Return the location of `tensor`, or of its tile at index `start` with `shape`."""
        buffer, strides = tensor.buffer, tensor.array.strides
        shape = tensor.shape if shape is None else shape
        offset = tensor.offset + sum(map(int.__mul__, start, strides))
        region = Region("dram", offset, _TYPE_NAMES[tensor.dtype], shape, strides)
        if buffer.constant:
            return _Location(self._store_constant(buffer, region))
        if slot := self._live_slots.get(buffer):
            return _Location(region._replace(memory="sram", address=slot.address + offset), slot)
        return _Location(region._replace(address=self.dram[buffer].address + offset))

    def _store_constant(self, buffer: Buffer, tile: Region) -> Region:
        """Store a tile of a constant contiguously, once, so that DMA reads it in full bursts."""
        if (buffer, tile) not in self._constant_regions:
            _, offset, dtype, shape, strides = tile
            unbroadcast_shape = [
                size if stride else 1 for size, stride in zip(shape, strides, strict=True)
            ]
            content = np.ndarray(unbroadcast_shape, dtype, buffer.array, offset, strides).copy()
            strides = np.broadcast_to(content, shape).strides
            self._constant_regions[buffer, tile] = Region(
                "weights", len(self.weights), dtype, shape, strides
            )
            self.weights += content.tobytes().ljust(align_size(content.nbytes), b"\0")
        return self._constant_regions[buffer, tile]
