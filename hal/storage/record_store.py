"""Small key-value records in the cache directory.

A record is written atomically and has a checksum. Corruption, a full disk or a read-only directory
makes it a cache miss, never a wrong value.
"""

import hashlib
import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import platformdirs
import xxhash
from pydantic import BaseModel, ValidationError

from hal.errors import OptionError
from hal.storage.atomic_write import write_atomically
from hal.storage.hashing import compute_digest, format_file_identity

RecordT = TypeVar("RecordT", bound=BaseModel)

_CLOCK_TICK_NS = 11_000_000  # file times follow the kernel's clock, which ticks at 100 Hz or more
_MIN_MEMOIZED_BYTES = 1 << 20


class RecordStore:
    """The directory that a `cache` option selects. With False, every read misses."""

    def __init__(self, option: bool | str | os.PathLike[str] = True) -> None:
        self.directory: Path | None = None
        if not isinstance(option, bool | str | os.PathLike):
            raise OptionError(
                f"bad option 'cache': expected True, False or a directory; got {option!r}"
            )
        if option is True:
            option = os.environ.get("HAL_CACHE_DIR") or platformdirs.user_cache_dir("nnhal")
        if not isinstance(option, bool):
            self.directory = Path(os.path.abspath(os.path.expanduser(option)))

    def get_entry_path(self, name: str, *, create: bool = False) -> Path | None:
        """Return the path of the cache's entry `name`, which `create` makes as a directory.

        Returns None if the cache is disabled, inaccessible or writable by other users. All entries
        are under one subdirectory, so eviction never deletes a user's files.
        """
        if self.directory is None:
            return None
        root = self.directory / "nnhal-1"
        try:
            if create:
                for directory in (self.directory, root, root / name):
                    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = root.stat()
        except OSError:
            return None
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH):
            return None
        return root / name

    def read(self, key: str) -> bytes | None:
        """Return the record under `key`, or None if it is missing or corrupt."""
        if directory := self.get_entry_path("records"):
            with suppress(OSError):
                checksum, _, data = (directory / compute_digest(key)).read_bytes().partition(b"\n")
                if checksum == compute_digest(key, data).encode():
                    return data
        return None

    def read_json(self, record_type: type[RecordT], key: str) -> RecordT | None:
        """Parse the record under `key` as `record_type`. Returns None if missing or invalid."""
        with suppress(ValidationError):
            return record_type.model_validate_json(data) if (data := self.read(key)) else None
        return None

    def write(self, key: str, data: bytes | BaseModel) -> bool:
        """Store a record, and return whether that succeeded."""
        if isinstance(data, BaseModel):
            data = data.model_dump_json().encode()
        if directory := self.get_entry_path("records", create=True):
            with suppress(OSError):
                with write_atomically(directory / compute_digest(key)) as temporary_path:
                    temporary_path.write_bytes(compute_digest(key, data).encode() + b"\n" + data)
                return True
        return False

    def compute_file_digest(self, path: Path, *, memoize: bool = True) -> str:
        """Hash a file's content. With `memoize`, a large file is read once until it changes."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            key = f"file {path} {format_file_identity(status)}"
            is_memoizable = status.st_size > _MIN_MEMOIZED_BYTES and _is_ctime_final(status)
            if is_memoizable and (cached_digest := self.read(key)):
                return cached_digest.decode()
            digest: str = hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()
        if is_memoizable and memoize:
            self.write(key, digest.encode())
        return digest


def _is_ctime_final(status: os.stat_result) -> bool:
    """Return whether the clock has ticked since ctime, so that a later write would change it."""
    if os.name == "nt":  # on Windows, ctime is the creation time
        return False
    tick_ns = 2_000_000_000 if status.st_ctime_ns % 1_000_000_000 == 0 else _CLOCK_TICK_NS
    return time.time_ns() - status.st_ctime_ns > tick_ns
