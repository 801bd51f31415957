"""The policy for lost devices: when a backend goes offline, and when it is tried again."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from hal.fork import create_fork_safe_lock
from hal.runtime.execution.engine import BackendRef

MAX_CONSECUTIVE_LOSSES = 3
"""A backend goes offline when a model has lost its plugin this many times without a success."""
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 60.0, 3600.0
"""How long a backend stays offline. The time doubles with each probe."""


class BreakerState(Enum):
    """The state of one model's circuit breaker."""

    CLOSED = auto()
    """Normal operation: calls go directly to the engine."""
    RETRYING = auto()
    """A backend was lost, but is still online. The next call reopens it."""
    OPEN = auto()
    """A backend is offline. The model runs on the other backends until the backoff expires."""
    HALF_OPEN = auto()
    """The backoff has expired. The next run is a probe, planned with the offline backend."""
    NO_FALLBACK = auto()
    """A backend is offline and no other one can run the model, so every call tries it."""


class PlanChange(NamedTuple):
    """The outcome of the first successful run after a loss or a probe."""

    excluded_backends: frozenset[BackendRef] = frozenset()
    """The lost backends that the plan no longer uses."""
    restored_backends: frozenset[BackendRef] = frozenset()
    """The backends that the model has moved back to after they were offline."""


class CircuitBreaker:
    """Counts one model's losses, and suspends and restores backends for the whole process.

    | Event              | Next state                                                          |
    |--------------------|---------------------------------------------------------------------|
    | record_loss        | RETRYING, or OPEN from the `MAX_CONSECUTIVE_LOSSES`th loss          |
    | record_success     | OPEN while a backend is excluded from the plan, or else CLOSED      |
    | begin_probe_if_due | HALF_OPEN, once the backoff of an excluded backend has expired      |
    | record_no_fallback | NO_FALLBACK, which only `record_success` leaves                     |

    With `is_cpu_last_resort`, a CPU backend that goes offline gives NO_FALLBACK instead of OPEN.
    """

    def __init__(self, *, is_cpu_last_resort: bool) -> None:
        self.state = BreakerState.CLOSED
        self.generation = 0
        """Incremented by each loss and probe, to identify the runs that started before it."""
        self.loss_counts: Counter[str] = Counter()
        """Consecutive losses by plugin. It is replaced on change, so a reference is a snapshot."""
        self.suspect_backends: frozenset[BackendRef] = frozenset()
        """The backends that were lost or probed since the last success."""
        self._excluded_backends: frozenset[BackendRef] = frozenset()
        self._is_cpu_last_resort = is_cpu_last_resort
        self._backoff_seconds = INITIAL_BACKOFF_SECONDS
        self._probe_time = math.inf
        self._lock = create_fork_safe_lock()

    def record_loss(self, backend: BackendRef, cause: str) -> None:
        """Count a loss of `backend`, and take it offline if the count reaches the limit."""
        with self._lock:
            self._set_state(BreakerState.RETRYING)
            self.generation += 1
            self.suspect_backends |= {backend}
            self.loss_counts = self.loss_counts + Counter([backend.plugin])
            if (count := self.loss_counts[backend.plugin]) >= MAX_CONSECUTIVE_LOSSES:
                reason = f"it was lost {count} times in a row, last with: {cause}"
                backend.health.suspend(reason, self._backoff_seconds)
                has_fallback = not (self._is_cpu_last_resort and backend.is_cpu)
                self._set_state(BreakerState.OPEN if has_fallback else BreakerState.NO_FALLBACK)

    def record_no_fallback(self) -> None:
        """Record that the model cannot be planned without its offline backends."""
        with self._lock:
            if self.suspect_backends:  # or another thread has recorded a success
                self.state = BreakerState.NO_FALLBACK

    def record_success(self, generation: int, used_backends: Sequence[BackendRef]) -> PlanChange:
        """Record a run that started in `generation` and succeeded on `used_backends`."""
        with self._lock:
            if generation != self.generation or not self.suspect_backends:
                return PlanChange()
            used = {*used_backends, *(BackendRef(backend.plugin) for backend in used_backends)}
            recovered = self.suspect_backends & used
            excluded = frozenset(b for b in self.suspect_backends - used if b.plugin)
            for backend in recovered:
                backend.health.restore()
            counts, had_fallback = self.loss_counts, self.state is not BreakerState.NO_FALLBACK
            if excluded:
                self._excluded_backends |= excluded
                self._probe_time = time.monotonic() + self._backoff_seconds
            if not self._excluded_backends:
                self._backoff_seconds = INITIAL_BACKOFF_SECONDS
            self.loss_counts = Counter(
                {b.plugin: counts[b.plugin] for b in self._excluded_backends}
            )
            self.state = BreakerState.OPEN if self._excluded_backends else BreakerState.CLOSED
            self.suspect_backends = frozenset()
        restored = frozenset(b for b in recovered if counts[b.plugin] >= MAX_CONSECUTIVE_LOSSES)
        return PlanChange(excluded, restored if had_fallback else frozenset())

    def begin_probe_if_due(self, invalidate_plans: Callable[[], None]) -> None:
        """If the backoff has expired, call `invalidate_plans` so that the next run is a probe."""
        with self._lock:
            if self._excluded_backends and time.monotonic() >= self._probe_time:
                invalidate_plans()
                self._set_state(BreakerState.HALF_OPEN)
                self.generation += 1
                self.suspect_backends |= self._excluded_backends
                self._excluded_backends = frozenset()
                self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)

    def has_probe_failed(self, earlier_counts: Mapping[str, int]) -> bool:
        """Return whether a backend that was over the limit in `earlier_counts` was lost again."""
        return self.state is not BreakerState.NO_FALLBACK and any(
            MAX_CONSECUTIVE_LOSSES <= count < self.loss_counts[plugin]
            for plugin, count in earlier_counts.items()
        )

    def get_offline_reasons(self) -> dict[BackendRef, str]:
        """Map each suspect backend that is offline to the reason."""
        return {b: reason for b in self.suspect_backends if (reason := b.health.offline_reason)}

    @contextmanager
    def lift_suspensions(self, offline_reasons: Mapping[BackendRef, str]) -> Iterator[None]:
        """Bring backends online for one call, and suspend them again while they are suspect."""
        for backend in offline_reasons:
            backend.health.restore()
        try:
            yield
        finally:
            if self.suspect_backends:
                for backend, reason in offline_reasons.items():
                    backend.health.suspend(reason, self._backoff_seconds)

    def _set_state(self, state: BreakerState) -> None:
        if self.state is not BreakerState.NO_FALLBACK:
            self.state = state
