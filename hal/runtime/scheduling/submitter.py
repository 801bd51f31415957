"""Creates one model's requests, and submits them to the queue of its device."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from numbers import Real
from typing import TYPE_CHECKING, Any

from hal.errors import HalError, OptionError, format_choices
from hal.runtime.execution.engine import BackendRef
from hal.runtime.recovery.supervisor import Supervisor
from hal.runtime.scheduling.backlog import PRIORITIES
from hal.runtime.scheduling.client import QueueClient
from hal.runtime.scheduling.device_queue import DeviceQueue, get_device_queue, is_queue_thread
from hal.runtime.scheduling.request import Request

if TYPE_CHECKING:
    from hal.runtime.scheduling.batcher import Batcher


class Submitter:
    """The caller's side of scheduling for one model."""

    def __init__(self, supervisor: Supervisor, batcher: Batcher | None) -> None:
        self._engine = supervisor.engine
        model, options = self._engine.request.model, self._engine.request.options
        self._client = QueueClient(model.name, options.thread_count, supervisor, batcher)
        self._default_priority = options.priority
        self._queues: dict[BackendRef | None, DeviceQueue] = {}
        self._is_closed = False

    def create_request(
        self,
        inputs: Sequence[Any],
        output_indices: Mapping[str, int],
        hints: Mapping[str, Any] | None,
        timeout: float | None,
        priority: str | None = None,
    ) -> Request:
        """Create a request on validated `inputs`, for the outputs with these names and indices."""
        if timeout is not None and not (isinstance(timeout, float | Real) and timeout >= 0):
            raise OptionError(f"timeout must be None or a number of seconds, not {timeout!r}")
        priority = priority or self._default_priority
        if priority not in PRIORITIES:
            choices = format_choices(priority, PRIORITIES)
            raise OptionError(f"unknown priority {priority!r}; {choices}")
        hints = self._engine.validate_hints(hints) if hints else None
        level, seconds = PRIORITIES.index(priority), math.inf if timeout is None else float(timeout)
        request = Request(self._client, inputs, output_indices, hints, level, seconds)
        if (batcher := self._client.batcher) and not hints:
            request.batch_key, request.row_count = batcher.classify_feed(inputs)
        return request

    def submit(self, request: Request) -> Request:
        """Enqueue `request`, blocking while the queue is full."""
        queue = self._assign_queue(request)
        try:
            queue.add_request(request)
            if request.is_blocked and not request.wait_for_admission():
                self._get_result(request)  # raises the error that ended the request
        except BaseException:
            request.stop()
            raise
        return request

    def run(self, request: Request) -> dict[str, Any]:
        """Enqueue `request`, and wait for its result."""
        queue = self._assign_queue(request)
        try:
            queue.add_request(request)
            return self._get_result(request)
        finally:
            if not request.is_resolved:  # the wait was interrupted
                request.stop()

    async def run_async(self, request: Request) -> dict[str, Any]:
        """Enqueue `request`, and await its result."""
        from hal.runtime.scheduling.asyncio_bridge import create_waiter

        queue = self._assign_queue(request)
        try:
            queue.add_request(request)
            await create_waiter(request)
            return self._get_result(request)
        finally:
            if not request.is_resolved:  # the task was cancelled
                request.stop()

    def close(self, *, cancel: bool) -> None:
        """Reject new requests, and wait for the pending ones or `cancel` them."""
        self._is_closed = True
        queues = list(self._queues.values())
        requests = [
            r for queue in queues for r in queue.list_requests() if r.client is self._client
        ]
        for request in requests:
            if cancel or is_queue_thread():
                request.stop()
            else:
                request.wait_until_done()

    def _assign_queue(self, request: Request) -> DeviceQueue:
        """Select the queue of the plan's main backend for `request`, and start its timeout."""
        if self._is_closed:
            raise self._create_closed_error()
        backend = next(iter(self._engine.backends), None)
        queue = self._queues.get(backend) or self._queues.setdefault(
            backend, get_device_queue(backend)
        )
        request.queue, request.deadline = queue, time.monotonic() + request.timeout
        return queue

    def _get_result(self, request: Request) -> dict[str, Any]:
        try:
            return request.result()
        except CancelledError:
            raise self._create_closed_error() from None

    def _create_closed_error(self) -> HalError:
        return HalError(f"the compiled model of {self._client.name} is closed")
