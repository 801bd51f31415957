"""The `Engine` protocol: everything that `CompiledModel` needs in order to run a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol

from hal.compilation.request import CompileRequest
from hal.descriptors import TensorDesc
from hal.planning.plan import Plan
from hal.plugin.backend import Backend
from hal.plugin.executor import RunContext
from hal.registry.discovery import list_plugins
from hal.registry.health import ALL_BACKENDS, BackendHealth, get_health

if TYPE_CHECKING:
    from hal.runtime.profiling import Profile


class ProgramClosed(Enum):
    """The result of a call that did not run, because its program was closed, evicted or forked."""

    INSTANCE = auto()


PROGRAM_CLOSED: Final = ProgramClosed.INSTANCE
BoundCall = Callable[[], ProgramClosed | None]
"""Runs in place on bound buffers. After it returns `PROGRAM_CLOSED`, bind them again."""


class BackendRef(NamedTuple):
    """Names a backend, or with `ALL_BACKENDS` a whole plugin, without opening its driver."""

    plugin: str
    backend: str = ALL_BACKENDS
    is_cpu: bool = False

    @classmethod
    def from_backend(cls, backend: Backend) -> BackendRef:
        """Create the reference to an open backend."""
        return cls(backend.plugin.name, backend.name, backend.device.type == "cpu")

    @property
    def health(self) -> BackendHealth:
        """The backend's state in this process."""
        matches = (get_health(p, self.backend) for p in list_plugins() if p.name == self.plugin)
        return next(matches, None) or BackendHealth()

    def __str__(self) -> str:
        if self.backend:
            return f"backend {self.backend!r}"
        return f"plugin {self.plugin!r}" if self.plugin else "the driver"


class Engine(Protocol):
    """Runs one model: `LocalEngine` in this process, and `IsolatedEngine` in a child process.

    - Construction compiles the request, or loads it from the cache. Later calls compile for new
      input shapes as needed.
    - Values are lists in the order of `inputs` and `outputs`. The caller validates inputs, and owns
      the returned outputs.
    - All methods are thread-safe. In a forked child, the next call reopens the executors.
    - Any call that reaches a driver may raise `DeviceLostError`. The caller must then call
      `pop_lost_backend`. The engine neither retries, counts losses nor takes a backend offline.
    - After `close`, a call that needs an executor raises `HalError`.
    """

    request: CompileRequest
    """What was compiled, with normalized hints."""
    inputs: Sequence[TensorDesc]
    """All inputs, including state, with the sizes and ranges that options and executors set."""
    outputs: Sequence[TensorDesc]
    """All outputs, including state, with the sizes that follow from the `shapes` option."""
    compiles_per_shape: bool
    """Whether each new input shape costs a compilation."""

    @property
    def plan(self) -> Plan:
        """The plan for the latest input shapes. Before there is one, the plan of `explain`."""

    @property
    def backends(self) -> list[BackendRef]:
        """The plan's backends by descending node count, or the first candidate. Never plans."""

    def run(self, inputs: Sequence[Any], context: RunContext | None = None) -> Sequence[Any]:
        """Return all outputs. If an executor declines `inputs`, run them on the other backends."""

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> BoundCall | None:
        """Return a call that runs on these buffers without copies, or None if there is none."""

    def infer_output_shapes(self, inputs: Sequence[Any]) -> Sequence[tuple[int, ...]] | None:
        """Return the output shapes for `inputs`, or None if only a run can determine them."""

    def validate_hints(self, hints: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a run's hints in the form that its `RunContext` takes. Raises `OptionError`."""

    def profile(self, inputs: Sequence[Any], run_count: int) -> Profile:
        """Time each step of `run_count` runs."""

    def save(self, path: Path) -> None:
        """Write the model and its builds to `path`, for `load_compiled`."""

    def pop_lost_backend(self) -> BackendRef | None:
        """After a `DeviceLostError`, discard the executors and return the backend that was lost.

        Of the callers that saw one loss, all but the first get None. The next call reopens the
        executors, or plans again if the backend is offline by then.
        """

    def invalidate_plans(self) -> None:
        """Discard the executors and plans, so that the next call can use a restored backend."""

    def extend_deadline(self, deadline: float) -> float:
        """Return the `time.monotonic` at which to fail a request that has missed `deadline`.

        An engine that is about to kill a hung run adds time, so that the caller sees the loss.
        """

    def begin_shutdown(self, *, cancel: bool) -> None:
        """Limit how long a hung call can block `close`. `cancel` stops it now, if possible."""

    def close(self) -> None:
        """Wait for the calls in progress, then free all executors. It may be called twice."""
