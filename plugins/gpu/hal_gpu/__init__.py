"""The `gpu` backend: WGSL generated from Python, run by wgpu on Vulkan, Metal or Direct3D 12."""

from hal.plugin import Artifact, Backend, Compiler, Device, Executor, Tensor, TensorDesc, hookimpl
from hal_gpu.backend import GpuBackend
from hal_gpu.errors import OutOfMemoryError
from hal_gpu.hints import GpuHints
from hal_gpu.runtime import adapters

__all__ = ["GpuBackend", "GpuHints", "OutOfMemoryError"]

HAL_API = 1


@hookimpl
def hal_devices() -> list[Device]:
    return list(adapters.get_adapters())


@hookimpl
def hal_create_backend(device: Device) -> Backend:
    return GpuBackend(device)


@hookimpl
def hal_create_compiler(backend: GpuBackend) -> Compiler:
    from hal_gpu.compiler.pipeline import GpuCompiler

    return GpuCompiler(backend)


@hookimpl
def hal_create_executor(backend: GpuBackend, artifact: Artifact) -> Executor:
    from hal_gpu.runtime.executor import GpuExecutor

    return GpuExecutor(backend.open(), artifact)


@hookimpl
def hal_create_tensor(backend: GpuBackend, desc: TensorDesc) -> Tensor:
    from hal_gpu.runtime.tensor import GpuTensor

    return GpuTensor(backend.open(), desc)
