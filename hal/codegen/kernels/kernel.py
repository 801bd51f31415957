"""A kernel: a body that computes one value for each position, and an element-wise epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hal.codegen.addressing import Position, compute_address, load
from hal.codegen.expressions import FLOAT, DType, Expression, Formula, Opcode, to_expression
from hal.codegen.statements import Function, FunctionBuilder, Grid
from hal.codegen.symbolic import multiply_sizes
from hal.codegen.target import Target
from hal.codegen.views import Buffer, View
from hal.ops.sizes import Size

_WORK_PER_LOAD = 16

Schedule = Callable[[FunctionBuilder], Grid]
"""Emits the statements of a kernel's body, and returns the grid that runs them."""


@dataclass(frozen=True)
class Step:
    """`destination = formula(*operands)` for each element. All of the views have one shape."""

    formula: Formula | None
    """None stands for the value that the kernel's body computed."""
    operands: tuple[View, ...]
    destination: View


class KernelBody:
    """The part of a kernel that is not element-wise. A target may replace its `emit`."""

    kind: str
    """Its name in profiles."""
    extents: Sequence[Size]
    """The range of each index of the positions that it passes to the epilogue."""
    dtype: DType = FLOAT
    """The type of the values that it passes to the epilogue."""
    iteration_count: Size = 0
    """An upper bound on the iterations of all loops of one thread."""
    loads_per_result: Size = 1
    inputs: Sequence[View] = ()
    outputs: Sequence[Buffer] = ()
    """The buffers that it stores to directly, not through the epilogue."""

    def emit(self, code: FunctionBuilder) -> Grid:
        """The default `Schedule`. It calls the epilogue once for each position."""
        raise NotImplementedError(f"the target must schedule {self.kind} kernels")

    @property
    def work(self) -> Size:
        """An estimate of its duration, in multiplications of a matrix product."""
        return multiply_sizes(self.extents) * self.loads_per_result * _WORK_PER_LOAD


class Elementwise(KernelBody):
    """The body of a kernel that consists of its epilogue."""

    kind = "map"

    def __init__(self, count: Size) -> None:
        self.extents = (count,)

    def emit(self, code: FunctionBuilder) -> Grid:
        with code.map_threads() as index:
            code.call_epilogue(to_expression(0, self.dtype), index)
        return code.create_flat_grid(self.extents[0])


@dataclass(eq=False)
class Kernel:
    """One dispatch."""

    body: KernelBody
    epilogue: list[Step]
    nodes: list[str]
    register_buffers: set[Buffer] = field(default_factory=set)
    """The results that no other kernel reads, which are never stored."""

    @property
    def input_views(self) -> list[View]:
        """The operands of the body and of the epilogue."""
        return [*self.body.inputs, *(view for step in self.epilogue for view in step.operands)]

    @property
    def inputs(self) -> list[Buffer]:
        """The buffers that must be filled before it runs."""
        results = {step.destination.buffer for step in self.epilogue}
        buffers = dict.fromkeys(v.buffer for v in self.input_views if not v.is_scalar_constant)
        return [buffer for buffer in buffers if buffer not in results]

    @property
    def outputs(self) -> list[Buffer]:
        """The buffers that it stores to."""
        results = [*(step.destination.buffer for step in self.epilogue), *self.body.outputs]
        return [b for b in dict.fromkeys(results) if b not in self.register_buffers]

    def build_function(self, target: Target, schedule: Schedule | None = None) -> Function:
        """Return its IR. `schedule` replaces the body's default one."""
        code = FunctionBuilder(target.group_size)
        value = code.create_variable("value", self.body.dtype)
        position = [(code.create_variable("position"), extent) for extent in self.body.extents]
        with code.collect_block() as epilogue:
            self._emit_epilogue(code, value, position)
        grid = (schedule or self.body.emit)(code)
        parameters = [value, *(index for index, _ in position)]
        return Function(
            grid, code.statements, code.local_arrays, self.outputs, parameters, epilogue
        )

    def _emit_epilogue(self, code: FunctionBuilder, value: Expression, position: Position) -> None:
        registers: dict[Buffer, Expression] = {}
        loaded: dict[View, Expression] = {}
        stores = []
        for step in self.epilogue:
            for view in step.operands:
                if view.buffer not in registers and view not in loaded:
                    loaded[view] = code.bind("x", load(view, compute_address(view, position)))
            operands = [registers.get(view.buffer) or loaded[view] for view in step.operands]
            result = code.bind("y", step.formula(*operands) if step.formula else value)
            buffer = step.destination.buffer
            # Without the barrier, x + (1 - mask) * -1e30 may be reassociated so that x is lost.
            is_float = result.dtype == FLOAT
            registers[buffer] = Opcode.OPTIMIZATION_BARRIER(result) if is_float else result
            if buffer not in self.register_buffers:
                stores.append((buffer, compute_address(step.destination, position), result))
        for store in stores:
            code.store(*store)
