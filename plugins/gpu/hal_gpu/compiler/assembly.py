"""Renders the shaders, and lists the buffers and dispatches of a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hal.codegen.builder import Builder
from hal.codegen.kernels.attention import Attention
from hal.codegen.kernels.kernel import Kernel
from hal.codegen.kernels.matmul import Matmul, QuantizedMatmul
from hal.codegen.memory import MemoryPlan
from hal.codegen.statements import Function
from hal.codegen.views import View
from hal.plugin import Array, Size
from hal_gpu.compiler.attention_schedule import choose_attention_tilings, schedule_attention
from hal_gpu.compiler.legalization import WgslTarget
from hal_gpu.compiler.matmul_schedule import schedule_matmul
from hal_gpu.compiler.quantized_schedule import schedule_quantized_matmul
from hal_gpu.compiler.renderer import render_shader
from hal_gpu.runtime.program import Dispatch, Program, SerializedSize, Slot
from hal_gpu.runtime.weights import Weights
from hal_gpu.target import pad_buffer_size
from hal_gpu.tilings import Tiling


class TilingChoice(NamedTuple):
    """A tiling of a product, and the run-time condition for using it."""

    tiling: Tiling
    is_selected: Size = 1
    """1 for exactly one of a product's choices, and 0 for the others."""


def assemble_program(
    builder: Builder,
    target: WgslTarget,
    inputs: Sequence[View],
    outputs: Sequence[View],
    tilings: Mapping[Matmul, Sequence[TilingChoice]],
) -> tuple[Program, Weights]:
    """Return the program of the builder's kernels, and the content of its constants."""
    kernels = builder.kernels
    last_writers = {buffer: kernel for kernel in kernels for buffer in kernel.outputs}
    error_buffers = [builder.error_buffer] if builder.error_buffer in last_writers else []
    external_buffers = [*(view.buffer for view in (*inputs, *outputs)), *error_buffers]
    memory = MemoryPlan(kernels, external_buffers, target)
    slot_indices, shader_indices, dispatches = memory.allocation_indices, dict[str, int](), []
    for kernel in kernels:
        for kind, function, is_selected in _schedule_kernel(kernel, target, tilings):
            shader = render_shader(function, target)
            floats = [
                (
                    slot_indices[buffer],
                    target.get_element_dtype(buffer).name,
                    _serialize(buffer.count),
                )
                for buffer in shader.writes
                if buffer.dtype.kind == "f" and last_writers[buffer] is kernel
            ]
            dispatches.append(
                Dispatch(
                    shader=shader_indices.setdefault(shader.source, len(shader_indices)),
                    reads=[slot_indices[buffer] for buffer in shader.reads],
                    writes=[slot_indices[buffer] for buffer in shader.writes],
                    is_selected=_serialize(is_selected),
                    workgroups=_serialize(function.grid.group_count),
                    work=_serialize(kernel.body.work),
                    extent=_serialize(function.grid.extent),
                    words=list(map(_serialize, shader.words)),
                    kind=kind,
                    nodes=kernel.nodes,
                    floats=floats,
                )
            )
    program = Program(
        slots=[
            Slot(byte_sizes=list(map(_serialize, allocation.byte_sizes)), digest=allocation.digest)
            for allocation in memory.allocations
        ],
        shaders=list(shader_indices),
        dispatches=dispatches,
        inputs=[slot_indices[view.buffer] for view in inputs],
        outputs=[slot_indices[view.buffer] for view in outputs],
        output_shapes=[list(map(_serialize, view.shape)) for view in outputs],
        guards={str(margin): assumption for margin, assumption in builder.guards.items()},
        max_workgroups=target.adapter.workgroups,
        error_buffer=slot_indices.get(builder.error_buffer),
        error_messages=builder.error_messages,
    )
    return program, {
        digest: partial(_pad_constant, read) for digest, read in memory.constants.items()
    }


def _schedule_kernel(
    kernel: Kernel, target: WgslTarget, tilings: Mapping[Matmul, Sequence[TilingChoice]]
) -> Iterator[tuple[str, Function, Size]]:
    """Yield the profile name, the function and the selection condition of each schedule."""
    body = kernel.body
    if isinstance(body, Attention):
        for shape, is_selected in choose_attention_tilings(body, target.adapter).items():
            function = kernel.build_function(target, partial(schedule_attention, body, shape))
            yield body.kind, function, is_selected
        return
    if not isinstance(body, Matmul):
        yield body.kind, kernel.build_function(target), 1
        return
    schedule = schedule_quantized_matmul if isinstance(body, QuantizedMatmul) else schedule_matmul
    for tiling, is_selected in tilings[body]:
        function = kernel.build_function(target, partial(schedule, body, tiling))
        yield f"{body.kind} {tiling.name}", function, is_selected


def _serialize(size: Size) -> SerializedSize:
    return size if isinstance(size, int) else str(size)


def _pad_constant(read: Callable[[], Array]) -> Array:
    data = read()
    padding = pad_buffer_size(data.size) - data.size
    return np.pad(data, (0, padding)) if padding else data
