"""The backends that a compilation may use, in order of preference."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hal.options import Options
from hal.plugin.backend import Backend
from hal.registry.discovery import get_backend, get_backends, get_plugins
from hal.registry.hints import validate_hints

BackendId = tuple[str, str]
"""The names of a plugin and of one of its backends."""


class BackendOrder(NamedTuple):
    """One order of backends that automatic selection can benchmark."""

    names: tuple[str, ...]
    prune: bool = False
    """Whether to drop accelerator subgraphs whose estimated transfer cost exceeds their gain."""


@dataclass
class Candidates:
    """The backends to query in one compilation, and the failures that they have had in it."""

    backends: list[Backend]
    automatic: bool = False
    """Whether the `backends` option is unset."""
    prune: bool = False
    """See `BackendOrder.prune`."""
    notes: list[str] = field(default_factory=list)
    exclusions: dict[str, str] = field(default_factory=dict)
    """The backends that decline every operator without being queried, each with the reason."""
    offline: frozenset[str] = frozenset()
    """The backends that are in `exclusions` because they are offline."""
    failures: dict[str, str] = field(default_factory=dict)
    """The first exception of each backend while planning or compiling. It may not recur."""
    device_failures: dict[str, str] = field(default_factory=dict)
    """The failures after which a backend was queried no further. The user is warned of these."""

    @property
    def requires_benchmark(self) -> bool:
        """Whether automatic selection has two or more real devices to choose from."""
        return self.automatic and len(self._get_real_backends()) > 1

    def get_ids(self, names: Container[str]) -> tuple[BackendId, ...]:
        """Return the ids of the backends that have one of these names."""
        return tuple((b.plugin.name, b.name) for b in self.backends if b.name in names)

    def record_failure(self, backend: Backend, source: str, error: Exception) -> str:
        """Record that `source` raised `error` for `backend`, and return a reason for the plan."""
        reason = f"{source} raised {type(error).__name__}: {error}"
        self.failures.setdefault(backend.name, reason)
        return reason

    def exclude_backends(self, reasons: dict[str, str]) -> Candidates:
        """Return a copy that also excludes the backends in `reasons`."""
        return replace(
            self,
            exclusions=reasons | self.exclusions,
            failures=dict(self.failures),
            device_failures=dict(self.device_failures),
        )

    def apply_order(self, order: BackendOrder) -> Candidates:
        """Return a copy that has only the backends of `order`, in that order."""
        backends_by_name = {backend.name: backend for backend in self.backends}
        backends = [backends_by_name[name] for name in order.names if name in backends_by_name]
        return replace(self.exclude_backends({}), backends=backends, prune=order.prune)

    def get_baseline_order(self) -> BackendOrder:
        """Return the order with the CPU first, which others must match in accuracy and outrun."""
        return self._create_order([], prune=False)

    def get_alternative_orders(self) -> list[BackendOrder]:
        """Return each other device before the CPU, with and without pruning; then all devices.

        Backends with `slow_compile` come last, so that they cannot exhaust the others' time budget.
        """
        baseline_name = self.get_baseline_order().names[0]
        devices = [b for b in self._get_real_backends() if b.name != baseline_name]
        orders = [
            self._create_order([backend], prune=prune)
            for backend in sorted(devices, key=lambda backend: backend.slow_compile)
            for prune in (False, True)
        ]
        return list(dict.fromkeys([*orders, self._create_order(devices, prune=True)]))

    def _get_real_backends(self) -> list[Backend]:
        return [b for b in self.backends if not b.last_resort and b.name not in self.exclusions]

    def _create_order(self, preferred: list[Backend], *, prune: bool) -> BackendOrder:
        """The other devices follow the CPU, to run what only `reference` would otherwise run."""
        fallbacks = sorted(
            self.backends, key=lambda b: (b.last_resort, b.name != "cpu", b.device.type != "cpu")
        )
        names = dict.fromkeys(backend.name for backend in (*preferred, *fallbacks))
        return BackendOrder(names=tuple(names), prune=prune)


def get_candidates(options: Options, *, allow_offline: bool = False) -> Candidates:
    """Return the backends that `options` name, or else every real device, best first.

    An offline backend is excluded, unless `options` name it and `allow_offline` is set. Raises
    `OptionError` for an unknown backend or hint.
    """
    validate_hints(options.hints)
    for name in options.exclude:
        get_backend(name)
    if options.backends is not None:
        candidates = Candidates(list(dict.fromkeys(map(get_backend, options.backends))))
    else:
        backends = [b for b in get_backends(offline=True) if not b.device.simulated]
        if options.power == "low-power":
            backends.sort(key=lambda b: (not is_low_power_device(b), b.device.type != "npu"))
        candidates = Candidates(backends, automatic=True, prune=True)
        candidates.notes += (f"plugin {p.name}: {p.error}" for p in get_plugins() if p.error)
    for backend in candidates.backends:
        if backend.status == "offline" and (candidates.automatic or not allow_offline):
            reason = backend.offline_reason or "no reason given"
            candidates.exclusions[backend.name] = f"it is offline: {reason}"
    candidates.offline = frozenset(candidates.exclusions)
    return candidates


def is_low_power_device(backend: Backend) -> bool:
    """Return whether `power="low-power"` prefers `backend`."""
    device = backend.device
    return device.type == "npu" or (device.type == "gpu" and device.integrated)
