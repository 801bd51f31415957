"""Detects leaked memory, file handles and threads by repeating an operation."""

import gc
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil

from hal.errors import BackendError

_MIN_ITERATIONS = 4
_CPU_BUDGET_SECONDS = 0.5
_WALL_BUDGET_SECONDS = 4
_WARMUP_ROUNDS = 3
_MEASURED_ROUNDS = 3


def iter_within_budget(max_iterations: int) -> Iterator[int]:
    """Count up to `max_iterations`, but stop early once the CPU or wall-clock budget is spent."""
    cpu_deadline = time.process_time() + _CPU_BUDGET_SECONDS
    wall_deadline = time.monotonic() + _WALL_BUDGET_SECONDS
    for iteration in range(max_iterations):
        is_expired = time.process_time() > cpu_deadline or time.monotonic() > wall_deadline
        if is_expired and iteration >= _MIN_ITERATIONS:
            return
        yield iteration


def check_no_leak(
    description: str, operation: Callable[[], object], max_iterations: int, max_growth_bytes: int
) -> None:
    """Raise `BackendError` if a resource grows in every measured round of `max_iterations` calls.

    Caches and allocators reach a steady state during the warm-up rounds, and a leak does not.
    """
    process = psutil.Process()
    count_handles = getattr(process, "num_fds", None) or getattr(process, "num_handles")  # noqa: B009
    usage = []
    for _ in range(_WARMUP_ROUNDS + _MEASURED_ROUNDS):
        iteration_count = 0
        for _ in iter_within_budget(max_iterations):
            operation()
            iteration_count += 1
        gc.collect()
        usage.append((process.memory_info().rss, count_handles(), process.num_threads()))
    limits = {"bytes of memory": max_growth_bytes, "open files": 0, "threads": 0}
    growths = np.diff(usage, axis=0)[-_MEASURED_ROUNDS:].T
    for (unit, limit), growth in zip(limits.items(), growths, strict=True):
        if growth.min() > limit:
            rate = growth[-1] / iteration_count
            raise BackendError(f"the backend leaks {rate:,.0f} {unit} with each {description}")
