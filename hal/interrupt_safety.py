"""Synchronization for threads in which a signal handler can raise, as Ctrl-C does.

CPython runs signal handlers on entry to a Python function, after a call and on a backward jump.
A `with` statement on a lock that is implemented in C is therefore safe. `threading.Condition`,
`threading.Event` and `Thread.start` acquire their locks in Python code and can leave them held.
"""

from __future__ import annotations

import _thread
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

_POLL_SECONDS = 0.5
"""The longest delay of a waiter whose notification was interrupted."""


class InterruptSafeCondition(_thread.RLock):  # type: ignore[misc]
    """A lock with notifications. Unlike in `threading.Condition`, waiters do not hold the lock."""

    def __init__(self) -> None:
        self._waiters: list[SimpleQueue[None]] = []

    def notify_all(self) -> None:
        """Make every waiter evaluate its predicate again."""
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait_until(self, predicate: Callable[[], bool], timeout: float | None = None) -> bool:
        """Block until `predicate` is true, or return False after `timeout` seconds."""
        if predicate():
            return True
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters.append(waiter)
        try:
            deadline = compute_deadline(timeout)
            while not predicate():
                if time.monotonic() >= deadline:
                    return False
                wait_for_notification(waiter, deadline)
            return True
        finally:
            self._waiters.remove(waiter)


def compute_deadline(timeout: float | None) -> float:
    """Convert a timeout in seconds, or None for no limit, to a `time.monotonic` value."""
    return math.inf if timeout is None else time.monotonic() + timeout


def wait_for_notification(waiter: SimpleQueue[None], deadline: float) -> bool:
    """Take one item from `waiter`. Return False at `deadline` or after `_POLL_SECONDS`."""
    try:
        waiter.get(timeout=max(0, min(deadline - time.monotonic(), _POLL_SECONDS)))
    except Empty:
        return False
    return True


def start_thread(thread: threading.Thread) -> None:
    """Call `thread.start` on a temporary thread, which never runs signal handlers."""
    _thread.start_new_thread(thread.start, ())
