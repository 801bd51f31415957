"""The parts of planning that only a graph with symbolic shapes needs."""

import math
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from hal.graph.size_annotations import (
    get_size_value_texts,
    get_size_values,
    get_sizes,
)
from hal.graph.symbolic.inference import SymbolicShapes
from hal.graph.traversal import get_dependencies, get_name
from hal.graph.value_info import describe_value, get_dtype
from hal.graph.view import Op
from hal.ops.sizes import Size, get_symbols
from hal.planning.placement import GraphPartition, Placement
from hal.planning.symbol_table import FoldedValue, SymbolTable


def compute_symbol_depths(
    ops: Sequence[Op], predecessors: list[list[int]], shapes: SymbolicShapes
) -> list[int]:
    """Return for each operator the number of data-dependent operators on a path before it.

    The core reads a data-dependent size between partitions, so operators with different counts
    must not share one. An operator that reads a folded value gets the sources of that value's
    symbols appended to its `predecessors`.
    """
    producers = {get_name(value): index for index, op in enumerate(ops) for value in op.writes}
    sources = {
        symbol: producers[name] for symbol, name, _ in shapes.symbol_sources if name in producers
    }
    source_indices = set(sources.values())
    depths: list[int] = []
    for op, indices in zip(ops, predecessors, strict=True):
        for value in op.reads if sources else ():
            if (elements := get_size_values(value)) is not None:
                symbols = set().union(*map(get_symbols, elements.flat))
                indices += sorted(sources[symbol] for symbol in symbols & sources.keys())
        depths.append(max((depths[i] + (i in source_indices) for i in indices), default=0))
    return depths


def create_symbol_table(placement: Placement, shapes: SymbolicShapes) -> SymbolTable:
    """Collect the guards of the graph, of its rewrites and of the devices' limits."""
    guards = [*shapes.guards.conditions]
    host_values: list[ir.Value] = [*placement.graph.ir.graph.outputs]
    for partition in placement.partitions:
        guards += (guard for lowering in partition.ops.values() for guard in lowering.guards)
        guards += _iter_byte_limit_guards(partition)
        host_values += partition.inputs.values()
    return SymbolTable(
        sources=tuple(shapes.symbol_sources),
        guards=tuple(dict.fromkeys(map(str, guards))),
        folded_values=tuple(_iter_folded_values(dict.fromkeys(host_values))),
    )


def _iter_byte_limit_guards(partition: GraphPartition) -> Iterator[Size]:
    capabilities = partition.backend.device.capabilities
    if capabilities.symbolic_shapes and capabilities.max_tensor_bytes:
        for node in partition.nodes:
            for value in (*get_dependencies(node), *node.outputs):
                sizes, dtype = get_sizes(value), get_dtype(value)
                if sizes and dtype and not isinstance(count := math.prod(sizes), int):
                    yield capabilities.max_tensor_bytes - count * dtype.itemsize


def _iter_folded_values(values: Iterable[ir.Value]) -> Iterator[FoldedValue]:
    for value in values:
        if (elements := get_size_value_texts(value)) is not None:
            yield FoldedValue(desc=describe_value(value), elements=tuple(elements))
