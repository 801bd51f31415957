"""The parent's side of `isolate=True`: forwards calls to a child, and restarts it after a loss."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hal.artifacts.directory import ArtifactDirectory
from hal.compilation.request import CompileRequest
from hal.errors import BackendError, DeadlineError, DeviceLostError, HalError, UnsupportedError
from hal.fork import register_fork_handler
from hal.ipc.channel import decode_values, encode_values
from hal.ipc.worker import Worker
from hal.options import Options, validate_settings
from hal.planning.plan import Plan
from hal.plugin.executor import RunContext
from hal.registry.discovery import list_plugins
from hal.registry.health import ALL_BACKENDS, get_offline_reasons
from hal.runtime.execution.engine import BackendRef, BoundCall, Engine
from hal.runtime.execution.local_engine import PlanStatus
from hal.runtime.isolation.engine_server import EngineServer
from hal.runtime.isolation.watchdog import Watchdog, WorkerHungError
from hal.runtime.isolation.workspace import Workspace

if TYPE_CHECKING:
    from hal.runtime.profiling import Profile


class IsolatedEngine(Engine):
    """A proxy for a `LocalEngine` in a child process. It opens no driver, and serializes calls.

    `on_loss` receives each loss during construction, when no supervisor exists yet.
    """

    def __init__(self, request: CompileRequest, on_loss: Callable[[DeviceLostError], None]) -> None:
        self.request = request
        request.release_graph()
        self._child_request = request
        """The request that reads the workspace's copies of the model's files."""
        self._watchdog = Watchdog(request.options.compile_timeout)
        self._plan_status = PlanStatus(None, [])
        self._crashed_plugins: dict[str, str] = {}
        """The error of each plugin that crashed or hung during construction."""
        self._run_ids = count(1)
        self._is_closed = False
        self._reset_process_state()
        register_fork_handler(self, IsolatedEngine._reset_process_state)
        try:
            self._start_first_worker(on_loss)
            if source := request.model.source:  # the child has cached it only for the copies
                source.cache_interface(request.model.interface)
        except BaseException:
            self.close()
            raise

    def _reset_process_state(self) -> None:
        """Start without a child. After a fork, the inherited one belongs to the parent."""
        self.busy = False
        """Whether a call is in progress."""
        self._lock = threading.RLock()
        self._fairness_lock = threading.Lock()
        self._worker: Worker | None = None
        self._workspace: Workspace | None = None
        self._worker_temp_directory: ArtifactDirectory | None = None
        """The child's TMPDIR, which this process removes because a killed child cannot."""
        self._lost_backends: list[BackendRef] = []
        self._watchdog.reset_after_fork()

    @property
    def plan(self) -> Plan:
        if (plan := self._plan_status.plan) is None:
            plan = self._use_worker(self._call_server, None, "get_plan")
        return cast(Plan, plan)

    @property
    def backends(self) -> list[BackendRef]:
        return self._plan_status.backends

    def run(self, inputs: Sequence[Any], context: RunContext | None = None) -> Sequence[Any]:
        """Return all outputs. The watchdog kills the child if the run ignores `context.timeout`."""
        outputs: Sequence[Any] = self._use_worker(self._run_on_worker, context, inputs)
        return outputs

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> BoundCall | None:
        """Return None, because the child cannot access the application's buffers."""
        return None

    def infer_output_shapes(self, inputs: Sequence[Any]) -> Sequence[tuple[int, ...]] | None:
        shapes = self._call_engine("infer_output_shapes", inputs)
        return cast(Sequence[tuple[int, ...]] | None, shapes)

    def validate_hints(self, hints: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `hints` as dicts. The child validates them, because that opens their drivers."""
        return validate_settings(Options, {"hints": hints}, "option").hints

    def profile(self, inputs: Sequence[Any], run_count: int) -> Profile:
        """Return the child's times, which exclude interprocess communication."""
        return cast("Profile", self._call_engine("profile", inputs, run_count))

    def save(self, path: Path) -> None:
        self._call_engine("save", path.absolute())

    def pop_lost_backend(self) -> BackendRef | None:
        return self._lost_backends.pop() if self._lost_backends else None

    def invalidate_plans(self) -> None:
        """Stop the child, because it has excluded the offline plugins permanently."""
        with self._lock:
            if self._worker:
                self._worker.close()
            self._discard_worker()

    def extend_deadline(self, deadline: float) -> float:
        return self._watchdog.extend_deadline(deadline)

    def begin_shutdown(self, *, cancel: bool) -> None:
        self._watchdog.begin_shutdown()
        self._is_closed |= cancel
        if cancel and self.busy and (worker := self._worker):
            worker.send_kill_signal()

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            self.invalidate_plans()
            if self._workspace:
                self._workspace.close()

    def _use_worker(
        self, function: Callable[..., Any], context: RunContext | None, *arguments: Any
    ) -> Any:
        """Return `function(worker, context, *arguments)`, with exclusive use of a live worker.

        This is not a context manager, because an interrupt in `__exit__` would leak the lock.
        """
        try:
            with self._fairness_lock:  # or a thread that calls in a loop would always win `_lock`
                self._lock.acquire()
            if self.busy:
                raise HalError("an isolated model cannot be called during its own call")
            try:
                self.busy = True
                self._watchdog.detect_stall = context is not None and context.timeout is not None
                self._check_open()
                return function(self._worker or self._start_worker(), context, *arguments)
            except DeviceLostError as error:
                raise self._handle_worker_loss(error) from error.__cause__
            except BaseException as error:
                # A signal handler can raise any type. The next call must not get this result.
                worker = self._worker
                if not isinstance(error, Exception) or (worker and worker.has_pending_call):
                    self._discard_worker()
                raise
            finally:
                self.busy = False
        finally:
            try:  # noqa: SIM105 (an interrupt in `suppress` would skip the release)
                self._lock.release()
            except RuntimeError:  # interrupted before the lock was acquired
                pass

    def _run_on_worker(
        self, worker: Worker, context: RunContext | None, inputs: Sequence[Any]
    ) -> Sequence[Any]:
        run_id, hints, timeout = next(self._run_ids), {}, None
        if context:
            if context.cancelled:
                raise BackendError("the run was cancelled")
            hints, timeout = context.all_hints, context.timeout
            context.on_cancel(lambda: worker.send_interrupt(run_id))
        start_time = time.monotonic()
        try:
            encoded_inputs = encode_values(inputs)
            outputs = self._call_server(
                worker, context, "run", encoded_inputs, run_id, hints, timeout
            )
        except WorkerHungError:
            self._watchdog.record_run(start_time, has_hung=True)
            raise
        finally:
            if context:
                context.on_cancel(None)
        self._watchdog.record_run(start_time, has_hung=False)
        return decode_values(outputs)

    def _call_engine(self, method: str, *arguments: Any) -> Any:
        """Call a method of the child's `LocalEngine`."""
        return self._use_worker(self._call_server, None, "call", method, *arguments)

    def _call_server(
        self, worker: Worker, context: RunContext | None, method: str, *arguments: Any
    ) -> Any:
        """Call a method of the `EngineServer` under the watchdog, and record a new plan."""
        worker.send_call(method, *arguments, zero_copy=method == "run")
        may_warm_up = context is not None and self.compiles_per_shape
        self._watchdog.wait_for_result(
            worker, context, is_opening=method == "open", may_warm_up=may_warm_up
        )
        result, plan_status = worker.receive_result()
        if plan_status:
            for backend in set(self.backends).difference(plan_status.backends):
                backend.health.remove_client(self)
            for backend in set(plan_status.backends).difference(self.backends):
                backend.health.add_client(self)
            self._plan_status = plan_status
        return result

    def _start_first_worker(self, on_loss: Callable[[DeviceLostError], None]) -> None:
        """Retry without each plugin that crashes or hangs, as `compile` does when one raises."""
        first_error: HalError | None = None
        while True:
            try:
                self._use_worker(lambda worker, context: None, None)
                return
            except DeviceLostError as error:
                on_loss(error)
                has_hung = isinstance(error, WorkerHungError)
                first_error = first_error or (DeadlineError(*error.args) if has_hung else error)
                backend = self.pop_lost_backend()
                if not (backend and backend.plugin) or backend.plugin in self._crashed_plugins:
                    raise first_error from None
                self._crashed_plugins[backend.plugin] = str(error)
            except UnsupportedError:
                if first_error is None:
                    raise
                raise first_error from None

    def _start_worker(self) -> Worker:
        """Spawn a child, and open the engine in it without the backends that are offline."""
        if self._workspace is None:
            # After a fork, the source is the parent's copies, unless the parent has removed them.
            self._workspace = Workspace(self._child_request, self.request)
            self._child_request = self._workspace.request
        options = self.request.options
        self._worker_temp_directory = directory = self._workspace.create_subdirectory()
        self._watchdog.attach_child(status_path := directory.path / "status")
        offline = {plugin.name: get_offline_reasons(plugin) for plugin in list_plugins()}
        offline |= {name: {ALL_BACKENDS: error} for name, error in self._crashed_plugins.items()}
        try:
            self._worker = worker = Worker(
                EngineServer,
                status_path,
                timeout=options.compile_timeout,
                detect_stall=self._watchdog.detect_stall,
                env={"TMPDIR": str(directory.path)},
            )
            request = replace(self._child_request, options=options)
            attributes = self._call_server(worker, None, "open", request, offline)
        except DeadlineError as error:
            raise WorkerHungError(*error.args) from None
        except DeviceLostError:  # `_handle_worker_loss` reads the status before it is removed
            raise
        except Exception:
            self._discard_worker()
            raise
        self.inputs, self.outputs, self.compiles_per_shape, normalized_hints = attributes
        options = options.model_copy(update={"hints": options.hints | normalized_hints})
        self.request = replace(self.request, options=options)
        return worker

    def _handle_worker_loss(self, error: DeviceLostError) -> DeviceLostError:
        """Discard the child, record the backend that it was calling, and return the new error."""
        backend = self._watchdog.read_status().backend or next(iter(self.backends), BackendRef(""))
        self._discard_worker()
        self._check_open()
        self._lost_backends.append(backend)
        error_type = WorkerHungError if isinstance(error, WorkerHungError) else DeviceLostError
        return error_type(f"{backend} was lost: {error}")

    def _discard_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
        if self._worker_temp_directory:
            self._worker_temp_directory.close()

    def _check_open(self) -> None:
        if self._is_closed or self._watchdog.has_shutdown_timed_out:
            raise HalError(f"the compiled model of {self.request.model.name} is closed") from None
