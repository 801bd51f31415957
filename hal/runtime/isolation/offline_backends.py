"""Applies the parent's offline backends in a new child process."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hal.compilation.request import CompileRequest
from hal.errors import HalWarning, OptionError, UnsupportedError, format_names
from hal.registry.discovery import get_backend, list_plugins
from hal.registry.health import ALL_BACKENDS, get_health
from hal.storage.record_store import RecordStore

OfflineReasons = Mapping[str, Mapping[str, str]]
"""Why a backend must not be used, by plugin name and then by backend name or `ALL_BACKENDS`."""


def exclude_offline_backends(request: CompileRequest, offline: OfflineReasons) -> CompileRequest:
    """Suspend the `offline` backends, and return `request` without the plugins that are disabled.

    A plugin that is offline as a whole is never imported. Raises `UnsupportedError` if none of
    `options.backends` remains.
    """
    plugin_errors = []
    for plugin in list_plugins():
        for name, reason in offline.get(plugin.name, {}).items():
            get_health(plugin, name).suspend(reason)
            if name == ALL_BACKENDS:
                plugin.error = reason
                plugin_errors.append(f"plugin {plugin.name!r} is disabled: {reason}")
    if not plugin_errors:
        return request
    options, cause = request.options, "; ".join(plugin_errors)
    names = {*(options.backends or ()), *options.hints, *options.exclude}
    missing = sorted(name for name in names if not _is_available(name))
    updates: dict[str, Any] = {
        field: {key: value for key, value in getattr(options, field).items() if key not in missing}
        for field in ("hints", "exclude")
    }
    if options.backends is None:  # do not cache a plan that only works around a temporary failure
        request = replace(request, store=RecordStore(False))
    else:
        updates["backends"] = tuple(name for name in options.backends if name not in missing)
        if not updates["backends"]:
            raise UnsupportedError(f"no backend is left for {request.model.name}: {cause}")
    if missing or options.backends is None:
        excluded = format_names(missing) if missing else "a plugin"
        message = f"{request.model.name} is planned without {excluded}, since {cause}"
        warnings.warn(message, HalWarning, stacklevel=1)
    return replace(request, options=options.model_copy(update=updates))


def _is_available(name: str) -> bool:
    """Return whether options may still refer to the backend or plugin `name`."""
    plugin = next((plugin for plugin in list_plugins() if plugin.name == name), None)
    try:
        return not plugin.error if plugin else bool(get_backend(name))
    except OptionError:
        return False
