"""One queue for each device, with the threads that run its requests and enforce their deadlines."""

from __future__ import annotations

import atexit
import math
import threading
import time
import weakref
from collections.abc import Callable

from hal.fork import register_fork_handler
from hal.interrupt_safety import start_thread
from hal.options import count_available_cpus
from hal.registry.health import BackendHealth
from hal.runtime.execution.engine import BackendRef
from hal.runtime.scheduling.backlog import Backlog
from hal.runtime.scheduling.batch_execution import BatchExecution
from hal.runtime.scheduling.request import Request
from hal.runtime.scheduling.wakeup_chain import WakeupChain

_IDLE_TIMEOUT_SECONDS = 0.5
"""A thread exits after it has been idle for this long."""
_POLL_SECONDS = 0.001
_EXIT_TIMEOUT_SECONDS = 1.0
_MAX_LINGER_SECONDS = 0.002
_LINGER_GAP_FRACTION = 0.1
"""Lingering ends when no request has arrived for this fraction of the last batch's duration."""

_queues_by_backend: weakref.WeakKeyDictionary[BackendHealth, DeviceQueue]
_queues_by_backend = weakref.WeakKeyDictionary()
_all_queues: weakref.WeakSet[DeviceQueue] = weakref.WeakSet()


class _ThreadState(threading.local):
    is_queue_thread = False


_thread_state = _ThreadState()


def is_queue_thread() -> bool:
    """Return whether the caller is on a queue's thread, which must never wait for a queue."""
    return _thread_state.is_queue_thread


def get_device_queue(backend: BackendRef | None) -> DeviceQueue:
    """Return the queue that all models share for `backend`, or a new queue for None."""
    health = backend.health if backend else BackendHealth()
    if (queue := _queues_by_backend.get(health)) is None:
        slot_count = count_available_cpus() if backend and backend.is_cpu else 1
        queue = _queues_by_backend.setdefault(health, DeviceQueue(slot_count))
        health.add_client(queue)
    return queue


