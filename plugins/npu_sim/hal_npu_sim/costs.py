"""The cost of one command: cycles, arithmetic operations and memory traffic."""

from math import ceil, prod
from typing import NamedTuple

from hal_npu_sim import commands as isa
from hal_npu_sim.commands import Command, Operation, Region, Shape
from hal_npu_sim.hardware import Hardware

_PASS_COUNTS = {"resize": 4, "softmax": 3}
"""Vector unit passes per output element: one per corner, or one each for max, sum and divide."""


class Cost(NamedTuple):
    cycles: int
    operations: int
    """Multiply-accumulates, or other single-cycle lane operations."""
    sram_bytes: int
    dram_bytes: int


def _count_array_cycles(hardware: Hardware, m: int, n: int, k: int) -> int:
    """Count the cycles of an [m, k] x [k, n] product. The array fills and drains once per fold."""
    rows, cols = hardware.rows, hardware.cols
    if hardware.dataflow == "output-stationary":
        return ceil(m / rows) * ceil(n / cols) * (k + rows + cols - 2)
    return ceil(k / rows) * ceil(n / cols) * (m + 2 * rows + cols - 2)


def count_compute_cycles(
    hardware: Hardware, operation: Operation, input_shape: Shape, output_shape: Shape
) -> int:
    """Count the cycles of a compute operation from the shapes of its first input and output."""
    depth = _count_operations_per_output(operation, input_shape, output_shape)
    if isinstance(operation, isa.Matrix):
        return _count_array_cycles(hardware, prod(output_shape[:-1]), output_shape[-1], depth)
    if isinstance(operation, isa.Depthwise | isa.Pool | isa.Resize):  # one channel per lane
        return prod(output_shape[:-1]) * ceil(output_shape[-1] / hardware.cols) * depth
    return ceil(prod(output_shape) * depth / hardware.cols)


def _count_operations_per_output(
    operation: Operation, input_shape: Shape, output_shape: Shape
) -> int:
    """Count the arithmetic operations per output element."""
    if isinstance(operation, isa.Matrix):
        return prod(operation.window.size) * input_shape[-1]
    if isinstance(operation, isa.Depthwise | isa.Pool):
        return prod(operation.window.size)
    if isinstance(operation, isa.Reduce | isa.Search):
        return prod(input_shape) // prod(output_shape)
    return _PASS_COUNTS.get(operation.kind, 1)


def compute_cost(hardware: Hardware, command: Command) -> Cost:
    """Return the cost of `command`, excluding stalls."""
    operation, write = command.operation, command.write
    if isinstance(operation, isa.Dma):
        return _compute_transfer_cost(hardware, command.reads[0], write)
    input_shape, output_count = command.reads[0].shape, prod(write.shape)
    depth = _count_operations_per_output(operation, input_shape, write.shape)
    traffic = sum(region.nbytes for region in command.reads[1:]) + write.nbytes
    if isinstance(operation, isa.Matrix):
        traffic += _count_array_traffic(
            hardware, output_count // write.shape[-1], write.shape[-1], depth
        )
    else:
        traffic += output_count * depth * command.reads[0].itemsize
    if partial := command.partial:
        traffic += partial.region.nbytes * (2 - partial.first - partial.last)
    cycles = count_compute_cycles(hardware, operation, input_shape, write.shape)
    return Cost(cycles, output_count * depth, traffic, 0)


def _count_array_traffic(hardware: Hardware, m: int, n: int, k: int) -> int:
    """Count the SRAM bytes that the array moves, beyond one pass over weights and outputs."""
    inputs = m * k * ceil(n / hardware.cols)
    if hardware.dataflow == "output-stationary":
        return inputs + k * n * (ceil(m / hardware.rows) - 1)
    return inputs + 2 * 4 * m * n * (ceil(k / hardware.rows) - 1)  # spill and reload int32 sums


def _compute_transfer_cost(hardware: Hardware, source: Region, target: Region) -> Cost:
    """Return the cost of a DMA. DRAM moves full bursts, and SRAM `cols` bytes per cycle."""
    sram_bytes = dram_bytes = sram_cycles = 0
    for region in (source, target):
        count, length = _count_contiguous_runs(region)
        if region.memory == "sram":
            sram_bytes += count * length
            sram_cycles += count * ceil(length / hardware.cols)
        else:
            dram_bytes += (
                count * ceil(length / hardware.dram_burst_bytes) * hardware.dram_burst_bytes
            )
    cycles = max(sram_cycles, ceil(dram_bytes / hardware.dram_bytes_per_cycle))
    return Cost(hardware.dma_setup_cycles + cycles, 0, sram_bytes, dram_bytes)


def _count_contiguous_runs(region: Region) -> tuple[int, int]:
    """Return the number of contiguous runs in `region`, and their length in bytes."""
    count, length = 1, region.itemsize
    for stride, size in sorted(zip(map(abs, region.strides), region.shape, strict=True)):
        if stride == length:
            length *= size
        elif stride:  # a broadcast axis is read once
            count *= size
    return count, length
