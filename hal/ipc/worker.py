"""A proxy for an object in a child process, whose crash or hang becomes an exception here."""

from __future__ import annotations

import math
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from hal.errors import DeadlineError, DeviceLostError
from hal.ipc.child_process import ChildProcess
from hal.ipc.stall_detector import StallDetector
from hal.registry.plugin_serialization import serialize_plugins

_LIVENESS_POLL_SECONDS = 0.5
"""A child's exit does not close the socket if one of its subprocesses has inherited it."""


class ChildTraceback(Exception):
    """The formatted traceback of an exception in the child, attached as its `__cause__`."""


class Worker:
    """Creates `factory(*arguments)` in a new Python process, and calls its methods one at a time.

    The child inherits `sys.path`, the environment (updated with `env`) and the registered plugins,
    and exits with this process. It never imports the main script. Arguments and results are
    pickled, with arrays in shared memory. Exceptions and warnings are raised again in the caller,
    and the child's output is forwarded unless `quiet` is set.

    A crash raises `DeviceLostError`. A call that exceeds `timeout`, or stalls with `detect_stall`,
    kills the child and raises `DeadlineError`. Both errors quote the end of the child's stderr, and
    the worker cannot be used afterwards.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        *arguments: Any,
        timeout: float | None = None,
        detect_stall: bool = False,
        env: Mapping[str, str] | None = None,
        quiet: bool = False,
    ) -> None:
        self._child = ChildProcess(env or {}, quiet)
        self._channel = self._child.channel
        self._finalizer = weakref.finalize(self, self._child.terminate)
        self.pid = self._child.process.pid
        self.has_pending_call = False
        """Whether a call has been sent and its result has not been received."""
        self._retains_pages = False
        try:
            plugins = serialize_plugins()
            self.call("add_plugins", plugins, timeout=timeout, detect_stall=detect_stall)
            self.call(
                "create_target", factory, arguments, timeout=timeout, detect_stall=detect_stall
            )
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        """Whether the child is running. It is False in a fork of this process."""
        if self._child.process.poll() is not None:
            self._child.kill()
        return not self._child.is_killed

    def call(
        self, method: str, *arguments: Any, timeout: float | None = None, detect_stall: bool = False
    ) -> Any:
        """Call `method` on the child's object, and return its result."""
        self.send_call(method, *arguments)
        limit = math.inf if timeout is None else timeout
        start_time, stall_detector = time.monotonic(), StallDetector(self.pid)
        while not self.wait_for_result(min(start_time + limit, time.monotonic() + 1)):
            elapsed = time.monotonic() - start_time
            if elapsed >= limit or (detect_stall and stall_detector.has_stalled()):
                raise DeadlineError(self.kill_after_timeout(min(elapsed, limit)))
        return self.receive_result()

    def send_call(self, method: str, *arguments: Any, zero_copy: bool = False) -> None:
        """Start a call, which `wait_for_result` and `receive_result` complete.

        `zero_copy` passes views of the shared memory, so `method` must not retain its arrays. It is
        meant for frequent calls, so the memory's pages also stay allocated for the next one.
        """
        if self._child.is_disconnected:
            raise self._create_exit_error()
        self._retains_pages = zero_copy
        self.has_pending_call = True
        try:
            self._channel.send((method, arguments), zero_copy=zero_copy)
        except ConnectionError:
            raise self._create_exit_error() from None

    def wait_for_result(self, deadline: float) -> bool:
        """Return whether the call finished before `deadline`, a `time.monotonic` value."""
        poll = self._channel.poll
        try:
            while not poll(max(0, min(deadline - time.monotonic(), _LIVENESS_POLL_SECONDS))):
                if not self.alive:
                    raise EOFError
                if time.monotonic() >= deadline:
                    return False
        except EOFError:
            raise self._create_exit_error() from None
        except BaseException:  # after a KeyboardInterrupt, the next call would get this result
            self.kill()
            raise
        return True

    def receive_result(self) -> Any:
        """Return the result of the finished call, or raise its exception."""
        value, traceback, child_warnings = self._channel.receive()
        if not self._retains_pages:
            self._channel.release_pages()
        self.has_pending_call = False
        for category, message in child_warnings:
            warnings.warn(message, category, stacklevel=2)
        if traceback:
            raise value from ChildTraceback(traceback)
        return value

    def send_interrupt(self, call_id: int) -> None:
        """Make the child call its object's `interrupt(call_id)` on another thread. Thread-safe."""
        with suppress(OSError):
            self._child.interrupt_socket.send(call_id.to_bytes(8))

    def send_kill_signal(self) -> None:
        """Kill the child, so that the call in progress raises `DeviceLostError`. Thread-safe."""
        self._child.kill()

    def kill(self) -> None:
        """Kill and reap the child, and close the connections."""
        self._child.terminate(0)

    def kill_after_timeout(self, elapsed_seconds: float) -> str:
        """Kill a child that has not responded, and return the error message."""
        self.kill()
        event = f"did not respond within {round(elapsed_seconds, 2):g} s and was killed"
        return self._child.format_failure(event)

    def close(self) -> None:
        """Let the child close its object and exit. Kill it if it does not exit in time."""
        self._finalizer()

    def _create_exit_error(self) -> DeviceLostError:
        """Reap a child that has exited, and return the error that describes the exit."""
        self._child.terminate()
        return DeviceLostError(self._child.format_failure(self._child.describe_exit()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
