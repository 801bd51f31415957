"""A build: a directory of compiled artifacts, and the manifest that describes it.

The fields of `Manifest` and `CompiledPartition` are part of the saved format.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hal.artifacts.directory import ArtifactDirectory
from hal.descriptors import Array, FrozenModel, TensorDesc
from hal.errors import BackendError, format_names
from hal.planning.candidates import BackendId
from hal.planning.plan import Plan
from hal.planning.symbol_table import SymbolTable
from hal.plugin.backend import Backend
from hal.registry.discovery import find_backend
from hal.storage.hashing import compute_digest


class CompileError(BackendError):
    """A backend accepted nodes, and then could not compile or load them."""

    def __init__(self, message: str, backend: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.backend = backend
        self.reason = reason
        """Why the backend declines all nodes in the next plan."""

    @classmethod
    def from_exception(
        cls, backend: Backend, nodes: list[str], action: str, error: Exception
    ) -> CompileError:
        """Wrap the `error` that `backend` raised in `action`, which is "compile" or "load"."""
        cause = error if isinstance(error, BackendError) else f"{type(error).__name__}: {error}"
        names = format_names(nodes, 3)
        reason = f"failed to {action} nodes that it had accepted ({names}): {cause}"
        return cls(f"backend {backend.name!r} {reason}", backend.name, f"it {reason}")


class Incompatibility(NamedTuple):
    """Artifacts cannot be used in this process."""

    reason: str


class CompiledPartition(FrozenModel):
    """One compiled partition. Its files are in the subdirectory named by its index."""

    backend: str
    plugin: str
    plugin_version: str
    device: str
    """The `compute_device_digest` of the backend that it was compiled for."""
    inputs: tuple[TensorDesc, ...]
    outputs: tuple[TensorDesc, ...]

    def resolve_backend(self, *, check_version: bool = False) -> Backend | Incompatibility:
        """Return the backend that can load this partition's artifact.

        A cache key covers the plugin's code, so only saved artifacts need `check_version`.
        """
        backend = find_backend(self.plugin, self.backend)
        if backend is None:
            reason = f"backend {self.backend!r} is not installed"
        elif check_version and backend.plugin.version != self.plugin_version:
            reason = f"they are for version {self.plugin_version} of the plugin {self.plugin!r}"
        elif compute_device_digest(backend) != self.device:
            reason = f"they are for another device or driver version of {self.backend!r}"
        elif backend.status == "offline":
            reason = f"backend {self.backend!r} is offline"
        else:
            return backend
        return Incompatibility(reason)


class Manifest(FrozenModel):
    """Everything that is needed to run a directory of artifacts without reading the model."""

    plan: Plan
    parts: tuple[CompiledPartition, ...]
    constants: tuple[TensorDesc, ...] = ()
    """The outputs that were computed at compile time. Their data is in the directory."""
    symbols: SymbolTable | None = None
    """Set if the partitions were compiled with symbolic shapes."""
    warning: str | None = None
    """The warning to issue whenever this build is loaded."""
    offline: tuple[BackendId, ...] = ()
    """The backends that were skipped because they were offline."""
    failed: tuple[BackendId, ...] = ()
    """The backends that raised an exception while planning, compiling or being measured."""

    def find_incompatibility(self, *, check_version: bool = False) -> Incompatibility | None:
        """Return why the first partition that cannot be loaded cannot, or None if all can."""
        results = (part.resolve_backend(check_version=check_version) for part in self.parts)
        return next((result for result in results if isinstance(result, Incompatibility)), None)


class Build(NamedTuple):
    """A manifest and the directory that holds its artifacts."""

    manifest: Manifest
    directory: ArtifactDirectory

    def update_manifest(self, **fields: Any) -> Build:
        """Return a build of the same directory whose manifest has these field values."""
        return Build(self.manifest.model_copy(update=fields), self.directory)

    def read_constants(self) -> dict[str, Array]:
        """Read the outputs that were computed at compile time."""
        constants = {}
        for index, desc in enumerate(self.manifest.constants):
            data = _get_constant_path(self.directory.path, index).read_bytes()
            if desc.dtype == np.dtype(object):
                array = np.array(json.loads(data), object)
            else:
                array = np.frombuffer(data, desc.dtype)
            constants[desc.name] = array.reshape(desc.static_shape or ())
        return constants


def write_constants(
    constants: Iterable[tuple[str, Array]], directory: Path
) -> tuple[TensorDesc, ...]:
    """Write named arrays for `Build.read_constants`, and return their descriptors."""
    descs = []
    for index, (name, array) in enumerate(constants):
        is_text = array.dtype.kind == "O"
        data = json.dumps(array.ravel().tolist()).encode() if is_text else array.tobytes()
        _get_constant_path(directory, index).write_bytes(data)
        descs.append(TensorDesc(name=name, dtype=array.dtype, shape=array.shape))
    return tuple(descs)


def compute_device_digest(backend: Backend) -> str:
    """Return a hash that is equal for backends that can load each other's artifacts."""
    return compute_digest(backend.device.model_dump_json())


def _get_constant_path(directory: Path, index: int) -> Path:
    return directory / f"constant{index}"
