"""The input of a compilation, and the results that it gives in place of a build."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from hal.artifacts.compile_cache import compute_cache_key
from hal.artifacts.weight_collector import collect_weights, track_weights
from hal.compilation.input_shapes import narrow_input_shapes
from hal.descriptors import TensorDesc
from hal.graph.model import Model
from hal.options import Options
from hal.planning.candidates import BackendOrder
from hal.planning.plan import Shapes
from hal.registry.hints import normalize_hints
from hal.storage.record_store import RecordStore

if TYPE_CHECKING:
    from hal.artifacts.archive import ModelArchive


class BenchmarkRequired(NamedTuple):
    """Several real devices could run the model, and the request has no `backend_order`."""

    baseline: BackendOrder
    """The order to compile with until a benchmark has selected one."""


@dataclass(frozen=True)
class CompileRequest:
    """Everything that determines a build. Derive a variant with `dataclasses.replace`."""

    model: Model
    options: Options
    shapes: Shapes
    """The input shapes to compile for. An input that is absent keeps the model's shape."""
    store: RecordStore
    """The compile cache."""
    archive: ModelArchive | None = None
    """A saved file whose builds are used where they are compatible."""
    backend_order: BackendOrder | None = None
    """The order that automatic selection has chosen, or is benchmarking."""
    excluded_backends: frozenset[str] = frozenset()
    """The backends whose executors declined the inputs that this request compiles for."""
    allow_offline: bool = False
    """Whether to compile for an offline backend that `options.backends` names."""

    @classmethod
    def create(
        cls, model: Model, options: Options, archive: ModelArchive | None = None
    ) -> CompileRequest:
        """Create the request for the shapes and the cache that `options` specify.

        Raises `OptionError` if `options.shapes` contradicts the model.
        """
        inputs = narrow_input_shapes(model.interface.inputs, options.shapes)
        shapes = {desc.name: desc.shape or () for desc in inputs if desc.name in options.shapes}
        if model.source:
            graph = model.read_graph() if model.is_loaded else None
            model = _PrivateModel(
                model.name, model.interface, graph, model.source, model.source_files
            )
        return cls(model, options, shapes, RecordStore(options.cache), archive)

    @property
    def inputs(self) -> list[TensorDesc]:
        """All of the model's inputs, with the sizes and ranges of the `shapes` option."""
        return narrow_input_shapes(self.model.interface.inputs, self.options.shapes)

    def normalize_hints(self) -> CompileRequest:
        """Return a copy with validated hints. This opens the backends that the hints name."""
        return replace(self, options=normalize_hints(self.options))

    def copy_files(self, directory: Path) -> CompileRequest:
        """Copy the model's files to `directory`, and return a request that reads the copies.

        Raises `OSError`.
        """
        model, archive = self.model, copy.copy(self.archive)
        if model.source:
            source = model.source.copy_to(directory)
            model = _PrivateModel(model.name, model.interface, None, source, model.source_files)
        if archive:  # the archive is the model's source file
            archive.path = directory / archive.path.name
        return replace(self, model=model, archive=archive)

    def compute_cache_key(self) -> str:
        """Return the key of this request's cache records, or "" if the cache is disabled."""
        if self.store.directory is None:
            return ""
        key = compute_cache_key(self.model, self.options, self.shapes, self.backend_order)
        return " ".join([key, *sorted(self.excluded_backends)])

    def release_graph(self) -> None:
        """Free the model's graph and weights, if they can be read again from a file."""
        if isinstance(self.model, _PrivateModel):
            self.model.unload_graph()
        collect_weights()


class _PrivateModel(Model):
    """A request's own copy of a model with a source, so that unloading it affects no caller."""

    def unload_graph(self) -> None:
        if self.is_loaded:
            track_weights(self.read_graph())
            self._graph = None

    def __reduce__(self) -> tuple[type[Model], tuple[Any, ...]]:
        return _PrivateModel, super().__reduce__()[1]
