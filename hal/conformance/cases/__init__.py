"""The kit's cases, by group."""

from collections.abc import Iterator

from hal.conformance.case import Case
from hal.conformance.cases import (  # noqa: F401 (importing them registers their families)
    elementwise,
    graphs,
    layers,
    movement,
    quantized,
    reductions,
    windows,
)
from hal.conformance.cases.contrib import iter_contrib_cases
from hal.conformance.cases.edge import get_edge_cases
from hal.conformance.cases.family import iter_generated_cases
from hal.conformance.cases.onnx_nodes import iter_node_cases

GENERATED_GROUPS = ("op", "quantized", "graph")
GROUPS = ("node", "constant", *GENERATED_GROUPS, "edge", "contrib")


def iter_cases(group: str, seed: int) -> Iterator[Case]:
    """Return an iterator over the cases of `group`. `seed` affects the groups with random data."""
    if group == "contrib":
        return iter_contrib_cases(seed)
    if group == "edge":
        return iter(get_edge_cases())
    return (
        iter_generated_cases(group, seed)
        if group in GENERATED_GROUPS
        else iter_node_cases(group == "constant")
    )
