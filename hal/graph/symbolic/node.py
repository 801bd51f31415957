"""The operands of one node, as the inference rules read them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.graph.size_annotations import get_sizes
from hal.graph.symbolic.guards import Guards, UnresolvedError
from hal.graph.view import Op, Operand
from hal.ops.sizes import Size

MAX_ELEMENT_COUNT = 64
"""The elements of a larger tensor are not tracked."""
_MAX_FLOAT_TERM = 1 << 12
"""A float constant with a larger numerator or denominator, such as 0.3, is rounded in products."""


@dataclass(frozen=True)
class Ratio:
    """A floating-point element. `denominator` is positive."""

    numerator: Size
    denominator: Size = 1


@dataclass(frozen=True)
class SymbolicNode:
    """A node with the known elements of its inputs. Accessors raise `UnresolvedError`."""

    op: Op
    guards: Guards
    input_elements: list[Array | None]
    """For each input that is not a constant, an object array of `Size` or `Ratio`, if known."""

    def has_input(self, index: int) -> bool:
        """Return whether the optional input at `index` is present."""
        return self.op.input(index) is not None

    def get_shape(self, index: int = 0) -> list[Size]:
        """Return the shape of an input."""
        sizes = get_sizes(self._get_operand(index).value)
        if sizes is None:
            raise UnresolvedError(f"the shape of input {index} is unknown")
        return list(map(self.guards.resolve, sizes))

    def get_shapes(self) -> list[list[Size]]:
        """Return the shapes of the inputs that are present."""
        return [self.get_shape(index) for index, value in enumerate(self.op.inputs) if value]

    def has_elements(self, index: int) -> bool:
        """Return whether the input at `index` is a constant or has tracked elements."""
        return self._get_operand(index).is_constant or self.input_elements[index] is not None

    def get_elements(self, index: int = 0) -> Array:
        """Return an input's content: `Size`s for integers and booleans, `Ratio`s for floats."""
        tensor = self._get_operand(index).value.const_value
        if tensor is not None and tensor.size <= MAX_ELEMENT_COUNT:
            return map_elements(_convert_constant, tensor.numpy())
        if (elements := self.input_elements[index]) is None:
            raise UnresolvedError(f"the elements of input {index} are unknown")
        return map_elements(self._resolve_element, elements)

    def get_list(self, index: int, attribute: str = "", default: Any = None) -> list[Any]:
        """Return the flat content of an input, which older opsets have as an `attribute`."""
        if attribute in self.op.attrs:
            return list(np.ravel(self.op.attrs[attribute]).tolist())
        if default is not None and not self.has_input(index):
            return list(default)
        return list(self.get_elements(index).flat)

    def get_integers(self, index: int, attribute: str = "", default: Any = None) -> list[int]:
        """Like `get_list`, for an operand that must be constant."""
        elements = self.get_list(index, attribute, default)
        if not all(isinstance(element, int) for element in elements):
            raise UnresolvedError(f"input {index} is not constant")
        return elements

    def get_signature(self) -> Hashable:
        """Return a key that is equal for nodes with the same output shapes and guards."""
        op = self.op
        inputs = []
        for operand, elements in zip(op.inputs, self.input_elements, strict=False):
            tensor = operand.value.const_value if operand else None
            if tensor is not None and tensor.size <= MAX_ELEMENT_COUNT:
                elements = tensor.numpy()
            content = None if elements is None else tuple(elements.flat)
            inputs.append(operand and (operand.dtype, operand.sizes, operand.is_constant, content))
        attributes = [ir.serde.serialize_attribute(attr) for attr in op.node.attributes.values()]
        serialized = tuple(attribute.SerializeToString() for attribute in attributes)
        outputs = tuple(bool(value.name) for value in op.node.outputs)
        return op.domain, op.type, serialized, tuple(inputs), outputs

    def _get_operand(self, index: int) -> Operand:
        if (operand := self.op.input(index)) is None:
            raise UnresolvedError(f"input {index} is absent")
        return operand

    def _resolve_element(self, element: Size | Ratio) -> Size | Ratio:
        resolve = self.guards.resolve
        if isinstance(element, Ratio):
            return Ratio(resolve(element.numerator), resolve(element.denominator))
        return resolve(element)


def map_elements(function: Any, *arrays: Array) -> Array:
    """Return an object array of `function` applied to the elements of the broadcast `arrays`."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _convert_constant(element: object) -> int | Ratio:
    if isinstance(element, int):
        return int(element)
    if isinstance(element, float) and np.isfinite(element):
        numerator, denominator = element.as_integer_ratio()
        if denominator == 1 or max(abs(numerator), denominator) <= _MAX_FLOAT_TERM:
            return Ratio(numerator, denominator)
    raise UnresolvedError(f"the constant {element!r} is not an integer or a short binary fraction")
