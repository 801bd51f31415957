"""One device of one provider, and the creation of sessions on it."""

from __future__ import annotations

import io
import json
import os
import threading
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hal import BackendError, OptionError
from hal.plugin import Device, Options, create_fork_safe_lock
from hal_cpu.ort.session import create_session_options, open_session, ort
from hal_providers.catalog import Provider
from hal_providers.failures import is_transient
from hal_providers.messages import capture_stderr, format_error

PROBE_MODEL = bytes.fromhex(
    "08083a3d0a0e0a0178120179220452656c753a001201675a130a0178120e0a0c080112080a0208010a020804"
    "62130a0179120e0a0c080112080a0208010a02080442040a00100d"
)
"""The serialized model `y = Relu(x)`. Importing onnx to build it would dominate a warm start."""


class Assignment(NamedTuple):
    """Where a session runs its nodes. Each field maps node names to operator types."""

    provider_nodes: dict[str, str]
    host_nodes: dict[str, str]


@dataclass
class Target:
    """A provider on a device."""

    ep_name: str
    provider: Provider
    device: Device
    ep_device: Any = None
    """ONNX Runtime's own record of the device. Most built-in providers have none."""
    selection: Mapping[str, str] = field(default_factory=dict)
    """The options that select this device, for a provider without such a record."""
    failure: str | None = None
    lock: threading.RLock = field(default_factory=create_fork_safe_lock)
    assignments: dict[str, Assignment] = field(default_factory=dict)
    """The results of recent support queries, by a hash of the model and the provider's options."""
    _started_pid: int | None = None
    _accepted_options: set[str] = field(default_factory=set)
    """The provider options, as JSON, under which a probe session has opened."""

    def get_offline_reason(self) -> str | None:
        """Return why the provider cannot run in this process, or None. The first call starts it."""
        if self._started_pid not in (None, os.getpid()) and self.device.type != "cpu":
            return self.failure or (
                "its driver was started before this process was forked, and does not survive "
                'that: use multiprocessing\'s "spawn" or "forkserver" method'
            )
        with self.lock:
            if self._started_pid is None and not self.failure:
                self._started_pid = os.getpid()
                self._preload_libraries()
                self.failure = self.probe_session(Options(), {})
            elif self.failure and self._started_pid and is_transient(self.failure):
                self.failure = self.probe_session(Options(), {})
        return self.failure

    def _preload_libraries(self) -> None:
        if self.provider.vendor == "NVIDIA" and hasattr(ort, "preload_dlls"):
            with redirect_stdout(io.StringIO()):  # it prints the libraries that are missing
                ort.preload_dlls()  # finds CUDA and cuDNN in NVIDIA's pip packages

    def check_hints(self, options: Options, hints: Mapping[str, Any]) -> str | None:
        """Return why the provider rejects `hints`. Raise `BackendError` if it is unhealthy."""
        key = json.dumps(self.get_provider_options(options, hints), sort_keys=True)
        if key in self._accepted_options:
            return None
        if reason := self.probe_session(options, hints):
            self.raise_if_unhealthy(reason)
            return reason
        self._accepted_options.add(key)
        return None

    def raise_if_unhealthy(self, error: object) -> None:
        """Raise `BackendError` if `error` stems from the state of the device or the host."""
        if is_transient(error) or self.probe_session(Options(), {}):
            raise BackendError(f"{self.ep_name} cannot open a session now: {format_error(error)}")

    def probe_session(self, options: Options, hints: Mapping[str, Any]) -> str | None:
        """Return the error of opening a one-node model with `options` and `hints`, or None."""
        # Where a built-in provider's library does not load, only the log reports the cause.
        with self.lock, capture_stderr() as log:
            try:
                self.create_session(PROBE_MODEL, create_session_options(options), options, hints)
                return None
            except Exception as error:
                failure = error
        log_text = format_error(log.getvalue()) if isinstance(failure, BackendError) else ""
        return log_text or format_error(failure) or type(failure).__name__

    def create_session(
        self, model: Path | bytes, session_options: Any, options: Options, hints: Mapping[str, Any]
    ) -> Any:
        """Create a session on this device that records its assignment of nodes."""
        provider_options = self.get_provider_options(options, hints)
        session_options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self.device.type != "cpu":
            # The host only computes sizes, and a pool for each session fragments the heap.
            session_options.intra_op_num_threads = 1
        if self.provider.name == "directml":
            session_options.enable_mem_pattern = False  # the provider requires this
        if self.ep_device is None:
            session = open_session(model, session_options, [(self.ep_name, provider_options)])
        else:
            session_options.add_provider_for_devices([self.ep_device], provider_options)
            session = open_session(model, session_options, None)
        if session.get_providers() == ["CPUExecutionProvider"]:
            raise BackendError(f"ONNX Runtime could not start {self.ep_name}")
        return session

    def get_provider_options(self, options: Options, hints: Mapping[str, Any]) -> dict[str, str]:
        """Return the defaults for `options`, overridden by `hints`, as strings."""
        defaults = self.provider.get_defaults(options, self.device)
        values = {**self.selection, **defaults, **hints}
        for name in hints.keys() & self.provider.json_options:
            values[name] = _merge_objects(defaults.get(name), _parse_object(name, hints[name]))
        return {name: self._format_option(value) for name, value in values.items()}

    def _format_option(self, value: Any) -> str:
        if isinstance(value, bool) and not self.provider.uses_boolean_words:
            return str(int(value))
        return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def _parse_object(name: str, value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise OptionError(f"the hint {name} must be a dict or a JSON object, not {value!r}")
    return parsed


def _merge_objects(default: Any, override: Any) -> Any:
    if not (isinstance(default, dict) and isinstance(override, dict)):
        return override
    return default | {key: _merge_objects(default.get(key), item) for key, item in override.items()}


def read_assignment(session: Any) -> Assignment:
    """Return which nodes of `session` run on its provider, and which on the CPU."""
    result = Assignment({}, {})
    for subgraph in session.get_provider_graph_assignment_info():
        is_host = subgraph.ep_name == "CPUExecutionProvider"
        nodes = result.host_nodes if is_host else result.provider_nodes
        nodes.update((node.name, node.op_type) for node in subgraph.get_nodes())
    return result
