"""Imports and validates one plugin, opens its backends, and records any failure."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.metadata import EntryPoint
from itertools import count
from pathlib import Path
from threading import get_ident
from typing import Any

import pluggy
from pydantic import BaseModel

from hal.errors import format_choices
from hal.fork import create_fork_safe_lock
from hal.garbage_collection import pause_garbage_collection
from hal.plugin import hookspecs
from hal.plugin.backend import Backend
from hal.plugin.device import Device, NoDeviceError
from hal.registry.health import ALL_BACKENDS, get_health
from hal.registry.settings_digest import compute_settings_digest
from hal.storage.hashing import compute_digest, compute_source_digest

_HOOK_NAMES = [name for name in vars(hookspecs) if name.startswith("hal_")]
_BACKEND_HOOK_NAMES = ("hal_create_backend", "hal_create_compiler", "hal_create_executor")
_registration_counter = count()
_LOADING, _OPENING = "loading", "opening its devices"
_NO_THREAD = 0


class Plugin:
    """A plugin, which is imported when its hooks are first needed. `error` records a failure."""

    def __init__(self, name: str, load: Callable[[], Any]) -> None:
        self.name = name
        self.error: str | None = None
        self.no_device: str | None = None
        self.module: Any = None
        self.on_enter: Callable[[str], object] = lambda name: None
        """Called with the plugin's name before its code runs, to attribute a crash to it."""
        self._load_module = load
        self._lock = create_fork_safe_lock()
        self._manager: pluggy.PluginManager | None = None
        self._backends: list[Backend] | None = None
        self._unfinished_stages: dict[str, int] = {}
        """The thread that began each stage which has not finished. A fork leaves these behind."""

    @property
    def version(self) -> str:
        """The plugin's release."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """A string that changes whenever the plugin's behavior may have. It needs no import."""
        raise NotImplementedError

    @property
    def hooks(self) -> Any:
        """The hook caller for this plugin alone, so that its exceptions affect no other plugin."""
        with self._lock:
            if self._manager is None or self._is_abandoned(_LOADING):
                self._manager = pluggy.PluginManager("hal")
                self._manager.add_hookspecs(hookspecs)
                self._manager.add_hookcall_monitoring(
                    lambda *_: self._notify_entry(), lambda *_: None
                )
                if not self.error:
                    self._run_stage(_LOADING, self._import_module)
            return self._manager.hook

    @property
    def hints_model(self) -> type[BaseModel] | None:
        """The model that validates the hints of an extension plugin."""
        return getattr(self.module, "hints_model", None) if self.hooks else None

    @property
    def is_open(self) -> bool:
        """Whether its devices have been listed."""
        return self._backends is not None

    def implements(self, hook: str) -> bool:
        """Return whether the plugin loaded and implements `hook`."""
        return bool(getattr(self.hooks, hook).get_hookimpls()) and self.error is None

    def get_backends(self) -> list[Backend]:
        """Return a backend for each device. The first call opens them."""
        with self._lock:
            if self._backends is None or self._is_abandoned(_OPENING):
                has_devices = self.implements("hal_devices")
                self._backends = []
                if has_devices:
                    self._run_stage(_OPENING, self._open_backends)
            return [] if self.error else self._backends

    def _is_abandoned(self, stage: str) -> bool:
        """Whether an interrupt or a fork ended `stage` early. The caller holds the lock."""
        return self._unfinished_stages.get(stage, get_ident()) != get_ident()

    def _notify_entry(self) -> None:
        self.on_enter(self.name)

    @pause_garbage_collection()
    def _run_stage(self, stage: str, action: Callable[[], None]) -> None:
        self._unfinished_stages[stage] = get_ident()
        try:
            self.on_enter(self.name)
            action()
        except NoDeviceError as error:
            self.no_device = str(error)
        except (Exception, SystemExit) as error:
            self.error = f"{stage} failed: {type(error).__name__}: {error}"
        except BaseException:
            self._unfinished_stages[stage] = _NO_THREAD
            raise
        del self._unfinished_stages[stage]

    def _import_module(self) -> None:
        assert self._manager is not None
        self.module = self._load_module()
        self.error = self._check_api_version()
        if self.error:
            return
        self._manager.register(self.module, self.name)
        for hook in vars(self._manager.hook):
            if hook not in _HOOK_NAMES:
                self.error = (
                    f"it implements an unknown hook {hook!r}; {format_choices(hook, _HOOK_NAMES)}"
                )
                return
        if inspect.isclass(self.module):
            self.error = f"it is a class: give an instance, {self.module.__name__}()"
        elif unmarked_hooks := [
            h for h in _HOOK_NAMES if hasattr(self.module, h) and not self.implements(h)
        ]:
            self.error = f"{unmarked_hooks[0]} is not marked with @hal.plugin.hookimpl"
        elif not any(map(self.implements, _HOOK_NAMES)):
            self.error = "it implements no hook: mark each with @hal.plugin.hookimpl"
        elif self.implements("hal_devices") and not self.implements(_BACKEND_HOOK_NAMES[0]):
            self.error = f"it has devices, so it needs the hooks {', '.join(_BACKEND_HOOK_NAMES)}"

    def _check_api_version(self) -> str | None:
        declared_version = self._get_declared_api_version()
        if declared_version is None:
            return f"it states no plugin API version: add HAL_API = {hookspecs.HAL_API}"
        if declared_version != hookspecs.HAL_API:
            return (
                f"it was written for plugin API version {declared_version!r}, and this nnhal has "
                f"version {hookspecs.HAL_API}: upgrade the older of the two"
            )
        return None

    def _get_declared_api_version(self) -> object:
        module = inspect.getmodule(self.module)
        return getattr(self.module, "HAL_API", getattr(module, "HAL_API", None))

    def _open_backends(self) -> None:
        backends = []
        name_counts: Counter[str] = Counter()
        devices = self.hooks.hal_devices() or ()
        for device in [devices] if isinstance(devices, Device) else devices:
            if not isinstance(device, Device):
                raise TypeError(f"hal_devices returned {device!r}, which is not a Device")
            backend = self.hooks.hal_create_backend(device=device)
            if not isinstance(backend, Backend):
                raise TypeError(f"hal_create_backend returned {backend!r}, which is not a Backend")
            backend.device = getattr(backend, "device", device)  # __init__ may omit super()
            name = backend.name or device.name
            backend.name = f"{name}:{name_counts[name]}" if name_counts[name] else name
            backend.plugin = self
            backend.health_states = [get_health(self, key) for key in (backend.name, ALL_BACKENDS)]
            name_counts[name] += 1
            backends.append(backend)
        self._backends = backends
        if not backends:
            self.no_device = "it found no device"


