"""The child's current activity, in a memory-mapped file that is readable after a crash or hang."""

from __future__ import annotations

import json
import mmap
import struct
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hal.runtime.execution.engine import BackendRef

_FILE_BYTES = 1024
_TIMESTAMP = struct.Struct("d")


class WorkerStatus(NamedTuple):
    """What the child is doing."""

    is_preparing: bool = False
    """Whether it is opening a driver, planning or compiling, which a run's timeout excludes."""
    backend: BackendRef | None = None
    """The driver that it has called."""
    change_time: float = 0.0
    """The `time.monotonic` at which `is_preparing` last changed."""


def read_status(path: Path) -> WorkerStatus:
    """Return the last status that a `StatusWriter` wrote to `path`, or the default status."""
    try:
        content = path.read_bytes()
        is_preparing, backend = json.loads(content[_TIMESTAMP.size :].partition(b"\n")[0])
    except (OSError, ValueError):
        return WorkerStatus()
    (change_time,) = _TIMESTAMP.unpack_from(content)
    return WorkerStatus(is_preparing, backend and BackendRef(*backend), change_time)


class StatusWriter:
    """Updates the status file without a system call."""

    def __init__(self, path: Path) -> None:
        with path.open("w+b", buffering=0) as file:
            file.write(bytes(_FILE_BYTES))
            self._memory = mmap.mmap(file.fileno(), _FILE_BYTES)
        self.is_preparing = False

    def write(self, *, is_preparing: bool, backend: BackendRef | None = None) -> None:
        """Publish a new status."""
        if is_preparing != self.is_preparing:
            self.is_preparing = is_preparing
            _TIMESTAMP.pack_into(self._memory, 0, time.monotonic())
        line = _encode_status(is_preparing, backend)
        self._memory[_TIMESTAMP.size : _TIMESTAMP.size + len(line)] = line


@cache
def _encode_status(is_preparing: bool, backend: BackendRef | None) -> bytes:
    return json.dumps([is_preparing, backend]).encode() + b"\n"
