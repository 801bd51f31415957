"""A loaded model. Importing this module and reading a model's descriptors do not import onnx."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hal.descriptors import TensorDesc
from hal.graph.interface import Interface
from hal.storage.output_paths import (
    FileFormat,
    check_extension,
    check_inputs_preserved,
    check_outputs_distinct,
    resolve_path,
)

if TYPE_CHECKING:
    import onnx
    import onnx_ir


class ModelSource(Protocol):
    """A picklable reference to the stored bytes from which a graph can be read again."""

    @property
    def digest(self) -> str:
        """A hash of the graph and all of its weights."""

    def read(self) -> onnx_ir.Model:
        """Read and return the normalized graph."""

    def cache_interface(self, interface: Interface) -> None:
        """Record the interface in the cache, so that the next load need not read the graph."""

    def copy_to(self, directory: Path) -> ModelSource:
        """Copy the files into `directory` and return a source that reads them. Raises `OSError`."""


class Model:
    """A network that is ready to compile. Create one with `hal.load`."""

    def __init__(
        self,
        name: str,
        interface: Interface,
        graph: onnx_ir.Model | None = None,
        source: ModelSource | None = None,
        source_files: Mapping[Path, FileFormat | None] | None = None,
    ) -> None:
        self.name = name
        self.interface = interface
        self.source = source
        self.source_files = dict(source_files or {})
        """The files that it was read from. The model file maps to its format, others to None."""
        self._graph = graph
        self._digest = source.digest if source else None

    @classmethod
    def from_ir(cls, graph: onnx_ir.Model, name: str = "model") -> Model:
        """For front ends: normalize `graph` in place, and take ownership. Raises `ModelError`."""
        from hal.graph.normalization import normalize_model

        return cls(name, normalize_model(graph, name), graph)

    @property
    def inputs(self) -> list[TensorDesc]:
        """The descriptors of the inputs, in order."""
        return self.interface.visible_inputs

    @property
    def outputs(self) -> list[TensorDesc]:
        """The descriptors of the outputs, in order."""
        return self.interface.visible_outputs

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the model's key-value properties."""
        return dict(self.interface.metadata)

    @cached_property
    def ir(self) -> onnx_ir.Model:
        """The caller's copy of the normalized graph, with read-only views of the weights.

        Modifying it does not affect this model. Pass it to `hal.load` to use the modified graph.
        """
        from hal.graph.copying import copy_model, create_read_only_view

        return copy_model(self.load_graph(), create_read_only_view)

    @property
    def is_loaded(self) -> bool:
        """Whether the graph and its weights are in memory."""
        return self._graph is not None

    def load_graph(self) -> onnx_ir.Model:
        """For internal use: return the graph, and retain it. The caller must not modify it."""
        self._graph = self.read_graph()
        return self._graph

    def read_graph(self) -> onnx_ir.Model:
        """Return the graph like `load_graph`, but do not retain it if it is not yet loaded."""
        if self._graph is not None:
            return self._graph
        if self.source is None:
            raise ValueError("a model needs a graph or a source")
        return self.source.read()

    @property
    def digest(self) -> str:
        """A hash of the graph and all of its weights."""
        if self._digest is None:
            from hal.graph.serialization import compute_graph_digest

            self._digest = compute_graph_digest(self.load_graph())
        return self._digest

    def to_proto(self) -> onnx.ModelProto:
        """Return the model as a `ModelProto` that contains its weights."""
        import onnx_ir

        return onnx_ir.serde.serialize_model(self.load_graph())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file. Weights that exceed protobuf's limit go to `<path>.data`.

        Raises `OptionError` for a path that `check_output_paths` rejects.
        """
        from hal.graph.serialization import list_output_paths, save_onnx

        graph = self.load_graph()
        self.check_output_paths(FileFormat.ONNX, *list_output_paths(graph, Path(path)))
        save_onnx(graph, Path(path))

    def check_output_paths(self, file_format: FileFormat, path: Path, *side_paths: Path) -> None:
        """Raise `OptionError` for another format's extension, or if saving would lose a source.

        Saving a model over its own file in the same format loses nothing, and is accepted.
        """
        check_extension(path, file_format)
        check_outputs_distinct([path, *side_paths])
        is_in_place = any(
            source_format is file_format and resolve_path(source_path) == resolve_path(path)
            for source_path, source_format in self.source_files.items()
        )
        if not is_in_place:
            check_inputs_preserved([path, *side_paths], self.source_files)

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[Any, ...]]:
        if self.source:
            return Model, (self.name, self.interface, None, self.source, self.source_files)
        from hal.graph.serialization import pack_model

        graph, weights = pack_model(self.load_graph())
        return _unpickle_model, (self.name, self.interface, graph, weights, self.source_files)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{desc.name}: {desc}" for desc in side)
            for side in (self.inputs, self.outputs)
        )
        return f"<Model {self.name} ({inputs}) -> ({outputs})>"


def _unpickle_model(
    name: str,
    interface: Interface,
    graph: bytes,
    weights: dict[str, Any],
    source_files: Mapping[Path, FileFormat | None],
) -> Model:
    from hal.graph.serialization import unpack_model

    return Model(name, interface, unpack_model(graph, weights), None, source_files)
