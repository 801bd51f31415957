"""The compile cache: finds and stores builds by a key that covers all of their inputs."""

from __future__ import annotations

import os
from contextlib import suppress

from hal.artifacts.device_snapshot import DeviceSnapshot
from hal.artifacts.directory import ArtifactDirectory
from hal.artifacts.environment import compute_environment_digest
from hal.artifacts.manifest import Build, Manifest
from hal.descriptors import FrozenModel
from hal.formats.loading import compute_core_fingerprint
from hal.graph.model import Model
from hal.options import Options
from hal.planning.candidates import BackendOrder
from hal.planning.plan import Shapes
from hal.registry.discovery import list_plugins
from hal.storage.hashing import compute_digest
from hal.storage.record_store import RecordStore

RUN_TIME_OPTIONS = {"cache", "priority", "isolate", "max_batch", "compile_timeout"}
"""The options that change neither the plan nor the artifacts."""


class _CacheEntry(FrozenModel):
    manifest: Manifest
    directory_name: str
    file_digests: dict[str, str]
    snapshot: DeviceSnapshot


def compute_cache_key(
    model: Model, options: Options, shapes: Shapes, backend_order: BackendOrder | None = None
) -> str:
    """Hash the arguments, the code of the core and the plugins, and the environment.

    This imports no plugin. Only an open plugin knows its devices, so each record has a
    `DeviceSnapshot` for those.
    """
    return compute_digest(
        model.digest,
        repr(options.model_dump(exclude=RUN_TIME_OPTIONS)),
        repr(sorted(shapes.items())),
        repr(backend_order),
        compute_core_fingerprint(),
        compute_environment_digest(),
        *(plugin.fingerprint for plugin in list_plugins()),
    )


def find_build(store: RecordStore, key: str) -> Build | None:
    """Return the build under `key`, if its files are intact and the devices are unchanged."""
    entry, area = store.read_json(_CacheEntry, f"build {key}"), store.get_entry_path("artifacts")
    if entry is None or area is None:
        return None
    if entry.manifest.find_incompatibility() or not entry.snapshot.is_current(store):
        return None
    directory = ArtifactDirectory(area / entry.directory_name, is_persistent=True)
    with suppress(OSError):
        directory.pin(entry.file_digests)
        digests = entry.file_digests.items()
        if all(
            store.compute_file_digest(directory.path / name) == digest for name, digest in digests
        ):
            with suppress(OSError):
                os.utime(directory.path)  # eviction sorts by modification time
            return Build(entry.manifest, directory)
    directory.close()
    return None


def write_cache_entry(store: RecordStore, key: str, build: Build, snapshot: DeviceSnapshot) -> int:
    """Try to make `build`, whose directory is in the cache, the entry under `key`.

    Returns the size of the entry's record in bytes, or 0 if it could not be written.
    """
    directory = build.directory
    try:
        paths = directory.list_files()
        directory.pin(paths)
        file_digests = {name: store.compute_file_digest(path) for name, path in paths.items()}
    except OSError:
        return 0
    entry = _CacheEntry(
        manifest=build.manifest,
        directory_name=directory.path.name,
        file_digests=file_digests,
        snapshot=snapshot,
    )
    record = entry.model_dump_json().encode()
    if not store.write(f"build {key}", record):
        return 0
    directory.persist()
    return len(record)


def record_static_shapes_required(store: RecordStore, key: str, snapshot: DeviceSnapshot) -> None:
    """Record that planning for `key` gave `StaticShapesRequired`, so a warm start can skip it."""
    store.write(f"static shapes required {key}", snapshot)


def requires_static_shapes(store: RecordStore, key: str) -> bool:
    """Return whether `record_static_shapes_required` was called for `key` and these devices."""
    snapshot = store.read_json(DeviceSnapshot, f"static shapes required {key}")
    return snapshot is not None and snapshot.is_current(store)
