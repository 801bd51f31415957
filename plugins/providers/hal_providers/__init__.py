"""A backend for each ONNX Runtime execution provider that has a device: `cuda`, `webgpu`, ..."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hal.plugin import Artifact, Backend, Compiler, Device, Executor, hookimpl
from hal_providers.backend import ProviderBackend
from hal_providers.discovery import find_targets
from hal_providers.executor import ProviderExecutor, SerialExecutor
from hal_providers.target import Target

if TYPE_CHECKING:
    from hal.plugin import Mapper, Op

HAL_API = 1

_targets: list[Target] = []


@hookimpl
def hal_devices() -> list[Device]:
    _targets[:] = find_targets()
    return [target.device for target in _targets]


@hookimpl
def hal_create_backend(device: Device) -> Backend:
    return ProviderBackend(next(target for target in _targets if target.device is device))


@hookimpl
def hal_map_node(backend: Backend, op: Op, mapper: Mapper) -> Any:
    if not isinstance(backend, ProviderBackend):
        return None
    from hal_providers.known_bugs import rewrite_operator

    return rewrite_operator(op, backend.target, mapper)


@hookimpl
def hal_create_compiler(backend: ProviderBackend) -> Compiler:
    from hal_providers.compiler import ProviderCompiler

    return ProviderCompiler(backend.target.provider)


@hookimpl
def hal_create_executor(backend: ProviderBackend, artifact: Artifact) -> Executor:
    executor_class = SerialExecutor if backend.target.provider.runs_serially else ProviderExecutor
    return executor_class(backend.target, artifact)
