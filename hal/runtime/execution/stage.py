"""A stage: the executor of one partition, with its locking and error translation."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from hal.artifacts.manifest import Build, CompiledPartition, CompileError, Incompatibility
from hal.errors import (
    BackendError,
    DeviceLostError,
    HalError,
    OptionError,
    UnsupportedError,
    format_names,
)
from hal.options import Options
from hal.plugin.backend import Backend
from hal.plugin.compiler import Artifact
from hal.plugin.executor import Executor, RunContext
from hal.registry.discovery import find_extensions
from hal.registry.hints import parse_hints
from hal.runtime.execution.guard import ExecutorGuard

T = TypeVar("T")


class InputsDeclinedError(UnsupportedError):
    """The executor of `backend` raised `UnsupportedError` for the inputs of one run."""

    def __init__(self, message: str, backend: str = "") -> None:
        super().__init__(message)
        self.backend = backend


class Stage:
    """Calls an executor, one thread at a time unless it is thread-safe."""

    is_lost = False
    """Whether the executor has raised `DeviceLostError`."""

    def __init__(
        self, backend: Backend, executor: Executor, partition: CompiledPartition, nodes: list[str]
    ) -> None:
        self.backend = backend
        self.executor = executor
        self.partition = partition
        self.input_names = [desc.name for desc in partition.inputs]
        self.output_names = [desc.name for desc in partition.outputs]
        self._nodes = nodes
        self._lock = None if executor.thread_safe else threading.Lock()
        self._is_symbolic = backend.device.capabilities.symbolic_shapes
        self._dimensions: Mapping[str, int] | None = None
        """The values of the last successful `Executor.set_dimensions`."""
        self._dimensions_lock = threading.Lock()
        self._output_count = len(partition.outputs)
        self._guard = None if executor.trusted else ExecutorGuard(partition.outputs)

    def run(self, inputs: Sequence[Any], context: RunContext | None = None) -> Sequence[Any]:
        """Run the partition, and return its outputs."""
        try:
            if self._guard is not None:
                call = (self._run_with, inputs, context) if context else (self.executor.run, inputs)
                outputs = self.call(self._guard.run, *call)
            elif context is not None:
                outputs = self.call(self._run_with, inputs, context)
            elif self._lock is None:
                outputs = self.executor.run(inputs)
            else:
                with self._lock:
                    outputs = self.executor.run(inputs)
            if type(outputs) is not list and not isinstance(outputs, list | tuple):
                raise TypeError(f"its executor returned a {type(outputs).__name__}, not a list")
            if len(outputs) != self._output_count:
                raise ValueError(
                    f"its executor returned {len(outputs)} outputs, expected {self._output_count}"
                )
            return outputs
        except UnsupportedError as error:
            name = self.backend.name
            message = f"backend {name!r} declined the inputs of a run: {error}"
            raise InputsDeclinedError(message, name) from error
        except Exception as error:
            self.raise_error(error)

    def accepts_dimensions(self, dimensions: Mapping[str, int]) -> bool:
        """Call `Executor.accepts_dimensions`, without waiting for a run in progress."""
        try:
            return self.executor.accepts_dimensions(dimensions)
        except Exception as error:
            self.raise_error(error)

    def call_with_dimensions(self, dimensions: Mapping[str, int], call: Callable[[], T]) -> T:
        """Return `call()`, during which an executor with symbolic shapes has these `dimensions`."""
        if not self._is_symbolic:
            return call()
        with self._dimensions_lock:
            if dimensions != self._dimensions:
                self._dimensions = None
                self.call(self.executor.set_dimensions, dimensions)
                self._dimensions = dimensions
            return call()

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a `method` of the executor, and pass any exception to `raise_error`."""
        try:
            if self._lock is None:
                return method(*arguments)
            with self._lock:
                return method(*arguments)
        except Exception as error:
            self.raise_error(error)

    def raise_error(self, error: Exception) -> NoReturn:
        """Raise the executor's `error`, as a `BackendError` unless it is a `HalError`."""
        if isinstance(error, HalError):
            self.is_lost |= isinstance(error, DeviceLostError)
            raise error
        raise BackendError(
            f"backend {self.backend.name!r} failed while running {format_names(self._nodes, 3)}: "
            f"{type(error).__name__}: {error}"
        ) from error

    def _run_with(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Any]:
        """Apply the run's hints, and call `Executor.run_with`."""
        if context.cancelled:
            raise BackendError("the run was cancelled")
        name, hints = self.backend.name, context.all_hints
        context.hints = hints.get(name, hints.get(name.partition(":")[0]))
        for plugin in find_extensions("hal_configure_execution") if hints else ():
            if plugin.name in hints:
                plugin.hooks.hal_configure_execution(
                    backend=self.backend,
                    executor=self.executor,
                    context=context,
                    hints=hints[plugin.name],
                )
        try:
            return self.executor.run_with(inputs, context)
        finally:
            context.on_cancel(None)


def load_stage(build: Build, index: int, options: Options) -> Stage:
    """Create the executor for the partition at `index` of `build`. Raises `CompileError`."""
    partition, nodes = build.manifest.parts[index], build.manifest.plan.partitions[index].nodes
    backend = partition.resolve_backend()
    if isinstance(backend, Incompatibility):
        reason = backend.reason
        raise CompileError(f"the artifacts do not fit: {reason}", partition.backend, reason)
    directory, hints = build.directory.path / str(index), parse_hints(backend, options.hints)
    artifact = Artifact(directory, partition.inputs, partition.outputs, options, hints)
    try:
        executor = backend.plugin.hooks.hal_create_executor(backend=backend, artifact=artifact)
        if executor is None:
            raise BackendError("its plugin's hal_create_executor returned no executor")
    except OptionError:
        raise
    except Exception as error:
        raise CompileError.from_exception(backend, nodes, "load", error) from error
    return Stage(backend, executor, partition, nodes)
