"""Serializes a graph in the form that providers load correctly."""

from collections.abc import Iterable
from typing import Any

import onnx
import onnx_ir as ir

from hal.plugin import Graph
from hal_cpu.ort.serialization import serialize_for_session


def is_precompiled(node: ir.Node) -> bool:
    """Return whether `node` is an EPContext node, which holds a provider's compiled graph."""
    return (node.domain, node.op_type) == ("com.microsoft", "EPContext")


def serialize_graph(
    graph: Graph, session_options: Any, declared_values: Iterable[ir.Value] = ()
) -> tuple[onnx.ModelProto, Any]:
    """Return the model and the weight buffers that `session_options` now refers to.

    The model declares the types and shapes of `declared_values` and of EPContext outputs, which
    ONNX Runtime cannot infer.
    """
    data, buffers = serialize_for_session(graph, session_options)
    proto = onnx.ModelProto.FromString(data)
    _remove_trailing_empty_names(proto.graph)
    _deduplicate_context_binaries(proto.graph)
    context_outputs = [v for node in graph.ir.graph if is_precompiled(node) for v in node.outputs]
    outputs = {output.name: output for output in proto.graph.output}
    for value in (*declared_values, *context_outputs):
        if value.type is not None and value.graph is graph.ir.graph:
            info = outputs[value.name] if value.name in outputs else proto.graph.value_info.add()
            ir.serde.serialize_value_into(info, value)
    return proto, buffers


def _remove_trailing_empty_names(graph: onnx.GraphProto) -> None:
    """Remove the trailing omitted inputs and outputs of each node, in subgraphs too.

    Many kernels detect an optional operand by the operand count, and dereference a null one.
    """
    for node in graph.node:
        min_input_count = 2 if node.op_type == "Loop" else 0  # its optional inputs come first
        for names, min_count in ((node.input, min_input_count), (node.output, 1)):
            while len(names) > min_count and not names[-1]:
                del names[-1]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _remove_trailing_empty_names(attribute.g)


def _deduplicate_context_binaries(graph: onnx.GraphProto) -> None:
    """Remove the binary from each EPContext node that repeats an earlier node's.

    The loader copies a shared binary into each node, but a session must load it only once.
    """
    binaries: set[bytes] = set()
    for node in graph.node:
        attributes = {a.name: a for a in node.attribute} if node.op_type == "EPContext" else {}
        if attributes.keys() >= {"ep_cache_context", "main_context"}:
            binary = attributes["ep_cache_context"].s
            if binary in binaries:
                attributes["main_context"].i = 0
                node.attribute.remove(attributes["ep_cache_context"])
            binaries.add(binary)
