"""Replaces a file in one step, so that a failed write leaves the old content."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    A symbolic link stays a link, and a file keeps its permissions. A device, a pipe, or the file
    that this process's output is redirected to (`/dev/stdout >> log`) is written, not replaced.
    """
    if path.exists() and ((descriptor := _find_output_descriptor(path)) or not path.is_file()):
        with (
            open(descriptor or path, "wb", closefd=not descriptor) as destination,
            tempfile.TemporaryDirectory() as directory,
        ):
            yield (temporary_path := Path(directory, "output"))  # writers need a seekable file
            with temporary_path.open("rb") as source:
                shutil.copyfileobj(source, destination)
        return
    target_path = Path(os.path.realpath(path))
    temporary_path = target_path.parent / f".{uuid.uuid4().hex}.part"
    try:
        if target_path.exists():  # its permissions may be restrictive
            temporary_path.touch(mode=0o600)
        yield temporary_path
        with suppress(FileNotFoundError):
            temporary_path.chmod(stat.S_IMODE(target_path.stat().st_mode))
        os.replace(temporary_path, target_path)
    except OSError as error:
        if str(error.filename) != str(temporary_path):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error  # names the caller's path
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _find_output_descriptor(path: Path) -> int | None:
    """Return the descriptor of standard output or standard error, if it refers to `path`."""
    for descriptor in (1, 2):
        with suppress(OSError):  # a daemon may have closed it
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return None
