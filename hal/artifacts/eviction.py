"""Keeps the compile cache within its size limit by evicting the least recently used entries."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from hal.artifacts.directory import ArtifactDirectory, try_lock_directory
from hal.errors import OptionError
from hal.storage.record_store import RecordStore

_DEFAULT_SIZE_LIMIT = "10GB"
_MAX_RECORD_AGE_SECONDS = 90 * 24 * 3600
_RESCAN_INTERVAL_SECONDS = 24 * 3600
_LOW_WATER_RATIO = 0.9
"""Eviction stops at this share of the limit, so that a full cache is not scanned on each write."""
_USAGE_LOG = "usage"


@contextmanager
def create_cache_directory(store: RecordStore) -> Iterator[ArtifactDirectory | None]:
    """Create a directory in the cache that no process evicts during the block.

    Yields None if the cache is not writable.
    """
    import filelock  # slow to import, and a cache hit writes nothing

    directory = None
    with ExitStack() as stack:
        if area := store.get_entry_path("artifacts", create=True):
            path = area / uuid.uuid4().hex
            with suppress(OSError, NotImplementedError):
                stack.callback(_try_delete, lock_path := path.with_suffix(".lock"))
                stack.enter_context(filelock.FileLock(lock_path, timeout=5))
                path.mkdir(mode=0o700)
                directory = ArtifactDirectory(path)
        yield directory


def get_size_limit() -> int:
    """Return the cache's size limit in bytes: `HAL_CACHE_LIMIT`, or 10 GB."""
    limit = os.environ.get("HAL_CACHE_LIMIT") or _DEFAULT_SIZE_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(limit))
    except ValidationError as error:
        raise OptionError(f"HAL_CACHE_LIMIT is {limit!r}; set a size such as 2GB") from error


def compute_disk_usage(path: Path | str) -> int:
    """Return the size in bytes of a file or directory. A file deleted meanwhile counts as 0."""
    try:
        with os.scandir(path) as entries:
            return sum(compute_disk_usage(entry.path) for entry in entries)
    except NotADirectoryError:
        with suppress(OSError):
            status = os.stat(path)
            return status.st_size // max(status.st_nlink, 1)  # hard links share their bytes
    except OSError:
        pass
    return 0


def list_cache_items(store: RecordStore, area: str) -> list[tuple[float, int, Path]]:
    """Return the time of last use, the size and the path of each item in `area` of the cache."""
    items = []
    with suppress(OSError):
        for path in directory.iterdir() if (directory := store.get_entry_path(area)) else ():
            with suppress(OSError):
                items.append((path.stat().st_mtime, compute_disk_usage(path), path))
    return items


def record_usage(store: RecordStore, added_bytes: int, limit: int) -> None:
    """Count `added_bytes` toward the cache's size, and prune if that may exceed `limit`.

    The usage log spares each write a scan of the cache. Each line holds a byte count and, if it is
    the result of a scan, that scan's time. Processes only append to it, so it needs no lock.
    """
    if log_path := store.get_entry_path(_USAGE_LOG):
        with suppress(OSError, ValueError):
            _append_usage(log_path, added_bytes, scan_time=0)
            numbers = list(map(int, log_path.read_bytes().split()))
            scan_age = time.time() - max(numbers[1::2], default=0)
            if sum(numbers[::2]) <= limit and 0 <= scan_age < _RESCAN_INTERVAL_SECONDS:
                return
    prune_cache(store, limit)


def prune_cache(store: RecordStore, limit: int) -> None:
    """Remove incomplete entries, then the least recently used items until `limit` holds.

    Directories that are being written, or that an open model uses, are skipped.
    """
    import filelock

    if log_path := store.get_entry_path(_USAGE_LOG):
        _try_delete(log_path)
    artifacts = list_cache_items(store, "artifacts")
    locked_paths = set()
    for lock_path in (path for _, _, path in artifacts if path.suffix == ".lock"):
        try:
            with filelock.FileLock(lock_path, timeout=0):
                _try_delete(lock_path.with_suffix(""))
            _try_delete(lock_path)
        except (OSError, NotImplementedError):  # its writer is alive, and holds the lock
            locked_paths |= {lock_path, lock_path.with_suffix("")}
    # Records are small and have no time of last use, so they are evicted last.
    items = sorted(item for item in artifacts if item[2].exists())
    items += sorted(list_cache_items(store, "records"))
    total_bytes, pinned_bytes = sum(size for _, size, _ in items), 0
    target_bytes = limit * _LOW_WATER_RATIO if total_bytes > limit else limit
    for last_use, size, path in items:
        is_record = path.is_file()
        is_expired = is_record and last_use < time.time() - _MAX_RECORD_AGE_SECONDS
        # Deleting records cannot compensate for pinned artifacts, and would orphan them.
        is_over_limit = total_bytes - (pinned_bytes if is_record else 0) > target_bytes
        if path not in locked_paths and (is_over_limit or is_expired or not limit):
            if _try_delete(path):
                total_bytes -= size
            else:
                pinned_bytes += size
    if log_path and limit:
        with suppress(OSError):
            _append_usage(log_path, total_bytes, scan_time=int(time.time()))


def _append_usage(log_path: Path, byte_count: int, scan_time: int) -> None:
    with log_path.open("ab") as log:
        log.write(f"{byte_count} {scan_time}\n".encode())


def _try_delete(path: Path) -> bool:
    """Delete a file or directory. Return False if an open model has pinned it."""
    if path.is_dir():
        try:
            descriptor = try_lock_directory(path, shared=False)
        except BlockingIOError:
            return False
        shutil.rmtree(path, ignore_errors=True)
        if descriptor is not None:
            os.close(descriptor)
    with suppress(OSError):
        path.unlink()
    return True
