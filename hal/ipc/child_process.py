"""Spawns and terminates a worker's process, and captures its stderr."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hal.fork import register_fork_handler
from hal.interrupt_safety import InterruptSafeCondition, start_thread
from hal.ipc.channel import Channel
from hal.plugin.tensor import create_anonymous_file

_EXIT_TIMEOUT_SECONDS = 2.0
_STDERR_TIMEOUT_SECONDS = 0.5
_STDERR_TAIL_BYTES = 1 << 16
_MAX_QUOTED_CHARACTERS = 2000
_CRASH_DUMP_MARKER = "Fatal Python error"


class ChildProcess:
    """A process that runs `hal.ipc.worker_main`, with the parent's ends of its connections."""

    def __init__(self, env: Mapping[str, str], quiet: bool) -> None:
        connection, child_connection = socket.socketpair()
        self.interrupt_socket, child_interrupt_socket = socket.socketpair()
        self.interrupt_socket.setblocking(False)
        memory_file = create_anonymous_file()
        self.channel = Channel(connection, memory_file)
        self.is_killed = self.is_disconnected = False
        self._parent_pid = os.getpid()
        self._stderr_tail = b""
        self._stderr_closed = InterruptSafeCondition()
        with child_connection, child_interrupt_socket:
            inherited = child_connection, child_interrupt_socket, memory_file
            self.process = _spawn_process([file.fileno() for file in inherited], env, quiet)
        register_fork_handler(self, ChildProcess._detach_after_fork)
        self._stderr_reader = threading.Thread(
            target=self._read_stderr, args=(quiet,), name="hal-stderr", daemon=True
        )
        start_thread(self._stderr_reader)

    def kill(self) -> None:
        """Send SIGKILL to the process group, which includes a driver's subprocesses."""
        if self.is_killed:  # the PID may have been reused
            return
        self.is_killed = True
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()

    def terminate(self, timeout: float = _EXIT_TIMEOUT_SECONDS) -> None:
        """Close the channel, wait `timeout` for the process to exit, then kill and reap it."""
        if os.getpid() != self._parent_pid:  # an earlier fork handler has dropped the worker
            self._detach_after_fork()
        if self.is_disconnected:
            return
        self.channel.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # a process can be stuck in a kernel driver
            self.process.wait(_EXIT_TIMEOUT_SECONDS)
        self._disconnect()
        if threading.current_thread() is not self._stderr_reader and (pipe := self.process.stderr):
            self._stderr_closed.wait_until(lambda: pipe.closed, _STDERR_TIMEOUT_SECONDS)

    def describe_exit(self) -> str:
        """Return the exit status or the fatal signal of the terminated process, for a message."""
        code = self.process.returncode or 0
        if code >= 0:
            return f"exited with status {code}"
        name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
        return f"was terminated by {name} ({signal.strsignal(-code)})"

    def format_failure(self, event: str) -> str:
        """Return an error message for `event` that quotes the end of the process's stderr."""
        stderr = self._stderr_tail.decode(errors="replace")
        output, marker, dump = stderr.partition(_CRASH_DUMP_MARKER)
        # Quote the driver's last output, then the start of the dump: its innermost frames.
        excerpt = output[-_MAX_QUOTED_CHARACTERS:] + marker + dump[:_MAX_QUOTED_CHARACTERS]
        lines = excerpt.strip().splitlines()
        suffix = ". Its stderr ends:" if lines else ""
        return "\n    ".join([f"the child process {event}{suffix}", *lines])

    def _read_stderr(self, quiet: bool) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as pipe:
            while chunk := pipe.read(4096):
                self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_TAIL_BYTES:]
                if not quiet:
                    with suppress(OSError, ValueError, AttributeError):  # stderr may be closed
                        sys.stderr.write(chunk.decode(errors="replace"))
        self._stderr_closed.notify_all()

    def _disconnect(self) -> None:
        self.is_killed = self.is_disconnected = True
        self.channel.close()
        self.interrupt_socket.close()
        assert self.process.stdin is not None
        self.process.stdin.close()

    def _detach_after_fork(self) -> None:
        """Close the inherited pipes, which would keep the process alive after its parent exits."""
        self._disconnect()
        self.process.returncode = 0  # only the parent can reap it


def _spawn_process(
    handles: list[int], env: Mapping[str, str], quiet: bool
) -> subprocess.Popen[bytes]:
    """Start the worker with `handles`: two sockets, then the shared memory's file descriptor."""
    platform_options: dict[str, Any]
    if sys.platform == "win32":
        import msvcrt

        handles[2] = msvcrt.get_osfhandle(handles[2])
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        startup_info = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        platform_options = {"startupinfo": startup_info}
    else:
        # A separate process group does not receive the terminal's Ctrl-C. Neither does a separate
        # session, but Linux would schedule that independently of the parent's niceness.
        platform_options = {"pass_fds": handles, "process_group": 0}
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    python = [sys.executable, "-P", "-u", "-X", "faulthandler"]
    return subprocess.Popen(
        [*python, "-m", "hal.ipc.worker_main", *map(str, handles)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL if quiet else None,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": python_path, **env},
        **platform_options,
    )
