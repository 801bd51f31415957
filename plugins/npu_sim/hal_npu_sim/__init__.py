"""The `npu_sim` backend: a bit-exact int8 NPU with a model of its cycles and energy.

This module is imported whenever backends are listed, so the compiler (onnx) and the executor
(numba) are imported only where they are used.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from hal.plugin import (
    Artifact,
    Backend,
    Capabilities,
    Compiler,
    Device,
    Executor,
    Options,
    hookimpl,
)
from hal_npu_sim import faults
from hal_npu_sim.hardware import PRESETS, Hardware
from hal_npu_sim.hints import FaultHints, Hints

if TYPE_CHECKING:
    from hal.plugin import Graph, Mapper, Op

__all__ = ["PRESETS", "Hardware", "Hints"]

HAL_API = 1


class NpuBackend(Backend):
    name = "npu_sim"
    hints_model = Hints
    unsaved_hints = ("dump", *FaultHints.model_fields)
    hints = Hints()

    def configured(self, options: Options, hints: Hints) -> Backend:
        backend = copy.copy(self)
        backend.hints = hints
        return backend

    def check(self, op: Op) -> str | None:
        from hal_npu_sim.compiler import get_unsupported_reason

        if self.hints.fault == "offline" and not self.hints.fault_after:
            return faults.OFFLINE_REASON
        return get_unsupported_reason(op, self.hints)

    def supported(self, graph: Graph) -> list[str | None]:
        from hal_npu_sim.compiler import refine_float_reasons

        return refine_float_reasons(graph, super().supported(graph))


@hookimpl
def hal_devices() -> list[Device]:
    capabilities = Capabilities(
        opsets=(11, 29),
        quantized=True,
        dynamic_shapes=False,
        power_modes=("default", "high-performance", "low-power"),
        max_tensor_bytes=2**31 - 1,
    )
    device = Device(
        name="Simulated int8 NPU",
        vendor="nnhal",
        version="stream format 1",
        type="npu",
        simulated=True,
        capabilities=capabilities,
        details={"presets": ", ".join(PRESETS)},
    )
    return [device]


@hookimpl
def hal_create_backend(device: Device) -> Backend:
    return NpuBackend(device)


@hookimpl
def hal_map_node(backend: Backend, op: Op, mapper: Mapper) -> Any:
    from hal_npu_sim.qoperators import convert_to_qdq

    return convert_to_qdq(op, mapper) if isinstance(backend, NpuBackend) else None


@hookimpl
def hal_create_compiler() -> Compiler:
    from hal_npu_sim.compiler import NpuCompiler

    return NpuCompiler()


@hookimpl
def hal_create_executor(artifact: Artifact) -> Executor:
    from hal_npu_sim.executor import NpuExecutor

    return NpuExecutor(artifact)
