"""The importer's `GraphBuilder`, which adds shape inference, constant folding and budgets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Value, serde

from hal.descriptors import Array
from hal.formats.tflite.budget import Budget
from hal.formats.tflite.folding import FOLD_KERNELS, fold_operator
from hal.formats.tflite.records import Shape
from hal.graph import builder, metadata_keys, value_info
from hal.graph.builder import GraphBuilder, convert_to_onnx_dtype, create_tensor
from hal.graph.schemas import get_schema
from hal.graph.serialization import INLINE_BYTES
from hal.graph.value_info import get_constant

OPSET = 21
Operand = Value | Array | Sequence[int] | float | None
"""A node input. A list becomes int64, and a number takes the type of the node's first input."""

SLICE_END = np.iinfo(np.int64).max
"""The `ends` value of a Slice that selects up to the end of the axis."""


class EmitterState:
    """The main graph, the names and the budgets that all emitters of one model share."""

    def __init__(self, file_size: int, operator_count: int) -> None:
        self.main_graph = ir.Graph([], [], nodes=[], name="main", opset_imports={"": OPSET})
        self.origin = ""
        """The name of the TFLite operator that is being converted, such as `ADD_0`."""
        self.source = ""
        """The type of that operator, such as `tflite.ADD`."""
        # The largest expansion in real files is sparse or 2-bit weights converted to float32.
        max_bytes = 64 * file_size + (16 << 20)
        self.memory_budget = Budget(
            max_bytes, f"its constants exceed the memory limit of {max_bytes} bytes for its size"
        )
        # A subgraph is converted once per call. Nodes and edges each count as 1.
        max_nodes = min(file_size // 4, 1000 * operator_count) + 2000
        self.node_budget = Budget(
            max_nodes, f"its subgraph calls exceed the limit of {max_nodes} nodes and edges"
        )
        self._name_counts: dict[str, int] = {}

    def reserve_name(self, name: str) -> str:
        """Reserve and return `name`, with a numeric suffix if it is already in use."""
        self.memory_budget.consume(len(name))
        unique_name = name
        while unique_name in self._name_counts:
            self._name_counts[name] += 1
            unique_name = f"{name}_{self._name_counts[name]}"
        self._name_counts[unique_name] = 0
        return unique_name


class Emitter(GraphBuilder):
    """Appends nodes to the main graph or to a control-flow body.

    `emit("Add", a, b)` adds a standard operator and infers its output, or folds it to a constant.
    An *auxiliary* node, such as a layout change, does not report a TFLite operator as its source.
    """

    graph: ir.Graph

    def __init__(self, state: EmitterState, graph: ir.Graph | None = None) -> None:
        super().__init__(state.main_graph if graph is None else graph)
        self.state = state

    def create_nested(self) -> Emitter:
        """Return an emitter for a new body graph, whose nodes may read this graph's values."""
        name = self.state.reserve_name(f"{self.state.origin}/body")
        return Emitter(self.state, ir.Graph([], [], nodes=[], name=name))

    def add_input(self, name: str, dtype: np.dtype[Any], shape: Shape | None) -> Value:
        """Add a graph input and return it."""
        value = set_type(Value(name=self.state.reserve_name(name)), dtype, shape)
        self.graph.inputs.append(value)
        return value

    def add_output(self, value: Value) -> Value:
        """Add a graph output and return it. An Identity copies `value` where ONNX requires one."""
        producer = value.producer()
        if producer is None or producer.graph is not self.graph or value.is_graph_output():
            (copy,) = self.add_untyped("Identity", [value], auxiliary=True)
            value = set_type(copy, get_dtype(value), get_shape(value))
        self.graph.outputs.append(value)
        return value

    def __call__(
        self, op_type: str, *inputs: Operand, auxiliary: bool = False, **attrs: Any
    ) -> Value:
        """Add a standard operator that has one output, and return that output."""
        return self.add_typed(op_type, 1, *inputs, auxiliary=auxiliary, **attrs)[0]

    def add_typed(
        self,
        op_type: str,
        output_count: int,
        *inputs: Operand,
        auxiliary: bool = False,
        **attrs: Any,
    ) -> list[Value]:
        """Add a standard operator with `output_count` outputs, and return them with types."""
        values = _convert_operands(inputs)
        if (
            op_type in FOLD_KERNELS
            and (array := self._try_fold(op_type, values, attrs)) is not None
        ):
            return [create_constant(array)]
        results = self.add_untyped(
            op_type, values, attrs, output_count=output_count, auxiliary=auxiliary
        )
        if node := results[0].producer():
            _infer_output_types(node)
        return list(results)

    def add_untyped(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attrs: Mapping[str, Any] | None = None,
        *,
        output_count: int = 1,
        domain: str = "",
        auxiliary: bool = False,
    ) -> Sequence[Value]:
        """Add a node without folding or inference. The caller sets the types of its outputs."""
        state = self.state
        state.node_budget.consume(1 + output_count)
        name = state.reserve_name(f"{state.origin}/{op_type}")
        results = [
            Value(name=state.reserve_name(f"{name}:{index}")) for index in range(output_count)
        ]
        self.node_metadata = {metadata_keys.ORIGIN: state.origin}
        if not auxiliary:
            self.node_metadata |= {metadata_keys.SOURCE: state.source}
        state.main_graph.opset_imports.setdefault(domain, 4 if domain == "ai.onnx.ml" else 1)
        values = _convert_operands(inputs)
        return self.add_node(op_type, values, attrs, outputs=results, domain=domain, name=name)

    def convert_input(self, item: Value) -> Value:
        """Register a constant as an initializer when a node first reads it."""
        tensor = item.const_value
        if tensor is None or item.graph is self.graph:
            return item
        graph = self.state.main_graph
        if tensor.dtype == ir.DataType.STRING or tensor.nbytes <= INLINE_BYTES:
            graph = self.graph  # Shape inference cannot read the constants of an outer graph.
            if item.graph is not None:
                item = create_constant(tensor.numpy())
        if item.graph is None:
            item.name = self.state.reserve_name(item.name or f"{self.state.origin}/constant")
            graph.register_initializer(item)
        return item

    def cast(self, value: Value, dtype: Any) -> Value:
        """Cast `value` to a numpy `dtype`, unless it already has that type."""
        if get_dtype(value) == dtype:
            return value
        return self("Cast", value, to=convert_to_onnx_dtype(dtype).value)

    def make_vector(self, *items: Value | int) -> Value:
        """Concatenate integers, scalars and vectors into one int64 vector."""
        vectors = [
            create_constant(np.array([item], np.int64))
            if isinstance(item, int)
            else self.reshape(self.cast(item, np.int64), [-1])
            for item in items
        ]
        return vectors[0] if len(vectors) == 1 else self("Concat", *vectors, axis=0)

    def get_dims(self, value: Value, start: int = 0, end: int | None = None) -> Value:
        """Return `shape[start:end]` of `value` as a vector, which is a constant if it is static."""
        shape = get_shape(value)
        if shape is not None and None not in shape[start:end]:
            return create_constant(np.array(shape[start:end], np.int64))
        return self("Shape", value, start=start, end=end)

    def reshape(self, value: Value, shape: Sequence[int] | Value) -> Value:
        """Reshape `value`, unless it already has `shape`. A size of 0 is literal, as in TFLite."""
        sizes = get_constant(shape) if isinstance(shape, Value) else np.array(shape, np.int64)
        if sizes is None:
            return self("Reshape", value, shape, allowzero=1)
        target = tuple(None if size == -1 else size for size in sizes.tolist())
        current = get_shape(value)
        if current is not None and (current == target or (len(current) == 1 and target == (None,))):
            return value
        return self("Reshape", value, sizes, allowzero=1 if 0 in target else None)

    def transpose(self, value: Value, perm: Sequence[int], auxiliary: bool = False) -> Value:
        """Transpose `value`, unless `perm` is the identity permutation."""
        if list(perm) == list(range(len(perm))):
            return value
        return self("Transpose", value, perm=list(perm), auxiliary=auxiliary)

    def slice_axis(self, value: Value, axis: int, start: Value | int, end: Value | int) -> Value:
        """Select `start:end` along `axis`."""
        return self("Slice", value, self.make_vector(start), self.make_vector(end), [axis])

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        """Add a Where, with casts for the types that engines have no Where kernel for."""
        dtype = get_dtype(if_true)
        operands = (self.cast(value, widen_dtype(dtype)) for value in (if_true, if_false))
        return self.cast(self("Where", condition, *operands), dtype)

    def widen_integers(self, value: Value) -> Value:
        """Cast `value` to the result of `widen_dtype`."""
        return self.cast(value, widen_dtype(get_dtype(value)))

    def _try_fold(
        self, op_type: str, values: list[Value | None], attrs: dict[str, Any]
    ) -> Array | None:
        arrays = [array for value in values if (array := get_constant(value)) is not None]
        result = fold_operator(op_type, arrays, attrs) if len(arrays) == len(values) else None
        if result is not None and not np.may_share_memory(result, arrays[0]):
            self.state.memory_budget.consume(result.nbytes)
        return result


def create_constant(array: Array, name: str | None = None) -> Value:
    """Return a constant that belongs to no graph until a node reads it."""
    return builder.create_constant(create_tensor(array), name)


def set_type(value: Value, dtype: np.dtype[Any], shape: Shape | None) -> Value:
    """Set the element type and the shape of `value`, and return it."""
    value.type = ir.TensorType(convert_to_onnx_dtype(dtype))
    value.shape = None if shape is None else ir.Shape(shape)
    return value


def get_dtype(value: Value) -> np.dtype[Any]:
    """Return the numpy element type of `value`."""
    if value.dtype is None:
        raise ValueError(f"the element type of {value.name!r} is unknown")
    return value.dtype.numpy()


def get_shape(value: Value) -> Shape | None:
    """Return the shape of `value` with None for each dynamic size, or None for an unknown rank."""
    sizes = value_info.get_shape(value)
    return None if sizes is None else tuple(s if isinstance(s, int) else None for s in sizes)


def count_elements(value: Value) -> int | None:
    """Return the number of elements of `value`, or None if its shape is dynamic."""
    shape = get_shape(value)
    return None if shape is None or None in shape else math.prod(size or 0 for size in shape)


def widen_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a type that represents all values of `dtype` and that all engine kernels support."""
    if dtype.kind in "biu" and dtype.itemsize < 4:
        return np.dtype(np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def _convert_operands(operands: Sequence[Operand]) -> list[Value | None]:
    """Convert each `Operand` to a value, and drop trailing omitted inputs."""
    values: list[Value | None] = []
    for item in operands:
        if isinstance(item, int | float):
            assert values[0] is not None
            item = np.array(item).astype(get_dtype(values[0]))
        elif isinstance(item, Sequence):
            item = np.array(item, np.int64)
        values.append(item if item is None or isinstance(item, Value) else create_constant(item))
    while values and values[-1] is None:
        values.pop()
    return values


def _infer_output_types(node: ir.Node) -> None:
    input_types, input_data = {}, {}
    for value in filter(None, node.inputs):
        name, tensor = value.name or "", value.const_value
        input_types[name] = onnx.helper.make_tensor_type_proto(
            convert_to_onnx_dtype(get_dtype(value)).value, get_shape(value)
        )
        if tensor is not None and tensor.size <= 64 and tensor.dtype != ir.DataType.STRING:
            input_data[name] = serde.serialize_tensor(tensor)
    schema = get_schema("", node.op_type, OPSET)
    assert schema is not None
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    output_types = onnx.shape_inference.infer_node_outputs(
        schema, serde.serialize_node(node), input_types, input_data, opset_imports=opsets
    )
    for value in node.outputs:
        proto = output_types.get(value.name or "", onnx.TypeProto()).tensor_type
        sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in proto.shape.dim]
        if any(size is not None and size < 0 for size in sizes):
            raise ValueError(f"the output shape {sizes} has a negative size")
        value.type = ir.TensorType(ir.DataType(proto.elem_type)) if proto.elem_type else None
        value.shape = ir.Shape(sizes) if proto.HasField("shape") else None