class InstalledPlugin(Plugin):
    """A plugin that a distribution advertises as an entry point."""

    def __init__(self, entry: EntryPoint) -> None:
        super().__init__(entry.name, entry.load)
        self._entry = entry

    @cached_property
    def version(self) -> str:
        return self._entry.dist.version if self._entry.dist else ""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its files and its unparsed metadata, since parsing would slow each start."""
        try:
            spec = importlib.util.find_spec(self._entry.module.partition(".")[0])
            locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
            sources = [compute_source_digest(Path(location)) for location in locations if location]
        except (OSError, ValueError):
            sources = []
        metadata = self._entry.dist and self._entry.dist.read_text("METADATA")
        return (
            f"{self.name} {self._entry.value} {compute_digest(metadata or self.version)} {sources}"
        )


class RegisteredPlugin(Plugin):
    """A module or object given to `hal.register`."""

    def __init__(self, module: Any, name: str | None) -> None:
        default_name = getattr(module, "__name__", type(module).__name__)
        super().__init__(name or default_name, lambda: module)
        self.module = module
        self._identity = f"{next(_registration_counter)} {_compute_plugin_identity(module)}"

    @property
    def version(self) -> str:
        return str(getattr(self.module, "__version__", ""))

    @property
    def fingerprint(self) -> str:
        """Equal only for the same code, settings and registration index.

        Some state is invisible, so two registrations in one process never share artifacts.
        """
        return f"{self.name} {self.version} {self._identity}"

    def _get_declared_api_version(self) -> object:
        declared_version = super()._get_declared_api_version()
        return hookspecs.HAL_API if declared_version is None else declared_version


def _compute_plugin_identity(plugin: Any) -> str:
    """Hash a plugin's source and current settings. Return a random value if that fails."""
    owner = plugin if inspect.ismodule(plugin) or inspect.isclass(plugin) else type(plugin)
    module = owner if inspect.ismodule(owner) else sys.modules.get(owner.__module__)
    file = Path(getattr(module, "__file__", None) or "")
    if module and file.is_file() and owner.__name__ != "SimpleNamespace":
        with suppress(Exception):  # inspecting a plugin's objects can run its code
            source = compute_source_digest(file.parent if file.name == "__init__.py" else file)
            return f"{source} {compute_settings_digest(plugin, module.__name__)}"
    return uuid.uuid4().hex
