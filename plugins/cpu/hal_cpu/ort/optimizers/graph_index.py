"""Answers which nodes may become adjacent while ONNX Runtime optimizes a graph.

Preconditions are evaluated on the input graph, but each optimizer sees the output of the others.
The queries here therefore over-approximate: they skip every node that may be removed or moved.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

import onnx_ir as ir

from hal.plugin import iter_nodes

REMOVABLE_OPS = frozenset({"Cast", "CastLike", "Dropout", "Expand", "Identity", "Transpose"})
"""Operators that an enabled optimizer may remove, absorb or move away."""


class GraphIndex:
    """A read-only index of a graph and its subgraphs."""

    def __init__(self, graph: ir.Graph) -> None:
        self.nodes = list(iter_nodes(graph))
        self._dimension_names = set().union(*map(_get_dimension_names, graph.inputs))
        self._nodes_by_type: dict[str, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            self._nodes_by_type[node.op_type].append(node)
        # Constant folding replaces an If by one of its branches.
        self._branch_outputs: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._if_outputs: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for node in self.get_nodes("If"):
            for branch in (node.attributes[name].value for name in ("then_branch", "else_branch")):
                for inner, outer in zip(branch.outputs, node.outputs, strict=False):
                    self._branch_outputs[outer].append(inner)
                    self._if_outputs[inner].append(outer)

    def get_nodes(self, *op_types: str) -> list[ir.Node]:
        """Return the nodes of these operator types, in any domain."""
        return [node for op_type in op_types for node in self._nodes_by_type.get(op_type, ())]

    def find_producers(
        self, value: Any, *op_types: str, skipped: Collection[str] = REMOVABLE_OPS
    ) -> list[Any]:
        """Return the nodes of `op_types` that produce `value`, directly or via `skipped` nodes."""
        producers, pending, visited = [], [value], set()
        while pending:
            value = pending.pop()
            if value is None or value in visited or (node := value.producer()) is None:
                continue
            visited.add(value)
            if node.op_type in op_types:
                producers.append(node)
            if node.op_type in skipped:
                pending.append(node.inputs[0])
            pending.extend(self._branch_outputs.get(value, ()))
        return producers

    def find_uses(
        self, value: Any, *op_types: str, skipped: Collection[str] = REMOVABLE_OPS
    ) -> list[tuple[Any, int]]:
        """Return (node, input index) for each use by `op_types`, direct or via `skipped` nodes."""
        uses, pending, visited = [], [value], set()
        while pending:
            if (value := pending.pop()) in visited:
                continue
            visited.add(value)
            for node, input_index in value.uses():
                if node.op_type in op_types:
                    uses.append((node, input_index))
                if node.op_type in skipped and input_index == 0:
                    pending.append(node.outputs[0])
            pending.extend(self._if_outputs.get(value, ()))
        return uses

    def has_ancestors(self, node: Any, op_type: str, *op_types: str) -> bool:
        """Return whether a path of these operator types, nearest first, may lead to `node`."""
        return any(
            not op_types or self.has_ancestors(producer, *op_types)
            for value in node.inputs
            for producer in self.find_producers(value, op_type)
        )

    def is_foldable(self, value: ir.Value | None) -> bool:
        """Return whether `value` is a constant, or constant folding may make it one."""
        return value is None or value.const_value is not None or value in self._foldable_values

    @cached_property
    def _foldable_values(self) -> set[ir.Value]:
        values: set[ir.Value] = set()
        for node in self.nodes:
            if (node.op_type in ("Shape", "Size") and not self._reads_dynamic_size(node)) or all(
                value is None or value.const_value is not None or value in values
                for value in node.inputs
            ):
                values.update(node.outputs)
        return values

    def _reads_dynamic_size(self, node: Any) -> bool:
        """Return whether a Shape or Size reads a dimension that is named in the graph's inputs."""
        axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        return not self._dimension_names.isdisjoint(_get_dimension_names(node.inputs[0], axes))


def _get_dimension_names(value: ir.Value, axes: slice = slice(None)) -> set[str]:
    sizes = () if value.shape is None else value.shape.dims[axes]
    return {size.value for size in sizes if not isinstance(size, int) and size.value}
