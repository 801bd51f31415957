"""Copies the plugins that were passed to `hal.register` into a child process."""

from __future__ import annotations

import inspect
import pickle
import sys
import warnings
from collections.abc import Sequence
from itertools import accumulate
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from hal.errors import HalWarning
from hal.registry.discovery import list_plugins, register
from hal.registry.loading import RegisteredPlugin

_MODULE_ATTRIBUTES = ("HAL_API", "hints_model", "__version__")


class SerializedPlugin(NamedTuple):
    """A registered plugin, serialized for a child process."""

    name: str
    fingerprint: str
    """The fingerprint in the parent, so that all of its children share cache entries."""
    pickled_module: bytes = b""
    error: str | None = None
    """Why the plugin cannot be pickled."""


def serialize_plugins() -> list[SerializedPlugin]:
    """Serialize the registered plugins. A child discovers the installed ones itself."""
    serialized_plugins = []
    for plugin in list_plugins():
        if isinstance(plugin, RegisteredPlugin) and not plugin.error:
            content, problem = b"", None
            try:
                content = _pickle_plugin(plugin.module)
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            serialized_plugins.append(
                SerializedPlugin(plugin.name, plugin.fingerprint, content, problem)
            )
    return serialized_plugins


def add_plugins(serialized_plugins: Sequence[SerializedPlugin]) -> None:
    """Register the plugins in the child. One that cannot be copied gets an error and a warning."""
    for name, fingerprint, content, problem in serialized_plugins:
        module: Any = SimpleNamespace()
        try:
            module = module if problem else pickle.loads(content)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        with warnings.catch_warnings(action="ignore" if problem else None):
            register(module, name)
        plugin = list_plugins()[-1]
        vars(plugin)["fingerprint"] = fingerprint
        if problem:
            plugin.error = (
                f"it cannot be copied into a child process ({problem}). Register a module that "
                "can be imported or an object that can be pickled, or install the plugin"
            )
            warnings.warn(f"plugin {name!r}: {plugin.error}", HalWarning, stacklevel=1)


def _pickle_plugin(plugin: Any) -> bytes:
    """Pickle by reference if the child can import the plugin, else by value (as in a notebook)."""
    import cloudpickle

    module = inspect.getmodule(plugin)
    by_value = module is not None and not _is_importable(module)
    if by_value and module is plugin:
        names = [
            name for name in vars(plugin) if name.startswith("hal_") or name in _MODULE_ATTRIBUTES
        ]
        plugin = SimpleNamespace(**{name: getattr(plugin, name) for name in names})
    by_value = by_value and sys.modules.get(getattr(module, "__name__", "")) is module
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(plugin))
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _is_importable(module: ModuleType) -> bool:
    """Return whether a new process can import it. `find_spec` would consult `sys.modules`."""
    if module.__name__ == "__main__":
        return False
    path = origin = None
    for name in accumulate(module.__name__.split("."), "{}.{}".format):
        spec = next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)
        if spec is None:
            return False
        path, origin = list(spec.submodule_search_locations or ()), spec.origin
    return origin == getattr(module.__spec__, "origin", "")
