"""The state of an import: `ImportSession` for the file, and a `Scope` for each subgraph call."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
from onnx_ir import Value

from hal.descriptors import Array
from hal.formats.tflite.constants import decode_constant
from hal.formats.tflite.emitter import Emitter, EmitterState, create_constant
from hal.formats.tflite.hybrid import dequantize_blockwise
from hal.formats.tflite.records import ModelFile, Shape, Subgraph, TensorInfo
from hal.formats.tflite.tensors import Tensor, get_nchw_perm
from hal.formats.tflite.variables import Variables

_MAX_CALL_DEPTH = 16


@dataclass
class ImportSession:
    """The state that all scopes of one import share."""

    file: ModelFile
    emitter_state: EmitterState
    is_delegated: bool = False
    """Whether this import is for the LiteRT delegate, which declines malformed operators."""
    is_resized: bool = False
    """Whether the input shapes differ from those in the file."""
    constants: dict[TensorInfo, Tensor] = field(default_factory=dict)
    hash_tables: dict[Hashable, tuple[Array, Array]] = field(default_factory=dict)
    """The (keys, values) of each hash table, by handle."""
    decline_reasons: dict[str, str] = field(default_factory=dict)
    """The reason that each unconverted operator was declined, by operator name."""
    has_malformed_operator: bool = False
    """Whether an operator was declined for invalid shapes or options."""
    nested_operators: list[tuple[str, set[str]]] = field(default_factory=list)
    """The name of each top-level operator, with the operator names in the subgraphs it calls."""
    side_effects: list[Value] = field(default_factory=list)
    """The dummy output of each unconverted operator that has no outputs."""

    def get_subgraph(self, index: int) -> Subgraph:
        """Return the subgraph at `index`, or raise `ValueError` if there is none."""
        if not 0 <= index < len(self.file.subgraphs):
            raise ValueError(f"subgraph {index} does not exist")
        return self.file.subgraphs[index]

    def load_constant(self, info: TensorInfo) -> Tensor:
        """Return a constant without dequantizing it. Each one is decoded once."""
        if info not in self.constants:
            array = decode_constant(info, self.emitter_state.memory_budget)
            value = create_constant(array, info.name)
            self.constants[info] = Tensor.from_value(replace(info, dtype=array.dtype), value)
        return self.constants[info]

    def get_declared_shape(self, info: TensorInfo) -> Shape:
        """Return the declared shape of a tensor, with None for each unreliable size.

        Only a signature with a dynamic dimension is reliable: others may hold placeholder sizes.
        """
        is_reliable = None in info.shape_signature and not self.is_resized
        return info.shape_signature if is_reliable else (None,) * len(info.shape_signature)

    def merge_declared_shape(
        self, inferred: Shape | None, info: TensorInfo, nchw: bool = False
    ) -> Shape | None:
        """Return `inferred`, with its unknown sizes taken from the declaration `info`."""
        declared = self.get_declared_shape(info)
        if nchw and len(declared) > 2:
            declared = tuple(declared[axis] for axis in get_nchw_perm(len(declared)))
        if inferred is None:
            return declared or None  # A file also declares an unknown rank as [].
        if len(inferred) != len(declared):
            return inferred
        return tuple(b if a is None else a for a, b in zip(inferred, declared, strict=True))


class Scope:
    """One call of a subgraph. `tensors` holds the tensors computed so far, by index."""

    def __init__(
        self,
        session: ImportSession,
        subgraph_index: int,
        emit: Emitter,
        variables: Variables,
        depth: int = 0,
    ) -> None:
        if depth > _MAX_CALL_DEPTH:
            raise ValueError(f"subgraph calls exceed the depth limit of {_MAX_CALL_DEPTH}")
        self.session = session
        self.subgraph_index = subgraph_index
        self.subgraph = session.get_subgraph(subgraph_index)
        self.emit = emit
        self.variables = variables
        self.depth = depth
        self.tensors: dict[int, Tensor] = {}
        self.producer_names: dict[int, str] = {}
        """The name of the operator that computed each tensor."""

    def create_child(
        self, subgraph_index: int, emit: Emitter | None = None, variables: Variables | None = None
    ) -> Scope:
        """Return a scope for a called subgraph. `emit` and `variables` default to this scope's."""
        emit, variables = emit or self.emit, variables or self.variables
        return Scope(self.session, subgraph_index, emit, variables, self.depth + 1)

    def has_tensor(self, index: int) -> bool:
        """Whether tensor `index` is a constant or has been computed."""
        return index in self.tensors or self.subgraph.tensors[index].data is not None

    def get_tensor(self, index: int) -> Tensor:
        """Return the computed tensor, constant or variable at `index`."""
        if index in self.tensors:
            return self.tensors[index]
        info = self.subgraph.tensors[index]
        if info.is_variable:
            return self.variables.read_variable(info, info)
        if info.data is None and 0 not in info.shape:
            raise ValueError(f"tensor {info.name!r} is read before any operator computes it")
        if info.block_quant:
            value = dequantize_blockwise(self.emit, info, self.session.load_constant)
            return Tensor.from_value(replace(info, dtype=np.dtype(np.float32)), value)
        return self.session.load_constant(info)
