"""The directories that hold compiled artifacts, with their lifetimes and locks.

Each compilation gets a directory with a new random name, and nothing in it changes afterwards, so
engines may memory-map its files. A directory becomes a cache entry when a record that names it is
written. Each open model holds a shared lock on it, which exempts it from eviction.
"""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
_WINDOWS_LOCK_FILE = "lock"


class ArtifactDirectory:
    """A directory that is removed by `close` or at process exit, unless it is persistent."""

    def __init__(
        self, path: Path, *, is_persistent: bool = False, parent: ArtifactDirectory | None = None
    ) -> None:
        self.path = path
        self.is_persistent = is_persistent
        self._remove = None
        if not is_persistent:
            self._remove = weakref.finalize(self, _remove_directory, path, os.getpid(), parent)
        self._unlock: weakref.finalize[[int], ArtifactDirectory] | None = None
        self._file_names: tuple[str, ...] = ()

    def pin(self, file_names: Iterable[str]) -> None:
        """Exempt this cache directory, which holds `file_names`, from eviction until `close`.

        Raises `BlockingIOError` if it is being evicted.
        """
        self._file_names = tuple(file_names)
        if (descriptor := try_lock_directory(self.path, shared=True)) is not None:
            self._unlock = weakref.finalize(self, os.close, descriptor)

    def is_intact(self) -> bool:
        """Whether its files still exist. Users and cleanup jobs delete them despite the lock."""
        return self.path.is_dir() and all((self.path / n).exists() for n in self._file_names)

    def persist(self) -> None:
        """Cancel the directory's removal, because the cache or a parent directory now owns it."""
        self.is_persistent = True
        if self._remove:
            self._remove.detach()

    def close(self) -> None:
        """Release its lock, and remove it unless it is persistent."""
        if self._unlock:
            self._unlock()
        if self._remove:
            self._remove()

    def list_files(self) -> dict[str, Path]:
        """Return its files, by relative path."""
        paths = (path for path in sorted(self.path.rglob("*")) if path.is_file())
        return {path.relative_to(self.path).as_posix(): path for path in paths}

    def is_out_of_space(self, error: BaseException) -> bool:
        """Whether `error` was caused by a full file system. Engines seldom report that cause."""
        if getattr(error, "errno", None) in _NO_SPACE_ERRNOS:
            return True
        try:
            (self.path / "probe").write_bytes(bytes(1 << 16))
        except OSError:
            return True
        return False


_process_directories: weakref.WeakValueDictionary[tuple[int, str], ArtifactDirectory] = (
    weakref.WeakValueDictionary()
)
"""The parent of a process's temporary directories while it has any, by process id and root."""


def _remove_directory(path: Path, owner_pid: int, parent: ArtifactDirectory | None) -> None:
    """Remove `path` if this process is `owner_pid`.

    `parent` is an argument only so that the finalizer keeps it alive until this has run.
    """
    if os.getpid() == owner_pid:  # a forked child must not remove its parent's files
        shutil.rmtree(path, ignore_errors=True)


def iter_temporary_directories() -> Iterator[ArtifactDirectory]:
    """Create a private directory outside the cache on each writable temporary file system."""
    for root in (None, "/dev/shm"):
        try:
            parent = _get_process_directory(root or tempfile.gettempdir())
            path = Path(tempfile.mkdtemp(dir=parent.path))
        except OSError:
            continue
        yield ArtifactDirectory(path, parent=parent)


def _get_process_directory(root: str) -> ArtifactDirectory:
    """Return this process's directory under `root`, and create it if necessary.

    It is locked while the process lives, which distinguishes it from that of a killed process.
    """
    directory = _process_directories.get((os.getpid(), root))
    if directory is None or not directory.path.is_dir():
        _remove_orphaned_directories(root)
        path = Path(root, f"nnhal-{uuid.uuid4().hex}")
        path.mkdir(mode=0o700)
        directory = ArtifactDirectory(path)
        with suppress(OSError):  # no other process can lock it either
            weakref.finalize(directory, os.close, _lock_process_directory(path))
        _process_directories[os.getpid(), root] = directory
    return directory


@cache
def _remove_orphaned_directories(root: str) -> None:
    for path in Path(root).glob("nnhal-" + "[0-9a-f]" * 32):
        with suppress(OSError), ExitStack() as stack:
            # An empty directory may be so new that its owner has not locked it yet.
            if sys.platform == "win32":
                if os.listdir(path):
                    (path / _WINDOWS_LOCK_FILE).unlink(missing_ok=True)  # fails while it is open
                    shutil.rmtree(path)
            else:
                stack.callback(os.close, descriptor := _lock_directory(path, blocking=False))
                if os.fstat(descriptor).st_uid == os.getuid() and os.listdir(descriptor):
                    shutil.rmtree(path)


def _lock_process_directory(path: Path) -> int:
    """Return a descriptor that protects `path` from `_remove_orphaned_directories` while open."""
    if sys.platform == "win32":
        return os.open(path / _WINDOWS_LOCK_FILE, os.O_CREAT | os.O_WRONLY)
    return _lock_directory(path, blocking=True)


def try_lock_directory(path: Path, *, shared: bool) -> int | None:
    """Return a descriptor that holds the lock, or None if `path` does not support locking.

    Raises `BlockingIOError` if a conflicting lock is held.
    """
    try:
        return _lock_directory(path, blocking=False, shared=shared)
    except BlockingIOError:
        raise
    except OSError:
        return None


def _lock_directory(path: Path, *, blocking: bool, shared: bool = False) -> int:
    """Return a descriptor that holds the lock. Importing filelock would slow a warm start."""
    if sys.platform == "win32":
        raise OSError("Windows cannot lock a directory")
    import fcntl

    with ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor := os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, mode | (0 if blocking else fcntl.LOCK_NB))
        cleanup.pop_all()
    return descriptor
