"""The interface through which a device reports which operators it supports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from pydantic import BaseModel

from hal.descriptors import TensorDesc
from hal.errors import InputError
from hal.options import Options
from hal.plugin.device import Device
from hal.plugin.tensor import HostTensor, Tensor

if TYPE_CHECKING:
    from hal.graph.view import Graph, Op

Status = Literal["available", "busy", "offline"]


class StaticShapesReason(str):
    """A reason to decline an operator that the backend may support once its sizes are integers.

    For a model with dynamic inputs, the core then compiles once for each input shape.
    """


class PluginHandle(Protocol):
    """The members of a loaded plugin that the core reaches through `Backend.plugin`."""

    name: str
    error: str | None
    on_enter: Callable[[str], object]

    @property
    def version(self) -> str:
        """The plugin's release."""

    @property
    def fingerprint(self) -> str:
        """A string that changes whenever the plugin's behavior may have changed."""

    @property
    def hooks(self) -> Any:
        """The hook caller for this plugin alone."""

    def get_backends(self) -> Sequence[Backend]:
        """Return a backend for each of the plugin's devices."""


class HealthState(Protocol):
    """The core's record of whether a backend is busy or suspended."""

    @property
    def offline_reason(self) -> str | None:
        """Why the core has suspended the backend, or None."""

    @property
    def busy(self) -> bool:
        """Whether this process has running or queued work for the backend."""

    def restore(self) -> None:
        """End a suspension."""


class Backend:
    """Answers support queries for one device. A plugin overrides `check`; the rest is optional."""

    name: str = ""
    """The name that apps use; by default the device's. The core adds ":1" for a second device."""
    hints_model: ClassVar[type[BaseModel] | None] = None
    """The pydantic model that checks `hints={name: {...}}`."""
    unsaved_hints: ClassVar[tuple[str, ...]] = ()
    """Hints for debugging, such as a dump directory, which a saved model omits."""
    last_resort: ClassVar[bool] = False
    """Automatic selection uses it only for operators that no other backend supports, and warns."""
    slow_compile: bool = False
    """Support queries or compilation take seconds, so automatic selection tries it last."""
    keeps_weights_packed: bool = False
    """It stores blockwise quantized weights at about their size in the model file.

    Unless this is set, automatic selection does not expand MatMulNBits or GatherBlockQuantized
    for it.
    """
    plugin: PluginHandle
    """Set by the core."""
    health_states: Sequence[HealthState] = ()
    """Set by the core: the state of this backend, and that of its whole plugin."""
    _offline_reason: str | None = None

    def __init__(self, device: Device) -> None:
        self.device = device
        self.name = self.name or device.name

    @property
    def id(self) -> str:
        """An identifier of this backend and device that is equal in every process."""
        return f"{self.plugin.name}/{self.name}/{self.device.name}"

    @property
    def status(self) -> Status:
        """Whether it accepts work. It is busy while this process has running or queued work."""
        if self.offline_reason or any(state.offline_reason for state in self.health_states):
            return "offline"
        return "busy" if any(state.busy for state in self.health_states) else "available"

    @property
    def offline_reason(self) -> str | None:
        """Why the device cannot run anything, if so. It may still compile.

        A plugin sets this, and so does the core after repeated losses. Setting None clears both.
        """
        core_reasons = (state.offline_reason for state in self.health_states)
        return self._offline_reason or next(filter(None, core_reasons), None)

    @offline_reason.setter
    def offline_reason(self, reason: str | None) -> None:
        self._offline_reason = reason
        for state in self.health_states:
            state.restore()

    def check(self, op: Op) -> str | None:
        """Return None if the backend computes `op` correctly, or else the reason to decline it."""
        return f"{type(self).__name__} implements neither check() nor supported()"

    def supported(self, graph: Graph) -> Sequence[str | None]:
        """Return None, or the reason to decline it, for each of `graph.ops`.

        A returned reason is cached with the plan. For a failure that may not recur, such as running
        out of memory, raise `BackendError`: that declines all of `graph.ops` and is not cached.
        """
        return [self.check(op) for op in graph.ops]

    def configured(self, options: Options, hints: Any) -> Backend:
        """Return the backend to query for one compilation. Override if options affect support."""
        return self

    def cost(self, op: Op) -> float | None:
        """Estimate the seconds that `op` takes, or return None to use the core's cost model."""
        return None

    def infer(self, graph: Graph) -> Sequence[TensorDesc]:
        """Return a named descriptor for each output of this backend's custom operators.

        onnx cannot infer those, and other backends need them to accept the downstream operators.
        """
        return ()

    def create_tensor(
        self,
        desc: TensorDesc,
        *,
        shared: bool = False,
        fd: int | None = None,
        size: int | None = None,
        offset: int = 0,
    ) -> Tensor:
        """Create a zero-filled tensor on this device, for `bind` and `run`.

        With `shared` it is in new host memory that other processes can map by its `handle`.
        With `fd` it is the `size` bytes of that file or shared memory that start at `offset`.
        """
        if desc.byte_size is None:
            raise InputError(f"a tensor needs a numeric type and a static shape, not {desc}")
        if fd is not None:
            return HostTensor.from_fd(desc, fd, size, offset)
        if shared:
            return HostTensor.create_shared(desc)
        device_tensor = self.plugin.hooks.hal_create_tensor(backend=self, desc=desc)
        tensor: Tensor = HostTensor(desc) if device_tensor is None else device_tensor
        tensor.backend = self
        return tensor

    def __repr__(self) -> str:
        return f"<Backend {self.name}: {self.device.type} {self.device.name!r}, {self.status}>"
