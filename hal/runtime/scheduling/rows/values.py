"""What the analysis knows about a value, and the interface of an operator's rule."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.runtime.scheduling.rows.sizes import ONE, UNKNOWN, ZERO, Shape, Size

MAX_ELEMENT_COUNT = 64
"""The elements of larger tensors are not tracked."""
ALL_INPUTS = range(2**31)


class RowDependenceError(Exception):
    """A rule cannot prove that a node keeps rows independent. The message follows its name."""


class IndexRange(NamedTuple):
    """Integers of the form `row_index * row_stride + offset`, with `0 <= offset < bound`."""

    bound: Size
    row_stride: Size = ZERO
    is_first_column: bool = False
    """This describes only index 0 of the last axis, and no other element uses the row index."""


ROW_INDEX = IndexRange(ONE, ONE)
ROW_COORDINATES = IndexRange(ONE, ONE, is_first_column=True)


@dataclass(frozen=True, eq=False)
class AbstractValue:
    """A value that is either the same for all rows, or has exactly one batch axis.

    All other dimensions are the same for a single request and for its batch. Each row's slice of
    the batch axis is computed from that row alone, unless `depends_on_position`.
    """

    shape: Shape | None = None
    elements: Array | None = None
    """The `Size` of each element, for a small tensor without a batch axis."""
    indices: IndexRange | None = None
    position_error: str | None = None
    """Names the node that made the content depend on the row index in an untracked way."""

    @property
    def batch_axis(self) -> int | None:
        """The axis that holds the rows, if any."""
        return next((axis for axis, size in enumerate(self.shape or ()) if size.has_batch), None)

    @property
    def depends_on_batch_size(self) -> bool:
        """Whether it is a shape tensor that holds the batch size, or a function of it."""
        return self.elements is not None and any(size.has_batch for size in self.elements.flat)

    @property
    def depends_on_position(self) -> bool:
        """Whether a row's content depends on the row's index in the batch."""
        return bool(self.position_error or (self.indices and self.indices.row_stride != ZERO))

    @property
    def is_shared(self) -> bool:
        """Whether it is independent of both the rows and their count."""
        return self.batch_axis is None and not self.depends_on_batch_size


def create_elements(elements: Any) -> AbstractValue:
    """Return the value that holds `elements`: a `Size`, or an array or a list of them."""
    array = np.array(elements, object)
    return AbstractValue(tuple(map(Size, array.shape)), array)


def require(condition: object, reason: str) -> None:
    """Raise `RowDependenceError` with `reason` unless `condition` holds."""
    if not condition:
        raise RowDependenceError(reason)


@dataclass
class NodeContext:
    """A node with its abstract inputs. An omitted input is None."""

    node: ir.Node
    opset: int
    inputs: Sequence[AbstractValue | None]

    def get_attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value, or `default`."""
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def has_input(self, index: int) -> bool:
        """Return whether an optional input is present."""
        return index < len(self.inputs) and self.inputs[index] is not None

    def get_input(self, index: int) -> AbstractValue:
        """Return a required input."""
        if index >= len(self.inputs) or (value := self.inputs[index]) is None:
            raise RowDependenceError(f"lacks input {index}")
        return value

    def get_shape(self, index: int = 0) -> Shape:
        """Return the shape of an input, whose rank must be known."""
        if (shape := self.get_input(index).shape) is None:
            raise RowDependenceError(f"has an unknown rank in input {index}")
        return shape

    def get_shapes(self) -> list[Shape]:
        """Return the shapes of all inputs that are present."""
        return [self.get_shape(index) for index, value in enumerate(self.inputs) if value]

    def get_elements(self, index: int, attribute: str = "") -> list[Size]:
        """Return an input's elements, or those of the `attribute` that older opsets use for it."""
        if (numbers := self.get_attribute(attribute)) is not None:
            return list(convert_numbers(np.ravel(numbers)))
        value = self.get_input(index)
        if value.elements is not None:
            return list(value.elements.flat)
        length = value.shape[0].constant if value.shape else 1 if value.shape == () else None
        if length is None or length > MAX_ELEMENT_COUNT:
            raise RowDependenceError(f"has an unknown length in input {index}")
        return [UNKNOWN] * length

    def get_constants(
        self, index: int, attribute: str = "", default: Iterable[int] | None = None
    ) -> list[int]:
        """Return `get_elements` as integers, or `default` if the parameter is omitted."""
        if default is not None and not (self.has_input(index) or attribute in self.node.attributes):
            return list(default)
        return convert_to_integers(self.get_elements(index, attribute))


