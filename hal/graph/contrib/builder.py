"""The builder that expansions use. It hides the differences between opsets 11 and later."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from hal.errors import DeclineError
from hal.graph.builder import GraphBuilder
from hal.graph.value_info import get_dtype, get_shape

Size = int | ir.Value
"""A static size, or an int32 scalar that is computed at run time."""

MIN_OPSET = 11
MAX_INDEX = 2**31 - 1
_SIZE_OPERATORS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
}


class ExpansionBuilder(GraphBuilder):
    """Adds the nodes that replace `node`.

    Arithmetic is in `float_dtype` and indices are int32. A Python number as a node input becomes a
    scalar of one of those types. Static sizes are computed here, so they add no nodes.
    """

    def __init__(
        self, graph: ir.Graph, node: ir.Node, inputs: Mapping[str, ir.Value], prefix: str
    ) -> None:
        super().__init__(graph, prefix=prefix)
        self.node = node
        self.inputs = inputs
        """The inputs that are present, by their names in the operator's signature."""
        self.attrs: dict[str, Any] = {name: attr.value for name, attr in node.attributes.items()}
        self.opset = graph.opset_imports[""]
        is_double = any(value.dtype == ir.DataType.DOUBLE for value in inputs.values())
        self.float_dtype = np.dtype(np.float64 if is_double else np.float32)

    def convert_input(self, item: Any) -> ir.Value:
        if type(item) in (int, float):
            return self.constant(item, np.int32 if isinstance(item, int) else self.float_dtype)
        return super().convert_input(item)

    def has_output(self, index: int) -> bool:
        """Return whether the node has this optional output."""
        return index < len(self.node.outputs) and bool(self.node.outputs[index].name)

    def get_positive_attribute(self, name: str) -> int:
        """Return a required integer attribute."""
        value = self.attrs.get(name)
        if not isinstance(value, int) or value < 1:
            raise DeclineError(f"its attribute {name!r} must be a positive integer, not {value}")
        return value

    def require_defaults(self, **defaults: Any) -> None:
        """Decline the node unless each of these attributes is omitted or has the given value."""
        for name, default in defaults.items():
            if self.attrs.get(name, default) != default:
                raise DeclineError(f"its attribute {name}={self.attrs[name]!r} is not supported")

    def reject_inputs(self, *names: str) -> None:
        """Decline the node if it has one of these inputs."""
        for name in names:
            if name in self.inputs:
                raise DeclineError(f"its input {name!r} is not supported")

    def require_inputs(self, *names: str) -> list[ir.Value]:
        """Return these inputs, or decline the node if it omits one."""
        for name in names:
            if name not in self.inputs:
                raise DeclineError(f"its input {name!r} is missing")
        return [self.inputs[name] for name in names]

    def get_rank(self, name: str, *supported_ranks: int) -> int:
        """Return the rank of an input, which must be known, and among any `supported_ranks`."""
        if (shape := self.inputs[name].shape) is None:
            raise DeclineError(f"the rank of its input {name!r} is unknown")
        if supported_ranks and len(shape) not in supported_ranks:
            raise DeclineError(f"rank {len(shape)} of its input {name!r} is not supported")
        return len(shape)

    def get_static_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of an input, which must be static."""
        if (shape := self.inputs[name].shape) is None or not shape.is_static():
            raise DeclineError(f"the shape of its input {name!r} is known only at run time")
        return shape.numpy()

    def get_size(self, name: str, axis: int) -> Size:
        """Return one dimension of an input."""
        shape = get_shape(self.inputs[name])
        if shape is not None and not -len(shape) <= axis < len(shape):
            raise DeclineError(f"rank {len(shape)} of its input {name!r} is not supported")
        if shape is not None and isinstance(size := shape[axis], int):
            return size
        return self.cast(self.add("Gather", self.add("Shape", self.inputs[name]), axis), np.int32)

    def compute_size(self, op_type: str, left: Size, right: Size) -> Size:
        """Apply Add, Sub, Mul or Div to two sizes."""
        if isinstance(left, int) and isinstance(right, int):
            return int(_SIZE_OPERATORS[op_type](left, right))
        return self.add(op_type, left, right)

    def create_shape(self, sizes: Sequence[Size]) -> ir.Value:
        """Return `sizes` as an int64 vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        vectors = [
            [size] if isinstance(size, int) else self.cast(self.reshape(size, [1]), np.int64)
            for size in sizes
        ]
        return self.add("Concat", *vectors, axis=0)

    def create_range(self, size: Size) -> ir.Value:
        """Return the int32 vector 0, 1, ..., size - 1."""
        if isinstance(size, int):
            return self.constant(np.arange(size), np.int32)
        return self.add("Range", 0, size, 1)

    def reshape(self, x: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        """Add a Reshape, in which a size of 0 copies the input's dimension."""
        return self.add("Reshape", x, self.create_shape(sizes))

    def slice(self, x: ir.Value, axis: int, start: Size, end: Size = MAX_INDEX) -> ir.Value:
        """Add a Slice of one axis."""
        return self.add("Slice", x, self.create_shape([start]), self.create_shape([end]), [axis])

    def add_with_axes(
        self, op_type: str, x: ir.Value, axes: Sequence[int], **attrs: Any
    ) -> ir.Value:
        """Add Unsqueeze, ReduceSum or ReduceMean, whose `axes` is an input in newer opsets."""
        if self.opset >= (18 if op_type == "ReduceMean" else 13):
            return self.add(op_type, x, axes, **attrs)
        return self.add(op_type, x, axes=list(axes), **attrs)

    def add_extremum(self, op_type: Literal["Min", "Max"], left: Size, right: Size) -> ir.Value:
        """Add Min or Max of two integers. Opset 11 defines them only for floats."""
        if self.opset > MIN_OPSET:
            return self.add(op_type, left, right)
        is_left = self.add("Less" if op_type == "Min" else "Greater", left, right)
        return self.add("Where", is_left, left, right)

    def widen(self, x: ir.Value) -> ir.Value:
        """Return `x` in `float_dtype`."""
        return x if get_dtype(x) == self.float_dtype else self.cast(x, self.float_dtype)

    def gather_rows(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        """Add a Gather for which a negative int32 index is out of range, as a large one is."""
        is_negative = self.add("Less", indices, 0)
        rows = self.add("Gather", table, self.add("Where", is_negative, MAX_INDEX, indices))
        rows.type = table.type
        return rows

    def add_bias(self, x: ir.Value, name: str = "bias") -> ir.Value:
        """Add the input `name` to `x`, if the node has it."""
        return self.add("Add", x, self.widen(self.inputs[name])) if name in self.inputs else x
