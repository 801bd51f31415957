"""Moves element-wise steps and copies into the epilogue of the kernel that precedes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from hal.codegen.kernels.kernel import Elementwise, Kernel, Step
from hal.codegen.target import Target
from hal.codegen.views import Buffer

_MAX_EPILOGUE_STEPS = 24
"""An epilogue is inlined once for each result of a thread, so a long one is slow to compile."""
_RESERVED_BUFFERS = 2
"""A renderer may count an operand twice if it is loaded both as scalars and as vectors."""


def fuse_kernels(
    kernels: list[Kernel], outputs: Collection[Buffer], target: Target
) -> list[Kernel]:
    """Return fewer kernels with the same `outputs`. Intermediate results stay in registers."""
    kernels = _remove_dead_kernels(kernels, outputs)
    reader_counts = Counter([*outputs, *(buffer for kernel in kernels for buffer in kernel.inputs)])
    max_buffers = target.max_kernel_buffers - _RESERVED_BUFFERS
    fused: list[Kernel] = []
    last_writers: dict[Buffer, int] = {}
    for kernel in kernels:
        # All of its operands are ready in the last of the kernels that it reads from.
        index = max((last_writers.get(buffer, -1) for buffer in kernel.inputs), default=-1)
        merged = _merge_kernels(fused[index], kernel, reader_counts) if index >= 0 else None
        if merged and len(merged.inputs) + len(merged.outputs) <= max_buffers:
            reader_counts.subtract(set(kernel.inputs) & set(fused[index].outputs))
            fused[index] = merged
        else:
            index = len(fused)
            fused.append(kernel)
        for buffer in kernel.outputs:
            last_writers[buffer] = max(index, last_writers.get(buffer, -1))
    return fused


def _remove_dead_kernels(kernels: list[Kernel], outputs: Collection[Buffer]) -> list[Kernel]:
    live_buffers, live_kernels = set(outputs), []
    for kernel in reversed(kernels):
        if not live_buffers.isdisjoint(kernel.outputs):
            live_buffers.update(kernel.inputs)
            live_kernels.append(kernel)
    return live_kernels[::-1]


def _merge_kernels(
    producer: Kernel, consumer: Kernel, reader_counts: Counter[Buffer]
) -> Kernel | None:
    """Append the consumer's step, if it reads each result at the position that produces it."""
    if not isinstance(consumer.body, Elementwise) or len(producer.epilogue) >= _MAX_EPILOGUE_STEPS:
        return None
    (step,) = consumer.epilogue
    outputs = producer.outputs
    complete = {s.destination.buffer for s in producer.epilogue if s.destination.is_whole_buffer}
    shared = [view for view in step.operands if view.buffer in outputs]
    order = shared[0].order
    if not all(v.buffer in complete and v.select_axes(order).is_whole_buffer for v in shared):
        return None
    operands = tuple(view.select_axes(order) for view in step.operands)
    unstored = {view.buffer for view in shared if reader_counts[view.buffer] == 1}
    return replace(
        producer,
        epilogue=[
            *producer.epilogue,
            Step(step.formula, operands, step.destination.select_axes(order)),
        ],
        nodes=[*dict.fromkeys(producer.nodes + consumer.nodes)],
        register_buffers=producer.register_buffers | unstored,
    )
