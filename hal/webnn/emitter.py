"""Emits the ONNX nodes of a builder's operators, folding constants and redundant transposes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.graph import metadata_keys
from hal.graph.builder import GraphBuilder, convert_to_onnx_dtype
from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.value_info import get_constant
from hal.webnn.arguments import Shape
from hal.webnn.operand import MLOperand

_OPSET = 21
_IR_VERSION = 10
_MAX_DEDUPLICATED_ELEMENTS = 16
"""Equal constants of up to this many elements are stored once."""

NodeInput = MLOperand | ir.Value | Array | Sequence[int]
"""An array becomes a constant, and a sequence of integers an int64 constant."""


def invert_permutation(permutation: Sequence[int]) -> Shape:
    """Return the inverse of `permutation`."""
    return tuple(map(permutation.index, range(len(permutation))))


class Emitter(GraphBuilder):
    """Collects one graph's nodes and constants. Each node records the WebNN operator it is for."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, ir.Value] = {}
        self._constant_cache: dict[tuple[Any, ...], ir.Value] = {}
        self._transposes: dict[ir.Value, tuple[ir.Value, Shape]] = {}
        """Maps each output of `add_transpose` to its input and permutation."""
        self._bool_sources: dict[ir.Value, ir.Value] = {}
        """Maps each output of `cast_to_uint8` to its input."""
        self._operator_names: set[str] = set()
        self._operator_name = ""
        self._node_indices = count()

    def begin_operator(self, operator: str, label: str) -> None:
        """Attribute subsequent nodes to `label`, or to a generated name like "conv2d_3"."""
        name = label
        if not label or label in self._operator_names:
            name = f"{label or operator}_{len(self._operator_names)}"
        self._operator_name = _reserve_unique_name(name, self._operator_names)
        self._node_indices = count()
        self.node_metadata = {
            metadata_keys.ORIGIN: self._operator_name,
            metadata_keys.SOURCE: f"webnn.{operator}",
        }

    def create_name(self) -> str:
        """Return the next node name: the operator's name, then "name/1", "name/2" and so on."""
        index = next(self._node_indices)
        return f"{self._operator_name}/{index}" if index else self._operator_name

    def convert_input(self, item: NodeInput) -> ir.Value:
        """Return the ONNX value of `item`, deduplicating small constants."""
        if isinstance(item, MLOperand):
            return item._value
        if isinstance(item, ir.Value):
            return item
        array = np.asarray(item, np.int64 if isinstance(item, list | tuple | range) else None)
        if array.size > _MAX_DEDUPLICATED_ELEMENTS:
            return self.add_constant(array)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constant_cache:
            self._constant_cache[key] = self.add_constant(array)
        return self._constant_cache[key]

    def get_constant_data(self, item: NodeInput) -> Array | None:
        """Return the contents of `item`, or None if it is not constant."""
        return item if isinstance(item, np.ndarray) else get_constant(self.convert_input(item))

    def add_input(self, name: str, shape: Shape, data_type: str) -> ir.Value:
        """Add a graph input."""
        self.inputs[name] = ir.val(name, convert_to_onnx_dtype(data_type), shape)
        return self.inputs[name]

    def add_constant(self, array: Array) -> ir.Value:
        """Add a constant that shares the memory of `array`. `build_model` names it."""
        return self.constant(array, name="constant")

    def add_elementwise(self, op_type: str, *inputs: NodeInput, **attrs: Any) -> ir.Value:
        """Add an element-wise node, moving a transpose that its inputs share to its output.

        The output transpose of one "nhwc" operator then cancels the input transpose of the next.
        """
        values = list(map(self.convert_input, inputs))
        permutations = {
            self._transposes.get(value, (value, ()))[1]
            for value in values
            if value.const_value is None
        }
        permutation = permutations.pop() if len(permutations) == 1 else ()
        if not permutation or any(len(value.shape or ()) > len(permutation) for value in values):
            return self.add(op_type, *values, **attrs)
        untransposed: list[NodeInput] = []
        for value in values:
            array = self.get_constant_data(value)
            if array is not None and array.ndim:
                array = np.array(array, copy=None, ndmin=len(permutation))
                untransposed.append(array.transpose(invert_permutation(permutation)))
            else:
                untransposed.append(self._transposes[value][0] if array is None else value)
        return self.add_transpose(self.add(op_type, *untransposed, **attrs), permutation)

    def add_transpose(self, item: NodeInput, permutation: Sequence[int]) -> ir.Value:
        """Transpose `item`, merging with a preceding transpose and folding a constant."""
        value, permutation = self.convert_input(item), tuple(permutation)
        if value in self._transposes:
            value, previous_permutation = self._transposes[value]
            permutation = tuple(previous_permutation[axis] for axis in permutation)
        if permutation == tuple(range(len(permutation))):
            return value
        if (array := self.get_constant_data(value)) is not None:
            key = value, permutation
            if key not in self._constant_cache:
                self._constant_cache[key] = self.add_constant(array.transpose(permutation))
            return self._constant_cache[key]
        if (node := value.producer()) and node.op_type == "DequantizeLinear":
            # Backends match a quantized operator by the DequantizeLinear directly before it.
            integers, *parameters = node.inputs
            axis = permutation.index(node.attributes.get_int("axis", 0))
            transposed = self.add_transpose(integers or value, permutation)
            return self.add("DequantizeLinear", transposed, *parameters, axis=axis)
        result = self.add("Transpose", value, perm=permutation)
        self._transposes[result] = value, permutation
        return result

    def add_reshape(self, item: NodeInput, shape: Iterable[int]) -> ir.Value:
        """Reshape `item`, folding a constant."""
        if (array := self.get_constant_data(item)) is not None:
            return self.convert_input(array.reshape(tuple(shape)))
        return self.add("Reshape", item, tuple(shape))

    def add_gather(self, item: NodeInput, indices: int | Sequence[int], axis: int) -> ir.Value:
        """Gather constant `indices` along `axis`, folding a constant. An integer drops the axis."""
        index_array = np.array(indices, np.int64)
        if (array := self.get_constant_data(item)) is not None:
            return self.convert_input(np.asarray(array.take(index_array, axis)))
        return self.add("Gather", item, index_array, axis=axis)

    def add_cast(self, item: NodeInput, from_type: str, to_type: str) -> ir.Value:
        """Cast `item` from `from_type` to `to_type`. Equal types need no node."""
        if from_type == to_type:
            return self.convert_input(item)
        return self.add_elementwise("Cast", item, to=convert_to_onnx_dtype(to_type))

    def cast_to_float32(self, operand: MLOperand) -> ir.Value:
        """Cast `operand` to float32, so that a multi-node float16 operator rounds only once."""
        return self.add_cast(operand, operand.data_type, "float32")

    def cast_to_bool(self, operand: MLOperand) -> ir.Value:
        """Convert a WebNN uint8 condition to ONNX's bool."""
        return self._bool_sources.get(operand._value) or self.add_cast(operand, "uint8", "bool")

    def cast_to_uint8(self, condition: ir.Value) -> ir.Value:
        """Convert an ONNX bool `condition` to WebNN's uint8."""
        result = self.add_cast(condition, "bool", "uint8")
        self._bool_sources[result] = condition
        return result

    def build_model(self, outputs: Mapping[str, ir.Value]) -> tuple[ir.Model, dict[str, str]]:
        """Return the model that computes `outputs`, and the ONNX name of each output.

        ONNX inputs and outputs share a namespace, so an output with an input's name is renamed.
        """
        output_names: dict[ir.Value, str] = {}
        for name, value in outputs.items():
            if value.producer() is None or value in output_names:
                self.begin_operator("identity", name)
                value = self.add("Identity", value)
            output_names[value] = name
        nodes, initializers, used_names = self.nodes, self.initializers, {*self.inputs, *outputs}
        for index, value in enumerate(initializers):
            value.name = _reserve_unique_name(f"constant_{index}", used_names)
        for value in (value for node in nodes for value in node.outputs):
            value.name = _reserve_unique_name(str(value.name), used_names)
        graph = ir.Graph(
            [],
            list(output_names),
            nodes=nodes,
            initializers=initializers,
            opset_imports={"": _OPSET},
            name="webnn",
        )
        remove_unused_nodes(graph)
        used_inputs = {name: value for name, value in self.inputs.items() if value.uses()}
        graph.inputs.extend(used_inputs.values())
        onnx_names = {}
        for value, name in output_names.items():
            value.name = onnx_names[name] = (
                _reserve_unique_name(f"{name}_output", used_names) if name in used_inputs else name
            )
        return ir.Model(graph, ir_version=_IR_VERSION, producer_name="nnhal"), onnx_names


def _reserve_unique_name(name: str, used_names: set[str]) -> str:
    """Append underscores to `name` until it is not in `used_names`, add it there, and return it."""
    while name in used_names:
        name += "_"
    used_names.add(name)
    return name
