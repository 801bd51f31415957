"""The argument of an operator's lowering, and the table of lowerings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hal.codegen.builder import Builder
from hal.codegen.expressions import DType
from hal.codegen.symbolic import Shape, require_static
from hal.codegen.views import View
from hal.plugin import DeclineError, Op


class Node:
    """An ONNX node whose inputs are views."""

    def __init__(
        self,
        op: Op,
        inputs: Sequence[View | None],
        lower_subgraph: Callable[[Any, Sequence[View]], list[View]],
    ) -> None:
        self.op = op
        self.lower_subgraph = lower_subgraph
        """Lowers one of its subgraphs on some inputs, and returns the outputs."""
        self.type, self.attrs, self.opset = op.type, op.attrs, op.opset
        self._optional_inputs = inputs
        self.inputs = [view for view in inputs if view is not None]
        """The inputs that are present."""

    @property
    def x(self) -> View:
        """The first input."""
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        """The shape of the first output."""
        return tuple(self.op.outputs[0].sizes)

    @property
    def dtype(self) -> DType:
        """The type of the first output."""
        dtype: DType = self.op.outputs[0].dtype
        return dtype

    @property
    def axis(self) -> int:
        """The attribute `axis`, as a non-negative axis of the first input."""
        return int(self.attrs["axis"]) % max(self.x.rank, 1)

    def get_input(self, index: int) -> View | None:
        """Return an optional input."""
        return self._optional_inputs[index] if index < len(self._optional_inputs) else None

    def has_output(self, index: int) -> bool:
        """Return whether an optional output is present."""
        return index < len(self.op.outputs) and self.op.outputs[index] is not None

    def get_sizes(self, name: str, index: int, default: Any = None) -> Any:
        """Like `get_constant`, but the elements may be size expressions."""
        view = self.get_input(index)
        if view is None or not view.count:
            return self.attrs.get(name, default)
        if (sizes := self.op.inputs[index].size_values) is not None:
            return sizes.ravel().tolist()
        if not view.is_constant:
            raise DeclineError(f"{self.type} needs its input {name!r} to be constant")
        return view.to_array().ravel().tolist()

    def get_constant(self, name: str, index: int, default: Any = None) -> Any:
        """Return the constant input `index` as a list, or the attribute `name` of older opsets."""
        values = self.get_sizes(name, index, default)
        if self.get_input(index) and values:
            require_static(values, f"the input {name!r} of {self.type}")
        return values


Lowering = Callable[[Builder, Node], View | Sequence[View | None]]
_LoweringT = TypeVar("_LoweringT", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def register_lowering(*op_types: str) -> Callable[[_LoweringT], _LoweringT]:
    """Register the lowering of `op_types`. It declines by raising `DeclineError`."""

    def register(lowering: _LoweringT) -> _LoweringT:
        LOWERINGS.update(dict.fromkeys(op_types, lowering))
        return lowering

    return register
