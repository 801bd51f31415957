"""The built-in `reference` backend: an ordinary plugin that runs `hal.ops.kernels`."""

from __future__ import annotations

from importlib.metadata import version
from typing import TYPE_CHECKING

from hal.plugin import Artifact, Backend, Capabilities, Compiler, Device, Executor, hookimpl

if TYPE_CHECKING:
    from hal.plugin import Op

HAL_API = 1


class ReferenceBackend(Backend):
    last_resort = True

    def check(self, op: Op) -> str | None:
        from hal.reference.evaluator import get_unsupported_reason

        return get_unsupported_reason(op)


@hookimpl
def hal_devices() -> list[Device]:
    engine = f"onnx {version('onnx')}, numpy {version('numpy')}"
    capabilities = Capabilities(opsets=None, domains=None, quantized=True)
    device = Device(
        name="reference", vendor="nnhal", version=engine, type="cpu", capabilities=capabilities
    )
    return [device]


@hookimpl
def hal_create_backend(device: Device) -> Backend:
    return ReferenceBackend(device)


@hookimpl
def hal_create_compiler() -> Compiler:
    from hal.reference.evaluator import ReferenceCompiler

    return ReferenceCompiler()


@hookimpl
def hal_create_executor(artifact: Artifact) -> Executor:
    from hal.reference.evaluator import ReferenceExecutor

    return ReferenceExecutor(artifact)
