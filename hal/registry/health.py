"""Whether each backend is busy or suspended, even when its driver is in a child process."""

from __future__ import annotations

import math
import time
import weakref
from typing import Protocol

ALL_BACKENDS = ""
"""A backend name that stands for the whole plugin."""


class BackendClient(Protocol):
    """An object that sends work to a backend."""

    @property
    def busy(self) -> bool:
        """Whether it has running or queued work."""


class BackendHealth:
    """The state of one backend. Clients are polled on demand, so a run does no bookkeeping."""

    def __init__(self) -> None:
        self._suspension_reason: str | None = None
        self._suspension_end = math.inf
        # A WeakSet cannot be iterated while another thread modifies it.
        self._clients: set[weakref.ref[BackendClient]] = set()

    @property
    def offline_reason(self) -> str | None:
        """Why the core has suspended the backend, or None."""
        return self._suspension_reason if time.monotonic() < self._suspension_end else None

    @property
    def busy(self) -> bool:
        """Whether any client has work for the backend."""
        return any((client := reference()) and client.busy for reference in self._clients.copy())

    def suspend(self, reason: str, seconds: float = math.inf) -> None:
        """Take the backend offline for `seconds`."""
        self._suspension_reason, self._suspension_end = reason, time.monotonic() + seconds

    def restore(self) -> None:
        """End a suspension."""
        self._suspension_reason = None

    def add_client(self, client: BackendClient) -> None:
        """Include `client` in `busy` for as long as it is alive."""
        self._clients.add(weakref.ref(client, self._clients.discard))

    def remove_client(self, client: BackendClient) -> None:
        """Exclude `client` from `busy`."""
        self._clients.discard(weakref.ref(client))


_health_by_plugin: weakref.WeakKeyDictionary[object, dict[str, BackendHealth]]
_health_by_plugin = weakref.WeakKeyDictionary()


def get_health(plugin: object, backend_name: str) -> BackendHealth:
    """Return the state of a backend, or of `ALL_BACKENDS`, without importing its plugin."""
    return _health_by_plugin.setdefault(plugin, {}).setdefault(backend_name, BackendHealth())


def get_offline_reasons(plugin: object) -> dict[str, str]:
    """Map the name of each suspended backend of `plugin`, or `ALL_BACKENDS`, to the reason."""
    states = _health_by_plugin.get(plugin, {}).copy()
    return {name: reason for name, health in states.items() if (reason := health.offline_reason)}
