"""Splits a task into tiles that fit in the SRAM and minimize DMA traffic."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product
from math import ceil, inf, log, prod
from operator import mul

from hal_npu_sim import commands as isa
from hal_npu_sim.commands import Shape
from hal_npu_sim.compiler.tasks import Access, Task
from hal_npu_sim.compiler.tensors import Buffer
from hal_npu_sim.costs import count_compute_cycles
from hal_npu_sim.hardware import Hardware

ALIGNMENT = 16


def align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass
class Tiling:
    """A tile's length along each axis, and the loop order, outermost first."""

    task: Task
    staged: list[Access]
    """The accesses that DMA transfers tile by tile. The others are resident in SRAM."""
    tile: Shape
    loop_order: Shape

    def __post_init__(self) -> None:
        task = self.task
        self.tile_counts = task.count_tiles(self.tile)
        self.transfer_counts = [self._count_transfers(access) for access in self.staged]
        self.buffer_sizes = [
            self._count_tile_bytes(a, a.tensor.dtype.itemsize) for a in self.staged
        ]
        self.buffer_counts = [min(transfer_count, 2) for transfer_count in self.transfer_counts]
        """With double buffering, DMA transfers one tile while the other is in use."""
        is_reduction_split = prod(self.tile_counts[len(task.output.shape) :]) > 1
        self.accumulator_bytes = self._count_tile_bytes(task.write, 4) if is_reduction_split else 0
        buffer_bytes = sum(map(mul, self.buffer_sizes, self.buffer_counts))
        self.total_bytes = self.accumulator_bytes + buffer_bytes

    def _count_tile_bytes(self, access: Access, itemsize: int) -> int:
        return align_size(prod(access.compute_max_tile_shape(self.tile)) * itemsize)

    def _count_transfers(self, access: Access) -> int:
        """Count the tile changes of `access`: the iterations down to its innermost split axis."""
        transfer_count = iteration_count = 1
        for axis in self.loop_order:
            iteration_count *= self.tile_counts[axis]
            if axis in access.axes and self.tile_counts[axis] > 1:
                transfer_count = iteration_count
        return transfer_count

    def count_commands(self) -> int:
        return prod(self.tile_counts) + sum(self.transfer_counts)

    def iterate_ranges(self) -> Iterator[list[tuple[int, int]]]:
        """Yield each tile's range along every axis, in execution order."""
        ranges = [(0, 0)] * len(self.tile)
        for indices in product(*(range(self.tile_counts[axis]) for axis in self.loop_order)):
            for axis, index in zip(self.loop_order, indices, strict=True):
                low = index * self.tile[axis]
                ranges[axis] = low, min(low + self.tile[axis], self.task.sizes[axis])
            yield ranges


@dataclass
class Estimate:
    """The estimated cycles of a tiling."""

    tiling: Tiling
    compute_cycles: int
    dma_cycles: float
    exposed_dma_cycles: float
    """The DMA cycles before the first computation starts and after the last one ends."""

    def compute_cost(self, prefetch_cycles: float = 0) -> float:
        """Return the cost in cycles, if up to `prefetch_cycles` of loads overlap the previous task.

        Overlapped DMA still has a cost: it uses energy, and delays the next task's loads.
        """
        overlapped = max(self.compute_cycles, self.dma_cycles - self.exposed_dma_cycles)
        return overlapped + max(self.exposed_dma_cycles - prefetch_cycles, 0) + self.dma_cycles / 4


