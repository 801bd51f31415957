"""The future of one submitted run."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any, Protocol

import numpy as np

from hal.errors import DeadlineError, HalError
from hal.interrupt_safety import InterruptSafeCondition
from hal.runtime.scheduling.client import QueueClient
from hal.runtime.scheduling.wakeup_chain import WakeupChain

_DONE_STATES = frozenset({CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED})
_MAX_GIL_COPY_BYTES = 64 << 10


class RequestQueue(Protocol):
    """The part of `DeviceQueue` that a request uses."""

    wakeup_chain: WakeupChain

    def remove_request(self, request: Request) -> None:
        """Remove `request`, unless it has been dequeued."""


class Request(Future[dict[str, Any]]):
    """The future of a run. `cancel` works until the run starts, and `stop` at any time."""

    queue: RequestQueue
    deadline = math.inf
    batch_key: Hashable = None
    """Requests with equal keys can be batched. None excludes the request from batching."""
    row_count = 1
    is_blocked = False
    """Whether the queue was full when the request arrived, and has not admitted it since."""
    is_resolved = False
    """Whether an outcome has been chosen. It is set before the future becomes done."""
    on_stop: Callable[[float], object] | None = None
    """While the request executes: called with the current time when it is stopped."""

    def __init__(
        self,
        client: QueueClient,
        inputs: Sequence[Any],
        output_indices: Mapping[str, int],
        hints: Mapping[str, Any] | None,
        priority_level: int,
        timeout: float,
    ) -> None:
        # This replaces `Future.__init__`, whose `threading.Condition` is not interrupt-safe.
        self._condition: InterruptSafeCondition = InterruptSafeCondition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[Any] = []
        self.client = client
        self.inputs = inputs
        self.output_indices = output_indices
        self.hints = hints
        self.priority_level = priority_level
        self.timeout = timeout
        self.byte_count = sum(map(_count_bytes, inputs))

    def done(self) -> bool:
        return self._state in _DONE_STATES

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        # An application's callback would run before the chain's, and could block it.
        use_chain = self.batch_key is not None and not (self.is_resolved or self._done_callbacks)
        if use_chain and threading.current_thread() is not threading.main_thread():
            self.queue.wakeup_chain.wait_for_future(self, timeout)
            timeout = 0
        if not self._condition.wait_until(self.done, timeout):
            raise TimeoutError
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._condition.wait_until(self.done, timeout):
            raise TimeoutError
        return super().exception()

    def cancel(self) -> bool:
        try:
            return self._cancel()
        except BaseException:  # complete the state change that a KeyboardInterrupt cut short
            self._cancel()
            raise

    def stop(self) -> None:
        """Cancel the request. If it is running, fail it with `CancelledError` and stop the run."""
        try:
            self._stop()
        except BaseException:  # as in `cancel`
            self._stop()
            raise

    def _cancel(self) -> bool:
        if not super().cancel():
            return False
        self.queue.remove_request(self)
        self.mark_running()  # notifies `concurrent.futures.wait` of the cancellation
        return True

    def _stop(self) -> None:
        if not self._cancel() and not self.done():
            self.resolve(CancelledError())
        if on_stop := self.on_stop:
            on_stop(time.monotonic())

    def wait_until_done(self) -> None:
        """Block until the future is done."""
        self._condition.wait_until(self.done)

    def wait_for_admission(self) -> bool:
        """Block while the queue is full. Return False if the request ended before admission."""
        self._condition.wait_until(lambda: not self.is_blocked or self.done())
        return not self.is_blocked

    def mark_admitted(self) -> None:
        """Record that the queue has admitted the request."""
        self.is_blocked = False
        self._condition.notify_all()

    def mark_running(self) -> bool:
        """Enter the running state. Return False if the request has been cancelled."""
        with self._condition:
            if self._state != CANCELLED_AND_NOTIFIED and self.set_running_or_notify_cancel():
                return True
        self.is_resolved, self.inputs = True, ()
        return False

    def copy_inputs(self) -> None:
        """Copy the input arrays, so that the caller can reuse its buffers."""
        self.inputs = list(map(_copy_value, self.inputs))

    def resolve(self, outcome: Sequence[Any] | BaseException) -> None:
        """Complete the future with all of the model's outputs or an error, unless it is done."""
        self.is_resolved, self.inputs = True, ()
        try:
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self.set_result({name: outcome[i] for name, i in self.output_indices.items()})
        except (InvalidStateError, SystemExit):  # a callback's exit must not end the queue's thread
            pass

    def fail_on_deadline(self, *, was_running: bool, cause: BaseException | None = None) -> None:
        """Complete the future with `DeadlineError`."""
        phase = "while it was running" if was_running else "while it waited in the device's queue"
        error = DeadlineError(f"{self.client.name} timed out after {self.timeout:g} s, {phase}")
        error.__cause__ = cause
        self.resolve(error)

    def fail_after_fork(self) -> None:
        """In a forked child, fail this request of the parent without running its callbacks."""
        self._condition = InterruptSafeCondition()
        self._done_callbacks, self._waiters = [], []
        self.resolve(HalError(f"the request to {self.client.name} belongs to the parent process"))


def _copy_value(value: Any) -> Any:
    if type(value) is not np.ndarray:
        return copy.deepcopy(value)
    if value.nbytes > _MAX_GIL_COPY_BYTES or value.dtype.hasobject:
        return value.copy()
    # `copy` releases the GIL, and reacquiring it among many clients costs more than the copy.
    return np.ndarray(value.shape, value.dtype, bytearray(value.tobytes()))


def _count_bytes(value: Any) -> int:
    return sum(map(_count_bytes, value)) if type(value) is list else getattr(value, "nbytes", 0)
