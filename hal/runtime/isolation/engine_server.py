"""The child's side of `isolate=True`: serves a `LocalEngine` to the parent's `IsolatedEngine`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hal.compilation.request import CompileRequest
from hal.errors import DeviceLostError
from hal.ipc.channel import decode_values, encode_values
from hal.plugin.executor import RunContext
from hal.registry.discovery import list_plugins
from hal.runtime.execution.engine import BackendRef
from hal.runtime.execution.local_engine import LocalEngine, PlanStatus
from hal.runtime.execution.schedule import Step
from hal.runtime.isolation.offline_backends import OfflineReasons, exclude_offline_backends
from hal.runtime.isolation.worker_status import StatusWriter

Response = tuple[Any, PlanStatus | None]
"""The result of a call, and the plan if it has changed since the previous response."""


class EngineServer:
    """The object in the child's `Worker`. It publishes its activity in `status_path`."""

    _engine: LocalEngine

    def __init__(self, status_path: Path) -> None:
        self._status = StatusWriter(status_path)
        self._reported_plan: PlanStatus | None = None
        self._current_run: tuple[int, RunContext | None] = (0, None)
        self._interrupted_run_id = 0
        self._validated_hint_names: set[str] = set()
        """The backends and plugins that have already been opened to validate their hints."""
        for plugin in list_plugins():
            plugin.on_enter = self._record_plugin_call

    def open(self, request: CompileRequest, offline: OfflineReasons) -> Response:
        """Create the engine. Return its `inputs`, `outputs`, `compiles_per_shape` and hints."""
        with self._mark_preparing():
            self._engine = engine = LocalEngine(exclude_offline_backends(request, offline))
            hints = engine.request.options.hints
            attributes = engine.inputs, engine.outputs, engine.compiles_per_shape, hints
            return attributes, self._get_plan_if_changed()

    def call(self, method: str, *arguments: Any) -> Response:
        """Call any method of the engine except `run`."""
        with self._mark_preparing():
            return getattr(self._engine, method)(*arguments), self._get_plan_if_changed()

    def get_plan(self) -> Response:
        """Return the engine's plan, which may require planning."""
        with self._mark_preparing():
            return self._engine.plan, self._get_plan_if_changed()

    def run(
        self,
        encoded_inputs: Sequence[Any],
        run_id: int,
        hints: Mapping[str, Any],
        timeout: float | None,
    ) -> Response:
        """Return the encoded outputs. The positive `run_id` identifies the run in `interrupt`."""
        engine, inputs = self._engine, decode_values(encoded_inputs)
        # Mark only when needed: a child that freezes while preparing gets all of compile_timeout.
        if not (engine.is_ready(inputs) and hints.keys() <= self._validated_hint_names):
            with self._mark_preparing():
                engine.validate_hints(hints)
                engine.get_program(inputs)
            self._validated_hint_names |= hints.keys()
        context = RunContext(hints and engine.validate_hints(hints), timeout)
        context.transient = True  # the channel copies the outputs
        self._current_run = run_id, context
        if self._interrupted_run_id == run_id:
            context.cancel()

        def run_step(step: Step, values: Sequence[Any]) -> Sequence[Any]:
            self._status.write(
                is_preparing=False, backend=BackendRef.from_backend(step.task.backend)
            )
            return step.task.run(values, context)

        outputs = engine.run(inputs, run_step=run_step)
        self._status.write(is_preparing=False)
        return encode_values(outputs), self._get_plan_if_changed()

    def interrupt(self, run_id: int) -> None:
        """Cancel a run. It is called on another thread, possibly before that run has started."""
        self._interrupted_run_id = run_id
        current_run_id, context = self._current_run
        if context and current_run_id == run_id:
            context.cancel()

    def close(self) -> None:
        """Close the engine, if `open` created one."""
        if hasattr(self, "_engine"):
            self._engine.close()

    def _get_plan_if_changed(self) -> PlanStatus | None:
        previous_plan, self._reported_plan = self._reported_plan, self._engine.plan_status
        return None if previous_plan is self._reported_plan else self._reported_plan

    @contextmanager
    def _mark_preparing(self) -> Iterator[None]:
        self._status.write(is_preparing=True)
        try:
            yield
        except DeviceLostError:  # keep the status, which tells the parent which plugin was lost
            raise
        except Exception:
            self._status.write(is_preparing=False)
            raise
        self._status.write(is_preparing=False)

    def _record_plugin_call(self, plugin_name: str) -> None:
        if self._status.is_preparing:
            self._status.write(is_preparing=True, backend=BackendRef(plugin_name))
