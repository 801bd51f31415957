"""Records the devices that a cached decision was based on, and detects when they have changed."""

from __future__ import annotations

from collections.abc import Iterable

from hal.artifacts.environment import compute_system_digest
from hal.artifacts.manifest import compute_device_digest
from hal.descriptors import FrozenModel
from hal.planning.candidates import BackendId, Candidates
from hal.plugin.backend import PluginHandle
from hal.registry.discovery import find_backend, get_backends_by_name, list_plugins
from hal.registry.loading import RegisteredPlugin
from hal.storage.hashing import compute_digest
from hal.storage.record_store import RecordStore


class DeviceSnapshot(FrozenModel):
    """The state of every plugin that could have contributed a backend to a plan or a selection."""

    device_digests: dict[str, str] = {}
    """A hash of each plugin's devices, by plugin name."""
    failed_plugins: tuple[str, ...] = ()
    offline_backends: tuple[BackendId, ...] = ()
    system_digest: str = ""

    @classmethod
    def capture(cls, candidates: Candidates) -> DeviceSnapshot:
        """Record the plugins of `candidates`, or all plugins for automatic selection."""
        named_plugins = [backend.plugin for backend in candidates.backends]
        plugins = list_plugins() if candidates.automatic else named_plugins
        return cls(
            device_digests={plugin.name: _compute_devices_digest(plugin) for plugin in plugins},
            failed_plugins=tuple(plugin.name for plugin in plugins if plugin.error),
            offline_backends=candidates.get_ids(candidates.offline),
            system_digest=compute_system_digest(),
        )

    def is_current(self, store: RecordStore) -> bool:
        """Return whether no device has changed, and no offline or failed backend has recovered.

        Opening a plugin can take longer than the rest of a warm start. So an installed plugin that
        worked is compared only if it is already open, or once after the system digest has changed.
        """
        if find_available_backend(self.offline_backends):
            return False
        system_digest = compute_system_digest()
        record_key = f"devices compared {system_digest} {self!r}"
        system_changed = system_digest != self.system_digest and not store.read(record_key)
        for plugin in {plugin.name: plugin for plugin in list_plugins()}.values():
            has_failed = plugin.name in self.failed_plugins
            if has_failed and plugin.get_backends():
                # The failure may have been a duplicate name. This call detects that again, and sets
                # `plugin.error`.
                get_backends_by_name()
            is_loaded = plugin.is_open or isinstance(plugin, RegisteredPlugin)
            expected = self.device_digests.get(plugin.name)
            must_compare = expected and (system_changed or has_failed or is_loaded)
            if must_compare and _compute_devices_digest(plugin) != expected:
                return False
        if system_changed:
            store.write(record_key, b"unchanged")
        return True


def find_available_backend(backend_ids: Iterable[BackendId]) -> str | None:
    """Return the name of the first of these backends that exists and is not offline."""
    backends = (find_backend(*backend_id) for backend_id in backend_ids)
    return next((b.name for b in backends if b and b.status != "offline"), None)


def _compute_devices_digest(plugin: PluginHandle) -> str:
    return compute_digest(
        *(f"{backend.name} {compute_device_digest(backend)}" for backend in plugin.get_backends())
    )
