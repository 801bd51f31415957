"""Writes a build to the first file system that has space, and adds it to the compile cache."""

import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

from hal.artifacts.compile_cache import write_cache_entry
from hal.artifacts.device_snapshot import DeviceSnapshot
from hal.artifacts.directory import ArtifactDirectory, iter_temporary_directories
from hal.artifacts.eviction import (
    compute_disk_usage,
    create_cache_directory,
    get_size_limit,
    record_usage,
)
from hal.artifacts.manifest import Build, CompileError, Manifest
from hal.compilation.request import CompileRequest
from hal.errors import BackendError

T = TypeVar("T")

MIN_CACHED_COMPILE_SECONDS = 0.05
"""An in-memory model that compiles faster than this is not cached."""


def write_build(
    request: CompileRequest,
    write_artifacts: Callable[[Path], Manifest],
    load: Callable[[Build], T],
    *,
    cache_key: str,
    snapshot: DeviceSnapshot,
    start_time: float = 0.0,
) -> T:
    """Call `write_artifacts` on a new directory, and return `load(build)`.

    A build that loads is cached under `cache_key`, unless that is empty. `start_time` is the
    `time.perf_counter` at which its compilation began.
    """
    size_limit, errors = get_size_limit(), []
    with create_cache_directory(request.store) if cache_key else nullcontext() as cache_directory:
        for directory in chain(filter(None, [cache_directory]), iter_temporary_directories()):
            try:
                build = Build(write_artifacts(directory.path), directory)
                if directory is cache_directory and not (
                    _should_cache(request, start_time)
                    and compute_disk_usage(directory.path) < size_limit
                ):
                    build = Build(build.manifest, _move_to_temporary_directory(directory))
                result = load(build)
            except (CompileError, OSError) as error:
                is_full = directory.is_out_of_space(error.__cause__ or error)
                directory.close()
                if not is_full:
                    raise
                errors.append(f"no space in {directory.path.parent}: {error}")
                continue
            if build.directory is cache_directory and (
                record_size := write_cache_entry(request.store, cache_key, build, snapshot)
            ):
                entry_size = record_size + compute_disk_usage(directory.path)
                record_usage(request.store, entry_size, size_limit)
            return result
    cause = "; ".join(errors) or "no temporary directory is writable"
    raise BackendError(f"cannot write compiled artifacts: {cause}")


def _should_cache(request: CompileRequest, start_time: float) -> bool:
    """A cache hit is always worthwhile where it saves a new process from importing onnx."""
    is_slow = time.perf_counter() - start_time > MIN_CACHED_COMPILE_SECONDS
    return is_slow or request.options.isolate or request.model.source is not None


def _move_to_temporary_directory(directory: ArtifactDirectory) -> ArtifactDirectory:
    for target in iter_temporary_directories():
        with suppress(OSError):
            shutil.copytree(directory.path, target.path, dirs_exist_ok=True)
            directory.close()
            return target
    return directory
