"""Captures what drivers print to stderr, and strips C++ source locations from their errors."""

import io
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hal.plugin import create_fork_safe_lock, register_fork_handler

_STDERR = 2
_ANSI_COLORS = re.compile(r"\x1b\[[\d;]*m")
_PREFIX = re.compile(r".*\[[A-Z]:onnxruntime:[^\]]*\] |.*\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SIGNATURE = r"[^()]*\(.*?\)+(?:::<lambda\S*>)?(?: const)? "
_SOURCE_LOCATION = re.compile(rf".*\.(?:cc|cpp|h|mm):\d+ (?:{_SIGNATURE})?(?:.* was false\. )?")
_redirection_lock = create_fork_safe_lock()
_saved_descriptors: list[tuple[int, int]] = []
"""For each redirection in progress: its thread's identifier, and a duplicate of stderr."""


@contextmanager
def capture_stderr() -> Iterator[io.StringIO]:
    """Collect what is written to file descriptor 2.

    If other threads may have written too, every line except ONNX Runtime's log is forwarded.
    """
    log = io.StringIO()
    with _redirection_lock, tempfile.TemporaryFile() as file:
        original = os.dup(_STDERR)
        _saved_descriptors.append((threading.get_ident(), original))
        os.dup2(file.fileno(), _STDERR)
        try:
            yield log
        finally:
            os.dup2(original, _STDERR)
            _saved_descriptors.pop()
            file.seek(0)
            with open(original, "wb") as stderr:
                for line in file:
                    if threading.active_count() > 1 and b":onnxruntime:" not in line:
                        stderr.write(line)
                    log.write(line.decode(errors="replace"))


def _restore_stderr(_owner: object) -> None:
    """In a forked child, undo the redirections of a thread that does not exist there."""
    while _saved_descriptors and _saved_descriptors[-1][0] != threading.get_ident():
        _, descriptor = _saved_descriptors.pop()
        os.dup2(descriptor, _STDERR)
        os.close(descriptor)


register_fork_handler(_redirection_lock, _restore_stderr)


def format_error(message: object) -> str:
    """Return an error or log of ONNX Runtime on one line, without its C++ source locations."""
    lines = _ANSI_COLORS.sub("", str(message)).splitlines()
    shortened = (_SOURCE_LOCATION.sub("", _PREFIX.sub("", line)).strip() for line in lines)
    return " ".join(filter(None, shortened))
