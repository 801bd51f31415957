"""The hooks. Five create a plugin's own objects, and four extend any backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from hal.descriptors import TensorDesc
    from hal.graph.mapper import Mapper
    from hal.graph.view import Graph, Op
    from hal.plugin.backend import Backend
    from hal.plugin.compiler import Artifact, CompileContext, Compiler
    from hal.plugin.device import Device
    from hal.plugin.executor import Executor, RunContext
    from hal.plugin.tensor import Tensor

HAL_API = 1
"""The version of the plugin API. A plugin's module declares the version that it targets."""

hookimpl = pluggy.HookimplMarker("hal")
_hook = pluggy.HookspecMarker("hal")(firstresult=True)


@_hook
def hal_devices() -> Sequence[Device] | None:
    """Return the devices that are present. Raise `NoDeviceError` to say why there are none."""


@_hook
def hal_create_backend(device: Device) -> Backend | None:
    """Create the backend for one of this plugin's devices."""


@_hook
def hal_create_compiler(backend: Backend) -> Compiler | None:
    """Create the compiler for one of this plugin's backends."""


@_hook
def hal_create_executor(backend: Backend, artifact: Artifact) -> Executor | None:
    """Create an executor for an artifact of that backend's compiler."""


@_hook
def hal_create_tensor(backend: Backend, desc: TensorDesc) -> Tensor | None:
    """Create a zero-filled tensor on the device. Without this hook, tensors are in host memory."""


@_hook
def hal_validate_node(backend: Backend, op: Op) -> bool | str | None:
    """True claims `op` for any `backend`, a reason (or False) vetoes it, and None abstains.

    A veto wins. A claimed operator goes to `hal_map_node`, and else to the compiler as it is.
    """


@_hook
def hal_map_node(backend: Backend, op: Op, mapper: Mapper) -> Any:
    """Rewrite an operator that `backend` declined, or a plugin claimed, into others.

    Add nodes with `mapper` and return the value or values that replace the outputs, or None.
    """


@_hook
def hal_configure_compilation(
    backend: Backend, graph: Graph, context: CompileContext, hints: Any
) -> None:
    """Adjust `context` before any backend compiles a partition. `hints` are this plugin's."""


@_hook
def hal_configure_execution(
    backend: Backend, executor: Executor, context: RunContext, hints: Any
) -> None:
    """Called before a partition runs, in runs that were given hints for this plugin."""