class DeviceQueue:
    """Runs batches while slots are free. A batch occupies one slot for each thread of its model."""

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._reset_state()
        _all_queues.add(self)
        register_fork_handler(self, DeviceQueue._reset_after_fork)

    def _reset_state(self) -> None:
        self.wakeup_chain = WakeupChain()
        self._lock = threading.RLock()
        self._work_available = threading.Condition(self._lock)
        self._deadline_changed = threading.Condition(self._lock)
        self._batch_filled = threading.Condition(self._lock)
        self._backlog = Backlog()
        self._executions: list[BatchExecution] = []
        self._free_slot_count = self._slot_count
        self._runner_threads: set[threading.Thread] = set()
        self._has_deadline_thread = False
        self._earliest_deadline = math.inf
        self._expected_backlog_size = 0

    def _reset_after_fork(self) -> None:
        """Fail the inherited requests, and reset the queue.

        The threads do not exist in a forked child, and the requests belong to the parent.
        """
        self._lock = threading.RLock()
        for request in self.list_requests():
            request.fail_after_fork()
        self._reset_state()

    @property
    def busy(self) -> bool:
        """Whether a request is waiting or running."""
        with self._lock:
            return bool(self._backlog.size) or any(e.is_using_device for e in self._executions)

    def list_requests(self) -> list[Request]:
        """Return the waiting requests, followed by the running ones."""
        with self._lock:
            return [*self._backlog, *(r for e in self._executions for r in e.requests)]

    def add_request(self, request: Request) -> None:
        """Add `request`. If that sets `request.is_blocked`, the caller must wait for admission."""
        with self._lock:
            try:
                self._backlog.add(request, ignore_limits=_thread_state.is_queue_thread)
                self._wake_runner()
                if self._backlog.size == self._expected_backlog_size:
                    self._batch_filled.notify_all()
                if request.deadline < self._earliest_deadline:
                    if not self._has_deadline_thread:
                        _start_loop_thread(self._enforce_deadlines, "hal-deadlines")
                        self._has_deadline_thread = True
                    self._deadline_changed.notify_all()
                    self._earliest_deadline = request.deadline  # last: it implies a notification
            except BaseException:
                self._restore_invariants()
                raise

    def remove_request(self, request: Request) -> None:
        """Remove `request`, unless it has been dequeued."""
        with self._lock:
            try:
                self._backlog.remove(request)
            except BaseException:
                self._restore_invariants()
                raise

    def _restore_invariants(self) -> None:
        """Repair the state after a signal handler raised on a caller's thread."""
        self._backlog.restore_invariants()
        self._work_available.notify_all()
        self._wake_runner()

    def _has_runnable_work(self) -> bool:
        return self._free_slot_count > 0 and self._backlog.size > 0

    def _wake_runner(self) -> None:
        """Notify an idle runner thread or start a new one, if a batch can run."""
        if not self._has_runnable_work():
            return
        if len(self._runner_threads) > len(self._executions):
            self._work_available.notify()
        else:
            # An interrupt can leave a thread out of the set, which only costs one more thread.
            self._runner_threads.add(_start_loop_thread(self._run_next_batch, "hal-queue"))

    def _run_next_batch(self) -> bool:
        """Wait for a batch and run it. Return False after the idle timeout."""
        with self._lock:
            if not self._work_available.wait_for(self._has_runnable_work, _IDLE_TIMEOUT_SECONDS):
                self._runner_threads.discard(threading.current_thread())
                return False
            execution = BatchExecution(self._backlog)
            slot_count = min(execution.client.thread_count, self._slot_count)
            self._executions.append(execution)
            self._free_slot_count -= slot_count
            self._wake_runner()
        start_time = time.monotonic()
        try:
            execution.run()
        finally:
            with self._lock:
                self._linger_after_batch(execution, time.monotonic() - start_time)
                self._executions.remove(execution)
                self._free_slot_count += slot_count
        return True

    def _linger_after_batch(self, execution: BatchExecution, duration: float) -> None:
        """Wait briefly for the batch's clients to submit again, so that they join the next batch.

        Otherwise clients settle into two alternating groups, which halves the batch size.
        """
        batcher, requests = execution.client.batcher, execution.requests
        if not (batcher and requests and requests[0].batch_key is not None):
            return
        expected_size = min(
            len(requests) + execution.backlog_size_at_end,
            batcher.get_max_request_count(requests[0].row_count),
        )
        if expected_size > 1:
            self._expected_backlog_size, previous_size = expected_size, -1
            deadline = time.monotonic() + min(duration, _MAX_LINGER_SECONDS)
            while (
                previous_size < self._backlog.size < expected_size
                and (remaining := deadline - time.monotonic()) > 0
            ):
                previous_size = self._backlog.size
                self._batch_filled.wait(min(_LINGER_GAP_FRACTION * duration, remaining))

    def _enforce_deadlines(self) -> bool:
        """Sleep until the earliest deadline, then fail overdue requests. Return False when idle."""
        with self._lock:
            if self._earliest_deadline == math.inf:
                self._has_deadline_thread = False
                return False
            remaining = self._earliest_deadline - time.monotonic()
            self._deadline_changed.wait(min(remaining, _IDLE_TIMEOUT_SECONDS))
            now = time.monotonic()
            overdue = [request for request in self._backlog if request.deadline <= now]
            for request in overdue:
                self._backlog.remove(request)
            self._earliest_deadline = min((r.deadline for r in self._backlog), default=math.inf)
            executions = list(self._executions)
        for request in overdue:
            if request.mark_running():
                request.fail_on_deadline(was_running=False)
        next_deadline = min((e.enforce_deadlines(now) for e in executions), default=math.inf)
        with self._lock:
            self._earliest_deadline = min(self._earliest_deadline, next_deadline)
        time.sleep(_POLL_SECONDS)  # limits the scan rate under overload
        return True


def _start_loop_thread(step: Callable[[], bool], name: str) -> threading.Thread:
    """Call `step` until it returns False, on a daemon thread because a driver may hang it."""

    def run_loop() -> None:
        _thread_state.is_queue_thread = True
        while step():
            pass

    thread = threading.Thread(target=run_loop, name=name, daemon=True)
    start_thread(thread)
    return thread


@atexit.register
def _stop_all_requests() -> None:
    """Stop every request, and wait up to `_EXIT_TIMEOUT_SECONDS` for running ones.

    A thread that is inside a driver at interpreter shutdown can abort the process.
    """
    queues, deadline = list(_all_queues), time.monotonic() + _EXIT_TIMEOUT_SECONDS
    for queue in queues:
        for request in queue.list_requests():
            request.stop()
    while any(queue.busy for queue in queues) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
