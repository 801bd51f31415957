"""Runs a context's writes, dispatches, reads and releases in call order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from hal.fork import register_fork_handler

T = TypeVar("T")

MAX_PENDING_TASKS = 64
"""Callers block at this queue length, which bounds the memory that queued writes hold."""


class Timeline:
    """A FIFO task queue whose one thread starts on first use. Do not cancel its futures."""

    def __init__(self) -> None:
        self._reset()
        register_fork_handler(self, Timeline._reset)  # the thread does not exist in a forked child

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._executor = ThreadPoolExecutor(1, "hal-webnn")
        self._futures: deque[Future[Any]] = deque()

    def submit(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queue `task(*arguments)`. Array arguments are copied before this returns."""
        copies = [value.copy() if isinstance(value, np.ndarray) else value for value in arguments]
        with self._lock:
            future = self._executor.submit(task, *copies)
            self._get_pending_futures().append(future)
        return future

    def run_or_submit(self, task: Callable[..., object], *arguments: Any) -> None:
        """Call `task(*arguments)` in this thread if no task is pending, and else `submit` it."""
        with self._lock:
            if self._futures and self._get_pending_futures():
                self.submit(task, *arguments)
            else:
                task(*arguments)

    def run_and_wait(self, task: Callable[[], T]) -> T:
        """Run `task` after all pending tasks, and return its result."""
        with self._lock:
            if not (self._futures and self._get_pending_futures()):
                return task()
            future = self.submit(task)
        return future.result()

    def wait_for_capacity(self) -> None:
        """Block while `MAX_PENDING_TASKS` tasks are pending. A task must not call this."""
        if len(self._futures) >= MAX_PENDING_TASKS:
            with self._lock:
                oldest_futures = list(self._get_pending_futures())[: 1 - MAX_PENDING_TASKS]
            wait(oldest_futures)

    def _get_pending_futures(self) -> deque[Future[Any]]:
        """Remove finished futures from the queue, and return it. The caller holds `_lock`."""
        while self._futures and self._futures[0].done():
            self._futures.popleft()
        return self._futures
