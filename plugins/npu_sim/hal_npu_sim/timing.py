"""Simulates a stream's timeline, and totals its cycles, SRAM use, memory traffic and energy.

No command's duration depends on the data, so one simulation holds for every run.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, fields
from itertools import accumulate

from hal.plugin import ExecutorProfile, NodeTime
from hal_npu_sim.commands import Stream
from hal_npu_sim.costs import compute_cost
from hal_npu_sim.hardware import Hardware

Span = tuple[int, int]
"""A command's start cycle (inclusive) and end cycle (exclusive)."""


@dataclass
class _LayerTotals:
    """A layer's totals. It spans from the previous layer's end to its own last command's end."""

    end: int = 0
    cycles: int = 0
    compute_cycles: int = 0
    dma_cycles: int = 0
    macs: int = 0
    operations: int = 0
    sram_traffic: int = 0
    dram_traffic: int = 0


def simulate_timeline(stream: Stream) -> tuple[list[Span], list[_LayerTotals]]:
    """Return the span of each command, and the totals of each layer."""
    spans: list[Span] = []
    layer_totals = [_LayerTotals() for _ in stream.layers]
    queue_end_cycles = {True: 0, False: 0}
    for command in stream.commands:
        cycles, operations, sram_bytes, dram_bytes = compute_cost(stream.hardware, command)
        totals, kind = layer_totals[command.layer], command.operation.kind
        is_dma = kind == "dma"
        if kind == "matrix" and not totals.macs:
            cycles -= 1  # SCALE-Sim reports the zero-based index of a layer's last cycle
        start = max(queue_end_cycles[is_dma], spans[command.waits][1] if command.waits >= 0 else 0)
        queue_end_cycles[is_dma] = start + cycles
        spans.append((start, start + cycles))
        totals.end = max(queue_end_cycles.values())
        totals.dma_cycles += cycles * is_dma
        totals.compute_cycles += cycles * (not is_dma)
        totals.macs += operations * (kind in ("matrix", "depthwise"))
        totals.operations += operations
        totals.sram_traffic += sram_bytes
        totals.dram_traffic += dram_bytes
    previous_end = 0
    for totals in layer_totals:
        totals.cycles, previous_end = totals.end - previous_end, totals.end
    return spans, layer_totals


def simulate_profile(stream: Stream) -> ExecutorProfile:
    """Return the simulated counters of one run, per layer and in total."""
    hardware = stream.hardware
    spans, layer_totals = simulate_timeline(stream)
    change_cycles, used_bytes = _compute_sram_usage(stream, spans)
    hertz = hardware.clock_mhz * 1e6
    nodes = []
    for layer, totals in zip(stream.layers, layer_totals, strict=True):
        start = totals.end - totals.cycles
        layer_usage = used_bytes[
            bisect_right(change_cycles, start) - 1 : bisect_left(change_cycles, totals.end)
        ]
        nodes.append(
            NodeTime(
                name=layer.name,
                type=layer.type,
                start=start / hertz,
                seconds=totals.cycles / hertz,
                counters=_compute_counters(hardware, totals, max(layer_usage, default=0)),
            )
        )
    run_totals = _LayerTotals(
        *(sum(getattr(row, field.name) for row in layer_totals) for field in fields(_LayerTotals))
    )
    counters = _compute_counters(hardware, run_totals, max(used_bytes))
    counters |= {
        "simulated_ms": run_totals.cycles / hertz * 1e3,
        "macs": run_totals.macs,
        "sram_size_bytes": hardware.sram_bytes,
        "hardware": str(hardware),
    }
    return ExecutorProfile(nodes=tuple(nodes), counters=counters, simulated=True)


def _compute_sram_usage(stream: Stream, spans: list[Span]) -> tuple[list[int], list[int]]:
    """Return the cycles at which SRAM use changes, and the bytes in use from each of them."""
    changes = {0: 0}
    for _, size, commands in stream.allocations:
        start, end = min(spans[i][0] for i in commands), max(spans[i][1] for i in commands)
        changes[start] = changes.get(start, 0) + size
        changes[end] = changes.get(end, 0) - size
    change_cycles = sorted(changes)
    return change_cycles, list(accumulate(changes[time] for time in change_cycles))


def _compute_counters(
    hardware: Hardware, totals: _LayerTotals, peak_sram: int
) -> dict[str, float | str]:
    stall_cycles = totals.cycles - totals.compute_cycles
    picojoules = (
        totals.operations * hardware.mac_pj
        + totals.sram_traffic * (hardware.sram_pj_per_byte or 0)
        + totals.dram_traffic * hardware.dram_pj_per_byte
        + totals.cycles / hardware.clock_mhz * hardware.static_mw * 1e3
    )
    return {
        "cycles": totals.cycles,
        "compute_cycles": totals.compute_cycles,
        "stall_cycles": stall_cycles,
        "utilisation": totals.macs / (max(totals.cycles, 1) * hardware.rows * hardware.cols),
        "bound": "memory" if totals.dma_cycles > totals.compute_cycles else "compute",
        "peak_sram_bytes": peak_sram,
        "dram_bytes": totals.dram_traffic,
        "energy_uj": picojoules / 1e6,
    }
