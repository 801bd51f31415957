"""The `cpu` backend: ONNX Runtime's CPU provider, with safe and fast defaults."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hal.plugin import Artifact, Backend, Capabilities, Compiler, Device, Executor, hookimpl
from hal_cpu.hints import Hints
from hal_cpu.ort import processor
from hal_cpu.ort.executor import OrtExecutor
from hal_cpu.ort.session import ORT_VERSION, find_build_conflict, get_max_opset

if TYPE_CHECKING:
    from hal.plugin import Graph, Mapper, Op, TensorDesc

HAL_API = 1


class CpuBackend(Backend):
    name = "cpu"
    hints_model = Hints

    def check(self, op: Op) -> str | None:
        from hal_cpu.support import get_unsupported_reason

        return get_unsupported_reason(op)

    def infer(self, graph: Graph) -> list[TensorDesc]:
        from hal_cpu.shape_inference import infer_contrib_outputs

        return infer_contrib_outputs(graph)


@hookimpl
def hal_devices() -> list[Device]:
    details = {"features": " ".join(processor.get_features())}
    details["int8"] = "saturates" if processor.saturates_int8() else "exact"
    if conflict := find_build_conflict():
        details["warning"] = conflict
    device = Device(
        name=processor.get_name(),
        vendor=processor.get_vendor(),
        version=f"onnxruntime {ORT_VERSION}",
        type="cpu",
        capabilities=Capabilities(opsets=(7, get_max_opset()), domains=None, quantized=True),
        details=details,
    )
    return [device]


@hookimpl
def hal_create_backend(device: Device) -> Backend:
    return CpuBackend(device)


@hookimpl
def hal_create_compiler() -> Compiler:
    from hal_cpu.compiler import OrtCompiler

    return OrtCompiler()


@hookimpl
def hal_create_executor(artifact: Artifact) -> Executor:
    return OrtExecutor(artifact)


@hookimpl
def hal_map_node(backend: Backend, op: Op, mapper: Mapper) -> Any:
    from hal_cpu.ort.rewrites import rewrite_operator

    return rewrite_operator(op, mapper) if isinstance(backend, CpuBackend) else None
