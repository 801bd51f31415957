"""What defines a contrib operator: its signature, its shape rule and its expansion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from hal.descriptors import Dim
from hal.graph.contrib.builder import ExpansionBuilder


class OutputType(NamedTuple):
    """An ONNX element type, or 0 if it is unknown, and a shape, or None if the rank is unknown."""

    element_type: int
    shape: Sequence[Dim] | None


@dataclass(frozen=True)
class ContribOperator:
    """One operator. The names in `inputs` and `attributes` are separated by spaces."""

    op_type: str
    inputs: str
    """The leading inputs, in order. An optional one ends in "?". A node with more is declined."""
    attributes: str
    """The attributes that `expand` handles. A node with any other is declined."""
    infer: Callable[[InputTypes], Sequence[OutputType]]
    expand: Callable[[ExpansionBuilder], Sequence[ir.Value]]
    """Returns the leading outputs, or raises `DeclineError`. The caller casts them."""
    domain: str = "com.microsoft"
    has_packed_weights: bool = False
    size_input: str | None = None
    """The input whose content determines the shapes of the outputs after the first."""


class InputTypes:
    """The input types and attributes of a node, during onnx's shape inference."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def has_input(self, index: int) -> bool:
        """Return whether the input is present and has a type."""
        return self._get_tensor_type(index) is not None

    def get_element_type(self, index: int) -> int:
        """Return the ONNX element type of an input, or 0 if it is unknown."""
        tensor_type = self._get_tensor_type(index)
        return 0 if tensor_type is None else int(tensor_type.elem_type)

    def get_shape(self, index: int) -> list[Dim] | None:
        """Return the shape of an input, or None if its rank is unknown."""
        tensor_type = self._get_tensor_type(index)
        if tensor_type is None or not tensor_type.HasField("shape"):
            return None
        dims = tensor_type.shape.dim
        return [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims]

    def get_size(self, index: int, axis: int) -> Dim:
        """Return one dimension of an input, or None if it is unknown."""
        shape = self.get_shape(index) or []
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def get_integer(self, index: int) -> int | None:
        """Return the content of a constant input with one element, or else None."""
        tensor = self._context.get_input_data(index) if self.has_input(index) else None
        return None if tensor is None else int(onnx.numpy_helper.to_array(tensor).item())

    def get_attribute(self, name: str, default: Any = None) -> Any:
        """Return the value of an attribute, or `default` if the node omits it."""
        attribute = self._context.get_attribute(name)
        return default if attribute is None else onnx.helper.get_attribute_value(attribute)

    def _get_tensor_type(self, index: int) -> Any:
        is_listed = index < self._context.get_num_inputs()
        type_proto = self._context.get_input_type(index) if is_listed else None
        return None if type_proto is None else type_proto.tensor_type


def infer_like_first_input(types: InputTypes) -> list[OutputType]:
    """The shape rule of an operator whose output has the type and shape of its first input."""
    return [OutputType(types.get_element_type(0), types.get_shape(0))]


def combine_sizes(function: Callable[..., int], *sizes: Dim) -> int | None:
    """Return `function(*sizes)` if all sizes are static, or else None."""
    return function(*sizes) if all(isinstance(size, int) for size in sizes) else None
