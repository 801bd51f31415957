"""Decides when an isolated engine's child process has hung, and kills it."""

from __future__ import annotations

import math
import time
from pathlib import Path

from hal.errors import DeviceLostError
from hal.ipc.stall_detector import StallDetector
from hal.ipc.worker import Worker
from hal.plugin.executor import RunContext
from hal.runtime.isolation.worker_status import WorkerStatus, read_status

GRACE_SECONDS = 0.1
"""The child is killed if a run exceeds `context.timeout` by this much."""
SHUTDOWN_TIMEOUT_SECONDS = 10.0
"""The child is killed if a call continues for this long after its cancellation or `close`."""
_MIN_RUN_LIMIT_SECONDS = 0.3
"""A shorter run never counts as hung, because a loaded machine can delay a healthy child."""
_STATUS_POLL_SECONDS = 1.0


class WorkerHungError(DeviceLostError):
    """The child was killed because it exceeded a time limit."""


class Watchdog:
    """Applies the time limits to the calls of one engine, across restarts of its child."""

    def __init__(self, compile_timeout: float) -> None:
        self.detect_stall = False
        """Whether the current call has a timeout, so that a child must not stall in preparing."""
        self.has_shutdown_timed_out = False
        self._compile_timeout = compile_timeout
        self._shutdown_start_time = math.inf
        self._warm_up_seconds = 0.0
        """Extra time for a child's first run, in which many drivers compile kernels."""
        self.attach_child(None)

    def attach_child(self, status_path: Path | None) -> None:
        """Start monitoring a new child, which writes its status to `status_path`."""
        self._status_path = status_path
        self._is_first_run = True
        self._kill_time = math.inf

    def reset_after_fork(self) -> None:
        """Reset the state of the worker and of the shutdown, which belong to the parent."""
        self.attach_child(None)
        self._shutdown_start_time = math.inf

    def read_status(self) -> WorkerStatus:
        """Return the child's current status, or its last one if it has exited."""
        return read_status(self._status_path) if self._status_path else WorkerStatus()

    def begin_shutdown(self) -> None:
        """Limit the current call and all later ones to `SHUTDOWN_TIMEOUT_SECONDS`."""
        self._shutdown_start_time = min(self._shutdown_start_time, time.monotonic())

    def record_run(self, start_time: float, *, has_hung: bool) -> None:
        """If the run was the child's first, derive the warm-up allowance from its duration."""
        if self._is_first_run:
            self._warm_up_seconds = (time.monotonic() - start_time) * (1 if has_hung else 2)
            self._is_first_run = has_hung

    def extend_deadline(self, deadline: float) -> float:
        """Delay `deadline` until after the kill, if the child is about to be killed."""
        if self._kill_time < deadline + 1.5 * GRACE_SECONDS and not self.read_status().is_preparing:
            return deadline + 3 * GRACE_SECONDS
        return deadline

    def wait_for_result(
        self, worker: Worker, context: RunContext | None, *, is_opening: bool, may_warm_up: bool
    ) -> None:
        """Block until `worker` has a result. Kill it and raise `WorkerHungError` at a time limit.

        `compile_timeout` limits a call that `is_opening` the engine, and any time spent preparing.
        `context.timeout` limits the rest. `may_warm_up` grants any run a first run's extra time.
        """
        now = start_time = time.monotonic()
        run_limit = math.inf
        if context and context.timeout is not None:
            run_limit = max(context.timeout + GRACE_SECONDS, _MIN_RUN_LIMIT_SECONDS)
            if self._is_first_run or may_warm_up:
                run_limit += self._warm_up_seconds
        self._kill_time, stall_detector = start_time + run_limit, None
        while not worker.wait_for_result(min(self._kill_time, now + _STATUS_POLL_SECONDS)):
            now, status = time.monotonic(), self.read_status()
            if context and context.cancelled:
                run_limit = min(run_limit, now - start_time + SHUTDOWN_TIMEOUT_SECONDS)
            if now > max(start_time, self._shutdown_start_time) + SHUTDOWN_TIMEOUT_SECONDS:
                has_hung = self.has_shutdown_timed_out = True
            elif is_opening or status.is_preparing:
                self._kill_time = now + run_limit
                has_hung = now >= start_time + self._compile_timeout
                if self.detect_stall or run_limit < math.inf:
                    stall_detector = stall_detector or StallDetector(worker.pid)
                    has_hung |= stall_detector.has_stalled()
            else:
                self._kill_time = max(start_time, status.change_time) + run_limit
                has_hung = now >= self._kill_time
            if has_hung:
                raise WorkerHungError(worker.kill_after_timeout(now - start_time))
