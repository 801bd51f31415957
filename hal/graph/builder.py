"""The one builder of ONNX nodes and constants, for front ends, graph passes and plugins."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, Self, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from hal.descriptors import to_dtype


class GraphBuilder:
    """Creates nodes and constants on an onnx_ir `Tape`.

    With a `graph`, nodes are appended to it, constants become its initializers, and it imports each
    new domain. Without one, the caller takes `nodes` and `initializers`. Generated names start with
    `prefix`, which no other name in the model may start with.

    A subclass may override `create_name` and `convert_input`.
    """

    def __init__(self, graph: ir.Graph | None = None, *, prefix: str = "hal") -> None:
        self.graph = graph
        self.node_metadata: Mapping[str, str] = {}
        """The `metadata_props` of each node that is added from now on."""
        self._prefix = prefix
        self._name_counter = count()
        self._tape = ir.tape.Tape()
        self._initializers: list[ir.Value] = []
        self._target: ir.Graph | ir.Node | None = graph

    @property
    def nodes(self) -> Sequence[ir.Node]:
        """A copy of the list of all added nodes, in order."""
        return self._tape.nodes

    @property
    def initializers(self) -> Sequence[ir.Value]:
        """A copy of the list of all added constants, in order."""
        return tuple(self._initializers)

    def insert_before(self, node: ir.Node) -> Self:
        """Return a builder that inserts before `node`, and shares all other state with this one."""
        return self._copy_with_target(node)

    def append_to(self, subgraph: ir.Graph) -> Self:
        """Return a builder that appends to `subgraph`. Constants still go to `graph`."""
        return self._copy_with_target(subgraph)

    def create_name(self) -> str:
        """Return a new name for a node or a value."""
        return f"{self._prefix}::{next(self._name_counter)}"

    def convert_input(self, item: Any) -> ir.Value:
        """Return the value for a node input. An array or a list of integers becomes a constant."""
        if isinstance(item, ir.Value):
            return item
        if isinstance(item, np.ndarray | np.generic):
            return self.constant(item)
        if isinstance(item, list | tuple | range):
            return self.constant(list(map(operator.index, item)), np.int64)
        raise TypeError(f"cannot use {item!r} as a node input: wrap it in constant(data, dtype)")

    def constant(
        self, data: ArrayLike, dtype: DTypeLike | None = None, *, name: str | None = None
    ) -> ir.Value:
        """Add a constant. Without `dtype`, Python numbers become float64 or int64."""
        value = create_constant(create_tensor(data, dtype), name or self.create_name())
        self._initializers.append(value)
        if self.graph is not None:
            self.graph.register_initializer(value)
        return value

    def add(self, op_type: str, *inputs: Any, domain: str = "", **attrs: Any) -> ir.Value:
        """Add a node that has one output, and return that output."""
        return self.add_node(op_type, inputs, attrs, domain=domain)[0]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: int | Sequence[ir.Value] = 1,
        domain: str = "",
        name: str | None = None,
    ) -> Sequence[ir.Value]:
        """Add a node, and return its outputs. Their types and shapes are not inferred.

        An input or attribute of None is omitted. `outputs` is their number, or the values to use.
        """
        values = [None if item is None else self.convert_input(item) for item in inputs]
        # Loop's schema requires both of its optional inputs to be listed.
        while len(values) > (2 if op_type == "Loop" else 0) and values[-1] is None:
            values.pop()
        name = name or self.create_name()
        if isinstance(outputs, int):
            outputs = [ir.Value(name=f"{name}:{index}") for index in range(outputs)]
        outputs = self._tape.op_multi_out(
            op_type,
            values,
            attrs,
            outputs=outputs,
            domain=domain,
            name=name,
            metadata_props=dict(self.node_metadata) or None,
        )
        if (node := outputs[0].producer()) is not None:
            self._insert_node(node)
        return outputs

    def cast(self, value: Any, dtype: DTypeLike) -> ir.Value:
        """Add a Cast of `value` to `dtype`."""
        return self.add("Cast", value, to=convert_to_onnx_dtype(dtype).value)

    def _copy_with_target(self, target: ir.Graph | ir.Node) -> Self:
        builder = copy.copy(self)
        builder._target = target
        return builder

    def _insert_node(self, node: ir.Node) -> None:
        if isinstance(self._target, ir.Node):
            self._target.prepend(node)
        elif self._target is not None:
            self._target.append(node)
        if node.domain and self.graph is not None:
            self.graph.opset_imports.setdefault(node.domain, 1)


def create_tensor(data: ArrayLike, dtype: DTypeLike | None = None) -> ir.TensorProtocol:
    """Return `data` as a tensor. A C-contiguous numeric array of that `dtype` is not copied."""
    array = np.asarray(data, None if dtype is None else to_dtype(dtype), order="C")
    if array.dtype.kind not in "OSU":
        return ir.Tensor(array)
    encoded = [text.encode() if isinstance(text, str) else text for text in array.ravel().tolist()]
    return ir.StringTensor(np.array(encoded, object).reshape(array.shape))


def create_constant(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    """Return a value that holds `tensor` and belongs to no graph."""
    value_type, shape = ir.TensorType(tensor.dtype), cast(ir.Shape, tensor.shape)
    return ir.Value(name=name, type=value_type, shape=shape, const_value=tensor)


def convert_to_onnx_dtype(dtype: DTypeLike) -> ir.DataType:
    """Return the ONNX element type for a numpy type or its name."""
    return ir.DataType.from_numpy(to_dtype(dtype))
