"""Wakes the threads that wait for the results of a batch, one at a time."""

from __future__ import annotations

import threading
import time
from collections import deque
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from hal.interrupt_safety import compute_deadline, wait_for_notification


class WakeupChain:
    """Each woken thread wakes the next. Woken together, all but one would block on the GIL."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._ready_waiters: deque[SimpleQueue[None]] = deque()
        """The waiters whose future is done, in FIFO order. Only the head has been signaled."""

    def wait_for_future(self, future: Future[Any], timeout: float | None) -> None:
        """Block until `future` is done or `timeout` expires.

        Do not call it on the main thread, where a KeyboardInterrupt could break the chain.
        """
        waiter: SimpleQueue[None] = SimpleQueue()
        is_waiting, ready_waiters = True, self._ready_waiters

        def enqueue_waiter(_: object) -> None:
            with self._lock:
                if is_waiting:
                    ready_waiters.append(waiter)
                    if len(ready_waiters) == 1:
                        waiter.put(None)

        try:
            future.add_done_callback(enqueue_waiter)
            deadline = compute_deadline(timeout)
            # The callback can be interrupted: it runs on the main thread if that cancels `future`.
            while not wait_for_notification(waiter, deadline):
                if future.done() or time.monotonic() >= deadline:
                    return
        finally:
            with self._lock:
                is_waiting = False
                if waiter in ready_waiters:
                    ready_waiters.remove(waiter)
                    if ready_waiters:
                        ready_waiters[0].put(None)
