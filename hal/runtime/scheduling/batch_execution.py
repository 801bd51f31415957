"""Executes dequeued requests, and enforces their deadlines while they run."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Any

from hal.plugin.executor import RunContext
from hal.runtime.scheduling.backlog import Backlog
from hal.runtime.scheduling.request import Request


class BatchExecution:
    """Takes the next requests from `backlog`, and runs them together, or singly if that fails."""

    def __init__(self, backlog: Backlog) -> None:
        requests = backlog.pop_batch()
        self.client = requests[0].client
        self.requests = [request for request in requests if request.mark_running()]
        self.is_using_device = True
        """It becomes False before the last requests are resolved, so their callers see it."""
        self.backlog_size_at_end = 0
        """The number of waiting requests when the device finished."""
        self._backlog = backlog
        self._attempt: tuple[list[Request], RunContext, float] | None = None
        """The requests that are on the device, their context, and the time limit of that run."""
        for request in self.requests:
            request.on_stop = self.enforce_deadlines

    def run(self) -> None:
        """Run the requests, and resolve each one."""
        if len(self.requests) == 1 or not self._try_requests(self.requests, is_last=True):
            for request in self.requests:
                self._try_requests([request], is_last=request is self.requests[-1])
        for request in self.requests:
            request.on_stop = None

    def _try_requests(self, requests: list[Request], *, is_last: bool) -> bool:
        """Run `requests` as one batch. Return False if they must be retried singly."""
        now = time.monotonic()
        live_requests, feeds, timeout = [], [], math.inf
        for request in requests:
            if now >= request.deadline:
                request.fail_on_deadline(was_running=False)
            elif not request.is_resolved:
                live_requests.append(request)
                feeds.append(request.inputs)
                timeout = min(timeout, request.timeout)
        if not live_requests:
            return True
        context = RunContext(live_requests[0].hints, None if timeout == math.inf else timeout)
        self._attempt = live_requests, context, now + timeout
        outcomes: list[Any]
        try:
            for request in live_requests:
                if request.is_resolved:  # it was stopped before `_attempt` was set
                    return False
            outcomes = self.client.run_feeds(feeds, context)
        except BaseException as error:
            if len(live_requests) > 1:
                return False
            outcomes = [error]
        finally:
            self._attempt = None
        self.is_using_device, self.backlog_size_at_end = not is_last, self._backlog.size
        now = time.monotonic()
        for request, outcome in zip(live_requests, outcomes, strict=True):
            if now < request.deadline:
                request.resolve(outcome)
            else:
                cause = outcome if isinstance(outcome, BaseException) else None
                request.fail_on_deadline(was_running=True, cause=cause)
        return True

    def enforce_deadlines(self, now: float) -> float:
        """Fail overdue requests, cancel a run that no caller awaits, and return the next deadline.

        A batch that runs for longer than one member's whole timeout is also cancelled: that member
        may be the cause of a hang, and the others are then retried without it.
        """
        next_deadline = math.inf
        for request in self.requests:
            if not request.is_resolved:
                deadline = request.deadline
                if now >= deadline:
                    deadline = self.client.supervisor.engine.extend_deadline(deadline)
                if now >= deadline:
                    request.fail_on_deadline(was_running=True)
                else:
                    next_deadline = min(next_deadline, deadline)
        if attempt := self._attempt:
            requests, context, time_limit = attempt
            if now >= time_limit or all(r.is_resolved or now >= r.deadline for r in requests):
                with suppress(Exception):  # a driver's error must not end the deadline thread
                    context.cancel()
            else:
                next_deadline = min(next_deadline, time_limit)
        return next_deadline
