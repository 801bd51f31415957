"""Digests of strings, buffers and source trees."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import xxhash


def compute_digest(*parts: Any) -> str:
    """Return a 128-bit hash of a sequence of strings and buffers."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(xxhash.xxh3_128_digest(part.encode() if isinstance(part, str) else part))
    return hasher.hexdigest()


def compute_content_digest(data: Any) -> str:
    """Hash a buffer. The result equals `RecordStore.compute_file_digest` of the same bytes."""
    return xxhash.xxh3_128_hexdigest(data)


@cache
def compute_source_digest(path: Path) -> str:
    """Return a hash that changes when the file `path`, or any file under that directory, does."""
    format_status = (
        _format_size_and_mtime if "site-packages" in path.parts else format_file_identity
    )
    if path.is_file():
        return compute_digest(str(path), format_status(path.stat()))
    return compute_digest(str(path), _format_tree(str(path), format_status))


def format_file_identity(status: os.stat_result) -> str:
    """Return a string that changes whenever the file does. `cp -p` keeps mtime, but not ctime."""
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return str(fields)


def _format_size_and_mtime(status: os.stat_result) -> str:
    """Format a file's size and modification time for a hash.

    Python validates bytecode by these two fields, which survive in a container image.
    """
    return f"{status.st_size} {int(status.st_mtime)}"


def _format_tree(directory: str, format_status: Callable[[os.stat_result], str]) -> str:
    """List each file under `directory` with its status. Every start runs this, hence scandir."""
    lines = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name[0] == "." or entry.name == "__pycache__":
                continue
            if entry.is_dir(follow_symlinks=False):
                lines.append(_format_tree(entry.path, format_status))
            elif entry.is_file():
                lines.append(f"{entry.name} {format_status(entry.stat())}")
    return " ".join(sorted(lines))
