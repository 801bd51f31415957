"""Makes requests awaitable in an asyncio event loop."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any


class _CompletionQueue:
    """Wakes an event loop once per batch. `asyncio.wrap_future` would wake it once per request."""

    def __init__(self) -> None:
        self._waiters: deque[asyncio.Future[None]] = deque()
        self.is_drain_scheduled = False

    def add_waiter(self, waiter: asyncio.Future[None]) -> None:
        self._waiters.append(waiter)
        if not self.is_drain_scheduled:
            self.is_drain_scheduled = True
            with suppress(RuntimeError):  # the loop has been closed
                waiter.get_loop().call_soon_threadsafe(self._drain_waiters)

    def _drain_waiters(self) -> None:
        self.is_drain_scheduled = False
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)


_queues_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_CompletionQueue]]
_queues_by_loop = weakref.WeakKeyDictionary()


def create_waiter(future: Future[Any]) -> asyncio.Future[None]:
    """Return a future of the running loop that completes when `future` is done."""
    loop = asyncio.get_running_loop()
    queue = reference() if (reference := _queues_by_loop.get(loop)) else None
    if queue is None:
        queue = _CompletionQueue()
        _queues_by_loop[loop] = weakref.ref(queue)  # weak, because its waiters reference the loop
    queue.is_drain_scheduled = False  # a KeyboardInterrupt can drop a scheduled callback
    waiter = loop.create_future()
    future.add_done_callback(lambda _: queue.add_waiter(waiter))
    return waiter
