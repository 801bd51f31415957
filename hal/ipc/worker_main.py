"""The entry point of a `Worker`'s child process."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hal.errors import BackendError, HalWarning
from hal.ipc.channel import Channel
from hal.registry.plugin_serialization import add_plugins


class _CallServer:
    """Dispatches calls to `target`: itself at first, and then the object from `create_target`."""

    add_plugins = staticmethod(add_plugins)

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.target: Any = self
        self.pending_warnings: list[tuple[type[Warning], str]] = []

    def create_target(self, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.target = factory(*arguments)

    def serve_calls(self) -> None:
        with suppress(EOFError, ConnectionError):
            while self.channel.poll(None):
                self.handle_call()
        if hasattr(self.target, "close"):
            self.target.close()

    def handle_call(self) -> None:
        try:
            method, arguments = self.channel.receive()
            self.channel.send(
                (getattr(self.target, method)(*arguments), None, self.pending_warnings)
            )
        except Exception as error:
            self.channel.send(
                (_to_portable_error(error), traceback.format_exc(), self.pending_warnings)
            )
        self.pending_warnings = []

    def record_warning(self, message: Warning | str, category: type[Warning], *_: Any) -> None:
        """Record it under a base class that the parent can unpickle without importing a driver."""
        base_classes = (c for c in category.__mro__ if c.__module__ in ("builtins", "hal.errors"))
        self.pending_warnings.append((next(base_classes), str(message)))

    def forward_interrupts(self, interrupt_socket: socket.socket) -> None:
        """Forward interrupts to the target, and exit when the parent closes the socket."""
        with suppress(OSError), interrupt_socket.makefile("rb") as stream:
            while call_id := stream.read(8):
                with suppress(Exception):
                    self.target.interrupt(int.from_bytes(call_id))
        os._exit(1)


def _to_portable_error(error: Exception) -> Exception:
    """Return `error`, or a `BackendError` if unpickling it would fail or import a driver."""
    if type(error).__module__.partition(".")[0] in ("builtins", "hal"):
        with suppress(Exception):
            pickle.loads(pickle.dumps(error))
            return error
    return BackendError(f"{type(error).__name__}: {error}")


def _set_parent_death_signal() -> None:
    """Make Linux kill this process group when the parent's end of stdin closes.

    This works while a hung driver holds the GIL. PR_SET_PDEATHSIG would too, but it fires as soon
    as the parent's spawning thread exits.
    """
    parent_pipe = os.dup(0)
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    """Serve calls on the inherited handles that are passed as command-line arguments."""
    _set_parent_death_signal()
    channel_handle, interrupt_handle, memory_handle = map(int, sys.argv[1:])
    if sys.platform == "win32":
        import msvcrt

        memory_handle = msvcrt.open_osfhandle(memory_handle, os.O_RDWR)
    else:
        for handle in (channel_handle, interrupt_handle, memory_handle):
            os.set_inheritable(handle, False)
    with (
        open(memory_handle, "r+b", buffering=0) as file,
        socket.socket(fileno=channel_handle) as connection,
    ):
        server = _CallServer(Channel(connection, file))
        warnings.simplefilter("always", HalWarning)
        warnings.showwarning = server.record_warning  # type: ignore[assignment]
        arguments = (socket.socket(fileno=interrupt_handle),)
        threading.Thread(target=server.forward_interrupts, args=arguments, daemon=True).start()
        server.serve_calls()


if __name__ == "__main__":
    main()
