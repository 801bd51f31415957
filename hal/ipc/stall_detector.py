"""Distinguishes a frozen worker process from one that is busy with a long compilation."""

import sys
import time
from contextlib import suppress
from pathlib import Path

STALL_SECONDS = 10.0


class StallDetector:
    """Monitors a process group, because a driver may compile in a subprocess of its own."""

    def __init__(self, process_group: int) -> None:
        self._process_group = process_group
        self._cpu_ticks: int | None = None
        self._last_active_time = 0.0

    def has_stalled(self) -> bool:
        """Return whether the group has used no CPU time for `STALL_SECONDS`. Poll it periodically.

        It is always False outside Linux: on macOS, a system service compiles for the Neural Engine.
        """
        cpu_ticks = _read_cpu_ticks(self._process_group) if sys.platform == "linux" else None
        if cpu_ticks is None or cpu_ticks != self._cpu_ticks:
            self._cpu_ticks, self._last_active_time = cpu_ticks, time.monotonic()
            return False
        return time.monotonic() - self._last_active_time > STALL_SECONDS


def _read_cpu_ticks(process_group: int) -> int | None:
    """Return the group's CPU time, or None if it is runnable, waits for a disk or is not listed."""
    ticks: list[int] = []
    for stat_file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, group, *fields = stat_file.read_bytes().rpartition(b")")[2].split()
            if int(group) == process_group:
                if state in b"RD":
                    return None
                ticks += map(int, fields[8:12])  # utime, stime, cutime and cstime
    return sum(ticks) if ticks else None
