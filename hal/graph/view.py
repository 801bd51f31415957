"""The backends' view of a graph: a list of operators, each a node or a quantized group."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from hal.descriptors import Array, Dim, QuantParams, TensorDesc
from hal.graph import metadata_keys
from hal.graph.qdq_groups import QdqGroup, QuantizedValue, find_qdq_groups
from hal.graph.schemas import get_default_attributes, get_schema
from hal.graph.size_annotations import get_size_values, get_sizes, has_size_values
from hal.graph.traversal import get_dependencies, get_name
from hal.graph.value_info import (
    describe_graph_io,
    describe_value,
    get_constant,
    get_dtype,
    get_shape,
    is_standard_op,
)
from hal.ops.sizes import Size


class Operand:
    """An input or output of an operator. In a group it is the integer tensor, with `quant`."""

    def __init__(self, value: ir.Value, quant: QuantParams | None = None) -> None:
        self.value = value
        self.quant = quant
        self.name = get_name(value)

    @cached_property
    def desc(self) -> TensorDesc:
        """Its name, type, shape and quantization."""
        return describe_value(self.value, self.quant)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The same as `desc.dtype`, without creating the descriptor."""
        return get_dtype(self.value)

    @property
    def shape(self) -> tuple[Dim, ...] | None:
        """The same as `desc.shape`, without creating the descriptor."""
        return get_shape(self.value)

    @property
    def sizes(self) -> tuple[Size, ...] | None:
        """Its shape as integers and, with `symbolic_shapes`, expressions. None if not all known."""
        return get_sizes(self.value)

    @property
    def size_values(self) -> Array | None:
        """With `symbolic_shapes`, its elements as sizes if it is folded shape arithmetic."""
        return get_size_values(self.value)

    @property
    def is_constant(self) -> bool:
        """Whether its content is known at compile time."""
        return self.value.const_value is not None

    @property
    def constant(self) -> Array | None:
        """Its read-only content if that is known at compile time, else None."""
        array = get_constant(self.value)
        if array is not None:
            array = array.view()  # The model and other backends share the weights.
            array.flags.writeable = False
        return array

    def __repr__(self) -> str:
        return f"<Operand {self.name}: {self.desc}>"


class Op:
    """One operator: a node, or a quantized group, which is placed and compiled as a unit.

    `inputs` and `outputs` follow ONNX's order, with None for an omitted one that is not last. A
    group that only changes the quantization has the type "Identity".
    """

    def __init__(
        self, node: ir.Node, opsets: dict[str, int], group: QdqGroup | None = None
    ) -> None:
        self.node = node
        """The main node."""
        self.nodes = group.nodes if group else [node]
        """All of its nodes, in order."""
        self.quantized = group is not None
        self.activation = group.activation if group else None
        """A group's Relu or Clip, as real (minimum, maximum) bounds, applied before rounding."""
        self.type = "Identity" if group and is_standard_op(node, "QuantizeLinear") else node.op_type
        self.domain = node.domain
        """Empty for ONNX's standard operators."""
        self.name = get_name(node)
        self.opsets = opsets
        self._group = group

    @property
    def opset(self) -> int:
        """The graph's opset for this operator's domain."""
        return self.opsets[self.domain]

    @property
    def schema(self) -> OpSchema | None:
        """ONNX's schema of the operator in that opset, or None for a custom operator."""
        return get_schema(self.domain, self.type, self.opset)

    @property
    def source(self) -> str | None:
        """The operator that a front end translated to this one, such as "tflite.MEAN"."""
        return self.node.metadata_props.get(metadata_keys.SOURCE)

    @property
    def user_names(self) -> list[str]:
        """The names of the user's nodes that it represents."""
        return list(dict.fromkeys(map(get_user_name, self.nodes)))

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """Its attributes and their defaults, as numbers, strings, lists, arrays or `ir.Graph`s."""
        explicit = self.node.attributes.values() if self.type == self.node.op_type else ()
        defaults = get_default_attributes(self.schema) if self.schema else ()
        return {attr.name: _convert_attribute(attr) for attr in (*defaults, *explicit)}

    @cached_property
    def inputs(self) -> list[Any]:
        """A list of `Operand`, or None where an optional input is skipped."""
        return _create_operands(
            self._group.inputs if self._group else _pair_without_quant(self.node.inputs)
        )

    @cached_property
    def outputs(self) -> list[Any]:
        """A list of `Operand`, or None where an optional output is skipped."""
        return _create_operands(
            self._group.outputs if self._group else _pair_without_quant(self.node.outputs)
        )

    def input(self, index: int) -> Operand | None:
        """Return the input at `index`, or None if the node omits it."""
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def reads(self) -> list[ir.Value]:
        """The non-constant values that it consumes, including those that its subgraphs capture."""
        values = (
            [v for v, _ in self._group.inputs if v] if self._group else get_dependencies(self.node)
        )
        return [value for value in values if value.const_value is None]

    @property
    def writes(self) -> list[ir.Value]:
        """The named values that it produces."""
        values = [v for v, _ in self._group.outputs if v] if self._group else self.node.outputs
        return [value for value in values if value.name]

    def __repr__(self) -> str:
        return f"<Op {self.name}: {'quantized ' * self.quantized}{self.type}>"


class Graph:
    """A normalized onnx_ir model `ir`, with all or some of its operators as `ops`."""

    def __init__(
        self, model: ir.Model, ops: Sequence[Op] | None = None, *, grouped: bool = True
    ) -> None:
        self.ir = model
        self._grouped = grouped
        if ops is not None:
            self.ops = list(ops)

    @cached_property
    def ops(self) -> list[Op]:
        """The operators, in topological order."""
        graph, opsets = self.ir.graph, dict(self.ir.opset_imports)
        groups = find_qdq_groups(graph) if self._grouped else {}
        absorbed_nodes = {node for group in groups.values() for node in group.output_nodes}
        for node in {node for group in groups.values() for node in group.input_nodes}:
            value = node.outputs[0]
            if not value.is_graph_output() and all(use.node in groups for use in value.uses()):
                absorbed_nodes.add(node)
        return [Op(node, opsets, groups.get(node)) for node in graph if node not in absorbed_nodes]

    @property
    def opset(self) -> int:
        """The opset of ONNX's standard operators."""
        return self.ir.opset_imports[""]

    @cached_property
    def inputs(self) -> list[Operand]:
        """The inputs that an executor receives, in order."""
        values = (value for value in self.ir.graph.inputs if not has_size_values(value))
        return [Operand(value, describe_graph_io(value).quant) for value in values]

    @cached_property
    def outputs(self) -> list[Operand]:
        """The outputs that an executor returns, in order."""
        return [Operand(value, describe_graph_io(value).quant) for value in self.ir.graph.outputs]


def get_user_name(node: ir.Node) -> str:
    """Return the name of the user's node from which `node` was derived."""
    return node.metadata_props.get(metadata_keys.ORIGIN) or get_name(node)


def _pair_without_quant(values: Iterable[ir.Value | None]) -> list[QuantizedValue]:
    return [(value, None) for value in values]


def _create_operands(values: Iterable[QuantizedValue]) -> list[Operand | None]:
    operands = [Operand(value, quant) if value and value.name else None for value, quant in values]
    while operands and operands[-1] is None:
        operands.pop()
    return operands


def _convert_attribute(attr: ir.Attr) -> Any:
    if attr.type is ir.AttributeType.TENSOR:
        return attr.value.numpy()
    return list(attr.value) if isinstance(attr.value, tuple) else attr.value
