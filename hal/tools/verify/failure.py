"""An incorrect result, with everything that is needed to reproduce it."""

from dataclasses import dataclass
from typing import Any

from hal.graph.model import Model
from hal.tools.verify.execution import Values


@dataclass(kw_only=True)
class Failure:
    """The smallest `model` that does not produce `expected` from `inputs`."""

    model: Model
    inputs: Values
    expected: Values
    options: dict[str, Any]
    """The options of `compile` under which `model` fails."""
    problem: str
    backend: str = ""
    node: str | None = None
    """The incorrect node, or None if only the complete model fails."""
    op_type: str | None = None
    spans_nodes: bool = False
    """Whether each node of `model` is correct when compiled alone."""
    fp16_overflow: bool = False
    new_nan: bool = False
