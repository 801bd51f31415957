"""Calls a model's engine through its circuit breaker, and reports losses and plan changes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hal.errors import DeviceLostError, HalWarning, UnsupportedError, format_names
from hal.planning.plan import Plan
from hal.plugin.executor import RunContext
from hal.runtime.execution.engine import BackendRef, Engine
from hal.runtime.recovery.circuit_breaker import BreakerState, CircuitBreaker, PlanChange

_CLOSED = BreakerState.CLOSED

ResultT = TypeVar("ResultT")


class Supervisor:
    """The only caller of `engine` that handles `DeviceLostError`. `on_loss` sees each loss once."""

    def __init__(self, engine: Engine, on_loss: Callable[[DeviceLostError], None]) -> None:
        self.engine = engine
        # Automatic selection has only `reference` after the CPU, which is too slow for serving.
        self.breaker = CircuitBreaker(is_cpu_last_resort=engine.request.options.backends is None)
        self._on_loss = on_loss

    def get_plan(self) -> Plan:
        """Return the engine's plan. Before any run, an isolated engine may call its child."""
        try:
            return self.engine.plan
        except DeviceLostError as error:
            self.record_loss(error)
            raise

    def run(self, inputs: Sequence[Any], context: RunContext | None = None) -> Sequence[Any]:
        """Call the engine's `run`. Only a successful run resets the count of losses."""
        if self.breaker.state is not _CLOSED:
            return self._run_during_recovery(inputs, context)
        try:
            return self.engine.run(inputs, context)
        except DeviceLostError as error:
            self.record_loss(error)
            raise

    def call(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Call `function`, which uses the engine, and record a loss before it propagates."""
        try:
            if self.breaker.suspect_backends:
                return self._call_after_loss(function, arguments)
            return function(*arguments)
        except DeviceLostError as error:
            self.record_loss(error)
            raise

    def record_loss(self, error: DeviceLostError) -> None:
        """Discard the engine's executors and count the loss, unless another caller has done so."""
        if (backend := self.engine.pop_lost_backend()) is not None:
            cause = str(error).partition("\n")[0].removesuffix(". Its stderr ends:")
            self.breaker.record_loss(backend, cause)
            self._on_loss(error)

    def _run_during_recovery(
        self, inputs: Sequence[Any], context: RunContext | None
    ) -> Sequence[Any]:
        breaker = self.breaker
        breaker.begin_probe_if_due(self.engine.invalidate_plans)
        generation, loss_counts = breaker.generation, breaker.loss_counts
        try:
            outputs = self.call(self.engine.run, inputs, context)
        except DeviceLostError:
            if not breaker.has_probe_failed(loss_counts):
                raise
            generation = breaker.generation  # the caller did not ask for the probe, so run again
            outputs = self.call(self.engine.run, inputs, context)
        if breaker.suspect_backends:
            used_backends = self.engine.backends
            self._report_plan_change(
                breaker.record_success(generation, used_backends), used_backends
            )
        return outputs

    def _call_after_loss(
        self, function: Callable[..., ResultT], arguments: tuple[Any, ...]
    ) -> ResultT:
        """Call on the online backends, or on the offline ones if nothing else runs the model."""
        offline_reasons = self.breaker.get_offline_reasons()
        if self.breaker.state is not BreakerState.NO_FALLBACK:
            try:
                return function(*arguments)
            except UnsupportedError:
                if not offline_reasons:
                    raise
            self.breaker.record_no_fallback()
            self._warn(
                f"{_format_offline_reasons(offline_reasons)}. No other allowed backend runs the "
                "model, so each call tries again"
            )
        with self.breaker.lift_suspensions(offline_reasons):
            return function(*arguments)

    def _report_plan_change(self, change: PlanChange, used_backends: Sequence[BackendRef]) -> None:
        new_plan = f"now runs on {format_names(used.backend for used in used_backends)}"
        offline_reasons = {
            excluded: excluded.health.offline_reason
            or BackendRef(excluded.plugin).health.offline_reason
            or "it was lost"
            for excluded in change.excluded_backends
            if excluded.backend  # the child process itself warns of an excluded plugin
        }
        if offline_reasons:
            causes = _format_offline_reasons(offline_reasons)
            self._warn(f"{causes}. The model was planned again, and {new_plan}")
        elif change.restored_backends:
            names = format_names(map(str, change.restored_backends))
            self._warn(f"{names} is back online. The model {new_plan}")

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.engine.request.model.name}: {message}", HalWarning, stacklevel=6)


def notify_device_lost(callback: Callable[..., object] | None, error: DeviceLostError) -> None:
    """Call the application's `on_device_lost`, and turn its exception into a warning."""
    try:
        if callback:
            callback(error)
    except Exception as callback_error:
        warnings.warn(f"on_device_lost raised {callback_error!r}", HalWarning, stacklevel=5)


def _format_offline_reasons(reasons: Mapping[BackendRef, str]) -> str:
    return "; ".join(f"{backend} is offline ({reason})" for backend, reason in reasons.items())
