"""The record that ties a condition on nodes to the optimizers that depend on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hal_cpu.ort.optimizers.graph_index import GraphIndex


@dataclass(frozen=True)
class Precondition:
    """`optimizers` are enabled only if `is_met` is true for every node of one of `op_types`.

    `is_met` is true for a node that the optimizers cannot match, and for an exact instance of their
    pattern. It is false for a near miss, and where the graph does not tell which of these applies.
    """

    optimizers: tuple[str, ...]
    op_types: tuple[str, ...]
    is_met: Callable[[GraphIndex, Any], bool]
