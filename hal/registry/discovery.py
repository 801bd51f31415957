"""The plugins of this process, and their backends by name."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Self, get_args

from hal.descriptors import FrozenModel
from hal.errors import HalWarning, OptionError, format_choices, format_names
from hal.fork import create_fork_safe_lock
from hal.plugin.backend import Backend
from hal.plugin.device import DeviceType
from hal.registry.loading import InstalledPlugin, Plugin, RegisteredPlugin
from hal.version import __version__

ENTRY_POINT_GROUP = "nnhal"

_PLUGIN_BY_BACKEND = {
    **{name: name for name in ("cpu", "gpu", "npu_sim")},
    **dict.fromkeys(
        ("coreml", "cuda", "directml", "openvino", "qnn", "tensorrt", "webgpu"), "providers"
    ),
}
"""The plugin that provides each first-party backend, for the installation hint in errors."""

_lock = create_fork_safe_lock()
_plugins: list[Plugin] | None = None


class PluginInfo(FrozenModel, defer_build=True):
    """A plugin as `get_plugins` lists it."""

    name: str
    version: str
    backends: tuple[str, ...]
    error: str | None = None
    """Why it failed to load. It then has no backends, and the other plugins work as usual."""
    no_device: str | None = None
    """Why a plugin that loaded has no device here."""


class Registration:
    """The result of `register`. `close`, or the end of a `with` block, removes the plugin."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def close(self) -> None:
        """Remove the plugin. Models that are already compiled keep working."""
        global _plugins
        with _lock:
            _plugins = [plugin for plugin in list_plugins() if plugin is not self._plugin]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _BuiltInPlugin(InstalledPlugin):
    version = __version__
    fingerprint = "reference"  # the core's own fingerprint covers it


def list_plugins() -> list[Plugin]:
    """Return all plugins, without importing any."""
    global _plugins
    with _lock:
        if _plugins is None:
            plugins: list[Plugin] = [
                _BuiltInPlugin(EntryPoint("reference", "hal.reference", ENTRY_POINT_GROUP))
            ]
            entry_list = entry_points(group=ENTRY_POINT_GROUP)
            # Among duplicate names, the module `hal_<name>` has precedence over other packages.
            for entry in sorted(entry_list, key=lambda e: (e.name, e.module != f"hal_{e.name}")):
                plugins.append(InstalledPlugin(entry))
                if any(other.name == entry.name for other in plugins[:-1]):
                    plugins[-1].error = f"duplicate name: another plugin is called {entry.name!r}"
            _plugins = plugins
        return _plugins


def register(plugin: Any, name: str | None = None) -> Registration:
    """Add a plugin (a module, or any object with hooks) without installing it.

    If it fails to load, this warns, and `get_plugins` lists it with its error.
    """
    global _plugins
    new_plugin = RegisteredPlugin(plugin, name)
    with _lock:
        names = {other.name for other in list_plugins()}
        if name in names or any(other.module is plugin for other in list_plugins()):
            new_plugin.error = f"duplicate name: another plugin is called {new_plugin.name!r}"
        elif new_plugin.name in names:  # two objects of one class
            new_plugin.name += f"-{len(list_plugins())}"
        _plugins = [*list_plugins(), new_plugin]
    if new_plugin.hooks and new_plugin.error:
        warnings.warn(f"plugin {new_plugin.name!r}: {new_plugin.error}", HalWarning, stacklevel=2)
    return Registration(new_plugin)


def find_extensions(hook_name: str) -> list[Plugin]:
    """Return the plugins that implement a hook. This imports every plugin but opens no device."""
    return [plugin for plugin in list_plugins() if plugin.implements(hook_name)]


def get_backends_by_name() -> dict[str, Backend]:
    """Return all backends. A duplicate name goes to the plugin of that name, else to the first."""
    backends: dict[str, Backend] = {}
    for plugin in list_plugins():
        for backend in plugin.get_backends():
            owner = (
                backends.get(backend.name) or _find_in_same_named_plugin(backend.name) or backend
            )
            if owner is not backend:
                plugin.error = (
                    f"duplicate name: the plugin {owner.plugin.name!r} already has "
                    f"a backend called {backend.name!r}"
                )
        backends |= {backend.name: backend for backend in plugin.get_backends()}
    return backends


def _find_in_same_named_plugin(name: str) -> Backend | None:
    """Find the backend `name` in the plugin of the same name, without opening other plugins."""
    stem = name.partition(":")[0].replace("-", "_")
    matching_plugins = (
        plugin for plugin in list_plugins() if plugin.name.replace("-", "_") == stem
    )
    return _find_in_plugins(name, matching_plugins)


def _find_in_plugins(name: str, plugins: Iterable[Plugin]) -> Backend | None:
    return next((b for plugin in plugins for b in plugin.get_backends() if b.name == name), None)


def find_backend(plugin_name: str, name: str) -> Backend | None:
    """Return a plugin's backend, or None if it is absent, without opening other plugins."""
    return _find_in_plugins(
        name, (plugin for plugin in list_plugins() if plugin.name == plugin_name)
    )


def get_backend(name: str) -> Backend:
    """Return the backend called `name`, even if it is offline. A second device is "gpu:1"."""
    name = str(name).removesuffix(":0")
    backend = _find_in_same_named_plugin(name) or get_backends_by_name().get(name)
    if backend is not None:
        return backend
    stem = name.partition(":")[0]
    owner = _PLUGIN_BY_BACKEND.get(stem, stem)
    message = f"there is no backend {name!r}; {format_choices(name, get_backends_by_name())}"
    if stem in _PLUGIN_BY_BACKEND and all(plugin.name != owner for plugin in list_plugins()):
        message = (
            f"there is no backend {name!r}, only {format_names(get_backends_by_name())}. "
            f"Install its plugin: in the nnhal checkout, `pip install ./plugins/{owner}`"
        )
    for plugin in list_plugins():
        if plugin.error or (plugin.no_device and plugin.name == owner):
            message += f". Plugin {plugin.name!r}: {plugin.error or plugin.no_device}"
    raise OptionError(message)


def get_backends(type: DeviceType | None = None, *, offline: bool = False) -> list[Backend]:
    """Return the usable backends, best first: accelerators, the CPU, simulators, then `reference`.

    `type` filters by device type. With `offline`, those that cannot run now are listed too.
    """
    if type not in (None, *get_args(DeviceType)):
        raise OptionError(
            f"unknown device type {type!r}; {format_choices(type, get_args(DeviceType))}"
        )
    usable = (
        backend
        for backend in get_backends_by_name().values()
        if type in (None, backend.device.type) and (offline or backend.status != "offline")
    )
    return sorted(usable, key=_get_sort_key)


def _get_sort_key(backend: Backend) -> tuple[bool, bool, int, bool, bool]:
    device = backend.device
    order = ("gpu", "npu", "other", "cpu").index(device.type)
    return backend.last_resort, device.simulated, order, device.integrated, backend.name != "cpu"


def get_plugins() -> list[PluginInfo]:
    """Return every plugin, with its backends, or with the reason why it has none."""
    get_backends_by_name()
    return [
        PluginInfo(
            name=plugin.name,
            version=plugin.version,
            backends=tuple(backend.name for backend in plugin.get_backends()),
            error=plugin.error,
            no_device=plugin.no_device,
        )
        for plugin in list_plugins()
    ]
