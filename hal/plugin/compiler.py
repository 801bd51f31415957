"""The interface that compiles a graph to files, and its parameters."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hal.descriptors import TensorDesc
from hal.options import Options
from hal.storage.record_store import RecordStore

if TYPE_CHECKING:
    from hal.graph.view import Graph


class TuningStore:
    """JSON values that outlive the process, stored per device, driver and plugin.

    A value may be evicted at any time, so measure again when `get` returns None.
    """

    def __init__(self, store: RecordStore, scope: str) -> None:
        self._store = store
        self._scope = scope

    def get(self, key: str) -> Any:
        """Return the value under `key`, or None."""
        data = self._store.read(f"tuning {self._scope} {key}")
        return None if data is None else json.loads(data)

    def set(self, key: str, value: Any) -> None:
        """Store `value` under `key`."""
        self._store.write(f"tuning {self._scope} {key}", json.dumps(value).encode())


@dataclass
class CompileContext:
    """The output directory and the settings of one compilation."""

    folder: Path
    """An empty directory for the artifact. It may be moved, so store no absolute path in it."""
    options: Options
    hints: Any
    """The backend's `hints_model`, with defaults filled in; None if it has no such model."""
    tuning: TuningStore
    notes: list[str] = field(default_factory=list)
    """Append what the plan should tell the user, such as nodes that were kept in float32."""


@dataclass(frozen=True)
class Artifact:
    """A compiler's output, possibly from another process or machine. Treat it as read-only."""

    folder: Path
    inputs: tuple[TensorDesc, ...]
    outputs: tuple[TensorDesc, ...]
    options: Options
    hints: Any


class Compiler:
    """Compiles graphs that its backend has accepted."""

    def compile(self, graph: Graph, context: CompileContext) -> None:
        """Write plain files (no pickle) into `context.folder`.

        `graph.ir` is a copy that may be changed, though the arrays of its weights may not.
        """
        raise NotImplementedError
