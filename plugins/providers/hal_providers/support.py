"""Determines which operators a provider supports, from ONNX Runtime's assignment of nodes."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import xxhash

from hal.plugin import Graph, Op, Options, iter_nodes
from hal_cpu.ort.session import create_session_options, ort
from hal_providers.failures import is_transient
from hal_providers.known_bugs import find_known_bug
from hal_providers.messages import format_error
from hal_providers.precision import QUANTIZATION_OPERATORS, find_narrowed_operators
from hal_providers.serialization import serialize_graph
from hal_providers.target import Assignment, Target, read_assignment

_DATA_GENERATING_TYPES = {"Range", "Expand", "Tile", "If", "Loop", "Scan"}
_REMOVABLE_TYPES = (*QUANTIZATION_OPERATORS, "Constant", "Transpose")
"""ONNX Runtime replaces or merges these even with its optimizers disabled."""
_MAX_SIZE_ELEMENTS = 16
_MAX_CACHED_ASSIGNMENTS = 32


def get_unsupported_reasons(
    graph: Graph, target: Target, options: Options, hints: Mapping[str, Any]
) -> list[str | None]:
    """Return, for each of `graph.ops`, the reason why the provider declines it, or None.

    Raises `BackendError` on a transient failure, such as a device that is out of memory.
    """
    narrowed = find_narrowed_operators(graph, target, options)
    op_reasons = {op: narrowed.get(op) or find_known_bug(op, target) for op in graph.ops}
    candidates = [op for op in graph.ops if not op_reasons[op]]
    op_reasons |= _check_assignment(graph.ir, candidates, target, options, hints)
    # ONNX Runtime keeps arithmetic on sizes on the host, where the provider's kernels read it.
    # Declining it would split a transformer into dozens of partitions and move no work.
    size_values, consumed_values = _find_size_values(graph.ir.graph), set[ir.Value]()
    for op in reversed(candidates):
        provides_sizes = size_values.issuperset(op.writes) and not consumed_values.isdisjoint(
            op.writes
        )
        if provides_sizes and op_reasons[op] == _format_unassigned_reason(op, target):
            op_reasons[op] = None
        if not op_reasons[op]:
            consumed_values.update(op.reads)
    return list(op_reasons.values())


def _check_assignment(
    model: ir.Model, ops: Sequence[Op], target: Target, options: Options, hints: Mapping[str, Any]
) -> dict[Op, str | None]:
    """Create a session on `ops`. If that fails, bisect them to isolate the failing operators."""
    if not ops:
        return {}
    failure = None
    for _ in range(2 if len(ops) == 1 else 1):  # a failure is final only if it repeats
        try:
            provider_nodes, host_nodes = _query_assignment(
                _extract_subgraph(model, ops), target, options, hints
            )
        except Exception as error:
            if is_transient(error):
                target.raise_if_unhealthy(error)
            failure = format_error(error)
        else:
            names = {node.name for op in ops for node in iter_nodes(op.nodes)}
            added_types = {host_nodes[name] for name in host_nodes.keys() - names}
            moves_layout = not added_types.isdisjoint(("Transpose", *QUANTIZATION_OPERATORS))
            failure = "it would change the layout on the CPU" if moves_layout else None
            break
    if failure is not None and len(ops) == 1:
        target.raise_if_unhealthy(failure)
        return {ops[0]: f"{target.ep_name} fails on it: {failure}"}
    if failure is not None:
        halves = ops[: len(ops) // 2], ops[len(ops) // 2 :]
        results = (_check_assignment(model, half, target, options, hints) for half in halves)
        return {op: reason for result in results for op, reason in result.items()}
    # ONNX Runtime renames a node to NAME_token_N when it changes the node's layout.
    assigned_names = {*provider_nodes, *(name.rpartition("_token_")[0] for name in provider_nodes)}

    def is_assigned(node: ir.Node) -> bool:
        return node.name not in host_nodes and (
            node.name in assigned_names or node.op_type in _REMOVABLE_TYPES
        )

    return {
        op: None
        if all(map(is_assigned, iter_nodes(op.nodes)))
        else _format_unassigned_reason(op, target)
        for op in ops
    }


def _query_assignment(
    graph: Graph, target: Target, options: Options, hints: Mapping[str, Any]
) -> Assignment:
    """Return the assignment of `graph`'s nodes. It is cached, as TensorRT builds an engine."""
    session_options = create_session_options(options)
    # Optimizers would rename nodes.
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    proto, buffers = serialize_graph(graph, session_options)
    model_bytes = proto.SerializeToString()
    content_hash = xxhash.xxh3_128(json.dumps(target.get_provider_options(options, hints)).encode())
    for buffer in (model_bytes, *buffers):
        content_hash.update(buffer)
    key = content_hash.hexdigest()
    with target.lock:
        if key not in target.assignments:
            target.assignments[key] = read_assignment(
                target.create_session(model_bytes, session_options, options, hints)
            )
            if len(target.assignments) > _MAX_CACHED_ASSIGNMENTS:
                del target.assignments[next(iter(target.assignments))]
        return target.assignments[key]


def _format_unassigned_reason(op: Op, target: Target) -> str:
    types = dict.fromkeys(str(operand.dtype) for operand in op.inputs if operand)
    description = f"{'quantized ' * op.quantized}{op.type} of {', '.join(types) or 'nothing'}"
    return f"ONNX Runtime does not assign this {description} to {target.ep_name}"


def _extract_subgraph(model: ir.Model, ops: Sequence[Op]) -> Graph:
    """Return a graph of `ops`, which outputs each value that is used outside them."""
    produced_values = dict.fromkeys(value for op in ops for value in op.writes)
    consumed_values = dict.fromkeys(value for op in ops for value in op.reads)
    nodes = {node for op in ops for node in iter_nodes(op.nodes)}
    outputs = [
        value
        for value in produced_values
        if value.is_graph_output() or any(use.node not in nodes for use in value.uses())
    ]
    graph = ir.convenience.extract(
        model.graph, [v for v in consumed_values if v not in produced_values], outputs
    )
    return Graph(ir.Model(graph, ir_version=model.ir_version))


def _find_size_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the small values that are computed only from shapes and constants."""
    size_values: set[ir.Value] = set()
    for node in graph:
        variable_inputs = [value for value in node.inputs if value and value.const_value is None]
        is_derived = (
            variable_inputs
            and size_values.issuperset(variable_inputs)
            and node.op_type not in _DATA_GENERATING_TYPES
        )
        if node.op_type in ("Shape", "Size") or (is_derived and has_small_outputs(node)):
            size_values.update(node.outputs)
    return size_values


def has_small_outputs(node: ir.Node) -> bool:
    """Return whether every output of `node` may hold sizes, rather than data."""
    return all(
        value.dtype in (ir.DataType.INT64, ir.DataType.BOOL)
        if value.shape is None or not value.shape.is_static()
        else math.prod(value.shape.numpy()) <= _MAX_SIZE_ELEMENTS
        for value in node.outputs
    )
