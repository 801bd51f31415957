"""The table of operators, with the data types and ranks that each operand may have."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hal.errors import format_choices
from hal.webnn.arguments import Shape
from hal.webnn.datatypes import ALL_TYPES, MAX_RANK, DataTypes
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand


@dataclass(frozen=True)
class OperandSpec:
    """The data types and ranks that one operand may have."""

    types: DataTypes | str = ALL_TYPES
    """The allowed types, or the name of an earlier operand whose type this one must have."""
    rank: int | None = None
    """The exact rank. If set, it overrides `min_rank` and `max_rank`."""
    min_rank: int = 0
    max_rank: int = MAX_RANK
    is_list: bool = False
    """Whether the argument is a list of operands."""

    @property
    def ranks(self) -> range:
        """The allowed ranks."""
        if self.rank is None:
            return range(self.min_rank, self.max_rank + 1)
        return range(self.rank, self.rank + 1)

    def check_operand(self, name: str, operand: MLOperand, arguments: Mapping[str, Any]) -> None:
        """Raise unless `operand`, which is `name` in `arguments`, has an allowed type and rank."""
        types, ranks, suffix = self.types, self.ranks, ""
        if isinstance(types, str):
            types, suffix = (arguments[types].data_type,), f", like {types}"
        if operand.data_type not in types:
            raise ValidationError(
                f"{name} must be {' or '.join(types)}{suffix}, not {operand.data_type}"
            )
        if len(operand.shape) not in ranks:
            expected = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise ValidationError(
                f"{name} must have rank {expected}, but its shape is {list(operand.shape)}"
            )


@dataclass(frozen=True)
class OperatorSpec:
    """An operator's Python signature, and the specification of each operand by name."""

    signature: inspect.Signature
    operands: Mapping[str, OperandSpec]

    def is_optional(self, name: str) -> bool:
        """Return whether the parameter `name` has a default."""
        return self.signature.parameters[name].default is not inspect.Parameter.empty

    def bind_arguments(self, args: tuple[Any, ...], options: dict[str, Any]) -> Mapping[str, Any]:
        """Return a call's arguments by parameter name. `args` starts with the builder."""
        for name in options:
            if name not in self.signature.parameters:
                choices = format_choices(name, list(self.signature.parameters)[1:])
                raise ValidationError(f"unknown option {name!r}; {choices}")
        try:
            return self.signature.bind(*args, **options).arguments
        except TypeError as error:
            raise ValidationError(f"{error}. Options are keyword arguments") from None


OPERATORS: dict[str, OperatorSpec] = {}
"""All operators by method name. `define_operator` adds them."""


def check_shapes(**expected: tuple[MLOperand | None, Shape]) -> None:
    """Raise unless each `name=(operand, shape)` has that exact shape. None operands are skipped."""
    for name, (operand, shape) in expected.items():
        if operand is not None and operand.shape != shape:
            raise ValidationError(
                f"{name} must have the shape {list(shape)}, not {list(operand.shape)}"
            )
