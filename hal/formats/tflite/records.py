"""The contents of a TFLite file, as dataclasses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hal.descriptors import Array

Shape = tuple[int | None, ...]
"""Dimension sizes, with None for a dynamic one."""

_CUSTOM_OPERATOR_CODE = 32


class OperatorOptions(dict[str, Any]):
    """An operator's options, keyed by schema field name. As in LiteRT, a missing option is 0."""

    def __missing__(self, key: str) -> int:
        return 0


@dataclass(frozen=True, eq=False)
class Quantization:
    """Affine quantization: one scale and zero point per tensor, or per index of `axis`."""

    scales: Array
    zero_points: Array
    axis: int | None = None

    def is_equivalent(self, other: Quantization | None) -> bool:
        """Whether `other` has the same scales and zero points."""
        return (
            other is not None
            and np.array_equal(self.scales, other.scales)
            and np.array_equal(self.zero_points, other.zero_points)
        )


@dataclass
class BlockQuantization:
    """Quantization with a scale and an optional zero point for each block of `block_shape`."""

    scales: TensorInfo
    zero_points: TensorInfo | None
    block_shape: tuple[int, ...]


@dataclass
class Sparsity:
    """The storage format of a sparse constant. A level is a dense size or (segments, indices)."""

    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: list[int | tuple[Array, Array]]


@dataclass(eq=False)
class TensorInfo:
    """A tensor's declaration. `dtype` is None for a resource handle or a tensor list."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...] = ()
    shape_signature: Shape = ()
    """`shape`, with None for each dynamic dimension."""
    data: Array | None = None
    is_variable: bool = False
    quant: Quantization | None = None
    sparsity: Sparsity | None = None
    block_quant: BlockQuantization | None = None
    has_unsupported_quant: bool = False
    """Whether it uses a quantization scheme that the parser does not read."""


@dataclass
class Operator:
    """An operator. `inputs` and `outputs` are tensor indices, with -1 for an omitted tensor."""

    type: str
    code: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: OperatorOptions
    custom_options: bytes

    @property
    def is_custom(self) -> bool:
        """Whether `type` is the name of a custom operator rather than a builtin one."""
        return self.code == _CUSTOM_OPERATOR_CODE

    @property
    def subgraph_indices(self) -> list[int]:
        """The indices of the subgraphs that the operator calls."""
        return [value for key, value in self.options.items() if key.endswith("subgraph_index")]


@dataclass
class Subgraph:
    """The main graph, the graph of a signature, or the body of a control-flow operator."""

    name: str
    tensors: list[TensorInfo]
    operators: list[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass
class Signature:
    """An entry point. `inputs` and `outputs` map its names to tensor indices in the subgraph."""

    subgraph_index: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass
class ModelFile:
    """A parsed file. Tensor data are views of the file's bytes."""

    name: str
    size: int
    """The size in bytes, including external buffers."""
    subgraphs: list[Subgraph] = field(default_factory=list)
    signatures: dict[str, Signature] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)


def format_operator_name(subgraph_index: int, operator_index: int, operator: Operator) -> str:
    """Return the operator's name in plans and messages, such as `subgraph_1/ADD_0`."""
    prefix = f"subgraph_{subgraph_index}/" if subgraph_index else ""
    return f"{prefix}{operator.type}_{operator_index}"