def _estimate_cycles(tiling: Tiling, hardware: Hardware) -> Estimate:
    task, compute_total = tiling.task, 0
    # Along each axis, the (length, count) of the full tiles and of the remainder tile.
    lengths = (
        [(length, size // length), (size % length, 1)][: 1 + bool(size % length)]
        for size, length in zip(task.sizes, tiling.tile, strict=True)
    )
    for tile_class in product(*lengths):
        tile, counts = zip(*tile_class, strict=True) if tile_class else ((), ())
        input_shape, output_shape = (
            access.compute_max_tile_shape(tile)[task.outer_rank :]
            for access in (task.reads[0], task.write)
        )
        compute_total += prod(counts) * count_compute_cycles(
            hardware, task.operation, input_shape, output_shape
        )
    transfer_cycles = [
        hardware.dma_setup_cycles
        + size * _compute_burst_overhead(access, tiling, hardware) / hardware.dram_bytes_per_cycle
        for access, size in zip(tiling.staged, tiling.buffer_sizes, strict=True)
    ]
    dma_total = sum(map(mul, transfer_cycles, tiling.transfer_counts))
    return Estimate(tiling, compute_total, dma_total, sum(transfer_cycles))


def _compute_burst_overhead(access: Access, tiling: Tiling, hardware: Hardware) -> float:
    """Return the bytes transferred per useful byte, above 1 if runs are shorter than a burst."""
    tensor = access.tensor
    if tensor.buffer.constant:  # each tile is stored contiguously
        return 1
    run_bytes, shape = tensor.dtype.itemsize, access.compute_max_tile_shape(tiling.tile)
    for axis in reversed(tensor.order):
        run_bytes *= shape[axis]
        if shape[axis] < tensor.shape[axis]:
            break
    return max(hardware.dram_burst_bytes / run_bytes, 1)


def _get_full_tile(task: Task) -> Shape:
    return (1,) * task.outer_rank + task.sizes[task.outer_rank :]


def _count_staged_bytes(task: Task, tile: Shape) -> int:
    """Return the SRAM bytes that `tile` needs if no tensor is resident."""
    if isinstance(task.operation, isa.Dma):
        return 0
    return Tiling(task, task.accesses, tile, tuple(range(len(tile)))).total_bytes


def count_min_bytes(task: Task) -> int:
    """Return the SRAM bytes with which `task` can run, whichever tensors are resident."""
    smallest = tuple(
        1 if i in task.splittable_axes else n for i, n in enumerate(_get_full_tile(task))
    )
    return min(_count_staged_bytes(task, smallest), count_unsplit_bytes(task))


def count_unsplit_bytes(task: Task) -> int:
    """Return the SRAM bytes with which `task` needs no splitting."""
    return _count_staged_bytes(task, _get_full_tile(task))


def choose_tiling(
    task: Task,
    resident: Collection[Buffer],
    hardware: Hardware,
    free_bytes: int,
    prefetch_bytes: int,
    prefetch_cycles: int,
) -> Estimate:
    """Return the estimate of the fastest tiling found that fits in `free_bytes`.

    A tiling that fits in `prefetch_bytes` can load for `prefetch_cycles` while the previous task
    still runs.
    """
    staged = [
        access
        for access in task.accesses
        if not (access.in_place and access.tensor.buffer in resident)
    ]

    def get_cost(estimate: Estimate) -> float:
        can_prefetch = estimate.tiling.total_bytes <= prefetch_bytes
        return estimate.compute_cost(prefetch_cycles if can_prefetch else 0)

    fitting: list[Estimate] = []
    for candidates in _iterate_candidates(task, staged, hardware):
        fitting += sorted(
            (candidate for candidate in candidates if candidate.tiling.total_bytes <= free_bytes),
            key=get_cost,
        )
        if fitting and min(map(get_cost, candidates)) > 1.1 * min(map(get_cost, fitting)):
            break
    # Split further than necessary only if that adds no compute cycles and lowers the cost by 3%.
    allowed = [
        estimate for estimate in fitting if estimate.compute_cycles <= fitting[0].compute_cycles
    ]
    best = min(map(get_cost, allowed))
    return next(estimate for estimate in allowed if get_cost(estimate) <= 1.03 * best)


def _iterate_candidates(
    task: Task, staged: list[Access], hardware: Hardware
) -> Iterator[list[Estimate]]:
    """Yield candidates with ever smaller tiles.

    Each step halves the axis that frees the most SRAM per added cycle.
    """
    rank = len(task.output.shape)
    default_order = tuple(range(len(task.sizes)))
    # The last output axis is the channel. As the outermost loop, it reloads inputs, not weights.
    channels_first = (*default_order[:rank][-1:], *default_order[:rank][:-1], *default_order[rank:])
    orders = dict.fromkeys([default_order, channels_first])

    def estimate_loop_orders(tile: Shape) -> list[Estimate]:
        return [_estimate_cycles(Tiling(task, staged, tile, order), hardware) for order in orders]

    def compute_cost_per_saving(candidate: Estimate) -> float:
        saving = log(_compute_footprint(current) / _compute_footprint(candidate))
        if saving <= 0:
            return inf
        return (log(candidate.compute_cost() / current.compute_cost()) + 0.01) / saving

    candidates = estimate_loop_orders(_get_full_tile(task))
    current = candidates[0]
    while candidates:
        yield candidates
        current = min(candidates, key=compute_cost_per_saving)
        tile = current.tiling.tile
        candidates = [
            candidate
            for axis in task.splittable_axes
            if tile[axis] > 1
            for candidate in estimate_loop_orders(
                (*tile[:axis], _halve_length(task, axis, tile[axis], hardware), *tile[axis + 1 :])
            )
        ]


def _compute_footprint(estimate: Estimate) -> int:
    """Return the SRAM bytes without double buffering, which would hide a first split's gain."""
    return sum(estimate.tiling.buffer_sizes) + estimate.tiling.accumulator_bytes + 1


def _halve_length(task: Task, axis: int, length: int, hardware: Hardware) -> int:
    """Return about half of `length`, rounded up to the array dimension that `axis` maps to."""
    rank = len(task.output.shape)
    multiple = hardware.cols if axis == rank - 1 else hardware.rows if axis >= rank - 2 else 1
    return ceil(length / 2 / multiple) * multiple if length > multiple else ceil(length / 2)
