"""The result of automatic backend selection, and its record in the cache."""

from __future__ import annotations

from typing import NamedTuple

from hal.artifacts.device_snapshot import DeviceSnapshot
from hal.artifacts.manifest import compute_device_digest
from hal.descriptors import FrozenModel
from hal.planning.candidates import BackendId, BackendOrder
from hal.planning.plan import Measurement, Plan
from hal.registry.discovery import find_backend
from hal.storage.record_store import RecordStore

ShapeKey = tuple[tuple[int, ...] | None, ...]
"""The shape of each input of a run. None for an input that is not a tensor."""


class TrialRecord(NamedTuple):
    """A candidate that was slower or inaccurate, so that a resumed selection skips it."""

    order: BackendOrder
    plan_digest: str
    measurement: Measurement


class SelectionResult(FrozenModel):
    """The selected backend orders, and the measurements that they were selected by."""

    general_order: BackendOrder
    """The fastest order that runs inputs of any shape."""
    static_order: BackendOrder | None = None
    """A faster order that needs static shapes. It is used only for `static_shapes`."""
    static_shapes: ShapeKey | None = None
    """The input shapes that were measured, if there is a `static_order`."""
    measurements: list[Measurement]
    devices: list[tuple[str, str, str]]
    """The plugin, name and device digest of each backend that the selected plans use."""
    snapshot: DeviceSnapshot
    rejected_trials: list[TrialRecord] = []
    failed_orders: list[BackendOrder] = []
    failed_backends: tuple[BackendId, ...] = ()
    is_final: bool = True
    """False if a candidate failed or was not tried. The next compilation resumes the selection."""

    @classmethod
    def load(cls, store: RecordStore, key: str) -> SelectionResult | None:
        """Return the result under `key`, unless a device has been added, changed or removed."""
        result = store.read_json(cls, f"selection {key}")
        for plugin_name, name, digest in result.devices if result else ():
            backend = find_backend(plugin_name, name)
            if not backend or backend.status == "offline":
                return None
            if compute_device_digest(backend) != digest:
                return None
        return result if result and result.snapshot.is_current(store) else None

    def save(self, store: RecordStore, key: str) -> None:
        """Write the result under `key`, so that the next process skips the benchmark."""
        store.write(f"selection {key}", self)

    def add_measurements(self, plan: Plan) -> Plan:
        """Return a copy of `plan` that reports these measurements."""
        return plan.model_copy(update={"measurements": self.measurements})
