"""The statements of the kernel IR, and the builder of a kernel's function.

A function runs once for each thread of each group. Only the threads of one group share
`LocalArray`s and meet at a `Barrier`, so a target whose groups have one thread sees neither.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from hal.codegen.expressions import (
    INDEX,
    DType,
    Expression,
    Opcode,
    Value,
    get_compute_dtype,
    join_conditions,
    to_expression,
)
from hal.codegen.views import Buffer
from hal.ops.sizes import Size, ceil_divide

GROUP_INDEX = Expression(Opcode.VARIABLE, INDEX, value="group")
THREAD_INDEX = Expression(Opcode.VARIABLE, INDEX, value="thread")
"""The index of a thread within its group."""
EXTENT = Expression(Opcode.VARIABLE, INDEX, value="extent")
"""The value of `Grid.extent`."""


@dataclass(frozen=True)
class LocalArray:
    """Memory that the threads of a group share."""

    name: str
    dtype: DType
    count: int
    lanes: int = 1

    def load(self, index: Value) -> Expression:
        """Return the element at `index`, which must be in range."""
        return Expression(Opcode.LOAD, self.dtype, (to_expression(index),), self, self.lanes)


class Declare(NamedTuple):
    """Defines a variable for the rest of the enclosing block."""

    variable: Expression
    value: Expression
    is_mutable: bool


class Assign(NamedTuple):
    variable: Expression
    value: Expression


class Store(NamedTuple):
    """Converts `value` to the storage type, rounding to nearest, and writes it."""

    destination: Buffer | LocalArray
    address: Expression
    value: Expression


class Loop(NamedTuple):
    """Runs `body` for each `variable` in `range(start, end, step)`."""

    variable: Expression
    start: Expression
    end: Expression
    step: int
    body: list[Statement]


class If(NamedTuple):
    condition: Expression
    body: list[Statement]


class CallEpilogue(NamedTuple):
    """Passes one result and its position to `Function.epilogue`."""

    arguments: tuple[Expression, ...]


@dataclass(frozen=True)
class Barrier:
    """Waits for all threads of the group, and makes their stores to local arrays visible."""


Statement: TypeAlias = Declare | Assign | Store | Loop | If | CallEpilogue | Barrier


class Grid(NamedTuple):
    """The threads that run a function."""

    group_count: Size
    group_size: int
    extent: Size
    """The outermost size. It is always an argument, so that other batch sizes share the code."""


@dataclass
class Function:
    """All that a renderer needs for one kernel."""

    grid: Grid
    body: list[Statement]
    local_arrays: list[LocalArray]
    outputs: list[Buffer]
    """The buffers that it stores to. It may load from them too."""
    epilogue_parameters: Sequence[Expression] = ()
    epilogue: list[Statement] = field(default_factory=list)


class FunctionBuilder:
    """Appends statements to the current block."""

    def __init__(self, group_size: int) -> None:
        self.default_group_size = group_size
        self.statements: list[Statement] = []
        self.local_arrays: list[LocalArray] = []
        self._variable_count = 0

    def create_variable(self, name: str, dtype: DType = INDEX, lanes: int = 1) -> Expression:
        """Return a variable whose unique name starts with `name`, without declaring it."""
        self._variable_count += 1
        unique_name = f"{name}_{self._variable_count}"
        return Expression(Opcode.VARIABLE, get_compute_dtype(dtype), (), unique_name, lanes)

    def bind(self, name: str, value: Value) -> Expression:
        """Evaluate `value` once, here, and return an immutable variable that holds it."""
        expression = to_expression(value)
        if expression.opcode is Opcode.CONSTANT and expression.dtype == INDEX:
            return expression
        return self._declare(name, expression, is_mutable=False)

    def declare(self, name: str, value: Value) -> Expression:
        """Return a mutable variable with this initial value."""
        return self._declare(name, to_expression(value), is_mutable=True)

    def _declare(self, name: str, value: Expression, is_mutable: bool) -> Expression:
        variable = self.create_variable(name, value.dtype, value.lanes)
        self.statements.append(Declare(variable, value, is_mutable))
        return variable

    def allocate_local_array(
        self, name: str, dtype: DType, count: int, lanes: int = 1
    ) -> LocalArray:
        """Return an uninitialized array of `count` scalars or vectors."""
        self.local_arrays.append(LocalArray(name, get_compute_dtype(dtype), count, lanes))
        return self.local_arrays[-1]

    def assign(self, variable: Expression, value: Expression) -> None:
        """Set a mutable variable."""
        self.statements.append(Assign(variable, value))

    def store(self, destination: Buffer | LocalArray, address: Value, value: Expression) -> None:
        """Write one element. `address` must be in range."""
        self.statements.append(Store(destination, to_expression(address), value))

    def call_epilogue(self, value: Expression, *position: Value) -> None:
        """Emit the result at `position`, which has an index for each of the body's `extents`."""
        self.statements.append(CallEpilogue((value, *map(to_expression, position))))

    def synchronize(self) -> None:
        """Emit a `Barrier`. All threads of the group must reach it."""
        self.statements.append(Barrier())

    @contextmanager
    def collect_block(self) -> Iterator[list[Statement]]:
        """Redirect statements to a new list."""
        outer, self.statements = self.statements, []
        yield self.statements
        self.statements = outer

    @contextmanager
    def branch(self, *conditions: Expression | None) -> Iterator[None]:
        """Emit a block that runs if all `conditions` hold. None is always true."""
        condition = join_conditions(conditions)
        with self.collect_block() as body:
            yield
        self.statements += [If(condition, body)] if condition else body

    @contextmanager
    def loop(self, name: str, end: Value, start: Value = 0, step: int = 1) -> Iterator[Expression]:
        """Emit a loop, and yield its variable. A loop of exactly one iteration is unrolled."""
        if isinstance(start, int) and isinstance(end, int) and 0 < end - start <= step:
            yield to_expression(start)
            return
        variable = self.create_variable(name)
        with self.collect_block() as body:
            yield variable
        self.statements.append(Loop(variable, to_expression(start), to_expression(end), step, body))

    @contextmanager
    def map_threads(self) -> Iterator[Expression]:
        """Emit a block for each thread of `create_flat_grid`, and yield the thread's index."""
        index = self.bind("index", GROUP_INDEX * self.default_group_size + THREAD_INDEX)
        with self.branch(index < EXTENT):
            yield index

    def create_flat_grid(self, thread_count: Size) -> Grid:
        """Return a grid of `thread_count` independent threads."""
        group_size = self.default_group_size
        return Grid(ceil_divide(thread_count, group_size), group_size, thread_count)