def convert_numbers(numbers: Array) -> Array:
    """Return an array of `Size`, with `UNKNOWN` for each number that is not an integer."""
    sizes = [Size(int(x)) if float(x).is_integer() else UNKNOWN for x in numbers.ravel().tolist()]
    return np.array(sizes, object).reshape(numbers.shape)


def convert_to_integers(sizes: Iterable[Size]) -> list[int]:
    """Return the values of `sizes`, which must all be constants."""
    sizes = list(sizes)
    require(all(size.constant is not None for size in sizes), "has a non-constant parameter")
    return [size.coefficient for size in sizes]


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index."""
    require(-rank <= axis < rank, f"has axis {axis}, which is out of range for rank {rank}")
    return axis % rank


def require_no_batch(sizes: Iterable[Size]) -> None:
    """Refuse a node that computes along the axes with these sizes, if one is the batch axis."""
    require(not any(size.has_batch for size in sizes), "operates along the batch axis")


def replace_dimension(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """Return `shape` with `sizes` for `axis`, which must not be the batch axis."""
    axis = normalize_axis(axis, len(shape))
    require_no_batch([shape[axis]])
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def match_dimensions(left: Size, right: Size) -> Size:
    """Return the size of two axes that an operator pairs element by element."""
    if not (left.has_batch or right.has_batch):
        return right if right.constant is not None or left.is_unknown else left
    # With equal `outer`, equal sizes imply the same layout. Unequal ones fail at run time.
    require(
        left.batch_power == right.batch_power
        and not (left.is_unknown or right.is_unknown)
        and left.outer == right.outer
        and (left == right or left.symbols != right.symbols),
        "pairs the batch axis with a different axis",
    )
    return left


def _broadcast_dimensions(left: Size, right: Size) -> Size:
    if ONE in (left, right) or left == right:
        return right if left == ONE else left
    if any(size.has_batch or size.constant is not None for size in (left, right)):
        return match_dimensions(left, right)
    for bounded, other in ((left, right), (right, left)):
        if bounded.symbol and bounded.symbol.upper_bound == other:
            return other
    return UNKNOWN


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the result of broadcasting, in which a batch axis may meet only 1 or a batch axis."""
    rank = max(map(len, shapes))
    result = (ONE,) * rank
    for shape in shapes:
        result = tuple(map(_broadcast_dimensions, result, (ONE,) * (rank - len(shape)) + shape))
    return result


InferShapes = Callable[[NodeContext], Shape | list[Shape]]
"""Returns the shape of the first output, or a list of shapes. Raises `RowDependenceError`."""


class Rule(NamedTuple):
    """An operator's rule. Inputs that it does not list must be shared by all rows."""

    infer_shapes: InferShapes
    batched_inputs: Container[int]
    """The inputs that may have a batch axis."""
    size_inputs: Container[int]
    """The inputs that may hold the batch size."""


class RuleTable(dict[str, Rule]):
    """Rules by operator type, which has the prefix `domain.` outside the default domain."""

    def register(
        self,
        op_types: str,
        *,
        domain: str = "",
        batched_inputs: Container[int] = (0,),
        size_inputs: Container[int] = (),
    ) -> Callable[[InferShapes], InferShapes]:
        """Return a decorator that adds a rule for the space-separated `op_types`."""

        def add_rule(infer_shapes: InferShapes) -> InferShapes:
            for op_type in op_types.split():
                name = f"{domain}.{op_type}" if domain else op_type
                self[name] = Rule(infer_shapes, batched_inputs, size_inputs)
            return infer_shapes

        return add_rule
