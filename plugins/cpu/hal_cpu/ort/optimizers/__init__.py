"""Selects ONNX Runtime's graph optimizers for a graph, from an allow list with preconditions.

Many of them match a pattern too loosely and change the result of graphs that resemble it. So an
optimizer is enabled only if real models gain from it and every node meets its preconditions.
"""

from hal.plugin import Graph
from hal_cpu.ort.optimizers import (
    activations,
    general,
    layout,
    normalization,
    products,
    quantization,
)
from hal_cpu.ort.optimizers.discovery import discover_optimizers
from hal_cpu.ort.optimizers.graph_index import GraphIndex

PRECONDITIONS = (
    *general.PRECONDITIONS,
    *layout.PRECONDITIONS,
    *activations.PRECONDITIONS,
    *normalization.PRECONDITIONS,
    *products.PRECONDITIONS,
    *quantization.PRECONDITIONS,
)
ALLOWED_OPTIMIZERS = general.UNCONDITIONAL_OPTIMIZERS.union(
    *(precondition.optimizers for precondition in PRECONDITIONS)
)


def get_disabled_optimizers(graph: Graph) -> str:
    """Return the value of the session setting `DISABLED_OPTIMIZERS_KEY` for `graph`.

    Raises `BackendError` if the optimizers of the installed build cannot be listed.
    """
    index = GraphIndex(graph.ir.graph)
    disabled = set(discover_optimizers() - ALLOWED_OPTIMIZERS)
    for precondition in PRECONDITIONS:
        nodes = index.get_nodes(*precondition.op_types)
        if not all(precondition.is_met(index, node) for node in nodes):
            disabled.update(precondition.optimizers)
    return ";".join(sorted(disabled))
