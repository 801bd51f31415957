"""Makes Ctrl-C terminate the process even while the main thread is in native code.

Python raises `KeyboardInterrupt` only between bytecodes, so a long kernel or compilation defers it
indefinitely. The interpreter's C handler does write to the wakeup descriptor at once.
"""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

INTERRUPTED_STATUS = 130
_UNWIND_TIMEOUT_SECONDS = 2.0
_CLEANUP_TIMEOUT_SECONDS = 2.0

_interrupt_received = threading.Event()
_interrupt_reported = threading.Event()


def report_interrupt() -> None:
    """Print the message for Ctrl-C."""
    _interrupt_reported.set()
    print("\nInterrupted", file=sys.stderr, flush=True)


@contextmanager
def watch_interrupts() -> Iterator[None]:
    """After a SIGINT, exit with `INTERRUPTED_STATUS`: by force if the block does not unwind."""
    reader, writer = socket.socketpair()  # On Windows, the wakeup descriptor must be a socket.
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_watch_signals, args=(reader,), name="hal-sigint", daemon=True).start()
    try:
        yield
    finally:
        if _interrupt_received.is_set():  # A library may have converted the KeyboardInterrupt.
            sys.exit(INTERRUPTED_STATUS)


def _watch_signals(reader: socket.socket) -> None:
    while (data := reader.recv(64)) and signal.SIGINT not in data:
        pass
    if not data:
        return
    _interrupt_received.set()
    time.sleep(_UNWIND_TIMEOUT_SECONDS)
    # A normal exit would wait for the main thread. The exit handlers delete temporary directories
    # and stop worker processes, but may block too, so they get a thread and a timeout.
    cleanup_thread = threading.Thread(target=_run_exit_handlers, daemon=True)
    with suppress(RuntimeError):  # Threads cannot start once the interpreter is shutting down.
        cleanup_thread.start()
        cleanup_thread.join(_CLEANUP_TIMEOUT_SECONDS)
    os._exit(INTERRUPTED_STATUS)


def _run_exit_handlers() -> None:
    with suppress(OSError):  # The same Ctrl-C may have ended the reader of stderr.
        if not _interrupt_reported.is_set():
            report_interrupt()
    atexit._run_exitfuncs()
