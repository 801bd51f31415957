"""The compiler: its stages in order."""

from __future__ import annotations

from typing import Protocol

from hal import OptionError
from hal.codegen.builder import Builder
from hal.codegen.fusion import fuse_kernels
from hal.codegen.kernels.matmul import Matmul
from hal.codegen.lowering import get_unsupported_reason, lower_graph
from hal.codegen.precision import assign_float16_storage
from hal.plugin import CompileContext, Compiler, Graph, recognize_operators
from hal_gpu.compiler.assembly import TilingChoice, assemble_program
from hal_gpu.compiler.legalization import create_codegen_target
from hal_gpu.compiler.tuning import choose_tilings
from hal_gpu.runtime.gpu import Gpu
from hal_gpu.target import Target
from hal_gpu.tilings import TILINGS


class _Adapter(Protocol):
    target: Target

    def open(self) -> Gpu: ...


class GpuCompiler(Compiler):
    def __init__(self, adapter: _Adapter) -> None:
        self._adapter = adapter

    def compile(self, graph: Graph, context: CompileContext) -> None:
        limits, tiling = self._adapter.target, TILINGS.get(context.hints.tiling)
        if tiling and not tiling.is_within_limits(limits):
            raise OptionError(f"the tiling {tiling.name} is past the limits of this adapter")
        # Barriers are slow on a software adapter, which has no idle threads to gain from them.
        is_cooperative = not limits.software or bool(tiling and tiling.shared_vectors)
        target = create_codegen_target(limits, is_cooperative)
        builder = Builder(target)
        graph = recognize_operators(graph, lambda op: not get_unsupported_reason(op, target))
        inputs, outputs = lower_graph(graph, builder)
        output_buffers = [view.buffer for view in outputs]
        builder.kernels = fuse_kernels(builder.kernels, output_buffers, target)
        if context.options.allow_fp16:
            if "shader-f16" not in limits.features:
                context.notes.append("the adapter has no float16, so everything stays float32")
            elif float32_nodes := assign_float16_storage(builder.kernels, output_buffers):
                names = ", ".join(float32_nodes)
                context.notes.append(
                    f"kept in float32, for constants that float16 cannot hold: {names}"
                )
        tilings = {
            kernel.body: [TilingChoice(tiling)]
            if tiling
            else choose_tilings(kernel.body, self._adapter.open(), context.tuning)
            for kernel in builder.kernels
            if isinstance(kernel.body, Matmul)
        }
        program, weights = assemble_program(builder, target, inputs, outputs, tilings)
        program.save(context.folder, weights)
