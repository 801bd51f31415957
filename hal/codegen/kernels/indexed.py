"""Kernels in which each thread computes its own operand indices: gathers, scatters and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hal.codegen.addressing import unravel_position
from hal.codegen.expressions import DType, Expression
from hal.codegen.kernels.kernel import KernelBody
from hal.codegen.statements import FunctionBuilder, Grid
from hal.codegen.symbolic import multiply_sizes
from hal.codegen.views import Buffer, View
from hal.ops.sizes import Size

ElementEmitter = Callable[[FunctionBuilder, list[Expression]], Expression | None]
"""Emits the statements for the element with these indices, and returns its value.

It returns None if it has called the epilogue, or stored its results, itself.
"""


class Indexed(KernelBody):
    """One thread for each element of `shape`. Adjacent threads differ in the last of `order`."""

    def __init__(
        self,
        kind: str,
        dtype: DType,
        shape: Sequence[Size],
        emit_element: ElementEmitter,
        inputs: Sequence[View],
        *,
        order: Sequence[int] = (),
        outputs: Sequence[Buffer] = (),
        iteration_count: Size = 0,
    ) -> None:
        self.kind, self.dtype, self.shape = kind, dtype, shape
        self.inputs, self.outputs = inputs, outputs
        self.extents = (multiply_sizes(shape),)
        self.iteration_count, self.loads_per_result = iteration_count, iteration_count + 1
        self.order = list(order or range(len(shape)))
        self._emit_element = emit_element

    def emit(self, code: FunctionBuilder) -> Grid:
        count = multiply_sizes(self.shape)
        with code.map_threads() as index:
            ordered = unravel_position([(index, count)], [self.shape[a] for a in self.order])
            indices = [code.bind("i", ordered[self.order.index(a)]) for a in range(len(ordered))]
            if value := self._emit_element(code, indices):
                code.call_epilogue(value, index)
        return code.create_flat_grid(count)
