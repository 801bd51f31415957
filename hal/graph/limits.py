"""Size limits, far above those of real models, that reject a corrupt file before it allocates."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from hal.graph.traversal import iter_subgraphs

MAX_NODE_COUNT = 1_000_000
"""The total over all graphs, with local functions inlined."""

MAX_NESTING_DEPTH = 30
"""The depth of nested subgraphs and function calls."""

MAX_RANK = 64
"""The limit of numpy."""

MAX_UNSTORED_BYTES = 1 << 30
"""Bytes that a file may make the loader allocate beyond what it stores, as sparse weights do."""


def check_size(model: ir.Model) -> None:
    """Raise `ValueError` if the node count or the nesting depth exceeds its limit.

    Functions are measured without inlining them, which could multiply the node count.
    """
    function_sizes: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure_nodes(nodes: Iterable[ir.Node], depth: int) -> tuple[int, int]:
        """Return the node count after inlining, and the number of nesting levels below `nodes`."""
        count = height = 0
        for node in nodes if depth <= MAX_NESTING_DEPTH else ():
            nested_sizes = [measure_nodes(graph, depth + 1) for graph in iter_subgraphs(node)]
            if model.functions and (key := node.op_identifier()) in model.functions:
                if key not in function_sizes:
                    function_sizes[key] = measure_nodes(model.functions[key], depth + 1)
                nested_sizes.append(function_sizes[key])
            count += 1
            for nested_count, nested_height in nested_sizes:
                count, height = count + nested_count, max(height, nested_height + 1)
        if depth + height > MAX_NESTING_DEPTH:
            raise ValueError(
                f"its subgraphs and functions are recursive, or nest deeper than the limit of "
                f"{MAX_NESTING_DEPTH}"
            )
        return count, height

    check_node_count(measure_nodes(model.graph, 0)[0])


def check_node_count(count: int) -> None:
    """Raise `ValueError` if `count` exceeds `MAX_NODE_COUNT`."""
    if count > MAX_NODE_COUNT:
        raise ValueError(f"it has {count:,} nodes, and the limit is {MAX_NODE_COUNT:,}")


def check_unstored_bytes(byte_count: int, description: str) -> None:
    """Raise `ValueError` if the tensors in `description` would need too much memory."""
    if byte_count > MAX_UNSTORED_BYTES:
        raise ValueError(
            f"its {description} need {byte_count:,} bytes that the file does not store, which is "
            f"past the limit of {MAX_UNSTORED_BYTES:,} bytes"
        )


def check_shape(name: str, shape: Iterable[int]) -> int:
    """Return the element count of the tensor `name`. Raises `ValueError` for an invalid shape."""
    sizes = list(shape)
    if len(sizes) > MAX_RANK or any(size < 0 for size in sizes):
        raise ValueError(f"the tensor {name!r} has the impossible shape {sizes[:8]}")
    return math.prod(sizes)
