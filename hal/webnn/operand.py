"""`MLOperand`: a value in a graph that is being built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from hal.arrays import convert_input
from hal.descriptors import TensorDesc
from hal.webnn.arguments import Shape
from hal.webnn.datatypes import MLOperandDataType
from hal.webnn.errors import ErrorPrefix

OperandLike: TypeAlias = "MLOperand | ArrayLike"
_BinaryMethod: TypeAlias = Callable[["MLOperand", OperandLike], "MLOperand"]


class _Builder(Protocol):
    """An operand's builder. Operators are looked up on it by name."""

    def constant(self, value: ArrayLike) -> MLOperand: ...


def _create_operator_overloads(name: str) -> tuple[_BinaryMethod, _BinaryMethod]:
    """Return the forward and reflected Python methods for the builder's binary operator `name`."""

    def convert_operand(self: MLOperand, other: OperandLike) -> MLOperand:
        if isinstance(other, MLOperand):
            return other
        with ErrorPrefix(name):
            desc = TensorDesc(name="the other operand", dtype=np.dtype(self.data_type), shape=None)
            return self._builder.constant(convert_input(other, desc))

    return (
        lambda self, other: self._call_operator(name, self, convert_operand(self, other)),
        lambda self, other: self._call_operator(name, convert_operand(self, other), self),
    )


class MLOperand:
    """An input, a constant or an operator's output, as returned by a builder's methods.

    It supports `+ - * / ** @`, unary `-` and `abs()`. If the other operand is a number or an array,
    it becomes a constant of this operand's type.
    """

    __slots__ = ("_builder", "_data_type", "_is_result", "_shape", "_value")
    __array_ufunc__ = None  # makes `array + operand` call __radd__

    def __init__(
        self,
        builder: _Builder,
        value: ir.Value,
        shape: Shape,
        data_type: MLOperandDataType,
        *,
        is_result: bool = True,
    ) -> None:
        self._builder = builder
        self._value = value
        self._shape = shape
        self._data_type = data_type
        self._is_result = is_result

    @property
    def shape(self) -> Shape:
        """The size of each axis. It is empty for a scalar."""
        return self._shape

    @property
    def data_type(self) -> MLOperandDataType:
        """The type of its elements, such as "float32"."""
        return self._data_type

    __add__, __radd__ = _create_operator_overloads("add")
    __sub__, __rsub__ = _create_operator_overloads("sub")
    __mul__, __rmul__ = _create_operator_overloads("mul")
    __truediv__, __rtruediv__ = _create_operator_overloads("div")
    __pow__, __rpow__ = _create_operator_overloads("pow")
    __matmul__, __rmatmul__ = _create_operator_overloads("matmul")

    def __neg__(self) -> MLOperand:
        return self._call_operator("neg", self)

    def __pos__(self) -> MLOperand:
        return self

    def __abs__(self) -> MLOperand:
        return self._call_operator("abs", self)

    def _call_operator(self, name: str, *operands: MLOperand) -> MLOperand:
        result: MLOperand = getattr(self._builder, name)(*operands)
        return result

    def __repr__(self) -> str:
        return f"<MLOperand {self.data_type}{list(self.shape)}>"
