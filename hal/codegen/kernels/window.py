"""The geometry that convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hal.codegen.addressing import sum_products
from hal.codegen.expressions import Expression, Opcode, Value, join_conditions
from hal.codegen.statements import FunctionBuilder
from hal.codegen.symbolic import Shape, may_be_less


@dataclass(frozen=True)
class Window:
    """On each axis, tap `t` of output `o` reads `(o*stride + t*dilation - pad) / input_dilation`.

    It reads padding where that is not an integer or is outside the input.
    """

    input_shape: Shape = ()
    output_shape: Shape = ()
    kernel_shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: Shape = ()
    """The padding before each axis."""
    input_dilations: tuple[int, ...] = ()
    """Above 1 only in a transposed convolution, where they are its strides."""

    @property
    def rank(self) -> int:
        return len(self.input_shape)

    @property
    def tap_count(self) -> int:
        return math.prod(self.kernel_shape)

    def locate_input(
        self, code: FunctionBuilder, output: Sequence[Value], tap: Sequence[Value]
    ) -> tuple[list[Expression], Expression | None]:
        """Return the input indices of a tap, and a mask that is false where it reads padding.

        The mask is None if no tap of any output within `output_shape` reads padding.
        """
        indices, conditions = [], []
        for axis, input_dilation in enumerate(self.input_dilations):
            stride, dilation, pad = self.strides[axis], self.dilations[axis], self.pads[axis]
            index = sum_products([(output[axis], stride), (tap[axis], dilation)]) - pad
            index = code.bind("input", index)
            size = self.input_shape[axis] * input_dilation
            last_output, last_tap = self.output_shape[axis] - 1, self.kernel_shape[axis] - 1
            end = last_output * stride + last_tap * dilation + 1 - pad
            if not isinstance(pad, int) or pad > 0 or may_be_less(size, end):
                conditions.append(index < size)
            if input_dilation > 1:
                conditions.append(Opcode.EQUAL(index % input_dilation, 0))
            indices.append(index // input_dilation)
        mask = join_conditions(conditions)
        return indices, mask and code.bind("is_inside", mask)
